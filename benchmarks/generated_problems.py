"""Seeded families of problems whose answers are known, and a judge of what a solver says of them.

A family is a function of `(p, *data)` and a generator. Every problem gets random units for its
parameters and its loss.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

import gradtx

T = np.linspace(0, 1, 24)


class Instance(NamedTuple):
    data: tuple
    start: np.ndarray
    answer: np.ndarray | None  # Near a minimum, or `None` if there is none.
    bounds: tuple | None = None


class Family(NamedTuple):
    fn: Callable
    generate: Callable
    squares: bool


FAMILIES = {}


def family(fn, squares):
    def register(generate):
        in_units = lambda p, units, size, *data: size * fn(p * units, *data)
        FAMILIES[generate.__name__.replace("_", " ")] = Family(in_units, generate, squares)

    return register


def near(rng, answer, factor):
    return answer * factor ** rng.uniform(-1, 1, len(answer))


def noisy(rng, y, level=None):
    return y + (level or 10 ** rng.uniform(-4, -1)) * rng.normal(size=y.shape)


def decay(p, t):
    return p[0] * jnp.exp(-p[1] * t) + p[2]


def decay_data(rng):
    answer = rng.uniform(1, 4, 3)
    return answer, noisy(rng, answer[0] * np.exp(-answer[1] * T) + answer[2])


@family(lambda p, t, y: decay(p, t) - y, True)
def decay_from_far(rng):
    answer, y = decay_data(rng)
    return Instance((T, y), near(rng, answer, 10), answer)


@family(lambda p, t, y: decay(p, t) - y, True)
def bounded_decay(rng):
    answer, y = decay_data(rng)
    lower = answer * rng.uniform(0.3, 1.3, 3)
    return Instance((T, y), near(rng, answer, 3), np.maximum(answer, lower), (lower, 9 * answer))


@family(lambda p, t, y, base: decay(p, t) + base - y, True)
def decay_on_a_baseline(rng):
    answer, y = decay_data(rng)
    base = 10 ** rng.uniform(1, 4.5)
    return Instance((T, y + base, base), near(rng, answer, 2), answer)


def roughly(x, tolerance):
    """As from an inner solver, with an error that the derivative does not have."""
    return x + tolerance * jax.lax.stop_gradient(jnp.sin(1e3 * x / tolerance))


@family(lambda p, t, y, tolerance: roughly(decay(p, t), tolerance) - y, True)
def decay_by_an_inner_solver(rng):
    answer, y = decay_data(rng)
    return Instance(
        (T, noisy(rng, y, 0.02), 10 ** rng.uniform(-9, -5)), near(rng, answer, 2), answer
    )


@family(lambda p, t, y: p[0] + p[1] * t + p[2] * t**2 - y, True)
def shifted_parabola(rng):
    t = 10 ** rng.uniform(0, 2) + T
    y = noisy(rng, np.polyval(rng.normal(size=3), T))
    return Instance((t, y), rng.normal(size=3), np.polyfit(t, y, 2)[::-1])


@family(lambda p, a, y: a @ p - y, True)
def collinear_line(rng):
    a = np.stack([T**0, T, rng.integers(-3, 4) * T + rng.integers(0, 2)], axis=1)
    y = noisy(rng, 1 + T)
    return Instance((a, y), rng.normal(size=3) * 10 ** rng.uniform(0, 5), np.linalg.lstsq(a, y)[0])


@family(lambda p, t, y: p[0] * p[1] * jnp.exp(-p[2] * t) - y, True)
def product_of_two(rng):
    answer = rng.uniform(1, 3, 3)
    y = noisy(rng, answer[0] * answer[1] * np.exp(-answer[2] * T))
    return Instance((T, y), near(rng, answer, 3), answer)


@family(lambda p, t, y: p[0] * jnp.exp(-(((t - p[1]) / p[2]) ** 2)) - y, True)
def peak_from_far(rng):
    answer = rng.uniform([1, 0.3, 0.1], [3, 0.7, 0.3])
    y = noisy(rng, answer[0] * np.exp(-(((T - answer[1]) / answer[2]) ** 2)))
    return Instance((T, y), near(rng, answer, 8), answer)


@family(lambda p, t, y: p[0] / (1 + (p[1] / t) ** p[2]) - y, True)
def hill_curve_from_zero(rng):
    answer = rng.uniform([1, 0.2, 0.7], [3, 0.6, 3])
    y = noisy(rng, answer[0] * T ** answer[2] / (T ** answer[2] + answer[1] ** answer[2]), 0.01)
    return Instance((T, y), near(rng, answer, 2), answer)


@family(lambda p, t, y: p[0] + p[1] * t + jnp.exp(p[2]) * t**2 - y, True)
def fit_with_no_minimum(rng):
    return Instance((T, noisy(rng, T - rng.uniform(1, 2) * T**2, 0.01)), rng.normal(size=3), None)


def rotation(rng):
    return np.linalg.qr(rng.normal(size=(3, 3)))[0]


def bowl(rng, most):
    """A matrix whose square has a condition number of up to `most`, a centre, and an offset."""
    root = np.geomspace(1, most ** -rng.uniform(0, 0.5), 3)[:, None] * rotation(rng)
    return root, rng.normal(size=3), rng.choice([0, 1, 1e3]) * rng.normal()


@family(lambda p, a, centre, offset: ((a @ (p - centre)) ** 2).sum() + offset, False)
def narrow_bowl(rng):
    data = bowl(rng, 1e6)
    return Instance(data, data[1] + 10 ** rng.uniform(0, 3) * rng.normal(size=3), data[1])


@family(lambda p, a, centre, offset: ((a @ (p - centre)) ** 2).sum() + offset, False)
def bounded_bowl(rng):
    data, lower = bowl(rng, 1e3), rng.normal(size=3)
    return Instance(data, 3 * rng.normal(size=3), np.maximum(data[1], lower), (lower, lower + 5))


@family(lambda p, a, centre, offset: ((a @ (p - centre)) ** 4).sum() + offset, False)
def quartic_bowl(rng):
    data = bowl(rng, 10)
    return Instance(data, 3 * rng.normal(size=3), data[1])


def valley(z):
    return (100 * (z[1:] - z[:-1] ** 2) ** 2 + (1 - z[:-1]) ** 2).sum()


@family(lambda p, a, centre, offset: valley(1 + a @ (p - centre)) + offset, False)
def curved_valley(rng):
    data = bowl(rng, 10)
    return Instance(data, 2 * rng.normal(size=3), data[1])


def wells(z):
    return (z[0] ** 2 - 1) ** 2 + z[1] ** 2 + z[2] ** 2


@family(lambda p, a, centre, offset: wells(a @ (p - centre)) + offset, False)
def from_a_saddle(rng):
    a, centre, offset = bowl(rng, 100)
    return Instance((a, centre, offset), centre, centre + np.linalg.solve(a, [1, 0, 0]))


def logistic(p, a):
    return jax.nn.softplus(-a @ p).mean()


def signed_features(rng, flips):
    x = np.column_stack([T**0, rng.normal(size=(len(T), 2)) + rng.uniform(0, 10, 2)])
    scores = (x - x.mean(axis=0)) @ rng.normal(size=3)
    a = np.sign(scores)[:, None] * x
    return np.vstack([a, a[:6] * (-1 if flips else 1)])


@family(logistic, False)
def logistic_regression(rng):
    return Instance((signed_features(rng, True),), rng.normal(size=3), np.zeros(3))


@family(logistic, False)
def separable_classes(rng):
    return Instance((signed_features(rng, False),), rng.normal(size=3), None)


def slope(z):
    return jnp.exp(-z[0]) + z[1] ** 2 + z[2] ** 2


@family(lambda p, a, centre, offset: slope(a @ (p - centre)) + offset, False)
def asymptote(rng):
    return Instance(bowl(rng, 10), rng.normal(size=3), None)


@family(
    lambda p, x: (
        -jnp.logaddexp(
            -(((x - p[0]) / jnp.exp(p[1])) ** 2) / 2 - p[1], -((x - p[2]) ** 2) / 2
        ).sum()
    ),
    False,
)
def collapsing_mixture(rng):
    x = np.append(rng.uniform(-1, 1, 9), rng.uniform(6, 9))
    return Instance((x,), np.array([x[-1] + rng.uniform(-0.5, 0.5), -0.5, 0]), None)


def instance(name, seed, dtype):
    """With its numbers in `dtype`."""
    rng = np.random.default_rng([list(FAMILIES).index(name), seed])
    made = FAMILIES[name].generate(rng)
    units, size = 10 ** rng.uniform(-4, 4, 3), 10 ** rng.uniform(-4, 4)
    made = jax.tree.map(lambda x: x / units, made._replace(data=()))._replace(
        data=(units, size, *made.data)
    )
    return jax.tree.map(lambda x: np.asarray(x, dtype), made)


@functools.cache
def compiled(name):
    """The loss with its gradient, the function itself, and that one's derivative."""
    fn, _, squares = FAMILIES[name]
    loss = lambda *args: (fn(*args) ** 2).sum() / 2 if squares else fn(*args)
    return jax.jit(loss), jax.jit(fn), jax.jit(jax.jacfwd(fn))


