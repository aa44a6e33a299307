"""Runs any `(init, update)` pair, such as an Optax transformation, as a rule."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from gradtx.arrays.dtypes import widen
from gradtx.core.buffers import Shared
from gradtx.core.leaves import Layout, is_trainable
from gradtx.core.rule import Buffers, Context, Declared, Rule
from gradtx.settings import Leaves, Tree, signature


class _Opaque(Shared):
    def write(self, new: Tree, *_: Any) -> Tree:  # type: ignore[override]
        return new


class Adapter(Rule):
    """Shows the pair only trainable leaves, widened, and stores its state if it has any."""

    pair_init: Callable
    pair_update: Callable

    @property
    def keywords(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(signature(self.pair_update).parameters)[3:]

    @functools.cached_property
    def _jitted_init(self) -> Any:
        """Only for its cache of shapes: an update with no `jit` asks at every step."""
        return jax.jit(self.pair_init)

    def buffers(self, layout: Layout) -> Declared:
        params = layout.place(layout.arrays)
        # A buffer that mirrors a tree without leaves has none itself, but is state all the same.
        is_mirror = lambda node: not layout.active and type(node) is type(params)
        if jax.tree.leaves(self._jitted_init.eval_shape(params), is_mirror):
            return {"optax": _Opaque(lambda _: self.pair_init(params))}
        return {}

    def update(self, inputs: Leaves, buffers: Buffers, context: Context) -> tuple[Leaves, Buffers]:
        layout, extras = context.layout, dict(context.extras)
        # A leaf whose gradient is `None` sits out this step, but has its place in the state.
        is_shown = lambda index, x: is_trainable(x) and index not in layout.hidden
        params = layout.treedef.unflatten(
            widen(x) if is_shown(index, x) else None for index, x in enumerate(layout.leaves)
        )
        if "value_fn" in extras and context.has_params:
            extras["value_fn"] = _on_whole_tree(extras["value_fn"], layout)
        if extras.get("grad") is not None:
            extras["grad"] = layout.place([widen(x) for x in layout.pick(extras["grad"], "grad")])

        state = buffers["optax"] if buffers else self.pair_init(params)
        given = layout.place(inputs), state, params if context.has_params else None
        outputs, state = self.pair_update(*given, **accepted_by(self.pair_update, extras))
        return layout.pick(outputs, "an Optax stage's output"), dict.fromkeys(buffers, state)


def accepted_by(update: Callable, extras: dict) -> dict:
    """The keyword arguments that an `update` can take."""
    further = list(signature(update).parameters.values())[2:] if extras else []
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in further):
        return extras
    return {x.name: extras[x.name] for x in further if x.name in extras}


def _on_whole_tree(value_fn: Callable, layout: Layout) -> Callable:
    @functools.wraps(value_fn)
    def wrapped(params: Tree, **kwargs: object) -> jax.Array:
        return value_fn(layout.restore(layout.pick(params, "value_fn's argument")), **kwargs)

    return wrapped
