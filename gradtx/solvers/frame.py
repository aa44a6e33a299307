"""A point under test, its principal axes, and the points around it that are evaluated."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.arrays.numerics import norm
from gradtx.linalg import vectors as v
from gradtx.linalg.vectors import matmul
from gradtx.solvers.geometry import Axes

_SIGNS = np.array([[1], [-1]])
_LINE = np.linspace(0.5, 1, 8)  # Where the noise is measured: away from a kink at the point itself.
_FIXED_PROBES = 4  # The last fields of `Probes`, from `newton` on.
_SHRINKAGE = 2.0**-10  # A power of two changes no rounding.
_ONWARD = 0.73  # Of the way that the run has come. A round share could land on a twin minimum.


class Probes(NamedTuple):
    """The rows of one round's points, or of their values or gradients."""

    sides: jax.Array  # Its leading axes run over the two sides, and over the principal axes.
    line: jax.Array
    vertex: jax.Array  # Where the parabolas through the values have their minimum.
    newton: jax.Array
    shortest: jax.Array
    shrunk: jax.Array
    onward: jax.Array

    @classmethod
    def of(cls, rows: jax.Array) -> "Probes":
        searched = cls.searched(rows)
        sides, line = jnp.split(searched[:-1], [len(searched) - 1 - len(_LINE)])
        sides = sides.reshape(2, -1, *rows.shape[1:])
        return cls(sides, line, searched[-1], *rows[len(searched) :])

    @staticmethod
    def searched(rows: jax.Array) -> jax.Array:
        """The rows that change from round to round. The others are the frame's own points."""
        return rows[:-_FIXED_PROBES]


class Frame(NamedTuple):
    x: jax.Array
    value: jax.Array
    gradient: jax.Array
    bounds: Any
    axes: Axes
    sizes: jax.Array  # For each axis, the distance at which some parameter has moved by its size.
    newton: jax.Array  # Where the gradient and the curvature put the minimum.
    shortest: jax.Array  # The point of least length that differs only along the flat axes.
    shrunk: jax.Array  # With the parameters that those axes lead toward 0 made far smaller.
    onward: jax.Array  # Further along the line from the run's start.

    @property
    def length(self) -> jax.Array:
        return norm([self.axes.scale * self.x])

    def can_shorten(self) -> jax.Array:
        """Large parameters that cancel along a flat axis bring needless noise."""
        return norm([self.axes.scale * self.shortest]) < self.length / 4

    def inside(self, points: jax.Array) -> jax.Array:
        return jnp.clip(points, *self.bounds) if self.bounds else points

    def on_axes(self, distances: jax.Array) -> jax.Array:
        signed = (_SIGNS * distances).astype(self.x.dtype)
        return self.x + signed[..., None] * self.axes.directions.T

    def points(self, distances: jax.Array, line: jax.Array, vertex: jax.Array) -> jax.Array:
        """The rows of `Probes`. `line` and `vertex` have a distance for each axis."""
        line, vertex = matmul(jnp.stack([line, vertex]), self.axes.directions.T)
        sides = jax.lax.collapse(self.on_axes(distances), 0, 2)
        on_line = self.x + _LINE.astype(self.x.dtype)[:, None] * line
        fixed = self.newton, self.shortest, self.shrunk, self.onward
        return self.inside(jnp.vstack([sides, on_line, self.x + vertex, *fixed]))

    def way_down(self, gradients: jax.Array) -> tuple[jax.Array, jax.Array]:
        """From each side's point: Newton's step along the stiffer axes, and what that promises."""
        directions, curvatures, resolved, _ = self.axes
        order = np.arange(len(curvatures))
        stiffer = (order > order[:, None]) & resolved & (curvatures > 0)
        slopes = matmul(gradients - self.gradient, directions)
        steps = jnp.where(stiffer, -slopes / v.nonzero(curvatures), 0)
        decreases = jnp.where(stiffer, -steps * slopes / 2, 0).sum(axis=-1)
        return matmul(steps, directions.T), decreases


def frame_at(
    x: jax.Array,
    value: jax.Array,
    gradient: jax.Array,
    bounds: Any,
    axes: Axes,
    start: jax.Array,
    extent: jax.Array,
) -> Frame:
    """`extent` has the largest magnitude that each parameter has had since the `start`."""
    length = norm([axes.scale * x])
    has_effect = (axes.scale > 0) & (length > 0)
    # A parameter that has lost its effect is led back past its start, whatever the rounding.
    way_back = v.nonzero(1.01 * extent + abs(start))
    units = jnp.where(has_effect, length / v.nonzero(axes.scale), way_back)

    def size_of(directions: jax.Array, units: jax.Array = units) -> jax.Array:
        return 1 / v.nonzero(abs(directions / units[:, None]).max(axis=0))

    stiffness = jnp.where(axes.resolved & (axes.curvatures > 0), axes.curvatures, jnp.inf)
    newton = x - matmul(axes.directions, matmul(gradient, axes.directions) / stiffness)
    flat = jnp.where(axes.resolved, 0, axes.directions)
    shortest = x - matmul(flat, matmul(axes.scale * x, axes.scale[:, None] * flat))
    vanishes = abs(shortest) < abs(x) / 2
    shrunk = jnp.where(vanishes | ((axes.scale == 0) & vanishes.any()), _SHRINKAGE * x, x)

    # Mixing the flat axes shows a saddle such as that of `a * b` at zero.
    mirror = jnp.where(axes.resolved, 0, 1.5 + v.pseudorandom([axes.curvatures])[0])
    mirror /= v.nonzero(norm([mirror]))
    flat *= size_of(flat)
    mixed = (flat - 2 * jnp.outer(matmul(flat, mirror), mirror)) / size_of(axes.directions)
    axes = axes._replace(directions=jnp.where(axes.resolved, axes.directions, mixed))
    # Near 0, a parameter's size says nothing of how far rounding keeps the loss level.
    widest = size_of(axes.directions, jnp.maximum(units, jnp.maximum(extent, start == 0)))
    sizes = jnp.where(axes.resolved, widest, size_of(axes.directions))
    onward = x + _ONWARD * (x - start)
    return Frame(x, value, gradient, bounds, axes, sizes, newton, shortest, shrunk, onward)
