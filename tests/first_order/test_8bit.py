"""State in 8 bits: its grid, and long runs on it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gradtx as gx
from gradtx.arrays.quantization import decode, encode, grids_for
from tests.support import follow, updates_for

RNG = np.random.default_rng(0)


def stored(x, seed=0, signed=True):
    grids = grids_for(x, signed)
    return decode(encode(x, grids, jnp.uint32(seed), signed), grids)


@pytest.mark.parametrize("shape", [(), (3,), (101,), (40, 3), (2, 96), (3, 3, 4, 5)])
def test_rounding_is_near_unbiased_and_happens_once(shape):
    x = jnp.float32(RNG.normal(size=shape) * 10 ** RNG.uniform(-2, 2, shape))
    draws = jax.vmap(stored, (None, 0))(x, jnp.arange(2000))
    assert_allclose(draws, np.broadcast_to(x, draws.shape), rtol=0.25)
    assert_allclose(np.float64(draws).mean(axis=0), x, rtol=0.012)
    assert_array_equal(stored(draws[0], 7), draws[0])


def test_zeros_and_extremes_keep_their_kind():
    x = jnp.array([0, 2e-38, -1, 3.4e38, -jnp.inf, jnp.nan])
    draws = jax.vmap(stored, (None, 0))(x, jnp.arange(50))
    assert (np.sign(draws[:, [0, 2, 3, 4]]) == np.array([0, -1, 1, -1])).all()
    assert (np.isfinite(draws) == np.isfinite(x)).all()
    assert_array_equal(stored(jnp.zeros(64), signed=False), 0)


def test_a_slow_decay_neither_stalls_nor_wanders():
    sizes = np.float32(np.geomspace(1e-3, 1, 64))
    inputs = np.concatenate([np.ones(3000), np.full(3000, 0.1)])[:, None] * sizes
    for tx in gx.scale_by_ema(0.999), gx.running_rms(0.999):
        exact, narrow = (
            updates_for(x, inputs, 0 * sizes)[2999::3000] for x in (tx, gx.in_8bit(tx))
        )
        assert_allclose((narrow / exact).mean(axis=1), 1, atol=0.05)
        assert_allclose(narrow, exact, rtol=0.5)


def test_a_small_entry_beside_a_large_one_takes_adams_step():
    sizes = np.float32(np.resize([1e4, 1, 1e-4, 0], 64))
    gradients = np.float32(RNG.normal(1, size=(2000, 64))) * sizes
    exact, narrow = (
        updates_for(tx, gradients, 0 * sizes) for tx in (gx.adam(1), gx.in_8bit(gx.adam(1)))
    )
    by_size = lambda steps: steps.reshape(-1, 4).mean(axis=0)
    assert_allclose(by_size(narrow), by_size(exact), rtol=0.1)
    assert abs(narrow).max() < 3


def test_bytes_a_weight():
    size = lambda tx, dtype: gx.state_bytes(tx, jax.ShapeDtypeStruct((1000, 768), dtype)) / 768e3
    adamw = gx.adamw(1e-3)
    assert size(gx.in_8bit(adamw), "float32") == pytest.approx(2.25, abs=1e-4)
    assert size(gx.in_8bit(adamw), "bfloat16") == pytest.approx(3.375, abs=1e-4)
    assert size(adamw, "bfloat16") == pytest.approx(10, abs=1e-4)
    with pytest.raises(ValueError, match="no buffer that 8bit could hold"):
        gx.in_8bit(gx.sgd(1)).init(jnp.zeros(3))


def test_a_step_holds_no_float32_copy_of_the_state():
    tx, params = gx.in_8bit(gx.adamw(1e-3)), jnp.zeros((256, 256))

    def step(params, state, gradients):
        updates, state = tx.update(gradients, state, params)
        return params + updates, state

    program = jax.jit(step, donate_argnums=(0, 1)).lower(params, tx.init(params), params).compile()
    assert program.memory_analysis().temp_size_in_bytes < params.size


def test_small_steps_on_bfloat16_add_up():
    start = jnp.bfloat16(np.linspace(0.5, 1, 64))
    end = follow(gx.in_8bit(gx.adamw(1e-3, weight_decay=0.1)), jnp.zeros((5000, 64)), start)[-1]
    ratios = np.float32(end) / np.float32(start) / 0.9999**5000
    assert ratios.mean() == pytest.approx(1, abs=2**-7) and abs(ratios - 1).max() < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("method", [gx.muon, gx.soap, gx.kl_shampoo])
def test_matrix_methods_follow_their_float32_steps(method):
    gradients, zeros = np.float32(RNG.normal(0.3, size=(40, 8, 32))), jnp.zeros((8, 32))
    pair = method(1), gx.in_8bit(method(1))
    exact, narrow = (updates_for(tx, gradients, zeros).sum(axis=0) for tx in pair)
    assert np.linalg.norm(narrow - exact) < 0.2 * np.linalg.norm(exact)
    assert gx.state_bytes(pair[1], zeros) < 0.51 * gx.state_bytes(pair[0], zeros)
