"""Keeps small steps on bfloat16 and float16 parameters from being rounded away."""

from typing import Any

import jax
import jax.numpy as jnp

from gradtx.arrays.dtypes import cast, full_like, is_narrow
from gradtx.core.leaves import Layout
from gradtx.settings import Leaves, Tree


def zero_remainder(layout: Layout) -> Tree:
    return layout.mirror(lambda leaf: full_like(leaf) if is_narrow(leaf) else None)


def carry_remainder(
    steps: Leaves, params: Leaves, remainder: Tree, layout: Layout
) -> tuple[Leaves, Tree]:
    """What each narrow leaf can absorb of its step, and the rest, to add to its next one."""
    steps, held = list(steps), layout.flatten(remainder, "the state's 'remainder'")
    for at, (index, leaf) in enumerate(zip(layout.active, layout.trainable, strict=True)):
        if held[index] is not None:
            steps[at], held[index] = _split(steps[at] + held[index], params[at], leaf.dtype)
    return steps, layout.treedef.unflatten(held)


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
