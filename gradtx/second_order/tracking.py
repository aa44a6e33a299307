"""A stage that watches the sharpness during training."""

import jax.numpy as jnp

from gradtx.core.leaves import Layout, Leaves
from gradtx.core.rule import Buffers, Rule, Step
from gradtx.core.settings import Count, Scalar
from gradtx.core.transformation import recipe
from gradtx.curvature.eigen import Tolerance
from gradtx.curvature.operator import hessian_product
from gradtx.linalg import vectors as v
from gradtx.linalg.lanczos import top_eigenpair, unit
from gradtx.second_order.objective import fresh_vector, objective_of


class TrackSharpness(Rule):
    every: int
    tolerance: Scalar

    def init(self, layout: Layout) -> Buffers:
        dtype = v.dtype_of(v.Space(layout).point)
        yield (
            "sharpness",
            {
                "value": jnp.zeros((), dtype),
                "error": jnp.full((), jnp.inf, dtype),
                "converged": jnp.zeros((), bool),
                "vector": fresh_vector(layout),
                "wait": jnp.zeros((), jnp.int32),
            },
        )

    def update(self, updates: Leaves, step: Step) -> Leaves:
        objective, key = objective_of(step, "track_sharpness"), step.claim("sharpness")
        old, x = step.state[key], objective.space.point

        def measure() -> dict:
            # The noise lets another eigenvector overtake the last one.
            noise = unit(v.scattered(x, step.count))
            start = v.add_scaled(v.each(jnp.nan_to_num, old["vector"]), 0.1, noise)
            product = hessian_product(objective.loss, x)
            pair = top_eigenpair(product, start, self.tolerance, 30, width=6, min_products=4)
            found = {
                name: getattr(pair, name) for name in ("value", "error", "converged", "vector")
            }
            return found | {"wait": jnp.int32(self.every)}

        new = v.when(old["wait"] <= 0, measure, old) if x else old
        step.state[key] = new | {"wait": new["wait"] - 1}
        return updates

    @property
    def uses_extras(self) -> bool:
        return True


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
