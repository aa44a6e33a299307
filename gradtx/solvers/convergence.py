"""Decides whether a point where Newton's method has stopped is a minimum."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from gradtx.arrays.numerics import norm
from gradtx.linalg import vectors as v
from gradtx.linalg.vectors import Vector
from gradtx.second_order.models import Curvature, Model
from gradtx.second_order.objective import Objective, Point
from gradtx.second_order.trust_region import Outcome
from gradtx.solvers.result import CONVERGED, RUNNING, SEARCH_FAILED, UNBOUNDED

# Each probe moves by a multiple of: a few ulps, the flattest direction, and the Newton step.
_PROBES = [(1, 0, 0), (-3, 0, 0), (8, 0, 0)] + [(0, t, 0) for t in (1e-2, -1e-2, 1e-4, -1e-4)]
_PROBES += [(0, 0, 1)]
# A loss that cancels large terms is a staircase, whose treads may be far wider than an ulp. These
# look for it, if the others leave the promised decrease unexplained.
_LONGER = [(0, 0, t) for t in (1e-2, -1e-2, 7e-3, -4e-3)]


class Convergence(NamedTuple):
    status: jax.Array  # RUNNING if a probe found a lower point.
    point: Point
    noise: jax.Array  # The change in the loss that rounding can account for.
    degenerate: jax.Array  # A plateau or valley, and the loss is not yet zero.
    evaluations: jax.Array


class _Probes(NamedTuple):
    noise: jax.Array
    lowest: Point
    newton: Point
    visits: jax.Array


def has_diverged(objective: Objective, start: Point, point: Point) -> jax.Array:
    """Whether the parameters have grown until the start is lost in their rounding."""
    return v.peak(point.x) > jnp.maximum(v.peak(start.x), 1) / (100 * objective.eps)


def runaway_status(point: Point) -> jax.Array:
    """Why a run ended whose parameters grew without limit. A positive loss may well be bounded."""
    return jnp.where(point.value < 0, UNBOUNDED, SEARCH_FAILED)


def gradient_ratio(objective: Objective, curvature: Curvature, old: Point, new: Point) -> jax.Array:
    """The new gradient's length over the old one's, in the entries' own units."""
    slope = lambda at: norm(v.each(jnp.divide, objective.projected_gradient(at), curvature.scale))
    return slope(new) / slope(old)


def check_convergence(
    objective: Objective,
    start: Point,
    curvature: Curvature,
    model: Callable[[], Model],
    outcome: Outcome,
    magnitude: Vector,
    floor: jax.Array,
    wanted: jax.Array,
) -> Convergence:
    """Compare the decrease that remains with the measured rounding error of the loss."""
    point, eps = outcome.point, objective.eps
    resolution = objective.resolution(point.value)

    def decide() -> Convergence:
        flattest, singular = model().least_curvature()
        most = eps**0.5 * abs(point.value) / 4 + eps * abs(start.value - point.value)
        found = _probe(objective, outcome, magnitude, flattest, most)
        ulps = v.each(lambda d, x: eps * d * x, curvature.scale, point.x)
        noise = 4 * (found.noise + resolution)
        converged = outcome.remaining <= jnp.maximum(noise + 4 * v.dot(ulps, ulps), floor)
        converged &= ~outcome.curves_down
        # Down a slope with no curvature, the parameters grow until their rounding hides it.
        ran_away = singular & has_diverged(objective, start, point)
        status = jnp.where(
            ran_away, runaway_status(point), jnp.where(converged, CONVERGED, SEARCH_FAILED)
        )

        # The last Newton step doubles the parameters' digits, though the loss cannot show it.
        polished = converged & (found.newton.value <= point.value + noise)
        polished &= gradient_ratio(objective, curvature, point, found.newton) < 1 / 2
        final = found.newton._replace(value=jnp.minimum(found.newton.value, point.value))
        escaped = found.lowest.value < point.value - jnp.maximum(noise, floor)

        def matters(d: jax.Array, x: jax.Array, r: jax.Array) -> jax.Array:
            return (r == 0) | (d * jnp.maximum(abs(x), r) > jnp.sqrt(noise))

        flat = singular | ~v.everywhere(matters, curvature.scale, point.x, magnitude)
        return Convergence(
            jnp.int32(jnp.where(escaped & ~ran_away, RUNNING, status)),
            v.select(escaped, found.lowest, v.select(polished, final, point)),
            noise,
            flat & (abs(point.value) > jnp.maximum(noise, eps**1.5 * (start.value - point.value))),
            found.visits,
        )

    undecided = Convergence(jnp.int32(RUNNING), point, resolution, jnp.array(False), jnp.int32(0))
    return v.when(wanted, decide, undecided)


def _probe(
    objective: Objective, outcome: Outcome, magnitude: Vector, flattest: Vector, most: jax.Array
) -> _Probes:
    """Evaluate the loss nearby, to measure its noise and to catch what a quadratic cannot see.

    The longer probes can put the noise no higher than `most`.
    """
    point, newton = outcome.point, outcome.first_step
    eps, x = objective.eps, point.x

    def ulp(a: jax.Array, r: jax.Array, sign: jax.Array) -> jax.Array:
        return eps * jnp.copysign(jnp.clip(r, abs(a), abs(a) / eps**0.5), sign)

    ulps = v.each(ulp, x, magnitude, v.pseudorandom(x))
    stretch = v.peak(v.each(lambda d, a: d / jnp.maximum(abs(a), 1), flattest, x))
    flattest = v.scaled(1 / v.nonzero(stretch), flattest)

    def visit(found: _Probes) -> _Probes:
        a, b, c = jnp.array(_PROBES + _LONGER, objective.dtype)[found.visits]
        step = v.each(
            lambda u, s, n: a * u + b * s + jnp.where(c != 0, c * n, 0), ulps, flattest, newton
        )
        near = objective.at(objective.move(x, step))
        # Over a few ulps the trapezoid rule is exact, so what it misses is rounding. Further on,
        # only what lies outside the two slopes' forecasts is: no curve or kink explains that.
        moved = v.difference(near.x, x)
        first, second = v.dot(point.gradient, moved), v.dot(near.gradient, moved)
        error = abs(near.value - point.value - first / 2 - second / 2)
        error = jnp.where(a != 0, error, jnp.minimum(error - abs(second - first) / 2, most))
        counts = near.finite & ((a != 0) | (found.visits >= len(_PROBES)))
        lower = (b != 0) & near.finite & (near.value < found.lowest.value)
        return _Probes(
            jnp.where(counts, jnp.maximum(found.noise, error), found.noise),
            v.select(lower, near, found.lowest),
            v.select(c == 1, near, found.newton),
            found.visits + 1,
        )

    def unfinished(found: _Probes) -> jax.Array:
        unexplained = outcome.remaining > 4 * (found.noise + objective.resolution(point.value))
        hopeful = unexplained & (outcome.remaining <= 4 * most)
        return found.visits < len(_PROBES) + hopeful * len(_LONGER)

    nothing = _Probes(jnp.zeros_like(point.value), point, point, jnp.int32(0))
    return jax.lax.while_loop(unfinished, visit, nothing)
