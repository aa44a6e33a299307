"""The blocks from which every stage and optimizer is composed."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.arrays.dtypes import cast
from gradtx.arrays.numerics import average, norm
from gradtx.core.adapter import Adapter
from gradtx.core.buffers import Buffer
from gradtx.core.gain import Gain
from gradtx.core.leaves import Layout, map_leaves
from gradtx.core.rule import Buffers, Context, Declared, Kind, Part, Rule
from gradtx.core.transformation import Stage, recipe, rule_of
from gradtx.settings import Leaves, Real, Scalar, Schedule, Scheduled, Setting, complement


class Identity(Rule):
    """Passes its input on. A subclass may look at it, or run parts that do the work."""

    gives: ClassVar[Kind] = "gradient"
    rate_factor = 1.0

    def update(self, inputs: Leaves, buffers: Buffers, context: Context) -> tuple[Leaves, Buffers]:
        return inputs, {}

    def gain(self, gain: Gain, done: Part) -> Gain:
        return gain


class Wrapper(Identity):
    """Runs another rule. A subclass changes its context or its storage."""

    inner: Rule

    def update(self, inputs: Leaves, buffers: Buffers, context: Context) -> tuple[Leaves, Buffers]:
        inner = buffers["inner"].run(inputs, context)
        return inner.outputs, {"inner": inner}

    def gain(self, gain: Gain, done: Part) -> Gain:
        return done.buffers["inner"].gain(gain)


class Chain(Identity):
    stages: tuple[Rule, ...]

    def update(self, inputs: Leaves, buffers: Buffers, context: Context) -> tuple[Leaves, Buffers]:
        done = []
        for stage in buffers["stages"]:
            done.append(stage.run(inputs, context))
            inputs, context = done[-1].outputs, context.after(done[-1])
        return inputs, {"stages": done}

    def gain(self, gain: Gain, done: Part) -> Gain:
        return functools.reduce(lambda gain, stage: stage.gain(gain), done.buffers["stages"], gain)

    def output_kind(self, given: Kind) -> Kind:
        return functools.reduce(lambda kind, stage: stage.output_kind(kind), self.stages, given)

    @property
    def makes_step(self) -> bool:
        # An Optax stage is opaque. At the end of a chain it is taken to be the learning rate.
        return isinstance(self.stages[-1], Adapter) or super().makes_step


def in_sequence(*rules: Rule) -> Rule:
    nested = (rule.stages if isinstance(rule, Chain) else [rule] for rule in rules)
    stages = tuple(stage for stages in nested for stage in stages if type(stage) is not Identity)
    sequence = Chain(stages) if stages else Identity()
    sequence.output_kind("gradient")
    return sequence


def scheduled(settings: tuple) -> tuple:
    return tuple(Schedule(x) if callable(x) and type(x) is not Schedule else x for x in settings)


@recipe
def chain(*stages: Stage) -> Rule:
    """Apply gradtx or Optax transformations one after another.

    Nesting and stateless stages leave no mark on the state. An order that makes no sense, such as
    weight decay after the learning rate, is refused.

    >>> tx = gradtx.chain(gradtx.clip_by_global_norm(1.0), gradtx.adam(1e-3))
    >>> sorted(tx.init(jnp.zeros(3)))
    ['count', 'mean', 'rms']
    """
    return in_sequence(*map(rule_of, stages))


@recipe
def identity() -> Rule:
    """Pass the input on unchanged."""
    return Identity()


class Parallel(Rule):
    merge: Callable
    branches: tuple[Rule, ...]
    settings: tuple

    def update(self, inputs: Leaves, buffers: Buffers, context: Context) -> tuple[Leaves, Buffers]:
        done = []
        for branch in buffers["branches"]:
            done.append(branch.run(inputs, context))
            context = context.beside(done[-1])
        return map_leaves(self.merge, [x.outputs for x in done], self.settings), {"branches": done}


@recipe
def parallel(merge: Callable, *branches: Stage, settings: tuple = ()) -> Rule:
    """Give each branch the same input, and return `merge(*outputs, *settings)` leaf by leaf.

    >>> cautious = gradtx.parallel(
    ...     lambda g, m: jnp.where(g * m > 0, m, 0), gradtx.identity(), gradtx.scale_by_ema(0.9)
    ... )
    """
    if not callable(merge) or not branches:
        raise TypeError("parallel takes a function that merges arrays, then one or more branches")
    return Parallel(merge, tuple(map(rule_of, branches)), scheduled(settings))


@recipe
def leafwise(fn: Callable, *settings: Scheduled) -> Rule:
    """Apply the function `fn(x, *settings)` to each leaf. No state.

    Here and in the other blocks, a setting may be a function of the step count.

    >>> tx = gradtx.leafwise(jnp.clip, -1.0, 1.0)
    >>> tx.update(jnp.array([0.5, 3.0]), tx.init(jnp.zeros(2)))[0]
    Array([0.5, 1. ], dtype=float32)
    """
    return rule_of(parallel(fn, identity(), settings=settings))


class Product(Parallel):
    """Multiplies or divides its first branch by a second, whose output is a magnitude."""

    def gain(self, gain: Gain, done: Part) -> Gain:
        first, second = done.buffers["branches"]
        return first.gain(gain).adapted(lambda x, by: self.merge(x, abs(by)), second.outputs)


@recipe
def ratio(numerator: Stage, denominator: Stage) -> Rule:
    """Divide one branch by another, entry by entry.

    >>> relative_change = gradtx.ratio(gradtx.identity(), gradtx.running_max())
    """
    return Product(jnp.divide, (rule_of(numerator), rule_of(denominator)), ())


class Blend(Parallel):
    """Its merge is a weighted sum."""

    @property
    def rate_factor(self) -> Setting:  # type: ignore[override]
        factors = [rule.rate_factor for branch in self.branches for rule in branch.walk()]
        return 1.0 if all(isinstance(x, float) and x == 1 for x in factors) else None

    def gain(self, gain: Gain, done: Part) -> Gain:
        factors, *flags = zip(*(x.gain(gain) for x in done.buffers["branches"]), strict=True)
        return Gain(map_leaves(self.merge, factors, self.settings), *map(any, flags))


@recipe
def mix(weight: Real, first: Stage, second: Stage) -> Rule:
    """`weight * first + (1 - weight) * second`.

    >>> quasi_hyperbolic = gradtx.mix(0.7, gradtx.scale_by_ema(0.999), gradtx.identity())
    """
    return Blend(average, (rule_of(first), rule_of(second)), (complement(weight),))


@jax.jit
def _with_length_of(size: jax.Array, direction: jax.Array) -> jax.Array:
    length = norm([direction])
    return direction / jnp.where(length == 0, 1, length) * norm([size])


@recipe
def graft(size: Stage, direction: Stage) -> Stage:
    """Give each leaf the direction of one branch and the Euclidean length of another.

    >>> sgd_at_adams_pace = gradtx.graft(gradtx.scale_by_adam(), gradtx.identity())
    """
    return parallel(_with_length_of, size, direction)


class Accumulate(Rule):
    fn: Callable
    settings: tuple
    name: str
    start: Scalar | Literal["first"] = 0.0
    magnitude: bool = False
    delayed: bool = False
    dtype: str | None = None

    def buffers(self, layout: Layout) -> Declared:
        start = 0.0 if isinstance(self.start, str) else self.start
        return {
            self.name: Buffer("magnitude" if self.magnitude else "mean", start, dtype=self.dtype)
        }

    def update(self, inputs: Leaves, buffers: Buffers, context: Context) -> tuple[Leaves, Buffers]:
        old = buffers[self.name]
        prepare = lambda buffer, x: cast(abs(x) if self.magnitude else x, buffer.dtype)
        inputs = map_leaves(prepare, (old, inputs))
        new = map_leaves(self.fn, (old, inputs), self.settings)
        if isinstance(self.start, str):
            at_first = lambda x, later: jnp.where(context.count == 0, x, later)
            old, new = (map_leaves(at_first, (inputs, later)) for later in (old, new))
        return old if self.delayed else new, {self.name: new}


def buffer_dtype(dtype: Any) -> str | None:
    name = None if dtype is None else np.dtype(dtype).name
    if name not in (None, "bfloat16", "float32", "float64"):
        raise ValueError(f"a buffer's dtype must be bfloat16, float32 or float64, not {name}")
    return name


@recipe
def accumulate(
    step: Callable,
    *settings: Scheduled,
    name: str = "buffer",
    start: Scalar | Literal["first"] = 0.0,
    magnitude: bool = False,
    delayed: bool = False,
    dtype: Any = None,
) -> Rule:
    """Keep one buffer for each leaf, `buffer = step(buffer, x, *settings)`, and output it.

    Args:
        step: a function of one leaf's buffer and input.
        settings: numbers or schedules for `step`.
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
    dtype = buffer_dtype(dtype)
    return Accumulate(step, scheduled(settings), name, start, magnitude, delayed, dtype)


