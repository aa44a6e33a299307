"""Changes how an optimizer's state is stored, or takes one over from Optax."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from gradtx.arrays.dtypes import widen
from gradtx.core.algebra import Wrapper
from gradtx.core.leaves import Layout
from gradtx.core.optimizer import RESERVED
from gradtx.core.rule import Declared, Rule
from gradtx.core.transformation import Stage, recipe, rule_of
from gradtx.first_order.progress import is_state
from gradtx.settings import Tree


class InBfloat16(Wrapper):
    storage = "bfloat16"

    def buffers(self, layout: Layout) -> Declared:
        declared = (x for rule in self.inner.walk() for x in rule.buffers(layout).values())
        if all(buffer.kind == "exact" for buffer in declared):
            raise ValueError("this transformation keeps no buffer that bfloat16 could hold")
        return {}


@recipe
def in_bfloat16(tx: Stage) -> Rule:
    """Keep the large buffers of `tx` in bfloat16, which halves its state.

    These are all means and magnitudes, the matrix methods' factors, and L-BFGS's history.
    Buffers are rounded up or down at random, so that a slow average does not stall. The randomness
    comes from the step count, so runs repeat exactly.

    >>> gradtx.state_bytes(gradtx.in_bfloat16(gradtx.adam(1e-3)), jnp.zeros(1000))
    4004
    """
    return InBfloat16(rule_of(tx))


def from_optax(state: Tree, tx: Any, params: Tree) -> Tree:
    """The state of `tx`, a gradtx Adam or AdamW, that goes on from the `state` of an Optax one.

    Both may be inside Optax's wrappers, if they are inside the same ones.

    >>> params, tx = jnp.ones(3), gradtx.adamw(1e-3)
    >>> _, old = optax.adamw(1e-3).update(params, optax.adamw(1e-3).init(params), params)
    >>> updates, new = tx.update(params, gradtx.from_optax(old, tx, params), params)
    """
    if not _nodes(state, optax.ScaleByAdamState):
        raise ValueError("expected the state of an Optax Adam, but found none")
    return _taken_over(state, tx.init(params))


def _nodes(tree: Tree, kind: type) -> list:
    is_kind = lambda node: type(node) is kind
    return list(filter(is_kind, jax.tree.leaves(tree, is_leaf=is_kind)))


def _taken_over(old: Tree, fresh: Tree) -> Tree:
    if not is_state(fresh):
        if not jax.tree.leaves(fresh):
            return fresh
        if isinstance(fresh, jax.Array):
            return jnp.array(old, fresh.dtype)
        children: Callable = lambda node: jax.tree.flatten(
            node, is_leaf=lambda part: part is not node
        )
        (parts, form), (fresh_parts, fresh_form) = children(old), children(fresh)
        if form != fresh_form:
            raise ValueError(f"the optimizers have different wrappers: {form} and {fresh_form}")
        return jax.tree.unflatten(form, map(_taken_over, parts, fresh_parts))
    buffers = fresh.keys() - {*RESERVED, "skipped"}
    if buffers == {"optax"} and (wrapped := _nodes(old, type(fresh["optax"]))):
        return fresh | {"optax": _taken_over(wrapped[0], fresh["optax"])}
    if buffers != {"mean", "rms"}:
        raise ValueError(f"tx must keep Adam's buffers, 'mean' and 'rms', not {sorted(fresh)}")
    if len(found := _nodes(old, optax.ScaleByAdamState)) != 1:
        raise ValueError(f"expected the state of one Optax Adam, but found {len(found)}")
    masked = (
        len(_nodes(found[0].mu, optax.MaskedNode)),
        len(_nodes(fresh["mean"], optax.MaskedNode)),
    )
    if _nodes(old, optax.MultiStepsState) or masked[0] != masked[1]:
        raise ValueError("pass as tx the whole new optimizer, inside the same Optax wrappers")

    def convert(name: str, buffer: Tree, fn: Callable) -> Tree:
        layout = Layout(fresh[name])
        pairs = zip(layout.pick(buffer, "Optax's state"), layout.trainable, strict=True)
        return layout.place([jnp.array(fn(widen(x)), like.dtype) for x, like in pairs])

    return fresh | {
        "count": jnp.array(found[0].count, jnp.int32),
        "mean": convert("mean", found[0].mu, lambda x: x),
        "rms": convert("rms", found[0].nu, lambda x: abs(x) ** 0.5),
    }
