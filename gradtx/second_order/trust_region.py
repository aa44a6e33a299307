"""One step of a trust-region method, on any quadratic model."""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from gradtx.arrays.loops import while_loop
from gradtx.core.buffers import Shared
from gradtx.core.leaves import Layout
from gradtx.core.rule import Buffers, Context, Declared, Kind
from gradtx.linalg import vectors as v
from gradtx.linalg.vectors import Product, Vector
from gradtx.second_order.models import Curvature, Model, Proposal
from gradtx.second_order.objective import Domain, Objective, Point, unblocked
from gradtx.second_order.search import IGNORES_INPUT, Search
from gradtx.settings import Leaves, Scalar


class Trial(NamedTuple):
    """A point to try, and the decrease that the model has `promised` there."""

    x: Vector
    promised: jax.Array
    proposal: Proposal  # Before any bound has cut it short.


class Verdict(NamedTuple):
    accepted: jax.Array
    exhausted: jax.Array  # No shorter step could show a gain.
    radius: jax.Array
    free: Vector | None


def next_trial(domain: Domain, start: Point, curvature: Curvature, proposal: Proposal) -> Trial:
    step, promised = proposal.step, proposal.decrease
    if domain.bounds:
        step, promised = _within_bounds(domain, start, curvature, proposal)
    return Trial(domain.move(start.x, step), promised, proposal._replace(solve=None))


def is_poor(start: Point, trial: Trial, point: Point, resolution: jax.Array) -> jax.Array:
    """Whether a step fell so far short of its promise that it is worth a correction."""
    gained = start.value - point.value
    return point.finite & (gained < 0.75 * trial.promised) & (trial.promised > 1e3 * resolution)


def corrected(
    domain: Domain, start: Point, curvature: Curvature, solve: Product, point: Point
) -> Vector:
    """A straight step climbs the wall of a curved valley. This steps back down from there."""
    expected = v.add_scaled(start.gradient, 1, curvature.product(v.difference(point.x, start.x)))
    return domain.move(point.x, solve(v.difference(expected, point.gradient)))


def assess(
    domain: Domain,
    start: Point,
    trial: Trial,
    point: Point,
    old: Verdict,
    resolution: jax.Array,
    slack: Scalar = 0.0,
) -> Verdict:
    """Whether to take a step, which may raise the loss by `slack`, and the next one's limits."""
    proposal, promised = trial.proposal, trial.promised
    # Where rounding hides the change in value, the gradients at both ends still tell it.
    gained, moved = start.value - point.value, v.difference(point.x, start.x)
    by_slope = -v.dot(v.each(lambda a, b: a / 2 + b / 2, start.gradient, point.gradient), moved)
    hidden = (gained == 0) | (jnp.maximum(abs(gained), promised) <= 4 * resolution)
    agreement = jnp.where(hidden, by_slope, gained) / promised
    agreement = jnp.where(point.finite & (promised > 0), agreement, -jnp.inf)
    accepted = (agreement > 1e-4) & (gained >= -slack)

    kept = jnp.where(jnp.isinf(old.radius), proposal.length, old.radius)
    # What bounds cut off counts against the radius. A shorter step turns toward the gradient.
    merit = agreement * promised / proposal.decrease if domain.bounds else agreement
    radius = jnp.where(merit > 0.75, jnp.maximum(kept, 2 * proposal.length), kept)
    radius = jnp.where(accepted & (merit > 0.25), radius, proposal.length / 4)
    exhausted = v.equal(point.x, start.x) | ~(proposal.decrease > resolution / 100)
    exhausted |= hidden & (agreement > 0.25)
    if not (domain.bounds and old.free):
        return Verdict(accepted, exhausted, radius, None)

    # The step may push against a bound that the gradient does not. Fix those entries too.
    free = v.masked(old.free, unblocked(start.x, proposal.step, domain.bounds))
    is_good = accepted & (agreement > 0.75) & (promised > proposal.decrease / 2)
    retry = ~v.equal(free, old.free) & ~is_good
    return Verdict(
        accepted & ~retry, exhausted & ~retry, jnp.where(retry, old.radius, radius), free
    )


