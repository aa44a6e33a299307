"""A penalty as a solver sees it, and the smooth loss by which a solver checks its result."""

import dataclasses
import itertools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from optax.projections import projection_box

from gradtx.arrays.dtypes import cast
from gradtx.core.gain import Gain
from gradtx.core.rule import Rule
from gradtx.curvature.operator import Loss
from gradtx.linalg import vectors as v
from gradtx.linalg.lanczos import top_eigenpair
from gradtx.linalg.vectors import Space, Vector
from gradtx.proximal.projection import Projection
from gradtx.proximal.stages import Proximal
from gradtx.second_order.models import equilibrate
from gradtx.second_order.objective import Objective, Point
from gradtx.settings import Scalar, Schedule


class Penalty:
    """The sum of some stages' penalties, on the real vectors of a space."""

    def __init__(self, rules: Iterable[Proximal], space: Space) -> None:
        self.rules, self.space = list(rules), space
        for earlier, later in itertools.pairwise(self.rules):
            later.check_follows(earlier)

    def value(self, x: Vector) -> jax.Array:
        total = sum(rule.value(self.space.join(x), self.space.layout) for rule in self.rules)
        return cast(total, v.dtype_of(x))

    def shrink(self, x: Vector, sizes: Vector) -> Vector:
        """The proximal map. `sizes` has a step size for each leaf or, if `in_any_units`, entry."""
        leaves = self.space.join(x)
        gain = Gain([size.real for size in self.space.join(sizes)])
        for rule in self.rules:
            leaves, gain = rule.shrink(leaves, gain, self.space.layout)
        return self.space.split(leaves)

    @property
    def in_any_units(self) -> bool:
        euclidean = any(isinstance(rule, Projection) and not rule.is_box for rule in self.rules)
        return not euclidean and not any(map(jnp.iscomplexobj, self.space.layout.trainable))

    def descend(self, x: Vector, gradient: Vector, sizes: Vector) -> Vector:
        return self.shrink(v.each(lambda a, g, size: a - size * g, x, gradient, sizes), sizes)

    def envelope(self, loss: Loss, sizes: Vector, x: Vector) -> jax.Array:
        """The forward-backward envelope of Patrinos and Bemporad.

        It has a continuous gradient, and the same minima as the loss plus the penalty if gradient
        steps of these `sizes` do not overshoot.
        """
        value, gradient = jax.value_and_grad(loss)(x)
        z = self.descend(x, gradient, sizes)
        move = v.difference(z, x)
        slope = v.each(lambda g, d, size: g + d / size / 2, gradient, move, sizes)
        return value + v.dot(slope, move) + self.value(z)

    def safe_sizes(self, objective: Objective, point: Point) -> Vector:
        """Step sizes for the envelope near `point`.

        They follow each entry's curvature. With one size for all, a soft entry's kink would be
        smoothed over too short a stretch for Newton's method.
        """
        product, units = objective.hessian(point.x), uniform(1.0, point.x)
        if self.in_any_units:
            units = equilibrate(point, product)
        divided = lambda u: v.each(jnp.divide, u, units)
        scaled = lambda u: divided(product(divided(u)))
        top = top_eigenpair(scaled, v.pseudorandom(point.x), 0.5, 12, min_products=4)
        natural = natural_size(v.each(jnp.multiply, point.x, units), divided(point.gradient))
        size = 1 / (1.5 * (abs(top.value) + top.error) + 1 / natural)
        return v.each(lambda unit: size / unit / unit, units)


def uniform(size: Scalar, x: Vector) -> Vector:
    return [cast(size, leaf.dtype) for leaf in x]


def penalty_of(method: Rule | None, space: Space, bounds: Any) -> Penalty | None:
    """The penalty of a method's proximal stages, if it has any, with the bounds as one more."""
    rules = [rule for rule in method.walk() if isinstance(rule, Proximal)] if method else []
    if not rules:
        return None
    rules = [dataclasses.replace(rule, step_size=None) for rule in rules]  # type: ignore[type-var]
    is_schedule = lambda node: isinstance(node, Schedule)
    if any(map(is_schedule, jax.tree.leaves(rules, is_schedule))):
        raise TypeError("a solver needs a fixed penalty, not a schedule")
    if bounds:
        rules.append(Projection(None, projection_box, tuple(map(space.tree, bounds)), {}))
    return Penalty(rules, space)


def natural_size(x: Vector, gradient: Vector) -> jax.Array:
    """The step size at which the gradient moves the parameters by their own magnitude."""
    return v.nonzero(v.peak(x)) / v.nonzero(v.peak(gradient))