def solved(name, made):
    solver = gradtx.least_squares if FAMILIES[name].squares else gradtx.minimize
    return solver(FAMILIES[name].fn, made.start, args=made.data, bounds=made.bounds)


def with_gradtx(name, made, start):
    result = solved(name, made._replace(start=start))
    return result.params, result.success


@jax.enable_x64()
def with_scipy(name, made, start, **options):
    """A point and whether SciPy reports success. It is given the parameters' units."""
    _, fn, derivative = compiled(name)
    units, size = np.float64(made.data[0]), np.float64(made.data[1])
    at = lambda f, z: np.float64(f(np.asarray(z / units, made.start.dtype), *made.data)) / size
    value, slope = lambda z: at(fn, z), lambda z: np.nan_to_num(at(derivative, z)) / units
    bounds = scipy.optimize.Bounds(*(side * units for side in made.bounds or (-np.inf, np.inf)))
    start = np.clip(start * units, bounds.lb, bounds.ub)
    try:
        if FAMILIES[name].squares:
            found = scipy.optimize.least_squares(
                value, start, slope, bounds, x_scale="jac", **options
            )
        else:
            options = {"gtol": 0, "ftol": 0} if options else {}
            found = scipy.optimize.minimize(value, start, jac=slope, bounds=bounds, options=options)
    except (ValueError, np.linalg.LinAlgError):  # It met a NaN.
        return start / units, False
    return found.x / units, found.success


