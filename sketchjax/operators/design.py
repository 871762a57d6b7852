"""The standardised matrix Z = [(A − shift)·gain, 1] of a regression."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from sketchjax.core.tracing import pytree, static
from sketchjax.operators.design_block import Block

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
    def is_small(self) -> bool:
        """Whether it is dense, and so small that a copy costs little."""
        return False

    @property
    def has_cheap_rows(self) -> bool:
        """Whether `take` costs far less than a pass, so that work on a sample saves time."""
        return False

    @property
    def strips(self) -> int:
        """Into how many strips a pass with a `stride` is split. It reads every `stride`-th."""
        return 1

    @property
    def gram_cost(self) -> float:
        """Roughly how many products with Z and its transpose cost as much as one `gram`."""
        raise NotImplementedError

    @property
    def cancelled(self) -> jax.Array | None:
        """For each column of Z, the size of whatever a product subtracts after summing."""
        return None

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def precentred(self) -> Self:
        """The same Z, prepared so that a large offset cancels no digits. `live` must then stay."""
        return self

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

    def column_sizes(
        self, weights: jax.Array | None, blur: jax.Array, stride: Any = 1
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The rows' weight, the (d,) means of |Z|, and where any |Z| exceeds `blur`.

        The means are weighted by √weights, which keeps weights·Z² in range for any weights.
        """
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
        return self.block(self.matrix.take(indices), live).whole()

    def block(self, rows: jax.Array, live: jax.Array | None) -> Block:
        """Some rows of `matrix`, standardised."""
        if self.live is not None:
            rows = jnp.where(jnp.isfinite(rows), rows, self.shift)
        rows, ones = (rows - self.shift) * self.gain, jnp.ones(len(rows), rows.dtype)
        if live is not None and live.ndim:
            rows, ones = jnp.where(live[:, None], rows, 0), live.astype(rows.dtype)
        return Block(rows, ones, self.intercept)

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
