"""A change in a function is always seen, and what has not changed is never compiled again."""

import gc
import sys
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.experimental.ode import odeint
from numpy.testing import assert_allclose

import gradtx as gx
from gradtx.staging import compiling
from gradtx.staging.tracing import trace

ZERO = jnp.zeros(2)
QUIET = {"steps": 1, "progress": False}
MODULE_ATTRIBUTE = 1.0


def class_attribute():
    class Config:
        target = 1.0

    return lambda: Config.target, lambda value: setattr(Config, "target", value)


def module_attribute():
    module = sys.modules.get(__name__) or types.ModuleType("config")
    return lambda: module.MODULE_ATTRIBUTE, lambda x: setattr(module, "MODULE_ATTRIBUTE", x)


def slot():
    class Config:
        __slots__ = ("target",)

    config = Config()
    return lambda: config.target, lambda value: setattr(config, "target", value)


def deep_attribute():
    inner = outer = types.SimpleNamespace()
    for _ in range(5):
        outer = types.SimpleNamespace(next=outer)
    return lambda: outer.next.next.next.next.next.target, lambda x: setattr(inner, "target", x)


def float64_array():
    array = np.ones(2)
    gx.curvature.best_rate(lambda x: ((x - array) ** 4).sum(), ZERO)  # Another trace holds it.
    return lambda: array, array.fill


def nnx_model():
    model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    return lambda: model(jnp.zeros(1)), lambda value: model.bias.set_value(jnp.full(1, value))


def in_a_loop():
    array = np.ones(2)
    read = lambda: jax.lax.fori_loop(0, 1, lambda _, x: jax.jit(lambda y: y + array)(x), ZERO)
    return read, array.fill


SOURCES = (
    class_attribute,
    module_attribute,
    slot,
    deep_attribute,
    float64_array,
    nnx_model,
    in_a_loop,
)


@pytest.mark.parametrize("source", SOURCES)
def test_every_way_of_reading_a_value_is_seen(source):
    read, write = source()
    loss = lambda x: ((x - read()) ** 2).sum()
    for target in 1.0, 3.0:
        write(target)
        if source is in_a_loop:  # It compiles for each value, so take the cheapest caller.
            found = gx.fit(loss, ZERO, (), gx.sgd(0.5), **QUIET).params
        else:
            found = gx.minimize(loss, ZERO).params
        assert_allclose(found, target, 1e-6)


def one_step(tx, loss):
    return tx.update(jax.grad(loss)(ZERO), tx.init(ZERO), ZERO, value_fn=loss)[0]


def sweep_start(loss):
    found = gx.sweep(loss, lambda key: ZERO, (), gx.sgd, [0.5], keep_params=True, **QUIET)
    return found.best.params[0, -1]


# Each finds the target of the loss `sum((x - target)**2)`, from zero.
CALLERS = {
    "least_squares": lambda loss: gx.least_squares(jax.grad(loss), ZERO).params,
    "standard_errors": lambda loss: gx.standard_errors(lambda x: x + jax.grad(loss)(ZERO) / 2, 0.0),
    "diagnostic": lambda loss: -gx.curvature.forecast(loss, ZERO, update=[1, 1]).first_order / 4,
    "in batches": lambda loss: (
        -gx.curvature.forecast(
            lambda x, rows: loss(x) * rows.mean(), ZERO, np.ones(4), update=[1, 1], batch_size=2
        ).first_order
        / 4
    ),
    "fit": lambda loss: gx.fit(loss, ZERO, (), gx.sgd(0.5), **QUIET).params,
    "fit with Optax": lambda loss: gx.fit(loss, ZERO, (), optax.sgd(0.5), **QUIET).params,
    "held out": lambda loss: (
        gx.fit(
            lambda x, _: loss(x) / 2, ZERO, ZERO, gx.sgd(0), held_out=ZERO, **QUIET
        ).held_out_loss
        ** 0.5
    ),
    "sweep": lambda loss: (
        gx.sweep(loss, ZERO, (), gx.sgd, [0.0], **QUIET).best.curves ** 0.5 / 2**0.5
    ),
    "sweep from keys": sweep_start,
    "update": lambda loss: one_step(gx.chain(gx.scale_by_newton(), gx.scale(-1)), loss),
    "with_loss": lambda loss: (
        tx := gx.with_loss(gx.chain(gx.scale(-0.5), gx.backtracking_search()), loss)
    ).update(jax.grad(loss)(ZERO), tx.init(ZERO), ZERO)[0],
}


@pytest.mark.parametrize("name", CALLERS)
def test_every_caller_sees_new_data_and_compiles_nothing_for_it(name, compilations):
    for target in 1.0, 3.0:
        compilations.clear()
        data, weight = np.full(2, target), target / target
        found = CALLERS[name](lambda x, data=data, weight=weight: weight * ((x - data) ** 2).sum())
        seen = len(compilations)
        assert_allclose(found, target, 1e-5)
    assert seen == 0


