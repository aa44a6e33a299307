"""The group lasso, in any diagonal metric."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.arrays.numerics import combine, nonzero, sqrt, squared
from gradtx.core.gain import Gain
from gradtx.core.leaves import Layout, map_leaves
from gradtx.core.rule import Rule
from gradtx.core.transformation import recipe
from gradtx.proximal.stages import ElasticNet, Proximal, StepSize, leaf_strengths
from gradtx.settings import Interval, Leaves, Mask, Scalar, Scheduled, Setting


class GroupLasso(Proximal):
    strength: Setting
    mask: Mask
    axis: int | tuple[int, ...] | None
    labels: tuple[int, ...] | None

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

        strengths = leaf_strengths(self.strength, self.mask, x, layout)
        return combine(jnp.sum, map_leaves(term, (x, strengths, self._summers(layout))), 0.0)

    def shrink(self, z: Leaves, gain: Gain, layout: Layout) -> tuple[Leaves, Gain]:
        strengths = leaf_strengths(self.strength, self.mask, z, layout)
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
        # In a loop, a second derivative loses the rule that keeps `sqrt` finite at 0.
        excess = jnp.sqrt(nonzero(square)) - 1
        return jnp.maximum(r + excess * square / nonzero(total(shares / width)), 0)

    r = jax.lax.fori_loop(0, 16, improve, jnp.maximum(length - sqrt(total(threshold**2)), 0))
    return jnp.where(threshold == 0, z, z * (r / nonzero(r + threshold)))


@recipe
def prox_group_lasso(
    strength: Annotated[Scheduled, Interval(0, schedule=True)],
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
    return GroupLasso(step_size, strength, mask, axes, labels)
