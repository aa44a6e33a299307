"""Stages that output a running statistic of their input."""

from typing import Any, Literal

import jax
import jax.numpy as jnp

from gradtx.core.algebra import accumulate, chain, identity, mix, parallel
from gradtx.core.leaves import Leaves
from gradtx.core.numerics import average, root_of_squares
from gradtx.core.rule import Rule, Step, map_leaves
from gradtx.core.settings import Decay, Fraction, NonNegative, Scalar
from gradtx.core.transformation import Transformation, recipe, rule_of

# Stages hand on `1 - decay`, computed here in Python's float64. In float32 the decay itself has
# too few digits left: 1 - 0.99999 is wrong by one part in 700.


@recipe
def scale_by_ema(
    decay: Decay = 0.9,
    *,
    start: Literal["zero", "first"] = "zero",
    delayed: bool = False,
    dtype: Any = None,
) -> Transformation:
    """The exponential moving average `mean = decay * mean + (1 - decay) * x`. One buffer.

    It spans about `1 / (1 - decay)` steps. Cure its cold start either with `bias_correction` or
    with `start="first"`, not both. `delayed` and `dtype` are as in `accumulate`.

    >>> tx = gradtx.scale_by_ema(0.75)
    >>> tx.update(jnp.array(4.0), tx.init(0.0))[0]
    Array(1., dtype=float32)
    """
    if start not in ("zero", "first"):
        raise ValueError(f'start must be "zero" or "first", not {start!r}')
    first = start if start == "first" else 0.0
    return accumulate(average, 1 - decay, name="mean", start=first, delayed=delayed, dtype=dtype)


def filled(weight: Scalar, steps: jax.Array) -> jax.Array:
    """`1 - (1 - weight)**steps`: the share of a zero-started average that comes from data."""
    # The logarithm of an exact zero has no derivative.
    weight = jnp.minimum(weight, 1 - jnp.finfo(jnp.result_type(weight)).epsneg)
    return -jnp.expm1(steps * jnp.log1p(-weight))


class BiasCorrection(Rule):
    weight: Scalar
    root: bool
    ahead: int

    def update(self, updates: Leaves, step: Step) -> Leaves:
        share = filled(self.weight, step.count + (1.0 + self.ahead))
        return map_leaves(jnp.multiply, [updates], [1 / (jnp.sqrt(share) if self.root else share)])


@recipe
def bias_correction(decay: Decay, *, root: bool = False, ahead: int = 0) -> Rule:
    """Divide by `1 - decay**(t + ahead)` at step t = 1, 2, ..., or by its `root`. No state.

    >>> tx = gradtx.chain(gradtx.scale_by_ema(0.75), gradtx.bias_correction(0.75))
    >>> round(float(tx.update(jnp.array(4.0), tx.init(0.0))[0]), 5)
    4.0
    """
    return BiasCorrection(1 - decay, root, ahead)


@recipe
def debiased_ema(decay: Decay, *, nesterov: bool = False, dtype: Any = None) -> Transformation:
    """Adam's numerator: the bias-corrected average, or with `nesterov` NAdam's. One buffer.

    >>> momentum = gradtx.debiased_ema(0.9)
    """
    mean = chain(scale_by_ema(decay, dtype=dtype), bias_correction(decay, ahead=int(nesterov)))
    return mix(decay, mean, bias_correction(decay)) if nesterov else mean


@recipe
def blend_with_past(weight: Fraction, decay: Decay, *, dtype: Any = None) -> Transformation:
    """`weight * mean + (1 - weight) * x`, where the moving average has not yet seen `x`.

    This is Lion's momentum. One buffer.

    >>> momentum = gradtx.blend_with_past(0.9, 0.99)
    """
    # The same value in terms of the new mean spares a copy of the old one, but divides by `decay`.
    delayed = not isinstance(decay, float) or decay < 0.5
    mean = scale_by_ema(decay, delayed=delayed, dtype=dtype)
    return mix(weight if delayed else weight / decay, mean, identity())


def decay_and_add(velocity: jax.Array, x: jax.Array, friction: Scalar) -> jax.Array:
    return velocity - friction * velocity + x


