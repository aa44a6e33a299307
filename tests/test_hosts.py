"""gradtx inside Flax, Equinox and Optax, and under JAX's transformations."""

import subprocess
import sys

import chex
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import gradtx as gx
from tests.support import descend, follow

X = np.linspace(-1, 1, 32, dtype="float32").reshape(16, 2)
Y = X @ np.float32([[1.0], [-2.0]]) + 0.5


def mse(prediction):
    return ((prediction - Y) ** 2).mean()


def test_import_needs_no_extra():
    check = "import gradtx, sys; assert not {'flax', 'matplotlib', 'sklearn'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_linen_trains_and_an_equal_recipe_does_not_retrace(dtype):
    model = nn.Dense(1, param_dtype=dtype)
    apply, params = model.apply, model.init(jax.random.key(0), X)
    chex.clear_trace_counter()

    @jax.jit
    @chex.assert_max_traces(n=1)
    def step(state):
        return state.apply_gradients(grads=jax.grad(lambda p: mse(apply(p, X)))(state.params))

    for _ in range(2):
        state = TrainState.create(apply_fn=apply, params=params, tx=gx.adamw(0.05))
        for _ in range(200):
            state = step(state)
        assert mse(apply(state.params, X)) < 1e-3


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_nnx_trains(dtype):
    model = nnx.Linear(2, 1, param_dtype=dtype, rngs=nnx.Rngs(0))
    model.bias = nnx.Param(jnp.zeros(1))
    decay = gx.adamw(0.05, mask=lambda p: jax.tree.map(lambda x: x.ndim > 1, p))
    tx = gx.skip_nonfinite(gx.chain(optax.clip(1), optax.ema(0.1), decay))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    step = nnx.jit(lambda model, opt: opt.update(model, nnx.grad(lambda m: mse(m(X)))(model)))
    for _ in range(200):
        step(model, optimizer)
    assert mse(model(X)) < 1e-3
    assert gx.step_count(optimizer.opt_state) == 200


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_equinox_trains(dtype):
    model = eqx.nn.MLP(2, 1, 8, 1, dtype=dtype, key=jax.random.key(0))
    tx = gx.adamw(0.03, mask=jax.tree.map(lambda p: p.ndim > 1, eqx.filter(model, eqx.is_array)))
    state = tx.init(eqx.filter(model, eqx.is_array))

    @eqx.filter_jit
    def step(model, state):
        grads = eqx.filter_grad(lambda m: mse(jax.vmap(m)(X)))(model)
        updates, state = tx.update(grads, state, model)
        return eqx.apply_updates(model, updates), state

    for _ in range(200):
        model, state = step(model, state)
    assert mse(jax.vmap(model)(X)) < 1e-2 and model.layers[0].weight.dtype == dtype


@pytest.mark.parametrize(
    "build",
    [
        lambda lib: optax.chain(optax.clip(0.5), lib.adam(0.1), optax.scale(0.5)),
        lambda lib: optax.partition(
            {"a": lib.adamw(0.1), "b": lib.sgd(0.1, 0.9), "unused": lib.adam(1)},
            {"w": "a", "b": "b"},
        ),
        lambda lib: optax.MultiSteps(lib.lamb(0.1), 3),
        lambda lib: optax.inject_hyperparams(lib.adamw)(optax.linear_schedule(0.1, 0, 30)),
        lambda lib: optax.inject_hyperparams(lib.rmsprop)(1, centered=True, momentum=0.5),
        lambda lib: optax.inject_hyperparams(lib.lion)(0.1),
        lambda lib: lib.chain(optax.clip(0.5), optax.ema(0.5), lib.adam(0.1), optax.trace(0.5)),
        lambda lib: lib.chain(optax.masked(lib.adam(0.1), {"w": True, "b": False}), lib.sgd(1)),
    ],
)
def test_mixes_with_optax(build, x64):
    rng = np.random.default_rng(0)
    params = {"w": rng.normal(size=(2, 3)), "b": rng.normal(size=3)}
    gradients = jax.tree.map(lambda p: rng.normal(size=(30, *p.shape)), params)
    ours, theirs = (follow(build(lib), gradients, params) for lib in (gx, optax))
    chex.assert_trees_all_close(ours, theirs, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_tree_map_params_visits_every_buffer(dtype):
    tx, params = gx.chain(optax.trace(0.5), gx.adam(1)), {"w": jnp.ones(3, dtype)}
    state = tx.init(params)
    marks = optax.tree_map_params(
        tx, lambda _, mark: mark, state, {"w": 1}, transform_non_params=lambda _: 0
    )
    assert marks == jax.tree.map(jnp.ndim, state)


def test_vmap_over_rates():
    run = lambda rate: descend(lambda p: (p**2).sum(), gx.adamw(rate), jnp.ones(2), 10)
    np.testing.assert_allclose(jax.vmap(run)(jnp.array([0.01, 0.1])), [run(0.01), run(0.1)], 1e-5)
