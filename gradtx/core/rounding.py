"""Keeps small steps on bfloat16 and float16 parameters from being rounded away."""

from typing import Any

import jax
import jax.numpy as jnp

from gradtx.core.leaves import Layout, Leaves, cast, fresh, is_narrow
from gradtx.core.rule import Step
from gradtx.core.settings import Tree


def fresh_remainder(layout: Layout) -> Tree:
    return layout.mirror(lambda leaf: fresh(leaf) if is_narrow(leaf) else None)


def carry_remainder(updates: Leaves, step: Step) -> Leaves:
    """Emit what each narrow leaf can absorb, and add the rest to its next step."""
    params, layout = step.params("a step on bfloat16 or float16 parameters"), step.layout
    remainders = layout.flatten(step.state["remainder"], "the state's 'remainder'")
    updates = list(updates)
    for at, (index, leaf) in enumerate(zip(layout.active, layout.trainable, strict=True)):
        if remainders[index] is not None:
            wanted = updates[at] + remainders[index]
            updates[at], remainders[index] = _split(wanted, params[at], leaf.dtype)
    step.state["remainder"] = layout.treedef.unflatten(remainders)
    return updates


@jax.jit(static_argnums=2)
def _split(wanted: jax.Array, param: jax.Array, dtype: Any) -> tuple[jax.Array, jax.Array]:
    # The update has the leaf's own dtype, so that a bare `param + update` keeps that dtype.
    update = round_to(round_to(param + wanted, dtype) - param, dtype)
    moved = round_to(param + update, dtype) - param
    return cast(update, dtype), wanted - moved


def round_to(x: jax.Array, dtype: Any) -> jax.Array:
    """Round to the values of `dtype`. A cast there and back would be optimized away."""
    narrow, working = jnp.finfo(dtype), jnp.finfo(x.dtype)
    rounded = jax.lax.reduce_precision(x, working.nexp, narrow.nmant)
    if narrow.nexp == working.nexp:
        return rounded
    spacing = float(narrow.smallest_subnormal)
    return jnp.where(abs(x) < float(narrow.tiny), jnp.round(x / spacing) * spacing, rounded)
