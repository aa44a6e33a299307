"""`least_squares` on badly scaled curve fits from far starts, and on 1,000 small fits at once.

The data have 0.1% noise. A fit is right when it has 4 digits of every parameter of the reference
solution, which SciPy finds from the true parameters. Starts are off by up to a factor of --spread.
"""

import argparse
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optimistix
import scipy.optimize
from timing import duration, print_machine, race, row, seconds, table

import gradtx

MODELS = {
    "two exponentials": (
        lambda p, t: p[0] * jnp.exp(-p[1] * t) + p[2] * jnp.exp(-p[3] * t),
        [3e5, 2e-3, 4e4, 1e-4],
        np.linspace(0, 2e4, 200),
    ),
    "three exponentials": (
        lambda p, t: (p[:3, None] * jnp.exp(-p[3:, None] * t)).sum(axis=0),
        [1e-6, 3e-7, 1e-7, 1e5, 1e4, 1e3],
        np.geomspace(1e-6, 3e-3, 120),
    ),
    "rational": (
        lambda p, t: (p[0] + p[1] * t + p[2] * t**2) / (1 + p[3] * t + p[4] * t**2),
        [2.0, 3e-2, 5e-7, 1e-3, 4e-8],
        np.geomspace(1, 1e6, 100),
    ),
    "sigmoid": (
        lambda p, t: p[0] * jax.nn.sigmoid(p[1] * (t - p[2])) + p[3],
        [1e6, 4e-4, 2e4, 5e4],
        np.linspace(0, 5e4, 80),
    ),
    "dose response": (
        lambda p, t: p[0] + p[1] / (1 + (t / abs(p[2])) ** p[3]),
        [2e3, 8e4, 3e-8, 1.4],
        np.geomspace(1e-11, 1e-4, 40),
    ),
    "thermistor": (
        lambda p, t: p[0] * jnp.exp(p[1] / (t + p[2])),
        [5e-3, 6e3, 350.0],
        np.linspace(50, 125, 16),
    ),
}
TIGHT = {"xtol": 1e-15, "ftol": 1e-15, "gtol": 1e-15, "x_scale": "jac", "max_nfev": 5000}


def with_scipy(residuals, **options):
    values, jacobian = jax.jit(residuals), jax.jit(jax.jacfwd(residuals))

    def solve(start, y):
        fun, jac = lambda p: np.asarray(values(p, y)), lambda p: np.asarray(jacobian(p, y))
        try:
            return scipy.optimize.least_squares(fun, np.asarray(start), jac, **options).x
        except (ValueError, np.linalg.LinAlgError):  # It met a NaN.
            return start

    return solve


def with_gradtx(residuals):
    return lambda start, y: gradtx.least_squares(residuals, start, args=(y,)).params


def far_starts(spread, count):
    rng = np.random.default_rng(0)
    columns = "gradtx", "SciPy, default", "SciPy trf, tightened", "SciPy lm, tightened"
    table(f"Right fits out of {count}, and mean time", "model", *columns)
    for name, (model, truth, t) in MODELS.items():
        truth = np.array(truth)
        y = model(truth, t) * (1 + 1e-3 * rng.normal(size=len(t)))
        residuals = lambda p, y, model=model, t=t: model(p, t) - y
        tight = with_scipy(residuals, **TIGHT)
        lm = with_scipy(residuals, method="lm", **TIGHT)
        # Terms of a sum may come out in any order, and a parameter under `abs` with either sign.
        digits = lambda p: np.sort(abs(np.asarray(p)))
        reference = digits(tight(truth, y))
        starts, cells = truth * spread ** rng.uniform(-1, 1, (count, len(truth))), []
        for solve in with_gradtx(residuals), with_scipy(residuals), tight, lm:
            solve(truth, y)
            fits = []
            time = seconds(lambda: fits.extend(np.asarray(solve(p, y)) for p in starts))  # noqa: B023
            right = sum(np.allclose(digits(p), reference, rtol=1e-4, atol=0) for p in fits)
            cells.append(f"{right}, {duration(time / count)}")
        row(name, *cells)


def many_fits(count=1000):
    rng, t = np.random.default_rng(0), np.linspace(0, 4, 40)
    residuals = lambda p, y: p[0] * jnp.exp(-p[1] * t) + p[2] - y
    truths, start = rng.uniform(0.5, 3, (count, 3)), jnp.ones(3)
    data = jax.vmap(residuals, (0, None))(truths, 0) + 0.02 * rng.normal(size=(count, len(t)))
    solver = optimistix.LevenbergMarquardt(rtol=1e-8, atol=1e-8)
    ours, loop = with_gradtx(residuals), with_scipy(residuals, method="lm")
    theirs = lambda y: optimistix.least_squares(residuals, solver, start, y, throw=False).value
    ours, theirs = jax.jit(jax.vmap(lambda y, ours=ours: ours(start, y))), jax.jit(jax.vmap(theirs))
    runs = {
        "gradtx": lambda: ours(data),
        "Optimistix": lambda: theirs(data),
        "SciPy loop": lambda: np.array([loop(start, y) for y in data]),
    }
    first = {name: seconds(run) for name, run in runs.items()}
    reference = runs["SciPy loop"]()
    table(f"{count} small fits", "solver", "warm", "first call", "agree with SciPy")
    for name, time in race(runs, rounds=3).items():
        agree = np.isclose(runs[name](), reference, rtol=1e-4).all(axis=1).sum()
        row(name, duration(time), duration(first[name]), agree)


def many_fits_with_errors(count=1000):
    rng, t = np.random.default_rng(0), np.linspace(0, 4, 40)
    decay = lambda t, a, k, c, exp=np.exp: a * exp(-k * t) + c
    data = decay(t, *rng.uniform(0.5, 3, (3, count, 1))) + 0.02 * rng.normal(size=(count, len(t)))
    fit = lambda y: gradtx.curve_fit(lambda t, p: decay(t, *p, jnp.exp), t, y, jnp.ones(3)).errors
    theirs = lambda y: np.sqrt(
        np.diag(scipy.optimize.curve_fit(decay, t, y, np.ones(3), maxfev=10_000)[1])
    )
    ours = jax.jit(jax.vmap(fit))
    runs = {"gradtx": lambda: ours(data), "SciPy loop": lambda: np.array(list(map(theirs, data)))}
    reference = runs["SciPy loop"]()
    table(f"{count} calls of curve_fit", "solver", "warm", "errors that agree with SciPy")
    for name, time in race(runs, rounds=5).items():
        row(name, duration(time), np.isclose(runs[name](), reference, rtol=1e-3).all(axis=1).sum())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--spread", type=float, default=10)
    parser.add_argument("--count", type=int, default=30)
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore")
    print_machine()
    far_starts(options.spread, options.count)
    many_fits()
    many_fits_with_errors()
