"""What every sketch can do, and the sketches that are made from others."""

import dataclasses
import functools
import math
import operator
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from sketchjax.arguments.data import as_key, as_size, compute_dtype, numeric
from sketchjax.core.boundary import public
from sketchjax.core.indexing import position_dtype
from sketchjax.core.internals import is_traced, multilinear, standard_promotion
from sketchjax.core.loops import fold
from sketchjax.core.tracing import pytree, register_attributes, reset_overridden
from sketchjax.core.transfer import on_device
from sketchjax.core.tuning import block_length, is_sharded
from sketchjax.operators.adopted import from_host
from sketchjax.operators.base import LinearOperator
from sketchjax.operators.conversion import as_sparse, is_sparse
from sketchjax.operators.dense import Dense
from sketchjax.operators.sparse import Sparse

# A computed block has at least this many rows for each of the sketch's, whose sums it adds to.
_ROWS_PER_OUTPUT = 8
# How many columns of a sparse block the default `apply_sparse` makes dense at once.
_DENSE_COLUMNS = 8
# What a subclass loses when it overrides `apply_dense`, unless it states them again.
_OF_THE_PRODUCT = (
    "apply_sparse",
    "apply_transposed",
    "apply_computed",
    "scatters",
    "_apply_vector",
    "_todense",
)


