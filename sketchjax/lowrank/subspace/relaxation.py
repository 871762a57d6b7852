"""For p > 2: Deshpande, Tulsiani and Vishnoi's convex relaxation, with random rounding."""

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.core.hashing import gaussian
from sketchjax.core.products import dot, transposed_dot

_FRANK_WOLFE_STEPS = 40


def relaxed_optimum(
    points: jax.Array, weights: jax.Array, beyond: jax.Array, p: jax.Array, rank: int
) -> jax.Array:
    """The X that minimises Σ w·(aᵀXa + beyond)^(p/2) over 0 ⪯ X ⪯ I with trace d − rank.

    The corners of that set are the projections away from `rank` directions, so each Frank-Wolfe
    step is one weighted eigenproblem, and a line search on the squared distances.
    """
    d = points.shape[1]
    identity, lengths = jnp.eye(d, dtype=points.dtype), (points**2).sum(1)
    steps = 0.7 ** jnp.arange(24, dtype=points.dtype)

    def advance(_: int, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        X, squares = state
        largest = squares.max() + jnp.finfo(points.dtype).tiny
        slopes = weights * (squares / largest) ** (p / 2 - 1)
        V = jnp.linalg.eigh(transposed_dot(points * slopes[:, None], points))[1][:, d - rank :]
        corner = jnp.maximum(lengths - (dot(points, V) ** 2).sum(1), 0) + beyond
        trials = squares + steps[:, None] * (corner - squares)
        best = jnp.argmin((weights * (trials / largest) ** (p / 2)).sum(1))
        return X + steps[best] * (identity - dot(V, V.T) - X), trials[best]

    share = 1 - rank / d
    start = share * identity, share * lengths + beyond
    return lax.fori_loop(0, _FRANK_WOLFE_STEPS, advance, start)[0]


def rounded(key: jax.Array, X: jax.Array, rank: int, count: int) -> jax.Array:
    """`count` random d×rank bases, whose squared distances have about the means that X gives.

    The eigenvectors are packed greedily into d − rank bins of like total eigenvalue. Each bin's
    sum, with random signs, is one normal of the subspace.
    """
    d, bins = len(X), len(X) - rank
    values, vectors = (jnp.flip(part, -1) for part in jnp.linalg.eigh(X))
    values = jnp.maximum(values, 0)

    def place(loads: jax.Array, value: jax.Array) -> tuple[jax.Array, jax.Array]:
        lightest = jnp.argmin(loads)
        return loads.at[lightest].add(value), lightest

    loads, extra = lax.scan(place, values[:bins], values[bins:])
    owner = jnp.concatenate([jnp.arange(bins), extra])
    signs = jnp.where(gaussian(key, count, d, X.dtype) < 0, -1, 1)
    parts = signs * jnp.sqrt(values / loads[owner])
    # The subspace is what is left of the last eigenvectors, once their bins' normals are removed.
    overlap = parts[:, :, None] * parts[:, None, bins:] * (owner[:, None] == extra)
    return dot(vectors, jnp.eye(d, dtype=X.dtype)[:, bins:] - overlap)
