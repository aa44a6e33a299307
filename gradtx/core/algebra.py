"""The blocks from which every stage and optimizer is composed."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from gradtx.core.foreign import Foreign
from gradtx.core.leaves import Layout, Leaves, cast, fresh, real, storage, wide
from gradtx.core.numerics import average, norm
from gradtx.core.rule import Buffers, Rule, Step, map_leaves
from gradtx.core.settings import Real, Scalar, scheduled
from gradtx.core.transformation import Transformation, recipe, rule_of

Stage = optax.GradientTransformation


class Chain(Rule):
    stages: tuple[Rule, ...]

    def parts(self) -> Iterable[Rule]:
        return self.stages

    def update(self, updates: Leaves, step: Step) -> Leaves:
        outer = step.earlier
        for stage in self.stages:
            updates = step.run(stage, updates)
            step.earlier += (stage,)
        step.earlier = outer
        return updates

    @property
    def makes_step(self) -> bool:
        # An Optax stage is opaque. At the end of a chain it is taken to be the learning rate.
        ends_in_optax = bool(self.stages) and isinstance(self.stages[-1], Foreign)
        return ends_in_optax or any(stage.makes_step for stage in self.stages)


def in_sequence(*rules: Rule) -> Chain:
    return Chain(
        tuple(r for rule in rules for r in (rule.stages if isinstance(rule, Chain) else [rule]))
    )


@recipe
def chain(*stages: Stage) -> Rule:
    """Apply gradtx or Optax transformations one after another.

    Nesting and stateless stages leave no mark on the state.

    >>> tx = gradtx.chain(gradtx.clip_by_global_norm(1.0), gradtx.adam(1e-3))
    >>> sorted(tx.init(jnp.zeros(3)))
    ['count', 'mean', 'rms']
    """
    return in_sequence(*map(rule_of, stages))


@recipe
def identity() -> Rule:
    """Pass the input on unchanged."""
    return Chain(())


class Parallel(Rule):
    merge: Callable
    branches: tuple[Rule, ...]
    settings: tuple

    def parts(self) -> Iterable[Rule]:
        return self.branches

    def update(self, updates: Leaves, step: Step) -> Leaves:
        outputs = [step.run(branch, updates) for branch in self.branches]
        return map_leaves(self.merge, outputs, self.settings)


@recipe
def parallel(merge: Callable, *branches: Stage, settings: tuple = ()) -> Rule:
    """Give each branch the same input, and return `merge(*outputs, *settings)` leaf by leaf.

    >>> cautious = gradtx.parallel(
    ...     lambda g, m: jnp.where(g * m > 0, m, 0), gradtx.identity(), gradtx.scale_by_ema(0.9)
    ... )
    """
    if not callable(merge) or not branches:
        raise TypeError("parallel takes a function that merges arrays, then one or more branches")
    return Parallel(merge, tuple(map(rule_of, branches)), tuple(map(scheduled, settings)))


@recipe
def leafwise(fn: Callable, *settings: Scalar) -> Rule:
    """Apply the pure function `fn(x, *settings)` to each leaf. No state.

    Numbers passed as `settings`, unlike numbers that `fn` closes over, can change without a new
    compilation. Here and in the other blocks, a setting may be a function of the step count.

    >>> tx = gradtx.leafwise(jnp.clip, -1.0, 1.0)
    >>> tx.update(jnp.array([0.5, 3.0]), tx.init(jnp.zeros(2)))[0]
    Array([0.5, 1. ], dtype=float32)
    """
    return rule_of(parallel(fn, identity(), settings=settings))


@recipe
def ratio(numerator: Stage, denominator: Stage) -> Transformation:
    """Divide one branch by another, entry by entry.

    >>> relative_change = gradtx.ratio(gradtx.identity(), gradtx.running_max())
    """
    return parallel(operator.truediv, numerator, denominator)


@recipe
def mix(weight: Real, first: Stage, second: Stage) -> Transformation:
    """`weight * first + (1 - weight) * second`.

    >>> quasi_hyperbolic = gradtx.mix(0.7, gradtx.scale_by_ema(0.999), gradtx.identity())
    """
    return parallel(average, first, second, settings=(1 - weight,))


@jax.jit
def _with_length_of(size: jax.Array, direction: jax.Array) -> jax.Array:
    length = norm([direction])
    return direction / jnp.where(length == 0, 1, length) * norm([size])


@recipe
def graft(size: Stage, direction: Stage) -> Transformation:
    """Give each leaf the direction of one branch and the Euclidean length of another.

    >>> sgd_at_adams_pace = gradtx.graft(gradtx.scale_by_adam(), gradtx.identity())
    """
    return parallel(_with_length_of, size, direction)


class Accumulate(Rule):
    fn: Callable
    settings: tuple
    name: str
    start: Scalar
    magnitude: bool
    delayed: bool
    dtype: Any

    def init(self, layout: Layout) -> Buffers:
        def buffer(leaf: Any) -> jax.Array:
            dtype = wide(jnp.result_type(leaf))
            dtype = storage(real(dtype) if self.magnitude else dtype, self.dtype)
            return fresh(leaf, 0 if isinstance(self.start, str) else self.start, dtype)

        yield self.name, layout.mirror(buffer)

    def update(self, updates: Leaves, step: Step) -> Leaves:
        key = step.claim(self.name)
        old = step.read(key)
        inputs = [
            cast(abs(x) if self.magnitude else x, buffer.dtype)
            for x, buffer in zip(updates, old, strict=True)
        ]
        new = map_leaves(self.fn, (old, inputs), self.settings)
        if isinstance(self.start, str):
            at_first = lambda x, later: jnp.where(step.count == 0, x, later)
            old, new = (map_leaves(at_first, (inputs, later)) for later in (old, new))
        step.write(key, new)
        step.mirrors.append((key, self.magnitude))
        return old if self.delayed else step.read(key)


@recipe
def accumulate(
    step: Callable,
    *settings: Scalar,
    name: str = "buffer",
    start: Scalar | str = 0.0,
    magnitude: bool = False,
    delayed: bool = False,
    dtype: Any = None,
) -> Rule:
    """Keep one buffer for each leaf, `buffer = step(buffer, x, *settings)`, and output it.

    Args:
        step: a pure function of one leaf's buffer and input.
        settings: numbers for `step`, which can change without a new compilation.
        name: the buffer's key in the state. Repeats become `name_2`, `name_3` and so on.
        start: the buffer's starting value, or "first" for the first input.
        magnitude: give `step` the input's absolute value, and keep a real buffer.
        delayed: output the buffer as it was before this step, which costs a temporary copy.
        dtype: the buffer's dtype. By default the parameter's, or float32 if that is wider.
            bfloat16 is rounded at random, so that small changes still add up.

    >>> tx = gradtx.accumulate(jnp.minimum, name="lowest", start="first")
    >>> _, state = tx.update(jnp.array([2.0, 5.0]), tx.init(jnp.zeros(2)))
    >>> tx.update(jnp.array([3.0, 4.0]), state)[0]
    Array([2., 4.], dtype=float32)
    """
    if not callable(step):
        raise TypeError(f"step must be a function of a buffer and an input, not {step!r}")
    if isinstance(start, str) and start != "first":
        raise ValueError(f'start must be a number or "first", not {start!r}')
    dtype = None if dtype is None else np.dtype(dtype).name
    if dtype not in (None, "bfloat16", "float32", "float64"):
        raise ValueError(f"a buffer's dtype must be bfloat16, float32 or float64, not {dtype}")
    return Accumulate(step, tuple(map(scheduled, settings)), name, start, magnitude, delayed, dtype)


class Recall(Rule):
    name: str

    def update(self, updates: Leaves, step: Step) -> Leaves:
        key = step.names.latest(self.name)
        if key not in step.claimed:
            raise ValueError(
                f"recall({self.name!r}) must come after a stage that keeps that buffer"
            )
        return step.read(key)


@recipe
def recall(name: str) -> Rule:
    """Ignore the input, and output the buffer that an earlier stage last wrote under `name`.

    Two branches can then share one buffer. No state.

    >>> surprise = gradtx.parallel(jnp.subtract, gradtx.identity(), gradtx.recall("mean"))
    >>> signal_to_noise = gradtx.ratio(gradtx.scale_by_ema(0.9), surprise)
    """
    return Recall(name)


class Parameters(Rule):
    def update(self, updates: Leaves, step: Step) -> Leaves:
        return step.params("gradtx.parameters()")


@recipe
def parameters() -> Rule:
    """Ignore the input, and output the parameters. No state.

    >>> cautious = lambda x, p, strength: x + strength * p * (x * p >= 0)
    >>> decay = gradtx.parallel(cautious, gradtx.identity(), gradtx.parameters(), settings=(0.1,))
    """
    return Parameters()


class MarkStep(Rule):
    def update(self, updates: Leaves, step: Step) -> Leaves:
        return updates

    @property
    def makes_step(self) -> bool:
        return True


@recipe
def carry_rounding() -> Rule:
    """Keep small steps on bfloat16 and float16 parameters, by carrying what rounding drops.

    A gradtx chain with a learning rate does this by itself, after its last stage. Put this at the
    end of an Optax chain, or in a gradtx chain that applies its own rate with `leafwise`.
    State: one float32 buffer for each narrow leaf.

    >>> tx = optax.chain(gradtx.scale_by_rms(), optax.scale(-1e-3), gradtx.carry_rounding())
    """
    return MarkStep()