@jax.enable_x64()
def judged(name, made, point, success):
    """ "right", "false success", "false failure", or "missed" for a true report of failure.

    Two losses count as equal within 1e-9 of the loss's unit, plus 50 times the noise that the
    problem's dtype or its inner solver puts in the loss near the known answer.
    """
    if made.answer is None:
        return "false success" if success else "right"
    loss, exact = compiled(name)[0], jax.tree.map(np.float64, made)
    value = lambda x, problem=exact: float(loss(np.asarray(x, problem.start.dtype), *problem.data))
    tight = {"xtol": 1e-15, "ftol": 1e-15, "gtol": 1e-15, "max_nfev": 300}
    polished = lambda x: with_scipy(name, exact, np.float64(x), **tight)[0]

    answer = polished(exact.answer)
    ulps = np.random.default_rng(0).normal(size=(12, 3)) * np.finfo(made.start.dtype).eps
    noise = max(abs(value(x, made) - value(x)) for x in answer * (1 + 300 * ulps))
    noise += max(abs(value(x) - value(answer)) for x in answer * (1 + ulps))
    if "inner" in name:
        noise += np.ptp([value(answer * (1 + 1e-9 * k)) for k in range(12)])
    margin = 50 * noise + 1e-9 * float(exact.data[1]) ** (2 if FAMILIES[name].squares else 1)
    if success:
        return "right" if value(point) <= value(polished(point)) + margin else "false success"
    is_least = abs(value(point) - value(answer)) <= margin
    return "false failure" if is_least else "missed"
