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
from gradtx.curvature.operator import by_differences, has_forward_hessian, hessian_product
from gradtx.linalg import vectors as v
from gradtx.linalg.conjugate_gradient import conjugate_gradient
from gradtx.linalg.systems import dense_inverse, krylov_solve
from gradtx.linalg.vectors import Product, Vector, matmul
from gradtx.second_order.models import dense_hessian, matrix_free
from gradtx.second_order.objective import Domain, Point
from gradtx.solvers.geometry import DENSE_HESSIAN, DENSE_JACOBIAN
from gradtx.solvers.record import Run
from gradtx.solvers.result import CONVERGED
from gradtx.staging.compiling import partition

type Solve = Callable[[Vector], tuple[Vector, jax.Array]]  # And whether the matrix is regular.


class Inputs(NamedTuple):
    """All that a solution depends on."""

    fun: Callable
    method: Rule | None  # Its numbers, such as a penalty's strength, can have derivatives too.
    bounds: Any
    start: Vector
    args: tuple
    status: jax.Array
    steps: jax.Array


class Change(NamedTuple):
    """The arrays among the inputs that are being differentiated."""

    values: list
    tangents: list
    given: Callable[[list], Inputs]  # All the inputs, with other values for those.

    @property
    def inputs(self) -> Inputs:
        return self.given(self.values)


class Moves(NamedTuple):
    """The tangents of a solution."""

    x: Vector
    value: jax.Array
    multipliers: jax.Array | None = None


def differentiable(
    solve: Callable[[Inputs], Run], sensitivity: Callable[[Run, Change], Moves], inputs: Inputs
) -> Run:
    """`solve(inputs)`, with derivatives that do not pass through its loop."""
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

        change = Change([arrays[i] for i in moving], [tangents[i] for i in moving], given)
        x, value, multipliers = sensitivity(run, change)
        zeros = jax.tree.map(lambda a: zero_from_primal(a, symbolic_zeros=True), run)
        best = zeros.best._replace(x=x, value=value)
        return run, zeros._replace(best=best, multipliers=multipliers)

    solution.defjvp(tangent, symbolic_zeros=True)
    return solution(*leaves)


def of_stationary_point(
    smooth_loss: Callable[[Inputs, Vector], jax.Array],
    bounds_in: Callable[[Inputs], Any],
    point: Point,
    status: jax.Array,
    change: Change,
    is_minimum: bool = True,
) -> Moves:
    """How the point and its loss move with the inputs. NaN if that is unknown."""
    data, changes, given = change
    loss = lambda values, x: cast(smooth_loss(given(values), x), point.value.dtype)
    bounds, shifts = jax.jvp(lambda values: bounds_in(given(values)), [data], [changes])
    converged = status == CONVERGED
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

    def restricted(product: Product, u: Vector) -> Vector:
        image = product(v.each(jnp.multiply, u, free))
        return v.each(lambda a, b, f: jnp.where(f, a, b), image, u, free)

    frozen, free = jax.lax.stop_gradient((point, free))
    if is_minimum:
        solve_free = _definite_solver(frozen, multiply_frozen, free)
    else:
        solve_free = _indefinite_solver(functools.partial(restricted, multiply_frozen), frozen.x)

    def solve(_: Product, b: Vector) -> Vector:
        solution, regular = solve_free(b)
        # Nothing asked, as when only the loss is differentiated, is no reason to fail.
        asked = norm(b) != 0
        known = converged & regular | ~asked
        solution = v.each(lambda s, a, f: jnp.where(f * asked, s, a), solution, b, free)
        return v.each(lambda s: jnp.where(known, s, jnp.nan), solution)

    target = v.each(lambda g, h, f: jnp.where(f, -g, h), gradient, held, free)
    product = functools.partial(restricted, multiply)
    moved = jax.lax.custom_linear_solve(product, target, solve, symmetric=True)
    return Moves(moved, value * jnp.where(converged, 1, jnp.nan))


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


def _indefinite_solver(product: Product, like: Vector) -> Solve:
    if v.size(like) > DENSE_JACOBIAN:
        return lambda b: (krylov_solve(product, product, b), jnp.array(True))
    inverse = dense_inverse(v.dense(product, like), like)
    return lambda b: (inverse(b), jnp.array(True))


def _definite_solver(point: Point, product: Product, free: Vector) -> Solve:
    """With the Hessian on the free entries."""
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

    return solve_free
