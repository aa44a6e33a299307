"""Descends and tests the result, again and again, until a status is decided.

The loops here call two kinds of function in turn. An `Oracle` holds the user's function, and the
stages hold the solver's logic and depend only on the number of parameters. Under a trace the loops
become one program. Otherwise they run in Python, so that a new loss compiles only its oracle.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradtx.arrays.loops import repeat
from gradtx.arrays.numerics import norm
from gradtx.linalg import vectors as v
from gradtx.linalg.vectors import Vector
from gradtx.second_order.objective import Point
from gradtx.solvers import convergence, descent
from gradtx.solvers.convergence import Evaluated, Search
from gradtx.solvers.descent import Descent
from gradtx.solvers.frame import frame_at
from gradtx.solvers.geometry import FEW_PARAMETERS, Geometry
from gradtx.solvers.magnification import next_gain, with_gain
from gradtx.solvers.outcome import Outcome, conclude
from gradtx.solvers.record import Run
from gradtx.solvers.result import (
    CONVERGED,
    OUT_OF_STEPS,
    PLATEAU,
    RUNNING,
    SEARCH_FAILED,
    UNBOUNDED,
    first_that_holds,
)

_MOST_TESTS = 30  # In one attempt.
_FEWEST_STEPS = 20  # That must be left for another attempt.


class Oracle(NamedTuple):
    evaluate: Callable[[Vector], tuple]
    probe: Callable[[jax.Array], tuple[jax.Array, jax.Array]]
    report: Callable[[Run], None] | None = None


class Solve(NamedTuple):
    """Between two descents."""

    run: Run
    bounds: Any
    start: Vector
    x: Vector  # Where the next descent starts.
    radius: jax.Array  # Its first, as a share of the parameters' length.
    is_round: jax.Array  # The last attempt drops the scaling, so as to set off another way.
    max_steps: jax.Array
    limit: jax.Array  # The count of steps at which this attempt gives way to the next.
    attempt: jax.Array
    tests: jax.Array
    end: Point  # Of the best attempt so far.
    ending: jax.Array  # Its status.
    going: jax.Array


def prepare(
    geometry: Geometry, run: Run, bounds: Any, start: Vector, max_steps: int, retries: bool
) -> Solve:
    """From the run's best point. If that ends in doubt, any `retries` are from `start`."""
    return Solve(
        run=run,
        bounds=bounds,
        start=start,
        x=run.best.x,
        radius=jnp.asarray(geometry.first_radii[0], run.best.value.dtype),
        is_round=jnp.array(False),
        max_steps=jnp.int32(max_steps),
        limit=_limit(geometry, run, jnp.int32(max_steps)) if retries else jnp.int32(max_steps),
        attempt=jnp.int32(0 if retries else len(geometry.first_radii) - 1),
        tests=jnp.int32(0),
        end=run.best,
        ending=jnp.int32(RUNNING),
        going=run.status == RUNNING,
    )


