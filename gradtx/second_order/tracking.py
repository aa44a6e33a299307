"""A stage that watches the sharpness during training."""

from typing import Any

import jax.numpy as jnp

from gradtx.core.algebra import Identity
from gradtx.core.leaves import Layout
from gradtx.core.rule import Buffers, Context, Declared, Rule
from gradtx.core.transformation import recipe
from gradtx.curvature.eigen import Tolerance
from gradtx.curvature.operator import hessian_product
from gradtx.linalg import vectors as v
from gradtx.linalg.lanczos import top_eigenpair, unit
from gradtx.second_order.memory import Memory, zero_vector
from gradtx.second_order.objective import objective_of
from gradtx.settings import Count, Leaves, Scalar


class TrackSharpness(Identity):
    every: int
    tolerance: Scalar

    keywords = ("value_fn",)

    def buffers(self, layout: Layout) -> Declared:
        def start(_: Any) -> dict:
            return {
                "value": jnp.zeros((), layout.dtype),
                "error": jnp.full((), jnp.inf, layout.dtype),
                "converged": jnp.zeros((), bool),
                "vector": zero_vector(layout),
                "wait": jnp.zeros((), jnp.int32),
            }

        return {"sharpness": Memory(start)}

    def update(self, inputs: Leaves, buffers: Buffers, context: Context) -> tuple[Leaves, Buffers]:
        objective = objective_of(context, "track_sharpness")
        old, x = buffers["sharpness"], objective.space.point
        due = (old["wait"] <= 0) | ~old.pop("same_leaves")

        def measure() -> dict:
            # The noise lets another eigenvector overtake the last one.
            noise = unit(v.pseudorandom(x, context.count))
            start = v.add_scaled(v.each(jnp.nan_to_num, old["vector"]), 0.1, noise)
            product = hessian_product(objective.loss, x)
            pair = top_eigenpair(product, start, self.tolerance, 30, width=6, min_products=4)
            found = {
                name: getattr(pair, name) for name in ("value", "error", "converged", "vector")
            }
            return found | {"wait": jnp.int32(self.every)}

        new = v.when(due, measure, old) if x else old
        return inputs, {"sharpness": new | {"wait": new["wait"] - 1}}


@recipe
def track_sharpness(every: Count = 50, tolerance: Tolerance = 0.1) -> Rule:
    """Pass the input on, and measure the loss's sharpness at the first step and `every` after.

    `state["sharpness"]` holds the latest `value`, `error` and `converged`. Each measurement starts
    from the last eigenvector, so it takes a few Hessian products. Needs `params` and `value_fn`.
    State: one vector.

    >>> tx, loss = gradtx.chain(gradtx.track_sharpness(), gradtx.adam(1e-3)), lambda x: 2 * x**2
    >>> _, state = tx.update(4.0, tx.init(1.0), 1.0, value_fn=loss)
    >>> print(f"{state['sharpness']['value']:.3f}")
    4.000
    """
    return TrackSharpness(every, tolerance)
