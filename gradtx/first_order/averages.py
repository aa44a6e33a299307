"""Stages that output a running statistic of their input."""

import operator
from typing import Any, Literal

import jax
import jax.numpy as jnp

from gradtx.arrays.numerics import average, root_of_squares
from gradtx.core.algebra import (
    Accumulate,
    Blend,
    Identity,
    accumulate,
    buffer_dtype,
    chain,
    identity,
    mix,
)
from gradtx.core.buffers import Shared
from gradtx.core.gain import Gain
from gradtx.core.leaves import Layout, map_leaves
from gradtx.core.rule import Buffers, Context, Declared, Part, Rule
from gradtx.core.transformation import Stage, recipe, rule_of
from gradtx.settings import (
    Decay,
    Fraction,
    Leaves,
    NonNegative,
    Scalar,
    Setting,
    complement,
    derive,
)

# Rules hold a `weight`, which is `1 - decay`: in float32 the decay itself has too few digits left.


def _log_decay(weight: Scalar) -> jax.Array:
    # The logarithm of an exact zero has no derivative.
    return jnp.log1p(-jnp.minimum(weight, 1 - jnp.finfo(jnp.result_type(weight)).epsneg))


@jax.jit(inline=True)
def _share(weight: Scalar, steps: Scalar, log_earlier: Scalar = 0.0) -> jax.Array:
    """One minus the product of some earlier decays and `steps` more."""
    return -jnp.expm1(log_earlier + steps * _log_decay(weight))


class Average(Accumulate):
    rate_factor = 1.0

    def gain(self, gain: Gain, done: Part) -> Gain:
        if gain.varies:  # An average of steps made at different gains has none of its own.
            return super().gain(gain, done)
        if isinstance(self.start, str):
            return gain
        return gain.times(_share(self.settings[0], done.count + (1.0 - self.delayed)))


@recipe
def scale_by_ema(
    decay: Decay = 0.9,
    *,
    start: Literal["zero", "first"] = "zero",
    delayed: bool = False,
    dtype: Any = None,
) -> Rule:
    """The exponential moving average `mean = decay * mean + (1 - decay) * x`. One buffer.

    It spans about `1 / (1 - decay)` steps. Cure its cold start either with `bias_correction` or
    with `start="first"`, not both. `delayed` and `dtype` are as in `accumulate`.

    >>> tx = gradtx.scale_by_ema(0.75)
    >>> tx.update(jnp.array(4.0), tx.init(0.0))[0]
    Array(1., dtype=float32)
    """
    if start not in ("zero", "first"):
        raise ValueError(f'start must be "zero" or "first", not {start!r}')
    first: Any = start if start == "first" else 0.0
    return Average(
        average, (complement(decay),), "mean", first, False, delayed, buffer_dtype(dtype)
    )


class Debiased(Rule):
    """Knows what share of an average that started at zero comes from data."""

    weight: Setting
    is_scheduled: bool

    def buffers(self, layout: Layout) -> Declared:
        return {"log_decay": Shared()} if self.is_scheduled else {}

    def share(self, buffers: Buffers, count: jax.Array, steps: int) -> jax.Array:
        """After so many more `steps`."""
        if self.is_scheduled:
            return _share(self.weight, steps, buffers["log_decay"])
        return _share(self.weight, count + float(steps))

    def advanced(self, buffers: Buffers) -> Buffers:
        if self.is_scheduled:
            return {"log_decay": buffers["log_decay"] + _log_decay(self.weight)}
        return {}


class BiasCorrection(Debiased):
    root: bool
    ahead: int

    rate_factor = 1.0

    def _factor(self, buffers: Buffers, count: jax.Array, steps: int) -> jax.Array:
        share = self.share(buffers, count, steps + self.ahead)
        return 1 / (jnp.sqrt(share) if self.root else share)

    def update(self, inputs: Leaves, buffers: Buffers, context: Context) -> tuple[Leaves, Buffers]:
        factor = self._factor(buffers, context.count, 1)
        return map_leaves(jnp.multiply, [inputs], [factor]), self.advanced(buffers)

    def gain(self, gain: Gain, done: Part) -> Gain:
        return gain.times(self._factor(done.buffers, done.count + 1, 0))


@recipe
def bias_correction(decay: Decay, *, root: bool = False, ahead: int = 0) -> Rule:
    """Divide by `1 - decay**(t + ahead)` at step t = 1, 2, ..., or by its `root`.

    For a schedule, the power is the product of the decays so far, with the latest one repeated
    `ahead` times. That takes one number of state; a constant decay takes none.

    >>> tx = gradtx.chain(gradtx.scale_by_ema(0.75), gradtx.bias_correction(0.75))
    >>> round(float(tx.update(jnp.array(4.0), tx.init(0.0))[0]), 5)
    4.0
    """
    return BiasCorrection(complement(decay), callable(decay), root, ahead)


class Nesterov(Debiased):
    """NAdam's blend of the mean and the input. Correcting each first could overflow the input."""

    mean: Rule

    rate_factor = 1.0

    def _weights(self, buffers: Buffers, count: jax.Array, steps: int) -> list[Scalar]:
        now, ahead = (self.share(buffers, count, steps + more) for more in (0, 1))
        return [(1 - self.weight) / ahead, self.weight / now]

    def update(self, inputs: Leaves, buffers: Buffers, context: Context) -> tuple[Leaves, Buffers]:
        mean = buffers["mean"].run(inputs, context)
        weights = self._weights(buffers, context.count, 1)
        outputs = map_leaves(_weighted_sum, (mean.outputs, inputs), weights)
        return outputs, self.advanced(buffers) | {"mean": mean}

    def gain(self, gain: Gain, done: Part) -> Gain:
        of_mean = done.buffers["mean"].gain(gain)
        weights = self._weights(done.buffers, done.count + 1, 0)
        return gain._replace(
            factors=map_leaves(_weighted_sum, (of_mean.factors, gain.factors), weights)
        )


