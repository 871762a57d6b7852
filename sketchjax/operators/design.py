"""The one wrapper that shifts and scales a matrix: Z = [(A − shift)·gain, 1]."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sketchjax.core.indexing import along_rows
from sketchjax.core.products import dot
from sketchjax.core.tracing import Replaceable, pytree, static
from sketchjax.operators.base import LinearOperator, SketchHooks
from sketchjax.operators.rows import Rows

#: Up to this many entries, a step's time goes to its overhead and not to reading A.
SMALL_ENTRIES = 3 << 18
# How many columns of a product exist at once, where they cannot be made a block at a time.
_COLUMN_GROUP = 8


@pytree
class Design(LinearOperator, Replaceable):
    """Z is n×k: the d columns of `matrix`, then a column of ones if `intercept`.

    This class subtracts the shift after each product, so it fills in no zero of a sparse matrix.
    Row weights of None mean ones.
    """

    matrix: Any
    shift: jax.Array  # (d,)
    gain: jax.Array  # (d,), or one number
    #: Rows where it is False read as zeros. With any `live`, so do entries that are not finite.
    live: jax.Array | None
    intercept: bool = static()
    #: Products with Z.T take a little longer, to add with no more error than a QR factorisation.
    precise: bool = static(default=False)
    #: False promises that the shift is zero.
    has_shift: bool = static(default=True)
    #: What was lost in rounding a mean to `shift`. It is subtracted too.
    residue: jax.Array | None = None

    @classmethod
    def of(cls, matrix: LinearOperator, live: jax.Array | None, intercept: bool) -> Self:
        zeros = jnp.zeros(matrix.shape[1], matrix.dtype)
        return cls(matrix, zeros, zeros + 1, live, intercept)

    @property
    def shape(self) -> tuple[int, int]:
        return self.matrix.shape[0], self.matrix.shape[1] + self.intercept

    @property
    def dtype(self) -> np.dtype:
        return self.matrix.dtype

    @property
    def stored(self) -> int:
        return self.matrix.stored

    @property
    def sharded(self) -> bool:
        return self.matrix.sharded

    @property
    def has_cheap_rows(self) -> bool:
        return self.matrix.has_cheap_rows

    @property
    def is_large(self) -> bool:
        """Whether it is dense, and so large that passes over it are what a solver must save."""
        return self.has_cheap_rows and self.shape[0] * self.shape[1] > SMALL_ENTRIES

    @property
    def is_small(self) -> bool:
        """Whether it is dense, and so small that a copy on one device costs little."""
        return self.has_cheap_rows and not (self.is_large or self.sharded)

    @property
    def strips(self) -> int:
        """Into how many strips a pass with a `stride` is split. It reads every `stride`-th."""
        return 1

    @property
    def gram_cost(self) -> float:
        """Roughly how many products with Z and its transpose cost as much as one `gram`."""
        return self.shape[1]

    # Other shifts and gains.

    @property
    def center(self) -> jax.Array | None:
        """The shift, or None."""
        return self.shift if self.has_shift else None

    @property
    def unit(self) -> jax.Array:
        """What a 1 in Z stands for in A."""
        return 1 / self.gain

    def about(self, center: jax.Array | None) -> Self:
        """A − center, with one number for its gain."""
        shift, gain = self.shift if center is None else center, jnp.ones((), self.dtype)
        return self.replace(shift=shift, gain=gain, has_shift=center is not None)

    def over(self, unit: Any) -> Self:
        return self.replace(gain=self.gain / unit)

    def precentred(self) -> Self:
        """The same Z, ready for whichever shift an intercept calls for. `live` must then stay."""
        return self

    def with_gain_applied(self) -> Self:
        """The same Z from a scaled copy of A, so that products of A with itself stay in range."""
        shift, residue = jax.tree.map(lambda row: row * self.gain, (self.shift, self.residue))
        matrix, gain = self.matrix.scale_columns(self.gain), jnp.ones_like(self.gain)
        return self.replace(matrix=matrix, shift=shift, gain=gain, residue=residue)

    def to_coefficients(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The coefficients and intercept that give the same fitted values on A as x does on Z."""
        coef = x[: len(self.shift)] * self.gain
        if not self.intercept:
            return coef, jnp.zeros((), x.dtype)
        return coef, x[-1] - (self.shift * coef).sum()

    def from_coefficients(self, coef: jax.Array, intercept: jax.Array) -> jax.Array:
        """The inverse of `to_coefficients`."""
        x = coef / self.gain
        return jnp.append(x, intercept + (self.shift * coef).sum()) if self.intercept else x

    # Products.

    @property
    def offset(self) -> jax.Array:
        """The (d,) row of Z that a product subtracts after it has summed."""
        return (self.shift if self.residue is None else self.shift + self.residue) * self.gain

    @property
    def cancelled(self) -> jax.Array | None:
        """For each column of Z, the size of `offset`, or None if no digits cancel."""
        return jnp.pad(jnp.abs(self.offset), (0, 1)) if self.intercept else None

    def _factors(self) -> tuple[Any, jax.Array]:
        """A matrix and a gain whose product is Z, but for the offset and the ones."""
        return self.matrix, self.gain

    def _mask(self, rows: jax.Array | None) -> jax.Array:
        rows = jnp.ones(self.shape[0], self.dtype) if rows is None else rows
        return rows if self.live is None else jnp.where(self.live, rows.T, 0).T

    def _less_offset(self, columns: jax.Array, ones: jax.Array) -> jax.Array:
        """Y @ Z, from Y @ (A·gain) and Y @ 1."""
        ones = ones[..., None]
        columns = columns - ones * self.offset if self.has_shift else columns
        return jnp.concatenate([columns, ones], axis=-1) if self.intercept else columns

    def times(self, x: jax.Array) -> jax.Array:
        (matrix, gain), slopes = self._factors(), x[: len(self.shift)]
        # Scaled afterwards, small entries of x cannot underflow. But a sparse product can be
        # larger than its matrix, and is not copied just for that.
        if gain.ndim or (not self.has_cheap_rows and len(x) < self.shape[0]):
            product = matrix.times((gain * slopes.T).T)
        else:
            product = matrix.times(slopes) * gain
        constant = (x[-1] if self.intercept else 0) - dot(self.offset, slopes)
        return self._mask(product + constant if self.has_shift else product)

    def transposed_times(self, y: jax.Array) -> jax.Array:
        (matrix, gain), y = self._factors(), self._mask(y)
        return self._less_offset(gain * matrix.transposed_times(y).T, y.sum(0)).T

    def round_trip(
        self, x: jax.Array, respond: Callable[[jax.Array, Any], jax.Array], rows: Any
    ) -> tuple[jax.Array, jax.Array]:
        """u = Z @ x and respond(u, rows) @ Z, for an elementwise `respond`."""
        product = self.times(x)
        return product, self.transposed_times(respond(product, rows).T).T

    def take(self, indices: jax.Array) -> jax.Array:
        live = self.live[indices] if self.live is not None and self.live.ndim else self.live
        return self.standardised(self.matrix.take(indices), live).whole()

    def todense(self) -> jax.Array:
        return self.standardised(self.matrix.todense(), self.live).whole()

    def standardised(self, rows: jax.Array, live: jax.Array | None) -> Rows:
        """Some rows of Z, from those of `matrix` and of `live`."""
        if self.live is not None:
            rows = jnp.where(jnp.isfinite(rows), rows, self.shift)
        rows = rows - self.shift if self.has_shift else rows
        rows = rows if self.residue is None else rows - self.residue
        rows, ones = rows * self.gain, jnp.ones(len(rows), rows.dtype)
        if live is not None and live.ndim:
            rows, ones = jnp.where(live[:, None], rows, 0), live.astype(rows.dtype)
        return Rows(rows, ones, self.intercept)

    def sketched(self, sketch: SketchHooks, start: jax.Array | None = None) -> jax.Array:
        matrix, gain = self._factors()
        ones = sketch.apply_dense(self._mask(None)[:, None], start)[:, 0]
        return self._less_offset(matrix.sketched(sketch, start) * gain, ones)

    def sketched_columns(self, sketch: SketchHooks) -> jax.Array:
        """For one gain, and no intercept."""
        matrix, gain = self._factors()
        product = matrix.sketched_columns(sketch) * gain
        return (
            product - sketch.apply_dense(self.offset[:, None], None) if self.has_shift else product
        )

    def sketch_weighted(self, sketch: SketchHooks, roots: jax.Array | None) -> jax.Array:
        """S @ diag(roots) @ Z. A row with a root of 0 may hold anything."""
        raise NotImplementedError

    def squared_norms(self, *bases: jax.Array, beside: jax.Array | None = None) -> jax.Array:
        """The squared length of each row of [Z, beside] @ basis, a column for each basis."""
        k, (basis, owners) = self.shape[1], side_by_side(bases)

        def add(total: jax.Array, group: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
            product = self.times(group[0][:k])
            return total + sum_squares(product, beside, group[0][k:], group[1]), None

        zeros = jnp.zeros((self.shape[0], len(bases)), self.dtype)
        return lax.scan(add, zeros, (_in_groups(basis), _in_groups(owners)))[0]

    def gram(
        self, weights: jax.Array | None, basis: jax.Array | None = None, stride: Any = None
    ) -> jax.Array:
        """Yᵀ·diag(weights)·Y for Y = Z @ basis, to at least half of the digits."""
        identity = jnp.eye(self.shape[1], dtype=self.dtype)
        return self.gram_by_products(weights, identity if basis is None else basis)

    def gram_by_products(self, weights: jax.Array | None, basis: jax.Array) -> jax.Array:
        """`gram` from Y itself, which does not square the condition number of Z."""

        def columns(group: jax.Array) -> jax.Array:
            return self.transposed_times(scale_rows(self.times(group), weights)).T

        products = lax.map(columns, _in_groups(basis)).reshape(-1, len(basis))
        return dot(products[: basis.shape[1]], basis)

    def column_means(self) -> jax.Array:
        """The (k,) means of Z, with no digits cancelled."""
        # As a product: XLA's own sums down the columns of a wide matrix are ten times slower.
        ones = jnp.ones((self.shape[0], 1), self.dtype)
        return self.transposed_times(ones)[:, 0] / self.shape[0]

    # What only a storage can tell.

    def column_sizes(
        self, weights: jax.Array | None, blur: jax.Array, stride: Any = None
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The rows' weight, the (d,) means of |Z|, and where any |Z| exceeds `blur`.

        The means are weighted by √weights, which keeps weights·Z² in range for any weights.
        """
        raise NotImplementedError

    def column_squares(self, weights: jax.Array) -> jax.Array:
        """The diagonal of `gram(weights)`."""
        raise NotImplementedError

    def stored_squares(self) -> jax.Array | None:
        """The squared length of each row of Z + `offset`, or None if the rows are cheap to read."""
        return None

    def finite_rows(self) -> jax.Array:
        """Which rows of `matrix` hold no NaN or infinity."""
        raise NotImplementedError

    def group_sums(self, weights: jax.Array, groups: jax.Array, count: int) -> jax.Array:
        """The (count, k) sums of the weighted rows of Z in each group."""
        raise NotImplementedError


def about_the_mean(matrix: LinearOperator) -> Design:
    """The matrix less its mean row."""
    plain = matrix.centred(None)
    rough = lax.stop_gradient(_rounded(plain.column_means()))
    # The second sum repairs the rounding of the first, which matters under a large offset.
    repair = _rounded(plain.replace(shift=rough, has_shift=True).column_means())
    center = rough + repair
    return matrix.centred(center).replace(residue=lax.stop_gradient(repair - (center - rough)))


def _rounded(x: jax.Array) -> jax.Array:
    """x less its last bit. That keeps XLA from fusing it, unrounded, into only some of its uses."""
    info = jnp.finfo(x.dtype)
    return lax.reduce_precision(x, info.nexp, info.nmant - 1)


def scale_rows(rows: jax.Array, factors: jax.Array | None) -> jax.Array:
    """A row with a factor of 0 may hold anything."""
    if factors is None:
        return rows
    return jnp.where(along_rows(factors, rows) == 0, 0, along_rows(factors, rows) * rows)


def side_by_side(bases: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
    """The columns of all `bases`, and a table of zeros and ones that says whose each is."""
    identity = np.eye(len(bases), dtype=bases[0].dtype)
    return jnp.hstack(bases), jnp.asarray(np.repeat(identity, [b.shape[1] for b in bases], 1))


def sum_squares(
    product: jax.Array, beside: jax.Array | None, basis: jax.Array, owners: jax.Array
) -> jax.Array:
    """The squares of `product` + `beside` @ `basis`, summed over the columns of each owner."""
    product = product if beside is None else product + dot(beside, basis)
    # On a CPU, a product with zeros and ones is several times faster than sums of short rows. It
    # would turn an infinite square into NaN.
    ceiling = jnp.finfo(product.dtype).max / (2 * product.shape[1])
    sums = dot(jnp.minimum(product**2, ceiling), owners.T)
    return jnp.where(sums >= ceiling, jnp.inf, sums)


def _in_groups(columns: jax.Array) -> jax.Array:
    size = min(_COLUMN_GROUP, columns.shape[1])
    padded = jnp.pad(columns, ((0, 0), (0, -columns.shape[1] % size)))
    return padded.reshape(len(columns), -1, size).transpose(1, 0, 2)