def _limit(geometry: Geometry, run: Run, max_steps: jax.Array) -> jax.Array:
    """Where steps are cheap, a run that crawls along a valley may do better from the start."""
    if not geometry.is_dense or geometry.shape[1] > FEW_PARAMETERS:
        return max_steps
    return run.steps + jnp.minimum(jnp.maximum(max_steps // 5, 200), max_steps - run.steps)


def finish(parts: Callable[[Any], tuple[Oracle, Callable]], solve: Solve) -> Run:
    """`parts` gives the oracle for a magnification of the residuals, and `stage`.

    That binds a piece of the solver's logic to the geometry, and may compile it.
    """
    return repeat(
        lambda solve: _descend_and_test(*parts(solve.run.magnification), solve), solve
    ).run


def _descend_and_test(oracle: Oracle, stage: Callable, solve: Solve) -> Solve:
    def step(old: Descent) -> Descent:
        new = stage(_step)(old, oracle.evaluate(old.trial.x), solve.bounds, solve.limit)
        if oracle.report:
            oracle.report(new.run)
        return new

    def probe(search: Search) -> Search:
        straight = Evaluated(search.points, *oracle.probe(search.points))
        points, matters = stage(_on_valley_floors)(search, straight.gradients)
        again = lambda: Evaluated(points, *oracle.probe(points))
        return stage(_advance)(search, straight, v.when(matters, again, straight))

    stalled = repeat(step, stage(_begin)(solve))
    search = repeat(probe, stage(_begin_test)(solve, stalled))
    return stage(_conclude)(solve, stalled, search)


def _step(geometry: Geometry, old: Descent, evaluated: tuple, *limits: Any) -> Descent:
    return descent.step(geometry, old, geometry.sample(*evaluated), *limits)


def _on_valley_floors(geometry: Geometry, *args: Any) -> tuple[jax.Array, jax.Array]:
    return convergence.on_valley_floors(*args)


def _advance(geometry: Geometry, *args: Any) -> Search:
    return convergence.advance(*args)


def _begin(geometry: Geometry, solve: Solve) -> Descent:
    return descent.begin(geometry, solve.run, solve.bounds, solve.x, solve.radius, solve.is_round)


def _begin_test(geometry: Geometry, solve: Solve, stalled: Descent) -> Search:
    point = stalled.here.point
    axes = geometry.axes(stalled.here, solve.bounds, stalled.trial.proposal)
    x, gradient, start, extent = map(
        v.ravel, (point.x, point.gradient, solve.start, stalled.run.extent)
    )
    bounds = solve.bounds and tuple(map(v.ravel, solve.bounds))
    frame = frame_at(x, point.value, gradient, bounds, axes, start, extent)
    rounding = stalled.here.rounding + descent.underflow(point)
    rounding += jnp.where(point.value == 0, _noise_at_zero(geometry.eps, axes.scale, extent), 0)
    if not geometry.is_dense:  # Its samples have no curvature to tell this part from.
        rounding += (geometry.eps * norm([axes.scale * x])) ** 2
    search = convergence.begin(frame, rounding, geometry.eps, geometry.squares)
    # A run that is out of steps while the model still promises much has nothing to prove.
    promised = (gradient * (x - frame.newton)).sum() / 2
    is_midway = promised > 1e-3 * abs(point.value) + 1e3 * search.margin
    is_cut_short = is_midway & (stalled.run.steps >= solve.limit)
    return search._replace(going=search.going & (stalled.run.status == RUNNING) & ~is_cut_short)


def _noise_at_zero(eps: float, scale: jax.Array, extent: jax.Array) -> jax.Array:
    """A loss of 0 at 0 has no rounding. This spares the search some hundred orders of magnitude."""
    least = v.nonzero(scale * jnp.minimum(v.nonzero(extent), 1), jnp.inf).min()
    return jnp.nan_to_num((eps**2 * least) ** 2, posinf=0)


def _is_faint(geometry: Geometry, solve: Solve, stalled: Descent) -> jax.Array:
    """Whether the descent stalled only because its loss underflows, which proves nothing."""
    run, here = stalled.run, stalled.here
    has_stalled = (run.status == RUNNING) & (run.steps < solve.limit)
    is_too_small = here.rounding < descent.underflow(here.point)
    return has_stalled & is_too_small & ~geometry.is_stationary(here, solve.bounds)


def _conclude(geometry: Geometry, solve: Solve, stalled: Descent, search: Search) -> Solve:
    is_faint = _is_faint(geometry, solve, stalled)
    outcome = conclude(search, geometry.eps, stalled.run.first_value - stalled.here.point.value)
    status = _status(geometry, solve, stalled, search, outcome, is_faint)
    concluded = _with_best_end(solve, stalled, search, outcome, status)
    concluded = _with_next_descent(geometry, concluded, search, outcome, status)
    if not geometry.squares:
        return concluded
    gain = next_gain(stalled.run.magnification)
    magnified = solve._replace(
        run=with_gain(stalled.run, gain),
        x=stalled.here.point.x,
        radius=jnp.full_like(solve.radius, jnp.inf),
        end=solve.end._replace(value=solve.end.value * gain**2),
    )
    return v.select(is_faint & (gain > 1), magnified, concluded)


def _status(
    geometry: Geometry,
    solve: Solve,
    stalled: Descent,
    search: Search,
    outcome: Outcome,
    is_faint: jax.Array,
) -> jax.Array:
    """The test's own status, unless the run's course overrules it."""
    run, point = stalled.run, stalled.here.point
    # Down a slope with no curvature, the parameters grow until their rounding hides it.
    is_far_out = v.peak(point.x) > jnp.maximum(v.peak(solve.start), 1) / (100 * geometry.eps)
    is_lost = is_far_out & outcome.is_doubtful
    # The bold steps of a retry can land where rounding hides all effect of the parameters.
    is_stranded = is_lost & (solve.ending != RUNNING) & (outcome.status == CONVERGED)
    is_level = abs(v.dot(point.gradient, point.x)) < geometry.eps**0.5 * abs(point.value)
    lacks_digits = geometry.eps * search.frame.length**2 < descent.underflow(point)
    return first_that_holds(
        (run.status != RUNNING, run.status),
        (is_faint & lacks_digits, PLATEAU),
        (is_lost & (point.value < 0), jnp.where(is_level, PLATEAU, UNBOUNDED)),
        (is_stranded, PLATEAU),
        ((run.steps >= solve.limit) & (outcome.status != CONVERGED), OUT_OF_STEPS),
        ((solve.tests >= _MOST_TESTS) & (outcome.status == RUNNING), SEARCH_FAILED),
        otherwise=outcome.status,
    )


def _with_best_end(
    solve: Solve, stalled: Descent, search: Search, outcome: Outcome, status: jax.Array
) -> Solve:
    """This attempt's end replaces an earlier one if it is lower, or level with an unsure one."""
    run, point = stalled.run, stalled.here.point
    # Success is claimed for the minimum that was tested, even if noise makes another look lower.
    place, value, gradient = outcome.minimum
    minimum = Point(v.unravel(place, point.x), value, v.unravel(gradient, point.x))
    end, is_decided = v.select(status == CONVERGED, minimum, run.best), status != RUNNING
    is_lower = end.value < solve.end.value - search.margin
    is_no_higher = point.finite & (point.value <= solve.end.value + search.margin)
    is_firm = (solve.ending == CONVERGED) | (solve.ending == PLATEAU)
    counts = is_decided & ((solve.ending == RUNNING) | is_lower | (is_no_higher & ~is_firm))
    end, ending = v.select(counts, (end, status), (solve.end, solve.ending))
    run = run._replace(
        best=v.select(is_decided, end, run.best),
        undetermined=v.select(counts, v.unravel(outcome.undetermined, point.x), run.undetermined),
        evaluations=run.evaluations + search.rounds * len(search.points),
    )
    return solve._replace(run=run, end=end, ending=ending)


def _with_next_descent(
    geometry: Geometry, solve: Solve, search: Search, outcome: Outcome, status: jax.Array
) -> Solve:
    """From the lower point that the test found, or from the start, or from the best end."""
    run, radii = solve.run, jnp.asarray(geometry.first_radii, solve.radius.dtype)
    is_decided = status != RUNNING
    has_room = (solve.attempt + 1 < len(radii)) & (run.steps < solve.max_steps - _FEWEST_STEPS)
    again = is_decided & (status != UNBOUNDED) & outcome.is_doubtful & ~search.is_zero & has_room
    resumes = is_decided & ~again & (solve.ending == OUT_OF_STEPS) & (run.steps < solve.max_steps)
    going, attempt = ~is_decided | again | resumes, solve.attempt + again
    x = v.select(resumes, solve.end.x, v.unravel(outcome.x, solve.x))
    limit = jnp.where(resumes, solve.max_steps, solve.limit)
    run = run._replace(
        extent=v.select(again, v.each(jnp.abs, solve.start), run.extent),
        status=jnp.where(going, RUNNING, solve.ending),
    )
    return solve._replace(
        run=run,
        x=v.select(again, solve.start, x),
        limit=jnp.where(again, _limit(geometry, run, solve.max_steps), limit),
        radius=jnp.where(again, radii[attempt], jnp.inf),
        is_round=again & (attempt == len(radii) - 1),
        attempt=attempt,
        tests=jnp.where(again, 0, solve.tests + 1),
        ending=jnp.where(resumes, RUNNING, solve.ending),
        going=going,
    )
