"""A penalty as a solver sees it, and the smooth loss by which a solver checks its result."""

import dataclasses
import itertools
from collections.abc import Iterable
from typing import Any

import jax
from optax.projections import projection_box

from gradtx.core.leaves import cast
from gradtx.core.rule import Rule
from gradtx.core.settings import Scalar, Scheduled
from gradtx.curvature.operator import Loss
from gradtx.linalg import vectors as v
from gradtx.linalg.lanczos import top_eigenpair
from gradtx.linalg.vectors import Space, Vector
from gradtx.proximal.gain import Gain
from gradtx.proximal.stages import Projection, Proximal
from gradtx.second_order.objective import Objective, Point


class Penalty:
    """The sum of some stages' penalties, on the real vectors of a space."""

    def __init__(self, rules: Iterable[Proximal], space: Space) -> None:
        self.rules, self.space = list(rules), space
        for earlier, later in itertools.pairwise(self.rules):
            later.check_follows(earlier)

    def value(self, x: Vector) -> jax.Array:
        total = sum(rule.value(self.space.join(x), self.space.layout) for rule in self.rules)
        return cast(total, v.dtype_of(x))

    def shrink(self, x: Vector, size: Scalar) -> Vector:
        leaves = self.space.join(x)
        gain = Gain.uniform(size, leaves)
        for rule in self.rules:
            leaves, gain = rule.shrink(leaves, gain, self.space.layout)
        return self.space.split(leaves)

    def envelope(self, loss: Loss, size: Scalar, x: Vector) -> jax.Array:
        """The forward-backward envelope of Patrinos and Bemporad.

        It has a continuous gradient, and the same minima as the loss plus the penalty if `size` is
        below the inverse of the loss's sharpness.
        """
        value, gradient = jax.value_and_grad(loss)(x)
        z = self.shrink(v.add_scaled(x, -size, gradient), size)
        move = v.difference(z, x)
        return value + v.dot(v.add_scaled(gradient, 0.5 / size, move), move) + self.value(z)


def penalty_of(method: Rule | None, space: Space, bounds: Any) -> Penalty | None:
    """The penalty of a method's proximal stages, if it has any, with the bounds as one more."""
    rules = [rule for rule in method.walk() if isinstance(rule, Proximal)] if method else []
    if not rules:
        return None
    rules = [dataclasses.replace(rule, step_size=None) for rule in rules]  # type: ignore[type-var]
    if any(isinstance(leaf, Scheduled) for leaf in jax.tree.leaves(rules)):
        raise TypeError("a solver needs a fixed penalty, not a schedule")
    if bounds:
        rules.append(Projection(None, projection_box, tuple(map(space.tree, bounds)), {}))
    return Penalty(rules, space)


def natural_size(point: Point) -> jax.Array:
    """The step size at which the gradient moves the parameters by their own magnitude."""
    return v.nonzero(v.peak(point.x)) / v.nonzero(v.peak(point.gradient))


def safe_size(objective: Objective, point: Point) -> jax.Array:
    """A step size for the envelope near `point`."""
    top = top_eigenpair(objective.hessian(point.x), v.scattered(point.x), 0.5, 12, min_products=4)
    return 1 / (2 * (abs(top.value) + top.error) + 1 / natural_size(point))
