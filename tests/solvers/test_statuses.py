"""A status is true: success at a minimum, and nowhere else."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental.ode import odeint
from numpy.testing import assert_allclose

import gradtx as gx
from benchmarks import generated_problems as generated


def wobble(count):
    return np.sin(7 * np.arange(count))


@pytest.mark.parametrize("name", generated.FAMILIES)
def test_generated_problems(name):
    for seed in range(4):
        made = generated.instance(name, seed, np.float32)
        verdict = generated.judged(name, made, *generated.with_gradtx(name, made, made.start))
        assert verdict in ("right", "missed"), seed


@pytest.mark.parametrize(
    ("name", "seed"),
    [
        pytest.param("peak from far", 2011, id="an earlier attempt ran away"),
        pytest.param("peak from far", 2004, id="the way back to the valley's floor overshoots"),
        pytest.param("peak from far", 11049, id="a retry lands where the model is constant"),
        pytest.param("decay from far", 3039, id="rounding hides a valley's curvature"),
        pytest.param("fit with no minimum", 1009, id="a parameter is far out on its plateau"),
        pytest.param("collinear line", 2046, id="large parameters cancel"),
        pytest.param("quartic bowl", 2033, id="the loss underflows once all digits are right"),
    ],
)
def test_hard_generated_problems(name, seed):
    made = generated.instance(name, seed, np.float32)
    verdict = generated.judged(name, made, *generated.with_gradtx(name, made, made.start))
    assert verdict in ("right", "missed")


def linear_fit(columns, y, start, dtype):
    """The result, its cost in float64, and the least cost."""
    a, start = np.stack(columns, axis=1), np.full(len(columns), start, dtype)
    result = gx.least_squares(lambda p, a, y: a @ p - y, start, args=(dtype(a), dtype(y)))
    cost = lambda p: ((a @ np.float64(p) - y) ** 2).sum() / 2
    scale = abs(a).max(axis=0)
    return result, cost(result.params), cost(np.linalg.lstsq(a / scale, y, 1e-12)[0] / scale)


@pytest.mark.parametrize("start", [0, 1])
def test_a_parabola_in_calendar_years(start, dtype):
    t = np.arange(2000.0, 2021)
    y = 3 + 0.5 * (t - 2010) + 0.05 * (t - 2010) ** 2 + 0.2 * wobble(21)
    result, cost, least = linear_fit([t**0, t, t**2], y, start, dtype.type)
    # Float32 rounds each term, of 4e5, by up to 0.016.
    assert result.success and cost - least <= (21 * 0.03**2 if dtype == "float32" else 1e-9)


@pytest.mark.parametrize("size", [1e5, 1e-4])
@pytest.mark.slow
def test_collinear_columns_are_named(size):
    u = np.linspace(-1, 1, 20)
    a, b, y = size * u, -0.7 * size * u, 1 + u + u**2 + 0.1 * wobble(20)
    result, cost, least = linear_fit([u**0, a, b, a * a, b * b, a * b], y, 1, np.float32)
    assert result.success and cost == pytest.approx(least, rel=1e-4)
    assert list(result.undetermined) == [False] + [True] * 5
    assert "undetermined: params[1], params[2]" in repr(result)


def test_a_valley_that_leads_nowhere_is_no_success(dtype):
    x = np.linspace(1e6, 2e6, 20, dtype=dtype)
    y = 1e8 * x**-1.5 * dtype.type(1 + 0.01 * wobble(20))
    result = gx.least_squares(lambda p: p[0] * x ** p[1] + p[2] - y, [1, 1, 1], max_steps=500)
    assert not result.success or result.value < 1.5e-6


def test_a_peak_out_of_sight(dtype):
    t = jnp.linspace(0, 10, 21)
    peak = lambda p: p[0] * jnp.exp(-((t - p[1]) ** 2) / 2)
    result = gx.least_squares(lambda p: peak(p) - peak([3, 5]), [1, 100])
    assert result.status == "plateau" or np.allclose(result.params, [3, 5])


@pytest.mark.slow
def test_a_collapsing_mixture_is_no_success(dtype):
    z = jnp.append(jnp.linspace(-1, 1, 9), 5)[:, None]
    densities = lambda p: -(((z - p[:2]) / jnp.exp(p[2:])) ** 2) / 2 - p[2:]
    assert not gx.minimize(lambda p: -jax.nn.logsumexp(densities(p), 1).sum(), [0, 4, 0, 0]).success


def separable(p, x):
    return jax.nn.softplus(-jnp.sign(x - x.mean()) * (p[0] + p[1] * x)).sum()


@pytest.mark.parametrize("x", [[-2, -1, 1, 2], [1, 2, 4, 5], [100, 101, 101.1, 105]])
def test_separable_classes_have_no_minimum(x, dtype):
    assert not gx.minimize(separable, [0, 0], args=(jnp.array(x, dtype),)).success


@pytest.mark.parametrize("tx", [gx.lbfgs(), gx.bfgs()])
def test_steps_by_hand_on_separable_classes_stay_finite(tx):
    loss = lambda p: separable(p, jnp.array([1.0, 2, 4, 5]))

    def step(_, carry):
        updates, state = tx.update(jax.grad(loss)(carry[0]), carry[1], carry[0], value_fn=loss)
        return optax.apply_updates(carry[0], updates), state

    params, _ = jax.lax.fori_loop(0, 300, step, (jnp.zeros(2), tx.init(jnp.zeros(2))))
    assert loss(params) < 1e-30


@pytest.mark.slow
def test_a_shallow_saddle_among_many_parameters():
    loss = lambda x: (jnp.diff(x, prepend=0, append=0) ** 2).sum() - 1e-3 * x @ x + (x**4).sum()
    result = gx.minimize(loss, np.zeros(501))
    assert result.success and result.value < -9e-5


def test_noise_from_a_high_baseline():
    t = jnp.linspace(0, 5, 30)
    y = 1e5 + 3 * jnp.exp(-t) + 0.1 * jnp.float32(wobble(30))
    result = gx.least_squares(lambda p: 1e5 + p[0] * jnp.exp(-p[1] * t) - y, [1, 1])
    assert result.success
    assert_allclose(result.params, [3.055, 1.014], 3e-3)


@pytest.mark.slow
def test_noise_from_an_ode_solvers_tolerance():
    def populations(p):
        rates = lambda z, _: jnp.stack([p[0] - p[1] * z[1], p[2] * z[0] - p[3]]) * z
        return odeint(rates, jnp.ones(2), jnp.linspace(0, 8, 15), rtol=1e-6, atol=1e-6).ravel()

    truth = np.array([1.5, 1, 1, 3])
    y = np.float64(populations(truth)) + 0.1 * wobble(30)
    result = gx.least_squares(lambda p: populations(p) - y, 1.05 * truth)
    assert result.success
    assert_allclose(result.params, truth, 0.05)


def decay_misfit(p, t, y):
    return p[0] * jnp.exp(-p[1] * t) - y


def test_data_in_any_units_from_a_start_of_one(dtype):
    t = np.linspace(0, 4, 30, dtype=dtype)
    is_single = dtype == np.float32
    for unit in (1e-15, 1e-23) if is_single else (1e-35, 1e-250):
        y = unit * 3 * np.exp(-1.3 * t)
        result = gx.least_squares(decay_misfit, [1, 2], args=(t, y), history=True)
        assert result.success
        assert_allclose(result.params, [3 * unit, 1.3], 1e-5)
        assert_allclose(result.history.value[0], (np.exp(-4 * t)).sum() / 2, 1e-5)
    y = (1e-33 if is_single else 1e-300) * np.exp(-1.3 * t)
    assert gx.least_squares(decay_misfit, [1, 2], args=(t, y), history=True).status == "plateau"


@pytest.mark.slow
def test_a_batch_in_different_units():
    t, units = jnp.linspace(0, 4, 30), jnp.array([1, 1e-19, 1e12])
    fit = lambda unit: gx.least_squares(decay_misfit, [1, 2], args=(t, unit * jnp.exp(-t)))
    results = jax.vmap(fit)(units)
    assert results.success.all()
    assert_allclose(results.params, np.column_stack([units, np.ones(3)]), 1e-5)


def test_a_loss_that_underflows_is_no_success(dtype):
    t = np.linspace(0, 4, 30, dtype=dtype)
    y = np.finfo(dtype).tiny ** 0.5 * np.exp(-1.3 * t)
    assert not gx.minimize(lambda p: (decay_misfit(p, t, y) ** 2).sum(), [1, 2]).success
    assert not gx.least_squares(lambda p: jnp.exp(-p), [1, 2]).success


@pytest.mark.parametrize(
    "bowl",
    [
        lambda p: (jnp.exp(p) - 1) ** 2,
        lambda p: jnp.exp(p) - p - 1,
        lambda p: jnp.log(1 + p**2),
        lambda p: jnp.cosh(p) - 1,
        lambda p: p**4,
    ],
)
def test_a_loss_of_zero_at_zero(bowl, dtype):
    for start in [1, 2], [0.3, -0.7], [1e-3, 2e-3], [0, 0]:
        result = gx.minimize(lambda p: bowl(p).sum(), start)
        assert result.success
        assert_allclose(result.params, 0, atol=4 * np.finfo(dtype).eps ** 0.5)


def test_a_loss_of_zero_on_a_bound():
    result = gx.minimize(lambda p: p[0] + p[1] ** 2, [1, 2], bounds=([0, -5], [5, 5]))
    assert result.success and result.value == 0


def test_a_curved_set_of_minima(x64):
    for start in np.random.default_rng(0).normal(size=(8, 2)):
        result = gx.minimize(lambda p: ((p[0] * p[1] - np.array([1, 2, 6])) ** 2).sum(), start)
        assert result.success and result.undetermined.all()
        assert_allclose(result.params.prod(), 3)


@pytest.mark.slow
def test_a_minimum_within_the_noise_of_a_bound(x64):
    for gap in 1e-9, 1e-10, 1e-11:
        loss = lambda p, gap: 166 + ((p - gap) ** 2).sum()
        result = gx.minimize(loss, [3 * gap, 1], args=(gap,), bounds=(0, 10))
        assert result.success and result.value == 166


def test_a_run_that_is_cut_short_is_not_probed():
    result = gx.minimize(gx.problems.rosenbrock(), [-1.2, 1], max_steps=2)
    assert result.status == "out of steps" and result.evaluations < 12


def test_a_ring_of_minima(x64):
    for start in np.random.default_rng(11).normal(size=(8, 2)):
        result = gx.minimize(lambda p: (p @ p) ** 2 - 2 * p @ p, start)
        assert result.success and result.undetermined.any()
        assert_allclose(result.value, -1)


def test_a_loss_of_the_direction_alone(dtype):
    target = np.array([0.6, 0.8], dtype)
    for start in np.random.default_rng(0).normal(size=(8, 2)).astype(dtype):
        result = gx.minimize(lambda p: 1 - p @ target / jnp.linalg.norm(p), start)
        assert result.success and result.undetermined.all()
        assert_allclose(result.params / np.linalg.norm(result.params), target, atol=1e-3)


def test_classes_that_are_separable_but_for_a_tie():
    x, sign = jnp.array([1, 2, 3, 3, 4, 5]), jnp.array([-1, -1, -1, 1, 1, 1])
    loss = lambda p: jax.nn.softplus(-sign * (p[0] + p[1] * x)).sum()
    for start in [0, 0], [-300, 100], [-3e3, 1e3]:
        assert not gx.minimize(loss, start).success


@pytest.mark.slow
def test_a_bounded_loss_is_not_called_unbounded():
    def energy(p):
        squares = ((p - jnp.roll(p, 1, axis=0)) ** 2).sum(axis=1)
        return (squares**-6 - 2 * squares**-3).sum()

    for seed in 1, 7, 9:
        result = gx.minimize(energy, np.random.default_rng(seed).normal(size=(3, 2)))
        assert result.status == "plateau" or (result.success and np.isclose(result.value, -3))
