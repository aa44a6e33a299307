"""State is keyed by path and by meaning: a model or a method may change between two runs."""

import chex
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import gradtx as gx

RNG = np.random.default_rng(0)
GRADIENTS = {name: np.float32(RNG.normal(size=(5, 4, 4))) for name in "abc"}


def at(step, names):
    return {name: GRADIENTS[name][step] for name in names}


def trained(tx, names="ab"):
    """The state after four steps, and the fifth update."""
    params, update = at(0, names), jax.jit(tx.update)
    state = tx.init(params)
    for step in range(4):
        _, state = update(at(step, names), state, params)
    return state, update(at(4, names), state, params)[0]


def copied_by_path(old, fresh):
    saved = dict(jax.tree.leaves_with_path(old))
    return jax.tree.map_with_path(lambda path, x: saved.get(path, x), fresh)


@pytest.mark.parametrize(
    "tx",
    [gx.soap(1), gx.shampoo(1), gx.kl_shampoo(1), gx.adafactor(1, 2), gx.in_8bit(gx.adam(1))],
    ids=lambda tx: repr(tx)[:7],
)
def test_a_layer_keeps_its_state_when_others_come_and_go(tx):
    old, expected = trained(tx)
    params, update = at(0, "bc"), jax.jit(tx.update)
    raw = flax.serialization.msgpack_restore(flax.serialization.to_bytes(old))
    for state in copied_by_path(old, tx.init(params)), gx.restore_state(raw, tx, params):
        assert_allclose(update(at(4, "bc"), state, params)[0]["b"], expected["b"], atol=1e-4)
    state = gx.restore_state(raw, tx, params, renamed={"a": "c"})
    found = update(at(4, "b") | {"c": GRADIENTS["a"][4]}, state, params | {"c": at(0, "a")["a"]})[0]
    assert_allclose(found["c"], expected["a"], atol=0.1 if "8bit" in repr(tx) else 1e-4)


@pytest.mark.parametrize("make", [gx.scale_by_lbfgs, gx.scale_by_bfgs])
def test_curvature_pairs_of_another_model_are_forgotten(make):
    tx, params = make(), at(0, "ab")
    state, update = tx.init(params), jax.jit(tx.update)
    for _ in range(3):
        direction, state = update(jax.tree.map(jnp.sinh, params), state, params)
        params = optax.tree.add_scale(params, -0.5, direction)
    new = at(0, "bc")
    unit = lambda tree: optax.tree.scale(1 / optax.tree.norm(tree), tree)
    for restored in copied_by_path(state, tx.init(new)), gx.restore_state(state, tx, new):
        chex.assert_trees_all_close(unit(update(new, restored, new)[0]), unit(new), rtol=1e-5)
    chex.assert_trees_all_equal(gx.restore_state(state, tx, params), state)


def test_another_methods_state_is_refused():
    params, adamw = at(0, "ab"), gx.adamw(1)
    for other in gx.soap(1), gx.kl_shampoo(1), gx.prodigy():
        with pytest.raises(ValueError, match="state"):
            state = flax.serialization.from_state_dict(adamw.init(params), other.init(params))
            adamw.update(params, state, params)
    with pytest.raises(ValueError, match=r"another method.*'peak'"):
        gx.restore_state(gx.amsgrad(1).init(params), adamw, params)


@pytest.mark.parametrize("sizes", [np.ones(16), np.geomspace(10, 1e5, 200)])
@pytest.mark.parametrize("steps", [1, 5, 50])
def test_adamaxs_state_is_told_from_adams(sizes, steps):
    def state_of(peer):
        step = lambda state, gradient: peer.update(gradient, state)[::-1]
        gradients = np.float32(np.random.default_rng(0).normal(size=(steps, len(sizes))) * sizes)
        return jax.lax.scan(step, peer.init(gradients[0]), gradients)[0]

    assert gx.from_optax(state_of(optax.adam(1)), gx.adam(1), sizes)["count"] == steps
    with pytest.raises(ValueError, match="Adamax's state"):
        gx.from_optax(state_of(optax.adamax(1)), gx.adam(1), sizes)


def test_a_mistake_in_restoring_is_named():
    tx, params = gx.adam(1), at(0, "ab")
    state, wider = trained(tx)[0], params | {"b": np.zeros((4, 5), "f4")}
    with pytest.raises(ValueError, match=r"'mean/b' has shape \(4, 4\), not \(4, 5\)"):
        gx.restore_state(state, tx, wider)
    assert not gx.restore_state(state, tx, wider, renamed={"b": None})["rms"]["b"].any()
    with pytest.raises(ValueError, match="none of the model's leaves"):
        gx.restore_state(state, tx, {"params": params})
    with pytest.raises(ValueError, match="renamed has 'z'"):
        gx.restore_state(state, tx, params, renamed={"z": "a"})


def test_a_guard_a_group_or_8_bits_can_be_added_in_the_middle_of_a_run():
    (state, expected), params = trained(gx.adam(1)), at(0, "ab")
    updates, guarded = gx.skip_nonfinite(gx.adam(1)).update(at(4, "ab"), state, params)
    chex.assert_trees_all_close(updates, expected, rtol=1e-5)
    assert guarded["skipped"] == 0
    for tx, tolerance in [
        (gx.groups({"a": gx.freeze(), "b": gx.adam(1)}), 1e-5),
        (gx.in_8bit(gx.adam(1)), 0.1),
    ]:
        found = tx.update(at(4, "ab"), gx.restore_state(state, tx, params), params)[0]
        assert_allclose(found["b"], expected["b"], atol=tolerance)


def test_an_nnx_state_is_restored_from_what_orbax_reads_with_no_target(tmp_path):
    layers = lambda names: nnx.Dict({x: nnx.Linear(2, 2, rngs=nnx.Rngs(0)) for x in names})
    tx, old, new = gx.kl_shampoo(1), nnx.state(layers("ab")), nnx.state(layers("bc"))
    state = jax.tree.map(lambda x: x + 1, tx.init(old))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        restored = gx.restore_state(checkpointer.restore(tmp_path / "state"), tx, new)
    chex.assert_trees_all_equal(restored["blocks"]["/b/kernel"], state["blocks"]["/b/kernel"])
    assert [restored["mean"][name]["bias"][...].sum() for name in "bc"] == [2, 0]
