"""Turns a rule into `init` and `update` on parameter trees."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.core.calling import Form, compiled
from gradtx.core.leaves import Layout, all_concrete, is_narrow, is_trainable, match_gradients
from gradtx.core.rounding import carry_remainder, fresh_remainder
from gradtx.core.rule import Names, Rule, State, Step
from gradtx.core.settings import Scheduled, Tree

# A gradtx transformation can sit inside an Optax wrapper inside a gradtx chain. Only the
# outermost one sees the final step, so it alone may carry the rounding remainder.
_outer_carries = contextvars.ContextVar("outer_carries", default=False)


@contextlib.contextmanager
def _carrying(carries: bool) -> Iterator[None]:
    token = _outer_carries.set(carries or _outer_carries.get())
    try:
        yield
    finally:
        _outer_carries.reset(token)


class Runner:
    """Holds a rule. Its bound methods are a transformation's `init` and `update`."""

    def __init__(self, rule: Rule) -> None:
        self.rule = rule
        self._last_forms: dict[str, Any] = {}

    def init(self, params: Tree) -> State:
        """The state: a flat dict of the step count and each stage's named buffers."""
        layout, names = Layout(params), Names()
        carries = self.rule.makes_step and not _outer_carries.get()
        state: State = {"count": jnp.zeros((), jnp.int32)}
        with _carrying(carries):
            state.update((names.next(name), value) for name, value in self.rule.init(layout))

        # Some entries depend on the leaves' dtypes or shapes. `optax.tree_map_params` learns the
        # state's form by calling `init` on one node with no leaves, so repeat the last real answer.
        if layout.treedef.num_nodes == 1 and not layout.leaves and params not in ({}, [], ()):
            return state | {
                name: params if name == "remainder" else form.unflatten([0] * form.num_leaves)
                for name, form in self._last_forms.items()
                if type(state.get(name)) is not type(params) and not name.startswith("optax")
            }
        if carries and any(map(is_narrow, layout.trainable)):
            state["remainder"] = fresh_remainder(layout)
        frozen = [i for i, x in enumerate(layout.leaves) if x is not None and not is_trainable(x)]
        if frozen:
            state["frozen"] = dict.fromkeys(map(str, frozen))
        self._last_forms = {name: jax.tree.structure(value) for name, value in state.items()}
        return state

    def update(
        self, updates: Tree, state: State, params: Tree | None = None, **extras: Any
    ) -> tuple[Tree, State]:
        """Transform `updates`. Keyword arguments that no stage uses are ignored."""
        if not isinstance(state, dict) or "count" not in state:
            raise TypeError(
                f"expected the state from this transformation's init, not a {type(state).__name__}"
                " without a count: call update(grads, state, params)"
            )
        program = self._program
        concrete = all_concrete((updates, state, params))
        if concrete and program.uses_extras and "value_fn" in extras:
            run = compiled(
                _update_on_loss, (extras.pop("value_fn"),), (program, _outer_carries.get())
            )
            return run((updates, state, params, extras))
        if not concrete or (extras and program.uses_extras):
            return _update(program.rule_with(state["count"]), updates, state, params, extras)
        numbers = program.numbers(state["count"])
        return program.compiled(numbers, updates, state, params, _outer_carries.get())

    @functools.cached_property
    def _program(self) -> "_Program":
        return _Program(self.rule)


class _Program:
    """A rule split into its form and its numbers: one compilation serves every rate."""

    def __init__(self, rule: Rule) -> None:
        self.uses_extras = rule.uses_extras
        arrays = jax.Array | np.ndarray | Scheduled
        self._form, self._floats, self._arrays = Form.split(rule, float, arrays)
        # One array reaches the device much sooner than its entries would one by one.
        self._packed = np.array(self._floats)

    def _current(self, count: jax.Array) -> list:
        # Schedules run outside the compiled update: they may be plain Python, or new each call.
        return [x.schedule(count) if isinstance(x, Scheduled) else x for x in self._arrays]

    def numbers(self, count: jax.Array) -> tuple[np.ndarray, list]:
        return self._packed, self._current(count)

    def rule_with(self, count: jax.Array) -> Rule:
        return self._form.fill(self._floats, self._current(count))

    @functools.cached_property
    def compiled(self) -> Callable:
        return _compile(self._form)


@functools.lru_cache(maxsize=256)
def _compile(form: Form) -> Callable:
    def update(numbers: tuple, updates: Tree, state: State, params: Tree, _: bool) -> tuple:
        return _update(form.fill(*numbers), updates, state, params, {})

    return jax.jit(update, static_argnums=4)


def _update_on_loss(value_fn: Callable, program: _Program, _: bool, data: tuple) -> tuple:
    updates, state, params, extras = data
    rule = program.rule_with(state["count"])
    return _update(rule, updates, state, params, extras | {"value_fn": value_fn})


def _update(
    rule: Rule, gradients: Tree, state: State, params: Tree | None, extras: dict
) -> tuple[Tree, State]:
    layout, updates, idle = match_gradients(gradients, params, state.get("frozen", ()))
    step = Step(layout, state, params is not None, extras)
    carries = rule.makes_step and not _outer_carries.get()
    with _carrying(carries):
        updates = rule.update(updates, step)

    if unused := state.keys() - step.claimed - {"count", "remainder", "frozen"}:
        raise ValueError(
            f"no stage uses the state's {sorted(unused)}: "
            "it comes from another transformation's init"
        )
    if carries and "remainder" in state:
        updates = carry_remainder(updates, step)
    elif carries and params is not None and any(map(is_narrow, layout.trainable)):
        raise ValueError("the state was made for wider parameters: cast them before calling init")
    return layout.place(step.finish(updates), idle), step.state
