"""Ten edits of a three-parameter model, each fitted once, in a new process for each solver."""

import argparse
import concurrent.futures
import multiprocessing
import statistics

import jax.numpy as jnp
import numpy as np
import optimistix
from timing import duration, print_machine, row, seconds, table

import gradtx

SHAPES = (
    lambda z: jnp.exp(-z),
    lambda z: 1 / (1 + z),
    lambda z: 1 / jnp.cosh(z),
    lambda z: jnp.exp(-(z**2)),
    lambda z: 1 / (1 + z**2),
    lambda z: 1 - jnp.tanh(z),
    lambda z: (1 + z) * jnp.exp(-z),
    lambda z: 1 / (1 + z) ** 2,
    lambda z: 2 / (1 + jnp.exp(z)),
    lambda z: jnp.exp(-z) * jnp.cos(z / 4),
)
LEVENBERG_MARQUARDT = optimistix.LevenbergMarquardt(rtol=1e-5, atol=1e-5)
SOLVERS = {
    "least_squares": lambda fn, t, y, p: gradtx.least_squares(lambda p: fn(t, p) - y, p).params,
    "curve_fit": lambda fn, t, y, p: gradtx.curve_fit(fn, t, y, p).errors,
    "Optimistix": lambda fn, t, y, p: (
        optimistix.least_squares(
            lambda p, _: fn(t, p) - y, LEVENBERG_MARQUARDT, p, throw=False
        ).value
    ),
}


def times(solver):
    t = np.linspace(0, 4, 40, dtype=np.float32)
    t, y, start = map(jnp.asarray, (t, 2 * np.exp(-t) + 1 + np.sin(70 * t) / 100, np.ones(3)))
    models = [lambda t, p, shape=shape: p[0] * shape(p[1] * t) + p[2] for shape in SHAPES]
    fit = lambda model: seconds(lambda: SOLVERS[solver](model, t, y, start))
    return [fit(model) for model in models]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    print_machine()
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        runs = list(pool.map(times, [*SOLVERS] * rounds))
    table("Ten edits of a model", "solver", "all ten", "the first", "each later one")
    for at, solver in enumerate(SOLVERS):
        own = [(sum(x), x[0], statistics.mean(x[1:])) for x in runs[at :: len(SOLVERS)]]
        row(solver, *map(duration, np.median(own, axis=0)))