class Sketch:
    """A random m×n matrix S that is applied without being formed.

    `S @ A`, `S.T @ Y`, `A @ S.T` and `Y @ S` take vectors, dense matrices and sparse matrices, and
    return dense arrays. `S2 @ S1` is the sketch that applies S1 and then S2.

    For a sketch of your own, define `shape` and `apply_dense`. A subclass is a pytree of its
    attributes, in which Python numbers, strings and functions are static. Its class attributes say
    which fits it can stand in for with `refine=False`:

    Attributes:
        power: The p for which it preserves Σ|r|ᵖ, or None if it suits every loss. The default is 2.
        signed: Whether it mixes rows with random signs, so that it suits only symmetric losses.
        weighted: Whether `weights` can differ from one.
        unbiased: Whether the sketched cost has the size of the true one, as a ridge needs.
    """

    power: ClassVar[float | None] = 2.0
    signed: ClassVar[bool] = True
    weighted: ClassVar[bool] = False
    unbiased: ClassVar[bool] = True

    # NumPy then leaves `A @ S` to `__rmatmul__`.
    __array_ufunc__ = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        reset_overridden(cls, Sketch, "apply_dense", _OF_THE_PRODUCT)
        register_attributes(cls, _is_structure)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Pickles of version 1 may list the static attributes, which their values show too.
        vars(self).update({name: value for name, value in state.items() if name != "_fixed"})

    @property
    def shape(self) -> tuple[int, int]:
        """(m, n)."""
        raise NotImplementedError

    @property
    def weights(self) -> jax.Array:
        """The (m,) weights of the sketched problem, min Σ weights·M(S @ r)."""
        return _ones(self.shape[0])

    @property
    def sampled_rows(self) -> jax.Array | None:
        """The (m,) rows of A that `S @ A` holds unchanged, or None if it mixes or scales them."""
        return None

    @property
    def scatters(self) -> bool:
        """Whether `apply_dense` adds each row to one place, and so needs no blocks."""
        return False

    @property
    def T(self) -> "Transposed":
        """The transpose, an n×m operator."""
        return Transposed(self)

    def scaled(self) -> "Sketch":
        """diag(√weights)·S, which has weights of one. It is equivalent for least squares only."""
        return Scaled(self) if self.weighted else self

    @public
    def todense(self, dtype: Any = float) -> jax.Array:
        """The m×n matrix itself."""
        return _todense(self, jax.dtypes.canonicalize_dtype(dtype))

    @public
    def apply(self, block: Any, start: Any = 0) -> jax.Array:
        """The part of `S @ A` that `block = A[start : start + len(block)]` gives.

        The parts of any split of A add up to `S @ A`. `start` may be traced; it is then the
        caller's duty to keep the block within the n rows.
        """
        operand = _as_operand(block, "block")
        n = self.shape[1]
        if is_traced(start):
            if jnp.ndim(start) or not jnp.issubdtype(start.dtype, jnp.integer):
                raise TypeError(f"start must be one integer, got {jax.typeof(start)}")
            first, start = 0, start.astype(position_dtype(n))
        else:
            first = as_size(start, "start", 0)
            start = np.asarray(first).astype(position_dtype(n))
        if first + operand.shape[0] > n:
            rows = f"{first}:{first + operand.shape[0]}"
            raise ValueError(f"block covers rows {rows}, but the sketch has n = {n}")
        return self._multiply(operand, start)

    @public
    def __matmul__(self, other: Any) -> Any:
        if isinstance(other, Sketch):
            return Composed(self, other)
        _refuse_sketch(other)
        return self._multiply(self._operand(other, "A", 1, 0), None)

    @public
    def __rmatmul__(self, other: Any) -> jax.Array:
        return _call(_backward, self, self._operand(other, "Y", 0, -1), flip=True)

    def _operand(self, value: Any, name: str, side: int, axis: int) -> Any:
        operand = _as_operand(value, name)
        if operand.shape[axis] != self.shape[side]:
            raise ValueError(
                f"{name} has shape {operand.shape}, but this {type(self).__name__} needs "
                f"{'mn'[side]} = {self.shape[side]} {'columns' if axis else 'rows'}"
            )
        return operand

    def _multiply(self, operand: Any, start: Any) -> jax.Array:
        """`_forward`, from an operand that may still be on the host."""
        return _call(_forward, self, operand, start)

    def apply_dense(self, block: jax.Array, start: jax.Array | None) -> jax.Array:
        """The hook behind every product: `apply` for a JAX matrix, in which it must be linear.

        `start` is a traced unsigned integer, or None where `block` holds all n rows.
        """
        raise NotImplementedError(f"{type(self).__name__} must define apply_dense")

    def apply_transposed(self, matrix: jax.Array) -> jax.Array:
        """The hook for S @ matrix.T. By default it transposes all of the matrix."""
        return self.apply_dense(matrix.T, None)

    def apply_sparse(self, block: Sparse, start: jax.Array | None) -> jax.Array:
        """The hook for a block with `values`, `rows` and `columns`. By default it goes through
        `apply_dense`, a few columns at a time."""
        d = block.shape[1]

        def part(columns: jax.Array) -> jax.Array:
            chosen = (jnp.arange(d)[:, None] == columns).astype(block.dtype)
            return self.apply_dense(block.times(chosen), start).T

        groups = jnp.arange(d + -d % _DENSE_COLUMNS).reshape(-1, _DENSE_COLUMNS)
        return jax.lax.map(part, groups).reshape(-1, self.shape[0])[:d].T

    def apply_computed(self, matrix: LinearOperator, start: jax.Array | None) -> jax.Array:
        """The hook for a matrix that is not formed, but read by `matrix.block(offset, length)`.

        It is not differentiated. By default each block goes through `apply_dense`.
        """
        (count, d), m, index = matrix.shape, self.shape[0], position_dtype(self.shape[1])
        length = block_length(count, d, matrix.dtype, at_least=_ROWS_PER_OUTPUT * m)
        if length == count:
            return self.apply_dense(matrix.todense(), start)

        def add(total: jax.Array, offset: jax.Array, fresh: jax.Array) -> jax.Array:
            block = jnp.where(fresh[:, None], matrix.block(offset, length), 0)
            first = offset.astype(index) + (0 if start is None else start)
            return total + self.apply_dense(block, first)

        return fold(add, jnp.zeros((m, d), matrix.dtype), count, length)

    def _apply_vector(self, vector: jax.Array, start: jax.Array | None) -> jax.Array:
        return Dense(vector[:, None]).sketched(self, start)[:, 0]

    def _todense(self, dtype: np.dtype) -> jax.Array:
        return _backward(self, Dense(jnp.eye(self.shape[0], dtype=dtype))).T


def _is_structure(value: Any) -> bool:
    return type(value) in (int, float, bool, str) or callable(value)


def _refuse_sketch(operand: Any) -> None:
    if isinstance(operand, Sketch | Transposed):
        raise TypeError(
            "sketches compose only as S2 @ S1, with no transpose; "
            "for a product such as S @ S.T, make one side an array: S @ S.T.todense()"
        )


