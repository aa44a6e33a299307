"""The solvers take any loss that JAX can differentiate, and data as people bring them."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.optimize
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose

import gradtx as gx

T = np.linspace(0, 2, 12, dtype=np.float32)
Y = np.float32(2 * np.exp(-1.3 * T) + 0.01 * np.sin(7 * np.arange(12)))


def by_series(p):
    def add_term(carry):
        order, term, total = carry
        term *= -p[1] * T / order
        return order + 1, term, total + term

    is_large = lambda carry: (abs(carry[1]).max() > 1e-9) & (carry[0] < 200)
    return p[0] * jax.lax.while_loop(is_large, add_term, (1.0, T**0, T**0))[2]


@jax.custom_vjp
def host_exp(x):
    return jax.pure_callback(np.exp, x, x, vmap_method="expand_dims")


def host_slope(y, cotangent):
    return (jax.pure_callback(np.multiply, y, y, cotangent, vmap_method="broadcast_all"),)


host_exp.defvjp(lambda x: (host_exp(x),) * 2, host_slope)


def by_diffrax(p):
    term, saved = diffrax.ODETerm(lambda _, y, rate: -rate * y), diffrax.SaveAt(ts=T)
    return diffrax.diffeqsolve(term, diffrax.Heun(), 0, 2, 0.002, *p, saveat=saved).ys


def scipy_fit(y):
    return scipy.optimize.curve_fit(lambda t, a, b: a * np.exp(-b * t), np.float64(T), y)


@pytest.mark.parametrize("model", [by_series, lambda p: p[0] * host_exp(-p[1] * T)])
@pytest.mark.slow
def test_a_model_with_one_mode_gives_a_fit_its_errors_and_its_derivative(model):
    fit = lambda tilt: gx.least_squares(lambda p: model(p) - Y - tilt * T, [1, 1]).params
    params, change = jax.jvp(fit, [0.0], [1.0])
    expected, covariance = scipy_fit(Y)
    assert_allclose(params, expected, 1e-5)
    ends = [scipy_fit(np.float64(Y) + tilt * np.float64(T))[0] for tilt in (1e-3, -1e-3)]
    assert_allclose(change, (ends[0] - ends[1]) / 2e-3, 2e-3)
    errors = gx.standard_errors(lambda p: model(p) - Y, params)
    assert_allclose(errors, np.diag(covariance) ** 0.5, 1e-3)


@pytest.mark.slow
def test_diffrax_with_its_default_adjoint_and_a_float32_state():
    result = gx.least_squares(lambda p: by_diffrax([jnp.float32(p[0]), p[1]]) - Y, [1, 1])
    assert result.success
    assert_allclose(result.params, scipy_fit(Y)[0], 1e-4)


@pytest.mark.parametrize(
    "model",
    [
        lambda t, tau, beta: jnp.exp(-((t / tau) ** beta)),
        lambda t, k, n: 1 / (1 + (k / t) ** n),
        lambda t, k, n: (t / k) ** n / (1 + (t / k) ** n),
    ],
)
def test_powers_at_zero(model):
    t = jnp.linspace(0, 5, 30)
    misfit = lambda p, y: model(t, *p) - y
    for solve, fun in (gx.least_squares, misfit), (gx.minimize, lambda *x: (misfit(*x) ** 2).sum()):
        result = solve(fun, [1, 1], args=(model(t, 2, 0.7),))
        assert result.success
        assert_allclose(result.params, [2, 0.7], 1e-4)


TIMES = 1.7e9 + 10 * np.arange(20)


def test_float64_data_get_a_float64_answer():
    y = 2 + 0.01 * (TIMES - TIMES[0])
    line = lambda p, t, y: p[0] + p[1] * t - y
    for result in (
        gx.least_squares(line, [0, 0], args=(TIMES, y)),
        gx.least_squares(line, [0, 0], args=(pd.Series(TIMES), pd.Series(y))),
        gx.least_squares(lambda p: line(p, TIMES, y), [0, 0]),
    ):
        assert result.success and result.params.dtype == np.float64
        assert result.params[1] == pytest.approx(0.01, rel=1e-8)
    assert jnp.zeros(()).dtype == np.float32


def test_a_float32_trace_that_would_lose_the_data_is_refused():
    fit = lambda y: gx.least_squares(lambda p: p[0] + p[1] * TIMES - y, [0, 0])
    with pytest.raises(ValueError, match="float32 would round away"):
        jax.jit(fit)(jnp.arange(20.0))


def test_a_pandas_column_in_a_closure_gets_a_hint():
    column = pd.Series([1.0, 2.0])
    with pytest.raises(TypeError, match="pandas column in `args`"):
        gx.least_squares(lambda p: p * column - 1, [0, 0])


@pytest.mark.slow
def test_bounds_on_some_keys():
    loss = lambda p: (p["a"] + 1) ** 2 + (p["b"] + 1) ** 2
    result = gx.minimize(loss, {"a": 1.0, "b": 1.0}, bounds=({"a": 0}, None))
    assert (result.params["a"], result.params["b"]) == (0, pytest.approx(-1))


def test_bounds_with_two_readings_are_refused_with_a_spelling_for_each():
    solve = lambda bounds: gx.minimize(lambda p: ((p - 5) ** 2).sum(), [0, 1], bounds=bounds).params
    with pytest.raises(ValueError, match=r"\(\[0, 2\], \[1, 3\]\).*\(\[0, 1\], \[2, 3\]\)"):
        solve(((0, 1), (2, 3)))
    assert list(solve(([0, 2], [1, 3]))) == [1, 3] and list(solve(([0, 1], [2, 3]))) == [2, 3]


@pytest.mark.slow
def test_errors_know_of_bounds_and_of_masked_residuals():
    t, y = jnp.arange(6.0), jnp.array([-0.9, 0.1, 0.8, 2.2, 2.9, 4.1])
    line, bounds = lambda p: p[0] + p[1] * t - y, ([0, None], None)
    held = gx.least_squares(line, [1, 1], bounds=bounds).params
    for given in None, bounds:
        assert_allclose(gx.standard_errors(line, held, bounds=given), [0, 0.0819], 1e-3)
    padded = lambda p: jnp.where(jnp.arange(12) < 6, jnp.tile(line(p), 2), 0)
    best = gx.least_squares(padded, [1, 1]).params
    for params in best, best.round(3):
        assert_allclose(gx.standard_errors(padded, params), [0.1215, 0.0401], 1e-3)


def first_soap_step(data):
    tx, params = gx.soap(0.1), jnp.ones((8, 8))
    gradient = jnp.sin(data[0] * jnp.arange(64.0) ** 2).reshape(8, 8)
    return tx.update(gradient, tx.init(params), params)[0]


def bowl(data, size):
    return lambda p: (jnp.resize(data, size) * p**2).sum()


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        (lambda d: gx.minimize(lambda p: ((p - d) ** 2).sum(), [0, 0]).params, lambda d: d),
        (lambda d: gx.least_squares(lambda p: p**2 - d, [1, 1]).params, np.sqrt),
        (lambda d: gx.curvature.sharpness(bowl(d, 700), jnp.ones(700)).value, lambda d: 2 * d[1]),
        (first_soap_step, first_soap_step),
    ],
)
@pytest.mark.slow
def test_each_device_of_a_shard_map_gets_its_own_result(run, expected):
    mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,))
    data = jnp.array([[1.0, 2], [3, 5]])
    each = jax.shard_map(lambda d: run(d[0])[None], mesh=mesh, in_specs=P("d"), out_specs=P("d"))
    assert_allclose(jax.jit(each)(data), np.stack(list(map(expected, data))), 1e-3, 1e-5)
