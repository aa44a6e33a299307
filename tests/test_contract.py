"""What every public transformation promises."""

import inspect
import pickle
import re

import chex
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx
from tests.catalogue import CATALOGUE, bowl
from tests.support import descend, step_on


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


def test_descends_in_one_trace_with_donation_and_stable_types(make):
    tx, params = make(), start()
    chex.clear_trace_counter()
    step = jax.jit(chex.assert_max_traces(step_on(bowl, tx), 1), donate_argnums=(0, 1))
    state = tx.init(params)
    types = jax.tree.map(jax.typeof, state)
    for _ in range(150):
        params, state = step(params, state)
    assert jax.tree.map(jax.typeof, state) == types
    assert bowl(params) < 0.1 * bowl(start())


def test_is_pure_and_resumes_from_bytes(make):
    tx = make()
    step = jax.jit(step_on(bowl, tx))
    params, state = step(*step(start(), tx.init(start())))
    saved = flax.serialization.to_bytes(state)
    expected = step(params, state)
    restored = flax.serialization.from_bytes(make().init(start()), saved)
    chex.assert_trees_all_equal(step(params, restored), expected)
    chex.assert_trees_all_close(step_on(bowl, make())(params, state), expected, atol=1e-5)
    assert flax.serialization.to_bytes(state) == saved


def test_odd_leaves_stay_and_narrow_and_complex_ones_descend(make):
    odd = {
        "int": jnp.array([100, 2**24 + 1]),
        "key": jax.random.PRNGKey(2**31 - 5),
        "bool": jnp.array([True, False]),
        "none": None,
        "empty": jnp.zeros((0, 3)),
    }
    params = {
        "odd": odd,
        "bfloat16": start()["w"].astype(jnp.bfloat16),
        "float16": start()["b"].astype(jnp.float16),
        "complex": jnp.array([[2 + 1j, 0.5 - 0.5j], [0.2j, 1.5]]),
    }
    tx = make()
    end = descend(bowl, tx, params, 150)
    chex.assert_trees_all_equal(end["odd"], odd)
    chex.assert_trees_all_equal_dtypes(end, params)
    for name in "bfloat16", "float16", "complex":
        assert bowl(end[name]) < 0.2 * bowl(params[name]), name
    for leaf in jax.tree.leaves(jax.eval_shape(tx.init, params)):
        assert leaf.size and (
            leaf.dtype.itemsize >= 4 or leaf.dtype == bool or "bfloat16(" in repr(tx)
        )


def test_prints_compares_and_pickles_as_its_recipe(make):
    tx = make()
    copy = pickle.loads(pickle.dumps(tx))
    assert isinstance(copy, optax.GradientTransformationExtraArgs)
    assert tx == make() == copy and hash(tx) == hash(copy) and str(tx) == str(copy)
    assert "0x" not in str(tx)


def test_maps_over_its_buffers_with_optax(make):
    tx, params = make(), start()
    state = tx.init(params)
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


def test_lowers_for_accelerators_without_callbacks(make):
    tx = make()
    export = jax.export.export(jax.jit(step_on(bowl, tx)), platforms=["cuda", "tpu"])
    module = export(start(), tx.init(start())).mlir_module()
    assert not re.search(r"custom_call @\w*callback|[<x]f64>", module)