def _weighted_sum(x: jax.Array, y: jax.Array, of_x: Scalar, of_y: Scalar) -> jax.Array:
    return of_x * x + of_y * y


@recipe
def debiased_ema(decay: Decay, *, nesterov: bool = False, dtype: Any = None) -> Stage:
    """Adam's numerator: the bias-corrected average, or with `nesterov` NAdam's. One buffer.

    >>> momentum = gradtx.debiased_ema(0.9)
    """
    mean = scale_by_ema(decay, dtype=dtype)
    if nesterov:
        return Nesterov(complement(decay), callable(decay), rule_of(mean))
    return chain(mean, bias_correction(decay))


@recipe
def blend_with_past(weight: Fraction, decay: Decay, *, dtype: Any = None) -> Stage:
    """`weight * mean + (1 - weight) * x`, where the moving average has not yet seen `x`.

    This is Lion's momentum. One buffer.

    >>> momentum = gradtx.blend_with_past(0.9, 0.99)
    """
    # The same value in terms of the new mean spares a copy of the old one, but divides by `decay`.
    delayed = not isinstance(decay, float) or decay < 0.5
    mean = scale_by_ema(decay, delayed=delayed, dtype=dtype)
    return mix(weight if delayed else derive(operator.truediv, weight, decay), mean, identity())


def _decay_and_add(velocity: jax.Array, x: jax.Array, friction: Scalar) -> jax.Array:
    return velocity - friction * velocity + x


class Momentum(Average):
    def gain(self, gain: Gain, done: Part) -> Gain:
        return super().gain(gain, done).times(1 / self.settings[0])


@recipe
def scale_by_momentum(decay: Decay = 0.9, nesterov: bool = False, *, dtype: Any = None) -> Rule:
    """Heavy-ball momentum, `velocity = decay * velocity + x`. One buffer.

    With `nesterov` the output is `decay * velocity + x`, which makes the parameters the point
    that Nesterov's method looks ahead to.

    >>> tx = gradtx.chain(gradtx.scale_by_momentum(0.9), gradtx.scale_by_learning_rate(0.1))
    """
    friction = (complement(decay),)
    velocity = Momentum(_decay_and_add, friction, "velocity", dtype=buffer_dtype(dtype))
    return Blend(_decay_and_add, (velocity, Identity()), friction) if nesterov else velocity


@recipe
def running_sum() -> Stage:
    """The sum of all inputs so far. One buffer.

    >>> dual_averaging = gradtx.running_sum()
    """
    return accumulate(jnp.add, name="sum")


def _decay_and_max(peak: jax.Array, x: jax.Array, loss: Scalar) -> jax.Array:
    return jnp.maximum(peak - loss * peak, x)


@recipe
def running_max(decay: Fraction = 1.0) -> Stage:
    """The largest magnitude so far, `peak = max(decay * peak, |x|)`. One real buffer.

    >>> tx = gradtx.running_max()
    >>> tx.update(jnp.array(-2.0), tx.init(0.0))[0]
    Array(2., dtype=float32)
    """
    return accumulate(_decay_and_max, complement(decay), name="peak", magnitude=True)


@recipe
def running_norm(initial_square: NonNegative = 0.0) -> Stage:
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
) -> Stage:
    """The root of the moving average of `|x|**2`. One real buffer.

    The buffer holds the root, so a gradient whose square is out of range does no harm.

    >>> tx = gradtx.running_rms(0.75)
    >>> tx.update(jnp.array(2e30), tx.init(0.0))[0]
    Array(1.e+30, dtype=float32)
    """
    weight, start = complement(decay), initial_square**0.5
    rms = accumulate(root_of_squares, weight, weight, name=name, start=start, magnitude=True)
    return chain(rms, bias_correction(decay, root=True)) if debias else rms


class Centre(Debiased):
    mean: Rule
    debias: bool

    def update(self, inputs: Leaves, buffers: Buffers, context: Context) -> tuple[Leaves, Buffers]:
        kept = jnp.asarray(1 - self.weight)  # The share of the mean that comes from older inputs.
        if self.debias:
            kept *= self.share(buffers, context.count, 0) / self.share(buffers, context.count, 1)
        factor = jnp.where(kept > 0, jax.lax.rsqrt(jnp.where(kept > 0, kept, 1)), 0)
        mean = buffers["mean"].run(inputs, context)
        deviation = lambda x, mean, factor: factor * (x - mean)
        outputs = map_leaves(deviation, (inputs, mean.outputs), [factor])
        return outputs, self.advanced(buffers) | {"mean": mean}


@recipe
def centre(decay: Decay = 0.9, *, debias: bool = False) -> Rule:
    """The deviation from the moving average, scaled so that its `running_rms` is the spread.

    This is Welford's update. It equals `sqrt(mean(x**2) - mean(x)**2)` without the subtraction,
    which rounding can turn negative. One buffer.

    >>> spread = gradtx.chain(gradtx.centre(0.9), gradtx.running_rms(0.9))
    """
    mean = rule_of(debiased_ema(decay) if debias else scale_by_ema(decay))
    return Centre(complement(decay), debias and callable(decay), mean, debias)
