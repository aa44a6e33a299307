"""A loss near a point, seen only along the directions that bounds and constraints leave open."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradtx.arrays.loops import while_loop
from gradtx.arrays.numerics import norm
from gradtx.constraints.bounds import as_vectors
from gradtx.constraints.kinds import Values
from gradtx.curvature.local import Local
from gradtx.curvature.operator import hessian_product, jacobian_matrix
from gradtx.linalg import vectors as v
from gradtx.linalg.vectors import Vector, matmul
from gradtx.settings import Leaves


class Restriction(NamedTuple):
    local: Local  # Its gradient and Hessian are the Lagrangian's, within the open directions.
    is_feasible: jax.Array
    has_room: jax.Array  # Some direction is open.
    presses: jax.Array  # The loss would rise on moving off some inequality or bound.


def restricted(
    local: Local, bounds: Any, constraints: Callable[[Leaves], Values] | None, tolerance: float
) -> Restriction:
    """A limit is active if it is nearer than `tolerance`, relative to the parameters' sizes."""
    space, x, gradient = local.space, v.ravel(local.x), v.ravel(local.gradient)
    reach = tolerance * jnp.maximum(abs(x), jnp.minimum(abs(x).max() + (x == 0), 1))
    lower, upper = map(v.ravel, as_vectors(bounds, space)) if bounds else (-jnp.inf, jnp.inf)
    # A constant that never binds stands in for no constraints.
    values_at = constraints or (lambda _: Values(jnp.ones(1), jnp.zeros(1, bool)))
    entries_at = lambda x: [values_at(space.join(x)).entries]
    is_equality = values_at(space.join(local.x)).is_equality
    entries, jacobian = jacobian_matrix(entries_at, local.x)
    slack = matmul(abs(jacobian), reach)
    is_feasible = (abs(Values(entries, is_equality).violations()) <= slack).all()
    is_feasible &= ((x >= lower - reach) & (x <= upper + reach)).all()
    lengths = v.nonzero(jnp.linalg.norm(jacobian, axis=1))
    normals, negligible = jacobian / lengths[:, None], tolerance * norm([gradient])
    at_lower, at_upper = x <= lower + reach, x >= upper - reach

    def forces(is_active: jax.Array, is_held: jax.Array) -> tuple:
        rows = jnp.where(is_active[:, None] & ~is_held, normals, 0)
        inverse = jnp.linalg.pinv(rows)
        multipliers = matmul(gradient, inverse)
        return rows, inverse, multipliers, gradient - matmul(multipliers, normals)

    def release(carry: tuple) -> tuple:
        """Let go of the bounds and the worst inequality that do not hold the point back."""
        is_active, is_held, _ = carry
        *_, multipliers, rest = forces(is_active, is_held)
        candidates = jnp.where(is_active & ~is_equality, multipliers, jnp.inf)
        is_idle = (candidates <= negligible) & (jnp.arange(len(entries)) == candidates.argmin())
        pushes = (at_lower & ((rest > negligible) | at_upper)) | (at_upper & (rest < -negligible))
        still_held = is_held & (pushes | is_idle.any())
        return is_active & ~is_idle, still_held, is_idle.any() | (still_held != is_held).any()

    first = is_equality | (entries <= slack), at_lower | at_upper, jnp.array(True)
    is_active, is_held, _ = while_loop(lambda carry: carry[2], release, first)
    rows, inverse, multipliers, rest = forces(is_active, is_held)

    def project(u: Vector) -> Vector:
        flat = jnp.where(is_held, 0, v.ravel(u))
        return v.unravel(flat - matmul(inverse, matmul(rows, flat)), u)

    weights = jnp.where(is_active, multipliers / lengths, 0)
    bending = hessian_product(lambda x: (weights * entries_at(x)[0]).sum(), local.x)
    within = lambda u: project(v.difference(local.product(project(u)), bending(project(u))))
    # The closed directions get a curvature from inside the open ones' range, so as to add no end.
    has_room = local.n - is_held.sum() - (inverse.T * rows).sum() > 0.5
    probe = project(local.random())
    inner = jnp.where(has_room, v.dot(probe, within(probe)) / v.dot(probe, probe), 1)
    inside = copy.copy(local)
    inside.gradient = v.scaled(has_room, project(v.unravel(rest, local.x)))
    inside.product = lambda u: v.add_scaled(within(u), inner, v.difference(u, project(u)))
    inside.batch_size = 0  # Its Hessian must come from the products.
    presses = (is_active & ~is_equality).any() | (is_held & (lower < upper)).any()
    return Restriction(inside, is_feasible, has_room, presses)
