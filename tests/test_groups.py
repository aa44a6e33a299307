"""`groups` and `freeze`."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import gradtx as gx
from tests.support import descend, follow, step_on

RNG = np.random.default_rng(0)
normal = lambda *shape: np.float32(RNG.normal(size=shape))
PARAMS = {
    "embed": {"embedding": normal(6, 4)},
    "layer": {"kernel": normal(4, 3), "bias": normal(3)},
    "last": {"kernel": normal(3, 2), "bias": normal(2)},
}
GRADIENTS = jax.tree.map(lambda x: normal(5, *x.shape), PARAMS)


def test_each_leaf_gets_its_first_match_as_under_optaxs_partition():
    members = {
        "embedding": optax.lamb(0.1),
        "last/*": gx.adam(0.1),
        "*/kernel": gx.muon(0.1),
        "last/bias": gx.sgd(9),
        "*": gx.chain(gx.adam(0.01), gx.prox_l1(0.5)),
    }
    labels = {"embed": "embedding", "last": "last/*", "layer": {"kernel": "*/kernel", "bias": "*"}}
    pair = gx.groups(members), optax.partition(members, labels)
    chex.assert_trees_all_close(*(follow(tx, GRADIENTS, PARAMS) for tx in pair), atol=1e-5)
    assert "(4 × 3); in the group '*/kernel'" in gx.describe(pair[0], PARAMS)


def test_groups_share_keys_and_compare_in_order():
    members = {"*/bias": gx.adam(0.1), "*": gx.adamw(0.01)}
    chex.assert_trees_all_equal(gx.groups(members).init(PARAMS), gx.adam(1).init(PARAMS))
    assert gx.groups(members) == gx.groups(dict(members))
    assert gx.groups(members) != gx.groups(dict(reversed(members.items())))
    mixed = gx.groups(
        {
            "*/bias": gx.adam(0.1),
            "last/*": gx.in_8bit(gx.sgd(0.1, 0.9)),
            "*": gx.in_8bit(gx.adam(0.1)),
        }
    )
    ends = [follow(tx, GRADIENTS, PARAMS)["layer"] for tx in (mixed, gx.adam(0.1))]
    chex.assert_trees_all_close(*ends, atol=0.03)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_frozen_leaf_has_no_state_no_step_and_no_share_in_a_norm(dtype):
    around = lambda tx: gx.skip_nonfinite(
        gx.chain(gx.clip_by_global_norm(1), gx.scale_by_ema(), tx)
    )
    tx, params = around(gx.groups({"body": gx.freeze(), "*": gx.sgd(10)})), jnp.ones(2, dtype)
    both, alone = {"body": jnp.ones(1000, dtype), "last": params}, {"last": params}
    assert gx.state_bytes(tx, both) == gx.state_bytes(around(gx.sgd(1)), alone)
    gradients = {"body": jnp.full(1000, jnp.nan), "last": jnp.array([3.0, 4.0])}
    for update in tx.update, jax.jit(tx.update):
        moved = optax.apply_updates(both, update(gradients, tx.init(both), both)[0])
        assert (moved["body"] == 1).all() and moved["body"].dtype == dtype
        assert_allclose(np.float32(moved["last"]), [0.4, 0.2], atol=2**-7)
    assert "(1000,): frozen; in the group 'body'" in gx.describe(tx, both)


def test_what_optax_freezes_needs_no_remainder():
    params = {"body": jnp.ones(1000, jnp.bfloat16), "last": jnp.ones((), jnp.bfloat16)}
    members = {"body": optax.set_to_zero(), "last": optax.sgd(1e-3)}
    tx = gx.chain(optax.partition(members, {name: name for name in params}))
    assert gx.state_bytes(tx, params) == 4 + 2
    end = follow(tx, jax.tree.map(lambda x: jnp.ones((500, *x.shape)), params), params)
    assert float(end["last"][-1]) == pytest.approx(0.5, abs=2**-8)
    frozen = gx.chain(optax.set_to_zero())
    assert not frozen.update(params, frozen.init(params), params)[0]["body"].any()


def test_a_search_runs_in_a_group():
    loss = lambda p: ((p["a"] - p["b"]) ** 2 * jnp.array([1, 30])).sum()
    tx, start = (
        gx.groups({"a": gx.lbfgs(), "b": gx.freeze()}),
        {"a": jnp.zeros(2), "b": jnp.ones(2)},
    )
    assert_allclose(descend(loss, tx, start, 12)["a"], 1, atol=1e-4)
    assert_allclose(gx.fit(loss, start, (), tx, steps=12, progress=False).params["a"], 1, atol=1e-4)
    assert loss(step_on(loss, tx)(start, tx.init(start))[0]) < loss(start)


def test_in_nnx_and_equinox():
    x, tx = jnp.ones(2), gx.groups({"layers/0/*": gx.freeze(), "*": gx.in_8bit(gx.adam(0.1))})
    model = nnx.Sequential(*(nnx.Linear(2, 2, rngs=nnx.Rngs(i)) for i in (0, 1)))
    before, optimizer = nnx.clone(model), nnx.Optimizer(model, tx, wrt=nnx.Param)
    nnx.jit(lambda m, o: o.update(m, nnx.grad(lambda m: m(x).sum())(m)))(model, optimizer)
    steps = [a.bias[...] - b.bias[...] for a, b in zip(model.layers, before.layers, strict=True)]
    assert_allclose(steps, [[0, 0], [-0.1, -0.1]], atol=1e-4)

    model = eqx.nn.MLP(2, 2, 2, 1, key=jax.random.key(0))
    state = tx.init(eqx.filter(model, eqx.is_array))
    updates, _ = tx.update(eqx.filter_grad(lambda m: m(x).sum())(model), state, model)
    assert_allclose([layer.bias for layer in updates.layers], [[0, 0], [-0.1, -0.1]], atol=1e-4)


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        (["layr/*", "*"], r"'layr/\*' matches no leaf.*embed/embedding, last/bias"),
        (["head", "*"], "'head' matches no leaf"),
        (["matrix", "embedding"], "no pattern matches last/bias, layer/bias"),
    ],
)
def test_a_pattern_or_a_leaf_that_is_left_over_is_named(patterns, message):
    with pytest.raises(ValueError, match=message):
        gx.groups(dict.fromkeys(patterns, gx.sgd(1))).init(PARAMS)


def test_a_second_rate_and_an_uncalled_factory_are_refused():
    with pytest.raises(ValueError, match="second rate"):
        gx.chain(gx.groups({"a": gx.sgd(1), "*": gx.identity()}), gx.sgd(1))
    with pytest.raises(TypeError, match="call it"):
        gx.groups({"*": gx.freeze})
    with pytest.raises(ValueError, match="frozen or not"):
        gx.minimize(jnp.square, 1.0, method=gx.groups({"*": gx.freeze()}))
