"""Four simulated devices give one device's results, with the state spread over them."""

import re

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import gradtx as gx
from tests.support import step_on

SPECS = {"rows": P(("a", "b")), "columns": P(None, ("a", "b")), "both": P("a", "b")}
ELEMENTWISE = {
    "adamw": gx.skip_nonfinite(gx.chain(gx.clip_by_global_norm(1), gx.adamw(0.01))),
    "lamb": gx.in_bfloat16(gx.lamb(0.01)),
    "lbfgs": gx.lbfgs(memory_size=3),
    "groups": gx.groups({"rows": gx.freeze(), "*": gx.schedule_free_adamw(0.01)}),
    "newton_cg": gx.newton_cg(),
}
MATRIX = {"soap": gx.soap(0.01, eps=1e-3), "shampoo": gx.shampoo(0.01), "muon": gx.muon(0.01)}
MATRIX["kl_shampoo"] = gx.kl_shampoo(0.01)


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=lambda kind: kind.name)
def mesh(request):
    return jax.make_mesh((2, 2), ("a", "b"), (request.param,) * 2, devices=jax.devices("cpu"))


def start(size=16):
    rng = np.random.default_rng(0)
    return {name: np.float32(rng.normal(size=(size, size))) for name in SPECS}


def place(params, mesh):
    return {name: jax.device_put(x, NamedSharding(mesh, SPECS[name])) for name, x in params.items()}


def loss(params):
    return sum((k * jnp.cosh(x - 1)).sum() for k, x in enumerate(jax.tree.leaves(params), 1))


def assert_spread(state):
    for leaf in jax.tree.leaves(state):
        assert leaf.size < 256 or leaf.addressable_shards[0].data.size * 4 == leaf.size


@pytest.mark.parametrize("name", ELEMENTWISE | MATRIX)
def test_agrees_with_one_device_and_spreads_its_state(name, mesh):
    tx = (ELEMENTWISE | MATRIX)[name]
    step, alone = jax.jit(step_on(loss, tx)), (start(), tx.init(start()))
    for _ in range(4):
        alone = step(*alone)
    with jax.set_mesh(mesh):
        params = place(start(), mesh)
        assert_spread(tx.init(params))
        carry = params, jax.jit(tx.init)(params)
        assert_spread(carry)
        for key, buffer in carry[1].get("rms", {}).items():
            assert buffer is None or buffer.sharding.is_equivalent_to(params[key].sharding, 2)
        program = step.lower(*carry).compile().as_text()
        for _ in range(4):
            carry = step(*carry)
        assert_spread(carry)
    chex.assert_trees_all_close(jax.device_get(carry[0]), jax.device_get(alone[0]), atol=1e-3)
    if name in ELEMENTWISE:
        moved = re.findall(r"= (.*) (?:all-gather|all-to-all|collective-permute)\(", program)
        assert all(
            re.fullmatch(r"\d?", shape) for shape in re.findall(r"\[(.*?)\]", "".join(moved))
        )
    # Of six factors, padded to eight, each device decomposes two.
    batches = re.findall(r"= \(?f32\[(\d+),16,16\].*lapack_s(?:geqrf|syevd)", program)
    assert set(batches) == ({"2"} if name in ("soap", "shampoo") else set())


@pytest.mark.slow
def test_8_bit_state_is_sharded_as_the_parameters_are(mesh):
    tx = gx.in_8bit(gx.adam(0.01))
    step = jax.jit(step_on(loss, tx))
    alone = step(*step(start(128), tx.init(start(128))))[0]
    with jax.set_mesh(mesh):
        params = place(start(128), mesh)
        for carry in (params, jax.jit(tx.init)(params)), step(params, tx.init(params)):
            assert_spread(carry)
            for key, codes in carry[1]["rms"]["codes"].items():
                assert codes.sharding.is_equivalent_to(params[key].sharding, 2)
        program = step.lower(*carry).compile()
        chex.assert_trees_all_close(*jax.device_get((program(*carry)[0], alone)), atol=1e-3)
        narrow = place(start(16), mesh)  # A block spans several devices.
        assert np.isfinite(step(narrow, tx.init(narrow))[0]["columns"]).all()
    assert not re.search("all-gather|all-to-all|collective-permute", program.as_text())


