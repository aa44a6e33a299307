"""Stages that turn a step on the loss into a step on the loss plus a penalty."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from optax import projections

from gradtx.core.data import as_arrays
from gradtx.core.leaves import Layout, Leaves, cast
from gradtx.core.numerics import combine, sqrt, squared
from gradtx.core.rule import Rule, Step, check_broadcast, map_leaves
from gradtx.core.settings import Interval, Mask, Rate, Scalar, Tree, scheduled
from gradtx.core.transformation import Transformation, recipe
from gradtx.linalg.vectors import nonzero
from gradtx.proximal.gain import Gain

StepSize = Annotated[Scalar | Callable | None, Interval(0, schedule=True, optional=True)]


class Proximal(Rule):
    """A penalty `g`, and its map from `z` to the `x` of least `g(x) + |x - z|² / (2 size)`."""

    step_size: Scalar | None

    def value(self, x: Leaves, layout: Layout) -> Scalar:
        raise NotImplementedError

    def shrink(self, z: Leaves, gain: Gain, layout: Layout) -> tuple[Leaves, Gain]:
        """The map at step sizes `gain`, and the step sizes for a penalty that follows."""
        raise NotImplementedError

    def check_follows(self, earlier: "Proximal") -> None:
        """Two maps in a row are the map of their penalties' sum only in a few known cases."""
        raise ValueError(
            "these proximal stages do not add up: only prox_l1 or prox_elastic_net can be "
            "followed by another, which must be prox_group_lasso, a projection on a box, or bounds"
        )

    def update(self, updates: Leaves, step: Step) -> Leaves:
        params, layout = step.params("a proximal stage"), step.layout
        # Narrow parameters stand for themselves plus what rounding has held back.
        held = layout.flatten(step.state.get("remainder", layout.place([None] * len(params))), "it")
        points = [
            p if held[i] is None else p + held[i]
            for i, p in zip(layout.active, params, strict=True)
        ]
        landing = map_leaves(jnp.add, (points, updates))
        shrunk = self.shrink(landing, self._gain(updates, step), layout)[0]
        return map_leaves(_step_to, (shrunk, points, landing, updates))

    def _gain(self, updates: Leaves, step: Step) -> Gain:
        gain = Gain.uniform(1.0 if self.step_size is None else self.step_size, updates)
        for rule in step.earlier:
            if isinstance(rule, Proximal):
                self.check_follows(rule)
                gain = rule.shrink(updates, gain, step.layout)[1]
            elif self.step_size is None:
                gain = gain.through(rule, step)
        if self.step_size is None and not gain.has_rate:
            raise ValueError(
                "a proximal stage must follow the learning rate in a gradtx chain, as in "
                "gradtx.chain(gradtx.sgd(0.1), gradtx.prox_l1(0.01)), or be given step_size. "
                "As a solver, use gradtx.proximal_gradient(stage)"
            )
        return gain

    @property
    def makes_step(self) -> bool:
        return True


def _step_to(goal: jax.Array, point: jax.Array, landing: jax.Array, old: jax.Array) -> jax.Array:
    step = cast(goal, point.dtype) - point
    if not jnp.iscomplexobj(step):  # Rounding must not carry it past a bound.
        beyond = jnp.sign(point + step - goal) * jnp.sign(goal - landing) < 0
        step += jnp.where(
            beyond, jnp.sign(goal - landing) * abs(step) * jnp.finfo(step.dtype).eps, 0
        )
    # An entry that was left alone keeps its step, however small. A bad one stays visible.
    return jnp.where((goal == landing) & (goal != 0) | ~jnp.isfinite(old), old, step)


def _strengths(strength: Scalar, mask: Mask, x: Leaves, layout: Layout) -> Leaves:
    check_broadcast("the penalty's strength", strength, layout)
    masks = layout.broadcast(True if mask is None else mask, "mask")
    return map_leaves(lambda _, chosen, s: jnp.where(chosen, s, 0), (x, masks), [strength])


class ElasticNet(Proximal):
    l1: Scalar
    l2: Scalar
    mask: Mask

    def _weights(self, x: Leaves, layout: Layout) -> tuple[Leaves, ...]:
        return tuple(_strengths(s, self.mask, x, layout) for s in (self.l1, self.l2))

    def value(self, x: Leaves, layout: Layout) -> Scalar:
        term = lambda a, l1, l2: ((l1 + l2 / 2 * abs(a)) * abs(a)).sum()
        return combine(jnp.sum, map_leaves(term, (x, *self._weights(x, layout))), 0.0)

    def shrink(self, z: Leaves, gain: Gain, layout: Layout) -> tuple[Leaves, Gain]:
        def soften(a: jax.Array, size: jax.Array, l1: jax.Array, l2: jax.Array) -> jax.Array:
            return jnp.where(abs(a) < size * l1, 0, a - size * l1 * jnp.sign(a)) / (1 + size * l2)

        l1, l2 = self._weights(z, layout)
        left = map_leaves(lambda size, l2: size / (1 + size * l2), (gain.factors, l2))
        return map_leaves(soften, (z, gain.factors, l1, l2)), gain._replace(factors=left)


