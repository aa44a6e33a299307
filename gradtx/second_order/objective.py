"""The loss as a second-order rule sees it."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradtx.arrays.dtypes import cast, is_narrow
from gradtx.arrays.numerics import all_finite
from gradtx.core.algebra import Wrapper
from gradtx.core.optimizer import loss_arguments, loss_of_leaves
from gradtx.core.rounding import round_to
from gradtx.core.rule import Buffers, Context, Rule
from gradtx.core.transformation import Stage, recipe, rule_of
from gradtx.curvature.operator import Loss, hessian_matrix, hessian_product_or_estimate, scalar_loss
from gradtx.linalg import vectors as v
from gradtx.linalg.vectors import Product, Space, Vector
from gradtx.settings import Leaves, signature
from gradtx.staging.tracing import Traced, staged, trace


class Point(NamedTuple):
    x: Vector
    value: jax.Array
    gradient: Vector

    @property
    def finite(self) -> jax.Array:
        return jnp.isfinite(self.value) & all_finite(self.gradient)


class Problem(NamedTuple):
    """What a driver tells its method, as the attribute `problem` of `value_fn`."""

    args: tuple = ()
    bounds: tuple[Vector, Vector] | None = None
    loss_alone: bool = False  # The driver will finish on the loss, and knows of no penalty.


def problem_of(context: Context) -> Problem:
    return getattr(context.extras.get("value_fn"), "problem", Problem())


class Domain:
    """Where the parameters may lie, and how finely a loss on them is resolved."""

    def __init__(self, bounds: tuple[Vector, Vector] | None, eps: float, dtype: Any) -> None:
        self.bounds, self.eps, self.dtype = bounds, eps, dtype

    def resolution(self, value: jax.Array) -> jax.Array:
        """The smallest change that the loss can show, were it computed without error."""
        return self.eps * abs(value) + jnp.finfo(self.dtype).tiny

    def project(self, x: Vector) -> Vector:
        # `jnp.clip` would halve the derivative on a bound.
        clip = lambda a, lower, upper: jnp.where(a < lower, lower, jnp.where(a > upper, upper, a))
        return v.each(clip, x, *self.bounds) if self.bounds else x

    def move(self, x: Vector, step: Vector) -> Vector:
        """Where the parameters land after `step`."""
        return self.project(v.add_scaled(x, 1, step))

    def free_entries(self, point: Point) -> Vector | None:
        """The 0/1 mask of entries that no bound holds against the gradient, if there are bounds."""
        return self.bounds and unblocked(point.x, v.scaled(-1, point.gradient), self.bounds)

    def projected_gradient(self, point: Point) -> Vector:
        return v.masked(point.gradient, self.free_entries(point))


class Objective(Domain):
    """A loss on real vectors, from `fun` of the trainable leaves, with its bounds if it has any."""

    def __init__(self, space: Space, fun: Callable[[Leaves], Any], problem: Problem) -> None:
        self.space, self.fun, self.args = space, fun, problem.args
        self._loss: Loss = jax.jit(lambda x: scalar_loss(fun(space.join(x))))
        eps = v.epsilon(*space.point, jax.eval_shape(self._loss, space.point))
        super().__init__(problem.bounds, eps, v.dtype_of(space.point))
        self._value_and_grad = jax.jit(jax.value_and_grad(self.loss))

    def loss(self, x: Vector) -> jax.Array:
        return cast(self._loss(x), self.dtype)

    def at(self, x: Vector) -> Point:
        return Point(x, *self._value_and_grad(x))

    def hessian(self, x: Vector) -> Product:
        return hessian_product_or_estimate(self.loss, x, self.project)

    def hessian_matrix(self, x: Vector) -> jax.Array:
        return hessian_matrix(self.loss, x, lambda: self.hessian(x))

    def move(self, x: Vector, step: Vector) -> Vector:
        """Rounded too, as it will be when the step is applied."""
        landed = v.each(lambda a, b: a + (a + b - a), x, step)
        leaves = self.space.layout.trainable
        if any(map(is_narrow, leaves)):
            pairs = zip(self.space.join(landed), leaves, strict=True)
            landed = self.space.split(
                [round_to(a, b.dtype) if is_narrow(b) else a for a, b in pairs]
            )
        return self.project(landed)


def unblocked(x: Vector, direction: Vector, bounds: tuple[Vector, Vector]) -> Vector:
    """1 at each entry, or 0 where a bound stops any move along `direction`."""

    def free(a: jax.Array, d: jax.Array, lower: jax.Array, upper: jax.Array) -> jax.Array:
        return ~((a <= lower) & (d < 0) | (a >= upper) & (d > 0) | (lower == upper))

    return v.each(free, x, direction, *bounds)


def objective_of(context: Context, purpose: str) -> Objective:
    """The loss behind an update, from Optax's keyword arguments."""
    context.params  # noqa: B018  It raises if there are none.
    extras, layout = context.extras, context.layout
    if extras.get("value_fn") is None:
        raise ValueError(
            f"{purpose} needs the loss: call update(grads, state, params, value_fn=loss), "
            "or build the optimizer as gradtx.with_loss(tx, loss)"
        )
    loss = loss_of_leaves(extras, layout)
    if problem := getattr(extras["value_fn"], "problem", None):
        return Objective(Space(layout), loss, problem)
    if not isinstance(loss, Traced):
        loss = staged(trace(loss, layout.types))
    return Objective(Space(layout), loss, Problem(tuple(loss_arguments(extras).values())))


class WithLoss(Wrapper):
    loss: Callable

    @property
    def keywords(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(signature(self.loss).parameters)[1:]

    def update(self, inputs: Leaves, buffers: Buffers, context: Context) -> tuple[Leaves, Buffers]:
        extras = {"value_fn": self.loss, **context.extras}
        return super().update(inputs, buffers, dataclasses.replace(context, extras=extras))


@recipe
def with_loss(tx: Stage, loss: Callable) -> Rule:
    """Give `tx` a fixed `value_fn`, for a host that passes no keyword arguments, as Linen does.

    >>> tx = gradtx.with_loss(gradtx.bfgs(), lambda params: (params**2).sum())
    """
    if not callable(loss):
        raise TypeError(f"loss must be a function of the parameters, not {loss!r}")
    return WithLoss(rule_of(tx), loss)
