"""Stages that rescale or shift their input."""

from typing import ClassVar

import jax
import jax.numpy as jnp

from gradtx.arrays.numerics import add_under_root, nonzero, norm, root_of_squares
from gradtx.core.algebra import Identity, Product, accumulate, chain, leafwise
from gradtx.core.gain import Gain
from gradtx.core.leaves import map_leaves
from gradtx.core.rule import Buffers, Context, Kind, Part, Rule
from gradtx.core.transformation import Stage, recipe, rule_of
from gradtx.first_order.averages import running_rms
from gradtx.settings import (
    Decay,
    Leaves,
    Mask,
    NonNegative,
    OptionalRate,
    Rate,
    Real,
    Scalar,
    Setting,
    complement,
    is_zero,
)

CANCELS_RATE = "it would cancel the learning rate, so put it before the rate"


class Scale(Rule):
    factor: Setting

    @property
    def rate_factor(self) -> Setting:  # type: ignore[override]
        return self.factor

    def update(self, inputs: Leaves, buffers: Buffers, context: Context) -> tuple[Leaves, Buffers]:
        return map_leaves(jnp.multiply, [inputs], [self.factor]), {}

    def gain(self, gain: Gain, done: Part) -> Gain:
        return gain.times(abs(1.0 * self.factor), has_rate=True)

    def output_kind(self, given: Kind) -> Kind:
        if not isinstance(self.factor, float) or self.factor >= 0:
            return super().output_kind(given)
        # This is Optax's other way to write a rate. A step that is turned round points uphill, as a
        # gradient does, and so does a gradient that is turned round in order to climb.
        return "step" if given == "direction" and self.factor != -1 else "direction"


@recipe
def scale(factor: Real) -> Rule:
    """Multiply by a constant, or by a schedule. No state.

    >>> uphill = gradtx.chain(gradtx.adam(1e-3), gradtx.scale(-1))
    """
    return Scale(factor)


class Sign(Rule):
    takes: ClassVar[Kind] = "direction"
    misplaced = CANCELS_RATE

    def update(self, inputs: Leaves, buffers: Buffers, context: Context) -> tuple[Leaves, Buffers]:
        return [jnp.where(jnp.isfinite(x), jnp.sign(x), x) for x in inputs], {}

    def gain(self, gain: Gain, done: Part) -> Gain:
        size = lambda x: jnp.maximum(abs(x), jnp.finfo(x.dtype).tiny ** 0.5)
        return gain.adapted(lambda factor, x: factor / size(x), done.inputs)


@recipe
def scale_by_sign() -> Rule:
    """Keep only the sign. An infinite entry stays infinite, so that it is seen. No state.

    >>> signum = gradtx.chain(gradtx.scale_by_ema(0.9), gradtx.scale_by_sign())
    """
    return Sign()


def _add_epsilon(x: jax.Array, eps: Scalar, eps_root: Scalar | None = None) -> jax.Array:
    size = abs(x) if eps_root is None else add_under_root(abs(x), eps_root)
    # With no epsilon at all, a zero gradient still gives 0 and not 0 / 0.
    return size + jnp.maximum(eps, jnp.finfo(x.dtype).tiny)


@recipe
def add_epsilon(eps: NonNegative = 0.0, *, eps_root: NonNegative = 0.0) -> Stage:
    """`sqrt(|x|**2 + eps_root) + eps`, which keeps a denominator from zero. No state.

    >>> denominator = gradtx.chain(gradtx.running_norm(), gradtx.add_epsilon(1e-8))
    """
    return leafwise(_add_epsilon, eps, *([] if is_zero(eps_root) else [eps_root]))


class AdaptiveScaling(Product):
    takes: ClassVar[Kind] = "direction"
    misplaced = CANCELS_RATE


@recipe
def scale_by_rms(
    decay: Decay = 0.9,
    eps: NonNegative = 1e-8,
    *,
    eps_root: NonNegative = 0.0,
    debias: bool = False,
    numerator: Stage | None = None,
) -> Rule:
    """`numerator / (sqrt(mean_square + eps_root) + eps)`. One real buffer.

    `mean_square` is the moving average of the squared input, bias-corrected if `debias`. The
    `numerator` is a second branch on the same input; by default it is the input itself.

    >>> adam_direction = gradtx.scale_by_rms(0.999, debias=True, numerator=gradtx.debiased_ema(0.9))
    """
    rms = chain(running_rms(decay, debias=debias), add_epsilon(eps, eps_root=eps_root))
    above = Identity() if numerator is None else rule_of(numerator)
    return AdaptiveScaling(jnp.divide, (above, rule_of(rms)), ())


def _track_output(rms: jax.Array, x: jax.Array, weight: Scalar, eps_root: Scalar) -> jax.Array:
    # The output's square is `x**2 * (rms**2 + eps_root)`, so this needs no root of its own.
    return root_of_squares(rms, x, weight * (1 - x * x), weight * eps_root)


@recipe
def scale_by_past_rms(decay: Decay = 0.9, eps_root: NonNegative = 1e-6) -> Rule:
    """Multiply by the root mean square of this stage's own past outputs. One real buffer.

    >>> adadelta_direction = gradtx.chain(gradtx.scale_by_rms(), gradtx.scale_by_past_rms())
    """
    settings = complement(decay), eps_root
    past = accumulate(_track_output, *settings, name="step_rms", magnitude=True, delayed=True)
    rms = rule_of(chain(past, add_epsilon(eps_root=eps_root)))
    return Product(jnp.multiply, (Identity(), rms), ())


