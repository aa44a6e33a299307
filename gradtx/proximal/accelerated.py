"""Accelerated proximal gradient."""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from gradtx.arrays.loops import while_loop
from gradtx.core.algebra import chain
from gradtx.core.leaves import Layout
from gradtx.core.rule import Buffers, Context, Declared, Kind, Rule
from gradtx.core.transformation import Stage, recipe, rule_of
from gradtx.linalg import vectors as v
from gradtx.proximal.penalty import Penalty, natural_size, uniform
from gradtx.proximal.stages import Proximal, check_seen
from gradtx.second_order.memory import Memory, zero_vector
from gradtx.second_order.objective import Objective, Point
from gradtx.second_order.search import IGNORES_INPUT, Search
from gradtx.settings import Leaves


class _Trial(NamedTuple):
    end: Point
    size: jax.Array
    momentum: jax.Array
    overshot: jax.Array
    evaluations: jax.Array
    done: jax.Array


class Accelerated(Search):
    penalties: tuple[Proximal, ...]

    takes: ClassVar[Kind] = "gradient"
    misplaced = IGNORES_INPUT

    def buffers(self, layout: Layout) -> Declared:
        def start(_: Any) -> dict:
            vectors = {name: zero_vector(layout) for name in ("move", "gradient_change")}
            return vectors | {name: jnp.zeros((), layout.dtype) for name in ("step_size", "streak")}

        return super().buffers(layout) | {"acceleration": Memory(start)}

    def search(
        self,
        inputs: Leaves,
        buffers: Buffers,
        context: Context,
        objective: Objective,
        start: Point,
        skip: jax.Array,
    ) -> tuple[Point, jax.Array, Buffers]:
        check_seen(context)
        penalty = Penalty(self.penalties, objective.space)
        old, total = buffers["acceleration"], start.value + penalty.value(start.x)
        noise = 4 * (objective.resolution(start.value) + objective.resolution(total))

        def attempt(trial: _Trial) -> _Trial:
            size, momentum = trial.size, trial.momentum
            # Extrapolating the gradient too, which is exact for a quadratic, spares an evaluation.
            # So the loss is only ever evaluated at points that a projection allows.
            ahead = v.add_scaled(start.x, momentum, old["move"])
            slope = v.add_scaled(start.gradient, momentum, old["gradient_change"])
            z = penalty.descend(ahead, slope, uniform(size, ahead))
            end = objective.at(objective.project(z))

            correction, move = v.difference(end.x, ahead), v.difference(end.x, start.x)
            room = v.dot(v.scaled(1 / size, correction), correction)
            curvature = v.dot(v.difference(end.gradient, slope), correction)
            ceiling = jnp.where(
                momentum > 0,
                total - penalty.value(end.x),
                start.value + v.dot(start.gradient, move) + room / 2,
            )
            short = end.finite & (curvature <= room)
            good = short & (end.value <= ceiling + noise)
            shorter = size * jnp.where(end.finite, jnp.clip(0.9 * room / curvature, 1e-3, 0.7), 0.1)
            shorter = jnp.where(short | jnp.isnan(shorter), size / 2, shorter)
            restart = (momentum > 0) & (short | (trial.evaluations > 0))
            return _Trial(
                v.select(good, end, start),
                jnp.where(good | short & restart, size, shorter),
                jnp.where(restart & ~good, 0, momentum),
                v.dot(correction, move) < 0,  # O'Donoghue and Candès's test.
                trial.evaluations + 1,
                good | (trial.evaluations >= 60),
            )

        size = jnp.where(
            old["step_size"] > 0, 1.05 * old["step_size"], natural_size(start.x, start.gradient)
        )
        momentum = old["streak"] / (old["streak"] + 3)
        first = _Trial(start, size, momentum, jnp.array(False), jnp.int32(0), skip)
        last = while_loop(lambda trial: ~trial.done, attempt, first)
        restarted = last.overshot | (last.momentum < momentum)
        stood_still = v.equal(last.end.x, start.x)
        new = {
            "move": v.difference(last.end.x, start.x),
            "gradient_change": v.difference(last.end.gradient, start.gradient),
            "step_size": jnp.where(stood_still, old["step_size"], last.size),
            "streak": jnp.where(restarted | stood_still, 0, old["streak"] + (context.count > 0)),
        }
        return last.end, last.evaluations, {"acceleration": new}


@recipe
def proximal_gradient(*penalties: Stage) -> Rule:
    """Accelerated proximal gradient (FISTA), with backtracking and restart.

    It minimizes the loss plus the `penalties`, which are proximal stages. A step takes about one
    evaluation. Needs `params` and a deterministic `value_fn`, which leaves the penalties out.
    State: four vectors.

    >>> lasso = gradtx.proximal_gradient(gradtx.prox_l1(1.0))
    >>> loss = lambda w: ((w - jnp.array([3.0, 0.5])) ** 2).sum() / 2
    >>> print(gradtx.minimize(loss, [0, 0], method=lasso).params.round(5))
    [2. 0.]
    """
    rules = () if any(map(callable, penalties)) else tuple(rule_of(chain(*penalties)).parts())
    if len(rules) < len(penalties) or not all(isinstance(rule, Proximal) for rule in rules):
        raise TypeError(
            "expected proximal stages, such as gradtx.prox_l1(0.1) or gradtx.project(projection), "
            f"not {penalties}"
        )
    return Accelerated(rules)  # type: ignore[arg-type]