class Recall(Rule):
    name: str

    def update(self, inputs: Leaves, buffers: Buffers, context: Context) -> tuple[Leaves, Buffers]:
        return context.recall(self.name), {}


@recipe
def recall(name: str) -> Rule:
    """Ignore the input, and output the buffer that an earlier stage last wrote under `name`.

    Two branches can then share one buffer. No state.

    >>> surprise = gradtx.parallel(jnp.subtract, gradtx.identity(), gradtx.recall("mean"))
    >>> signal_to_noise = gradtx.ratio(gradtx.scale_by_ema(0.9), surprise)
    """
    return Recall(name)


class Parameters(Rule):
    def update(self, inputs: Leaves, buffers: Buffers, context: Context) -> tuple[Leaves, Buffers]:
        return context.params, {}


@recipe
def parameters() -> Rule:
    """Ignore the input, and output the parameters. No state.

    >>> cautious = lambda x, p, strength: x + strength * p * (x * p >= 0)
    >>> decay = gradtx.parallel(cautious, gradtx.identity(), gradtx.parameters(), settings=(0.1,))
    """
    return Parameters()


class CarryRounding(Identity):
    makes_step = True


@recipe
def carry_rounding() -> Rule:
    """Keep small steps on bfloat16 and float16 parameters, by carrying what rounding drops.

    A gradtx chain with a learning rate does this by itself, after its last stage. Put this at the
    end of an Optax chain, or in a gradtx chain that applies its own rate with `leafwise`.
    State: one bfloat16 buffer for each narrow leaf.

    >>> tx = optax.chain(gradtx.scale_by_rms(), optax.scale(-1e-3), gradtx.carry_rounding())
    """
    return CarryRounding()
