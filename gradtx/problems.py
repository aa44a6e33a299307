"""Landscapes in two variables whose critical points are known."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.settings import Interval

Pair = tuple[float, float]

__all__ = ["Landscape", "beale", "canyon", "plateau", "rosenbrock", "saddle", "wells"]


@dataclasses.dataclass(frozen=True, repr=False)
class Landscape:
    """A loss to call on a point `[x, y]`, with a start and the ranges of x and y to look at.

    >>> problem = gradtx.problems.rosenbrock()
    >>> print(problem(problem.minima[0]))
    0.0
    """

    name: str
    formula: Callable[[Any, Any], Any]
    start: Pair
    extent: tuple[Pair, Pair]
    minima: tuple[Pair, ...]  # The lowest comes first.
    saddles: tuple[Pair, ...] = ()
    maxima: tuple[Pair, ...] = ()

    def __call__(self, point: Any) -> jax.Array:
        if np.shape(point := jnp.asarray(point)) != (2,):
            raise ValueError(f"{self.name} takes a point [x, y], not shape {np.shape(point)}")
        return self.formula(*(1.0 * point))

    def __repr__(self) -> str:
        return self.name


def canyon(condition: float = 5.0, angle: float = math.pi / 4) -> Landscape:
    """A quadratic with curvature `condition` in the direction of `angle`, and 1 across it."""
    condition = Interval(1).check("condition", condition)
    c, s = math.cos(angle), math.sin(angle)
    formula = lambda x, y: (condition * (c * x + s * y) ** 2 + (c * y - s * x) ** 2) / 2
    start = 0.8 * c - 2.8 * s, 0.8 * s + 2.8 * c
    return Landscape(f"canyon({condition:g})", formula, start, ((-3, 3), (-3, 3)), ((0, 0),))


def saddle() -> Landscape:
    """`x**2 - y**2 + y**4 / 4`, from a start that leads almost onto the saddle."""
    formula = lambda x, y: x**2 - y**2 + y**4 / 4
    minima = (0, math.sqrt(2)), (0, -math.sqrt(2))
    return Landscape("saddle()", formula, (1.5, 1e-4), ((-2, 2), (-2, 2)), minima, ((0, 0),))


def plateau() -> Landscape:
    """`1 - exp(-(x**2 + y**2) / 2)`: one well in a plain where the gradient nearly vanishes."""
    formula = lambda x, y: -jnp.expm1(-(x**2 + y**2) / 2)
    return Landscape("plateau()", formula, (-3.0, 2.0), ((-4, 4), (-4, 4)), ((0, 0),))


def rosenbrock() -> Landscape:
    """`(1 - x)**2 + 100 * (y - x**2)**2`: a narrow, curved valley."""
    formula = lambda x, y: (1 - x) ** 2 + 100 * (y - x**2) ** 2
    return Landscape("rosenbrock()", formula, (-1.2, 1.0), ((-2, 2), (-1, 3)), ((1, 1),))


def beale() -> Landscape:
    """Beale's function: a flat floor between steep walls."""

    def formula(x: Any, y: Any) -> Any:
        return sum((c - x + x * y**k) ** 2 for k, c in enumerate((1.5, 2.25, 2.625), 1))

    saddles = (0, 1), (0.100537937324, -2.644513585023)
    return Landscape(
        "beale()", formula, (1.0, 1.5), ((-4.5, 4.5), (-4.5, 4.5)), ((3, 0.5),), saddles
    )


def wells() -> Landscape:
    """Four minima of three depths: `w(x) + w(y)`, where `w'(t) = (t + 1) * t * (t - 2)`."""
    w = lambda t: t**4 / 4 - t**3 / 3 - t**2
    minima: Any = tuple(itertools.product((2, -1), repeat=2))
    saddles = (0, 2), (0, -1), (2, 0), (-1, 0)
    extent = (-2.5, 3.2), (-2.5, 3.2)
    return Landscape(
        "wells()", lambda x, y: w(x) + w(y), (-2.2, -2.0), extent, minima, saddles, ((0, 0),)
    )
