"""Trust-region steps until they stall, one sample at a time."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradtx.arrays.numerics import norm
from gradtx.linalg import vectors as v
from gradtx.linalg.vectors import Vector
from gradtx.second_order.models import Proposal
from gradtx.second_order.objective import Domain, Point
from gradtx.second_order.trust_region import Trial, Verdict, assess, is_poor, next_trial
from gradtx.solvers.geometry import Geometry, Sample
from gradtx.solvers.record import Run, with_step
from gradtx.solvers.result import RUNNING

_MOST_IDLE = 4
_STEPS_BETWEEN_LEAPS = 32
_MOST_CORRECTIONS = 3  # Of one step. Each has a quarter of the last one's radius.


class Descent(NamedTuple):
    run: Run
    here: Sample
    trial: Trial  # Its point is the next to be sampled.
    verdict: Verdict
    uncorrected: Sample
    corrections: jax.Array  # Of the trial, so far.
    is_jump: jax.Array  # The next point is taken whatever its loss.
    is_leap: jax.Array  # The next point is a guess, and is taken if it is lower.
    anchor: Vector  # A pattern move doubles the way from here.
    is_round: jax.Array
    largest: Any  # What the geometry remembers.
    least_remaining: jax.Array
    idle: jax.Array
    going: jax.Array

    @property
    def is_modelled(self) -> jax.Array:
        return ~self.is_jump & ~self.is_leap

    @property
    def is_correction(self) -> jax.Array:
        return self.corrections > 0


def begin(
    geometry: Geometry, run: Run, bounds: Any, x: Vector, radius: jax.Array, is_round: jax.Array
) -> Descent:
    """From `x`, with a first `radius` that is a share of its length."""
    zero, no = jnp.zeros_like(radius), jnp.array(False)
    matrix = jnp.zeros(geometry.shape, zero.dtype) if geometry.is_dense else None
    blank = Sample(run.best, zero, matrix)
    return Descent(
        run=run,
        here=blank,
        trial=Trial(x, zero, Proposal(v.zeros_like(x), zero, zero, zero, no)),
        verdict=Verdict(no, no, radius, bounds and v.zeros_like(x)),
        uncorrected=blank,
        corrections=jnp.int32(0),
        is_jump=~no,
        is_leap=no,
        anchor=x,
        is_round=is_round,
        largest=jnp.zeros((2, v.size(x)), zero.dtype) if geometry.is_dense else None,
        least_remaining=zero + jnp.inf,
        idle=jnp.int32(0),
        going=run.status == RUNNING,
    )


def underflow(point: Point) -> float:
    """The least change in a loss that still has all its digits."""
    info = jnp.finfo(point.value.dtype)
    return float(info.tiny / info.eps)


def step(
    geometry: Geometry, old: Descent, sample: Sample, bounds: Any, max_steps: jax.Array
) -> Descent:
    """Judge the sample at the last trial, and choose the next."""
    domain = geometry.domain(bounds, sample.point.x)
    new = _judged(geometry, domain, old, sample)
    new = new._replace(run=_recorded(old, new, max_steps))
    new = _with_model_step(geometry, domain, old, new)
    new = _with_progress(domain, old, new)
    new = _with_guess(domain, old, new)
    going = new.going & (new.run.status == RUNNING) & (new.run.steps < max_steps)
    return new._replace(going=going)


def _judged(geometry: Geometry, domain: Domain, old: Descent, sample: Sample) -> Descent:
    """Move to the sample, or stay, or put the verdict off until the step has been corrected."""
    start, rounding = old.here.point, old.here.rounding
    is_better = sample.point.finite & (sample.point.value < old.uncorrected.point.value)
    is_setback = old.is_correction & ~is_better
    sample = v.select(is_setback, old.uncorrected, sample)
    point = sample.point
    can_correct = old.is_modelled & ~is_setback & (old.corrections < _MOST_CORRECTIONS)
    needs_correction = can_correct & is_poor(start, old.trial, point, rounding) & geometry.is_dense

    is_lower = point.value < start.value - rounding
    is_tidier = (point.value <= start.value) & geometry.is_stationary(sample, domain.bounds)
    has_leapt = old.is_leap & point.finite & (is_lower | is_tidier)
    no = jnp.array(False)
    unjudged = old.verdict._replace(accepted=old.is_jump | has_leapt, exhausted=no)
    judged = assess(domain, start, old.trial, point, old.verdict, rounding, 4 * rounding)
    verdict = v.select(old.is_modelled & ~needs_correction, judged, unjudged)
    return old._replace(
        here=v.select(verdict.accepted, sample, old.here),
        verdict=verdict,
        uncorrected=sample,
        corrections=jnp.where(needs_correction, old.corrections + 1, 0),
        is_jump=no,
    )


def _recorded(old: Descent, new: Descent, max_steps: jax.Array) -> Run:
    run, point, is_first = old.run, new.here.point, old.run.evaluations == 0
    has_moved = new.verdict.accepted & (~old.is_jump | (point.value < run.best.value))
    is_step = has_moved & (run.steps < max_steps) & ~is_first
    run = v.select(is_first, run._replace(best=point, first_value=point.value), run)
    return with_step(run, point, 1, is_step, show_best=True)


def _with_model_step(geometry: Geometry, domain: Domain, old: Descent, new: Descent) -> Descent:
    """The next trial by the quadratic model, unless the step just taken was sure to be the last."""
    point, verdict, last = new.here.point, new.verdict, old.trial.proposal
    # A straight step climbs the wall of a curved valley. Before it is judged, a short one from
    # there, by that point's own model, may come back down.
    base = v.select(new.is_correction, new.uncorrected, new.here)
    curvature, largest = geometry.curvature(base, domain.bounds, old.largest, old.is_round)
    length = norm(v.each(jnp.multiply, curvature.scale, point.x))
    first_radius = jnp.where(length > 0, verdict.radius * length, jnp.inf)
    verdict = verdict._replace(
        radius=jnp.where(old.is_jump, first_radius, verdict.radius),
        free=v.select(verdict.accepted, domain.free_entries(point), verdict.free),
    )
    is_last = verdict.accepted & old.is_modelled
    is_last &= geometry.needs_no_check(last.remaining, old.here.rounding)
    is_last &= v.equal(verdict.free or [], old.verdict.free or [])
    radius = jnp.where(new.is_correction, last.length / 4**new.corrections, verdict.radius)
    # A tiny radius ends the solve at its first product. Unlike a `cond`, it does under `vmap` too.
    radius = jnp.where(is_last, geometry.eps * last.length, radius)
    trial = next_trial(domain, base.point, curvature, curvature.model(verdict.free).propose(radius))
    return new._replace(
        trial=v.select(new.is_correction | is_last, old.trial._replace(x=trial.x), trial),
        verdict=verdict,
        largest=v.select(new.is_correction, old.largest, largest),
        going=~is_last,
    )


def _with_progress(domain: Domain, old: Descent, new: Descent) -> Descent:
    """Stop when the model promises nothing more, or the steps gain nothing."""
    point, verdict, proposal = new.here.point, new.verdict, new.trial.proposal
    has_fallen = old.here.point.value - point.value > old.here.rounding
    # Below the loss's rounding, the model's promise still shows whether the steps gain digits.
    gains_digits = proposal.remaining < 0.5 * old.least_remaining
    has_progressed = verdict.accepted & (has_fallen | gains_digits)
    is_small = verdict.accepted | (old.trial.promised <= 16 * old.here.rounding)
    is_idle = is_small & (verdict.radius <= old.verdict.radius) & ~new.is_correction & ~old.is_leap
    idle = jnp.where(has_progressed, 0, old.idle + is_idle)

    enough = jnp.maximum(new.here.rounding / 1e4, underflow(point))
    is_whole = v.equal(verdict.free or [], domain.free_entries(point) or [])
    # One step is always tried, since a caller may need digits that the loss does not show.
    is_done = (proposal.remaining <= enough) & ~proposal.curves_down & is_whole & ~old.is_jump
    has_stalled = is_done | (verdict.exhausted & ~verdict.accepted) | (idle >= _MOST_IDLE)
    return new._replace(
        least_remaining=jnp.minimum(old.least_remaining, proposal.remaining),
        idle=idle,
        going=new.going & ~has_stalled,
    )


def _with_guess(domain: Domain, old: Descent, new: Descent) -> Descent:
    """Now and then, try a guess in place of the model's step."""
    run, point = new.run, new.here.point
    is_step, has_leapt = run.steps > old.run.steps, old.is_leap & new.verdict.accepted
    # A pattern move, as in Hooke and Jeeves's search, ends a crawl over bumps or along a valley.
    is_lower = point.value < old.here.point.value - old.here.rounding
    leaps = (has_leapt & is_lower) | (is_step & (run.steps % _STEPS_BETWEEN_LEAPS == 0))
    landing = domain.move(point.x, v.difference(point.x, old.anchor))
    # A loss that tends to 0 at 0 would shrink until it underflows, so try that point itself.
    snap = lambda x, extent: jnp.where(abs(x) < domain.eps**0.25 * extent, 0, x)
    origin = domain.project(v.each(snap, point.x, run.extent))
    vanishes = is_step & (abs(point.value) < domain.eps**2 * run.first_value)
    vanishes &= ~v.equal(origin, point.x)
    x = v.select(vanishes, origin, v.select(leaps, landing, new.trial.x))
    return new._replace(
        trial=new.trial._replace(x=x),
        is_leap=leaps | vanishes,
        anchor=v.select(old.is_leap & ~has_leapt, point.x, old.anchor),
        going=new.going | vanishes,
    )
