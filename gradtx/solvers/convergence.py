"""The test of convergence: along every principal axis, the loss rises on both sides.

Each side of each axis is searched for the distance at which the loss stands clear of its noise.
Arrays with two leading axes run over the two sides, and over the principal axes.
"""

import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp

from gradtx.linalg import vectors as v
from gradtx.solvers import noise
from gradtx.solvers.frame import Frame, Probes
from gradtx.solvers.result import first_that_holds

_CLEAR = 8  # A change stands clear of the noise at so many times that, which is the margin.
_AIM, _NEAR = 6, 96  # The search aims at a rise of so many margins, and accepts up to so many.
_MOST_ROUNDS, _ROUNDS_ONCE_LOWER = 60, 8


class Side(enum.IntEnum):
    SEARCHING = enum.auto()
    RISES = enum.auto()
    FLAT = enum.auto()  # As far as it is sensible to look.
    BOUNDED = enum.auto()
    CURVES_AWAY = enum.auto()  # The floor of a valley could not be followed further.
    UNDEFINED = enum.auto()  # The loss is not finite before it has risen.


class Evaluated(NamedTuple):
    points: jax.Array
    values: jax.Array
    gradients: jax.Array


class Search(NamedTuple):
    frame: Frame
    is_zero: jax.Array  # A sum of squares that rounding cannot tell from 0.
    margin: jax.Array
    points: jax.Array  # To evaluate next.
    distances: jax.Array
    below: jax.Array  # The longest distance that has not risen.
    above: jax.Array  # The shortest that has risen too much.
    sides: jax.Array
    rises: jax.Array
    secants: jax.Array  # The change that the gradient at each side's point stands for.
    onward_rise: jax.Array
    lowest: tuple[jax.Array, jax.Array]  # A value and its point.
    newton: Evaluated
    rounds: jax.Array
    going: jax.Array


def begin(frame: Frame, rounding: jax.Array, eps: float, squares: bool) -> Search:
    """`rounding` is the least noise that the loss can have."""
    margin, axes = _CLEAR * rounding, frame.axes
    longest = frame.sizes * jnp.where(axes.resolved, 1, eps**0.25)
    first = jnp.minimum(_expected(frame, margin), longest)
    distances = jnp.stack([first, first])
    zeros = jnp.zeros_like(distances)
    is_zero = (frame.value <= 2 * rounding) & squares
    return Search(
        frame=frame,
        is_zero=is_zero,
        margin=margin,
        points=frame.points(distances, zeros[0].at[-1].set(first[-1]), zeros[0]),
        distances=distances,
        below=zeros,
        above=zeros + jnp.inf,
        sides=jnp.full(zeros.shape, Side.SEARCHING, jnp.int32),
        rises=zeros,
        secants=zeros,
        onward_rise=margin + jnp.inf,
        lowest=(frame.value, frame.x),
        newton=Evaluated(frame.x, frame.value, frame.gradient),
        rounds=jnp.int32(0),
        going=~is_zero | frame.can_shorten(),
    )


def _expected(frame: Frame, margin: jax.Array) -> jax.Array:
    """The distances at which the curvature gives the rise that is aimed at."""
    return jnp.sqrt(2 * _AIM * margin) / jnp.sqrt(abs(frame.axes.curvatures))


def _reach(frame: Frame, margin: jax.Array) -> jax.Array:
    """How far it is sensible to look along each axis."""
    by_curvature = jnp.where(frame.axes.resolved, 1e3 * _expected(frame, margin), 0)
    return jnp.maximum(frame.sizes, by_curvature)


