"""The three forms of curvature that a solver works with: a Hessian, a Jacobian, or products."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from gradtx.arrays.dtypes import cast
from gradtx.arrays.numerics import norm
from gradtx.curvature.operator import (
    Loss,
    hessian_at,
    hessian_product_or_estimate,
    jacobian_matrix,
    jacobian_products,
)
from gradtx.linalg import vectors as v
from gradtx.linalg.vectors import Product, Vector, matmul
from gradtx.second_order.models import (
    Curvature,
    Proposal,
    dense_hessian,
    dense_jacobian,
    matrix_free,
)
from gradtx.second_order.objective import Domain, Point
from gradtx.staging.jaxprs import footprint

DENSE_HESSIAN, DENSE_JACOBIAN, JACOBIAN_ENTRIES = 500, 1_000, 30_000_000
FEW_PARAMETERS = 20  # With more, quasi-Newton steps save enough Hessians to be worth it.
_PROBE_MEMORY = 2**27  # Bytes.
_PROBED_IN_TURN = 8  # Parameters.


class Sample(NamedTuple):
    point: Point
    rounding: jax.Array  # The error that rounding the parameters alone would put in the loss.
    matrix: Any


class Axes(NamedTuple):
    """The principal axes of a quadratic model, on flat arrays."""

    directions: jax.Array  # One in each column, of length 1 once it is multiplied by `scale`.
    curvatures: jax.Array
    resolved: jax.Array  # Whether the curvature stands clear of rounding.
    scale: jax.Array  # How much each parameter matters, or 0 if it does not.


def column_norms(matrix: jax.Array) -> jax.Array:
    return jax.vmap(lambda column: norm([column]), 1)(matrix)


def half_sum_of_squares(residuals: Vector) -> jax.Array:
    return v.dot(residuals, residuals) / 2


@dataclasses.dataclass(frozen=True)
class Geometry:
    """How a solver sees the user's function, which only `evaluate` and `probe` are given."""

    eps: float
    shape: tuple[int, ...]  # Of a sample's matrix.

    squares = False
    is_dense = True
    # For each attempt, as a share of the parameters' length.
    first_radii: ClassVar[tuple[float, ...]] = 0.1, jnp.inf, 0.01

    def domain(self, bounds: Any, x: Vector) -> Domain:
        return Domain(bounds, self.eps, v.dtype_of(x))

    def loss(self, fun: Callable) -> Loss:
        reduce = half_sum_of_squares if self.squares else lambda value: value
        return lambda x: cast(reduce(fun(x)), v.dtype_of(x))

    def evaluate(self, fun: Callable, bounds: Any, x: Vector) -> tuple[Point, Any]:
        """The loss and its derivatives, with no further work: this is compiled for each `fun`."""
        raise NotImplementedError

    def sample(self, point: Point, matrix: Any) -> Sample:
        return Sample(point, self.domain(None, point.x).resolution(point.value), matrix)

    def is_stationary(self, sample: Sample, bounds: Any) -> jax.Array:
        """Exactly, and not only by underflow, as far as the sample shows."""
        return v.peak(self.domain(bounds, sample.point.x).projected_gradient(sample.point)) == 0

    def needs_no_check(self, decrease: jax.Array, rounding: jax.Array) -> jax.Array | bool:
        """Whether to stop after a Newton step of this `decrease`, and not work out the next."""
        return False

    def probe(self, fun: Callable, like: Vector, points: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The loss and its gradient at each row of `points`."""
        at = jax.jit(jax.value_and_grad(lambda flat: self.loss(fun)(v.unravel(flat, like))))
        most = max(_PROBE_MEMORY // max(footprint(jax.make_jaxpr(at)(points[0])), 1), 1)
        if v.size(like) <= _PROBED_IN_TURN:  # Under `vmap`, the batch then stays in the cache.
            most = 1
        if most >= len(points):
            return jax.vmap(at)(points)
        size = next(size for size in range(most, 0, -1) if len(points) % size == 0)
        return jax.lax.map(at, points, batch_size=size if size > 1 else None)

    def curvature(
        self, sample: Sample, bounds: Any, largest: Any, is_round: Any
    ) -> tuple[Curvature, Any]:
        """The model to step by, and what it remembers of the run, which starts as zeros.

        If `is_round`, its trust region is a ball in the parameters' own units.
        """
        raise NotImplementedError

    def axes(self, sample: Sample, bounds: Any, last: Proposal | None = None) -> Axes:
        """`last` is the descent's last proposal from this sample, if there was a descent."""
        raise NotImplementedError


class Hessian(Geometry):
    def evaluate(self, fun: Callable, bounds: Any, x: Vector) -> tuple[Point, Any]:
        value, gradient, hessian = hessian_at(self.loss(fun), x, self.domain(bounds, x).project)
        return Point(x, value, [gradient]), hessian

    def sample(self, point: Point, matrix: Any) -> Sample:
        errors = jnp.sqrt(abs(jnp.diag(matrix))) * point.x[0] * self.eps / 2
        rounding = jnp.nan_to_num(errors**2, posinf=0).sum()
        return Sample(point, super().sample(point, matrix).rounding + rounding, matrix)

    def curvature(
        self, sample: Sample, bounds: Any, largest: Any, is_round: Any
    ) -> tuple[Curvature, Any]:
        return dense_hessian(sample.point, sample.matrix, is_round), largest

    def axes(self, sample: Sample, bounds: Any, last: Proposal | None = None) -> Axes:
        curvature = dense_hessian(sample.point, sample.matrix)
        model: Any = curvature.model(self.domain(bounds, sample.point.x).free_entries(sample.point))
        scale = jnp.where(jnp.diag(sample.matrix) == 0, 0, curvature.scale[0])
        return Axes(
            model.basis, model.eigenvalues, abs(model.eigenvalues) > 100 * model.floor, scale
        )


class Jacobian(Geometry):
    """A sample has the Jacobian with the residuals as one more column, or its triangular factor."""

    squares = True
    first_radii = 0.3, jnp.inf, 1.0

    def evaluate(self, fun: Callable, bounds: Any, x: Vector) -> tuple[Point, Any]:
        residuals, jacobian = jacobian_matrix(fun, x)
        point = Point(x, half_sum_of_squares([residuals]), [matmul(residuals, jacobian)])
        return point, (jacobian, residuals)

    def sample(self, point: Point, matrix: Any) -> Sample:
        jacobian, residuals = matrix
        errors = self.eps / 2 * matmul(abs(jacobian), abs(point.x[0]))
        rounding = norm([errors * residuals]) + half_sum_of_squares([errors])
        matrix = jnp.column_stack([jacobian, residuals])
        if len(residuals) >= matrix.shape[1]:
            matrix = jnp.linalg.qr(matrix, mode="r")[:-1]
        return Sample(point, super().sample(point, matrix).rounding + rounding, matrix)

    def is_stationary(self, sample: Sample, bounds: Any) -> jax.Array:
        return ~sample.matrix[:, -1].any()

    @staticmethod
    def _parts(sample: Sample) -> tuple[jax.Array, jax.Array, jax.Array]:
        matrix = jnp.where(jnp.isfinite(sample.matrix), sample.matrix, 0)
        factor = matrix[:, :-1]
        return factor, matrix[:, -1], column_norms(factor)

    def curvature(
        self, sample: Sample, bounds: Any, largest: Any, is_round: Any
    ) -> tuple[Curvature, Any]:
        # A parameter with little effect must not be free to run off to where it has none. So take
        # the largest column norms so far, as Moré does, and lean them toward a limit on each
        # parameter's relative change.
        factor, target, norms = self._parts(sample)
        effect, size = largest = jnp.fmax(largest, jnp.stack([norms, abs(sample.point.x[0])]))
        weakness = jnp.nan_to_num((norms * size).max() / (effect * size), nan=1, posinf=1)
        scale = v.nonzero(effect * jnp.clip(jnp.sqrt(weakness), 1, 100))
        return dense_jacobian(sample.point, factor, target, jnp.where(is_round, 1, scale)), largest

    def axes(self, sample: Sample, bounds: Any, last: Proposal | None = None) -> Axes:
        factor, target, norms = self._parts(sample)
        missing = len(norms) - len(target) if len(norms) <= DENSE_HESSIAN else 0
        factor, target = jnp.pad(factor, ((0, missing), (0, 0))), jnp.pad(target, (0, missing))
        free = self.domain(bounds, sample.point.x).free_entries(sample.point)
        model: Any = dense_jacobian(sample.point, factor, target, v.nonzero(norms)).model(free)
        return Axes(model.basis, model.eigenvalues, model.eigenvalues > model.floor, norms)


@dataclasses.dataclass(frozen=True)
class Products(Geometry):
    """For many parameters. Its steps need the function too, so they are compiled together."""

    fun: Callable
    squares: bool  # type: ignore[misc]

    is_dense = False
    first_radii = (jnp.inf,)

    def evaluate(self, fun: Callable, bounds: Any, x: Vector) -> tuple[Point, Any]:
        return Point(x, *jax.value_and_grad(self.loss(fun))(x)), None

    def needs_no_check(self, decrease: jax.Array, rounding: jax.Array) -> jax.Array | bool:
        # A solve is dear, and leaves 1e-8 of the decrease. Gauss-Newton steps leave far more.
        return not self.squares and decrease <= rounding / self.eps**0.25

    def _product(self, x: Vector, bounds: Any) -> Product:
        if self.squares:
            _, push, pull = jacobian_products(self.fun, x)
            return lambda u: pull(push(u))
        return hessian_product_or_estimate(self.loss(self.fun), x, self.domain(bounds, x).project)

    def curvature(
        self, sample: Sample, bounds: Any, largest: Any, is_round: Any
    ) -> tuple[Curvature, Any]:
        product = self._product(sample.point.x, bounds)
        return matrix_free(sample.point, product, 1e-2 if self.squares else 1e-4), largest

    def axes(self, sample: Sample, bounds: Any, last: Proposal | None = None) -> Axes:
        """Within the plane of Newton's step and a direction of least curvature."""
        point = sample.point
        curvature = matrix_free(point, self._product(point.x, bounds), 1e-4)
        free = self.domain(bounds, point.x).free_entries(point)
        model: Any = curvature.model(free)
        assert last
        solved = lambda: model.propose(jnp.full_like(point.value, jnp.inf)).step
        newton = v.when(~jnp.isfinite(last.remaining), solved, last.step)  # If a radius cut it.
        spanning = newton, model.least_curvature()
        scale = v.ravel(curvature.scale)
        plane = jnp.linalg.qr(jnp.column_stack([v.ravel(u) * scale for u in spanning]))[0].T
        plane *= 1 / scale if free is None else v.ravel(free) / scale
        images = jax.lax.map(lambda u: v.ravel(curvature.product(v.unravel(u, point.x))), plane)
        values, vectors = jnp.linalg.eigh(matmul(plane, images.T))
        resolved = abs(values) > 100 * self.eps * jnp.maximum(abs(values).max(), 1)
        return Axes(matmul(plane.T, vectors), values, resolved, scale)


def dense_geometry(parameters: int, residuals: int | None, eps: float) -> Geometry | None:
    """The one for a problem of this size, unless that is too large for a matrix."""
    if residuals is None:
        return Hessian(eps, (parameters, parameters)) if parameters <= DENSE_HESSIAN else None
    fits = (
        min(parameters, residuals) <= DENSE_JACOBIAN and parameters * residuals <= JACOBIAN_ENTRIES
    )
    return Jacobian(eps, (min(parameters, residuals), parameters + 1)) if fits else None
