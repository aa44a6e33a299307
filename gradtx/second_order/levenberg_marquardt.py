"""The Gauss-Newton trust region behind `least_squares`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from gradtx.core.leaves import Layout
from gradtx.core.numerics import norm
from gradtx.core.rule import Buffers, Rule, Step
from gradtx.core.transformation import recipe
from gradtx.curvature.operator import jacobian_products
from gradtx.linalg import vectors as v
from gradtx.second_order.models import Curvature, dense_jacobian, matrix_free
from gradtx.second_order.newton import HessianFree
from gradtx.second_order.objective import Objective, Point

DENSE_PARAMETERS, DENSE_ENTRIES = 1_000, 30_000_000


class LevenbergMarquardt(HessianFree):
    residuals: Callable

    def init(self, layout: Layout) -> Buffers:
        yield from super().init(layout)
        yield "largest", jnp.zeros((2, layout.real_size), v.dtype_of(v.Space(layout).point))

    def curvature(
        self, step: Step, objective: Objective, start: Point, idle: jax.Array
    ) -> Curvature:
        def residuals(x: v.Vector) -> v.Vector:
            return v.outputs_as_vector(self.residuals(objective.space.params(x)))

        values, push, pull = jacobian_products(residuals, start.x)
        tolerance, key = self.tolerance(step, objective, start), step.claim("largest")
        n = v.size(start.x)
        if n > DENSE_PARAMETERS or n * v.size(values) > DENSE_ENTRIES:
            return matrix_free(start, lambda u: pull(push(u)), tolerance)

        def rescale(norms: jax.Array) -> jax.Array:
            # A parameter with little effect must not be free to run off to where it has none.
            # So take the largest column norms so far, as Moré does, and lean them toward a limit
            # on each parameter's relative change.
            step.state[key] = jnp.fmax(step.state[key], jnp.stack([norms, abs(v.ravel(start.x))]))
            effect, size = step.state[key]
            weakness = jnp.nan_to_num((norms * size).max() / (effect * size), nan=1, posinf=1)
            return effect * jnp.clip(jnp.sqrt(weakness), 1, 100)

        # Under `vmap`, finished fits go on executing. A matrix of zeros decomposes soonest.
        return dense_jacobian(
            start, values, lambda u: v.select(idle, v.zeros_like(values), push(u)), rescale
        )

    def first_radius(self, start: Point, curvature: Curvature) -> jax.Array:
        return v.nonzero(0.3 * norm(v.each(jnp.multiply, curvature.scale, start.x)), jnp.inf)


@recipe
def levenberg_marquardt(residuals: Callable) -> Rule:
    return LevenbergMarquardt(residuals)
