"""The matrix methods against plain NumPy, on hard gradients, and on a real model's shapes."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import gradtx as gx
from gradtx.matrix.eigenbasis import _improve
from gradtx.matrix.orthogonal import polar_express
from tests.support import descend, muon_direction, refreshes, updates_for

METHODS = gx.soap, gx.shampoo, gx.muon, gx.kl_shampoo
GRADIENTS = np.random.default_rng(0).normal(0.2, size=(30, 4, 5)) * np.arange(1, 6)
ZERO = np.zeros((4, 5))


def adam_step(mean, square, t, b1, b2):
    return mean / (1 - b1 ** (t + 1)) / (np.sqrt(square / (1 - b2 ** (t + 1))) + 1e-8)


@pytest.mark.parametrize("damping", [None, 0.1], ids=["the paper's", "the default"])
def test_soap_is_adam_in_the_eigenbasis(damping, x64):
    """With factors and momentum in the original basis, and variances moved at each refresh."""
    b1, b2, sizes = 0.9, 0.95, (4, 5)
    gradients = np.concatenate([np.eye(4, 5)[None], GRADIENTS])
    factors, bases = [np.zeros((n, n)) for n in sizes], [np.eye(n) for n in sizes]
    mean, square, expected = ZERO, ZERO, []
    for t, g in enumerate(gradients):
        inverses = [np.eye(n) for n in sizes]
        if damping and t:
            values = [np.diag(q.T @ f @ q) for q, f in zip(bases, factors, strict=True)]
            inverses = [
                q / (x / x.mean() + damping) @ q.T for q, x in zip(bases, values, strict=True)
            ]
        news = g @ inverses[1] @ g.T, g.T @ inverses[0] @ g
        factors = [b2 * f + (1 - b2) * new for f, new in zip(factors, news, strict=True)]
        (left, right), mean = bases, b1 * mean + (1 - b1) * g
        square = b2 * square + (1 - b2) * (left.T @ g @ right) ** 2
        numerator, boosts = mean, [np.ones(n) for n in sizes]
        if damping:
            numerator = b1 * mean * (1 - b1 ** (t + 1)) / (1 - b1 ** (t + 2)) + (1 - b1) * g
            values = [np.diag(q.T @ f @ q) for q, f in zip(bases, factors, strict=True)]
            boosts = [(x / x.mean() + damping) ** -0.25 for x in values]
        rotated = adam_step(left.T @ numerator @ right, square, t, b1, b2)
        expected.append(-left @ (np.outer(*boosts) * rotated) @ right.T)
        if t and t in refreshes(31, 3):
            orders = [
                np.argsort(-np.diag(q.T @ f @ q)) for q, f in zip(bases, factors, strict=True)
            ]
            bases = [
                np.linalg.qr(f @ q[:, o])[0] for f, q, o in zip(factors, bases, orders, strict=True)
            ]
            square = (bases[0].T @ left) ** 2 @ square @ (right.T @ bases[1]) ** 2
    papers = gx.in_eigenbasis(gx.scale_by_adam(b1, b2), b2, every=3, damping=None)
    tx = gx.soap(1, b1, b2, every=3) if damping else gx.chain(papers, gx.scale(-1))
    assert_allclose(updates_for(tx, gradients, ZERO), expected, atol=1e-9)


def test_shampoo_is_inverse_fourth_roots_at_adams_length(x64):
    def inverse_root(factor):
        values, vectors = np.linalg.eigh(factor)
        return vectors * (values + 1e-6 * values[-1]) ** -0.25 @ vectors.T

    left, right, mean, square, expected = 0, 0, 0, 0, []
    for t, g in enumerate(GRADIENTS):
        left, right = 0.95 * left + 0.05 * g @ g.T, 0.95 * right + 0.05 * g.T @ g
        mean, square = 0.9 * mean + 0.1 * g, 0.95 * square + 0.05 * g**2
        if t in refreshes(30, 3):
            roots = inverse_root(left), inverse_root(right)
        direction = roots[0] @ mean @ roots[1]
        length = np.linalg.norm(adam_step(mean, square, t, 0.9, 0.95))
        expected.append(-length * direction / np.linalg.norm(direction))
    assert_allclose(
        updates_for(gx.shampoo(1, 0.9, 0.95, every=3), GRADIENTS, ZERO), expected, atol=1e-8
    )


def test_muon_is_its_polynomials_of_nesterovs_momentum(x64):
    mean, expected = ZERO, []
    for t, g in enumerate(GRADIENTS, 1):
        mean = 0.95 * mean + 0.05 * g
        ahead = 0.95 * mean / (1 - 0.95 ** (t + 1)) + 0.05 * g / (1 - 0.95**t)
        expected.append(-muon_direction(ahead))
    gradients = {"wide": GRADIENTS, "tall": GRADIENTS.mT, "bias": GRADIENTS[:, 0]}
    params = jax.tree.map(lambda g: 0 * g[0], gradients)
    found = updates_for(gx.muon(1, eps=0), gradients, params)
    assert_allclose([found["wide"], found["tall"].mT], [expected] * 2, atol=1e-10)
    nadam = updates_for(optax.nadam(1, 0.95, eps=0), gradients["bias"], params["bias"])
    assert_allclose(found["bias"], nadam, atol=1e-10)


def test_four_polar_express_steps_are_as_near_orthogonal_as_optaxs_five():
    ours = theirs = np.geomspace(1 / 200, 1, 2000)
    for a, b, c in polar_express(4):
        ours = a * ours + b * ours**3 + c * ours**5
    for _ in range(5):
        theirs = 3.4445 * theirs - 4.7750 * theirs**3 + 2.0315 * theirs**5
    assert abs(ours - 1).max() < abs(theirs - 1).max()


@pytest.mark.parametrize("method", [gx.muon, gx.kl_shampoo])
def test_steps_fade_with_the_gradient(method):
    for fading in np.eye(150)[0], 0.5 ** np.arange(150):
        gradients = fading[:, None, None] * GRADIENTS[0]
        sizes = np.linalg.norm(updates_for(method(1), gradients, ZERO), axis=(1, 2))
        assert sizes[0] > 0.5 and sizes[20:].max() < 1e-3


@pytest.mark.parametrize("method", METHODS)
def test_hard_gradients(method):
    run = jax.jit(lambda gradients: updates_for(method(1), gradients, jnp.zeros((4, 5))))
    assert not run(0 * GRADIENTS).any()
    for gradients in (
        1e-30 * GRADIENTS,
        np.ones_like(GRADIENTS),
        GRADIENTS * 1e30 ** np.eye(30)[5, :, None, None],
    ):
        assert abs(run(gradients)).max() < 20
    assert_allclose(run(1e30 * GRADIENTS)[0], run(GRADIENTS)[0], atol=0.05)
    assert np.linalg.norm(run(1e30 * GRADIENTS)[-1]) == pytest.approx(
        np.linalg.norm(run(GRADIENTS)[-1]), 0.3
    )
    for bad in np.nan, np.inf:
        assert not np.isfinite(run(np.where(np.eye(4, 5), bad, GRADIENTS))[0]).all()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.slow
def test_the_gradient_by_the_rate_equals_finite_differences(method, x64):
    loss = lambda w: (jnp.tanh(GRADIENTS[:, :3].reshape(-1, 5) @ w / 9 - 0.5) ** 2).mean()
    final = jax.jit(lambda rate: loss(descend(loss, method(rate, eps=1e-4), GRADIENTS[0].T / 9, 6)))
    slope = (final(0.1 + 1e-6) - final(0.1 - 1e-6)) / 2e-6
    assert float(jax.grad(final)(0.1)) == pytest.approx(float(slope), 1e-4)


def test_a_failed_decomposition_keeps_the_last_basis():
    basis = jnp.stack([jnp.eye(2)[::-1]] * 2)
    new = _improve(jnp.array([[[1, jnp.nan], [0, 1]], [[2, 1], [1, 1]]]), basis)
    assert (new[0] == basis[0]).all() and (new[1] != basis[1]).all()
    tx = gx.scale_by_inverse_roots()
    _, state = tx.update(GRADIENTS[0], tx.init(ZERO))
    roots = lambda state: next(iter(state["inverse_roots"].values()))["roots"]
    chex.assert_trees_all_equal(roots(tx.update(np.nan * ZERO, state)[1]), roots(state))


def test_sees_a_models_leaves_and_takes_overrides():
    seen = {
        (3, 3, 16, 32): "(144 × 32)",
        (64, 3, 7, 7): "(64 × 147)",
        (64, 4, 16): "(64 × 64)",
        (4, 16, 64): "(64 × 64)",
        (6, 64, 256): "6 × (64 × 256)",
        (12, 64, 4, 16): "12 × (64 × 64)",
        (50_000, 64): "(50000 × 64), rows unfactored",
        (1024, 4096): "(1024 × 4096) in blocks of",
        (64,): "entry by entry",
        (): "entry by entry",
    }
    for shape, text in seen.items():
        assert f"{shape}: {text}" in gx.describe(gx.soap(1), jax.ShapeDtypeStruct(shape, "f4"))
    for width in 1024, 10_240:
        leaf = jax.ShapeDtypeStruct((width, width), "f4")
        assert gx.state_bytes(gx.soap(1), leaf) < 6.01 * 4 * width**2
    params = {"a": jnp.zeros((4, 5, 6)), "b": ZERO}
    text = gx.describe(gx.soap(1, matrices={"a": gx.Matrix(rows=2), "b": False}), params)
    assert "(20 × 6)" in text and "entry by entry" in text
    with pytest.raises(ValueError, match=r"\['b'\] has shape \(4, 5\)"):
        gx.soap(1, matrices=gx.Matrix(rows=2)).init(params)


@pytest.mark.parametrize("method", [gx.soap, gx.muon, gx.kl_shampoo])
def test_blocks_and_stacks_act_as_separate_matrices(method, x64):
    gradients = np.random.default_rng(1).normal(size=(8, 4, 8))
    halves = [gradients[..., :4], gradients[..., 4:]]
    apart = np.stack(updates_for(method(1), halves, [np.zeros((4, 4))] * 2), axis=1)
    assert_allclose(
        updates_for(method(1), np.stack(halves, axis=1), np.zeros((2, 4, 4))), apart, atol=1e-8
    )
    if method is not gx.muon:
        blocked = updates_for(
            method(1, matrices=gx.Matrix(max_size=4)), gradients, np.zeros((4, 8))
        )
        assert_allclose(blocked, np.concatenate([apart[:, 0], apart[:, 1]], axis=-1), atol=1e-8)


def test_muon_does_not_depend_on_how_matrices_are_batched(monkeypatch, x64):
    rng = np.random.default_rng(0)
    gradients = [rng.normal(size=shape) for shape in [(4, 5), (5, 4), (2, 4, 5), (4, 5), (4, 5)]]
    tx = gx.orthogonalize()
    apply = lambda: jax.jit(lambda g: tx.update(g, tx.init(g))[0])(gradients)
    together = apply()
    monkeypatch.setattr("gradtx.matrix.orthogonal._BATCH", 40)
    chex.assert_trees_all_close(apply(), together, atol=1e-12)


@pytest.mark.parametrize("method", [gx.muon, gx.normuon, gx.nadam, gx.kl_shampoo])
def test_nesterovs_blend_does_not_overflow(method):
    first = lambda size: updates_for(method(1), jnp.full((1, 4, 5), size), jnp.zeros((4, 5)))
    assert_allclose(first(1e38), first(1.0), 1e-4)


def test_shampoo_survives_a_gradient_after_thousands_of_zeros():
    gradients = jnp.zeros((3410, 4, 4)).at[0].set(1).at[3401:].set(1)
    assert abs(updates_for(gx.shampoo(1), gradients, jnp.zeros((4, 4)))).max() < 20


@pytest.mark.parametrize("method", [gx.muon, gx.kl_shampoo])
def test_an_accelerators_bfloat16_products_train_as_well(method, monkeypatch):
    rng = np.random.default_rng(0)
    x = np.float32(rng.normal(size=(200, 24)) * np.geomspace(0.03, 1, 24))
    x, start = x @ np.float32(rng.normal(size=(24, 24))), jnp.float32(rng.normal(size=(24, 20)))
    loss = lambda w: ((x @ w) ** 2).mean()
    end = lambda: float(loss(descend(loss, method(optax.linear_schedule(0.1, 0, 60)), start, 60)))
    wide = end()
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *args, cpu, default: default(*args))
    jax.clear_caches()
    narrow = end()
    jax.clear_caches()
    assert narrow == pytest.approx(wide, rel=0.05)
    assert narrow != wide or jax.default_backend() != "cpu"
