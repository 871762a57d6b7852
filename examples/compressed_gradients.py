"""Data-parallel training in which the devices exchange sketches of their gradients.

Sketches with one key add up, so the sum over devices is the sketch of the whole gradient. A fresh
key at each step makes the decoded gradient unbiased, and its noise shrinks with the gradient.
It runs on all GPUs, or else on four CPU devices.
Run `python examples/compressed_gradients.py [picture.png]`.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, PartitionSpec

import sketchjax as sj

WIDTHS, ROWS_PER_DEVICE = (8, 48, 48, 1), 128
SIZE = sum((rows + 1) * width for rows, width in zip(WIDTHS, WIDTHS[1:], strict=False))


def problem():
    """The first layers, and the rows of all devices."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(ROWS_PER_DEVICE * jax.device_count(), WIDTHS[0]))
    layers = [
        (rng.normal(0, rows**-0.5, (rows, width)), np.zeros(width))
        for rows, width in zip(WIDTHS, WIDTHS[1:], strict=False)
    ]
    return jax.tree.map(jnp.float32, (layers, x, np.sin(x[:, 0] + x[:, 1]) + np.tanh(x[:, 2])))


def loss(layers, x, y):
    for weight, bias in layers[:-1]:
        x = jnp.tanh(x @ weight + bias)
    return optax.l2_loss((x @ layers[-1][0] + layers[-1][1])[:, 0], y).mean()


def trainer(m, steps=1500):
    """A function from `problem()` to the loss at each step. An m of None sends whole gradients."""
    optimiser = optax.sgd(0.02, momentum=0.8)

    def mean_gradient(key, gradient):
        if m is None:
            return jax.lax.pmean(gradient, "rows")
        sketched = jax.lax.pmean(sj.tree_sketch(key, gradient, m), "rows")
        return sj.tree_unsketch(key, sketched, gradient)

    def on_one_device(layers, x, y):
        def step(carry, key):
            layers, state = carry
            value, gradient = jax.value_and_grad(loss)(layers, x, y)
            updates, state = optimiser.update(mean_gradient(key, gradient), state)
            return (optax.apply_updates(layers, updates), state), value

        keys = jax.random.split(jax.random.key(0), steps)
        return jax.lax.scan(step, (layers, optimiser.init(layers)), keys)[1][None]

    rows = PartitionSpec("rows")
    # With check_vma on, JAX would itself sum the whole gradients of the shared layers.
    on_all_devices = jax.shard_map(
        on_one_device,
        mesh=Mesh(jax.devices(), "rows"),
        in_specs=(PartitionSpec(), rows, rows),
        out_specs=rows,
        check_vma=False,
    )
    return jax.jit(lambda *data: on_all_devices(*data).mean(0))


def main(path):
    import matplotlib.pyplot as plt

    figure, axis = plt.subplots(figsize=(7, 4), layout="constrained")
    for m in (None, SIZE // 10, SIZE // 100):
        losses = np.asarray(trainer(m)(*problem()))
        label = f"whole gradients: {SIZE:,} numbers" if m is None else f"sketches of {m} numbers"
        print(f"{label}: loss {losses[0]:.4f} at first, {losses[-1]:.4f} after training")
        axis.semilogy(losses, label=label)
    axis.set(xlabel="step", ylabel="training loss")
    axis.set_title(f"Training on {jax.device_count()} devices")
    axis.legend(title="each device sends, in each step")
    figure.savefig(path, dpi=120)
    print(f"Wrote {path}")


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    main(sys.argv[1] if len(sys.argv) > 1 else "compressed_gradients.png")
