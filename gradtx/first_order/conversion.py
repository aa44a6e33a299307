"""Changes how an optimizer's state is stored, or takes one over from Optax."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

from gradtx.core.algebra import Stage
from gradtx.core.leaves import Layout, widen
from gradtx.core.rule import Rule, State
from gradtx.core.settings import Tree
from gradtx.core.transformation import recipe, rule_of


@recipe
def in_bfloat16(tx: Stage) -> Rule:
    """Keep the large buffers of `tx` in bfloat16, which halves its state.

    These are all that `accumulate` builds, the matrix methods' factors, and L-BFGS's history.
    Buffers are rounded up or down at random, so that a slow average does not stall. The randomness
    comes from the step count, so runs repeat exactly.

    >>> gradtx.state_bytes(gradtx.in_bfloat16(gradtx.adam(1e-3)), jnp.zeros(1000))
    4004
    """
    if not any(map(_has_dtype, rule_of(tx).walk())):
        raise ValueError("this transformation keeps no buffer that bfloat16 could hold")
    return _narrowed(rule_of(tx))


def _has_dtype(node: Any) -> bool:
    return isinstance(node, Rule) and hasattr(node, "dtype")


def _narrowed(node: Any) -> Any:
    if not isinstance(node, Rule):
        return node
    node = jax.tree.map(_narrowed, node, is_leaf=lambda part: part is not node and _has_dtype(part))
    return dataclasses.replace(node, dtype="bfloat16") if _has_dtype(node) else node


def from_optax(state: Tree, tx: Any, params: Tree) -> State:
    """The state of `tx`, a gradtx Adam or AdamW, that goes on from the `state` of an Optax one.

    >>> params, tx = jnp.ones(3), gradtx.adamw(1e-3)
    >>> _, old = optax.adamw(1e-3).update(params, optax.adamw(1e-3).init(params), params)
    >>> updates, new = tx.update(params, gradtx.from_optax(old, tx, params), params)
    """
    is_adam = lambda node: isinstance(node, optax.ScaleByAdamState)
    found = list(filter(is_adam, jax.tree.leaves(state, is_leaf=is_adam)))
    if len(found) != 1:
        raise ValueError(f"expected the state of one Optax Adam, but found {len(found)}")
    fresh, layout, adam = tx.init(params), Layout(params), found[0]
    if fresh.keys() - {"remainder", "frozen", "skipped"} != {"count", "mean", "rms"}:
        raise ValueError(f"tx must keep Adam's buffers, 'mean' and 'rms', not {sorted(fresh)}")

    def convert(name: str, old: Tree, fn: Any) -> Tree:
        pairs = zip(layout.pick(old, "Optax's state"), layout.pick(fresh[name], name), strict=True)
        return layout.place([jnp.array(fn(widen(x)), like.dtype) for x, like in pairs])

    mean, rms = (
        convert("mean", adam.mu, lambda x: x),
        convert("rms", adam.nu, lambda x: abs(x) ** 0.5),
    )
    return fresh | {"count": jnp.array(adam.count, jnp.int32), "mean": mean, "rms": rms}
