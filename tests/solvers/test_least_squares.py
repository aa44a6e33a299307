"""`least_squares`, bounds, and derivatives of a solution."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose
from sklearn.datasets import load_diabetes

import gradtx as gx

A, B = load_diabetes(return_X_y=True)


@pytest.mark.slow
def test_badly_scaled_fit_from_far_starts(dtype):
    t, truth = np.geomspace(1e2, 1e9, 60), np.array([1e6, 1e-4, 3e4, 1e-8])
    model = lambda p: p[0] * jnp.exp(-p[1] * t) + p[2] * jnp.exp(-p[3] * t)
    solve = jax.vmap(lambda start: gx.least_squares(lambda p: model(p) - model(truth), start))
    result = solve(truth * 5 ** np.random.default_rng(0).uniform(-1, 1, (20, 4)))
    assert result.success.all()
    assert_allclose(result.params, np.tile(truth, (20, 1)), rtol=1e-4)


def test_leaves_a_start_where_the_jacobian_vanishes():
    result = gx.least_squares(lambda p: {"a": p[0] * p[1] - 2, "b": [p[0] - 2 * p[1]]}, [0, 0])
    assert result.success
    assert_allclose(abs(result.params), [2, 1], 1e-5)


@pytest.mark.slow
def test_a_large_jacobian_is_never_formed():
    target = jnp.linspace(1, 2, 100_000)
    residuals = lambda p: (p**3 - target**3, jnp.diff(p - target))
    result = gx.least_squares(residuals, jnp.ones_like(target))
    assert result.success
    assert_allclose(result.params, target, 1e-5)


@pytest.mark.parametrize("method", ["squares", None, gx.lbfgs(), gx.newton(), gx.newton_cg()])
@pytest.mark.slow
def test_bounds_agree_with_scipy_and_are_never_crossed(method, x64):
    lower, upper, seen = np.r_[0, -np.inf, np.full(8, -50.0)], np.r_[0, np.full(9, 300.0)], []

    def residuals(p):
        jax.debug.callback(seen.append, p)
        return A @ p - B

    start, loss = np.full(10, 1e3), lambda p: (residuals(p) ** 2).sum() / 2
    if method == "squares":
        result = gx.least_squares(residuals, start, bounds=(lower, upper))
    else:
        result = gx.minimize(loss, start, bounds=(lower, upper), method=method)
    expected = scipy.optimize.lsq_linear(A[:, 1:], B, (lower[1:], upper[1:]), "bvls", 1e-14).x
    assert result.success
    assert_allclose(result.params, np.r_[0, expected], 1e-6)
    assert ((lower <= np.array(seen)) & (np.array(seen) <= upper)).all()


@pytest.mark.slow
def test_bad_bounds_name_the_leaf_and_under_tracing_fail():
    loss, start = lambda p: p["a"] ** 2 + (p["b"] ** 2).sum(), {"a": 1, "b": [1, 1]}
    for lower in 3, np.nan:
        with pytest.raises(ValueError, match=r"\['b'\] are crossed or NaN"):
            gx.minimize(loss, start, bounds=({"a": None, "b": [0, lower]}, 2))
    result = jax.vmap(lambda lower: gx.minimize(loss, start, bounds=(lower, 2)))(
        jnp.array([0.5, 3])
    )
    assert result.status[1] == "bad bounds" and result.success[0]
    assert_allclose(result.params["b"][0], 0.5)


@pytest.mark.parametrize("n", [10, 600])
@pytest.mark.slow
def test_derivative_of_a_ridge_solution(n, x64):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(30, n)), rng.normal(size=30)
    exact = lambda penalty, b: jnp.linalg.solve(a.T @ a + penalty * jnp.eye(n), a.T @ b)

    def solved(penalty, b):
        loss = lambda w, b: ((a @ w - b) ** 2).sum() + penalty * w @ w
        return gx.minimize(loss, jnp.zeros(n), args=(b,)).params

    ours, theirs = (jax.grad(lambda *x, f=f: f(*x)[0], (0, 1))(2.0, b) for f in (solved, exact))
    assert_allclose(np.hstack(ours), np.hstack(theirs), 1e-6, 1e-10)
    ours, theirs = (jax.jvp(f, (2.0, b), (1.0, b))[1] for f in (solved, exact))
    assert_allclose(ours, theirs, 1e-6, 1e-10)


@pytest.mark.slow
def test_derivatives_at_bounds_and_of_the_loss():
    def solve(centre, upper):
        residuals = lambda p: jnp.array([p[0] - centre, p[1] - p[0]])
        result = gx.least_squares(residuals, [0, 0], bounds=(None, jnp.array([upper, jnp.inf])))
        return jnp.append(result.params, result.value)

    by_centre, by_bound = jax.vmap(jax.jacobian(solve, (0, 1)), (0, None))(
        jnp.array([0.5, 3.0]), 1.0
    )
    assert_allclose(by_centre, [[1, 1, 0], [0, 0, 2]], atol=1e-5)
    assert_allclose(by_bound, [[0, 0, 0], [1, 1, -2]], atol=1e-5)


@pytest.mark.slow
def test_a_failed_or_singular_solve_has_no_derivative():
    valley = lambda c: gx.minimize(lambda p: (p.sum() - c) ** 2, [0, 0]).params[0]
    cut_short = lambda c: gx.minimize(lambda x: jnp.cosh(x - c), 9, max_steps=1).params
    assert np.isnan([jax.grad(valley)(1.0), jax.grad(cut_short)(1.0)]).all()


def test_standard_errors_agree_with_curve_fit_and_show_what_is_undetermined():
    t, rng = np.linspace(0, 5e-7, 30), np.random.default_rng(0)
    y = 1e6 * np.exp(-t / 1e-7) + 1e4 * rng.normal(size=30)
    best, covariance = scipy.optimize.curve_fit(
        lambda t, a, b: a * np.exp(-t / b), t, y, [1e6, 1e-7]
    )
    misfit = lambda p, y: p[0] * jnp.exp(-t / p[1]) - y + 0 * p[2:].sum()
    errors = gx.standard_errors(misfit, best, args=(y,))
    np.testing.assert_allclose(errors, np.diag(covariance) ** 0.5, 1e-3)
    assert np.isinf(gx.standard_errors(misfit, [*best, 1], args=(y,))).tolist() == [0, 0, 1]


def test_scipys_pairs_are_not_taken_for_lower_and_upper():
    with pytest.raises(ValueError, match="SciPy's pair"):
        gx.minimize(jnp.sum, [0.5, 3], bounds=[(0, 1), (2, 10)])


@pytest.mark.parametrize("count", [3, 10])
@pytest.mark.parametrize("bounds", [None, (0, {"w": 5e3, "c": None})])
@pytest.mark.slow
def test_no_more_residuals_than_parameters(count, bounds, x64):
    y = A[:count, :9] @ np.arange(9.0, 0, -1) + 2
    misfit = lambda p: A[:count, :9] @ p["w"] + p["c"] ** 3 - y
    result = gx.least_squares(misfit, {"w": np.ones(9), "c": 1}, bounds=bounds)
    assert result.success and abs(misfit(result.params)).max() < 1e-9
    assert not bounds or result.params["w"].min() >= 0


@pytest.mark.slow
def test_a_peak_on_a_high_baseline_converges(x64):
    t = np.linspace(0, 3, 40)
    peak = lambda p: p[0] * jnp.exp(-(((t - p[1]) / p[2]) ** 2))
    y = peak([1, 1.5, 0.4]) + 0.05 * np.random.default_rng(0).normal(size=(50, 40))
    solve = lambda y, base: gx.least_squares(lambda p: peak(p) + base - (y + base), [1, 1.3, 0.5])
    result = jax.vmap(jax.vmap(solve, (0, None)), (None, 0))(y, jnp.array([0, 1e6]))
    assert result.success.all()
    assert_allclose(result.params[1], result.params[0], rtol=1e-5)


@pytest.mark.slow
def test_a_wrong_gradient_does_not_pass_for_noise(dtype):
    loss = lambda x, tilt: 100 + (x - 1) ** 2 + jax.lax.stop_gradient(tilt * x)
    result = jax.vmap(lambda tilt: gx.minimize(loss, -1, args=(tilt,)))(jnp.array([0.3, 1, 3]))
    assert not result.success.any()
