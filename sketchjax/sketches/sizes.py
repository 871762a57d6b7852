"""How many rows a sketch needs to be a subspace embedding."""

import math
from typing import Any

from sketchjax.arguments.data import as_size
from sketchjax.sketches.generated import Gaussian
from sketchjax.sketches.hashed import CountSketch, SparseSign
from sketchjax.sketches.sampling.samplers import leverage_sample
from sketchjax.sketches.srht import SRHT


def sketch_size(family: Any, d: int, eps: float = 0.1, delta: float = 0.01) -> int:
    """Rows enough for ‖SAx‖ = (1 ± eps)‖Ax‖ for all x, except with probability `delta`.

    A is any matrix with d columns. `family` is `CountSketch`, `SparseSign` (with its default of 8
    nonzeros), `Gaussian`, `SRHT` or `leverage_sample` (scaled). The sizes for `CountSketch` and
    `Gaussian` are proven bounds. The others come from tail bounds with practical constants, and
    are tested on coherent matrices. A size above A's row count means that sketching cannot help.

    >>> sketch_size(Gaussian, 10, eps=0.5)
    165
    """
    d = as_size(d, "d")
    for name, value in (("eps", eps), ("delta", delta)):
        if not 0 < value < 1:
            raise ValueError(f"{name} must lie strictly between 0 and 1, got {value}")
    slack = eps * (2 - eps)  # what squared norms may lose
    chebyshev = (d * d + d) / (delta * slack**2)
    chernoff = 2 * (d + 2 * math.log(1 / delta)) * math.log(2 * d / delta) / slack**2
    sizes: dict[Any, float] = {
        CountSketch: chebyshev,
        SparseSign: min(chebyshev, max(chernoff, _few_collisions(d, slack, delta))),
        Gaussian: ((math.sqrt(d) + math.sqrt(2 * math.log(2 / delta))) / eps) ** 2,
        SRHT: chernoff,
        leverage_sample: 2 * chernoff,
    }
    if not any(family is known for known in sizes):
        names = ", ".join(known.__name__ for known in sizes)
        got = getattr(family, "__name__", f"a {type(family).__name__} object")
        raise ValueError(f"family must be one of the ℓ2 embeddings {names}; got {got}")
    return math.ceil(sizes[family])


def _few_collisions(d: int, slack: float, delta: float) -> float:
    """Each collision of two heavy rows distorts by 1/8, so small errors need them to be rare."""
    if slack >= 0.5:
        return 0
    fatal = math.floor(8 * slack) + 1
    trees = (fatal + 1) ** (fatal - 1) / math.factorial(fatal + 1)
    return 64 * d * (2 * d * trees / delta) ** (1 / fatal)
