"""Rows on the host, and their way to the device in shapes that compile once."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import scipy.sparse

from sketchjax.inputs import Matrix, on_device
from sketchjax.linalg.dense import Dense
from sketchjax.linalg.sparse import Sparse
from sketchjax.regression.task import Task

#: Arrays of one length. "A" is dense or CSR. "b" and "w" have a column for each target.
Rows = dict[str, Any]

DOUBLE = np.dtype(np.float64)
# Padding entries alternate between two spare rows, so that they make no long row for `gram`.
_SPARE_ROWS = 2


def count(rows: Rows) -> int:
    return rows["A"].shape[0]


def take(rows: Rows, index: Any) -> Rows:
    return {name: array[index] for name, array in rows.items()}


def join(parts: list[Rows]) -> Rows:
    if len(parts) == 1:
        return parts[0]

    def stack(arrays: list[Any]) -> Any:
        sparse = scipy.sparse.issparse(arrays[0])
        return scipy.sparse.vstack(arrays, "csr") if sparse else np.concatenate(arrays)

    return {name: stack([part[name] for part in parts]) for name in parts[0]}


def regroup(pieces: Iterable[Rows], length: int) -> Iterator[Rows]:
    """The same rows in chunks of `length`, and a shorter last one."""
    held: list[Rows] = []
    room = length
    for piece in pieces:
        while count(piece) >= room:
            yield join([*held, take(piece, slice(room))])
            held, piece, room = [], take(piece, slice(room, None)), length
        if count(piece):
            # A source may write its next block over this one.
            held.append({name: array.copy() for name, array in piece.items()})
            room -= count(piece)
    if held:
        yield join(held)


def padded(array: np.ndarray, length: int) -> np.ndarray:
    """`array` with rows of zeros up to `length`."""
    missing = length - len(array)
    return np.pad(array, [(0, missing)] + [(0, 0)] * (array.ndim - 1)) if missing else array


def to_device(rows: Rows, length: int, *names: str, dtype: np.dtype = DOUBLE) -> tuple[Any, ...]:
    """A as a `Matrix`, then the named arrays, all padded with zeros to at least `length` rows."""
    A = rows["A"]
    matrix: Matrix
    if scipy.sparse.issparse(A):
        matrix = _padded_sparse(A, length, dtype)
    else:
        matrix = Dense(on_device(padded(A, length), dtype))
    return matrix, *(on_device(padded(rows[name], matrix.shape[0]), dtype) for name in names)


def target_tasks(model: Task, rows: Rows, length: int) -> Callable[[int], Task]:
    """The task of any one target on these rows, padded to `length`."""
    matrix, b, w = to_device(rows, length, "b", "w")
    b, w = np.asarray(b), np.asarray(w)
    return lambda target: model.replace(matrix=matrix, b=b[:, target], weights=w[:, target])


def _padded_sparse(A: Any, length: int, dtype: np.dtype) -> Sparse:
    """The stored entries are padded to a power of two."""
    size, index = max(1 << A.nnz.bit_length(), length), np.dtype(np.int32)
    own = np.repeat(np.arange(A.shape[0], dtype=index), np.diff(A.indptr))
    spare = length + np.arange(size - A.nnz, dtype=index) % _SPARE_ROWS
    return Sparse(
        on_device(padded(A.data[: A.nnz], size), dtype),
        on_device(np.concatenate([own, spare]), index),
        on_device(padded(A.indices[: A.nnz], size), index),
        (length + _SPARE_ROWS, A.shape[1]),
        by_row=True,
    )
