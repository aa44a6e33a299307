"""Newton's method: the textbook step, and its safeguarded dense and Hessian-free forms."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from gradtx.arrays.numerics import norm
from gradtx.core.buffers import Shared
from gradtx.core.leaves import Layout
from gradtx.core.rule import Buffers, Context, Declared, Rule
from gradtx.core.transformation import recipe
from gradtx.linalg import vectors as v
from gradtx.linalg.vectors import Product
from gradtx.second_order.models import Curvature, dense_hessian, matrix_free
from gradtx.second_order.objective import Objective, Point, objective_of
from gradtx.second_order.trust_region import TrustRegion
from gradtx.settings import Leaves, NonNegative, Scalar, Tree

NEWTON_LIMIT = 5_000


def _check_size(layout: Layout) -> None:
    v.check_dense(layout.real_size, NEWTON_LIMIT, "Newton's method", "gradtx.newton_cg()")


class NewtonStep(Rule):
    damping: Scalar

    keywords = ("value_fn",)
    needs_fixed_loss = True

    def buffers(self, layout: Layout) -> Declared:
        _check_size(layout)
        return {}

    def update(self, inputs: Leaves, buffers: Buffers, context: Context) -> tuple[Leaves, Buffers]:
        objective = objective_of(context, "scale_by_newton")
        x = objective.space.point
        hessian = objective.hessian_matrix(x)
        damped = hessian + self.damping * jnp.eye(len(hessian), dtype=hessian.dtype)
        solution = jnp.linalg.solve(damped, v.ravel(objective.space.split(inputs)))
        return objective.space.join(v.unravel(solution, x)), {}


@recipe
def scale_by_newton(damping: NonNegative = 0.0) -> Rule:
    """The textbook step `solve(H + damping * I, x)`. No state; n³ time, for n ≤ 5,000.

    It is drawn to any point of zero gradient, saddles and maxima too; `newton()` is not. Needs
    `params` and `value_fn`.

    >>> tx, loss = gradtx.scale_by_newton(), lambda x: 2 * x**2
    >>> tx.update(jax.grad(loss)(3.0), tx.init(3.0), 3.0, value_fn=loss)[0]
    Array(3., dtype=float32)
    """
    return NewtonStep(damping)


class Newton(TrustRegion):
    def buffers(self, layout: Layout) -> Declared:
        _check_size(layout)
        return super().buffers(layout)

    def curvature(
        self, buffers: Buffers, objective: Objective, start: Point, skip: jax.Array
    ) -> tuple[Curvature, Buffers]:
        return dense_hessian(start, objective.hessian_matrix(start.x)), {}


@recipe
def newton() -> Rule:
    """Newton's method in a trust region, solved exactly. n³ time a step, for n ≤ 5,000.

    It handles singular and indefinite Hessians, leaves a saddle even from exactly on it, and does
    not depend on the units of the parameters. Needs `params` and a deterministic `value_fn`.
    State: a point and a gradient.

    >>> saddle = lambda p: p[0] ** 2 - p[1] ** 2 + p[1] ** 4 / 4
    >>> print(f"{gradtx.minimize(saddle, [0, 0], method=gradtx.newton()).value:.4f}")
    -1.0000
    """
    return Newton()


class HessianFree(TrustRegion):
    """Solves each model only as exactly as the progress so far warrants."""

    def buffers(self, layout: Layout) -> Declared:
        return super().buffers(layout) | {"steepest": Shared()}

    def tolerance(
        self, buffers: Buffers, objective: Objective, start: Point
    ) -> tuple[jax.Array, Buffers]:
        slope = norm(objective.projected_gradient(start))
        steepest = jnp.fmax(buffers["steepest"], slope)
        return jnp.clip(jnp.sqrt(slope / v.nonzero(steepest)), 1e-4, 0.1), {"steepest": steepest}


class NewtonCG(HessianFree):
    preconditioner: Tree | Callable | None
    operator: Callable | None

    def curvature(
        self, buffers: Buffers, objective: Objective, start: Point, skip: jax.Array
    ) -> tuple[Curvature, Buffers]:
        space = objective.space

        def on_vectors(fn: Callable[[Tree], Tree], what: str) -> Product:
            return lambda u: space.vector(fn(space.tree(u)), what)

        if self.operator is None:
            product = objective.hessian(start.x)
        else:
            at_start = self.operator(space.params(start.x), *objective.args)
            product = on_vectors(at_start, "the curvature's product")
        precondition: Product = list
        if callable(self.preconditioner):
            precondition = on_vectors(self.preconditioner, "the preconditioner's result")
        elif self.preconditioner is not None:
            diagonal = space.layout.broadcast(self.preconditioner, "the preconditioner")
            precondition = lambda r: space.split(v.each(jnp.divide, space.join(r), diagonal))
        tolerance, changed = self.tolerance(buffers, objective, start)
        return matrix_free(start, product, tolerance, precondition), changed


@recipe
def newton_cg(
    preconditioner: Tree | Callable | None = None, curvature: Callable | None = None
) -> Rule:
    """Hessian-free Newton: conjugate gradients in a trust region. O(n) memory.

    Needs `params` and a deterministic `value_fn`. State: a point and a gradient.

    Args:
        preconditioner: a positive estimate of the Hessian's diagonal, shaped like the parameters,
            or a function that multiplies a tree by an estimate of the inverse Hessian.
        curvature: a stand-in for the Hessian, such as `gradtx.curvature.gauss_newton(...)`.

    >>> stiffness = jnp.array([1.0, 1e6])
    >>> method = gradtx.newton_cg(preconditioner=stiffness)
    >>> result = gradtx.minimize(lambda x: stiffness @ (x - 1) ** 2, [0, 0], method=method)
    """
    return NewtonCG(preconditioner, curvature)