class LearningRate(Rule):
    rate: Setting

    gives: ClassVar[Kind] = "step"
    takes: ClassVar[Kind] = "direction"
    misplaced = "a second rate would turn it uphill. To shorten a step, use scale(factor)"

    @property
    def rate_factor(self) -> Setting:  # type: ignore[override]
        return self.rate

    def update(self, inputs: Leaves, buffers: Buffers, context: Context) -> tuple[Leaves, Buffers]:
        context.layout.check_broadcast("learning_rate", self.rate)
        return map_leaves(jnp.multiply, [inputs], [-1.0 * self.rate]), {}

    def gain(self, gain: Gain, done: Part) -> Gain:
        adaptive = gain.adaptive or jnp.ndim(self.rate) > 0
        return gain.times(1.0 * self.rate, has_rate=True, varies=True, adaptive=adaptive)


@recipe
def scale_by_learning_rate(learning_rate: OptionalRate) -> Rule:
    """Multiply by `-learning_rate`, which turns a direction into a step downhill. No state.

    The rate is a number, an array that broadcasts to every leaf, or a schedule: any function of
    the number of updates made so far. `None` means 1.

    >>> tx = gradtx.scale_by_learning_rate(optax.linear_schedule(0.5, 0.0, 100))
    >>> tx.update(jnp.array(2.0), tx.init(0.0))[0]
    Array(-1., dtype=float32)
    """
    return LearningRate(1.0 if learning_rate is None else learning_rate)


class WeightDecay(Identity):
    strength: Setting
    mask: Mask

    gives: ClassVar[Kind] = "direction"
    takes: ClassVar[Kind] = "direction"
    misplaced = (
        "the weights would grow. Put it before the learning rate, as in "
        "chain(add_decayed_weights(decay), sgd(rate)), or use shrink_weights(decay) after it"
    )
    adds_penalty = True
    sign = 1.0

    def update(self, inputs: Leaves, buffers: Buffers, context: Context) -> tuple[Leaves, Buffers]:
        context.layout.check_broadcast("weight_decay", self.strength)
        masks = context.layout.broadcast(True if self.mask is None else self.mask, "mask")
        strength = self.sign * self.strength
        return map_leaves(_add_decay, (inputs, context.params, masks), [strength]), {}


def _add_decay(x: jax.Array, param: jax.Array, mask: Scalar, strength: Scalar) -> jax.Array:
    if isinstance(mask, bool):
        return x + strength * param if mask else x
    return jnp.where(mask, x + strength * param, x)


@recipe
def add_decayed_weights(weight_decay: Rate = 0.0, mask: Mask = None) -> Rule:
    """Add `weight_decay * params`. No state.

    Between an adaptive stage and the learning rate this is decoupled weight decay. `mask` is a
    tree of booleans, a prefix of one, or a function from the parameters to either.

    >>> matrices = lambda params: jax.tree.map(lambda p: p.ndim > 1, params)
    >>> decay = gradtx.add_decayed_weights(0.1, mask=matrices)
    """
    return Identity() if is_zero(weight_decay) else WeightDecay(weight_decay, mask)


class Shrinkage(WeightDecay):
    gives: ClassVar[Kind] = "step"
    takes: ClassVar[Kind] = "step"
    sign = -1.0


@recipe
def shrink_weights(rate: Rate, mask: Mask = None) -> Rule:
    """Add `-rate * params` to a step: weight decay that the learning rate does not scale. No state.

    It goes after the learning rate. `mask` is as in `add_decayed_weights`.

    >>> tx = gradtx.chain(gradtx.adam(1e-3), gradtx.shrink_weights(1e-5))
    """
    return Identity() if is_zero(rate) else Shrinkage(rate, mask)


class TrustRatio(Rule):
    settings: tuple

    def update(self, inputs: Leaves, buffers: Buffers, context: Context) -> tuple[Leaves, Buffers]:
        return map_leaves(_trust, (inputs, context.params), self.settings), {}

    def gain(self, gain: Gain, done: Part) -> Gain:
        grown = lambda factor, x, y: factor * growth([x], [y])
        return gain.adapted(grown, done.inputs, done.outputs)


def growth(before: Leaves, after: Leaves) -> jax.Array:
    return nonzero(norm(after)) / nonzero(norm(before))


@jax.jit
def _trust(x: jax.Array, param: jax.Array, least: Scalar, trust: Scalar, eps: Scalar) -> jax.Array:
    size, target = jnp.maximum(norm([x]), least), jnp.maximum(norm([param]), least)
    undefined = (size == 0) | (target == 0)
    # Dividing first keeps a tiny input from overflowing the ratio.
    return x / jnp.where(undefined, 1, size + eps) * jnp.where(undefined, 1, trust * target)


@recipe
def scale_by_trust_ratio(
    min_norm: NonNegative = 0.0, trust_coefficient: NonNegative = 1.0, eps: NonNegative = 0.0
) -> Rule:
    """Multiply each leaf by `trust_coefficient * |params| / (|x| + eps)`. No state.

    Both norms are at least `min_norm`. Where either is zero, the leaf passes unchanged.

    >>> tx = gradtx.scale_by_trust_ratio()
    >>> tx.update(jnp.array([0.0, 2.0]), tx.init(jnp.zeros(2)), jnp.array([3.0, 4.0]))[0]
    Array([0., 5.], dtype=float32)
    """
    return TrustRatio((min_norm, trust_coefficient, eps))
