"""Turns a rule into `init` and `update` on parameter trees."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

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


def hashable(leaf: Any) -> Hashable:
    """Compare arrays by content, and what has no hash by identity."""
    if isinstance(leaf, jax.core.Tracer):
        return id(leaf)
    if isinstance(leaf, np.ndarray | jax.Array):
        return leaf.shape, str(leaf.dtype), np.asarray(leaf).tobytes()
    return leaf if isinstance(leaf, Hashable) else id(leaf)


class Runner:
    """Holds a rule. Its bound methods are a transformation's `init` and `update`."""

    def __init__(self, rule: Rule) -> None:
        self.rule = rule
        self._leaf_entries: State = {}

    def init(self, params: Tree) -> State:
        """The state: a flat dict of the step count and each stage's named buffers."""
        layout, names = Layout(params), Names()
        carries = self.rule.makes_step and not _outer_carries.get()
        state: State = {"count": jnp.zeros((), jnp.int32)}
        with _carrying(carries):
            state.update((names.next(name), value) for name, value in self.rule.init(layout))

        # Two entries depend on the leaves' dtypes. `optax.tree_map_params` learns the state's
        # form by calling `init` on one node with no leaves, so repeat the last real answer.
        if layout.treedef.num_nodes == 1 and not layout.leaves and params not in ({}, [], ()):
            return state | {k: v or params for k, v in self._leaf_entries.items()}
        self._leaf_entries = {}
        if carries and any(map(is_narrow, layout.trainable)):
            state["remainder"], self._leaf_entries["remainder"] = fresh_remainder(layout), None
        frozen = [i for i, x in enumerate(layout.leaves) if x is not None and not is_trainable(x)]
        if frozen:
            state["frozen"] = self._leaf_entries["frozen"] = dict.fromkeys(map(str, frozen))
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
        if (extras and program.uses_extras) or not all_concrete((updates, state, params)):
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
        self._treedef: Any
        self._leaves, self._treedef = jax.tree.flatten(rule)
        self._arrays = [x for x in self._leaves if _kind(x) == "array"]
        # One array reaches the device much sooner than its entries would one by one.
        self._floats = np.array([x for x in self._leaves if _kind(x) == "float"])

    def _current(self, leaves: list, count: jax.Array) -> list:
        # Schedules run outside the compiled update: they may be plain Python, or new each call.
        return [x.schedule(count) if isinstance(x, Scheduled) else x for x in leaves]

    def numbers(self, count: jax.Array) -> tuple[np.ndarray, list]:
        return self._floats, self._current(self._arrays, count)

    def rule_with(self, count: jax.Array) -> Rule:
        return self._treedef.unflatten(self._current(self._leaves, count))

    @functools.cached_property
    def compiled(self) -> Callable:
        return _compile(Form(self._treedef, self._leaves, _kind))


def _kind(leaf: Any) -> str | None:
    if isinstance(leaf, float):
        return "float"
    return "array" if isinstance(leaf, jax.Array | np.ndarray | Scheduled) else None


class Form:
    """What is left of a tree without its data: the static part of a compiled call."""

    def __init__(self, treedef: Any, leaves: list, kind_of: Callable[[Any], Any]) -> None:
        self._treedef = treedef
        self._slots = [(kind, None) if (kind := kind_of(x)) else (None, x) for x in leaves]
        self._key = treedef, tuple(kind or (type(x), hashable(x)) for kind, x in self._slots)

    def fill(self, data: dict) -> Tree:
        """The tree again, from its leaves of each kind."""
        sources = {kind: iter(leaves) for kind, leaves in data.items()}
        return self._treedef.unflatten(
            next(sources[kind]) if kind else x for kind, x in self._slots
        )

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Form) and self._key == other._key


@functools.lru_cache(maxsize=256)
def _compile(form: Form) -> Callable:
    def update(numbers: tuple, updates: Tree, state: State, params: Tree, _: bool) -> tuple:
        rule = form.fill({"float": numbers[0], "array": numbers[1]})
        return _update(rule, updates, state, params, {})

    return jax.jit(update, static_argnums=4)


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

    step.state["count"] = optax.safe_increment(step.count)
    if step.accepted is not None:
        choose: Callable = functools.partial(jnp.where, step.accepted)
        updates = [choose(x, 0) for x in updates]
        for key in state.keys() - step.exempt:
            step.state[key] = jax.tree.map(choose, step.state[key], state[key])
    return layout.place(updates, idle), step.state
