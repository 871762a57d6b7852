"""Reads the caller's blocks, checks them, and notices when they change between passes."""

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

from sketchjax.inputs import column_names, compute_dtype, numeric
from sketchjax.linalg.blocking import block_length
from sketchjax.linalg.sparse_input import as_sparse, is_sparse
from sketchjax.precision import host_precision
from sketchjax.regression.arguments import deciding_arrays
from sketchjax.status import Status
from sketchjax.stream.rows import DOUBLE, Rows, count, regroup, take
from sketchjax.tracing import is_eager

_LONGEST_CHUNK = 1 << 14
_SPARSE_ROW_SIZE = 32
_REPEAT = "every pass must give the same blocks in the same order"


class Source:
    """Blocks of (A, b) or (A, b, weights), or of A alone unless `labelled`.

    `open` sets `width`, `target_shape`, `names`, `sparse` and `length` from the first block. The
    other attributes are complete after one pass. Without `throw`, a bad value sets its target's
    entry in `faults`, and its row is skipped.
    """

    def __init__(
        self, blocks: Any, caller: str, *, labelled: bool, once: bool, throw: bool = True
    ) -> None:
        if not is_eager():
            raise TypeError(f"{caller} reads blocks in Python, so it cannot run under jit or grad")
        if hasattr(blocks, "shape") or not (isinstance(blocks, Iterable) or callable(blocks)):
            raise TypeError(
                "blocks must be a list of blocks, or a function that returns an iterator of them; "
                f"got {type(blocks).__name__}"
            )
        if isinstance(blocks, Iterator) and not once:
            raise TypeError(
                f"{caller} needs several passes, but blocks is an iterator that can be read only "
                "once; pass a list or a function that returns a fresh iterator, or refine=False"
            )
        self._blocks, self._caller, self._labelled, self._throw = blocks, caller, labelled, throw
        self._x64 = jax.enable_x64.value
        self._digests = array.array("L")
        self._opened: Iterator[Rows] | None = None
        self.passes = self.row_count = 0
        self.width, self.length = -1, 1
        self.dtype = np.dtype(np.float32)
        self.weighted = self.own_weights = False

    def open(self) -> None:
        """Start the first pass, and read as far as the first row."""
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
        """The caller's code runs in the caller's x64 mode."""
        end = object()
        with jax.enable_x64(self._x64):
            iterator = iter(blocks if isinstance(blocks, Iterable) else blocks())
        while True:
            with jax.enable_x64(self._x64):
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
                rows = self._parse(block, where)
                size = count(rows) if rows else 0
                checksum = checker.submit(_checksum, dict(rows), size, self.length)
                if labels is not None:
                    rows["cluster"] = _labels(next(labels, None), size, where)
                for start in range(0, size, self.length):
                    piece = take(rows, slice(start, start + self.length))
                    bar.update(count(piece))
                    yield self._cleaned(piece, where, start)
                digest = checksum.result()
                if self.passes == 1:
                    self._digests.append(digest)
                    self.row_count += size
                elif seen > len(self._digests) or digest != self._digests[seen - 1]:
                    raise ValueError(f"{where} has changed since the first pass; {_REPEAT}")
        if seen < len(self._digests):
            raise ValueError(f"block {seen} is missing from pass {self.passes}; {_REPEAT}")

    def _parse(self, block: Any, where: str) -> Rows:
        """The block's arrays, with their shapes checked. An empty block has none."""
        if not self._labelled:
            block = (block,)
        elif not isinstance(block, tuple | list) or len(block) not in (2, 3):
            raise TypeError(f"{where} must be a tuple (A, b) or (A, b, weights)")
        names, A = column_names(block[0]), numeric(block[0], f"A in {where}")
        b = numeric(block[1], f"b in {where}") if self._labelled else A
        if A.shape[:1] == b.shape[:1] == (0,):
            return {}
        if len(A.shape) != 2:
            raise ValueError(f"A in {where} must be two-dimensional, but its shape is {A.shape}")
        n = A.shape[0]
        if self._labelled and (len(b.shape) not in (1, 2) or b.shape[0] != n or 0 in b.shape):
            raise ValueError(f"b in {where} must have shape ({n},) or ({n}, t), got {b.shape}")
        if self.width < 0:
            self._set_layout(A, b.shape[1:] if self._labelled else (), names)
        if A.shape[1] != self.width:
            raise ValueError(f"A in {where} has {A.shape[1]} columns, not {self.width} as before")
        if None not in (names, self.names) and names != self.names:
            raise ValueError(f"A in {where} has the columns {names}, not {self.names} as before")
        if self.passes == 1 and self.dtype != DOUBLE:
            deciding = deciding_arrays(A, b)
            with jax.enable_x64(self._x64), host_precision(*deciding):
                self.dtype = compute_dtype(*deciding)
        rows = {"A": _on_host(A)}
        if not self._labelled:
            return rows
        if b.shape[1:] != self.target_shape:
            shape = (n, *self.target_shape)
            raise ValueError(f"b in {where} must have shape {shape} as before, got {b.shape}")
        weights = np.ones((1, 1))
        if len(block) == 3 and block[2] is not None:
            weights = _dense(_on_host(numeric(block[2], f"weights in {where}")))
            if weights.shape not in ((n,), b.shape):
                raise ValueError(
                    f"weights in {where} must have shape ({n},) or b's, got {weights.shape}"
                )
            self.weighted, self.own_weights = True, self.own_weights or weights.ndim == 2
        b = _dense(_on_host(b)).reshape(n, -1)
        return rows | {"b": b, "w": np.broadcast_to(weights.reshape(len(weights), -1), b.shape)}

    def _set_layout(self, A: Any, target_shape: tuple[int, ...], names: Any) -> None:
        self.width, self.sparse, self.names = A.shape[1], is_sparse(A), names
        self.target_shape = target_shape
        self.faults = np.zeros(target_shape or 1, np.int32)
        size = min(self.width, _SPARSE_ROW_SIZE) if self.sparse else self.width
        self.length = block_length(_LONGEST_CHUNK, size + 2 * len(self.faults), DOUBLE, at_least=64)

    def _cleaned(self, piece: Rows, where: str, start: int) -> Rows:
        """The rows that count, dense or sparse like the first block."""
        A = piece["A"]
        piece = piece | {"A": scipy.sparse.csr_array(A) if self.sparse else _dense(A)}
        if self.passes == 1 or self.faults.any():
            piece = self._checked(piece, where, start)
        if not self._labelled:
            return piece
        piece |= {name: np.asarray(piece[name], DOUBLE) for name in "bw"}
        live = piece["w"] > 0
        if live.all():
            return piece
        return take(piece | {"b": np.where(live, piece["b"], 0)}, live.any(1))

    def _checked(self, piece: Rows, where: str, start: int) -> Rows:
        w = piece.get("w", np.ones((count(piece), 1)))
        checks = [("A holds NaN or infinity", Status.NONFINITE, _bad_rows(piece["A"]) & (w > 0))]
        if self._labelled:
            checks += [
                ("b holds NaN or infinity", Status.NONFINITE, ~np.isfinite(piece["b"]) & (w > 0)),
                ("a weight is negative or not finite", Status.NEGATIVE_WEIGHTS, _bad_weights(w)),
            ]
        for fault, status, bad in checks:
            if not bad.any():
                continue
            if self._throw:
                raise ValueError(
                    f"{fault} in {where}, first in its row {start + bad.any(1).argmax()}"
                )
            self.faults[bad.any(0)] = status
            w = np.where(bad, 0, w)
        return piece | {"w": w} if self._labelled else piece


