"""What it costs to trace the user's functions at every call, and that the caches do not grow."""

import gc
import resource

import jax
import jax.numpy as jnp
import numpy as np
import optax
from timing import duration, print_machine, race, row, table

import gradtx

X = jnp.asarray(np.random.default_rng(0).normal(size=(100, 5)), "float32")
Y = jnp.sign(X[:, 0] + X[:, 1] ** 3)
LOSSES = {
    "Rosenbrock": lambda w: ((1 - w[:-1]) ** 2 + 100 * (w[1:] - w[:-1] ** 2) ** 2).sum(),
    "logistic regression": lambda w: jax.nn.softplus(-Y * (X @ w)).mean() + w @ w / 100,
    "with `relu`, whose derivative rule is traced too": lambda w: (
        (jax.nn.relu(X @ w) - Y) ** 2
    ).mean(),
}
MIXED = {
    "`optax.clip`, then `adam`": lambda lib: lib.chain(optax.clip(1.0), lib.adam(0.1)),
    "`optax.adam` alone in a chain": lambda lib: lib.chain(optax.adam(0.1)),
}


def repeated_solves():
    table(
        "Time added to a repeated `minimize` by leaving out `jit`",
        "loss",
        "as it is",
        "with the loss jitted",
    )
    start = jnp.ones(5) / 2
    for name, loss in LOSSES.items():
        solve = lambda loss: lambda: gradtx.minimize(loss, start).params
        whole = jax.jit(lambda start, loss=loss: gradtx.minimize(loss, start).params)
        runs = {"plain": solve(loss), "jitted": solve(jax.jit(loss))}
        times = race(runs | {"whole": lambda whole=whole: whole(start)})
        row(name, *(duration(times[key] - times["whole"]) for key in runs))


def mixed_chains():
    table("A step with no `jit`, over Optax's", "chain", "4 leaves", "100 leaves")
    for name, make in MIXED.items():
        ratios = []
        for layers in 2, 50:
            params = [x for _ in range(layers) for x in (jnp.ones((16, 32)), jnp.ones(32))]

            def stepper(tx, params=params):
                state = tx.init(params)
                return lambda: tx.update(params, state, params)

            times = race({lib: stepper(make(lib)) for lib in (gradtx, optax)})
            ratios.append(f"{times[gradtx] / times[optax]:.2f}")
        row(name, *ratios)


def memory():
    table("Solves on new data of 400 kB and new lambdas", "solves", "peak memory of the process")
    rng = np.random.default_rng(0)
    for count in range(1, 2001):
        data, shift = rng.normal(size=50_000), rng.normal()
        gradtx.minimize(lambda x, data=data, shift=shift: ((x - data) ** 2).mean() + shift, 0.0)
        if count in (100, 1000, 2000):
            gc.collect()
            row(count, f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3:.0f} MB")


if __name__ == "__main__":
    print_machine()
    memory()
    repeated_solves()
    mixed_chains()