class _Attempts(NamedTuple):
    point: Point
    verdict: Verdict
    evaluations: jax.Array

    @property
    def done(self) -> jax.Array:
        return self.verdict.accepted | self.verdict.exhausted | (self.evaluations >= 200)


def _trust_step(
    objective: Objective, start: Point, curvature: Curvature, radius: jax.Array, skip: jax.Array
) -> _Attempts:
    """Shrink the radius until the loss follows the model, or until only rounding is left."""
    resolution = objective.resolution(start.value)

    def attempt(model: Model, old: _Attempts) -> _Attempts:
        proposal = model.propose(old.verdict.radius)
        trial = next_trial(objective, start, curvature, proposal)
        first = point = objective.at(trial.x)
        poor = is_poor(start, trial, first, resolution) & (proposal.solve is not None)
        if solve := proposal.solve:
            again = lambda: objective.at(corrected(objective, start, curvature, solve, first))
            other = v.when(poor, again, first)
            point = v.select(other.finite & (other.value < first.value), other, first)
        verdict = assess(objective, start, trial, point, old.verdict, resolution)
        return _Attempts(
            v.select(verdict.accepted, point, start), verdict, old.evaluations + 1 + poor
        )

    def on_one_model(first: _Attempts) -> _Attempts:
        model, free = curvature.model(first.verdict.free), first.verdict.free
        going = lambda new: ~new.done & v.equal(new.verdict.free or [], free or [])
        return while_loop(going, lambda old: attempt(model, old), first)

    untried = Verdict(jnp.array(False), skip, radius, objective.free_entries(start))
    first = _Attempts(start, untried, jnp.int32(0))
    if not objective.bounds:
        return on_one_model(first)
    return while_loop(lambda attempts: ~attempts.done, on_one_model, first)


def _within_bounds(
    objective: Domain, start: Point, curvature: Curvature, proposal: Proposal
) -> tuple[Vector, jax.Array]:
    """The step cut at the first bound or bent along more of them, whichever the model prefers."""
    x, step = start.x, proposal.step
    bent = v.difference(objective.project(v.add_scaled(x, 1, step)), x)
    inside = v.each(lambda s, a, b: jnp.where((b == 0) | (a + s == a + b), 1, b / s), step, x, bent)
    # A little further, so that the entry lands on its bound and not an ulp short of it.
    share = jnp.minimum(v.least(inside) * (1 + objective.eps**0.5), 1)

    def decrease(share: jax.Array) -> jax.Array:
        s = v.difference(objective.project(v.add_scaled(x, share, step)), x)
        slope = v.add_scaled(objective.projected_gradient(start), 0.5, curvature.product(s))
        return -v.dot(s, slope)

    shares = jnp.maximum(jnp.array([1, 0.3, 0.1, 0.01, 0], share.dtype), share)
    decreases = jax.lax.map(decrease, shares)
    return v.scaled(shares[decreases.argmax()], step), decreases.max()


class TrustRegion(Search):
    """A trust-region method. A subclass says what the curvature is."""

    takes: ClassVar[Kind] = "gradient"
    misplaced = IGNORES_INPUT

    def buffers(self, layout: Layout) -> Declared:
        return super().buffers(layout) | {"radius": Shared(jnp.inf)}

    def curvature(
        self, buffers: Buffers, objective: Objective, start: Point, skip: jax.Array
    ) -> tuple[Curvature, Buffers]:
        """The curvature at `start`, which is not used if the step is skipped, and new buffers."""
        raise NotImplementedError

    def search(
        self,
        inputs: Leaves,
        buffers: Buffers,
        context: Context,
        objective: Objective,
        start: Point,
        skip: jax.Array,
    ) -> tuple[Point, jax.Array, Buffers]:
        if not start.x:
            return start, jnp.int32(0), {}
        curvature, changed = self.curvature(buffers, objective, start, skip)
        point, verdict, evaluations = _trust_step(
            objective, start, curvature, buffers["radius"], skip
        )
        # After a failure, the next step starts afresh.
        radius = jnp.where(verdict.accepted | skip, verdict.radius, jnp.inf)
        return point, evaluations, changed | {"radius": radius}
