"""Plot how well each sketch embeds a subspace, against its number of rows.

Run `python examples/sketch_error.py [picture.png]`.
"""

import sys

import jax
import matplotlib.pyplot as plt
import numpy as np

import sketchjax as sj

N, D, TRIALS = 20_000, 20, 40
SIZES = [80, 320, 1280, 5120]
FAMILIES = {
    "CountSketch": lambda key, m, U: sj.CountSketch(key, m, N),
    "SparseSign": lambda key, m, U: sj.SparseSign(key, m, N),
    "SRHT": lambda key, m, U: sj.SRHT(key, m, N),
    "Gaussian": lambda key, m, U: sj.Gaussian(key, m, N),
    "uniform sample": lambda key, m, U: sj.uniform_sample(key, m, N),
    "leverage sample": sj.leverage_sample,
}


def distortion(family, m, U):
    """The largest |‖SUx‖ − 1| over unit vectors x and several keys."""
    keys = jax.random.split(jax.random.key(0), TRIALS)
    sketched = [family(key, m, U).scaled() @ U for key in keys]
    return np.abs(np.linalg.svd(sketched, compute_uv=False) - 1).max()


def main(path):
    noise = np.random.default_rng(0).standard_normal((N, D))
    matrices = {
        "Every row matters equally": noise,
        f"{D} rows carry nearly everything": np.eye(N, D) + 1e-3 * noise,
    }
    figure, axes = plt.subplots(1, 2, figsize=(10, 4), sharey=True, layout="constrained")
    for axis, (title, A) in zip(axes, matrices.items(), strict=True):
        U = np.linalg.qr(A)[0].astype(np.float32)
        for (name, family), marker in zip(FAMILIES.items(), "osD^vx", strict=True):
            errors = [distortion(family, m, U) for m in SIZES]
            axis.loglog(SIZES, errors, marker=marker, label=name)
        axis.loglog(SIZES, np.sqrt(D / np.array(SIZES)), "k:", label="√(d/m)")
        axis.set(title=title, xlabel="rows of the sketch, m")
        axis.set_xticks(SIZES, map(str, SIZES))
        axis.set_xticks([], minor=True)
    axes[0].set_ylabel(f"largest error in ‖SAx‖ / ‖Ax‖ over {TRIALS} keys")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right center")
    figure.savefig(path, dpi=120)
    print(f"Wrote {path}")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "sketch_error.png")
