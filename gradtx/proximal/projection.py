"""Projections as proximal stages."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from optax import projections

from gradtx.core.gain import Gain
from gradtx.core.leaves import Layout
from gradtx.core.rule import Rule
from gradtx.core.transformation import recipe
from gradtx.data import as_arrays
from gradtx.proximal.stages import ElasticNet, Proximal, StepSize
from gradtx.settings import Leaves, Scalar, Tree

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
    kwargs: dict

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
            args = list(map(for_leaves, self.args))
            keywords = {k: for_leaves(x) for k, x in self.kwargs.items()}

            def project_leaf(at: int) -> jax.Array:
                named = {name: values[at] for name, values in keywords.items()}
                return self.fn(z[at], *(values[at] for values in args), **named)

            return list(map(project_leaf, range(len(z)))), gain
        result = self.fn(layout.place(z), *self.args, **self.kwargs)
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
    return Projection(step_size, projection, *as_arrays((args, keywords)))
