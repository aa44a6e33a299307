"""A chain means what it says, or is refused with the right spelling."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import gradtx as gx
from tests.support import follow, updates_for

ONE = jnp.ones(())
DECAY = gx.add_decayed_weights(0.1)


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ((gx.sgd(0.1), DECAY), r"chain\(add_decayed_weights\(decay\), sgd\(rate\)\)"),
        ((gx.skip_nonfinite(gx.adam(0.1)), optax.clip(1), gx.chain(DECAY)), "shrink_weights"),
        ((gx.in_bfloat16(gx.adam(1)), gx.on_matrices(DECAY, gx.identity())), "weights would grow"),
        ((gx.scale_by_adam(), gx.scale(-0.1), DECAY), "weights would grow"),
        ((gx.shrink_weights(0.1), gx.sgd(1)), "uphill"),
        ((gx.sgd(1), gx.scale_by_inverse_roots()), "cancel the learning rate"),
        ((gx.lbfgs(), DECAY), "weights would grow"),
        ((gx.adam(1), gx.scale_by_learning_rate(0.1)), r"uphill.*scale\(factor\)"),
        ((gx.sgd(0.1), gx.scale_by_adam()), "cancel the learning rate"),
        ((gx.sgd(0.1), gx.scale_by_sign()), "cancel the learning rate"),
        ((gx.sgd(0.1), gx.orthogonalize()), "cancel the learning rate"),
        ((gx.scale(0.0), gx.newton()), "would ignore the stages before it"),
        ((optax.clip(1), gx.newton_cg()), "would ignore the stages before it"),
        ((gx.scale_by_ema(), gx.proximal_gradient(gx.prox_l1(1))), "would ignore"),
        ((DECAY, gx.newton()), "add the penalty to the loss"),
    ],
)
def test_a_senseless_order_is_refused(stages, message):
    with pytest.raises(ValueError, match=message):
        gx.chain(*stages)


@pytest.mark.parametrize(
    ("tx", "end"),
    [
        (gx.chain(DECAY, gx.sgd(0.1)), 0.99**10),
        (gx.chain(gx.sgd(0.1), gx.shrink_weights(0.1)), 0.9**10),
        (gx.chain(DECAY, gx.sgd(0.1), gx.scale(-1), gx.sgd(2)), 0.98**10),
        (gx.chain(DECAY, gx.graft(gx.sgd(0.1), gx.identity()), gx.sgd(1)), 0.99**10),
        (gx.chain(gx.scale(-1), DECAY, gx.sgd(0.1), gx.clip_by_global_norm(1)), 0.99**10),
    ],
)
def test_the_spellings_that_make_sense_run(tx, end):
    assert_allclose(follow(tx, jnp.zeros(10), ONE)[-1], end, 1e-5)
    gx.chain(gx.track_sharpness(), gx.skip_nonfinite(gx.newton()), gx.scale(0.5))


@pytest.mark.parametrize("kind", [gx.Transformation, optax.GradientTransformation])
def test_a_plain_pair_runs(kind):
    def update(grad, total, params=None):
        return total + grad, total + grad

    plain = kind(jnp.zeros_like, update)
    tx = gx.chain(plain, gx.sgd(0.1))
    assert_allclose(updates_for(tx, jnp.ones(3), ONE), [-0.1, -0.2, -0.3], 1e-6)
    assert_allclose(tx.update(ONE, tx.init(ONE), ONE, value=1.0, grad=ONE)[0], -0.1)
    assert "0x" not in str(tx) and tx == gx.chain(kind(jnp.zeros_like, update), gx.sgd(0.1))


def test_a_pair_that_borrows_a_recipes_update_keeps_its_own_init():
    inner = gx.sgd(1, 0.5)
    warm = gx.Transformation(lambda p: inner.init(p) | {"velocity": ONE}, inner.update)
    assert updates_for(gx.chain(warm), jnp.zeros(1), ONE) == -0.5


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (lambda: gx.sgd(lambda t: -0.1), "learning_rate"),
        (lambda: gx.sgd(lambda t: -1e-8 + 0 * t), "learning_rate"),
        (lambda: gx.adamw(1, weight_decay=lambda t: t - 1.0), "weight_decay"),
        (lambda: gx.adam(1, b2=lambda t: 1.5), "b2"),
        (lambda: optax.inject_hyperparams(gx.sgd)(lambda t: t - 0.1), "learning_rate"),
    ],
)
def test_a_schedule_out_of_range_is_refused_or_visible(build, name):
    tx = build()
    with pytest.raises(ValueError, match=name):
        tx.update(ONE, tx.init(ONE), ONE)
    try:
        assert np.isnan(jax.jit(lambda: tx.update(ONE, tx.init(ONE), ONE)[0])())
    except ValueError as error:  # It does not depend on the count, so it is known at once.
        assert name in str(error)


def test_a_schedule_that_rounds_to_just_below_zero_is_not_refused():
    for schedule in optax.linear_schedule(0.1, 0.0, 200), optax.linear_schedule(100.0, 0.0, 7):
        assert np.isfinite(updates_for(gx.sgd(schedule), jnp.ones(300), ONE)).all()
    late = gx.sgd(lambda t: jnp.where(t < 2, 0.1, -0.1))
    assert np.isnan(updates_for(late, jnp.ones(3), ONE)).tolist() == [False, False, True]


def test_a_setting_given_to_update_is_refused_unless_something_reads_it():
    for tx in gx.sgd(0.1), gx.chain(optax.clip(1), gx.skip_nonfinite(gx.adamw(0.1))):
        with pytest.raises(TypeError, match=r"cannot change learning_rate.*inject_hyperparams"):
            tx.update(ONE, tx.init(ONE), ONE, learning_rate=0.5)
        tx.update(ONE, tx.init(ONE), ONE, value=1.0, batch="anything")
    reads = lambda x, state, params, *, learning_rate: (learning_rate * x, state)
    tx = gx.chain(gx.sgd(1), gx.Transformation(lambda params: (), reads))
    assert tx.update(ONE, tx.init(ONE), learning_rate=0.5)[0] == -0.5


def test_a_bound_loss_may_take_a_keyword_that_is_also_a_setting():
    search = gx.chain(gx.sgd(0.25, 0.9), gx.backtracking_search())
    tx = gx.with_loss(search, lambda x, decay: decay * x**2)
    assert tx.update(2 * ONE, tx.init(ONE), ONE, decay=1.0)[0] == -0.5


def test_the_learning_rate_is_the_true_one_or_refused():
    rate = lambda tx: gx.learning_rate(tx, tx.init(ONE))
    assert rate(gx.chain(gx.sgd(0.1), gx.scale(0.5))) == pytest.approx(0.05)
    assert rate(gx.chain(gx.rmsprop(0.1, momentum=0.9), gx.prox_l1(1))) == pytest.approx(0.1)
    assert rate(gx.adafactor(0.1, momentum=0.9, weight_decay_rate=0.1)) == pytest.approx(0.1)
    injected = optax.inject_hyperparams(gx.sgd)(0.1)
    assert rate(gx.chain(optax.clip(1), injected, gx.scale(0.5))) == pytest.approx(0.05)
    clipped = optax.chain(gx.clip_by_global_norm(1), gx.adam(0.1))
    assert gx.learning_rate(gx.adam(0.1), clipped.init(ONE)) == pytest.approx(0.1)
    for tx in (
        gx.chain(gx.sgd(0.1), gx.leafwise(jnp.multiply, 0.5)),
        gx.chain(gx.sgd(0.1), gx.mix(0.5, gx.scale(3), gx.identity())),
        gx.chain(injected, optax.scale(0.5)),
        gx.on_matrices(gx.sgd(0.1), gx.scale(-0.5)),
        gx.prodigy(),
        gx.lbfgs(),
    ):
        with pytest.raises(ValueError, match="expected one scale_by_learning_rate"):
            rate(tx)

    plateau = optax.contrib.reduce_on_plateau(0.5, patience=1)
    for inner in gx.sgd(0.1), optax.inject_hyperparams(gx.sgd)(0.1):
        tx = optax.chain(optax.clip(1), inner, plateau)
        state = tx.init(ONE)
        for _ in range(3):
            update, state = tx.update(ONE, state, value=1.0)
        assert gx.learning_rate(inner, state) == -update == pytest.approx(0.025)
        with pytest.raises(ValueError, match="after its rate"):
            gx.learning_rate(inner, optax.chain(inner, optax.scale(0.5)).init(ONE))


def test_a_decay_that_inject_hyperparams_rounds_is_refused_under_jit_too():
    params = jnp.ones(2, jnp.bfloat16)
    for wrap in lambda fn: fn, jax.jit:
        with pytest.raises(ValueError, match="hyperparam_dtype"):
            wrap(optax.inject_hyperparams(gx.adam)(0.1).init)(params)
    tx = optax.inject_hyperparams(gx.adam, hyperparam_dtype=jnp.float32)(0.125)
    assert (jax.jit(tx.update)(params, jax.jit(tx.init)(params), params)[0] == -0.125).all()


def test_a_mask_over_nnx_state_fits_the_arrays_that_update_gets():
    model = nnx.Linear(2, 2, bias_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    kernel, params = model.kernel[...], nnx.state(model, nnx.Param)
    tx = gx.adamw(1.0, weight_decay=0.5, mask=jax.tree.map(lambda p: p.ndim > 1, params))
    nnx.Optimizer(model, tx, wrt=nnx.Param).update(model, jax.tree.map(jnp.zeros_like, params))
    assert_allclose(model.kernel[...], kernel / 2, 1e-6)
    assert (model.bias[...] == 1).all()


@pytest.mark.parametrize("mask", [{"w": True}, {"w": True, "b": False, "other": True}])
def test_a_mask_with_a_missing_or_unknown_key_is_refused(mask):
    tx, params = gx.adamw(1, mask=mask), {"w": ONE, "b": ONE}
    with pytest.raises(ValueError, match="mask does not match"):
        tx.update(params, tx.init(params), params)