@pytest.mark.slow
def test_cutting_a_leaf_into_blocks_gathers_nothing(mesh):
    tx = gx.soap(0.01, eps=1e-3, matrices=gx.Matrix(max_size=8))
    step = jax.jit(step_on(loss, tx))
    alone = step(*step(start(), tx.init(start())))[0]
    with jax.set_mesh(mesh):
        params = place(start(), mesh)
        carry = step(params, jax.jit(tx.init)(params))
        program = step.lower(*carry).compile()
        chex.assert_trees_all_close(*jax.device_get((program(*carry)[0], alone)), atol=1e-3)
    gathered = re.findall(r"= f32\[([\d,]+)\]\S* all-gather", program.as_text())
    assert all(np.prod(list(map(int, shape.split(",")))) < 256 for shape in gathered)


@pytest.mark.slow
@pytest.mark.parametrize("method", [gx.soap, gx.shampoo, gx.kl_shampoo])
def test_factors_never_travel(method, mesh):
    tx = method(0.01, matrices=gx.Matrix(max_size=64))
    with jax.set_mesh(mesh):
        params = place(start(128), mesh)
        program = jax.jit(tx.update).lower(params, tx.init(params), params).compile().as_text()
    moved = re.findall(r"= (.*) (?:all-reduce|all-gather|collective-permute)\(", program)
    assert moved and not any(",64,64]" in shapes for shapes in moved)


@pytest.mark.slow
def test_drivers_and_diagnostics(mesh):
    data = np.float32(np.random.default_rng(1).normal(1, 0.1, size=(64, 16)))
    fun = lambda params, x: loss(jax.tree.map(lambda p: p * x.mean(), params))

    def run(params, x):
        solved = gx.minimize(fun, params, args=(x,))
        trained = gx.fit(fun, params, x, gx.adam(0.1), batch_size=16, epochs=2, progress=False)
        top = gx.curvature.sharpness(fun, params, x).value
        return solved.success, solved.params, trained.params, top

    expected = run(start(), data)
    with jax.set_mesh(mesh):
        found = run(place(start(), mesh), jax.device_put(data, NamedSharding(mesh, P("a"))))
    assert_spread(found)
    assert found[0]
    chex.assert_trees_all_close(*jax.device_get((found, expected)), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("tx", [gx.adamw(0.01), MATRIX["soap"]])
def test_data_parallel_under_shard_map(tx, mesh):
    data = np.arange(8.0, dtype="f4") / 8

    def train(params, x, average=lambda value: value):
        step = step_on(
            lambda p: average(loss(jax.tree.map(lambda w: w * x[:, None, None], p)) / len(x)), tx
        )
        return step(*step(params, tx.init(params)))[0]

    parallel = lambda params, x: train(params, x, lambda value: jax.lax.pmean(value, ("a", "b")))
    parallel = jax.shard_map(parallel, mesh=mesh, in_specs=(P(), P(("a", "b"))), out_specs=P())
    found = jax.jit(parallel)(start(), jax.device_put(data, NamedSharding(mesh, P(("a", "b")))))
    chex.assert_trees_all_close(*jax.device_get((found, jax.jit(train)(start(), data))), atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("tx", [gx.adamw(0.01), gx.lbfgs(memory_size=3), MATRIX["soap"]])
def test_flax_annotations(tx):
    mesh = jax.make_mesh((4,), ("m",), (AxisType.Auto,), devices=jax.devices("cpu"))
    kernel, spec = lambda *_: jnp.asarray(start()["rows"]), (None, "m")
    alone = jax.jit(step_on(loss, tx))(kernel(), tx.init(kernel()))[0]
    with jax.set_mesh(mesh):
        model = nnx.Linear(
            16,
            16,
            use_bias=False,
            kernel_init=nnx.with_partitioning(kernel, spec),
            rngs=nnx.Rngs(0),
        )
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        step = lambda m, o: o.update(m, nnx.grad(lambda m: loss(nnx.state(m)))(m), value_fn=loss)
        nnx.jit(step)(model, optimizer)

        dense = nn.Dense(16, False, kernel_init=nn.with_partitioning(kernel, spec))
        boxed = dense.init(jax.random.key(0), jnp.ones(16))
        boxed = jax.device_put(boxed, nn.get_sharding(boxed, mesh))
        state = jax.jit(
            lambda p: TrainState.create(apply_fn=None, params=p, tx=gx.with_loss(tx, loss))
        )(boxed)
        state = jax.jit(lambda s: s.apply_gradients(grads=jax.grad(loss)(s.params)))(state)
    assert_spread((nnx.state(optimizer), state))
    for found in model.kernel[...], jax.tree.leaves(state.params)[0]:
        np.testing.assert_allclose(found, alone, atol=1e-4)