def _as_operand(value: Any, name: str) -> Any:
    """A vector or a matrix, checked. It stays where it is."""
    value = numeric(value, name)
    if len(value.shape) not in (1, 2):
        raise ValueError(f"{name} must be a vector or a matrix, but its shape is {value.shape}")
    return numeric(value.todense(), name) if is_sparse(value) and len(value.shape) == 1 else value


def _call(product: Any, sketch: Sketch, operand: Any, *args: Any, flip: bool = False) -> jax.Array:
    # By default each block costs as much as the whole product might.
    in_blocks = type(sketch).apply_computed is not Sketch.apply_computed
    matrix: LinearOperator
    if is_sparse(operand):
        matrix = as_sparse(operand, compute_dtype(operand), by_row=False)
    elif isinstance(operand, LinearOperator):
        matrix = operand
    elif isinstance(operand, np.ndarray) and operand.ndim == 2 and in_blocks and not flip:
        matrix = from_host(operand, compute_dtype(operand), one_product=True)
    else:
        matrix = Dense(on_device(operand, compute_dtype(operand)))
    return product(sketch, matrix, *args, flip=flip)


@functools.partial(jax.jit, static_argnames="flip")
def _forward(
    sketch: Sketch, matrix: LinearOperator, start: jax.Array | None, flip: bool = False
) -> jax.Array:
    """S @ matrix, or with `flip` matrix @ S.T. A `Dense` may hold a vector here."""
    m, shape = sketch.shape[0], tuple(matrix.shape)
    if 0 in shape:
        return jnp.zeros((*shape[:-1], m) if flip else (m, *shape[1:]), matrix.dtype)
    if len(shape) == 1:
        return sketch._apply_vector(matrix.todense(), start)
    return matrix.sketched_columns(sketch).T if flip else matrix.sketched(sketch, start)


@functools.partial(jax.jit, static_argnames="flip")
def _backward(sketch: Sketch, matrix: LinearOperator, flip: bool = False) -> jax.Array:
    """S.T @ matrix, or with `flip` matrix @ S."""
    if flip:
        return _backward(sketch, matrix.T).T
    y = matrix.todense()
    like = jnp.zeros_like(y, shape=(sketch.shape[1], *y.shape[1:]))
    return jax.vjp(lambda A: _forward(sketch, Dense(A), None), like)[1](y)[0]


@functools.partial(jax.jit, static_argnums=0)
def _ones(count: int) -> jax.Array:
    return jnp.ones(count)


@functools.partial(jax.jit, static_argnums=1)
def _todense(sketch: Sketch, dtype: np.dtype) -> jax.Array:
    return sketch._todense(dtype)


@dataclasses.dataclass(frozen=True, eq=False)
class Oblivious(Sketch):
    """A sketch that its key and sizes determine."""

    key: jax.Array
    m: int
    n: int

    def __post_init__(self) -> None:
        vars(self).update(key=as_key(self.key), m=as_size(self.m, "m"), n=as_size(self.n, "n"))
        if self.m > 2**30:
            raise ValueError(f"m must be at most 2³⁰, got {self.m}")

    @property
    def shape(self) -> tuple[int, int]:
        return self.m, self.n

    def _positions(self, rows: jax.Array | int, *starts: Any) -> jax.Array:
        """The global positions of `rows` (indices, or a count) in a block, from its offsets."""
        dtype = position_dtype(self.n)
        local = jax.lax.iota(dtype, rows) if isinstance(rows, int) else rows.astype(dtype)
        return sum((start.astype(dtype) for start in starts if start is not None), local)

    def _apply_vector(self, vector: jax.Array, start: jax.Array | None) -> jax.Array:
        if start is not None or is_sharded(vector):
            return super()._apply_vector(vector, start)
        return multilinear((_times_vector, _transposed_times_vector), self, vector)


@jax.custom_batching.custom_vmap
def _times_vector(sketch: Sketch, vector: jax.Array) -> jax.Array:
    """Under `vmap`, vectors that share the sketch are the rows of one matrix."""
    return Sketch._apply_vector(sketch, vector, None)


@_times_vector.def_vmap
@standard_promotion()
def _times_vectors(count: int, batched: Any, sketch: Sketch, vectors: jax.Array) -> Any:
    if not any(jax.tree.leaves(batched[0])):
        return Dense(vectors).sketched_columns(sketch).T, True
    axes = jax.tree.map(lambda own: 0 if own else None, tuple(batched))
    return jax.vmap(_times_vector.fun, axes)(sketch, vectors), True


