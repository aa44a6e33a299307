"""Anderson acceleration: the mix of past iterates whose steps cancel best."""

from typing import Any, ClassVar

import jax.numpy as jnp

from gradtx.arrays.dtypes import zero_stack
from gradtx.arrays.numerics import norm
from gradtx.core.leaves import Layout
from gradtx.core.rule import Buffers, Context, Declared, Kind, Rule
from gradtx.core.transformation import recipe
from gradtx.linalg import vectors as v
from gradtx.linalg.vectors import Space
from gradtx.second_order.memory import Memory, zero_vector
from gradtx.settings import Count, Leaves


class Anderson(Rule):
    size: int

    gives: ClassVar[Kind] = "step"
    needs_fixed_loss = True

    def buffers(self, layout: Layout) -> Declared:
        stacks = lambda: [zero_stack(x, self.size) for x in Space(layout).point]

        def start(_: Any) -> dict:
            return {
                "point": zero_vector(layout),
                "step": zero_vector(layout),
                "step_changes": stacks(),  # Each of length 1, or 0 if it is not in use.
                "end_changes": stacks(),  # Of `point + step`, in the same unit.
                "overlaps": jnp.zeros((self.size, self.size), layout.dtype),
                "slot": jnp.full((), -1, jnp.int32),
            }

        return {"anderson": Memory(start)}

    def update(self, inputs: Leaves, buffers: Buffers, context: Context) -> tuple[Leaves, Buffers]:
        if not context.params:
            return inputs, {}
        space, old = Space(context.layout), buffers["anderson"]
        x, step = space.point, space.split(inputs)
        eps, slot = v.epsilon(*x), old["slot"] % self.size
        moved, step_change = v.difference(x, old["point"]), v.difference(step, old["step"])
        unit, has_begun = norm(step_change), (old["slot"] >= 0) & old["same_leaves"]
        # A change at the level of rounding would be extrapolated without limit.
        is_usable = has_begun & (unit > 16 * eps * jnp.maximum(norm(moved), norm(step)))
        in_units = lambda u: v.each(lambda a: jnp.where(is_usable, a / v.nonzero(unit), 0), u)
        insert = lambda stacks, u: v.with_row(stacks, slot, in_units(u))
        step_changes = insert(old["step_changes"], step_change)
        end_changes = insert(old["end_changes"], v.add_scaled(moved, 1, step_change))

        is_kept = has_begun & (jnp.diag(old["overlaps"]) > 0)
        in_use = is_kept.at[slot].set(is_usable)
        # Read back from the history, so that it is written in place first.
        row = v.project(step_changes, [rows[slot] for rows in step_changes])
        overlaps = old["overlaps"].at[slot].set(row).at[:, slot].set(row) * in_use * in_use[:, None]
        damping = jnp.diag(jnp.where(in_use, 4 * self.size * eps, 1))
        weights = jnp.linalg.solve(overlaps + damping, v.project(step_changes, step) * in_use)
        memory = {
            "point": x,
            "step": step,
            "step_changes": step_changes,
            "end_changes": end_changes,
            "overlaps": overlaps,
            "slot": jnp.where(has_begun, (slot + 1) % self.size, 0),
        }
        return space.join(v.difference(step, v.expand(weights, end_changes))), {"anderson": memory}


@recipe
def anderson_acceleration(memory: Count = 5) -> Rule:
    """Speed up a fixed-point iteration `params += step`, such as gradient descent on a fixed loss.

    Of the last `memory + 1` iterates, it finds the affine mix whose steps have the shortest sum,
    and goes to the same mix of their ends (Walker and Ni, 2011). It is drawn to any fixed point,
    also a saddle, and has no safeguard: `fixed_point` adds one. State: `2 * memory + 2` vectors.

    >>> tx = gradtx.chain(gradtx.sgd(0.1), gradtx.anderson_acceleration())
    """
    return Anderson(memory)