def test_new_numbers_of_any_type_in_args_compile_nothing(compilations):
    loss = lambda x, n, z, r: (n + abs(z) + r) * x**2
    for value in 1, 2:
        compilations.clear()
        rate = gx.curvature.best_rate(loss, 1.0, value, value * 1j, np.float32(value))
        assert float(rate) == pytest.approx(1 / (6 * value))
    assert not compilations


def test_an_operations_parameters_count():
    rates = [gx.curvature.best_rate(lambda x, n=n: x**n, 1.0) for n in (2, 4, 2.0, 4.0)]
    assert_allclose(rates, [1 / 2, 1 / 12] * 2, 1e-6)


@pytest.mark.parametrize("mode", ["jvp", "vjp"])
@pytest.mark.parametrize("is_array", [False, True])
def test_a_custom_derivative_rule_is_seen(mode, is_array, compilations):
    slope = np.ones(2) if is_array else [1.0]
    read = lambda: slope if is_array else slope[0]
    if mode == "jvp":
        same = jax.custom_jvp(lambda x: x)
        same.defjvps(lambda t, out, x: read() * t)
    else:
        same = jax.custom_vjp(lambda x: x)
        same.defvjp(lambda x: (x, None), lambda _, g: (read() * g,))
    step = lambda: gx.fit(lambda x: same(x).sum(), ZERO, (), gx.sgd(1), **QUIET).params
    assert_allclose(step(), -1)
    compilations.clear()
    step()
    assert not compilations
    slope[:] = [3.0]
    assert_allclose(step(), -3)


def test_a_rule_may_close_over_the_data():
    def loss(x, y):
        square = jax.custom_vjp(lambda x: ((x - y) ** 2).sum())
        square.defvjp(lambda x: (square(x), x), lambda x, g: (2 * (x - y) * g,))
        return square(x)

    for y in ZERO + 1, ZERO + 3:
        assert_allclose(gx.fit(loss, ZERO, y, gx.sgd(0.5), **QUIET).params, y)
        assert gx.curvature.forecast(loss, ZERO, y, update=y).first_order == -2 * y @ y


def test_a_loss_with_an_ode_solver_compiles_once(compilations):
    loss = lambda rate, end: (
        (odeint(lambda y, t, k: -k * y, 1.0, jnp.arange(2.0), rate)[1] - end) ** 2
    )
    for end in 0.0, 1.0:
        compilations.clear()
        found = gx.fit(lambda rate, end=end: loss(rate, end), 0.0, (), gx.sgd(1), **QUIET).params
        assert float(found) == pytest.approx(2 * (1 - end), abs=1e-4)
    assert not compilations


def test_the_searchs_record_is_for_one_loss_alone():
    loss = lambda power: lambda p: ((p - 1) ** power * jnp.array([1.0, 3.0])).sum()
    tx, params = gx.lbfgs(), jnp.array([3.0, 4.0])
    update, state = tx.update(jax.grad(loss(2))(params), tx.init(params), params, value_fn=loss(2))
    params = state["search"]["point"]["/"]
    state["search"]["value"] = jnp.float32(123)
    values = [gx.value_and_grad_from_state(loss(n))(params, state=state)[0] for n in (2, 4)]
    assert_allclose(values, [123, 60.44], 1e-4)
    assert update.any()


def test_the_record_is_not_trusted_for_a_host_callback():
    def loss(p):
        jax.debug.callback(lambda: None)
        return (p**2).sum()

    tx, params = gx.chain(gx.scale(-0.25), gx.backtracking_search()), jnp.ones(2)
    _, state = tx.update(2 * params, tx.init(params), params, value_fn=loss)
    state["search"]["value"] = jnp.float32(123)
    assert gx.value_and_grad_from_state(loss)(params / 2, state=state)[0] == 0.5


class Scaled(gx.extend.Rule):
    read: object

    def update(self, inputs, buffers, context):
        return [self.read() * x for x in inputs], {}


def pair(read):
    return gx.Transformation(lambda params: (), lambda x, state, params: (-read() * x, state))


