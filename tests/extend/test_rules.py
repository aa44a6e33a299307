"""A user's rule gets all that a built-in one gets, and a broken one is found out."""

import dataclasses
import inspect
import pickle
import typing

import chex
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose

import gradtx as gx
from gradtx import extend
from tests.support import descend, follow, updates_for


class Everything(extend.Rule):
    """Keeps a buffer of each shape, reads the parameters and reduces across leaves."""

    weight: extend.Setting

    def buffers(self, layout):
        last = [(-1,) if shape else None for shape in layout.shapes]
        return {
            "mean": extend.Buffer(),
            "rows": extend.Buffer("magnitude", axes=last),
            "origin": extend.Buffer("exact", start="params"),
            "travelled": extend.Shared(),
        }

    def update(self, inputs, buffers, context):
        mean = extend.map_leaves(extend.average, (buffers["mean"], inputs), [self.weight])
        rows = [extend.rms(x, (-1,)) if x.ndim else None for x in inputs]
        moved = extend.map_leaves(jnp.subtract, (context.params, buffers["origin"]))
        return mean, {"mean": mean, "rows": rows, "travelled": extend.norm(moved)}

    def gain(self, gain, done):
        return gain


@gx.recipe
def everything(decay: extend.Decay = 0.5):
    return Everything(extend.complement(decay))


def params():
    return {"layer": {"w": jnp.arange(64.0).reshape(8, 8)}, "s": jnp.ones(()), "n": jnp.int32(2)}


def test_it_keeps_the_contract_and_prints_checks_and_pickles():
    extend.check(everything(), remaining=0.1)
    assert repr(everything()) == "everything(decay=0.5)"
    assert everything.__wrapped__(0.75).weight == 0.25
    assert pickle.loads(pickle.dumps(gx.normuon(1).stages)) == gx.normuon(1).stages
    with pytest.raises(ValueError, match=r"decay must be a number in \[0, 1\)"):
        everything(1.5)


def test_its_state_is_named_flat_and_saved(tmp_path):
    tx = gx.chain(gx.scale_by_ema(), gx.in_bfloat16(everything()))
    _, state = tx.update(params(), tx.init(params()), optax.tree.scale(2, params()))
    assert sorted(state) == "count frozen mean mean_2 origin rows travelled".split()
    assert_allclose(state["travelled"], optax.tree.norm(params() | {"n": None}), 1e-6)
    dtypes = [state[key]["layer"]["w"].dtype for key in ("mean", "mean_2", "origin")]
    assert dtypes == [jnp.float32, jnp.bfloat16, jnp.float32]
    assert state["rows"]["/layer/w"].shape == (8, 1) and state["rows"]["/s"] is None

    blank = tx.init(params())
    by_flax = flax.serialization.from_bytes(blank, flax.serialization.to_bytes(state))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        chex.assert_trees_all_equal(checkpointer.restore(tmp_path / "state", blank), by_flax, state)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(
    "tx", [everything(), gx.adafactor(1, 2), gx.normuon(1), gx.prodigy()], ids=repr
)
def test_its_state_is_sharded_as_the_parameters_are(tx, kind):
    mesh = jax.make_mesh((4,), ("m",), (kind,), devices=jax.devices("cpu"))
    w = jnp.cos(params()["layer"]["w"] ** 2)
    expected = jax.jit(tx.update)(w, tx.init(w), w)[0]
    with jax.set_mesh(mesh):
        w = jax.device_put(np.asarray(w), NamedSharding(mesh, P("m")))
        fresh = jax.jit(tx.init)(w)
        found, state = jax.jit(tx.update)(w, fresh, w)
    assert_allclose(found, expected, 1e-3, 1e-6)
    for leaf in jax.tree.leaves((fresh, state)):
        assert leaf.shape[:1] != (8,) or leaf.addressable_shards[0].data.shape[0] == 2


