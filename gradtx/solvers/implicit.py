"""Derivatives of a solution, by the implicit function theorem."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from gradtx.arrays.dtypes import cast
from gradtx.arrays.numerics import norm
from gradtx.core.rule import Rule
from gradtx.curvature.operator import Loss, by_differences, has_forward_hessian, hessian_product
from gradtx.linalg import vectors as v
from gradtx.linalg.conjugate_gradient import conjugate_gradient
from gradtx.linalg.vectors import Product, Vector, matmul
from gradtx.second_order.models import dense_hessian, matrix_free
from gradtx.second_order.objective import Domain, Point
from gradtx.solvers.geometry import DENSE_HESSIAN
from gradtx.solvers.record import Run
from gradtx.solvers.result import CONVERGED
from gradtx.staging.compiling import partition


class Inputs(NamedTuple):
    """All that a solution depends on."""

    fun: Callable
    method: Rule | None  # Its numbers, such as a penalty's strength, can have derivatives too.
    bounds: Any
    start: Vector
    args: tuple
    status: jax.Array


def differentiable(
    solve: Callable[[Inputs], Run],
    loss_near: Callable[[Run, Inputs], Loss],
    inputs: Inputs,
    holds_bounds: bool,
) -> Run:
    """`solve(inputs)`, with derivatives that do not pass through its loop.

    `loss_near` gives a smooth loss that has a minimum where the run ended: within the bounds if
    `holds_bounds`, and otherwise with no constraint.
    """
    static, leaves, floats = partition(inputs)

    @jax.custom_jvp
    def solution(*arrays: jax.Array) -> Run:
        return solve(static.fill(arrays, floats))

    def tangent(arrays: tuple, tangents: tuple) -> tuple[Run, Run]:
        run = solution(*arrays)
        moving = [i for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)]

        def given(values: list) -> Inputs:
            changed = dict(zip(moving, values, strict=True))
            return static.fill((changed.get(i, old) for i, old in enumerate(arrays)), floats)

        def loss(values: list, x: Vector) -> jax.Array:
            near = loss_near(jax.lax.stop_gradient(run), given(values))
            return cast(near(x), run.best.value.dtype)

        values, changes = [arrays[i] for i in moving], [tangents[i] for i in moving]
        bounds = shifts = None
        if holds_bounds:
            bounds, shifts = jax.jvp(lambda values: given(values).bounds, [values], [changes])
        converged = run.status == CONVERGED
        x, value = _sensitivity(loss, values, changes, run.best, converged, bounds, shifts)
        zeros = jax.tree.map(lambda a: zero_from_primal(a, symbolic_zeros=True), run)
        return run, zeros._replace(best=zeros.best._replace(x=x, value=value))

    solution.defjvp(tangent, symbolic_zeros=True)
    return solution(*leaves)


def _sensitivity(
    loss: Callable[[list, Vector], jax.Array],
    data: list,
    changes: list,
    point: Point,
    converged: jax.Array,
    bounds: Any,
    shifts: Any,
) -> tuple[Vector, jax.Array]:
    """How the solution and its loss move with the data and the bounds. NaN if that is unknown."""
    x = point.x
    free, held = v.each(jnp.ones_like, x), v.zeros_like(x)
    if bounds:
        at_lower = v.each(
            lambda a, lo, hi, g: (a <= lo) & ((g >= 0) | (a < hi)), x, *bounds, point.gradient
        )
        at_upper = v.each(lambda a, hi, low: (a >= hi) * (1 - low), x, bounds[1], at_lower)
        free = v.each(lambda a, b: 1 - a - b, at_lower, at_upper)
        held = v.each(
            lambda a, da, b, db: a * da + b * db, at_lower, shifts[0], at_upper, shifts[1]
        )

    project = Domain(bounds, v.epsilon(*x), v.dtype_of(x)).project
    push, multiply, multiply_frozen = _second_derivatives(loss, data, x, project)
    value, gradient = push(changes, held)

    def restricted(u: Vector) -> Vector:
        image = multiply(v.each(jnp.multiply, u, free))
        return v.each(lambda a, b, f: jnp.where(f, a, b), image, u, free)

    frozen, free = jax.lax.stop_gradient((point, free))
    solve = _solver(frozen, multiply_frozen, free, converged)
    target = v.each(lambda g, h, f: jnp.where(f, -g, h), gradient, held, free)
    moved = jax.lax.custom_linear_solve(restricted, target, lambda _, b: solve(b), symmetric=True)
    return moved, value * jnp.where(converged, 1, jnp.nan)


def _second_derivatives(
    loss: Callable[[list, Vector], jax.Array], data: list, x: Vector, project: Product
) -> tuple[Callable, Product, Product]:
    """The derivative of the loss and its gradient by the data and `x`, and the Hessian's product.

    The last is that product again, with no derivatives of its own.
    """
    count = len(data)
    joint = jax.jit(lambda both: loss(both[:count], both[count:]))
    if has_forward_hessian(joint, [*data, *x]):
        linear = jax.linearize(jax.value_and_grad(loss, 1), data, x)[1]
        still, point = jax.lax.stop_gradient((data, x))
        frozen = hessian_product(lambda y: loss(still, y), point)
        return linear, hessian_product(lambda y: loss(data, y), x), frozen

    # Each row has the change in the whole gradient along one parameter.
    slopes = jax.jit(lambda x: [v.ravel(jax.grad(joint)([*data, *x]))])
    rows = v.dense(by_differences(slopes, x, project), x)
    hessian = rows[:, -len(rows) :] / 2 + rows[:, -len(rows) :].T / 2
    times = lambda matrix, u: v.unravel(matmul(matrix, v.ravel(u)), x)

    def push(changes: list, moved: Vector) -> tuple[jax.Array, Vector]:
        both = [*changes, *moved]
        return cast(matmul(slopes(x)[0], v.ravel(both)), v.dtype_of(x)), times(rows, both)

    frozen = functools.partial(times, jax.lax.stop_gradient(hessian))
    return push, functools.partial(times, hessian), frozen


def _solver(point: Point, product: Product, free: Vector, converged: jax.Array) -> Product:
    """Solves with the Hessian on the free entries, and passes the others through."""
    eps, n = v.epsilon(*point.x), v.size(point.x)
    if n <= DENSE_HESSIAN:
        model: Any = dense_hessian(point, v.dense(product, point.x)).model(free)
        regular = model.eigenvalues[0] > 4 * model.floor

        def solve_free(b: Vector) -> tuple[Vector, jax.Array]:
            flat = matmul(model.basis, matmul(v.ravel(b), model.basis) / model.eigenvalues)
            return v.unravel(flat, b), regular
    else:
        model = matrix_free(point, product, 0).model(free)
        exact = lambda u: v.each(jnp.multiply, product(u), free)

        def solve_free(b: Vector) -> tuple[Vector, jax.Array]:
            b = v.each(lambda a, f: jnp.where(f, -a, 0), b, free)
            tolerance = max(eps**0.75, 1e-10)
            found = conjugate_gradient(exact, b, tolerance, 10 * n, jnp.inf, model.precondition)
            # A step this long for its decrease has gone along a direction with no curvature.
            return found.step, found.converged & (found.decrease >= 4 * eps * found.length**2)

    def solve(b: Vector) -> Vector:
        solution, regular = solve_free(b)
        # Nothing asked, as when only the loss is differentiated, is no reason to fail.
        asked = norm(b) != 0
        known = converged & regular | ~asked
        solution = v.each(lambda s, a, f: jnp.where(f * asked, s, a), solution, b, free)
        return v.each(lambda s: jnp.where(known, s, jnp.nan), solution)

    return solve