# Each steps by `-read()` times a gradient of 1, from a parameter of 1.
OPTIMIZERS = {
    "schedule": lambda read: gx.sgd(lambda t: read()),
    "mask": lambda read: gx.chain(gx.add_decayed_weights(2, lambda p: read() > 2), gx.sgd(1)),
    "Optax schedule": lambda read: gx.chain(optax.sgd(lambda t: read())),
    "function": lambda read: gx.chain(gx.leafwise(lambda x: read() * x), gx.sgd(1)),
    "callable pytree": lambda read: gx.chain(
        gx.leafwise(jax.tree_util.Partial(lambda x: read() * x)), gx.sgd(1)
    ),
    "rule": lambda read: gx.chain(Scaled(read), gx.sgd(1)),
    "pair": pair,
    "search": lambda read: gx.chain(gx.sgd(lambda t: read()), gx.backtracking_search()),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_function_in_an_optimizer_is_seen(name):
    read, write = slot()
    tx, one = OPTIMIZERS[name](read), jnp.ones(())
    for rate in 1.0, 3.0:
        write(rate)
        extras = {"value_fn": jnp.sum} if name == "search" else {}
        assert tx.update(one, tx.init(one), one, **extras)[0] == -rate
        assert gx.fit(jnp.sum, one, (), tx, **QUIET).params == 1 - rate


@pytest.mark.slow
def test_a_sweeps_factory_and_a_solvers_method_are_seen():
    read, write = slot()
    factory, method = lambda rate: gx.sgd(rate * read()), gx.sgd(lambda t: read() / 8)
    for factor in 1.0, 3.0:
        write(factor)
        assert gx.sweep(jnp.sum, 0.0, (), factory, [1.0], **QUIET).best.loss == -factor
        path = gx.minimize(lambda x: x**2, 1.0, method=method, history="params").history.params
        assert path[1] == 1 - factor / 4


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit], ids=["plain", "jitted"])
@pytest.mark.parametrize("tx", [gx.sgd(0.5), optax.sgd(0.5)], ids=["gradtx", "Optax"])
def test_the_cache_keeps_no_array_alive(wrap, tx):
    arrays = [np.full(2, 2.0), jnp.full(2, 3.0), jnp.ones((4, 2))]
    references = list(map(weakref.ref, arrays))

    def run(a, b, data):
        loss = wrap(lambda x, rows: ((jax.nn.relu(x + 1) - a * b * rows) ** 2).mean())
        return float(gx.fit(loss, ZERO, data, tx, **QUIET).params[0])

    assert run(*arrays) == 2.5
    del arrays
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_the_cache_is_bounded():
    for power in range(compiling._CACHE_SIZE + 5):
        compiling.compiled(trace(lambda x, n=power: x**n, ZERO), example=ZERO)
    assert compiling._cached_jit.cache_info().currsize == compiling._CACHE_SIZE


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at once")
def test_annotations_that_name_what_is_not_imported():
    def loss(x: Missing, key: Missing) -> Missing:  # noqa: F821
        return x**2

    assert gx.fit(loss, 1.0, (), gx.sgd(0.5), **QUIET).params == 0


class Model:
    """Its loss has a reverse rule that reads an attribute."""

    def __init__(self, slope):
        self.slope, self.data = slope, jnp.ones(2)

    def same(self, x):
        same = jax.custom_vjp(lambda x: x)
        same.defvjp(lambda x: (x, None), lambda _, g: (self.slope * g,))
        return same(x)


def test_no_later_call_runs_or_keeps_an_earlier_callers_rule():
    step = lambda model: gx.fit(model.same, 0.0, (), gx.sgd(1), **QUIET).params
    first, second = Model(2.0), Model(2.0)
    assert step(first) == -2
    first.slope, reference = 100.0, weakref.ref(first.data)
    with jax.default_matmul_precision("highest"):
        assert step(second) == -2
    del first
    gc.collect()
    assert reference() is None


def test_a_rule_on_the_data_is_seen_by_an_outer_gradient():
    for slope in 5.0, -1.0:
        model = Model(slope)
        bend = lambda y, m=model: gx.curvature.hessian(lambda x: m.same(y) * x**2, 1.0).sum()
        assert jax.grad(bend)(2.0) == 2 * slope


def test_a_mask_that_is_changed_in_place_is_seen():
    mask, params = {"w": False}, {"w": jnp.ones(())}
    tx = gx.chain(gx.add_decayed_weights(1.0, mask))
    for mask["w"] in False, True:
        assert tx.update(params, tx.init(params), params)[0]["w"] == 1 + mask["w"]


def test_users_code_gets_python_floats_and_may_read_a_ref():
    tx = gx.chain(gx.leafwise(lambda x, square: x * np.sqrt(square), 0.25), gx.sgd(1))
    slope = jax.new_ref(jnp.float32(4))
    assert gx.fit(lambda x: slope[...] * x, 0.0, (), tx, **QUIET).params == -2


@pytest.mark.parametrize("tx", [gx.sgd(1), optax.sgd(1)], ids=["gradtx", "Optax"])
def test_disable_jit_runs_plain_python(tx):
    with jax.disable_jit():
        assert gx.fit(lambda x: x if x > 0 else -x, -3.0, (), tx, **QUIET).params == -2