def test_a_reduced_buffer_works_in_nnx_on_a_sharded_axis():
    mesh = jax.make_mesh((4,), ("m",), (AxisType.Auto,), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        init = nnx.with_partitioning(nnx.initializers.ones, (None, "m"))
        model = nnx.Linear(8, 8, kernel_init=init, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, gx.adafactor(0.5, 2), wrt=nnx.Param)
        nnx.jit(lambda m, o: o.update(m, nnx.state(m)))(model, optimizer)
    assert_allclose(model.kernel[...], 0.5, 1e-6)


def test_it_turns_with_an_eigenbasis_and_is_undone_by_a_skip(x64):
    gradients, zero = np.random.default_rng(0).normal(size=(10, 3, 4)), np.zeros((3, 4))
    plain = updates_for(gx.scale_by_ema(0.5), gradients, zero)
    assert_allclose(updates_for(gx.in_eigenbasis(everything()), gradients, zero), plain, atol=1e-12)
    guarded = gx.chain(everything(), gx.skip_nonfinite(gx.sgd(1)))
    with_nan = np.insert(gradients, 5, np.nan, axis=0)
    assert_allclose(follow(guarded, with_nan, zero)[-1], follow(guarded, gradients, zero)[-1])


def test_a_proximal_stage_asks_it_for_its_gain():
    tx = gx.chain(everything(), gx.sgd(0.1), gx.prox_l1(1.0))
    end = descend(lambda w: ((w - jnp.array([3.0, 0.5])) ** 2).sum() / 2, tx, jnp.ones(2), 300)
    assert_allclose(end, [2, 0], 1e-5)


def rule(update, **buffers):
    methods = {"update": lambda self, *args: update(*args), "buffers": lambda *_: buffers}
    return type("Mine", (extend.Rule,), methods)()


@pytest.mark.parametrize(
    ("update", "error", "message"),
    [
        (lambda x, b, c: (x, {"typo": x}), ValueError, r"Mine.update returned \['typo'\]"),
        (lambda x, b, c: (x * 2, {}), ValueError, "one output for each"),
        (lambda x, b, c: x, TypeError, r"Mine.update must return \(outputs, buffers\)"),
        (lambda x, b, c: (x, {"mean": [x[0][:1]]}), ValueError, r"'mean'.*\(2,\), not \(1,\)"),
        (lambda x, b, c: setattr(c, "count", 0), dataclasses.FrozenInstanceError, "count"),
    ],
)
def test_a_mistake_is_named(update, error, message):
    tx, x = gx.chain(rule(update, mean=extend.Buffer())), jnp.ones(2)
    with pytest.raises(error, match=message):
        tx.update(x, tx.init(x))


CALLS = []


def squares(inputs, buffers, context):
    return inputs, {"square": [abs(x) ** 2 for x in inputs]}


def host(inputs, buffers, context):
    return [jax.pure_callback(lambda x: x, x, x) for x in inputs], {}


@pytest.mark.parametrize(
    ("broken", "tx"),
    [
        (
            "types",
            gx.Transformation(
                lambda p: 0, lambda x, n, p: (optax.sgd(0.05).update(x, ((), ()))[0], n + 0.5)
            ),
        ),
        ("descent", gx.chain(gx.sgd(0.01), gx.scale(-1))),
        ("purity", rule(lambda x, b, c: (CALLS.append(1) or [a / len(CALLS) for a in x], {}))),
        ("zeros", gx.leafwise(lambda x: x / abs(x))),
        ("range", rule(squares, square=extend.Buffer("magnitude"))),
        ("range", rule(lambda x, b, c: (x, {"sum": (x[0] ** 2).sum()}), sum=extend.Shared())),
        ("nan", gx.leafwise(jnp.nan_to_num)),
        ("leaves", gx.leafwise(lambda x: x.conj())),
        ("accelerators", rule(host)),
        ("descent", gx.leafwise(jnp.mean)),
    ],
)
def test_check_finds_each_broken_promise(broken, tx):
    others = {"types", "descent", "purity", "zeros", "range", "nan", "leaves", "accelerators"}
    with pytest.raises(AssertionError, match=f"\n  {broken}: "):
        extend.check(tx, skip=others - {broken})


class Total(extend.Rule):
    branches: list
    gives = "step"

    def update(self, inputs, buffers, context):
        done = [branch.run(inputs, context) for branch in buffers["branches"]]
        return extend.map_leaves(jnp.add, [x.outputs for x in done]), {"branches": done}


def test_a_bare_rule_with_a_list_of_parts_is_checked_and_fitted():
    total = Total([extend.rule_of(gx.sgd(0.125, 0.5))] * 2)
    extend.check(total, skip=["leaves"])
    assert gx.fit(jnp.sum, 0.0, (), total, steps=1, progress=False).params == -0.25


def test_every_kind_of_setting_is_enforced():
    kinds = [x for x in vars(extend).values() if isinstance(x, typing.TypeAliasType)]
    ranges = [x for x in kinds if "Interval" in repr(x.__value__)]
    assert len(ranges) == 11
    for kind in *ranges, "extend.Decay", extend.Decay | None:

        def factory(setting):
            return gx.identity()

        factory.__annotations__ = {"setting": kind}
        with pytest.raises((ValueError, TypeError), match="setting must be"):
            gx.recipe(factory)(np.nan)


def test_public_functions_show_their_true_signatures():
    assert inspect.signature(gx.chain).return_annotation is gx.Transformation
    assert "b1: Decay = 0.9" in str(inspect.signature(gx.adam))
    for name in set(gx.curvature.__all__) - {"Estimate", "gauss_newton"}:
        written = inspect.unwrap(getattr(gx.curvature, name)).__code__.co_varnames
        assert written[:2] == ("fun", "params") and {"batch_size", "key"} <= set(written)
