"""Quadratic models of the loss, and their minima within a radius."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from gradtx.arrays.loops import while_loop
from gradtx.arrays.numerics import norm
from gradtx.linalg import small
from gradtx.linalg import vectors as v
from gradtx.linalg.conjugate_gradient import conjugate_gradient
from gradtx.linalg.vectors import Product, Vector, matmul
from gradtx.second_order.objective import Point
from gradtx.settings import Scalar


class Proposal(NamedTuple):
    step: Vector
    length: jax.Array
    decrease: jax.Array
    remaining: jax.Array  # The decrease with no radius, or infinity if that is not known.
    curves_down: jax.Array
    solve: Product | None = None  # Applies the inverse of the damped model, if that is cheap.


class Model(Protocol):
    """A quadratic around a point, over the entries that are free to move."""

    def propose(self, radius: jax.Array) -> Proposal:
        """The best step within `radius`. An infinite radius leaves the length to the model."""


class Curvature(NamedTuple):
    """The second derivatives at a point."""

    product: Product
    scale: Vector  # About the root of the diagonal: the unit in which each entry is measured.
    model: Callable[[Vector | None], Model]  # From the 0/1 mask of free entries, if any are not.


class Spectral(NamedTuple):
    """A model that is diagonal in `basis`, after each entry is divided by its `scale`."""

    point: Point
    eigenvalues: jax.Array  # Ascending.
    basis: jax.Array  # Columns are directions in the parameters' own units.
    slopes: jax.Array
    floor: jax.Array  # Eigenvalues below this are rounding error.

    def propose(self, radius: jax.Array) -> Proposal:
        eps, values, slopes = v.epsilon(*self.point.x), self.eigenvalues, self.slopes
        concave = values[0] < -(eps**0.75) * values[-1]
        shifted = jnp.where(concave, values - values[0], abs(values))
        decreases = slopes / jnp.maximum(abs(values), self.floor) * slopes / 2
        # The floor keeps rounding in the slope from causing long steps. A real slope needs them.
        real = decreases > jnp.maximum(decreases.sum() / 2, eps**0.5 * abs(self.point.value))
        least = jnp.minimum(self.floor, abs(slopes) / radius)
        shifted = jnp.maximum(shifted, jnp.where(real & (least > 0), least, self.floor))
        # A negative eigenvalue has no natural step: move some parameter by at least a hundredth.
        nudge = 0.01 / abs(self.basis[:, 0] / jnp.maximum(abs(v.ravel(self.point.x)), 1)).max()
        radius = jnp.where(jnp.isinf(radius) & concave, jnp.maximum(norm([slopes]), nudge), radius)

        def shorten(carry: tuple) -> tuple:
            # Newton's method on 1 / length, which rises to the root without passing it.
            damping, step, length, count = carry
            damping += (length / radius - 1) / ((step / length) ** 2 / (shifted + damping)).sum()
            step = -slopes / (shifted + damping)
            return damping, step, norm([step]), count + 1

        newton = -slopes / shifted
        start = jnp.zeros_like(radius), newton, norm([newton]), 0
        too_long = lambda carry: (carry[2] > 1.05 * radius) & (carry[3] < 30)
        damping, step, length, _ = while_loop(too_long, shorten, start)

        def solve(b: Vector) -> Vector:
            along = matmul(v.ravel(b), self.basis) / (shifted + damping)
            return v.unravel(matmul(self.basis, along), b)

        # Negative curvature takes what is left of the radius: on a saddle, all of it.
        spare = jnp.where(concave, radius * jnp.sqrt(jnp.maximum(1 - (length / radius) ** 2, 0)), 0)
        step = step.at[0].set(jnp.copysign(jnp.hypot(step[0], spare), step[0]))
        return Proposal(
            v.unravel(matmul(self.basis, step), self.point.x),
            jnp.hypot(length, spare),
            -(step * (slopes + values * step / 2)).sum(),
            decreases.sum(),
            values[0] < -(eps**0.5) * values[-1],
            solve,
        )


def _usable_scale(scale: jax.Array, x: jax.Array, gradient: jax.Array) -> jax.Array:
    """Where there is no curvature, the scale at which the slope would matter."""
    return v.nonzero(scale, v.nonzero(jnp.sqrt(abs(gradient)) / jnp.sqrt(jnp.maximum(abs(x), 1))))


def _on_free_entries(vectors: jax.Array, free: Vector | None) -> jax.Array:
    """Unit vectors without their held entries. Of one that has no others, only rounding is left."""
    if free is None:
        return vectors
    vectors = jnp.where(v.ravel(free)[:, None], vectors, 0)
    return jnp.where((vectors**2).sum(axis=0) > v.epsilon(vectors), vectors, 0)


def dense_hessian(point: Point, hessian: jax.Array, unscaled: Any = False) -> Curvature:
    """Scales the Hessian to a unit diagonal, so that badly scaled problems resolve in float32."""
    gradient = v.ravel(point.gradient)
    # An entry with no finite curvature, such as that of |x|**1.5 at 0, is treated as having none.
    hessian = jnp.where(jnp.isfinite(hessian), hessian, 0)
    hessian = hessian / 2 + hessian.T / 2
    scale = _usable_scale(jnp.sqrt(abs(jnp.diag(hessian))), v.ravel(point.x), gradient)
    # A tiny diagonal entry must not blow up the rest of its row.
    scale *= jnp.sqrt(jnp.maximum(abs(hessian / scale / scale[:, None]).max(axis=1), 1))
    scale = jnp.where(unscaled, 1, scale)

    def model(free: Vector | None) -> Model:
        weight = 1 / scale if free is None else v.ravel(free) / scale
        # A held entry's eigenvalue is not 1, or its vector would mix with those of free entries.
        matrix = hessian * weight * weight[:, None] + jnp.diag(jnp.where(weight == 0, 0.73, 0))
        values, vectors = small.eigh(matrix)
        basis = _on_free_entries(vectors, free) / scale[:, None]
        floor = v.epsilon(*point.x) * jnp.maximum(abs(values).max(), 1)
        slopes = matmul(jnp.where(weight == 0, 0, gradient), basis)
        return Spectral(point, values, basis, slopes, floor)

    def multiply(u: Vector) -> Vector:
        return v.unravel(matmul(hessian, v.ravel(u)), u)

    return Curvature(multiply, v.unravel(scale, point.x), model)


def dense_jacobian(
    point: Point, factor: jax.Array, target: jax.Array, scale: jax.Array
) -> Curvature:
    """The model of `|factor @ step + target|² / 2`. Forming `JᵀJ` would lose half the digits."""
    factor = factor / scale

    def model(free: Vector | None) -> Model:
        mask = jnp.ones_like(scale) if free is None else v.ravel(free)
        left, singular, right = small.svd(factor * mask)
        floor = (4 * v.epsilon(*point.x)) ** 2 * jnp.maximum(singular[-1], 1) ** 2
        slopes = jnp.where(singular**2 > floor, singular * matmul(target, left), 0)
        basis = _on_free_entries(right, free) / scale[:, None]
        return Spectral(point, singular**2, basis, slopes, floor)

    def multiply(u: Vector) -> Vector:
        return v.unravel(scale * matmul(matmul(factor, scale * v.ravel(u)), factor), u)

    return Curvature(multiply, v.unravel(scale, point.x), model)


class Krylov(NamedTuple):
    """A model known only by its products."""

    product: Product
    gradient: Vector
    precondition: Product
    tolerance: Scalar
    arbitrary: Vector  # A gradient with no pattern, in the entries' own units.

    def propose(self, radius: jax.Array) -> Proposal:
        limit = min(2 * v.size(self.gradient) + 10, 2000)
        found = conjugate_gradient(
            self.product, self.gradient, self.tolerance, limit, radius, self.precondition
        )
        remaining = jnp.where(found.interior, found.decrease, jnp.inf)
        return Proposal(found.step, found.length, found.decrease, remaining, found.curves_down)

    def least_curvature(self) -> Vector:
        # Solving for an arbitrary vector brings out the least curvature, and stops at any below 0.
        limit = min(2 * v.size(self.gradient) + 10, 2000)
        found = conjugate_gradient(
            self.product, self.arbitrary, 1e-4, limit, jnp.inf, self.precondition
        )
        return v.select(found.interior, found.step, found.direction)


def matrix_free(
    point: Point, product: Product, tolerance: Scalar, precondition: Product | None = None
) -> Curvature:
    """With no preconditioner, it estimates one that evens out badly scaled entries."""
    scale, eps = v.each(jnp.ones_like, point.x), v.epsilon(*point.x)
    multiply = product
    if precondition is None:
        scale = equilibrate(point, product)

        def multiply(u: Vector) -> Vector:
            # Rounding must not pass for negative curvature in a singular Hessian.
            return v.each(lambda hu, a, d: hu + 16 * eps * d * (d * a), product(u), u, scale)

    inverse = precondition or (lambda r: v.each(lambda a, d: a / d / d, r, scale))

    def model(free: Vector | None) -> Model:
        keep = lambda u: v.masked(u, free)
        return Krylov(
            lambda u: keep(multiply(u)),
            keep(point.gradient),
            lambda r: keep(inverse(keep(r))),
            tolerance,
            keep(v.each(jnp.multiply, v.pseudorandom(scale), scale)),
        )

    return Curvature(product, scale, model)


def equilibrate(point: Point, product: Product, rounds: int = 4, probes: int = 4) -> Vector:
    """Ruiz's iteration, which gives all rows the same norm, on sampled norms."""

    def improve(index: jax.Array, scale: Vector) -> Vector:
        def sample(probe: jax.Array, total: Vector) -> Vector:
            signs = v.each(jnp.sign, v.pseudorandom(scale, index * probes + probe))
            image = product(v.each(jnp.divide, signs, scale))
            return v.each(lambda t, hu, d: t + abs(hu / d) / probes, total, image, scale)

        rows = jax.lax.fori_loop(0, probes, sample, v.zeros_like(scale))
        return v.each(lambda d, r: d * jnp.sqrt(jnp.where(r > 0, r, 1)), scale, rows)

    scale = jax.lax.fori_loop(0, rounds, improve, v.each(jnp.ones_like, point.x))
    # Sampling noise would spread a clustered spectrum, so each entry gives up a factor of 2.
    typical = jnp.exp(sum(jnp.log(d).sum() for d in scale) / v.size(scale))
    return v.each(lambda d: d / jnp.clip(d / typical, 1 / 2, 2), scale)
