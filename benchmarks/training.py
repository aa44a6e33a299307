"""`fit` and `sweep` beside loops written by hand, on a small network that reads digits."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits
from timing import duration, print_machine, race, race_cold, row, table

import gradtx

BATCH, MODEL = 32, nn.Sequential([nn.Dense(64), nn.relu, nn.Dense(10)])


def loss(params, x, y):
    return optax.softmax_cross_entropy_with_integer_labels(MODEL.apply(params, x), y).mean()


def by_hand(tx, params, x, y, epochs):
    """The same run as a compiled scan, and as a Python loop over a compiled step."""

    def step(carry, x, y, rows):
        value, grads = jax.value_and_grad(loss)(carry[0], x[rows], y[rows])
        updates, state = tx.update(grads, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), value

    def order():
        rng = np.random.default_rng(0)
        return np.concatenate([rng.permutation(len(y)) for _ in range(epochs)]).reshape(-1, BATCH)

    @jax.jit
    def scan(params, x, y, rows):
        return jax.lax.scan(lambda carry, r: step(carry, x, y, r), (params, tx.init(params)), rows)

    def loop(step=jax.jit(step)):  # noqa: B008
        carry = params, tx.init(params)
        for rows in order():
            carry, _ = step(carry, x, y, rows)
        return carry

    return lambda: scan(params, x, y, order()), loop


if __name__ == "__main__":
    print_machine()
    x, y = load_digits(return_X_y=True)
    x, y = jnp.float32(x[:1792] / 16), jnp.asarray(y[:1792])
    params, options = MODEL.init(jax.random.key(0), x), {"batch_size": BATCH, "progress": False}
    more = jnp.tile(x, (10, 1)), jnp.tile(y, 10)
    scan, loop = by_hand(optax.adam(1e-3), params, x, y, 100)
    runs = {
        "fit": lambda: (
            gradtx.fit(loss, params, (x, y), gradtx.adam(1e-3), epochs=100, **options).params
        ),
        "fit, ten times the examples": lambda: (
            gradtx.fit(loss, params, more, gradtx.adam(1e-3), epochs=10, **options).params
        ),
        "lax.scan with Optax": scan,
        "Python loop with Optax": loop,
    }
    table("5,600 steps of Adam, warm", "loop", "a step", "over fit")
    for name, time in (times := race(runs, rounds=5)).items():
        row(name, duration(time / 5600), f"{time / times['fit']:.2f}")

    rates = np.geomspace(1e-4, 1, 16).tolist()
    runs = {
        "sweep": lambda: (
            gradtx.sweep(loss, params, (x, y), gradtx.adam, rates, epochs=5, **options).best.loss
        ),
        "a scan for each rate": lambda: [
            by_hand(optax.adam(r), params, x, y, 5)[0]() for r in rates
        ],
        "a loop for each rate": lambda: [
            by_hand(optax.adam(r), params, x, y, 5)[1]() for r in rates
        ],
    }
    table("16 rates, 280 steps each, compilation included", "method", "time", "over sweep")
    for name, time in (times := race_cold(runs, rounds=2)).items():
        row(name, duration(time), f"{time / times['sweep']:.1f}")
