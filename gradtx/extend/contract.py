"""The promises that every transformation keeps, as checks that anyone can run."""

import re
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from gradtx.arrays.dtypes import widen
from gradtx.arrays.numerics import squared
from gradtx.core.adapter import Adapter, accepted_by
from gradtx.core.algebra import chain
from gradtx.core.leaves import Layout, is_trainable
from gradtx.core.transformation import Stage, rule_of
from gradtx.first_order.scaling import scale_by_learning_rate
from gradtx.settings import Tree

_STEPS = 150


def bowl(params: Tree) -> Any:
    """A quadratic that is least where every trainable entry is 1."""
    errors = [squared(widen(leaf) - 1).sum() for leaf in Layout(params).trainable]
    return sum((1 + number / 2) * error for number, error in enumerate(errors)) / 2


def _start() -> dict:
    return {"w": jnp.array([[0.5, -0.3, 2.0], [1.5, 0.2, 0.4]]), "b": jnp.array([2.0, 0.25])}


def _require(condition: Any, promise: str) -> None:
    if not condition:
        raise AssertionError(promise)


def _agree(first: Tree, second: Tree, tolerance: float = 0.0) -> bool:
    close = lambda a, b: np.allclose(a, b, tolerance, tolerance)
    return jax.tree.all(jax.tree.map(close, first, second))


def _is_finite(params: Tree, state: Tree = None) -> bool:
    """A number in the state may be infinite, as the radius of a trust region is at first."""
    buffers = [x for x in Layout(state).trainable if x.ndim or np.isnan(x)]
    return all(np.isfinite(x).all() for x in (*Layout(params).trainable, *buffers))


def _infinities(state: Tree) -> set:
    leaves = jax.tree.leaves_with_path(state)
    return {path for path, x in leaves if is_trainable(x) and np.isinf(x).any()}


class _Checks:
    """Each public method is one promise. They share a compiled step."""

    def __init__(self, tx: Any, remaining: float) -> None:
        self._tx, self._remaining = tx, remaining
        self._jitted = jax.jit(self._step, donate_argnums=(0, 1))

    def _step(self, params: Tree, state: Tree, scale: float = 1.0) -> tuple[Tree, Tree]:
        loss = lambda params: scale * bowl(params)
        value, grad = jax.value_and_grad(loss, allow_int=True)(params)
        grad = jax.tree.map(lambda g: g.conj() if jnp.iscomplexobj(g) else g, grad)
        extras = accepted_by(self._tx.update, {"value": value, "grad": grad, "value_fn": loss})
        updates, state = self._tx.update(grad, state, params, **extras)
        Layout(params).pick(updates, "the updates")  # It refuses another shape.
        return optax.apply_updates(params, updates), state

    def _run(self, params: Tree, steps: int, scale: float = 1.0) -> tuple[Tree, Tree]:
        run = jax.tree.map(jnp.copy, params), self._tx.init(params)
        for _ in range(steps):
            run = self._jitted(*run, scale)
        return run

    def _require_descent(self, end: Tree, start: Tree, what: str) -> None:
        before, after = bowl(start), bowl(end)
        promise = f"{what} must go downhill, but the loss went from {before:.3g} to {after:.3g}"
        _require(after < self._remaining * before, promise)

    def types(self) -> None:
        """The state keeps its structure, shapes and dtypes, so that a step compiles once."""
        types = lambda state: jax.tree.map(jax.typeof, state)
        before, after = (types(self._run(_start(), steps)[1]) for steps in (0, 2))
        _require(before == after, f"the state's types changed from {before} to {after}")

    def descent(self) -> None:
        self._require_descent(self._run(_start(), _STEPS)[0], _start(), "the parameters")

    def purity(self) -> None:
        """A step depends on its arguments alone, jitted or not, and does not change them."""
        saved = jax.tree.map(np.array, self._run(_start(), 2))
        expected = self._run(_start(), 3)
        resumed = self._jitted(*jax.tree.map(jnp.array, saved), 1.0)
        _require(_agree(resumed, expected), "a run that was saved and restored went on differently")
        given = jax.tree.map(jnp.array, saved)
        for _ in range(2):
            params, _ = self._step(*given)
            _require(_agree(given, saved), "update changed its arguments")
            same = _agree(params, expected[0], 1e-5)
            _require(same, "a step with no jit differs from the jitted one")

    def zeros(self) -> None:
        _require(_is_finite(*self._run(_start(), 3, 0.0)), "a zero gradient gave NaN or infinity")

    def range(self) -> None:
        params, state = self._run(_start(), 1, 1e30)
        new_infinities = _infinities(state) - _infinities(self._run(_start(), 0)[1])
        is_finite = _is_finite(params, state) and not new_infinities
        _require(is_finite, "a gradient of 1e30 overflowed: keep roots rather than squares")

    def nan(self) -> None:
        params, state = self._run(_start(), 1, np.nan)
        was_skipped = isinstance(state, dict) and state.get("skipped", 0)
        _require(was_skipped or not _is_finite(params), "a NaN gradient must show in its update")

    def leaves(self) -> None:
        """Leaves that cannot be trained stay as they are. Narrow and complex ones train."""
        odd = {
            "int": jnp.array([100, 2**24 + 1]),
            "key": jax.random.PRNGKey(2**31 - 5),
            "bool": jnp.array([True, False]),
            "none": None,
            "empty": jnp.zeros((0, 3)),
        }
        trained = {
            "bfloat16": _start()["w"].astype(jnp.bfloat16),
            "float16": _start()["b"].astype(jnp.float16),
            "complex": jnp.array([[2 + 1j, 0.5 - 0.5j], [0.2j, 1.5]]),
        }
        end, state = self._run(trained | {"odd": odd}, _STEPS)
        _require(_agree(end["odd"], odd), "a leaf that cannot be trained has changed")
        _require(all(x.size for x in jax.tree.leaves(state)), "Orbax cannot save an empty buffer")
        for name, start in trained.items():
            _require(end[name].dtype == start.dtype, f"a {name} leaf became {end[name].dtype}")
            self._require_descent(end[name], start, f"a {name} leaf")

    def accelerators(self) -> None:
        export = jax.export.export(self._jitted, platforms=["cuda", "tpu"])
        module = export(_start(), self._tx.init(_start()), 1.0).mlir_module()
        slow = r"custom_call @\w*callback" + "|[<x]f64>" * (not jax.enable_x64.value)
        _require(not re.search(slow, module), "it calls back to the host, or uses float64")


