"""Checks the caller's blocks one at a time, and turns them into `Rows`."""

import math
from typing import Any

import jax
import numpy as np
import scipy.sparse

from sketchjax.arguments.data import (
    check_entry_order,
    check_row_order,
    column_names,
    compute_dtype,
    numeric,
)
from sketchjax.core.transfer import host_precision
from sketchjax.core.tuning import block_length
from sketchjax.operators.conversion import as_scipy, is_sparse
from sketchjax.regression.arguments import deciding_arrays
from sketchjax.status import Status
from sketchjax.stream.rows import DOUBLE, Rows, count, take

_LONGEST_CHUNK = 1 << 14
_SPARSE_ROW_SIZE = 32


class Layout:
    """What blocks of (A, b) or (A, b, weights), or of A alone unless `labelled`, have in common.

    The first block sets `width`, `target_shape`, `names`, `sparse` and the `length` of a chunk. The
    other attributes are complete after one pass. Without `throw`, a bad value sets its target's
    entry in `faults`, and its row is skipped. Rows hold `copies` of the targets, side by side.
    """

    def __init__(self, labelled: bool, throw: bool) -> None:
        self._labelled, self._throw, self._x64 = labelled, throw, jax.enable_x64.value
        self.passes, self.width, self.length, self.copies = 0, -1, 1, 1
        self.dtype = np.dtype(np.float32)
        self.weighted = self.own_weights = self.by_column = False

    def parse(self, block: Any, where: str) -> Rows:
        """The block's arrays, with their shapes checked. An empty block has none."""
        if not self._labelled:
            if isinstance(block, tuple) and any(np.ndim(part) > 1 for part in block[:1]):
                raise TypeError(f"{where} must be a matrix A, not a tuple such as (A, b)")
            block = (block,)
        elif not isinstance(block, tuple | list) or len(block) not in (2, 3):
            raise TypeError(
                f"{where} must be a tuple (A, b) or (A, b, weights), got {type(block).__name__}; "
                "for a single block, pass [(A, b)]"
            )
        if self.passes == 1:
            parts = dict(zip(("A", "b", "weights"), block, strict=False))
            check_row_order(parts, f" in {where}")
            check_entry_order({name: parts.get(name) for name in ("b", "weights")}, f" in {where}")
        names, A = column_names(block[0]), numeric(block[0], f"A in {where}")
        b = numeric(block[1], f"b in {where}") if self._labelled else A
        if A.shape[:1] == b.shape[:1] == (0,):
            return {}
        if len(A.shape) != 2:
            hint = "; for one column, pass A[:, None]" if len(A.shape) == 1 else ""
            raise ValueError(f"A in {where} must be two-dimensional, not of shape {A.shape}{hint}")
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
        # As a data frame lies in memory. Only the speed of the checksums depends on it.
        self.by_column = isinstance(A, np.ndarray) and A.strides[0] < A.strides[1]
        self.faults = np.zeros(self.copies * math.prod(target_shape), np.int32)
        size = min(self.width, _SPARSE_ROW_SIZE) if self.sparse else self.width
        self.length = block_length(_LONGEST_CHUNK, size + 2 * len(self.faults), DOUBLE, at_least=64)

    def cleaned(self, piece: Rows, where: str, start: int) -> Rows:
        """The rows that count, dense or sparse like the first block."""
        A = piece["A"]
        piece = piece | {"A": scipy.sparse.csr_array(A) if self.sparse else _dense(A)}
        if self.copies > 1:
            piece |= {name: np.tile(piece[name], self.copies) for name in "bw"}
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
    return scipy.sparse.csr_array(as_scipy(value)) if is_sparse(value) else np.asarray(value)


def _dense(value: Any) -> np.ndarray:
    return value.toarray() if scipy.sparse.issparse(value) else value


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
