"""Narrow dtypes and extreme magnitudes follow the float64 formula."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import gradtx as gx
from tests.support import OPTIMIZERS, descend, follow, updates_for

BF16_ONE = jnp.ones((), jnp.bfloat16)


@pytest.mark.parametrize("gradient", [1e-4, 300])
def test_float16_gradients_are_widened(gradient):
    assert_allclose(updates_for(gx.adam(1), jnp.float16([gradient]), 0.0), -1, rtol=2e-4)


@pytest.mark.parametrize(
    ("tx", "expected"),
    [
        (gx.adam(1), -1),
        (gx.rmsprop(1, 0.999), -1.003),
        (gx.adagrad(1), -0.01414),
        (gx.debiased_ema(0.999), 1),
    ],
)
def test_bfloat16_statistics_do_not_stall(tx, expected):
    updates = updates_for(tx, jnp.ones(5000, jnp.bfloat16), 0 * BF16_ONE)
    assert_allclose(float(updates[-1]), expected, rtol=2**-7)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_zero_gradient_gives_zero_update(name):
    zeros = jnp.zeros(2, jnp.float16)
    for settings in [{}] if name in ("sgd", "lion") else [{}, {"eps": 0}]:
        assert not updates_for(getattr(gx, name)(1, **settings), zeros[None], zeros).any()


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize(
    "tx",
    [
        gx.sgd(1e-3),
        gx.adamw(1e-4, weight_decay=0.1),
        gx.rmsprop(1e-5, momentum=0.9),
        gx.chain(gx.sgd(1e-3), gx.scale(0.3)),
        gx.chain(gx.scale_by_ema(), optax.scale(-1e-3)),
        gx.chain(optax.chain(gx.sgd(1e-5), optax.trace(0.9))),
        gx.skip_nonfinite(optax.MultiSteps(gx.sgd(1e-3), 2)),
        optax.chain(gx.scale_by_ema(), optax.scale(-1e-4), gx.carry_rounding()),
    ],
)
def test_small_steps_are_not_rounded_away(tx, dtype):
    narrow, exact = (follow(tx, jnp.ones(5000), jnp.ones((), d)) for d in (dtype, jnp.float32))
    assert narrow.dtype == dtype and exact[-1] < 0.6
    # float32 drifts too, by at most half a unit in the last place at each step.
    assert_allclose(narrow.astype("f4"), exact, rtol=float(jnp.finfo(dtype).eps), atol=4e-4)


def test_weight_decay_moves_bfloat16_parameters():
    end = follow(gx.adamw(1e-3, weight_decay=0.1), jnp.zeros(5000), BF16_ONE)[-1]
    assert_allclose(float(end), 0.9999**5000, atol=2**-8)


def test_subnormal_float16_steps_add_up():
    end = follow(gx.sgd(1e-8), jnp.ones(1000), jnp.float16(3e-5))[-1]
    assert_allclose(float(end), 2e-5, atol=1.2e-7)


@pytest.mark.parametrize("b2", [0.9999, 0.99999])
def test_decay_near_one_keeps_its_digits(b2):
    for tx, expected in (gx.adam(1, b2=b2), -1), (gx.rmsprop(1, b2, 0), -((1 - b2) ** -0.5)):
        for update in tx.update, jax.jit(tx.update):
            assert_allclose(update(1.0, tx.init(0.0))[0], expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "settings"), [(name, {}) for name in OPTIMIZERS] + [("rmsprop", {"centered": True})]
)
def test_huge_gradients_follow_float64(name, settings):
    gradients = np.random.default_rng(0).normal(1, size=(2001, 3))
    gradients[0] = 1e20, 1e30, -1e37
    ours = updates_for(getattr(gx, name)(1, **settings), jnp.float32(gradients), jnp.ones(3))
    with jax.enable_x64():
        exact = updates_for(getattr(optax, name)(1, **settings), gradients, np.ones(3))
    assert_allclose(ours, exact, rtol=2e-3, atol=2e-6)


def test_tiny_gradients_do_not_underflow():
    assert_allclose(updates_for(gx.adam(1, eps=0), jnp.full(5, 1e-30), 0.0), -1, rtol=1e-5)


@pytest.mark.parametrize(
    "gradient", [jnp.array([3e20, 4e20]), jnp.float16([300, 400]), jnp.array([2.4e38, 3.2e38])]
)
def test_clipping_does_not_overflow(gradient):
    clipped = updates_for(gx.clip_by_global_norm(1), gradient[None], gradient)
    assert_allclose(clipped[0], [0.6, 0.8], rtol=1e-6)


def test_global_norm_of_many_narrow_leaves():
    tx, tree = gx.clip_by_global_norm(1), [BF16_ONE] * 300
    assert_allclose(tx.update(tree, tx.init(tree))[0][0], 300**-0.5, rtol=1e-6)


@pytest.mark.parametrize("debias", [False, True])
def test_centred_rmsprop_survives_constant_gradients(debias):
    gradients = jnp.tile(jnp.linspace(0.5, 10, 100), (500, 1))
    tx = gx.rmsprop(1, centered=True, bias_correction=debias)
    assert (updates_for(tx, gradients, gradients[0]) < 0).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_derivative_by_the_rate_with_a_zero_gradient_entry(name, x64):
    def final_loss(rate):
        loss = lambda p: (p["w"][0] - 1) ** 2 + p["idle"].sum() * 0
        tx = gx.chain(gx.clip_by_global_norm(1), getattr(gx, name)(rate))
        return loss(descend(loss, tx, {"w": jnp.array([3.0, 1.0]), "idle": jnp.zeros(2)}, 5))

    value_and_slope = jax.jit(jax.value_and_grad(final_loss))
    difference = (value_and_slope(0.1 + 1e-6)[0] - value_and_slope(0.1 - 1e-6)[0]) / 2e-6
    assert_allclose(value_and_slope(0.1)[1], difference, rtol=1e-6)


def test_the_root_mean_square_is_right_at_every_exponent(dtype):
    info = jnp.finfo(dtype)
    x = np.ldexp(1.75, np.arange(info.minexp + 2, info.maxexp)).astype(dtype)
    assert_allclose(updates_for(gx.running_rms(0.75), x[None], 0 * x)[0], x / 2, rtol=2 * info.eps)