def check(tx: Stage, *, remaining: float = 1.0, skip: Collection[str] = ()) -> None:
    """Run a transformation through the contract that the built-in ones keep, on small problems.

    It raises an `AssertionError` that lists every broken promise. A rule that gives a direction is
    followed by a learning rate of 0.05. These are the checks:

    Checks:
        types: the state's shapes and dtypes never change, and it can be donated.
        descent: 150 steps lower a quadratic loss.
        purity: a step is the same with no `jit`, when repeated, and from a saved state.
        zeros: a zero gradient gives finite results.
        range: so does one of 1e30.
        nan: a NaN gradient shows in the update.
        leaves: bfloat16, float16 and complex leaves descend; integers, keys and `None` stay.
        accelerators: it lowers for GPU and TPU, with no host callback and no float64.

    Args:
        tx: a transformation whose settings suit any parameter tree.
        remaining: the share of the loss that those steps may leave.
        skip: the names of checks that do not apply.

    >>> gradtx.extend.check(gradtx.scale_by_momentum(0.5))
    """
    names = [name for name in vars(_Checks) if not name.startswith("_")]
    if isinstance(skip, str) or not set(skip) <= set(names):
        raise ValueError(f"skip must be a list of some of {names}, not {skip!r}")
    rule = rule_of(tx)
    if not rule.makes_step and not isinstance(rule, Adapter):
        tx = chain(tx, scale_by_learning_rate(0.05))
    elif tx is rule:
        tx = chain(rule)
    checks, broken = _Checks(tx, remaining), {}
    for name in (name for name in names if name not in skip):
        run: Callable = getattr(checks, name)
        try:
            run()
        except Exception as error:
            broken[name] = error
    if broken:
        lines = "".join(f"\n  {name}: {error}" for name, error in broken.items())
        raise AssertionError(f"{tx!r} breaks the contract:{lines}") from next(iter(broken.values()))
