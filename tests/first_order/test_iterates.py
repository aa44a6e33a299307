"""Averages of the parameters."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import gradtx as gx

TARGET = np.linspace(1.5, 2.5, 8)


def run(tx, start, steps):
    """The state at the end, and the parameters after each step."""

    def step(carry, _):
        gradient = carry[0] - jnp.asarray(TARGET, jnp.result_type(carry[0], "f4"))
        updates, state = tx.update(gradient, carry[1], carry[0])
        params = optax.apply_updates(carry[0], updates)
        return (params, state), params

    (_, state), path = jax.lax.scan(step, (start, tx.init(start)), length=steps)
    return state, path


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"warmup_steps": 7, "weight_decay": 0.1},
        {"b1": 0.5, "b2": 0.9, "weight_lr_power": 1.0, "warmup_steps": 20},
    ],
)
def test_schedule_free_adamw_is_optaxs(settings, x64):
    state, path = run(gx.schedule_free_adamw(0.1, **settings), jnp.ones(8), 60)
    peers, expected = run(optax.contrib.schedule_free_adamw(0.1, **settings), jnp.ones(8), 60)
    assert_allclose(path, expected, rtol=1e-6)
    evaluated = optax.contrib.schedule_free_eval_params(peers, expected[-1])
    assert_allclose(gx.eval_params(state, path[-1]), evaluated, rtol=1e-6)


@pytest.mark.parametrize("store", [gx.chain, gx.in_8bit])
def test_schedule_free_moves_bfloat16_parameters(store):
    state, path = run(store(gx.schedule_free_adamw(2e-3)), jnp.ones(8, jnp.bfloat16), 300)
    peers, exact = run(optax.contrib.schedule_free_adamw(2e-3), jnp.ones(8), 300)
    found, expected = gx.eval_params(state, path[-1]), gx.eval_params(peers, exact[-1])
    assert_allclose(np.array(expected)[[0, -1]], [1.265, 1.290], atol=1e-3)
    assert found.dtype == jnp.bfloat16
    assert_allclose(np.float32(found), expected, atol=2**-7)


@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 1e-5), (jnp.bfloat16, 2**-7)])
def test_the_average_weighs_each_step_by_its_age(dtype, tolerance):
    tx = gx.chain(gx.sgd(1e-3), gx.average_params(0.999))
    state, path = run(optax.chain(optax.clip(9), tx), jnp.ones(8, dtype), 1000)
    exact = TARGET + (1 - TARGET) * 0.999 ** np.arange(1, 1001)[:, None]
    expected = np.average(exact, axis=0, weights=0.999 ** np.arange(1000)[::-1])
    assert_allclose(np.float32(gx.eval_params(state, path[-1])), expected, rtol=tolerance)


def test_eval_params_in_nnx_with_a_frozen_leaf():
    model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    tx = gx.groups({"kernel": gx.freeze(), "bias": gx.chain(gx.sgd(1), gx.average_params(0.5))})
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    for _ in range(2):
        optimizer.update(model, nnx.grad(lambda m: -3 * m(jnp.ones(1))[0])(model))
    averaged = gx.eval_params(optimizer.opt_state, nnx.state(model, nnx.Param))
    assert averaged["kernel"][...] == model.kernel[...]
    assert_allclose([model.bias[0], averaged["bias"][0]], [6, 5], rtol=1e-6)


def test_an_average_comes_after_the_rate_and_is_optional():
    with pytest.raises(ValueError, match="cannot follow a step"):
        gx.chain(gx.average_params(), gx.adam(1e-3))
    assert gx.eval_params(gx.adam(1).init(2.0), 2.0) == 2
