"""The standardised matrix Z = [(A − shift)·gain, 1] that regression works on. It is never formed."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from sketchjax.linalg.blocking import block_length, fuses_reductions, is_sharded
from sketchjax.linalg.dense import Dense, dot, transposed_dot
from sketchjax.linalg.sweep import Visit, sum_every, sweep
from sketchjax.tracing import pytree, static

_FEWEST_STRIPS = 64
_SMALLEST_STRIP = 1 << 20

#: Applies a sketch to the rows from an offset on, as `Sketch.apply` does.
Apply = Callable[[Any, Any], jax.Array]


@pytree
class Design:
    """Z has k columns: those of `matrix`, then a column of ones if `intercept`.

    Rows where `live` is False read as zeros, whatever they hold. With any `live`, so do entries
    that are not finite. Row weights of None mean ones. If `precise`, products with Z.T take
    a little longer to add their terms with no more error than a QR factorisation has.
    """

    matrix: Any
    shift: jax.Array
    gain: jax.Array
    live: jax.Array | None
    intercept: bool = static()
    precise: bool = static(default=False)

    @property
    def shape(self) -> tuple[int, int]:
        return self.matrix.shape[0], self.matrix.shape[1] + self.intercept

    @property
    def dtype(self) -> np.dtype:
        return self.matrix.dtype

    @property
    def blocks(self) -> int:
        """Into how many blocks a pass is split."""
        return 1

    @property
    def strips(self) -> int:
        """Into how many strips a pass with a `stride` is split. It reads every `stride`-th."""
        return 1

    @property
    def gram_cost(self) -> float:
        """Roughly how many products with Z and its transpose cost as much as one `gram`."""
        raise NotImplementedError

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def times(self, x: jax.Array) -> jax.Array:
        """Z @ x, for x of shape (k,) or (k, t)."""
        raise NotImplementedError

    def transposed_times(self, y: jax.Array) -> jax.Array:
        """Z.T @ y, for y of shape (n,)."""
        raise NotImplementedError

    def squared_norms(self, x: jax.Array) -> jax.Array:
        """The squared norm of each row of Z @ x, for x of shape (k, t)."""
        add = lambda total, column: (total + self.times(column) ** 2, None)  # noqa: E731
        return jax.lax.scan(add, jnp.zeros(self.shape[0], self.dtype), x.T)[0]

    def round_trip(
        self, x: jax.Array, respond: Callable[[jax.Array, Any], jax.Array], rows: Any
    ) -> tuple[jax.Array, jax.Array]:
        """u = Z @ x and Z.T @ respond(u, rows), for an elementwise `respond`."""
        product = self.times(x)
        return product, self.transposed_times(respond(product, rows))

    def gram(
        self, weights: jax.Array | None, basis: jax.Array | None = None, stride: Any = 1
    ) -> jax.Array:
        """Yᵀ·diag(weights)·Y for Y = Z @ basis, without squaring the condition number of Z."""
        raise NotImplementedError

    def column_sums(
        self, weights: jax.Array | None, stride: Any = 1
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Weighted sums over the rows: of ones, and of the first d columns of Z and of |Z|."""
        raise NotImplementedError

    def column_squares(self, weights: jax.Array) -> jax.Array:
        """The diagonal of `gram(weights)`."""
        raise NotImplementedError

    def finite_rows(self) -> jax.Array:
        """Which rows of `matrix` hold no NaN or infinity."""
        raise NotImplementedError

    def sketch(self, apply: Apply, rows: int, row_scale: jax.Array | None) -> jax.Array:
        """S @ diag(row_scale) @ Z, for a sketch S of so many rows."""
        raise NotImplementedError

    def group_sums(self, weights: jax.Array, groups: jax.Array, count: int) -> jax.Array:
        """The (count, k) sums of the weighted rows of Z in each group."""
        raise NotImplementedError

    def take(self, indices: jax.Array) -> jax.Array:
        """The rows of Z at `indices`."""
        live = self.live[indices] if self.live is not None and self.live.ndim else self.live
        return self._standardise(self.matrix.take(indices), live)

    def _standardise(self, rows: jax.Array, live: jax.Array | None) -> jax.Array:
        if self.live is not None:
            rows = jnp.where(jnp.isfinite(rows), rows, self.shift)
        rows = (rows - self.shift) * self.gain
        if self.intercept:
            rows = jnp.pad(rows, ((0, 0), (0, 1)), constant_values=1)
        return rows if live is None or not live.ndim else jnp.where(live[:, None], rows, 0)

    def to_coefficients(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The coefficients and intercept that give the same fitted values on A as x does on Z."""
        coef = x[: len(self.gain)] * self.gain
        if not self.intercept:
            return coef, jnp.zeros((), x.dtype)
        return coef, x[-1] - (self.shift * coef).sum()

    def from_coefficients(self, coef: jax.Array, intercept: jax.Array) -> jax.Array:
        """The inverse of `to_coefficients`."""
        x = coef / self.gain
        return jnp.append(x, intercept + (self.shift * coef).sum()) if self.intercept else x


@pytree
class DenseDesign(Design):
    """Each block is standardised as it enters the cache, which costs no extra time."""

    matrix: Dense

    def _length(self, at_least: int = 1) -> int:
        count, width = self.shape
        if is_sharded(self.matrix.values):
            return count
        return block_length(count, width, self.dtype, at_least=max(at_least, 2 * width))

    @property
    def blocks(self) -> int:
        return -(-self.shape[0] // self._length())

    @property
    def strips(self) -> int:
        return -(-self.shape[0] // self._strip_length(None))

    def _strip_length(self, stride: Any) -> int:
        """An accelerator's blocks are too few to skip any."""
        count, width = self.shape
        if (isinstance(stride, int) and stride == 1) or is_sharded(self.matrix.values):
            return self._length()
        return min(self._length(), max(-(-count // _FEWEST_STRIPS), _SMALLEST_STRIP // width))

    @property
    def gram_cost(self) -> float:
        return 2 + self.shape[1] / 16

    def _pass(self, work: Callable[..., Any], rows: Any) -> tuple[Visit, Any]:
        """The arguments of a sweep that calls `work(block of Z, block of rows, offset)`."""

        def visit(blocks: Any, offset: jax.Array, fresh: jax.Array | None) -> Any:
            values, live, rows = blocks
            if fresh is not None:
                live = fresh if live is None else live & fresh
            return work(self._standardise(values, live), rows, offset, live)

        live = self.live if self.live is not None and self.live.ndim else None
        return visit, (self.matrix.values, live, rows)

    def _combine(self, y: jax.Array, z: jax.Array) -> jax.Array:
        """y @ z, for one or a few rows y."""
        if self.precise or fuses_reductions():
            return (y[..., None] * z).sum(-2)
        return dot(y, z)

    def times(self, x: jax.Array) -> jax.Array:
        return sweep(*self._pass(lambda z, *_: (dot(z, x), None), None), self._length())[0]

    def squared_norms(self, x: jax.Array) -> jax.Array:
        visit, arrays = self._pass(lambda z, *_: ((dot(z, x) ** 2).sum(1), None), None)
        return sweep(visit, arrays, self._length())[0]

    def transposed_times(self, y: jax.Array) -> jax.Array:
        return sweep(*self._pass(lambda z, y, *_: (None, self._combine(y, z)), y), self._length())[
            1
        ]

    def round_trip(
        self, x: jax.Array, respond: Callable[[jax.Array, Any], jax.Array], rows: Any
    ) -> tuple[jax.Array, jax.Array]:
        def work(z: jax.Array, rows: Any, *_: Any) -> tuple[jax.Array, jax.Array]:
            product = dot(z, x)
            return product, self._combine(respond(product, rows), z)

        return sweep(*self._pass(work, rows), self._length())

    def gram(
        self, weights: jax.Array | None, basis: jax.Array | None = None, stride: Any = 1
    ) -> jax.Array:
        def work(z: jax.Array, weights: jax.Array | None, *_: Any) -> tuple[None, jax.Array]:
            z = z if basis is None else dot(z, basis)
            return None, _symmetric_product(z if weights is None else z * weights[:, None], z)

        return sum_every(stride, *self._pass(work, weights), self._strip_length(stride))

    def column_sums(
        self, weights: jax.Array | None, stride: Any = 1
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        def work(z: jax.Array, weights: Any, _: Any, live: jax.Array | None) -> tuple[None, Any]:
            weights = jnp.ones(len(z), z.dtype) if weights is None else weights
            weights = weights if live is None else jnp.where(live, weights, 0)
            return None, (weights.sum(), dot(weights, z), dot(weights, jnp.abs(z)))

        columns = self.replace(intercept=False)
        return sum_every(stride, *columns._pass(work, weights), self._strip_length(stride))

    def column_squares(self, weights: jax.Array) -> jax.Array:
        visit, arrays = self._pass(lambda z, weights, *_: (None, dot(weights, z * z)), weights)
        return sweep(visit, arrays, self._length())[1]

    def finite_rows(self) -> jax.Array:
        # A product reads A without a temporary. Zero times infinity is NaN, and tiny factors keep
        # the compiler from dropping the product and finite rows from overflowing.
        tiny = jnp.full(self.matrix.shape[1], 2.0**-100, self.dtype)
        return jnp.isfinite(self.matrix.times(tiny))

    def sketch(self, apply: Apply, rows: int, row_scale: jax.Array | None) -> jax.Array:
        def work(z: jax.Array, scale: jax.Array | None, offset: jax.Array, _: Any) -> Any:
            start = 0 if len(z) == self.shape[0] else offset
            return None, apply(z if scale is None else z * scale[:, None], start)

        return sweep(*self._pass(work, row_scale), self._length(8 * rows))[1]

    def group_sums(self, weights: jax.Array, groups: jax.Array, count: int) -> jax.Array:
        def work(z: jax.Array, rows: tuple[jax.Array, jax.Array], *_: Any) -> Any:
            return None, jax.ops.segment_sum(z * rows[0][:, None], rows[1], count)

        return sweep(*self._pass(work, (weights, groups)), self._length(count))[1]


def _symmetric_product(left: jax.Array, right: jax.Array) -> jax.Array:
    """`left.T @ right` where that is symmetric. Wide products skip the lower blocks."""
    half = left.shape[1] // 2
    if half < 128:
        return transposed_dot(left, right)
    corner = transposed_dot(left[:, :half], right[:, half:])
    first = _symmetric_product(left[:, :half], right[:, :half])
    second = _symmetric_product(left[:, half:], right[:, half:])
    return jnp.block([[first, corner], [corner.T, second]])
