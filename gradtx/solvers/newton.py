"""Quick ways to a root, which prove nothing: an iteration, and damped Newton steps."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradtx.arrays.dtypes import cast
from gradtx.arrays.loops import while_loop
from gradtx.arrays.numerics import norm
from gradtx.core.optimizer import Optimizer
from gradtx.curvature.operator import jacobian_matrix, jacobian_products
from gradtx.linalg import vectors as v
from gradtx.linalg.systems import bicgstab, dense_inverse
from gradtx.linalg.vectors import Space, Vector
from gradtx.second_order.objective import Domain
from gradtx.solvers.geometry import DENSE_JACOBIAN
from gradtx.solvers.tolerance import sizes_at

_PATIENCE = 20
_MOST_NEWTON_STEPS, _MOST_JUMPS, _SHORTEST = 200, 8, 2.0**-10


class Reached(NamedTuple):
    x: Vector
    steps: jax.Array
    evaluations: jax.Array


def iterate(
    fn: Callable[[Vector], Vector], method: Optimizer, space: Space, domain: Domain, limit: Any
) -> Reached:
    """Let `method` change the steps `fn(x)`, until they stop shrinking. Gives the best point."""

    def step(carry: tuple) -> tuple:
        x, state, best, least, idle, steps = carry
        residual = fn(x)
        size = norm(residual)
        idle = jnp.where(size < 0.99 * least, 0, idle + 1)
        best, least = v.select(size < least, (x, size), (best, least))
        is_settled = size <= 2 * domain.eps * norm(x)
        updates, state = method.update(space.tree(residual), state, space.tree(x))
        x = domain.move(x, space.vector(updates, "the method's update"))
        idle = jnp.where(is_settled | ~jnp.isfinite(size), _PATIENCE, idle)
        return x, state, best, least, idle, steps + 1

    x, zero = domain.project(space.point), jnp.int32(0)
    state = jax.tree.map(lambda a: cast(a, a.dtype), method.init(space.tree(x)))
    going = lambda carry: (carry[4] < _PATIENCE) & (carry[5] < limit)
    end = while_loop(going, step, (x, state, x, jnp.full((), jnp.inf, domain.dtype), zero, zero))
    return Reached(end[2], end[5], end[5])


def newton(fn: Callable[[Vector], Vector], domain: Domain, start: Vector, limit: Any) -> Reached:
    """For as many equations as unknowns. Each step is halved until the point is nearer a root."""
    flat = jax.jit(lambda x: v.unravel(v.ravel(fn(x)), x))
    is_dense = v.size(start) <= DENSE_JACOBIAN

    def step(carry: tuple) -> tuple:
        (x, steps, evaluations), jumps, _ = carry
        units = sizes_at(x, start)
        if is_dense:
            values, jacobian = jacobian_matrix(flat, x)
            residual, inverse = v.unravel(values, x), dense_inverse(jacobian, x)
            direction = inverse(residual)
            # Deuflhard's measure, the length of Newton's step, ignores the equations' units.
            distance = lambda residual: norm(v.each(jnp.divide, inverse(residual), units))
        else:
            residual, push, _ = jacobian_products(flat, x)
            direction, distance = bicgstab(push, residual, 1e-3), norm
        before, length = distance(residual), v.peak(v.each(jnp.divide, direction, units))
        # Near a root only rounding can spoil a whole step.
        shortest = jnp.where(length > domain.eps**0.5, _SHORTEST, 1)

        def halve(carry: tuple) -> tuple:
            share, _, _, count = carry
            trial = domain.move(x, v.scaled(-share, direction))
            return share / 2, trial, distance(flat(trial)) < (1 - share / 4) * before, count + 1

        first = jnp.ones_like(before), x, jnp.array(False), evaluations + 1
        going = lambda carry: ~carry[2] & (carry[0] >= shortest) & (length > 0)
        _, trial, is_nearer, evaluations = while_loop(going, halve, first)
        # A whole step gets past a singular Jacobian, and mends a tiny entry that `distance` misses.
        is_settled = v.everywhere(lambda d, a: ~(abs(d) > domain.eps**0.5 * abs(a)), direction, x)
        is_jump = ~is_nearer & ~is_settled & (jumps < _MOST_JUMPS) & is_dense
        whole = domain.move(x, v.scaled(-1, direction))
        new = v.select(is_jump, whole, v.select(is_nearer, trial, x))
        has_moved = (is_nearer | is_jump) & ~v.equal(new, x)
        return Reached(new, steps + has_moved, evaluations), jumps + is_jump, has_moved

    zero, limit = jnp.int32(0), jnp.minimum(limit, _MOST_NEWTON_STEPS)
    going = lambda carry: carry[2] & (carry[0].steps < limit)
    return while_loop(going, step, (Reached(start, zero, zero), zero, jnp.array(True)))[0]
