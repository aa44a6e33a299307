"""The form of the state, and the leaves that real trees contain."""

import pickle

import chex
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx as gx
from gradtx.arrays.label import Label
from tests.support import updates_for

PARAMS = {"w": jnp.ones((2, 3)), "b": jnp.zeros(3)}
SCHEDULE = optax.linear_schedule(1.0, 0.0, 10)


@pytest.mark.parametrize(
    "later",
    [
        gx.chain(gx.clip_by_global_norm(1), gx.chain(gx.adam(1))),
        gx.chain(
            optax.clip(1), optax.add_decayed_weights(0.1, {"w": True, "b": False}), gx.adam(1)
        ),
        gx.adamw(SCHEDULE, weight_decay=SCHEDULE),
        gx.chain(*gx.adam(1).stages),
    ],
)
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_adam_checkpoint_survives_stateless_changes(later, dtype):
    tx, params = gx.adam(1), optax.tree.cast(PARAMS, dtype)
    _, state = tx.update(params, tx.init(params), params)
    restored = flax.serialization.from_bytes(later.init(params), flax.serialization.to_bytes(state))
    chex.assert_trees_all_equal(restored, state)
    assert gx.step_count(later.update(params, restored, params)[1]) == 2


def test_another_optimizers_state_is_refused():
    with pytest.raises(ValueError, match="no buffer 'peak'"):
        gx.adamax(1).update(PARAMS, gx.adam(1).init(PARAMS))
    with pytest.raises(ValueError, match=r"no stage uses .*'mean'"):
        gx.rmsprop(1).update(PARAMS, gx.adam(1).init(PARAMS))


def test_rate_and_count_inside_wrappers():
    tx = gx.adam(SCHEDULE)
    wrapped = gx.skip_nonfinite(optax.MultiSteps(tx, 2))
    state, update = wrapped.init(PARAMS), jax.jit(wrapped.update)
    for _ in range(6):
        _, state = update(PARAMS, state)
    assert gx.step_count(state) == 3
    assert gx.learning_rate(tx, state) == pytest.approx(0.7)


def test_equality_follows_settings():
    assert gx.adam(1) == gx.adam(learning_rate=np.float32(1), b1=0.9) != gx.adam(1, b1=0.8)
    assert gx.sgd(jnp.ones(2)) == gx.sgd([1, 1]) != gx.sgd([1, 2])
    assert gx.adam(SCHEDULE) == gx.adam(SCHEDULE) != gx.adam(optax.linear_schedule(1.0, 0.0, 10))
    masked = gx.adamw(1, mask={"w": True, "b": np.array(False)})
    assert pickle.loads(pickle.dumps(masked)) == masked != gx.adamw(1, mask={"w": True, "b": True})


def test_new_rates_and_schedules_compile_nothing(compilations):
    ones, plain_python = jnp.ones(2), lambda count: 0.5 if count < 1 else 0.0
    for rates in (0.1, 1, np.float64(3)), (plain_python, lambda count: 0.25):
        for rate in rates:
            tx = gx.chain(gx.leafwise(jnp.tanh), gx.adam(rate))
            state = tx.init(ones)
            compilations.clear()
            update, _ = tx.update(ones, state)
            assert rate is rates[0] or not compilations
            np.testing.assert_allclose(update, -(rate(0) if callable(rate) else rate), rtol=1e-6)


@pytest.mark.parametrize("tx", [gx.sgd(0.5), gx.adam(0.5), gx.chain(optax.adam(0.5))])
@pytest.mark.parametrize("pass_params", [True, False])
def test_integer_gradients_train_floats_and_never_integers(tx, pass_params):
    params = {"w": np.array([1.0, 2.0]), "n": jnp.array(2**24 + 1), "m": jnp.array(7)}
    grads = {"w": np.array([1, 1]), "n": jnp.array(1), "m": jnp.array(1.0)}
    updates, _ = tx.update(grads, tx.init(params), params if pass_params else None)
    for apply in gx.apply_updates, optax.apply_updates:
        new = apply(params, updates)
        assert new["n"] == 2**24 + 1 and new["m"] == 7
        np.testing.assert_allclose(new["w"], [0.5, 1.5], rtol=1e-4)


def test_lists_typed_keys_and_none_gradients():
    params = {"w": jnp.ones(2), "key": jax.random.key(0), "idle": jnp.ones(2)}
    tx = gx.adamw(0.5, weight_decay=1)
    grads = {"w": [1, 2], "key": np.zeros((), jax.dtypes.float0), "idle": None}
    updates, state = tx.update(grads, tx.init(params), params)
    new = gx.apply_updates(params, updates)
    assert new["key"] == params["key"] and (new["idle"] == 1).all()
    np.testing.assert_allclose(new["w"], 0, atol=1e-6)
    chex.assert_trees_all_equal_structs(state, tx.init(params))


def test_float32_leaves_stay_float32_under_x64(x64):
    params = {"single": jnp.ones(2, "float32"), "double": jnp.ones(2)}
    tx = gx.chain(gx.clip_by_global_norm(1), gx.nadam(SCHEDULE), gx.scale_by_trust_ratio())
    for update in tx.update, jax.jit(tx.update):
        updates, state = update(optax.tree.cast(params, "float64"), tx.init(params), params)
        chex.assert_trees_all_equal_dtypes(params, updates, state["mean"], state["rms"])


def test_a_batch_of_labels_is_an_array_of_strings():
    labels = Label(jnp.array([0, 1, 0]), ("yes", "no"))
    assert list(labels) == labels.tolist() == ["yes", "no", "yes"] and len(labels) == 3
    assert labels[1] == "no" and np.unique(labels).tolist() == ["no", "yes"]
    with pytest.raises(IndexError):
        labels[3]


def test_a_delayed_average_starts_at_the_first_input_and_settings_follow_the_count():
    inputs = jnp.array([4.0, 8.0, 0.0])
    delayed = gx.scale_by_ema(0.5, start="first", delayed=True)
    assert updates_for(delayed, inputs, 0.0).tolist() == [4, 4, 6]
    assert updates_for(gx.leafwise(jnp.add, lambda t: t), inputs, 0.0).tolist() == [4, 9, 2]


def test_the_rate_is_read_from_injected_settings_and_never_guessed():
    tx = optax.inject_hyperparams(gx.adam)(0.25)
    assert gx.learning_rate(tx, tx.init(1.0)) == 0.25
    tx = gx.chain(gx.adam(1), optax.scale(0.5))
    with pytest.raises(ValueError, match="after its rate"):
        gx.learning_rate(tx, tx.init(1.0))