def _transposed_times_vector(sketch: Sketch, y: jax.Array) -> jax.Array:
    like = jnp.zeros_like(y, shape=sketch.shape[1:])
    return jax.vjp(lambda vector: Sketch._apply_vector(sketch, vector, None), like)[1](y)[0]


@pytree
class Transposed:
    """`S.T`."""

    T: Sketch

    __array_ufunc__ = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.T.shape[::-1]

    @public
    def todense(self, dtype: Any = float) -> jax.Array:
        """The n×m matrix itself."""
        return self.T.todense(dtype).T

    @public
    def __matmul__(self, other: Any) -> jax.Array:
        _refuse_sketch(other)
        return _call(_backward, self.T, self.T._operand(other, "Y", 0, 0))

    @public
    def __rmatmul__(self, other: Any) -> jax.Array:
        return _call(_forward, self.T, self.T._operand(other, "A", 1, -1), None, flip=True)

    def __reduce__(self) -> Any:
        return operator.attrgetter("T"), (self.T,)


@dataclasses.dataclass(frozen=True, eq=False)
class Composed(Sketch):
    """`outer @ inner`. Its weights are those of `outer`."""

    outer: Sketch
    inner: Sketch

    def __post_init__(self) -> None:
        if self.inner.weighted:
            raise ValueError(
                f"a weighted sketch ({type(self.inner).__name__}) cannot be sketched again; "
                "for least squares, compose with its .scaled()"
            )
        if self.outer.shape[1] != self.inner.shape[0]:
            raise ValueError(
                f"cannot compose shapes {self.outer.shape} and {self.inner.shape}: "
                "the first sketch's n must equal the second's m"
            )

    @property
    def shape(self) -> tuple[int, int]:
        return self.outer.shape[0], self.inner.shape[1]

    @property
    def weighted(self) -> bool:  # type: ignore[override]
        return self.outer.weighted

    @property
    def signed(self) -> bool:  # type: ignore[override]
        return self.outer.signed or self.inner.signed

    @property
    def power(self) -> float | None:  # type: ignore[override]
        return _common_power(self.outer.power, self.inner.power)

    @property
    def unbiased(self) -> bool:  # type: ignore[override]
        return self.outer.unbiased and self.inner.unbiased

    def __reduce__(self) -> Any:
        return operator.matmul, (self.outer, self.inner)

    @property
    def weights(self) -> jax.Array:
        return self.outer.weights

    def apply_dense(self, block: jax.Array, start: jax.Array | None) -> jax.Array:
        return self.outer.apply_dense(self.inner.apply_dense(block, start), None)

    def apply_sparse(self, block: Sparse, start: jax.Array | None) -> jax.Array:
        return self.outer.apply_dense(self.inner.apply_sparse(block, start), None)

    def apply_computed(self, matrix: LinearOperator, start: jax.Array | None) -> jax.Array:
        return self.outer.apply_dense(self.inner.apply_computed(matrix, start), None)


@dataclasses.dataclass(frozen=True, eq=False)
class Scaled(Sketch):
    """`sketch.scaled()`."""

    sketch: Sketch

    @property
    def shape(self) -> tuple[int, int]:
        return self.sketch.shape

    @property
    def signed(self) -> bool:  # type: ignore[override]
        return self.sketch.signed

    @property
    def power(self) -> float | None:  # type: ignore[override]
        return _common_power(2.0, self.sketch.power)

    @property
    def unbiased(self) -> bool:  # type: ignore[override]
        return self.sketch.unbiased

    def __reduce__(self) -> Any:
        return operator.methodcaller("scaled"), (self.sketch,)

    def _scale(self, rows: jax.Array) -> jax.Array:
        return jnp.sqrt(self.sketch.weights).astype(rows.dtype)[:, None] * rows

    def apply_dense(self, block: jax.Array, start: jax.Array | None) -> jax.Array:
        return self._scale(self.sketch.apply_dense(block, start))

    def apply_sparse(self, block: Sparse, start: jax.Array | None) -> jax.Array:
        return self._scale(self.sketch.apply_sparse(block, start))


def _common_power(first: float | None, second: float | None) -> float | None:
    """The power that both preserve. NaN equals no loss's."""
    if first is None or second is None:
        return second if first is None else first
    return first if first == second else math.nan
