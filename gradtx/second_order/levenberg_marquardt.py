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
from gradtx.second_order.objective import Objective, Point, fresh_vector

DENSE_PARAMETERS, DENSE_ENTRIES = 1_000, 30_000_000


class LevenbergMarquardt(HessianFree):
    residuals: Callable

    def init(self, layout: Layout) -> Buffers:
        yield from super().init(layout)
        yield "column_norms", fresh_vector(layout)

    def curvature(self, step: Step, objective: Objective, start: Point) -> Curvature:
        def residuals(x: v.Vector) -> v.Vector:
            return v.outputs_as_vector(self.residuals(objective.space.params(x)))

        values, push, pull = jacobian_products(residuals, start.x)
        tolerance, key = self.tolerance(step, objective, start), step.claim("column_norms")
        n = v.size(start.x)
        if n > DENSE_PARAMETERS or n * v.size(values) > DENSE_ENTRIES:
            return matrix_free(start, lambda u: pull(push(u)), tolerance)
        # Moré's scaling: a parameter that has lost its effect must not be free to run off.
        curvature = dense_jacobian(start, values, push, step.state[key])
        step.state[key] = curvature.scale
        return curvature

    def first_radius(self, start: Point, curvature: Curvature) -> jax.Array:
        return v.nonzero(norm(v.each(jnp.multiply, curvature.scale, start.x)), jnp.inf)


@recipe
def levenberg_marquardt(residuals: Callable) -> Rule:
    return LevenbergMarquardt(residuals)
