"""The diagnostics on spectra that are known, and on a small real network."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose
from sklearn.datasets import load_digits

import gradtx as gx
from gradtx import curvature
from tests.support import descend, step_on


def quadratic(x, eigenvalues):
    """Has these eigenvalues, in a basis reflected away from the axes."""
    mirror = jnp.cos(jnp.arange(len(x))) / jnp.linalg.norm(jnp.cos(jnp.arange(len(x))))
    return eigenvalues @ (x - 2 * mirror * (mirror @ x)) ** 2 / 2


def spectra(n):
    bulk = np.linspace(1, 2, n - 3)
    return {
        "separated": np.r_[0.5, bulk, 5, 10],
        "clustered": np.r_[bulk, 9.99, 9.999, 10],
        "repeated": np.r_[bulk, 7, 7, 7],
        "identity": np.full(n, 2.0),
        "slight spike": np.r_[np.ones(n - 1), 1.05],
        "indefinite": np.r_[-30, -0.5, bulk, 3],
        "singular": np.r_[0, 0, bulk, 4],
        "negative": -np.r_[0.5, bulk, 5, 10],
    }


@pytest.mark.parametrize("n", [6, pytest.param(3000, marks=pytest.mark.slow)])
def test_known_spectra_and_errors_that_cover(n, dtype):
    x = np.zeros(n)
    for name, values in spectra(n).items():
        ordered, magnitudes = np.sort(values), abs(values)
        top = curvature.sharpness(quadratic, x, values)
        assert top.converged, name
        assert abs(top.value - ordered[-1]) <= top.error <= 2e-4 * magnitudes.max(), name

        for which, expected in ("largest", ordered[:-4:-1]), ("smallest", ordered[:3]):
            pairs = curvature.eigenpairs(quadratic, x, values, k=3, which=which)
            assert (abs(pairs.value - expected) <= pairs.error).all(), (name, which)
            assert_allclose(pairs.value, expected, atol=2e-3)
            vectors = np.stack(pairs.vectors)
            assert_allclose(vectors @ vectors.T, np.eye(3), atol=1e-4)
            assert_allclose([2 * quadratic(u, values) for u in vectors], pairs.value, atol=1e-3)

        condition = curvature.condition_number(quadratic, x, values)
        if name == "singular":
            assert condition.singular and condition.value == np.inf and "singular" in str(condition)
        else:
            assert condition.converged, name
            assert abs(condition.value - magnitudes.max() / magnitudes.min()) <= condition.error

        kinds = {"indefinite": "saddle", "singular": "degenerate", "negative": "maximum"}
        for scale in 1e-12, 1.0, 1e12:
            kind = curvature.classify(quadratic, x, scale * values).kind
            assert kind == kinds.get(name, "minimum"), (name, scale)
        assert curvature.classify(quadratic, x + 0.01, values).kind == "not stationary"


def test_an_unresolved_end_gives_a_bound_and_no_claim(x64):
    values, x = np.logspace(-7, 0, 3000), np.zeros(3000)
    condition = curvature.condition_number(quadratic, x, values, max_products=100)
    assert not condition.converged and 100 < condition.value < 1e7
    assert str(condition).startswith("at least")
    assert curvature.classify(quadratic, x, values, max_products=100).kind == "unresolved"


def test_saddle_and_canyon():
    saddle = lambda p: p["x"] ** 2 - p["y"] ** 2
    found = curvature.classify(saddle, {"x": 0, "y": 0})
    assert found.kind == "saddle" and saddle(found.escape) == pytest.approx(-1)
    assert curvature.classify(saddle, {"x": 1, "y": 0}).kind == "not stationary"

    canyon, at = lambda p: (5 * (p[0] + p[1]) ** 2 + (p[0] - p[1]) ** 2) / 4, [1, 0]
    assert float(curvature.condition_number(canyon, at)) == pytest.approx(5)
    assert curvature.along(canyon, at, direction=[1, 1]) == pytest.approx(5)
    assert curvature.along(canyon, at, direction=[1, -1]) == pytest.approx(1)
    assert curvature.best_rate(canyon, at) == pytest.approx(13 / 63)
    assert_allclose(curvature.forecast(canyon, at, update=[-1, 0]), [-3, -1.5, -1.5])


@pytest.mark.parametrize(("momentum", "nesterov"), [(0.0, False), (0.9, False), (0.9, True)])
def test_the_stable_rate_is_where_descent_starts_to_diverge(momentum, nesterov):
    loss, x = lambda p: quadratic(p, jnp.array([1.0, 4.0])), jnp.ones(2)
    limit = curvature.stable_rate(loss, x, momentum=momentum, nesterov=nesterov).value
    for share in 0.98, 1.02:
        tx = gx.sgd(share * limit, momentum, nesterov)
        assert (loss(descend(loss, tx, x, 300)) < loss(x)) == (share < 1)
        found = curvature.instability(loss, x, optimizer=(tx, tx.init(x)))
        assert found.converged and found.value == pytest.approx(share, 1e-4)


@functools.cache
def network():
    x, y = load_digits(return_X_y=True)
    model, x, y = nn.Sequential([nn.Dense(6), nn.tanh, nn.Dense(10)]), x[:500] / 16, y[:500]
    cross_entropy = optax.softmax_cross_entropy_with_integer_labels
    loss = lambda params, x, y: cross_entropy(model.apply(params, x), y).mean()
    start = model.init(jax.random.key(0), x)
    params = descend(lambda p: loss(p, x, y), gx.adam(0.02), start, 100)
    flat, unravel = ravel_pytree(params)
    with jax.default_matmul_precision("highest"):  # A GPU's default is too coarse for an oracle.
        hessian = jax.jit(jax.hessian(lambda w: loss(unravel(w), x, y)))(flat)
    return (loss, params, x, y), np.asarray(hessian, float)


@pytest.mark.slow
def test_network_against_its_dense_hessian():
    problem, hessian = network()
    values, params = np.linalg.eigvalsh(hessian), problem[1]
    assert_allclose(curvature.hessian(*problem), hessian, atol=1e-5)
    product = curvature.hessian_vector_product(*problem, vector=params, batch_size=128)
    assert_allclose(ravel_pytree(product)[0], hessian @ ravel_pytree(params)[0], atol=1e-4)
    for batch_size in None, 64:
        top = curvature.sharpness(*problem, batch_size=batch_size)
        assert abs(top.value - values[-1]) <= top.error < 2e-4 * values[-1]
    assert curvature.condition_number(*problem).singular

    for seed in range(5):
        trace = curvature.trace(*problem, key=jax.random.key(seed))
        assert abs(trace.value - values.sum()) <= trace.error < values.sum() / 2
    diagonal, error = (ravel_pytree(x)[0] for x in curvature.diagonal(*problem)[:2])
    assert (abs(diagonal - np.diag(hessian)) <= error + 1e-7).mean() > 0.99

    density = curvature.spectral_density(*problem)
    bumps = jax.scipy.stats.norm.pdf(density.grid[:, None], values, density.width)
    assert density.converged and np.trapezoid(density.value, density.grid) == pytest.approx(1, 1e-3)
    assert (abs(density.value - bumps.mean(axis=1)) <= density.error).mean() > 0.95


@pytest.mark.slow
def test_noise_scale_against_every_examples_gradient():
    (loss, params, x, y), _ = network()
    each = jax.vmap(lambda *row: ravel_pytree(jax.grad(loss)(params, *row))[0])(x, y)
    exact = each.var(axis=0).sum() / (each.mean(axis=0) ** 2).sum()
    for batch_size in None, 16:
        found = curvature.noise_scale(loss, params, x, y, batch_size=batch_size)
        assert abs(found.value - exact) <= found.error < 2 * exact
    with pytest.raises(ValueError, match="4 batches"):
        curvature.noise_scale(loss, params, x, y, batch_size=500)


@pytest.mark.parametrize("lib", [gx, optax])
@pytest.mark.slow
def test_report_uses_adams_preconditioner(lib):
    (loss, params, x, y), hessian = network()
    tx, grads = lib.adam(1e-3, eps=1e-3), jax.grad(loss)(params, x, y)
    state = jax.lax.fori_loop(0, 200, lambda _, s: tx.update(grads, s)[1], tx.init(params))
    root = (abs(ravel_pytree(grads)[0]) + 1e-3) ** -0.5
    preconditioned = np.linalg.eigvalsh(hessian * root * root[:, None])[-1]
    report = curvature.report(loss, params, x, y, optimizer=(tx, state), batch_size=100)
    assert report.instability.value == pytest.approx(1e-3 * preconditioned / 38, 0.01)
    assert "stable limit" in str(report) and "noise scale" in str(report)
    assert "SGD" not in str(report)


def test_no_limit_is_claimed_for_an_optimizer_that_has_none():
    tx, x = gx.lion(1), jnp.ones(3)
    assert "no limit" in str(curvature.report(quadratic, x, x, optimizer=(tx, tx.init(x))))


def test_bad_losses_raise_and_under_tracing_fail():
    with pytest.raises(TypeError, match="real scalar"):
        curvature.sharpness(lambda p: p, [1, 2])
    loss = lambda p: -jnp.log(p).sum()
    with pytest.raises(ValueError, match="not finite"):
        curvature.classify(loss, [-1, 2])
    points = jnp.stack([jnp.ones(200), -jnp.ones(200)])
    top = jax.jit(jax.vmap(lambda p: curvature.sharpness(loss, p)))(points)
    assert list(top.failed) == [False, True] and list(top.converged) == [True, False]
    assert top.value[0] == pytest.approx(1)
    assert jax.vmap(lambda p: curvature.classify(loss, p))(points).kind[1] == "unresolved"


@pytest.mark.slow
def test_tracking_passes_through_and_follows_the_sharpness():
    (fun, params, x, y), _ = network()
    loss, tx = lambda p: fun(p, x, y), gx.chain(gx.track_sharpness(10), gx.adam(0.02))
    step, state, now, seen = jax.jit(step_on(loss, tx)), tx.init(params), params, []
    for count in range(21):
        before, (now, state) = now, step(now, state)
        seen.append(float(state["sharpness"]["value"]))
        if count % 10 == 0:
            exact = curvature.sharpness(fun, before, x, y).value
            assert abs(seen[-1] - exact) <= min(state["sharpness"]["error"], 0.05 * exact)
    assert len(set(seen)) == 3
    plain = descend(loss, gx.adam(0.02), params, 21)
    assert loss(now) == pytest.approx(float(loss(plain)), 1e-4)


def test_unequal_scales_do_not_make_a_point_degenerate():
    loss = lambda p, a, b: a * (p[0] / 100) ** 2 + b * (100 * p[1]) ** 2
    kinds = [curvature.classify(loss, [0, 0], a, b).kind for a, b in ((1, 1), (-1, -1), (0, 1))]
    assert kinds == ["minimum", "maximum", "degenerate"]


def test_a_nan_gradient_behind_a_finite_loss_is_noticed():
    labels = jnp.array([1, jnp.nan])
    masked = lambda w: jnp.where(jnp.isnan(labels), 0, (w - labels) ** 2).sum()
    with pytest.raises(ValueError, match="not finite"):
        curvature.classify(masked, 1.0)
