"""Bad gradients are visible, and wrong settings are named."""

import chex
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx as gx
from tests.support import OPTIMIZERS, follow, updates_for


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_nonfinite_gradient_shows_in_the_same_step(name):
    tx = getattr(gx, name)(1)
    for bad in np.nan, np.inf, -np.inf:
        update, _ = tx.update(jnp.array([bad, 1]), tx.init(jnp.ones(2)), jnp.ones(2))
        assert not np.isfinite(update[0])


@pytest.mark.parametrize(
    "tx",
    [
        gx.skip_nonfinite(gx.adamw(optax.linear_schedule(0.1, 0, 10), weight_decay=0.1)),
        gx.skip_nonfinite(optax.MultiSteps(gx.adam(0.1), 2)),
        gx.chain(gx.scale_by_ema(), gx.skip_nonfinite(gx.identity()), gx.adamw(0.1)),
    ],
)
def test_skipped_steps_leave_no_trace(tx):
    good, params = jnp.arange(1.0, 13).reshape(6, 2), jnp.ones(2)
    bad = jnp.tile(jnp.array([[1, jnp.nan], [jnp.inf, 1]]), (100, 1))
    path = follow(tx, jnp.concatenate([good[:3], bad, good[3:]]), params)
    assert (path[3:203] == path[2]).all()
    np.testing.assert_array_equal(path[-1], follow(tx, good, params)[-1])
    _, before = tx.update(good[0], tx.init(params), params)
    _, after = tx.update(bad[0], before, params)
    chex.assert_trees_all_equal(after, before | {"skipped": 1})


def test_adadelta_goes_downhill_and_uses_complex_magnitudes():
    update = updates_for(gx.adadelta(), jnp.array([3 + 4j]), jnp.array(0j))
    np.testing.assert_allclose(update, -(3 + 4j) * np.sqrt(1e-6 / (2.5 + 1e-6)), rtol=1e-5)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: gx.adam(-1), r"learning_rate .*\[0, inf\)"),
        (lambda: gx.sgd(np.nan), "learning_rate"),
        (lambda: gx.sgd(jnp.array([0.1, -0.1])), "learning_rate"),
        (lambda: gx.adam(1, b1=1.5), r"b1 .*\[0, 1\)"),
        (lambda: gx.lamb(1, b2=1), "b2"),
        (lambda: gx.adadelta(rho=-0.1), "rho"),
        (lambda: gx.rmsprop(1, eps=-1e-8), "eps"),
        (lambda: gx.adamw(1, weight_decay=-1), "weight_decay"),
        (lambda: gx.clip_by_global_norm(-1), "max_norm"),
        (lambda: gx.sgd(1, nesterov=True), "nesterov.*momentum"),
        (lambda: gx.rmsprop(1, nesterov=True), "nesterov.*momentum"),
        (lambda: gx.scale_by_ema(start="last"), "start"),
        (lambda: gx.adam(1, mu_dtype=jnp.int32), "dtype"),
    ],
)
def test_wrong_setting_is_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_wrong_kind_of_argument_says_what_to_pass():
    with pytest.raises(TypeError, match=r"call it, as in scale_by_rms\(...\)"):
        gx.chain(gx.scale_by_rms)
    with pytest.raises(TypeError, match="one by one"):
        gx.chain([gx.identity()])
    with pytest.raises(TypeError, match="learning_rate must be a number"):
        gx.adam("0.1")
    with pytest.raises(TypeError, match=r"update\(grads, state, params\)"):
        gx.adam(1).update(1.0, jnp.ones(2))


@pytest.mark.parametrize(
    ("tx", "params"), [(gx.adamw(1), 1.0), (gx.lamb(1), 1.0), (gx.sgd(1), jnp.bfloat16(1))]
)
def test_missing_params_are_asked_for(tx, params):
    with pytest.raises(ValueError, match=r"update\(grads, state, params\)"):
        tx.update(1.0, tx.init(params))


def test_shape_mismatch_names_the_leaf_and_both_shapes():
    params, grads = {"layer": {"w": jnp.ones(3)}}, {"layer": {"w": jnp.ones((3, 1))}}
    sgd, adam, per_entry = gx.sgd(1), gx.adam(1), gx.sgd(np.ones((3, 1)))
    for call in (
        lambda: sgd.update(grads, sgd.init(params), params),
        lambda: adam.update(grads, adam.init(params)),
        lambda: per_entry.update(params, per_entry.init(params)),
        lambda: gx.apply_updates(params, grads),
    ):
        with pytest.raises(ValueError, match=r"\['layer'\]\['w'\]") as error:
            call()
        assert "(3,)" in str(error.value) and "(3, 1)" in str(error.value)


def test_count_saturates():
    tx = gx.adam(1)
    state = {"count": jnp.int32(2**31 - 1), "mean": jnp.ones(()), "rms": jnp.ones(())}
    update, state = tx.update(1.0, state)
    assert state["count"] == 2**31 - 1
    np.testing.assert_allclose(update, -1, rtol=1e-6)
