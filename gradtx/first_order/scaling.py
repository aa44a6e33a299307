"""Stages that rescale or shift their input."""

import jax
import jax.numpy as jnp

from gradtx.core.algebra import Stage, accumulate, chain, identity, leafwise, parallel, ratio
from gradtx.core.leaves import Leaves
from gradtx.core.numerics import add_under_root, norm, root_of_squares
from gradtx.core.rule import Rule, Step, check_broadcast, map_leaves
from gradtx.core.settings import (
    Decay,
    Mask,
    NonNegative,
    OptionalRate,
    Rate,
    Real,
    Scalar,
    is_zero,
    scheduled,
)
from gradtx.core.transformation import Transformation, recipe
from gradtx.first_order.averages import running_rms


@recipe
def scale(factor: Real) -> Transformation:
    """Multiply by a constant. No state.

    >>> uphill = gradtx.chain(gradtx.adam(1e-3), gradtx.scale(-1))
    """
    return leafwise(jnp.multiply, factor)


def sign(x: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(x), jnp.sign(x), x)


@recipe
def scale_by_sign() -> Transformation:
    """Keep only the sign. An infinite entry stays infinite, so that it is seen. No state.

    >>> signum = gradtx.chain(gradtx.scale_by_ema(0.9), gradtx.scale_by_sign())
    """
    return leafwise(sign)


def _add_epsilon(x: jax.Array, eps: Scalar, eps_root: Scalar | None = None) -> jax.Array:
    size = abs(x) if eps_root is None else add_under_root(abs(x), eps_root)
    # With no epsilon at all, a zero gradient still gives 0 and not 0 / 0.
    return size + jnp.maximum(eps, jnp.finfo(x.dtype).tiny)


@recipe
def add_epsilon(eps: NonNegative = 0.0, *, eps_root: NonNegative = 0.0) -> Transformation:
    """`sqrt(|x|**2 + eps_root) + eps`, which keeps a denominator from zero. No state.

    >>> denominator = gradtx.chain(gradtx.running_norm(), gradtx.add_epsilon(1e-8))
    """
    return leafwise(_add_epsilon, eps, *([] if is_zero(eps_root) else [eps_root]))


@recipe
def scale_by_rms(
    decay: Decay = 0.9,
    eps: NonNegative = 1e-8,
    *,
    eps_root: NonNegative = 0.0,
    debias: bool = False,
    numerator: Stage | None = None,
) -> Transformation:
    """`numerator / (sqrt(mean_square + eps_root) + eps)`. One real buffer.

    `mean_square` is the moving average of the squared input, bias-corrected if `debias`. The
    `numerator` is a second branch on the same input; by default it is the input itself.

    >>> adam_direction = gradtx.scale_by_rms(0.999, debias=True, numerator=gradtx.debiased_ema(0.9))
    """
    rms = chain(running_rms(decay, debias=debias), add_epsilon(eps, eps_root=eps_root))
    return ratio(identity() if numerator is None else numerator, rms)


def _track_output(rms: jax.Array, x: jax.Array, weight: Scalar, eps_root: Scalar) -> jax.Array:
    # The output's square is `x**2 * (rms**2 + eps_root)`, so this needs no root of its own.
    return root_of_squares(rms, x, weight * (1 - x * x), weight * eps_root)


@recipe
def scale_by_past_rms(decay: Decay = 0.9, eps_root: NonNegative = 1e-6) -> Transformation:
    """Multiply by the root mean square of this stage's own past outputs. One real buffer.

    >>> adadelta_direction = gradtx.chain(gradtx.scale_by_rms(), gradtx.scale_by_past_rms())
    """
    settings = 1 - decay, eps_root
    past = accumulate(_track_output, *settings, name="step_rms", magnitude=True, delayed=True)
    return parallel(jnp.multiply, identity(), chain(past, add_epsilon(eps_root=eps_root)))


class LearningRate(Rule):
    rate: Scalar

    def update(self, updates: Leaves, step: Step) -> Leaves:
        check_broadcast("learning_rate", self.rate, step.layout)
        return map_leaves(jnp.multiply, [updates], [-1.0 * self.rate])

    @property
    def makes_step(self) -> bool:
        return True


@recipe
def scale_by_learning_rate(learning_rate: OptionalRate) -> Rule:
    """Multiply by `-learning_rate`, which turns a direction into a step downhill. No state.

    The rate is a number, an array that broadcasts to every leaf, or a schedule: any function of
    the number of updates made so far. `None` means 1.

    >>> tx = gradtx.scale_by_learning_rate(optax.linear_schedule(0.5, 0.0, 100))
    >>> tx.update(jnp.array(2.0), tx.init(0.0))[0]
    Array(-1., dtype=float32)
    """
    return LearningRate(1.0 if learning_rate is None else scheduled(learning_rate))


class WeightDecay(Rule):
    strength: Scalar
    mask: Mask

    def update(self, updates: Leaves, step: Step) -> Leaves:
        check_broadcast("weight_decay", self.strength, step.layout)
        params = step.params("weight decay")
        masks = step.layout.broadcast(True if self.mask is None else self.mask, "mask")
        return map_leaves(_add_decay, (updates, params, masks), [self.strength])


def _add_decay(x: jax.Array, param: jax.Array, mask: Scalar, strength: Scalar) -> jax.Array:
    if isinstance(mask, bool):
        return x + strength * param if mask else x
    return jnp.where(mask, x + strength * param, x)


@recipe
def add_decayed_weights(weight_decay: Rate = 0.0, mask: Mask = None) -> Rule | Transformation:
    """Add `weight_decay * params`. No state.

    Between an adaptive stage and the learning rate this is decoupled weight decay. `mask` is a
    tree of booleans, a prefix of one, or a function from the parameters to either.

    >>> matrices = lambda params: jax.tree.map(lambda p: p.ndim > 1, params)
    >>> decay = gradtx.add_decayed_weights(0.1, mask=matrices)
    """
    return identity() if is_zero(weight_decay) else WeightDecay(scheduled(weight_decay), mask)


class TrustRatio(Rule):
    settings: tuple

    def update(self, updates: Leaves, step: Step) -> Leaves:
        return map_leaves(_trust, (updates, step.params("the trust ratio")), self.settings)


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
