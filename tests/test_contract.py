"""What every public transformation promises."""

import inspect
import pickle

import chex
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx
from tests.catalogue import CATALOGUE


@pytest.fixture(params=CATALOGUE)
def make(request):
    return CATALOGUE[request.param]


def start():
    return {"w": jnp.array([[0.5, -0.3, 2.0], [1.5, 0.2, 0.4]]), "b": jnp.array([2.0, 0.25])}


def test_catalogue_lists_every_public_transformation():
    functions = {name: getattr(gradtx, name) for name in gradtx.__all__}
    recipes = {name for name, f in functions.items() if inspect.isfunction(f)}
    recipes = {name for name in recipes if hasattr(functions[name], "__wrapped__")}
    assert recipes == set(CATALOGUE)


def test_keeps_the_contract(make):
    tx = make()
    # It multiplies by its own past outputs, so it is meant for inputs near 1.
    skip = ["range"] if repr(tx).startswith("chain(scale_by_past_rms") else []
    gradtx.extend.check(tx, remaining=0.1, skip=skip)


def test_state_is_wide_and_survives_bytes(make):
    tx, params = make(), optax.tree.cast(start(), jnp.bfloat16)
    state = jax.tree.map(lambda x: np.ones(x.shape, x.dtype), jax.eval_shape(tx.init, params))
    blank = jax.tree.map(np.zeros_like, state)
    restored = flax.serialization.from_bytes(blank, flax.serialization.to_bytes(state))
    chex.assert_trees_all_equal(restored, state, strict=True)
    is_narrowed = repr(tx).startswith(("in_bfloat16", "in_8bit"))
    for leaf in jax.tree.leaves(state | {"remainder": None}):
        assert leaf.dtype.itemsize >= 4 or leaf.dtype == bool or is_narrowed


def test_prints_compares_and_pickles_as_its_recipe(make):
    tx = make()
    copy = pickle.loads(pickle.dumps(tx))
    assert isinstance(copy, optax.GradientTransformationExtraArgs)
    assert tx == make() == copy and hash(tx) == hash(copy) and str(tx) == str(copy)
    assert "0x" not in str(tx)


def test_maps_over_its_buffers_with_optax_whatever_it_saw_last(make):
    tx, params = make(), start()
    state = tx.init(params)
    jax.eval_shape(tx.init, [jnp.zeros((5, 4))] * 3)
    shapes = jax.tree.map(lambda p: np.empty(p.shape), params)
    visited = optax.tree_map_params(
        tx,
        lambda x, like: x if x is None else like.shape == x.shape,
        state,
        shapes,
        is_leaf=lambda x: x is None,
    )
    assert all(x for x in jax.tree.leaves(visited) if isinstance(x, bool))
    chex.assert_trees_all_equal_structs(visited, state)
