"""Train a feature network through a regression head, with a fifth of the labels corrupted.

Each step fits the head exactly on one half of a batch and scores it on the other. The gradient
reaches the network through that fit. The features are bfloat16, and the step compiles once.
Run `python examples/robust_head.py [picture.png]`.
"""

import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax

import sketchjax as sj
from sketchjax.losses import L2, Huber

HEADS = {"least-squares head": L2(), "Huber head": Huber(0.1)}
WIDTHS, ROWS, BATCH = (1, 32, 12), 1024, 512
GRID = np.linspace(-3, 3, 300, dtype=np.float32)[:, None]


def truth(x):
    return np.sin(3 * x[:, 0]) * np.exp(-(x[:, 0] ** 2) / 6) + 0.3 * np.abs(x[:, 0])


def corrupted_data(rng):
    x = rng.uniform(-3, 3, (ROWS, 1))
    y = truth(x) + rng.normal(0, 0.05, ROWS) + (rng.random(ROWS) < 0.2) * rng.normal(2, 3, ROWS)
    return x.astype(np.float32), y.astype(np.float32)


def features(layers, x):
    for weight, bias in layers:
        x = jnp.tanh(x @ weight + bias)
    return x.astype(jnp.bfloat16)


def train(loss, steps=300):
    """The predictions on `GRID`, and each step's root mean square error against the truth."""
    rng, key, optimiser = np.random.default_rng(0), jax.random.key(0), optax.adam(0.02)
    x, y = corrupted_data(rng)
    layers = [
        (rng.normal(0, rows**-0.5, (rows, width)), rng.normal(0, 0.5, width))
        for rows, width in zip(WIDTHS, WIDTHS[1:], strict=False)
    ]
    layers = jax.tree.map(jnp.float32, layers)

    def held_out_loss(layers, x, y):
        (A, A_held), (b, b_held) = jnp.split(features(layers, x), 2), jnp.split(y, 2)
        head = sj.regress(key, A, b, loss, intercept=True, ridge=1e-2, scale=1.0)
        return loss(b_held - head.predict(A_held)).mean(), head

    @jax.jit
    @chex.assert_max_traces(n=1)
    def step(layers, state, x, y):
        gradient, head = jax.grad(held_out_loss, has_aux=True)(layers, x, y)
        updates, state = optimiser.update(gradient, state)
        return optax.apply_updates(layers, updates), state, head.predict(features(layers, GRID))

    chex.clear_trace_counter()
    state, errors = optimiser.init(layers), []
    for _ in range(steps):
        rows = rng.choice(ROWS, BATCH, replace=False)
        layers, state, predicted = step(layers, state, x[rows], y[rows])
        errors.append(np.sqrt(np.mean((np.asarray(predicted) - truth(GRID)) ** 2)))
    return predicted, np.array(errors)


def main(path):
    import matplotlib.pyplot as plt

    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
    left.scatter(*corrupted_data(np.random.default_rng(0)), s=5, color="0.7", linewidths=0)
    for (name, loss), colour in zip(HEADS.items(), ("tab:red", "tab:blue"), strict=True):
        predicted, errors = train(loss)
        print(f"{name}: error {errors[0]:.3f} at first, {errors[-20:].mean():.3f} after training")
        left.plot(GRID, predicted, color=colour, linewidth=2)
        right.semilogy(errors, color=colour, label=name)
    left.plot(GRID, truth(GRID), "k:", label="truth")
    left.set(title="A fifth of the labels are corrupt", xlabel="x", ylabel="y", ylim=(-2, 4))
    right.set(title="Error against the truth", xlabel="step", ylabel="root mean square")
    ticks = [0.02, 0.05, 0.1, 0.2, 0.5, 1]
    right.set_yticks(ticks, map(str, ticks))
    right.set_yticks([], minor=True)
    left.legend()
    right.legend()
    figure.savefig(path, dpi=120)
    print(f"Wrote {path}")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "robust_head.png")
