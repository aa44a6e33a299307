"""Steihaug's truncated conjugate gradients."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from gradtx.arrays.loops import while_loop
from gradtx.arrays.numerics import norm
from gradtx.linalg import vectors as v
from gradtx.linalg.vectors import Product, Vector
from gradtx.settings import Scalar


class Solution(NamedTuple):
    step: Vector
    length: jax.Array  # In the preconditioner's norm.
    decrease: jax.Array  # Of the quadratic.
    interior: jax.Array  # Neither the radius nor negative curvature cut the iteration short.
    curves_down: jax.Array
    converged: jax.Array
    direction: Vector  # The last one that was followed.


class _Iterate(NamedTuple):
    solution: Solution
    residual: Vector
    direction: Vector
    size: jax.Array  # residual · preconditioned residual
    overlap: jax.Array  # step · direction, in the preconditioner's norm
    reach: jax.Array  # direction · direction, likewise
    steps: jax.Array


def conjugate_gradient(
    product: Product,
    gradient: Vector,
    tolerance: Scalar,
    max_steps: int,
    radius: Scalar = jnp.inf,
    precondition: Product = lambda r: r,
) -> Solution:
    """Minimize `gradient · s + s · product(s) / 2` over steps no longer than `radius`.

    The iteration ends when the residual has shrunk by `tolerance`. Negative curvature is followed
    to the radius or, if that is infinite, as far as its magnitude suggests.
    """
    # In these units the residual starts at size 1, so no square leaves the dtype's range.
    unit = v.nonzero(norm(gradient))
    residual = v.scaled(-1 / unit, gradient)
    direction = precondition(residual)
    rescale = v.nonzero(jnp.sqrt(v.dot(residual, direction)))
    residual, direction = v.scaled(1 / rescale, residual), v.scaled(1 / rescale, direction)
    unit = unit * rescale
    limit = radius / unit

    def unfinished(it: _Iterate) -> jax.Array:
        return it.solution.interior & (it.size > tolerance**2) & (it.steps < max_steps)

    def advance(it: _Iterate) -> _Iterate:
        image, length = product(it.direction), it.solution.length
        curvature = v.dot(it.direction, image)
        stride, width = it.size / abs(curvature), jnp.sqrt(it.reach)
        along = it.overlap / width
        inside = jnp.maximum(1 - (length / limit) ** 2 + (along / limit) ** 2, 0)
        to_edge = (limit * jnp.sqrt(inside) - along) / width
        interior = (curvature > 0) & (stride < to_edge)
        unbounded = jnp.where(jnp.isfinite(stride), stride, 1 / (unit * width))
        stride = jnp.where(interior, stride, jnp.where(jnp.isinf(limit), unbounded, to_edge))

        residual = v.add_scaled(it.residual, -stride, image)
        preconditioned = precondition(residual)
        size = v.dot(residual, preconditioned)
        beta = size / it.size
        solution = Solution(
            v.add_scaled(it.solution.step, stride, it.direction),
            jnp.hypot(
                along + stride * width, jnp.sqrt(abs(length - along)) * jnp.sqrt(length + along)
            ),
            it.solution.decrease + stride * (it.size - stride * curvature / 2),
            interior,
            curvature < 0,
            interior & (size <= tolerance**2),
            it.direction,
        )
        direction = v.add_scaled(preconditioned, beta, it.direction)
        overlap, reach = beta * (it.overlap + stride * it.reach), size + beta**2 * it.reach
        return _Iterate(solution, residual, direction, size, overlap, reach, it.steps + 1)

    size, zero = v.dot(residual, direction), jnp.zeros_like(unit)
    start = Solution(
        v.zeros_like(gradient), zero, zero, jnp.array(True), jnp.array(False), size == 0, direction
    )
    first = _Iterate(start, residual, direction, size, zero, size, jnp.int32(0))
    end = while_loop(unfinished, advance, first).solution
    return end._replace(
        step=v.scaled(unit, end.step), length=unit * end.length, decrease=unit * end.decrease * unit
    )
