"""Each example's gradient, projected with a sketch, to find the examples that pull alike.

A sketch keeps inner products, so 1,024 numbers stand in for each gradient of a network with 19,210
weights. An example whose gradient is unlike those of its class may have a wrong label.

The data is the optical digits of Alpaydin and Kaynak (UCI), as scikit-learn ships them.
Run `python examples/example_gradients.py [picture.png]`.
"""

import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from sklearn.datasets import load_digits

import sketchjax as sj

WIDTH, SKETCH_SIZE, WRONG = 256, 1024, 50


def cost(network, image, label):
    (inner, inner_bias), (outer, outer_bias) = network
    logits = jax.nn.relu(image @ inner + inner_bias) @ outer + outer_bias
    return optax.softmax_cross_entropy_with_integer_labels(logits, label).mean()


def trained(key, images, labels, steps=30):
    """Stopped early, before it has learned the wrong labels."""
    shapes = zip(jax.random.split(key), [(64, WIDTH), (WIDTH, 10)], strict=True)
    network = [(jax.random.normal(k, shape) / 8, jnp.zeros(shape[1])) for k, shape in shapes]
    optimiser = optax.adam(3e-3)

    def step(_, both):
        updates, state = optimiser.update(jax.grad(cost)(both[0], images, labels), both[1])
        return optax.apply_updates(both[0], updates), state

    return jax.lax.fori_loop(0, steps, step, (network, optimiser.init(network)))[0]


def cosines(rows):
    unit = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    return np.asarray(unit @ unit.T)


def main(path):
    digits, key = load_digits(), jax.random.key(0)
    images, labels = (digits.data / 16).astype(np.float32), digits.target.copy()
    rng = np.random.default_rng(0)
    wrong = rng.permutation(len(labels)) < WRONG
    labels[wrong] = (labels[wrong] + rng.integers(1, 10, WRONG)) % 10
    network = trained(key, images, labels)

    def each_example(reduce):
        one = jax.jit(jax.vmap(lambda *example: reduce(jax.grad(cost)(network, *example))))
        return cosines(one(images, labels))

    sketched = each_example(lambda gradient: sj.tree_sketch(key, gradient, SKETCH_SIZE))
    exact = each_example(lambda gradient: ravel_pytree(gradient)[0])
    print(f"Typical error of a cosine: {np.std(sketched - exact):.3f}")
    same = (labels == labels[:, None]) & ~np.eye(len(labels), dtype=bool)
    agreement = (sketched * same).sum(1) / same.sum(1)
    found = wrong[np.argsort(agreement)[:WRONG]].sum()
    print(f"{found} of the {WRONG} examples that agree least with their class have a wrong label")

    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
    pairs = tuple(rng.integers(len(labels), size=(2, 3000)))
    left.scatter(exact[pairs], sketched[pairs], s=4, alpha=0.4, linewidths=0)
    left.set(xlabel="exact", ylabel="sketched", title="Cosines between two examples' gradients")
    bins = np.linspace(agreement.min(), agreement.max(), 40)
    for name, chosen in [("right label", ~wrong), ("wrong label", wrong)]:
        right.hist(agreement[chosen], bins, alpha=0.7, log=True, label=name)
    right.set(xlabel="mean cosine with its class", ylabel="examples", title="From sketches alone")
    right.legend(frameon=False)
    for axis in (left, right):
        axis.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=120)
    print(f"Wrote {path}")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "example_gradients.png")
