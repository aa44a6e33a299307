"""Tune hyperparameters by their gradients, and compare with `sweep`.

First, one ridge penalty for each feature, by differentiating through `minimize`. Then a learning
rate, by differentiating through training. The data are scikit-learn's diabetes measurements, with
as many columns of noise added.
"""

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_diabetes

import gradtx

STEPS = 30


def load():
    """Training, validation and test sets."""
    x, y = load_diabetes(return_X_y=True)
    x = np.hstack([x / x.std(axis=0), np.random.default_rng(0).normal(size=x.shape)])
    y = (y - y.mean()) / y.std()
    return [(jnp.float32(x[rows]), jnp.float32(y[rows])) for rows in np.s_[:60, 60:260, 260:]]


def error(weights, x, y):
    return ((x @ weights - y) ** 2).mean()


def ridge(log_penalties, train):
    loss = lambda weights: error(weights, *train) + jnp.exp(log_penalties) @ weights**2
    return gradtx.minimize(loss, jnp.zeros(20)).params


def trained(log_rate, train):
    tx = gradtx.adam(jnp.exp(log_rate))

    def step(_, carry):
        updates, state = tx.update(jax.grad(error)(carry[0], *train), carry[1])
        return gradtx.apply_updates(carry[0], updates), state

    return jax.lax.fori_loop(0, STEPS, step, (jnp.zeros(20), tx.init(jnp.zeros(20))))[0]


def descend(inner, start, train, validation):
    """The hyperparameters that minimize the validation error of `inner`, and its weights there."""
    outer = lambda settings: error(inner(settings, train), *validation)
    settings = gradtx.fit(outer, start, (), gradtx.adam(0.1), steps=60, progress=False).params
    return jnp.exp(settings), inner(settings, train)


def main():
    train, validation, test = load()
    options = {"held_out": validation, "keep_params": True, "progress": False}
    scores = {}

    def show(name, weights):
        scores[name] = float(error(weights, *validation))
        print(f"  {name:32} validation {scores[name]:.4f}, test {error(weights, *test):.4f}")

    def shared_ridge(penalty):
        return gradtx.chain(gradtx.add_decayed_weights(2 * penalty), gradtx.sgd(0.05))

    grid = np.geomspace(0.01, 3, 12)
    best = gradtx.sweep(error, jnp.zeros(20), train, shared_ridge, grid, steps=500, **options).best
    penalties, weights = descend(ridge, jnp.full(20, -1.0), train, validation)
    real, noise = np.median(penalties.reshape(2, 10), axis=1)
    print(f"Ridge. The sweep chose {best}.")
    print(f"By gradient, the median penalty is {real:.2f} on measurements, {noise:.2f} on noise.")
    show("one penalty, by sweep", best.params[0, -1])
    show("twenty penalties, by gradient", weights)

    grid = np.geomspace(1e-3, 1, 12)
    best = gradtx.sweep(error, jnp.zeros(20), train, gradtx.adam, grid, steps=STEPS, **options).best
    rate, weights = descend(trained, jnp.log(1e-3), train, validation)
    print(f"{STEPS} steps of Adam. The sweep chose {best}, and the gradient a rate of {rate:.3g}.")
    show("rate by sweep", best.params[0, -1])
    show("rate by gradient", weights)
    return scores


if __name__ == "__main__":
    main()