@recipe
def prox_elastic_net(l1: Rate, l2: Rate, mask: Mask = None, *, step_size: StepSize = None) -> Rule:
    """The proximal step for the penalty `l1 * sum(|p|) + l2 / 2 * sum(p**2)`. No state.

    Put it after an optimizer. It reads that optimizer's step size for each entry, so the run ends
    at the same minimum after Adam as after SGD. Where it cannot read it, it raises an error.

    Args:
        l1: a number, an array that broadcasts to every leaf, or a schedule. So is `l2`.
        mask: what to penalize, as in `add_decayed_weights`.
        step_size: states that the incoming step is `-step_size * gradient`, as behind `optax.sgd`.

    >>> tx = gradtx.chain(gradtx.adam(1e-3), gradtx.prox_elastic_net(0.01, 0.001))
    """
    return ElasticNet(scheduled(step_size), scheduled(l1), scheduled(l2), mask)


@recipe
def prox_l1(strength: Rate, mask: Mask = None, *, step_size: StepSize = None) -> Transformation:
    """The proximal step for `strength * sum(|p|)`, which gives exact zeros. No state.

    Otherwise as `prox_elastic_net`.

    >>> tx, params = gradtx.chain(gradtx.sgd(0.5), gradtx.prox_l1(1.0)), jnp.array([0.3, 2.0])
    >>> gradtx.apply_updates(params, tx.update(jnp.zeros(2), tx.init(params), params)[0])
    Array([0. , 1.5], dtype=float32)
    """
    return prox_elastic_net(strength, 0.0, mask, step_size=step_size)


class GroupLasso(Proximal):
    strength: Scalar
    mask: Mask
    axis: int | tuple[int, ...] | None = dataclasses.field(metadata={"static": True})
    labels: tuple[int, ...] | None = dataclasses.field(metadata={"static": True})

    def _summers(self, layout: Layout) -> list[Any]:
        """For each leaf, a function that gives every entry the sum over its group."""
        summers: list[Callable] = []
        masks = layout.broadcast(True if self.mask is None else self.mask, "mask")
        for index, chosen in zip(layout.active, masks, strict=True):
            shape = np.shape(layout.leaves[index])
            axes = () if self.axis is None else np.atleast_1d(self.axis)
            if np.ndim(chosen):
                raise ValueError(
                    f"the mask must choose whole leaves, not parts of {layout.name(index)}"
                )
            if chosen is False:
                summers.append(lambda a: a)
            elif any(not -len(shape) <= axis < len(shape) for axis in axes) or (
                self.labels and shape[:1] != (len(self.labels),)
            ):
                raise ValueError(
                    f"{layout.name(index)} has shape {shape}, which the groups do not fit: "
                    "leave it out with mask"
                )
            else:
                summers.append(self._group_sums)
        return summers

    def _group_sums(self, x: jax.Array) -> jax.Array:
        if self.labels is None:
            return x.sum(self.axis, keepdims=True)
        labels, rows = np.array(self.labels), x.sum(range(1, x.ndim), keepdims=True)
        return jax.ops.segment_sum(rows, labels, max(self.labels) + 1)[labels]

    def value(self, x: Leaves, layout: Layout) -> Scalar:
        def term(a: jax.Array, strength: jax.Array, total: Callable) -> jax.Array:
            members = total(jnp.ones_like(a.real))
            return (strength * jnp.broadcast_to(sqrt(total(squared(a))) / members, a.shape)).sum()

        strengths = _strengths(self.strength, self.mask, x, layout)
        return combine(jnp.sum, map_leaves(term, (x, strengths, self._summers(layout))), 0.0)

    def shrink(self, z: Leaves, gain: Gain, layout: Layout) -> tuple[Leaves, Gain]:
        strengths = _strengths(self.strength, self.mask, z, layout)
        thresholds = map_leaves(jnp.multiply, (gain.factors, strengths))
        return map_leaves(_shrink_groups, (z, thresholds, self._summers(layout))), gain

    def check_follows(self, earlier: Proximal) -> None:
        if not isinstance(earlier, ElasticNet):
            super().check_follows(earlier)


