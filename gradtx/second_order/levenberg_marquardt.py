"""The Gauss-Newton trust region behind `least_squares`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from gradtx.arrays.numerics import norm
from gradtx.core.buffers import Shared
from gradtx.core.leaves import Layout
from gradtx.core.rule import Buffers, Declared
from gradtx.curvature.operator import jacobian_products
from gradtx.linalg import vectors as v
from gradtx.second_order.models import Curvature, dense_jacobian, matrix_free
from gradtx.second_order.newton import HessianFree
from gradtx.second_order.objective import Objective, Point

DENSE_PARAMETERS, DENSE_ENTRIES = 1_000, 30_000_000


class LevenbergMarquardt(HessianFree):
    residuals: Callable  # Of the trainable leaves.

    def buffers(self, layout: Layout) -> Declared:
        largest = Shared(lambda _: jnp.zeros((2, layout.real_size), layout.dtype))
        return super().buffers(layout) | {"largest": largest}

    def curvature(
        self, buffers: Buffers, objective: Objective, start: Point, skip: jax.Array
    ) -> tuple[Curvature, Buffers]:
        def residuals(x: v.Vector) -> v.Vector:
            return v.outputs_as_vector(self.residuals(objective.space.join(x)))

        values, push, pull = jacobian_products(residuals, start.x)
        tolerance, changed = self.tolerance(buffers, objective, start)
        n = v.size(start.x)
        if n > DENSE_PARAMETERS or n * v.size(values) > DENSE_ENTRIES:
            return matrix_free(start, lambda u: pull(push(u)), tolerance), changed

        def rescale(norms: jax.Array) -> jax.Array:
            # A parameter with little effect must not be free to run off to where it has none.
            # So take the largest column norms so far, as Moré does, and lean them toward a limit
            # on each parameter's relative change.
            current = jnp.stack([norms, abs(v.ravel(start.x))])
            effect, size = changed["largest"] = jnp.fmax(buffers["largest"], current)
            weakness = jnp.nan_to_num((norms * size).max() / (effect * size), nan=1, posinf=1)
            return effect * jnp.clip(jnp.sqrt(weakness), 1, 100)

        # Under `vmap`, finished fits go on executing. A matrix of zeros decomposes soonest.
        push_unless_skipped = lambda u: v.select(skip, v.zeros_like(values), push(u))
        return dense_jacobian(start, values, push_unless_skipped, rescale), changed

    def first_radius(self, start: Point, curvature: Curvature) -> jax.Array:
        return v.nonzero(0.3 * norm(v.each(jnp.multiply, curvature.scale, start.x)), jnp.inf)
