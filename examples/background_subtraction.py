"""Separate the moving objects in a video from its background.

Each frame is a row. A still scene under two changing lights has rank two, and whatever moves is a
gross error in a few entries. The SVD smears the objects into the background; the L1 fit does not.

    python examples/background_subtraction.py [picture.png]
"""

import sys

import jax
import matplotlib.pyplot as plt
import numpy as np

import sketchjax as sj

FRAMES, HEIGHT, WIDTH, RANK = 150, 60, 80, 2


def synthetic_video():
    """The frames, their true backgrounds, and where the objects are."""
    rng = np.random.default_rng(0)
    y, x = np.mgrid[:HEIGHT, :WIDTH]
    time = np.linspace(0, 1, FRAMES)[:, None, None]
    windows = (x % 16 > 4) & (y % 12 > 3) & (y < 34)
    street = np.where(y < 36, 0.5 - 0.25 * windows, 0.3 + 0.003 * x)
    lamp = 0.35 * np.exp(-((x - 60) ** 2 + (y - 30) ** 2) / 300)
    background = (1 - 0.4 * time) * street + np.sin(5 * time) ** 2 * lamp

    # The van waits for a fifth of the video, which is what fools the SVD.
    van_x = np.interp(time, [0, 0.4, 0.6, 1], [-15, 25, 25, 130])
    van = (np.abs(x - van_x) < 9) & (np.abs(y - 46) < 6)
    ball = (x - 80 * time) ** 2 + (y - 30 + 22 * np.abs(np.sin(9 * time))) ** 2 < 14
    video = np.where(van, 1.0, np.where(ball, 0.0, background))
    return video + 0.01 * rng.normal(size=video.shape), background, van | ball


def main(path="background_subtraction.png"):
    video, background, objects = synthetic_video()
    A, key = video.reshape(FRAMES, -1), jax.random.key(0)

    fit = sj.robust_low_rank(key, A, RANK)
    robust = np.reshape(fit.reconstruct(), video.shape)
    moving = np.reshape(fit.outliers(A), video.shape)
    plain = np.reshape(sj.svd(key, A, RANK).reconstruct(), video.shape)

    print(fit)
    for name, estimate in [("SVD", plain), ("L1", robust)]:
        error = np.sqrt(np.mean((estimate - background) ** 2))
        print(f"{name} background: root mean square error {error:.4f}")
    print(f"object pixels found: {moving[objects].mean():.1%}")
    print(f"other pixels flagged: {moving[~objects].mean():.2%}")

    shown = [35, 75, 105]
    panels = {"frame": video, "SVD background": plain, "L1 background": robust, "outliers": moving}
    figure, axes = plt.subplots(len(shown), len(panels), figsize=(10, 6), layout="constrained")
    for column, (title, frames) in zip(axes.T, panels.items(), strict=True):
        column[0].set_title(title)
        for axis, index in zip(column, shown, strict=True):
            axis.imshow(frames[index], cmap="gray", vmin=0, vmax=1)
            axis.set_axis_off()
    figure.savefig(path, dpi=90)
    print(f"wrote {path}")


if __name__ == "__main__":
    main(*sys.argv[1:])
