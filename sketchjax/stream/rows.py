"""Rows on the host, their way to the device in shapes that compile once, and sums over them."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
import scipy.sparse

from sketchjax.arguments.data import Matrix
from sketchjax.arguments.padding import padded_sparse
from sketchjax.core.transfer import aligned_empty
from sketchjax.operators.dense import Dense
from sketchjax.operators.sparse import Sparse
from sketchjax.regression.problem import RegressionProblem

#: Arrays of one length. "A" is dense or CSR. "b" and "w" have a column for each target.
Rows = dict[str, Any]

DOUBLE = np.dtype(np.float64)


def count(rows: Rows) -> int:
    return rows["A"].shape[0]


def take(rows: Rows, index: Any) -> Rows:
    return {name: array[index] for name, array in rows.items()}


def join(parts: list[Rows], length: int = 0) -> Rows:
    """With a dense A, rows of zeros follow up to `length`, which saves `to_device` a copy."""
    if any(map(scipy.sparse.issparse, parts[0].values())):
        length = 0
    return {name: _stack([part[name] for part in parts], length) for name in parts[0]}


def _stack(arrays: list[Any], length: int, dtype: np.dtype | None = None) -> Any:
    if scipy.sparse.issparse(arrays[0]):
        return scipy.sparse.vstack(arrays, "csr")
    dtype, size = np.result_type(*arrays) if dtype is None else dtype, sum(map(len, arrays))
    shape = max(size, length), *arrays[0].shape[1:]
    result = aligned_empty(shape, dtype) if dtype.kind == "f" else np.empty(shape, dtype)
    np.concatenate(arrays, out=result[:size])
    result[size:] = 0
    return result


def regroup(pieces: Iterable[Rows], length: int) -> Iterator[Rows]:
    """The same rows in chunks of `length`, and a shorter last one.

    Chunks are copies, since a source may write its next block over this one. A dense A is copied
    just once, to where the device can use it.
    """
    held: list[Rows] = []
    filled, dense = 0, None

    def chunk() -> Rows:
        return join(held) | ({} if dense is None else {"A": dense[:filled]})

    for piece in pieces:
        done = 0
        while done < count(piece):
            part = take(piece, slice(done, done + length - filled))
            size = count(part)
            if not scipy.sparse.issparse(part["A"]):
                shape = length, part["A"].shape[1]
                dense = aligned_empty(shape, DOUBLE) if dense is None else dense
                dense[filled : filled + size] = part.pop("A")
            held.append({name: array.copy() for name, array in part.items()})
            done, filled = done + size, filled + size
            if filled == length:
                yield chunk()
                held, filled, dense = [], 0, None
    if held:
        yield chunk()


def padded(array: np.ndarray, length: int, dtype: np.dtype | None = None) -> np.ndarray:
    """`array` with rows of zeros up to `length`."""
    return np.asarray(array, dtype) if len(array) >= length else _stack([array], length, dtype)


def to_device(rows: Rows, length: int, *names: str, dtype: np.dtype = DOUBLE) -> tuple[Any, ...]:
    """A as a `Matrix`, then the named arrays, all padded with zeros to at least `length` rows.

    Dense arrays stay on the host, from where a jitted call takes them faster than `device_put`.
    """
    A = rows["A"]
    matrix: Matrix
    if scipy.sparse.issparse(A):
        matrix = _padded_sparse(A, length, dtype)
    else:
        matrix = Dense(padded(A, length, dtype))  # type: ignore[arg-type]
    return matrix, *(padded(rows[name], matrix.shape[0], dtype) for name in names)


def computed(chunks: Iterable[Rows], compute: Callable[[Rows], Any]) -> Iterator[tuple[Rows, Any]]:
    """Each chunk and its result on the host. The device works while the next chunk is read."""
    waiting: list[tuple[Rows, Any]] = []
    for chunk in chunks:
        waiting.append((chunk, compute(chunk)))
        if len(waiting) > 1:
            yield jax.device_get(waiting.pop(0))
    yield from jax.device_get(waiting)


def target_problems(
    models: list[RegressionProblem], rows: Rows, length: int
) -> Callable[[int], RegressionProblem]:
    """The problem of any one target on these rows, padded to `length`."""
    matrix, b, w = to_device(rows, length, "b", "w")
    matrix = jax.device_put(matrix)
    return lambda j: models[j].replace(matrix=matrix, b=b[:, j], weights=w[:, j])


def _padded_sparse(A: Any, length: int, dtype: np.dtype) -> Sparse:
    """The stored entries are padded to a power of two."""
    return jax.device_put(padded_sparse(A, length, max(1 << A.nnz.bit_length(), length), dtype))


def added(total: Any, terms: Any) -> Any:
    """The sum of two pytrees, of which the first may be None."""
    terms = jax.device_get(terms)
    return terms if total is None else jax.tree.map(np.add, total, terms)


def stacked(trees: list[Any], axis: int = 0) -> Any:
    return jax.tree.map(lambda *leaves: np.stack(leaves, axis), *trees)


def sum_over(chunks: Iterable[Rows], length: int, terms: Callable[..., Any]) -> Any:
    """The sum of `terms(matrix, b, w)`."""
    total = None
    for _, found in computed(chunks, lambda chunk: terms(*to_device(chunk, length, "b", "w"))):
        total = added(total, found)
    return total
