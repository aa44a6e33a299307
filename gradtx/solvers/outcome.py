"""What the search around a point has shown: a minimum, a plateau, a lower point, or no bowl."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from gradtx.linalg import vectors as v
from gradtx.linalg.vectors import matmul
from gradtx.solvers.convergence import Evaluated, Search, Side
from gradtx.solvers.result import CONVERGED, PLATEAU, RUNNING, SEARCH_FAILED, first_that_holds


class Outcome(NamedTuple):
    status: jax.Array  # RUNNING if the run should go on from `x`.
    x: jax.Array
    undetermined: jax.Array
    minimum: Evaluated  # If the status is CONVERGED.

    @property
    def is_doubtful(self) -> jax.Array:
        return (self.status != CONVERGED) | self.undetermined.any()


def conclude(search: Search, eps: float, decrease: jax.Array) -> Outcome:
    """`decrease` is how far the loss has come down since the start."""
    status = first_that_holds(
        (search.lowest[0] < search.frame.value - search.margin, RUNNING),
        (search.is_zero, CONVERGED),
        (_is_plateau(search, decrease), PLATEAU),
        (_is_stuck(search, decrease), SEARCH_FAILED),
        otherwise=CONVERGED,
    )
    return Outcome(status, search.lowest[1], _undetermined(search, eps), _minimum(search))


def _minimum(search: Search) -> Evaluated:
    """Noise leads a descent to a low value. Within it, the gradient knows the place better."""
    frame, newton = search.frame, search.newton
    steepness = lambda gradient: abs(matmul(gradient, frame.axes.directions)).max()
    is_better = steepness(newton.gradients) < steepness(frame.gradient) / 2
    is_better &= newton.values <= frame.value + search.margin
    return v.select(is_better, newton, Evaluated(frame.x, frame.value, frame.gradient))


def _falls(search: Search) -> jax.Array:
    """How far the loss would fall on each side, if it kept the slope that it has at the point."""
    slopes = matmul(search.frame.gradient, search.frame.axes.directions)
    return jnp.stack([-slopes, slopes]) * search.distances


def _is_plateau(search: Search, decrease: jax.Array) -> jax.Array:
    """Whether the loss has levelled off, rather than being indifferent to an axis on both sides."""
    distances, is_flat = search.distances, search.sides == Side.FLAT
    # A side that stays level for long, and then meets a wall, is flat too.
    is_no_parabola = jnp.maximum(search.secants / 6, _falls(search)) > search.rises
    is_lopsided = (distances > 10 * distances[::-1]) & (search.sides[::-1] != Side.BOUNDED)
    is_walled = is_lopsided & is_no_parabola.any(axis=0)
    should_rise = search.frame.axes.resolved | ((search.rises > search.margin) & ~is_flat).any(
        axis=0
    )
    # The level ground may be a cone so narrow that every axis leaves it.
    stays_level = abs(search.onward_rise) < jnp.minimum(1e3 * search.margin, 1e-6 * decrease)
    stays_level &= decrease > 16 * search.margin
    return ((is_flat | is_walled) & should_rise).any() | is_flat.all() | stays_level


def _is_stuck(search: Search, decrease: jax.Array) -> jax.Array:
    """Whether a lower point may lie between the axes, since the loss is no smooth bowl."""
    frame, distances, margin = search.frame, search.distances, search.margin
    directions, curvatures, resolved, _ = frame.axes
    on_some_side = lambda side: (search.sides == side).any(axis=0)
    slopes = matmul(frame.gradient, directions)

    # The slope at a probe is twice the chord's on a parabola, and the same as it beyond a kink.
    steepening = (search.secants / distances).sum(axis=0) / (search.rises / distances).sum(axis=0)
    # The first stair of a rounded parabola is straight too, but has the parabola's height.
    heights = search.rises / (curvatures * distances * distances / 2)
    is_straight = ~(steepening > 1.25) & ~((heights > 1 / 4) & (heights < 4)).all(axis=0)
    is_tilted = abs(slopes) * distances.min(axis=0) > margin / 2
    is_cliff = (search.rises > 1e3 * margin).any(axis=0)
    rises_on_both = (search.sides == Side.RISES).all(axis=0)
    is_kink = rises_on_both & is_straight & (resolved | is_tilted | is_cliff)
    # With no curvature to speak of, a slope may last while the parameters change by half.
    lasts = jnp.where(resolved, distances.max(axis=0), frame.sizes / 2)
    still_falls = abs(slopes) * lasts > margin
    leads_down = still_falls | (resolved & (slopes / curvatures * slopes / 2 > margin))
    is_unexplored = on_some_side(Side.SEARCHING) | (on_some_side(Side.CURVES_AWAY) & leads_down)
    # An inner solver's tolerance leaves a gradient a little off. One that is far off is wrong.
    falls = _falls(search).clip(0)
    promised = jnp.where(rises_on_both, falls / search.rises * falls / 4, 0)
    is_wrong = promised > margin + 1e-5 * (decrease + abs(frame.value))
    # The way down meets a wall that the curvature does not show.
    is_sudden = (falls > 0) & (search.rises > 1e6 * abs(curvatures) * distances**2)
    is_blocked = resolved & leads_down & rises_on_both & is_sudden.any(axis=0)
    return (is_kink | is_unexplored | is_wrong | is_blocked | on_some_side(Side.UNDEFINED)).any()


def _undetermined(search: Search, eps: float) -> jax.Array:
    """The parameters that have a share in some axis along which the loss does not hold them."""
    directions, _, resolved, scale = search.frame.axes
    is_close = search.distances.min(axis=0) <= eps**0.5 * search.frame.sizes
    is_held = (search.sides == Side.RISES).all(axis=0) & is_close & ~search.is_zero
    is_loose = (~resolved & ~is_held) | (search.sides == Side.CURVES_AWAY).any(axis=0)
    shares = jnp.where(is_loose, (scale[:, None] * directions) ** 2, 0).sum(axis=1)
    return jnp.where(scale > 0, shares > 1e3 * eps, ((directions != 0) & is_loose).any(axis=1))
