"""Turns a rule into `init` and `update` on parameter trees."""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from gradtx.arrays.dtypes import is_narrow
from gradtx.core.adapter import Adapter
from gradtx.core.binding import RESERVED, State, bind, state_of, unfrozen, with_current_keys
from gradtx.core.buffers import Shared
from gradtx.core.leaves import Layout, is_trainable, match_gradients
from gradtx.core.rounding import Remainder
from gradtx.core.rule import Context, Rule
from gradtx.settings import Leaves, Schedule, Selection, Selector, Tree, signature
from gradtx.staging.compiling import Static, all_concrete, call_compiled, compiled, partition
from gradtx.staging.jaxprs import depends_on_input
from gradtx.staging.tracing import Traced, trace

# A gradtx transformation can sit inside an Optax wrapper inside a gradtx chain. Only the
# outermost one sees the final step, so it alone may carry the rounding remainder.
_outer_carries = contextvars.ContextVar("outer_carries", default=False)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(eq=False)
class Optimizer:
    """Holds a rule. Its bound methods are a transformation's `init` and `update`."""

    rule: Rule

    def init(self, params: Tree) -> State:
        """The state: a flat dict of the step count and each stage's named buffers."""
        layout, carries = unfrozen(self.rule, Layout(params)), _carries(self.rule)
        create = lambda _, buffer, layout: buffer.create(layout)
        part = _within(carries, bind, self.rule, layout, create)
        state = {"count": jnp.zeros((), jnp.int32)} | state_of(part.slots())
        if carries and (rounded := _rounded(self.rule, layout, state)).active:
            state["remainder"] = Remainder.declared(self.is_8bit).create(rounded)
        frozen = [i for i, x in enumerate(layout.leaves) if x is not None and not is_trainable(x)]
        if frozen:
            state["frozen"] = dict.fromkeys(map(str, frozen))  # type: ignore[assignment]
        return state

    def update(
        self, updates: Tree, state: State, params: Tree | None = None, **extras: Any
    ) -> tuple[Tree, State]:
        """Transform `updates`."""
        if not isinstance(state, dict) or "count" not in state:
            raise TypeError(
                f"expected the state from this transformation's init, not a {type(state).__name__}"
                " without a count: call update(grads, state, params)"
            )
        template, deferred = self._template
        tree = updates if params is None else params
        settings = [_evaluate(setting, state["count"], tree) for setting in deferred]
        evaluates = params is not None and "value_fn" in self.keywords
        if all_concrete((updates, state, params)):
            if self._is_closed and not evaluates:
                data: tuple = updates, state, params, {}
                if not (settings or _outer_carries.get()):
                    return self._compiled(data)
                return call_compiled(
                    _update_packed, *self._packed, settings, _outer_carries.get(), data
                )
            if evaluates or "value_fn" in extras:
                # Its loops would compile at every step.
                return _update_on_loss(_filled(template, settings), updates, state, params, extras)
        # The user's own code runs as plain Python, as it does in Optax.
        return _update(_filled(template, settings), extras, (updates, state, params, {}))

    @property
    def is_8bit(self) -> bool:
        return any(rule.storage == "8bit" for rule in self.rule.walk())

    @functools.cached_property
    def keywords(self) -> set[str]:
        return {keyword for rule in self.rule.walk() for keyword in rule.keywords}

    @functools.cached_property
    def _template(self) -> tuple[Rule, list]:
        """The rule with a hole for each schedule and mask, and those."""
        treedef: Any
        leaves, treedef = jax.tree.flatten(self.rule, _is_deferred)
        template = treedef.unflatten(_Hole() if _is_deferred(x) else x for x in leaves)
        return template, list(filter(_is_deferred, leaves))

    @functools.cached_property
    def _packed(self) -> tuple[Static, list, np.ndarray]:
        static, arrays, floats = partition(self._template[0])
        return static, arrays, np.array(floats)

    @functools.cached_property
    def _is_closed(self) -> bool:
        return self._packed[0].is_closed

    @functools.cached_property
    def _compiled(self) -> Callable:
        return compiled(_update_packed, *self._packed, [], False, example=())

    def traced(self, params: Tree) -> "Optimizer":
        """With its schedules traced and its masks evaluated, so that calls share a compilation."""

        def current(x: Any) -> Any:
            if isinstance(x, Schedule):
                return dataclasses.replace(x, fn=trace(x.fn, np.int32(0)))
            return _evaluate(x, None, params) if isinstance(x, Selector) else x

        return Optimizer(jax.tree.map(current, self.rule, is_leaf=_is_deferred))


@dataclasses.dataclass(frozen=True)
class _Hole:
    pass


def _is_deferred(node: Any) -> bool:
    return isinstance(node, Schedule | Selector)


def _evaluate(setting: Schedule | Selector, count: Any, params: Tree) -> Any:
    if isinstance(setting, Schedule):
        return setting(count)
    leaves, treedef = jax.tree.flatten(choices := setting(params))
    return Selection(treedef, tuple(leaves)) if set(map(type, leaves)) == {bool} else choices


def _filled(template: Rule, settings: list) -> Rule:
    values = iter(settings)
    fill = lambda x: next(values) if isinstance(x, _Hole) else x
    return jax.tree.map(fill, template) if settings else template


