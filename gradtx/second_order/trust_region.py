"""One step of a trust-region method, on any quadratic model."""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from gradtx.core.buffers import Shared
from gradtx.core.leaves import Layout
from gradtx.core.rule import Buffers, Context, Declared, Kind
from gradtx.linalg import vectors as v
from gradtx.linalg.vectors import Vector
from gradtx.second_order.models import Curvature, Model, Proposal
from gradtx.second_order.objective import Objective, Point, unblocked
from gradtx.second_order.search import IGNORES_INPUT, Search
from gradtx.settings import Leaves


class Outcome(NamedTuple):
    point: Point
    radius: jax.Array  # For the next step. Infinite after a failure, so that it starts afresh.
    remaining: jax.Array  # The least decrease that the model proved to be all there is.
    curves_down: jax.Array
    first_step: Vector  # The longest that was tried.
    free: Vector | None
    evaluations: jax.Array
    done: jax.Array


def trust_step(
    objective: Objective, start: Point, curvature: Curvature, radius: jax.Array, skip: jax.Array
) -> tuple[Outcome, Callable[[], Model]]:
    """Shrink the radius until the loss follows the model, or until only rounding is left.

    The second result makes the model on the entries that are free at the end.
    """
    resolution = objective.resolution(start.value)

    def attempt(model: Model, old: Outcome) -> Outcome:
        proposal = model.propose(old.radius)
        step, promised = proposal.step, proposal.decrease
        if objective.bounds:
            step, promised = _within_bounds(objective, start, curvature, proposal)
        point = objective.at(objective.move(start.x, step))
        poor = point.finite & (start.value - point.value < 0.75 * promised)
        poor &= (promised > 1e3 * resolution) & (proposal.solve is not None)
        if proposal.solve:
            point = v.when(
                poor, lambda: _corrected(objective, start, curvature, proposal, point), point
            )

        # Where rounding hides the change in value, the gradients at both ends still tell it.
        gained, moved = start.value - point.value, v.difference(point.x, start.x)
        by_slope = -v.dot(v.each(lambda a, b: a / 2 + b / 2, start.gradient, point.gradient), moved)
        hidden = (gained == 0) | (jnp.maximum(abs(gained), promised) <= 4 * resolution)
        agreement = jnp.where(hidden, by_slope, gained) / promised
        agreement = jnp.where(point.finite & (promised > 0), agreement, -jnp.inf)
        accepted = (agreement > 1e-4) & (gained >= 0)

        length = proposal.length
        kept = jnp.where(jnp.isinf(old.radius), length, old.radius)
        # What bounds cut off counts against the radius. A shorter step turns toward the gradient.
        merit = agreement * promised / proposal.decrease if objective.bounds else agreement
        radius = jnp.where(merit > 0.75, jnp.maximum(kept, 2 * length), kept)
        radius = jnp.where(accepted & (merit > 0.25), radius, length / 4)
        exhausted = v.equal(point.x, start.x) | ~(proposal.decrease > resolution / 100)
        exhausted |= hidden & (agreement > 0.25)

        free = old.free
        if objective.bounds and old.free:
            # The step may push against a bound that the gradient does not. Fix those entries too.
            free = v.masked(old.free, unblocked(start.x, proposal.step, objective.bounds))
            retry = ~v.equal(free, old.free) & ~(
                accepted & (agreement > 0.75) & (promised > proposal.decrease / 2)
            )
            accepted, exhausted = accepted & ~retry, exhausted & ~retry
            radius = jnp.where(retry, old.radius, radius)
        done = accepted | exhausted | (old.evaluations >= 200)
        return Outcome(
            v.select(accepted, point, start),
            jnp.where(done & ~accepted, jnp.inf, radius),
            jnp.where(jnp.isinf(old.remaining), proposal.remaining, old.remaining),
            proposal.curves_down,
            v.select(old.evaluations == 0, step, old.first_step),
            free,
            old.evaluations + 1 + poor,
            done,
        )

    def on_one_model(model: Model, first: Outcome) -> Outcome:
        going = lambda new: ~new.done & v.equal(new.free or [], first.free or [])
        return jax.lax.while_loop(going, lambda old: attempt(model, old), first)

    unknown, free = jnp.full_like(radius, jnp.inf), objective.free_entries(start)
    first = Outcome(
        start, radius, unknown, jnp.array(False), v.zeros_like(start.x), free, jnp.int32(0), skip
    )
    if not objective.bounds:
        model = curvature.model(None)
        return on_one_model(model, first), lambda: model
    again = lambda old: on_one_model(curvature.model(old.free), old)
    outcome = jax.lax.while_loop(lambda outcome: ~outcome.done, again, first)
    return outcome, lambda: curvature.model(objective.free_entries(outcome.point))


def _corrected(
    objective: Objective, start: Point, curvature: Curvature, proposal: Proposal, point: Point
) -> Point:
    """A straight step climbs the wall of a curved valley. Step back down, if that is lower."""
    assert proposal.solve
    expected = v.add_scaled(start.gradient, 1, curvature.product(v.difference(point.x, start.x)))
    back = proposal.solve(v.difference(expected, point.gradient))
    other = objective.at(objective.move(point.x, back))
    return v.select(other.finite & (other.value < point.value), other, point)


def _within_bounds(
    objective: Objective, start: Point, curvature: Curvature, proposal: Proposal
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

    def first_radius(self, start: Point, curvature: Curvature) -> jax.Array:
        return jnp.full_like(start.value, jnp.inf)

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
        radius = jnp.where(
            context.count == 0, self.first_radius(start, curvature), buffers["radius"]
        )
        outcome, _ = trust_step(objective, start, curvature, radius, skip)
        return outcome.point, outcome.evaluations, changed | {"radius": outcome.radius}
