"""Makes passes over the caller's blocks, and notices when they change."""

import array
import itertools
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
import scipy.sparse
from tqdm.auto import tqdm

from sketchjax.arguments.data import check_row_order
from sketchjax.arguments.labels import as_labels
from sketchjax.core.boundary import callers_settings, under
from sketchjax.core.internals import is_eager
from sketchjax.core.transfer import host_precision
from sketchjax.stream.layout import Layout
from sketchjax.stream.rows import Rows, count, regroup, take

_REPEAT = "every pass must give the same blocks in the same order"


class Source(Layout):
    """The blocks of one call. If `once`, it needs one pass, so that an iterator will do."""

    def __init__(
        self, blocks: Any, caller: str, *, labelled: bool, once: bool, throw: bool = True
    ) -> None:
        if not is_eager():
            raise TypeError(f"{caller} reads blocks in Python, so it cannot run under jit or grad")
        if isinstance(blocks, Iterable) or not callable(blocks):
            _check_iterable(blocks, "got")
        if isinstance(blocks, Iterator) and not once:
            raise TypeError(
                f"{caller} needs several passes, but blocks is an iterator that can be read only "
                "once; pass a list or a function that returns a fresh iterator, or refine=False"
            )
        super().__init__(labelled, throw)
        self._blocks, self._caller = blocks, caller
        self._settings = callers_settings() | {jax.enable_x64: self._x64}
        self._digests = array.array("L")
        self._opened: Iterator[Rows] | None = None
        self.row_count = 0

    def open(self, copies: int = 1) -> None:
        """Start the first pass, and read as far as the first row."""
        self.copies = copies
        pieces = self._pieces()
        first = next(pieces, None)
        if first is None:
            raise ValueError("the blocks hold no rows, so there is nothing to fit")
        self._opened = itertools.chain([first], pieces)

    def chunks(self, clusters: Any = None) -> Iterator[Rows]:
        """One pass, in chunks of `length` rows. Rows of weight zero are left out.

        After the first pass, `clusters` may give an array of labels for each block.
        """
        pieces, self._opened = self._opened or self._pieces(clusters), None
        return regroup(pieces, self.length)

    def deliver(self, results: Any) -> Any:
        """`results` in the data's precision and the array type that the caller's mode calls for."""

        def convert(leaf: Any) -> jax.Array:
            leaf = np.asarray(leaf)
            return jax.device_put(leaf.astype(self.dtype if leaf.dtype.kind == "f" else np.int32))

        with jax.enable_x64(self._x64), host_precision(np.empty(0, self.dtype)) as to_caller:
            return to_caller(jax.tree.map(convert, results))

    def _read(self, blocks: Any) -> Iterator[Any]:
        """The caller's code runs under the caller's settings."""
        end = object()
        with under(self._settings):
            if not isinstance(blocks, Iterable):
                _check_iterable(blocks := blocks(), "the function returned")
            iterator = iter(blocks)
        while True:
            with under(self._settings):
                block = next(iterator, end)
            if block is end:
                return
            yield block

    def _pieces(self, clusters: Any = None) -> Iterator[Rows]:
        self.passes += 1
        title, total = f"{self._caller}, pass {self.passes}", self.row_count or None
        labels, seen = None if clusters is None else self._read(clusters), 0
        bar = tqdm(
            desc=title, total=total, unit=" rows", unit_scale=True, leave=False, disable=None
        )
        with bar, ThreadPoolExecutor(1) as checker:
            for seen, block in enumerate(self._read(self._blocks), 1):
                where = f"block {seen - 1}"
                rows = self.parse(block, where)
                size = count(rows) if rows else 0
                checksum = checker.submit(_checksum, dict(rows), self.length, self.by_column)
                if labels is not None:
                    name = f"clusters for {where}"
                    given = next(labels, None)
                    parts = zip(("A", "b", "weights"), block, strict=False)
                    check_row_order(dict(parts, clusters=given), f" in {where}")
                    rows["cluster"] = as_labels(given, size, name)
                for start in range(0, size, self.length):
                    piece = take(rows, slice(start, start + self.length))
                    bar.update(count(piece))
                    yield self.cleaned(piece, where, start)
                digest = checksum.result()
                if self.passes == 1:
                    self._digests.append(digest)
                    self.row_count += size
                elif seen > len(self._digests) or digest != self._digests[seen - 1]:
                    raise ValueError(f"{where} has changed since the first pass; {_REPEAT}")
        if seen < len(self._digests):
            advice = _REPEAT if seen else "each pass needs a fresh iterator"
            raise ValueError(f"block {seen} is missing from pass {self.passes}; {advice}")


def _check_iterable(blocks: Any, verb: str) -> None:
    if hasattr(blocks, "shape") or isinstance(blocks, str) or not isinstance(blocks, Iterable):
        raise TypeError(
            "blocks must be a list of blocks, or a function that returns an iterator of them; "
            f"{verb} {type(blocks).__name__}"
        )


def _checksum(rows: Rows, length: int, by_column: bool) -> int:
    """`length` rows at a time, so that a large block is never copied whole."""
    digest = 0
    for start in range(0, count(rows) if rows else 0, length):
        for value in take(rows, slice(start, start + length)).values():
            if scipy.sparse.issparse(value):
                parts = [value.data, value.indices, value.indptr]
            else:
                parts = [value.T if by_column else value]
            for part in parts:
                digest = zlib.crc32(np.ascontiguousarray(part).view(np.uint8).data, digest)
    return digest