def _update_packed(
    static: Static, arrays: list, floats: jax.Array, settings: list, _: bool, data: tuple
) -> tuple[Tree, State]:
    """The unused argument is `_outer_carries`, which must be part of the compilation's key."""
    return _update(_filled(static.fill(arrays, floats), settings), {}, data)


def _update_on_loss(
    rule: Rule, gradients: Tree, state: State, params: Tree, extras: dict
) -> tuple[Tree, State]:
    arrays = {name: x for name, x in extras.items() if name in ("value", "grad")}
    others = {name: x for name, x in extras.items() if name not in arrays}
    layout = match_gradients(gradients, params, ())[0]
    has_groups = any(part.shares_buffers for part in rule.walk())  # Each has a loss of its own.
    if "value_fn" in extras and partition(rule)[0].is_closed and not has_groups:
        traced = trace(loss_of_leaves(extras, layout), layout.types)
        others = {"value_fn": traced} if isinstance(traced, Traced) else others
    data = gradients, state, params, arrays
    return call_compiled(_update_within, rule, others, _outer_carries.get(), data)


def _update_within(rule: Rule, extras: dict, _: bool, data: tuple) -> tuple[Tree, State]:
    return _update(rule, extras, data)


def loss_arguments(extras: Any) -> dict:
    """The keyword arguments of an update that its `value_fn` takes, as in Optax."""
    names = list(signature(extras["value_fn"]).parameters)[1:]
    return {name: extras[name] for name in names if name in extras}


def loss_of_leaves(extras: Any, layout: Layout) -> Callable[[Leaves], Any]:
    """An update's `value_fn`, as a function of the trainable leaves alone."""
    value_fn = extras["value_fn"]
    if "MaskedNode" in str(layout.treedef):
        raise ValueError(
            "a stage that needs the loss cannot run inside optax.partition or optax.masked, which "
            "hide parameters from it: pass only the parameters to train, and let the loss close "
            "over the others"
        )
    if isinstance(value_fn, Traced):
        return value_fn
    arguments = loss_arguments(extras)
    return lambda leaves: value_fn(layout.restore(leaves), **arguments)


def _update(rule: Rule, extras: dict, data: tuple) -> tuple[Tree, State]:
    gradients, state, params, arrays = data
    narrowed = functools.partial(unfrozen, rule)
    layout, inputs, idle = match_gradients(gradients, params, state.get("frozen", ()), narrowed)
    state = with_current_keys(rule, layout, state)

    def fetch(key: str, buffer: Any, layout: Layout) -> Tree:
        is_shared = isinstance(buffer, Shared)
        if key in state:
            return buffer.upgraded(state[key], layout) if is_shared else state[key]
        if is_shared and buffer.counts_skips:  # A guard may be added in the middle of a run.
            return buffer.create(layout)
        raise ValueError(f"the state has no buffer {key!r}, only {sorted(state)}: {_MISMATCH}")

    part, carries = bind(rule, layout, fetch), _carries(rule)
    if unused := state.keys() - {slot.key for slot in part.slots()} - set(RESERVED):
        raise ValueError(f"no stage uses the state's {sorted(unused)}: {_MISMATCH}")
    count, remainder = state["count"], state.get("remainder")
    context = Context(count, layout, extras | arrays, params is not None, remainder)
    part = _within(carries, part.run, inputs, context)

    outputs, own = part.outputs, {"count": _increment(count)}
    if carries and remainder is not None:
        context.params  # noqa: B018  It raises if there are none.
        outputs, own["remainder"] = Remainder(remainder, layout).carry(outputs, count)
    elif carries and params is not None and _rounded(rule, layout, state).active:
        raise ValueError("the state was made for wider parameters: cast them before calling init")
    if (accepted := part.accepted) is not None:
        outputs = [jnp.where(accepted, x, 0) for x in outputs]
        own = optax.tree.where(accepted, own, {key: state[key] for key in own})
    buffers = state_of(slot.undone_unless(accepted) for slot in part.slots())
    return layout.place(outputs, idle), state | own | buffers


_increment = jax.jit(optax.safe_increment, inline=True)
_MISMATCH = "it comes from another transformation's init"


def _rounded(rule: Rule, layout: Layout, state: State) -> Layout:
    """The narrow leaves that move. Only a trace shows which ones an Optax stage has frozen."""

    def steps(buffers: State, arrays: Leaves) -> Leaves:
        traced = Layout(layout.place(arrays), layout.active)
        part = bind(rule, traced, lambda key, *_: buffers[key])
        return part.run(arrays, Context(jnp.int32(0), traced, {}, True)).outputs

    narrow = [at for at, leaf in enumerate(layout.trainable) if is_narrow(leaf)]
    if narrow and any(isinstance(part, Adapter) for part in rule.walk()):
        with contextlib.suppress(Exception):  # It may need a loss, or anything else.
            moves = _within(True, depends_on_input, steps, state, layout.types)
            narrow = [at for at in narrow if moves[at]]
    return layout.subset(narrow)


def _carries(rule: Rule) -> bool:
    return rule.makes_step and not _outer_carries.get()


def _within(carries: bool, fn: Callable, *args: Any) -> Any:
    token = _outer_carries.set(carries or _outer_carries.get())
    try:
        return fn(*args)
    finally:
        _outer_carries.reset(token)