def _on_host(value: Any) -> Any:
    if not is_sparse(value):
        return np.asarray(value)
    if not scipy.sparse.issparse(value):
        entries = as_sparse(value, DOUBLE)
        values, rows, columns = map(np.asarray, (entries.values, entries.rows, entries.columns))
        value = scipy.sparse.coo_array((values, (rows, columns)), entries.shape)
    return scipy.sparse.csr_array(value)


def _dense(value: Any) -> np.ndarray:
    return value.toarray() if scipy.sparse.issparse(value) else value


def _labels(labels: Any, size: int, where: str) -> np.ndarray:
    labels = np.asarray(labels)
    if labels.shape != (size,):
        raise ValueError(f"clusters for {where} must have shape ({size},), got {labels.shape}")
    if (labels != labels).any() or (labels.dtype == object and None in labels):
        raise ValueError(f"clusters has missing labels in {where}")
    return labels


def _bad_weights(w: np.ndarray) -> np.ndarray:
    return ~((w >= 0) & (w < np.inf))


def _bad_rows(A: Any) -> np.ndarray:
    """A column that marks the rows with NaN or infinity."""
    sparse = scipy.sparse.issparse(A)
    finite = np.isfinite(A.data if sparse else A)
    if finite.all():
        return np.zeros((1, 1), bool)
    if not sparse:
        return ~finite.all(1, keepdims=True)
    return np.diff(np.append(0, np.cumsum(~finite))[A.indptr])[:, None] > 0


def _checksum(rows: Rows, size: int, length: int) -> int:
    """`length` rows at a time, so that a large block is never copied whole."""
    digest = 0
    for value in (
        whole[at : at + length] for at in range(0, size, length) for whole in rows.values()
    ):
        sparse = scipy.sparse.issparse(value)
        for part in (value.data, value.indices, value.indptr) if sparse else (value,):
            digest = zlib.crc32(np.ascontiguousarray(part).view(np.uint8).data, digest)
    return digest
