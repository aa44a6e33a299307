"""`curve_fit` and the error bars, against SciPy, formulas and simulation."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.stats
from numpy.testing import assert_allclose

import gradtx
from gradtx import plot

T = np.linspace(0, 4, 30)
TRUTH = np.array([2.0, 1.0, 0.5])
SIGMA = np.linspace(0.02, 0.1, 30)
Y = 2 * np.exp(-T) + 0.5 + SIGMA * np.random.default_rng(0).normal(size=30)
COVARIANCE = np.outer(SIGMA, SIGMA) * 0.6 ** abs(np.subtract.outer(range(30), range(30)))
TIGHT = {"xtol": 1e-14, "ftol": 1e-14, "gtol": 1e-14}


def decay(t, p):
    return p[0] * jnp.exp(-p[1] * t) + p[2]


def with_scipy(y=Y, **options):
    model = lambda t, a, k, c: a * np.exp(-k * t) + c
    return scipy.optimize.curve_fit(model, T, y, [1, 2, 1], **TIGHT, **options)


@pytest.mark.parametrize("absolute", [False, True])
@pytest.mark.parametrize("sigma", [None, 0.3, SIGMA, COVARIANCE], ids=np.shape)
def test_sigma_means_what_it_does_in_scipy(sigma, absolute):
    result = gradtx.curve_fit(decay, T, Y, [1, 2, 1], sigma=sigma, absolute_sigma=absolute)
    params, covariance = with_scipy(sigma=sigma, absolute_sigma=absolute)
    assert_allclose(result.params, params, rtol=1e-6)
    assert_allclose(result.covariance, covariance, rtol=1e-5)
    assert_allclose(result.errors, np.sqrt(np.diag(covariance)), rtol=1e-5)
    assert_allclose(result.reduced_chi_square, (result.residuals**2).sum() / 27)


@pytest.mark.parametrize("loss", ["soft_l1", "huber", "cauchy", "arctan"])
@pytest.mark.slow
def test_robust_losses_have_scipys_minima(loss):
    y = Y + 3 * (np.arange(30) % 9 == 4)
    result = gradtx.curve_fit(decay, T, y, [1, 2, 1], loss=loss, f_scale=0.2)
    assert_allclose(result.params, with_scipy(y, method="trf", loss=loss, f_scale=0.2)[0], 1e-5)
    assert_allclose(result.residuals, y - decay(T, result.params), atol=1e-6)
    assert result.success and (result.errors < 0.2).all()


@pytest.mark.parametrize(("loss", "outliers"), [("linear", 0), ("huber", 0.1)])
@pytest.mark.slow
def test_errors_cover_the_truth_as_often_as_they_should(loss, outliers):
    rng = np.random.default_rng(1)
    noise = 0.05 * rng.normal(size=(2000, 30)) * np.where(rng.random((2000, 30)) < outliers, 10, 1)
    fit = lambda y: gradtx.curve_fit(decay, T, y, jnp.ones(3), loss=loss, f_scale=0.07)
    results = jax.jit(jax.vmap(fit))(decay(T, TRUTH) + noise)
    covered = abs(results.params - TRUTH) < scipy.stats.t.ppf(0.95, 27) * results.errors
    assert results.success.all()
    assert_allclose(covered.mean(axis=0), 0.9, atol=0.03)


def test_a_tree_of_parameters_has_a_tree_of_errors_and_a_report():
    model = lambda t, p: decay(t, [p["size"], *p["rest"]])
    result = gradtx.curve_fit(model, pd.Series(T), list(Y), {"size": 1, "rest": [2, 1]})
    errors = np.sqrt(np.diag(with_scipy()[1]))
    assert_allclose([result.errors["size"], *result.errors["rest"]], errors, rtol=1e-5)
    assert f"size     {result.params['size']:.3f} ± {errors[0]:.3f}" in str(result)
    assert "rest[1]" in str(result) and "reduced chi-square" in str(result)


@pytest.mark.slow
def test_a_held_parameter_and_a_point_of_no_weight_do_not_count():
    sigma = np.where(T > 3, np.inf, 1)
    bounds = -np.inf, [np.inf, np.inf, 0.3]
    result = gradtx.curve_fit(decay, T, Y + 9 * (T > 3), [1, 2, 0], sigma=sigma, bounds=bounds)
    model = lambda t, a, k: a * np.exp(-k * t) + 0.3
    covariance = scipy.optimize.curve_fit(model, T[T <= 3], Y[T <= 3], **TIGHT)[1]
    assert_allclose(result.errors, [*np.sqrt(np.diag(covariance)), 0], rtol=1e-5)


@pytest.mark.parametrize("noise", [0, 1])
def test_an_undetermined_parameter_has_an_infinite_error(noise):
    y = 2 * np.exp(-T) + noise * (Y - decay(T, TRUTH))
    result = gradtx.curve_fit(lambda t, p: p[0] * p[1] * jnp.exp(-p[2] * t), T, y, [1, 3, 2])
    assert list(np.isinf(result.errors)) == [True, True, False] and "undetermined" in str(result)


def test_a_failed_fit_has_no_finite_error():
    result = gradtx.curve_fit(decay, T, Y, [9, 9, 9], max_steps=1)
    assert not result.success and np.isinf(result.errors).all()


def test_a_likelihood_has_the_errors_of_its_fisher_information():
    loss = lambda p: (jnp.log(p["width"]) + ((Y - p["mean"]) / p["width"]) ** 2 / 2).sum()
    errors = gradtx.likelihood_errors(loss, {"mean": Y.mean(), "width": Y.std(), "idle": 1.0})
    expected = {"mean": Y.std() / 30**0.5, "width": Y.std() / 60**0.5, "idle": np.inf}
    assert errors == pytest.approx(expected)


@pytest.mark.slow
def test_values_and_errors_have_derivatives(x64):
    def both(y):
        result = gradtx.curve_fit(decay, T, y, jnp.ones(3), sigma=SIGMA)
        return jnp.concatenate([result.params, result.errors])

    direction = np.sin(5 * T)
    expected = (both(Y + 1e-5 * direction) - both(Y - 1e-5 * direction)) / 2e-5
    assert_allclose(jax.jacrev(both)(Y) @ direction, expected, rtol=1e-5)


@pytest.mark.parametrize("unit", [1e-24, 1e-16, 5e18])
@pytest.mark.slow
def test_the_squares_of_the_data_need_not_be_in_range(unit):
    t, y, start = map(jnp.float32, (T, unit * Y, [unit, 2, unit]))
    result, (params, covariance) = gradtx.curve_fit(decay, t, y, start), with_scipy()
    units = np.array([unit, 1, unit])
    assert_allclose(result.params / units, params, rtol=1e-4)
    assert_allclose(result.errors / units, np.sqrt(np.diag(covariance)), rtol=1e-3)


@pytest.mark.slow
def test_a_table_is_a_matrix_or_its_columns():
    table = pd.DataFrame({"t": T, "one": 1.0})
    by_name = lambda x, p: p[0] * x["t"] + p[1]
    for model, x in (by_name, table.assign(label="a")), (lambda x, p: x @ p, table):
        assert_allclose(gradtx.curve_fit(model, x, Y, [0, 0]).params, np.polyfit(T, Y, 1))
    with pytest.raises(TypeError, match="dates"):
        gradtx.curve_fit(decay, pd.Series(pd.date_range("2020", periods=30)), Y, [1, 1, 1])


@pytest.mark.slow
def test_integers_are_numbers_unless_they_are_indices():
    years = np.arange(2000, 2030)
    cubic = gradtx.curve_fit(lambda t, p: p * t**3, jnp.asarray(years), 2e-9 * years**3, 1)
    means = gradtx.curve_fit(lambda group, p: p[group], [0, 0, 1, 1], [1, 2, 5, 7], [0, 0])
    assert_allclose([1e9 * cubic.params, *means.params], [2, 1.5, 6], rtol=1e-6)


def spoiled(array, value):
    return np.where(np.arange(30) == 7, value, array)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"y": spoiled(Y, np.nan)}, r"y\[7\] is NaN"),
        ({"x": {"t": spoiled(T, np.inf)}}, r"x\['t'\]\[7\] is NaN or infinite"),
        ({"y": np.ma.masked_equal(spoiled(Y, -9), -9)}, r"y\[7\] is masked"),
        ({"y": Y[1:]}, r"\(29,\).*\(30,\)"),
        ({"y": Y[:, None]}, r"\(30, 1\).*\(30,\)"),
        ({"sigma": spoiled(SIGMA, 0)}, r"sigma\[7\] is not positive"),
        ({"sigma": -1}, "sigma is not positive"),
        ({"sigma": SIGMA[1:]}, r"sigma has shape \(29,\)"),
        ({"sigma": np.ones((30, 30))}, "not positive definite"),
        ({"sigma": np.tril(COVARIANCE)}, r"sigma\[1, 0\].*symmetric"),
        ({"loss": "l1"}, "soft_l1"),
        ({"f_scale": 0}, "f_scale"),
    ],
)
def test_bad_data_are_refused_by_place(data, message):
    with pytest.raises(ValueError, match=message):
        gradtx.curve_fit(decay, **{"x": T, "y": Y, "params": [1, 1, 1]} | data)


@pytest.mark.slow
def test_the_band_of_a_line_is_the_textbooks():
    line = lambda t, p: p[0] + p[1] * t
    result = gradtx.curve_fit(line, T, Y, [0, 0])
    edge = plot.curve_fit(line, T, Y, result).collections[-1].get_paths()[0].vertices
    variance = result.reduced_chi_square * (1 / 30 + T.mean() ** 2 / (30 * T.var()))
    assert np.ptp(edge[edge[:, 0] == 0, 1]) == pytest.approx(4 * variance**0.5)
