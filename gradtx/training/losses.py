"""The user's loss, traced in each of the ways in which a training loop calls it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.arrays.dtypes import strong, widen
from gradtx.core.leaves import Layout, is_none
from gradtx.curvature.operator import scalar_loss
from gradtx.data import count_examples, mean_over_batches, take_rows
from gradtx.settings import Tree, signature
from gradtx.staging.tracing import trace

EVALUATION_BATCH = 1024


class Call(NamedTuple):
    """What a traced loss takes."""

    params: Tree  # The trainable leaves, and `None` at the others.
    model_state: Tree
    seed: Any
    steps: Any
    data: tuple
    rows: Any = None  # The batch's indices, or `None` for all the data.


def split(params: Tree) -> tuple[Tree, Tree]:
    """The trainable leaves as strongly typed arrays, and the others."""
    layout = Layout(params)
    return layout.mirror(strong), layout.place([None] * len(layout.active), layout.leaves)


def merge(trained: Tree, others: Tree) -> Tree:
    return jax.tree.map(lambda a, b: b if a is None else a, trained, others, is_leaf=is_none)


class Loss:
    """A loss, with the leaves that are not trained and the keywords that it asks for."""

    def __init__(self, fn: Callable, others: Tree) -> None:
        self.fn, self.others = fn, others
        names = signature(fn).parameters
        self.key_name = next((name for name in ("key", "rng") if name in names), None)
        self.has_modes = "train" in names

    def _call(self, call: Call, train: bool) -> tuple[jax.Array, Tree]:
        keywords: dict[str, Any] = {"train": train} if self.has_modes else {}
        if self.key_name:
            stream = call.steps + 1 if train else 0
            keywords[self.key_name] = jax.random.fold_in(jax.random.key(call.seed), stream)
        if call.model_state is not None:
            keywords["state"] = call.model_state
        batch = call.data if call.rows is None else take_rows(call.data, call.rows)
        out = self.fn(merge(call.params, self.others), *batch, **keywords)
        if call.model_state is None:
            out = out, None
        if not isinstance(out, tuple) or len(out) != 2:
            raise TypeError("with model_state, the loss must return a pair (loss, new state)")
        return widen(scalar_loss(out[0])), out[1]

    def for_training(self, example: Call, batch_size: int | None) -> dict[int, Callable]:
        """The loss and the model's new state, for each size of batch. 0 stands for all the data."""
        train = functools.partial(self._call, train=True)
        if batch_size is None:
            return {0: _traced(train, example)}
        sizes = {batch_size, count_examples(example.data) % batch_size} - {0}
        rows = lambda size: jax.ShapeDtypeStruct((size,), jnp.uint32)
        return {size: _traced(train, example._replace(rows=rows(size))) for size in sizes}

    def for_evaluation(self, example: Call, batch_size: int | None) -> Callable:
        """The mean loss on all the data."""
        size = batch_size and max(batch_size, EVALUATION_BATCH)
        if size:  # Equal batches share one compilation.
            count = count_examples(example.data)
            size = next((n for n in range(size, size // 2, -1) if count % n == 0), size)

        def evaluate(call: Call) -> jax.Array:
            on_batch = lambda batch: self._call(call._replace(data=batch), train=False)[0]
            return mean_over_batches(on_batch, call.data, size)

        return _traced(evaluate, example)


def _traced(fn: Callable, example: Call) -> Callable:
    """With its data on the device, since a run calls it many times."""
    place = lambda x: jax.device_put(x) if isinstance(x, np.ndarray) else x
    return jax.tree.map(place, trace(fn, example))
