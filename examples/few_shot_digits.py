"""A few-shot head: features are trained through the fit of a head for each small task.

A task has five labelled images of each of five digits, and the test tasks use other images. The
head is a ridge regression on one-hot targets, or a Huber one. Such targets are mostly zero, so an
estimated scale would fall to 0: they need a fixed one.

The data is the optical digits of Alpaydin and Kaynak (UCI), as scikit-learn ships them.
Run `python examples/few_shot_digits.py [picture.png]`.
"""

import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from sklearn.datasets import load_digits

import sketchjax as sj
from sketchjax.losses import L2, Huber

WAYS, SHOTS, QUERIES, WIDTH = 5, 5, 10, 128
RIDGE, SCALE, TEMPERATURE = 1.0, 0.2, 10
KEY = jax.random.key(0)


def tasks(rng, images_by_digit, count):
    """The support and the query images, in the order of their labels."""
    picks = np.array(
        [
            [rng.choice(images_by_digit[d], SHOTS + QUERIES, replace=False) for d in digits[:WAYS]]
            for digits in (rng.permutation(10) for _ in range(count))
        ]
    )
    return [part.reshape(count, -1, 64) for part in np.split(picks, [SHOTS], axis=2)]


def features(weights, images):
    hidden = jax.nn.relu(images @ weights)
    return hidden / jnp.linalg.norm(hidden, axis=-1, keepdims=True)


def scores(weights, support, labels, queries, loss):
    """Leading axes are a batch, so this fits one head for each task."""
    targets = jax.nn.one_hot(labels, WAYS)
    heads = sj.regress(KEY, features(weights, support), targets, loss, ridge=RIDGE, scale=SCALE)
    return heads.predict(features(weights, queries))


def labels_of(count, each):
    return np.tile(np.repeat(np.arange(WAYS), each), (count, 1))


def train(rng, weights, images_by_digit, steps=300, batch=16):
    optimiser = optax.adam(1e-3)

    def cost(weights, support, queries):
        logits = TEMPERATURE * scores(weights, support, labels_of(batch, SHOTS), queries, L2())
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels_of(batch, QUERIES))

    @jax.jit
    def step(weights, state, *images):
        value, gradient = jax.value_and_grad(lambda w: cost(w, *images).mean())(weights)
        updates, state = optimiser.update(gradient, state)
        return optax.apply_updates(weights, updates), state, value

    state, history = optimiser.init(weights), []
    for _ in range(steps):
        weights, state, value = step(weights, state, *tasks(rng, images_by_digit, batch))
        history.append(value)
    return weights, np.array(history)


def accuracy(weights, images_by_digit, loss, count=200):
    support, queries = tasks(np.random.default_rng(1), images_by_digit, count)
    guesses = scores(weights, support, labels_of(count, SHOTS), queries, loss).argmax(-1)
    return float(np.mean(guesses == labels_of(count, QUERIES)))


def main(path):
    digits, rng = load_digits(), np.random.default_rng(0)
    images = (digits.data - digits.data.mean(0)).astype(np.float32) / 16
    halves = [np.array_split(images[digits.target == digit], 2) for digit in range(10)]
    seen, unseen = zip(*halves, strict=True)
    first = jax.random.normal(KEY, (64, WIDTH)) / 8
    weights, history = train(rng, first, seen)

    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
    left.plot(history, linewidth=1)
    left.set(xlabel="step", ylabel="cross-entropy", title="Training through the ridge head")
    for name, loss in [("ridge head", L2()), ("Huber head", Huber())]:
        found = [accuracy(own, unseen, loss) for own in (first, weights)]
        print(f"{name}: {found[0]:.1%} right on random features, {found[1]:.1%} on trained ones")
        right.plot(["random features", "trained features"], found, marker="o", label=name)
    right.set(xlim=(-0.4, 1.4), ylabel="accuracy", title="Tasks on other images")
    right.legend(frameon=False)
    for axis in (left, right):
        axis.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=120)
    print(f"Wrote {path}")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "few_shot_digits.png")
