"""The user's loss, traced in each of the ways in which a training loop calls it."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.arrays.dtypes import widen
from gradtx.curvature.operator import scalar_loss
from gradtx.data import count_examples, mean_over_batches, take_rows
from gradtx.settings import Tree, signature
from gradtx.staging.jaxprs import footprint
from gradtx.staging.tracing import trace
from gradtx.training.models import Model

EVALUATION_BATCH = 1024
_EVALUATION_BYTES = 2**32  # Of all intermediate values, few of which are held at once.

type Metrics = Mapping[str, Callable] | None


class Call(NamedTuple):
    """What a traced loss takes."""

    params: Tree  # The trainable leaves, and `None` at the others.
    model_state: Tree
    seed: Any
    steps: Any
    data: tuple
    rows: Any = None  # The batch's indices, or `None` for all the data.


def _key_name(fn: Callable) -> str | None:
    return next((name for name in ("key", "rng") if name in signature(fn).parameters), None)


class Loss:
    """A loss and its metrics, with the model that they are called on."""

    def __init__(self, fn: Callable, model: Model, metrics: Metrics = None) -> None:
        is_named = isinstance(metrics, Mapping) and all(map(callable, metrics.values()))
        if metrics is not None and not is_named:
            raise TypeError(f"metrics must be a dict of functions like the loss, not {metrics!r}")
        self.fn, self.model, self.metrics = fn, model, dict(sorted((metrics or {}).items()))
        self.is_random = bool(_key_name(fn)) or model.has_rngs

    def carried(self, model_state: Tree) -> Tree:
        """What a loop carries beside the parameters: the user's state, and the model's own."""
        variables = self.model.variables
        return model_state if variables is None else (model_state, variables)

    def states(self, carried: Tree) -> tuple[Tree, Tree]:
        return (carried, None) if self.model.variables is None else carried

    def _call(self, fn: Callable, call: Call, train: bool) -> tuple[Any, Any]:
        """What `fn` returns, and the model after it."""
        names, (state, variables) = signature(fn).parameters, self.states(call.model_state)
        keywords: dict[str, Any] = {"train": train} if "train" in names else {}
        if key_name := _key_name(fn):
            stream = call.steps + 1 if train else 0
            keywords[key_name] = jax.random.fold_in(jax.random.key(call.seed), stream)
        if state is not None and (fn is self.fn or "state" in names):
            keywords["state"] = state
        batch = call.data if call.rows is None else take_rows(call.data, call.rows)
        model = self.model.build(call.params, variables, evaluating=not train)
        return fn(model, *batch, **keywords), model

    def _loss(self, call: Call, train: bool) -> tuple[jax.Array, Tree]:
        out, model = self._call(self.fn, call, train)
        if self.states(call.model_state)[0] is None:
            out = out, None
        if not isinstance(out, tuple) or len(out) != 2:
            raise TypeError("with model_state, the loss must return a pair (loss, new state)")
        variables = self.model.variables_of(model)
        return widen(scalar_loss(out[0])), out[1] if variables is None else (out[1], variables)

    def _measure(self, call: Call) -> jax.Array:
        """The loss, and then each metric."""
        values = [self._loss(call, train=False)[0]]
        for name, fn in self.metrics.items():
            if np.shape(value := self._call(fn, call, train=False)[0]):
                raise TypeError(f"the metric {name!r} must return one number, a mean over examples")
            values.append(jnp.asarray(value, values[0].dtype))
        return jnp.stack(values)

    def for_training(self, example: Call, batch_size: int | None) -> dict[int, Callable]:
        """The loss and the model's new state, for each size of batch. 0 stands for all the data."""
        train = functools.partial(self._loss, train=True)
        if batch_size is None:
            return {0: _traced(train, example)}
        sizes = {batch_size, count_examples(example.data) % batch_size} - {0}
        rows = lambda size: jax.ShapeDtypeStruct((size,), jnp.uint32)
        return {size: _traced(train, example._replace(rows=rows(size))) for size in sizes}

    def _evaluation_size(self, example: Call, least: int) -> int:
        """A large batch is quicker, as long as the loss on it stays small in memory."""
        count = count_examples(example.data)
        size = min(max(least, EVALUATION_BATCH), count)
        if size > 4 * least:  # A training step holds as much, for its gradient.
            rows = jax.ShapeDtypeStruct((size,), jnp.uint32)
            needed = footprint(jax.make_jaxpr(self._measure)(example._replace(rows=rows)))
            size = max(least, min(size, size * _EVALUATION_BYTES // max(needed, 1)))
        # Equal batches share one compilation.
        return next((n for n in range(size, size // 2, -1) if count % n == 0), size)

    def for_evaluation(self, example: Call, batch_size: int | None) -> Callable:
        """The means of the loss and of each metric, on all the data."""
        size = batch_size and self._evaluation_size(example, batch_size)

        def evaluate(call: Call) -> jax.Array:
            on_batch = lambda batch: self._measure(call._replace(data=batch))
            return mean_over_batches(on_batch, call.data, size)

        return _traced(evaluate, example)


def _traced(fn: Callable, example: Call) -> Callable:
    """With its data on the device, since a run calls it many times."""
    place = lambda x: jax.device_put(x) if isinstance(x, np.ndarray) else x
    return jax.tree.map(place, trace(fn, example))
