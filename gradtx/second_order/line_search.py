"""Line searches: strong Wolfe, and backtracking."""

from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp

from gradtx.arrays.loops import while_loop
from gradtx.core.rule import Buffers, Context, Rule
from gradtx.core.transformation import recipe
from gradtx.linalg import vectors as v
from gradtx.second_order.objective import Objective, Point, unblocked
from gradtx.second_order.search import Search
from gradtx.settings import Count, Interval, Leaves, Scalar

type Share = Annotated[Scalar, Interval(0, 1, "()")]


class _Trial(NamedTuple):
    stride: jax.Array
    value: jax.Array
    slope: jax.Array


class _Bracket(NamedTuple):
    best: Point
    near: _Trial  # The best acceptable trial so far.
    far: _Trial  # The minimum lies between the two. Its stride is infinite until one is found.
    stride: jax.Array
    evaluations: jax.Array
    done: jax.Array


def _interpolate(near: _Trial, far: _Trial, resolution: jax.Array) -> jax.Array:
    """The minimum of the cubic through both trials, kept away from each."""
    width = far.stride - near.stride
    a, b, rise = near.slope * width, far.slope * width, far.value - near.value
    # Where rounding hides the change in value, the slopes still tell it.
    rise = jnp.where(abs(rise) <= 4 * resolution, (a + b) / 2, rise)
    unit = jnp.maximum(jnp.maximum(abs(a), abs(b)), abs(rise))
    a, b, rise = a / unit, b / unit, rise / unit
    square, cube = 3 * rise - 2 * a - b, a + b - 2 * rise
    share = -a / (square + jnp.sqrt(square**2 - 3 * cube * a))
    blind = jnp.where(jnp.isfinite(unit), 0.5, 0.1)
    return near.stride + width * jnp.where(jnp.isfinite(share), jnp.clip(share, 0.1, 0.9), blind)


class LineSearch(Search):
    decrease: Scalar
    curvature: Scalar | None
    max_evaluations: int

    def search(
        self,
        inputs: Leaves,
        buffers: Buffers,
        context: Context,
        objective: Objective,
        start: Point,
        skip: jax.Array,
    ) -> tuple[Point, jax.Array, Buffers]:
        direction = objective.space.split(inputs)

        def slope_at(point: Point) -> jax.Array:
            free = objective.bounds and unblocked(point.x, direction, objective.bounds)
            return v.dot(v.masked(point.gradient, free), direction)

        direction = v.scaled(jnp.where(slope_at(start) > 0, -1, 1), direction)
        slope, resolution = slope_at(start), objective.resolution(start.value)

        def try_stride(old: _Bracket) -> _Bracket:
            point = objective.at(objective.move(start.x, v.scaled(old.stride, direction)))
            trial = _Trial(old.stride, point.value, slope_at(point))
            promised = old.stride * slope
            if objective.bounds:
                promised = jnp.minimum(v.dot(start.gradient, v.difference(point.x, start.x)), 0)
            ceiling = jnp.minimum(start.value + self.decrease * promised, old.near.value)
            good = jnp.isfinite(trial.value + trial.slope) & (trial.value <= ceiling)
            # The slopes break a tie, or a method could hop round its minimum for ever.
            good &= (trial.value < start.value) | (trial.slope < -slope)
            # A stride too short to move any parameter must grow, if nothing longer has failed.
            stuck = v.equal(point.x, old.best.x)
            good |= stuck & jnp.isinf(old.far.stride)

            overshot = trial.slope * jnp.sign(old.far.stride - old.stride) >= 0
            near = v.select(good, trial, old.near)
            far = v.select(good, v.select(overshot, old.near, old.far), trial)
            done = good & ~stuck
            if self.curvature is not None:
                # Bounds put kinks in the path, at which the slope may jump past zero.
                overshoot = trial.slope if not objective.bounds else 0
                done &= jnp.maximum(-trial.slope, overshoot) <= -self.curvature * slope
            # Nothing is left to find once only rounding separates the trials.
            gain = abs((far.stride - near.stride) * slope) / resolution
            noisy = (gain <= 1) & ~good & (abs(trial.slope) < -slope)
            done |= jnp.isfinite(far.stride) & (stuck | noisy | (gain < 1e-2))

            # The factor itself grows, so that a loss with no lower bound is found out quickly.
            longer = old.stride * 4 * jnp.maximum(old.stride / 16, 1) ** 0.25
            stride = jnp.where(jnp.isinf(far.stride), longer, _interpolate(near, far, resolution))
            count = old.evaluations + 1
            done |= (count >= self.max_evaluations) | jnp.isinf(stride)
            return _Bracket(v.select(good, point, old.best), near, far, stride, count, done)

        zero = jnp.zeros_like(slope)
        near, far = _Trial(zero, start.value, slope), _Trial(zero + jnp.inf, zero, zero)
        first = _Bracket(start, near, far, zero + 1, jnp.int32(0), skip | ~(slope < 0))
        end = while_loop(lambda bracket: ~bracket.done, try_stride, first)
        return end.best, end.evaluations, {}


@recipe
def wolfe_search(
    decrease: Share = 1e-4, curvature: Share = 0.9, max_evaluations: Count = 40
) -> Rule:
    """Scale a step so that it meets the strong Wolfe conditions. State: a point and a gradient.

    The loss must fall by `decrease` times what its slope promised, and the slope must shrink to
    `curvature` times its size. No step raises the loss or lands where it is not finite: failing
    that, the step is zero. A step that points uphill is reversed. Needs `value_fn`.

    >>> steepest_descent = gradtx.chain(gradtx.scale(-1), gradtx.wolfe_search())
    """
    if isinstance(decrease + curvature, float) and decrease >= curvature:
        raise ValueError(f"curvature must be in ({decrease}, 1), above decrease, not {curvature}")
    return LineSearch(decrease, curvature, max_evaluations)


@recipe
def backtracking_search(decrease: Share = 1e-4, max_evaluations: Count = 40) -> Rule:
    """Shorten a step until the loss falls by `decrease` times what its slope promised.

    Otherwise as `wolfe_search`.

    >>> tx = gradtx.lbfgs(search=gradtx.backtracking_search())
    """
    return LineSearch(decrease, None, max_evaluations)
