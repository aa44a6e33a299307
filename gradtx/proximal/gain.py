"""The step size that a chain has in effect, entry by entry.

A proximal step is right only if it weighs its penalty as the stages before it weighed the gradient.
Their gain is the factor by which they multiply a gradient that stays constant.
"""

import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from gradtx.core.algebra import Accumulate, Chain, MarkStep, Parallel
from gradtx.core.leaves import Leaves, real
from gradtx.core.numerics import average, norm
from gradtx.core.rule import Rule, Step, map_leaves
from gradtx.core.settings import Scalar
from gradtx.first_order.averages import BiasCorrection, decay_and_add, filled
from gradtx.first_order.guards import Clip, SkipNonfinite
from gradtx.first_order.scaling import LearningRate, TrustRatio, WeightDecay, sign
from gradtx.linalg.vectors import nonzero
from gradtx.second_order.tracking import TrackSharpness

_LINEAR = average, decay_and_add


class Gain(NamedTuple):
    factors: Leaves  # For each leaf a scalar, or an array that broadcasts to it.
    has_rate: bool = False
    varies: bool = False  # The factors may change from step to step.
    adaptive: bool = False  # They differ between entries.

    @classmethod
    def uniform(cls, factor: float, like: Leaves) -> "Gain":
        return cls([jnp.asarray(factor, real(x.dtype)) for x in like])

    def times(self, factor: Scalar, **changes: bool) -> "Gain":
        return self._replace(factors=map_leaves(jnp.multiply, [self.factors], [factor]), **changes)

    def adapted(self, fn: Callable, *others: Leaves) -> "Gain":
        return Gain(map_leaves(fn, (self.factors, *others)), self.has_rate, True, True)

    def through(self, rule: Rule, step: Step) -> "Gain":
        """The gain after one more stage, which has already run in this step."""
        match rule:
            case WeightDecay() | SkipNonfinite() | MarkStep() | TrackSharpness():
                return self
            case Chain(stages=stages):
                return functools.reduce(lambda gain, stage: gain.through(stage, step), stages, self)
            case LearningRate(rate=rate):
                adaptive = self.adaptive or jnp.ndim(rate) > 0
                return self.times(1.0 * rate, has_rate=True, varies=True, adaptive=adaptive)
            case Parallel(merge=jnp.multiply, branches=[Chain(stages=[])], settings=[factor]):
                return self.times(abs(1.0 * factor), has_rate=True)
            case BiasCorrection():
                return self._replace(factors=rule.update(self.factors, step))
            # An average of steps that were made at different gains has none of its own.
            case Accumulate(settings=[weight]) if rule.fn in _LINEAR and not self.varies:
                steps = step.count + (1.0 - rule.delayed)
                share = 1.0 if isinstance(rule.start, str) else filled(weight, steps)
                return self.times(share if rule.fn is average else share / weight)
            case Parallel() if rule.merge in _LINEAR:
                factors, *flags = zip(*(self.through(b, step) for b in rule.branches), strict=True)
                return Gain(map_leaves(rule.merge, factors, rule.settings), *map(any, flags))
            case Parallel(merge=operator.truediv | jnp.multiply, branches=[first, second]):
                scaled = lambda factor, by: rule.merge(factor, abs(by))
                return self.through(first, step).adapted(scaled, step.flows[second][1])
            case Parallel(branches=[Chain(stages=[])]) if rule.merge is sign:
                least = lambda x: jnp.maximum(abs(x), jnp.finfo(x.dtype).tiny ** 0.5)
                return self.adapted(lambda factor, x: factor / least(x), step.flows[rule][0])
            case TrustRatio():
                return self.adapted(lambda f, x, y: f * _growth([x], [y]), *step.flows[rule])
            case Clip():
                return self.times(_growth(*step.flows[rule]))
        raise ValueError(
            "a proximal stage cannot tell the step size behind an Optax, matrix, second-order or "
            "custom stage, or behind momentum that follows the rate or an adaptive stage: put it "
            "after a gradtx optimizer such as sgd or adamw. If the step is a plain multiple of the "
            "gradient, give that multiple as step_size"
        )


def _growth(before: Leaves, after: Leaves) -> jax.Array:
    return nonzero(norm(after)) / nonzero(norm(before))