def _shrink_groups(z: jax.Array, threshold: jax.Array, total: Callable) -> jax.Array:
    """`z * r / (r + threshold)`, where `r` is the norm that this gives each group, or 0."""
    unit = nonzero(jax.lax.stop_gradient(abs(z).max()))
    size, threshold = abs(z) / unit, threshold / unit
    length = sqrt(total(size**2))
    if not threshold.ndim:
        return jnp.where(length < threshold, 0, z - z * (threshold / nonzero(length)))
    threshold = jnp.broadcast_to(jnp.minimum(threshold, 1e15), z.shape)

    def improve(_: Any, r: jax.Array) -> jax.Array:
        # Newton's method on 1 / |z / (r + threshold)| = 1, which rises to the root.
        width = jnp.maximum(r + threshold, 1e-12)
        shares = (size / width) ** 2
        square = total(shares)
        return jnp.maximum(r + (sqrt(square) - 1) * square / nonzero(total(shares / width)), 0)

    r = jax.lax.fori_loop(0, 16, improve, jnp.maximum(length - sqrt(total(threshold**2)), 0))
    return jnp.where(threshold == 0, z, z * (r / nonzero(r + threshold)))


@recipe
def prox_group_lasso(
    strength: Annotated[Scalar | Callable, Interval(0, schedule=True)],
    mask: Mask = None,
    *,
    axis: int | Sequence[int] | None = None,
    labels: Any = None,
    step_size: StepSize = None,
) -> Rule:
    """The proximal step for `strength` times the sum of the groups' norms. No state.

    A group goes to zero as a whole. It is a whole leaf; or the entries along `axis`, so that
    `axis=0` prunes a kernel's outputs; or the rows that share one of the `labels`. Otherwise as
    `prox_elastic_net`.

    >>> tx = gradtx.chain(gradtx.sgd(0.1), gradtx.prox_group_lasso(0.01, labels=[0, 0, 1, 1, 1]))
    """
    if labels is not None:
        if axis is not None or np.ndim(labels) != 1:
            raise ValueError("labels must be a list with one label for each row, and excludes axis")
        labels = tuple(np.unique(np.asarray(labels), return_inverse=True)[1].tolist())
    axes = None if axis is None else tuple(np.atleast_1d(axis).tolist())
    return GroupLasso(scheduled(step_size), scheduled(strength), mask, axes, labels)


_BOXES = (
    jnp.clip,
    projections.projection_box,
    projections.projection_hypercube,
    projections.projection_linf_ball,
    projections.projection_non_negative,
)


class Projection(Proximal):
    fn: Callable
    args: tuple
    keywords: dict

    @property
    def is_box(self) -> bool:
        return (self.fn.func if isinstance(self.fn, functools.partial) else self.fn) in _BOXES

    def value(self, x: Leaves, layout: Layout) -> Scalar:
        return 0.0

    def shrink(self, z: Leaves, gain: Gain, layout: Layout) -> tuple[Leaves, Gain]:
        if gain.adaptive and not self.is_box:
            raise ValueError(
                "after an adaptive stage, a Euclidean projection leads to the wrong point unless "
                "it is on a box: give a box as project(jnp.clip, lower, upper), and for any other "
                "set use gradtx.sgd or gradtx.proximal_gradient"
            )
        if self.fn in _BOXES:  # Leaf by leaf, so that one number can bound a whole tree.
            for_leaves = lambda arg: layout.broadcast(arg, "the projection's argument")
            args, keywords = (
                map(for_leaves, self.args),
                {k: for_leaves(x) for k, x in self.keywords.items()},
            )
            return [
                self.fn(*row, **{k: values[at] for k, values in keywords.items()})
                for at, row in enumerate(zip(z, *args, strict=True))
            ], gain
        result = self.fn(layout.place(z), *self.args, **self.keywords)
        return layout.pick(result, "the projection's result"), gain

    def check_follows(self, earlier: Proximal) -> None:
        if not (isinstance(earlier, ElasticNet) and self.is_box):
            super().check_follows(earlier)


@recipe
def project(
    projection: Callable, *args: Tree, step_size: StepSize = None, **keywords: Tree
) -> Rule:
    """End steps at `projection(params, *args, **keywords)`, as from `optax.projections`. No state.

    Optax's projections on a box, and `jnp.clip`, can follow any entrywise gradtx optimizer. Any
    other is right only after SGD, and refuses the rest.
    `step_size` is as in `prox_elastic_net`.

    >>> on_simplex = gradtx.project(optax.projections.projection_simplex)
    >>> tx = gradtx.chain(gradtx.sgd(0.1, momentum=0.9), on_simplex)
    """
    if not callable(projection):
        raise TypeError(f"projection must be a function of the parameters, not {projection!r}")
    return Projection(scheduled(step_size), projection, *as_arrays((args, keywords)))
