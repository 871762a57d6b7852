"""What solvers may ask of any matrix. Two products define it, and the rest has defaults."""

from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from sketchjax.core.products import gram_of
from sketchjax.core.tracing import pytree


class SketchHooks(Protocol):
    """What a matrix needs of a sketch. `Sketch` documents each hook."""

    @property
    def shape(self) -> tuple[int, int]: ...
    @property
    def scatters(self) -> bool: ...
    def apply_dense(self, block: jax.Array, start: jax.Array | None) -> jax.Array: ...
    def apply_sparse(self, block: Any, start: jax.Array | None) -> jax.Array: ...
    def apply_transposed(self, matrix: jax.Array) -> jax.Array: ...
    def apply_computed(self, matrix: "LinearOperator", start: jax.Array | None) -> jax.Array: ...


class LinearOperator:
    """An n×d matrix A. A storage overrides whatever it can do faster than by products."""

    @property
    def shape(self) -> tuple[int, int]:
        raise NotImplementedError

    @property
    def dtype(self) -> np.dtype:
        raise NotImplementedError

    def times(self, x: jax.Array) -> jax.Array:
        """A @ x, for x of shape (d,) or (d, t)."""
        raise NotImplementedError

    def transposed_times(self, y: jax.Array) -> jax.Array:
        """A.T @ y, for y of shape (n,) or (n, t)."""
        raise NotImplementedError

    @property
    def stored(self) -> int:
        """How many numbers a product reads."""
        return self.shape[0] * self.shape[1]

    @property
    def sharded(self) -> bool:
        """Whether the rows may lie on several devices, so that a pass must not slice them."""
        return False

    @property
    def has_cheap_rows(self) -> bool:
        """Whether `take` and `block` cost far less than a product, as for a dense array."""
        return False

    @property
    def T(self) -> "LinearOperator":
        return Transposed(self)

    def take(self, indices: jax.Array) -> jax.Array:
        """The rows at `indices`, as a dense array."""
        return self.transposed_times(jax.nn.one_hot(indices, self.shape[0], dtype=self.dtype).T).T

    def block(self, offset: Any, length: int) -> jax.Array:
        """`length` rows from `offset` on, as a dense array."""
        return self.take(offset + jnp.arange(length, dtype=jnp.result_type(offset)))

    def todense(self) -> jax.Array:
        return self.times(jnp.eye(self.shape[1], dtype=self.dtype))

    def sketched(self, sketch: SketchHooks, start: jax.Array | None = None) -> jax.Array:
        """S @ A. With a `start`, these rows are those of a longer matrix from there on."""
        return sketch.apply_dense(self.todense(), start)

    def sketched_columns(self, sketch: SketchHooks) -> jax.Array:
        """S @ A.T."""
        return sketch.apply_transposed(self.todense())

    def gram_products(self, x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Y.T @ Y, A.T @ Y and roughly the largest |entry| of Y = A @ x, for a matrix x."""
        Y = self.times(x)
        return gram_of(Y), self.transposed_times(Y), jnp.maximum(Y.max(), -Y.min())

    def design(self, live: jax.Array | None = None, intercept: bool = False) -> Any:
        """The `Design` that shifts and scales this storage, with no shift and no gain yet."""
        raise NotImplementedError

    def over(self, unit: Any) -> "LinearOperator":
        """A/unit, without a copy."""
        return self.centred(None, unit)

    def centred(self, center: jax.Array | None, unit: Any = 1.0) -> Any:
        """The `Design` (A − center)/unit. A large offset cancels no digits in its products."""
        return self.design().about(center).over(unit)


@pytree
class Transposed(LinearOperator):
    """The transpose of `matrix`, without a copy."""

    matrix: LinearOperator

    @property
    def shape(self) -> tuple[int, int]:
        return self.matrix.shape[::-1]

    @property
    def dtype(self) -> np.dtype:
        return self.matrix.dtype

    @property
    def T(self) -> LinearOperator:
        return self.matrix

    def times(self, x: jax.Array) -> jax.Array:
        return self.matrix.transposed_times(x)

    def transposed_times(self, y: jax.Array) -> jax.Array:
        return self.matrix.times(y)

    def todense(self) -> jax.Array:
        return self.matrix.todense().T

    def sketched(self, sketch: SketchHooks, start: jax.Array | None = None) -> jax.Array:
        return self.matrix.sketched_columns(sketch)

    def over(self, unit: Any) -> LinearOperator:
        return self.matrix.over(unit).T