@recipe
def scale_by_momentum(
    decay: Decay = 0.9, nesterov: bool = False, *, dtype: Any = None
) -> Transformation:
    """Heavy-ball momentum, `velocity = decay * velocity + x`. One buffer.

    With `nesterov` the output is `decay * velocity + x`, which makes the parameters the point
    that Nesterov's method looks ahead to.

    >>> tx = gradtx.chain(gradtx.scale_by_momentum(0.9), gradtx.scale_by_learning_rate(0.1))
    """
    velocity = accumulate(decay_and_add, 1 - decay, name="velocity", dtype=dtype)
    if nesterov:
        return parallel(decay_and_add, velocity, identity(), settings=(1 - decay,))
    return velocity


@recipe
def running_sum() -> Transformation:
    """The sum of all inputs so far. One buffer.

    >>> dual_averaging = gradtx.running_sum()
    """
    return accumulate(jnp.add, name="sum")


def _decay_and_max(peak: jax.Array, x: jax.Array, loss: Scalar) -> jax.Array:
    return jnp.maximum(peak - loss * peak, x)


@recipe
def running_max(decay: Fraction = 1.0) -> Transformation:
    """The largest magnitude so far, `peak = max(decay * peak, |x|)`. One real buffer.

    >>> tx = gradtx.running_max()
    >>> tx.update(jnp.array(-2.0), tx.init(0.0))[0]
    Array(2., dtype=float32)
    """
    return accumulate(_decay_and_max, 1 - decay, name="peak", magnitude=True)


@recipe
def running_norm(initial_square: NonNegative = 0.0) -> Transformation:
    """The root of the running sum of squares, AdaGrad's denominator. One real buffer.

    >>> tx = gradtx.running_norm(initial_square=9.0)
    >>> tx.update(jnp.array(4.0), tx.init(0.0))[0]
    Array(5., dtype=float32)
    """
    start = initial_square**0.5
    return accumulate(root_of_squares, 0.0, 1.0, name="norm", start=start, magnitude=True)


@recipe
def running_rms(
    decay: Decay = 0.9,
    *,
    debias: bool = False,
    initial_square: NonNegative = 0.0,
    name: str = "rms",
) -> Transformation:
    """The root of the moving average of `|x|**2`. One real buffer.

    The buffer holds the root, so a gradient whose square is out of range does no harm.

    >>> tx = gradtx.running_rms(0.75)
    >>> tx.update(jnp.array(2e30), tx.init(0.0))[0]
    Array(1.e+30, dtype=float32)
    """
    weight, start = 1 - decay, initial_square**0.5
    rms = accumulate(root_of_squares, weight, weight, name=name, start=start, magnitude=True)
    return chain(rms, bias_correction(decay, root=True)) if debias else rms


class Centre(Rule):
    mean: Rule
    weight: Scalar
    debias: bool

    def parts(self) -> list[Rule]:
        return [self.mean]

    def update(self, updates: Leaves, step: Step) -> Leaves:
        kept = jnp.asarray(1 - self.weight)  # The share of the mean that comes from older inputs.
        if self.debias:
            kept *= filled(self.weight, step.count + 0.0) / filled(self.weight, step.count + 1.0)
        factor = jnp.where(kept > 0, jax.lax.rsqrt(jnp.where(kept > 0, kept, 1)), 0)
        means = self.mean.update(updates, step)
        return map_leaves(lambda x, mean, factor: factor * (x - mean), (updates, means), [factor])


@recipe
def centre(decay: Decay = 0.9, *, debias: bool = False) -> Rule:
    """The deviation from the moving average, scaled so that its `running_rms` is the spread.

    This is Welford's update. It equals `sqrt(mean(x**2) - mean(x)**2)` without the subtraction,
    which rounding can turn negative. One buffer.

    >>> spread = gradtx.chain(gradtx.centre(0.9), gradtx.running_rms(0.9))
    """
    return Centre(
        rule_of(debiased_ema(decay) if debias else scale_by_ema(decay)), 1 - decay, debias
    )