def on_valley_floors(search: Search, gradients: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The round's points back on the floor of a curved valley, and whether that changes any."""
    moves, decreases = search.frame.way_down(Probes.of(gradients).sides)
    matters = jnp.isfinite(decreases) & (decreases > search.margin / 4)
    moves = jax.lax.collapse(jnp.where(matters[..., None], moves, 0), 0, 2)
    points = search.points.at[: len(moves)].add(moves)
    return search.frame.inside(points), matters.any() & search.going


class _Round(NamedTuple):
    """Each probe where it was lower: straight out along its axis, or on the valley's floor."""

    points: Probes
    values: Probes
    gradients: Probes
    rises: jax.Array
    secants: jax.Array
    lowest: tuple[jax.Array, jax.Array]  # Of all rounds so far.


def _round(search: Search, straight: Evaluated, floors: Evaluated) -> _Round:
    frame, is_lower = search.frame, (floors.values < straight.values)[:, None]
    all_points = jnp.where(is_lower, floors.points, straight.points)
    all_values = jnp.fmin(floors.values, straight.values)
    all_values = jnp.where(jnp.isfinite(all_values), all_values, jnp.inf)
    points, values = Probes.of(all_points), Probes.of(all_values)
    gradients = Probes.of(jnp.where(is_lower, floors.gradients, straight.gradients))
    secants = (gradients.sides * (points.sides - frame.x)).sum(axis=-1)
    best = Probes.searched(all_values).argmin()
    found = all_values[best], all_points[best]
    lowest = v.select(found[0] < search.lowest[0], found, search.lowest)
    return _Round(points, values, gradients, values.sides - frame.value, secants, lowest)


def _is_near(search: Search, rises: jax.Array, margin: jax.Array) -> jax.Array:
    """Whether no much shorter distance is left to try."""
    return (search.distances <= 2.01 * search.below) | (rises <= _NEAR * margin)


def _margin(search: Search, seen: _Round) -> jax.Array:
    """Raised by any noise that this round shows."""
    frame, values = search.frame, seen.values
    line_noise = noise.along_line(seen.points.line, values.line, seen.gradients.line)
    # The first vertex is the point itself, whose value another compilation may round otherwise.
    is_first = (search.rounds == 0) & jnp.isfinite(values.vertex)
    mismatch = jnp.where(is_first, abs(values.vertex - frame.value), 0)
    margin = jnp.maximum(search.margin, _CLEAR * jnp.maximum(line_noise, mismatch))
    # A stair that leads down is taken. It must not pass for noise, as a real slope could.
    is_lowest = seen.lowest[0] >= frame.value - margin
    counts = _is_near(search, seen.rises, margin) & is_lowest & frame.axes.resolved
    stair = noise.of_stairs(search.distances, seen.rises, seen.secants, counts)
    return jnp.maximum(margin, _CLEAR * stair)


def advance(search: Search, straight: Evaluated, floors: Evaluated) -> Search:
    """Take in one round, as it was evaluated before and after `on_valley_floors`."""
    frame, distances, seen = search.frame, search.distances, _round(search, straight, floors)
    points, values, gradients, rises, secants, lowest = seen
    margin = _margin(search, seen)
    reach = _reach(frame, margin)

    # A point that is further out has more rounding. Only along a level axis does that tell.
    outward = jnp.where(frame.axes.resolved, 1, 1 + jnp.minimum(distances / reach, 1))
    has_risen = rises > outward**2 * margin
    is_settled = has_risen & _is_near(search, rises, margin)
    # Whether the way back to the valley's floor helped or overshot, a rise off it proves nothing.
    has_moved = Probes.of(abs(straight.values - floors.values)).sides > rises
    curves_away = has_moved & (frame.way_down(gradients.sides)[1] > rises / 2)
    is_bounded, onward_rise = ~frame.axes.directions.any(axis=0), values.onward - frame.value
    if frame.bounds:
        is_bounded |= (Probes.of(straight.points).sides != frame.on_axes(distances)).any(axis=-1)
        onward_rise = jnp.where((points.onward == frame.onward).all(), onward_rise, jnp.inf)
    # A loss that depends only on the direction of some parameters breaks at 0, which is no wall.
    is_scale_free = (points.shrunk != frame.x).any() & (abs(values.shrunk - frame.value) <= margin)
    sides = first_that_holds(
        (is_settled & is_scale_free & ~frame.axes.resolved, Side.FLAT),
        (is_settled & jnp.isinf(rises), Side.UNDEFINED),
        (is_settled & curves_away, Side.CURVES_AWAY),
        (is_settled, Side.RISES),
        (~has_risen & is_bounded, Side.BOUNDED),
        (~has_risen & (distances >= reach), Side.FLAT),
        otherwise=Side.SEARCHING,
    )

    below = jnp.where(has_risen, search.below, distances)
    is_still_above = (search.above > distances) & (margin <= 2 * search.margin)
    above = jnp.where(has_risen, distances, jnp.where(is_still_above, search.above, jnp.inf))
    further = _next_distances(search, rises / (_AIM * margin), below, above, reach)

    is_searching, rounds = sides == Side.SEARCHING, search.rounds + 1
    vertex, depths = _parabolas(distances, rises, sides)
    has_tried_vertex = (search.sides != Side.SEARCHING).all()
    shortens = frame.can_shorten() & (values.shortest <= frame.value + _NEAR * margin)
    going = is_searching.any() | ((depths.sum() > margin) & ~has_tried_vertex)
    going &= rounds < jnp.where(lowest[0] < frame.value - margin, _ROUNDS_ONCE_LOWER, _MOST_ROUNDS)
    going &= ~shortens & ~search.is_zero

    is_tame = frame.axes.resolved & (abs(rises) <= _NEAR * margin).all(axis=0)
    line = jnp.where(is_tame, distances[0], 0) / jnp.sqrt(is_tame.sum(dtype=margin.dtype).clip(1))
    distances = jnp.where(is_searching & going, further, distances)
    return search._replace(
        margin=margin,
        points=frame.points(distances, line, vertex),
        distances=distances,
        below=below,
        above=above,
        sides=sides,
        rises=rises,
        secants=secants,
        onward_rise=onward_rise,
        lowest=v.select(shortens, (margin - jnp.inf, points.shortest), lowest),
        newton=Evaluated(points.newton, values.newton, gradients.newton),
        rounds=rounds,
        going=going,
    )


def _next_distances(
    search: Search, shares: jax.Array, below: jax.Array, above: jax.Array, reach: jax.Array
) -> jax.Array:
    """`shares` has each rise over the one that is aimed at."""
    distances, sizes = search.distances, search.frame.sizes
    as_parabola = jnp.where(jnp.isinf(shares), 1 / 64, jax.lax.rsqrt(shares))
    guess = distances * jnp.where(shares > 1 / (_AIM * _CLEAR), jnp.maximum(as_parabola, 1e-6), 8)
    # The last stretch is walked, so that a narrow feature beyond a plateau is not jumped over.
    is_walked = ~search.frame.axes.resolved & (shares == 0)
    guess = jnp.minimum(guess, jnp.where(is_walked, distances + reach / 8, reach))
    guess = jnp.where(distances >= sizes, guess, jnp.minimum(guess, sizes))
    between = jnp.where(above <= 2 * below, above, jnp.sqrt(below) * jnp.sqrt(above))
    return jnp.where((below > 0) & jnp.isfinite(above), between, guess)


def _parabolas(distances: jax.Array, rises: jax.Array, sides: jax.Array) -> tuple[jax.Array, ...]:
    """Through the values alone on each axis: the vertex, and its depth."""
    chords, both = rises / distances, (sides == Side.RISES).all(axis=0)
    bends = chords.sum(axis=0) / distances.sum(axis=0)
    slopes = chords[0] - bends * distances[0]
    vertex = jnp.where(both, -slopes / bends / 2, 0)
    return vertex, jnp.where(both, -vertex * slopes / 2, 0)
