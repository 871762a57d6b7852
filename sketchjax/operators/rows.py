"""Products with some rows of a standardised matrix."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.core.products import dot, transposed_dot
from sketchjax.core.tuning import fuses_reductions

_PANEL_WIDTH = 200


class Rows(NamedTuple):
    """[columns, ones] if `intercept`, else `columns`. A dead row is zero in both.

    The two stay apart because one more column would spoil the alignment of the others.
    """

    columns: jax.Array
    ones: jax.Array
    intercept: bool

    def whole(self) -> jax.Array:
        return jnp.column_stack([self.columns, self.ones]) if self.intercept else self.columns

    def times(self, x: jax.Array) -> jax.Array:
        if not self.intercept:
            return dot(self.columns, x)
        return (
            dot(self.columns, x[:-1]) + (self.ones if x.ndim == 1 else self.ones[:, None]) * x[-1]
        )

    def combine(self, y: jax.Array, precise: bool = False) -> jax.Array:
        """y @ self, for one row y or a few. A sum is more `precise` than a product."""
        if not (precise or fuses_reductions()):
            sums = dot(y, self.columns)
        elif y.ndim == 2:
            return jnp.stack([self.combine(row, precise) for row in y])
        else:
            sums = (y[:, None] * self.columns).sum(0)
        if not self.intercept:
            return sums
        return jnp.concatenate([sums, (y * self.ones).sum(-1, keepdims=True)], axis=-1)

    def combine_exactly(self, y: jax.Array) -> jax.Array:
        """y @ self, rounding only each product. The columns must have a mean square near 1."""
        terms, bound = y[:, None] * self.whole(), 4 * jnp.sqrt(dot(y, y) * len(y))
        bound = jnp.minimum(bound, jnp.finfo(y.dtype).max / 4)
        # Rounded to the last place of a bound on their sum, the leading parts add up exactly.
        leading = (terms + bound) - bound
        return leading.sum(0) + (terms - leading).sum(0)

    def gram(self, weights: jax.Array | None, basis: jax.Array | None) -> jax.Array:
        rows = self.columns if basis is None else self.times(basis)
        gram = _symmetric_product(rows if weights is None else rows * weights[:, None], rows)
        if basis is not None or not self.intercept:
            return gram
        edge = self.combine(self.ones if weights is None else weights)
        return jnp.vstack([jnp.column_stack([gram, edge[:-1]]), edge])


def _symmetric_product(left: jax.Array, right: jax.Array) -> jax.Array:
    """`left.T @ right` where that is symmetric. Wide products skip the lower blocks."""
    parts = min(left.shape[1] // _PANEL_WIDTH, 8)
    if parts < 2:
        return transposed_dot(left, right)
    # With a transposed copy of its left factor, a wide product is 1.7 times faster on a CPU.
    lefts = lax.optimization_barrier([panel.T for panel in jnp.array_split(left, parts, axis=1)])
    rights = jnp.array_split(right, parts, axis=1)
    upper = {(i, j): dot(lefts[i], rights[j]) for i in range(parts) for j in range(i, parts)}
    return jnp.block(
        [[upper[i, j] if i <= j else upper[j, i].T for j in range(parts)] for i in range(parts)]
    )
