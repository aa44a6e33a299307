"""Runs an Optax transformation as one stage of a gradtx chain."""

import functools
from collections.abc import Callable

import jax

from gradtx.core.leaves import Layout, Leaves, is_trainable, widen
from gradtx.core.rule import Buffers, Rule, Step
from gradtx.core.settings import Tree


class Foreign(Rule):
    """Shows the stage only trainable leaves, widened, and stores its state if it has any."""

    foreign_init: Callable
    foreign_update: Callable

    def init(self, layout: Layout) -> Buffers:
        params = layout.place(layout.arrays)
        state = self.foreign_init(params)
        if _holds_something(state, params):
            yield "optax", state

    def update(self, updates: Leaves, step: Step) -> Leaves:
        layout, extras = step.layout, dict(step.extras)
        # A leaf whose gradient is `None` sits out this step, but has its place in the state.
        others = [widen(x) if is_trainable(x) else None for x in layout.leaves]
        params, tree = layout.treedef.unflatten(others), layout.place(updates)
        if "value_fn" in extras and step.has_params:
            extras["value_fn"] = _on_whole_tree(extras["value_fn"], layout)
        if extras.get("grad") is not None:
            extras["grad"] = layout.place([widen(x) for x in layout.pick(extras["grad"], "grad")])

        state = jax.eval_shape(self.foreign_init, params)
        key = step.claim("optax") if _holds_something(state, params) else None
        state = step.state[key] if key else state
        tree, state = self.foreign_update(
            tree, state, params if step.has_params else None, **extras
        )
        if key:
            step.state[key] = state
        return layout.pick(tree, "an Optax stage's output")

    @property
    def uses_extras(self) -> bool:
        return True


def _holds_something(state: Tree, params: Tree) -> bool:
    if jax.tree.leaves(params):
        return bool(jax.tree.leaves(state))
    # A buffer that mirrors a tree without leaves has none itself, but is state all the same.
    return bool(jax.tree.leaves(state, is_leaf=lambda node: type(node) is type(params)))


def _on_whole_tree(value_fn: Callable, layout: Layout) -> Callable:
    @functools.wraps(value_fn)
    def wrapped(params: Tree, **kwargs: object) -> jax.Array:
        return value_fn(layout.restore(layout.pick(params, "value_fn's argument")), **kwargs)

    return wrapped
