"""`curve_fit`, `root` and `fixed_point` through each interface, beside Optimistix, in float64.

A cell gives gradtx's first call and a later one, each with its ratio to Optimistix's.
"""

import functools

import jax
import jax.numpy as jnp
import lineax
import numpy as np
import optimistix
from timing import duration, print_machine, race, row, seconds, table

import gradtx

TOLERANCES = {"rtol": 1e-10, "atol": 1e-10}
BATCH = 8


def peaks(count, points):
    t, rng = np.linspace(0, count, points), np.random.default_rng(0)
    model = lambda t, p: (p[0] / (1 + ((t[:, None] - p[1]) / p[2]) ** 2)).sum(axis=1)
    truth = np.array([1 + rng.random(count), np.arange(count) + 0.5, np.full(count, 0.2)])
    start = truth + 0.05

    @jax.jit
    def peer(y):
        misfit, solver = lambda p, y: model(t, p) - y, optimistix.LevenbergMarquardt(**TOLERANCES)
        params = optimistix.least_squares(misfit, solver, start, y, throw=False).value
        jacobian = jax.jacfwd(misfit)(params, y).reshape(points, -1)
        variance = (misfit(params, y) ** 2).sum() / (points - start.size)
        return jnp.sqrt(variance * jnp.diag(jnp.linalg.inv(jacobian.T @ jacobian)))

    ours = lambda y: gradtx.curve_fit(model, t, y, start).errors.ravel()
    return ours, peer, model(t, truth) + 0.02 * rng.normal(size=points)


def bratu(side):
    def equations(u, heat):
        padded = jnp.pad(u, 1)
        around = padded[2:, 1:-1] + padded[:-2, 1:-1] + padded[1:-1, 2:] + padded[1:-1, :-2]
        return (around - 4 * u) * (side + 1) ** 2 + heat * jnp.exp(u)

    start = np.zeros((side, side))
    linear = lineax.LU() if side < 10 else lineax.BiCGStab(1e-3, 1e-14)
    solver = optimistix.Newton(1e-8, 1e-8, linear_solver=linear)
    peer = lambda heat: optimistix.root_find(equations, solver, start, heat, throw=False).value
    return (
        lambda heat: gradtx.root(equations, start, args=heat).params,
        jax.jit(peer),
        jnp.array(5.0),
    )


def equilibrium(width):
    rng = np.random.default_rng(0)
    weights = jnp.asarray(rng.normal(size=(width, width)) / width**0.5)
    symmetric = (weights + weights.T) / 3
    layer, start = lambda z, x: jnp.tanh(symmetric @ z + x), np.zeros(width)
    solver = optimistix.FixedPointIteration(1e-13, 1e-13)
    peer = lambda x: (
        optimistix.fixed_point(layer, solver, start, x, max_steps=2000, throw=False).value
    )
    ours = lambda x: gradtx.fixed_point(layer, start, args=x).params
    return ours, jax.jit(peer), jnp.asarray(rng.normal(size=width) / 10)


TASKS = {
    "curve_fit, 3 parameters and 50 points": functools.partial(peaks, 1, 50),
    "curve_fit, 15 and 20,000": functools.partial(peaks, 5, 20_000),
    "root, 9 unknowns": functools.partial(bratu, 3),
    "root, 10,000": functools.partial(bratu, 100),
    "fixed_point, 8 unknowns": functools.partial(equilibrium, 8),
    "fixed_point, 1,500": functools.partial(equilibrium, 1500),
}
INTERFACES = {
    "no jit": lambda fn: fn,
    "jit": jax.jit,
    "vmap": lambda fn: jax.jit(
        lambda x: jax.vmap(fn)(jnp.stack([x * 0.99**k for k in range(BATCH)]))
    ),
}

if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    print_machine()
    table("First call, and later calls", "task", *INTERFACES)
    for name, make in TASKS.items():
        *solvers, data = make()
        cells = []
        for wrap in INTERFACES.values():
            jax.clear_caches()
            runs = dict(enumerate(functools.partial(wrap(solve), data) for solve in solvers))
            first, later = [seconds(run) for run in runs.values()], race(runs, rounds=3).values()
            np.testing.assert_allclose(runs[0](), runs[1](), rtol=1e-5, atol=1e-9)
            cells.append(", ".join(f"{duration(a)} ({a / b:.2f})" for a, b in (first, later)))
        row(name, *cells)
