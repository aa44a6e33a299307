"""Derivatives of a solution, by the implicit function theorem."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gradtx.core.leaves import cast
from gradtx.core.numerics import norm
from gradtx.core.settings import Tree
from gradtx.curvature.operator import hessian_product, jacobian_products, scalar_loss
from gradtx.drivers.result import CONVERGED
from gradtx.drivers.solver import DENSE_LIMIT, Run
from gradtx.linalg import vectors as v
from gradtx.linalg.conjugate_gradient import conjugate_gradient
from gradtx.linalg.vectors import Product, Vector, matmul
from gradtx.second_order.models import dense_hessian, matrix_free
from gradtx.second_order.objective import Point


def differentiable(
    run_from: Callable[..., Run],
    output: Callable[[Vector], Tree],
    reduce: Callable[[Tree], jax.Array],
    start: Vector,
    args: tuple,
    bounds: Any,
    status: jax.Array,
) -> Run:
    """Run a solver on `reduce(output(x))`, with derivatives that do not pass through its loop."""
    # Whatever the function reads, `args` or not, becomes an explicit input.
    traced, shape = jax.make_jaxpr(output, return_shape=True)(start)

    def output_given(data: list, x: Vector) -> Tree:
        return jax.tree.unflatten(
            jax.tree.structure(shape), jax.core.eval_jaxpr(traced.jaxpr, data, *x)
        )

    treedef: Any
    leaves, treedef = jax.tree.flatten(args)
    arrays = [x if isinstance(x, jax.Array) else None for x in leaves]

    @jax.custom_jvp
    def solution(data: list, bounds: Any, start: Vector, arrays: list, status: jax.Array) -> Run:
        args = treedef.unflatten(b if a is None else a for a, b in zip(arrays, leaves, strict=True))
        return run_from(start, lambda x: output_given(data, x), args, bounds, status)

    def tangent(primals: tuple, tangents: tuple) -> tuple[Run, Run]:
        run, (data, bounds, *_) = solution(*primals), primals
        is_zero = lambda t: isinstance(t, jax.custom_derivatives.SymbolicZero)
        moving = [i for i, t in enumerate(tangents[0]) if not is_zero(t)]

        def loss(values: list, x: Vector) -> jax.Array:
            changed = dict(zip(moving, values, strict=True))
            merged = [changed.get(i, old) for i, old in enumerate(data)]
            return cast(scalar_loss(reduce(output_given(merged, x))), run.best.value.dtype)

        shifts = jax.tree.map(
            lambda t: jnp.zeros(t.shape, t.dtype) if is_zero(t) else t, tangents[1]
        )
        values, changes = [data[i] for i in moving], [tangents[0][i] for i in moving]
        moved = _sensitivity(
            loss, values, changes, run.best, run.status == CONVERGED, bounds, shifts
        )
        zeros = jax.tree.map(
            lambda x: jax.custom_derivatives.zero_from_primal(x, symbolic_zeros=True), run
        )
        return run, zeros._replace(best=zeros.best._replace(x=moved[0], value=moved[1]))

    solution.defjvp(tangent, symbolic_zeros=True)
    return solution(list(traced.consts), bounds, start, arrays, status)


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

    def value_and_gradient(inputs: list) -> list:
        value, gradient = jax.value_and_grad(loss, 1)(*inputs)
        return [value, gradient]

    push: Any = jacobian_products(value_and_gradient, [data, x])[1]  # type: ignore[list-item]
    value, gradient = push([changes, held])
    product = hessian_product(lambda y: loss(data, y), x)

    def restricted(u: Vector) -> Vector:
        image = product(v.each(jnp.multiply, u, free))
        return v.each(lambda a, b, f: jnp.where(f, a, b), image, u, free)

    frozen, free = jax.lax.stop_gradient((point, free))
    solve = _solver(
        frozen,
        hessian_product(lambda y: loss(jax.lax.stop_gradient(data), y), frozen.x),
        free,
        converged,
    )
    target = v.each(lambda g, h, f: jnp.where(f, -g, h), gradient, held, free)
    moved = jax.lax.custom_linear_solve(restricted, target, lambda _, b: solve(b), symmetric=True)
    return moved, value * jnp.where(converged, 1, jnp.nan)


def _solver(point: Point, product: Product, free: Vector, converged: jax.Array) -> Product:
    """Solves with the Hessian on the free entries, and passes the others through."""
    eps, n = v.epsilon(*point.x), v.size(point.x)
    if n <= DENSE_LIMIT:
        model: Any = dense_hessian(point, product).model(free)
        regular = model.eigenvalues[0] > 4 * model.floor

        def solve_free(b: Vector) -> tuple[Vector, jax.Array]:
            flat = matmul(model.basis, matmul(v.ravel(b), model.basis) / model.eigenvalues)
            return v.unravel(flat, b), regular
    else:
        model = matrix_free(point, product, 0).model(free)
        exact = lambda u: v.each(jnp.multiply, product(u), free)

        def solve_free(b: Vector) -> tuple[Vector, jax.Array]:
            b = v.each(lambda a, f: jnp.where(f, -a, 0), b, free)
            found = conjugate_gradient(exact, b, eps**0.75, 10 * n, precondition=model.precondition)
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
