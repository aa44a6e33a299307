"""Checks the data, the batch size and the length of a training run."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from gradtx.data import as_arrays, count_examples, is_number_list
from gradtx.settings import COUNT, Interval, Tree
from gradtx.training.loop import LoopOptions

_LENGTH = Interval(0, 2**31 - 1, integer=True)


def is_stream(data: Any) -> bool:
    """Whether `data` yields batches, as opposed to being arrays."""
    if type(data) is list:
        return bool(data) and isinstance(data[0], tuple | Mapping)
    return (
        isinstance(data, Iterable)
        and not isinstance(data, tuple | Mapping | str)
        and not hasattr(data, "__array__")
    )


def as_batch(data: Tree) -> tuple:
    """The positional arguments that the loss gets, on the device."""
    is_several = type(data) is tuple or (type(data) is list and not is_number_list(data))
    arrays = as_arrays(tuple(data) if is_several else (data,))
    place = lambda x: x if isinstance(x, jax.Array) else jax.device_put(as_arrays(np.asarray(x)))
    return jax.tree.map(place, arrays)


class Batching(NamedTuple):
    data: tuple
    batch_size: int | None
    period: int  # Steps in an epoch.
    steps: int

    def options(
        self, every: int | None, log_rows: int, log_params: bool, metrics: int
    ) -> LoopOptions:
        patience = min(max(2 * self.period, 10), 100)
        return LoopOptions(self.batch_size, every, patience, log_rows, log_params, metrics)


def length(epochs: int | None, steps: int | None) -> tuple[int | None, int | None]:
    if epochs is not None and steps is not None:
        raise ValueError("give epochs or steps, not both")
    if steps is not None:
        return None, _LENGTH.check("steps", steps)
    return _LENGTH.check("epochs", 1 if epochs is None else epochs), None


def batching(data: Tree, batch_size: int | None, epochs: int | None, steps: int | None) -> Batching:
    epochs, steps = length(epochs, steps)
    if type(data) is tuple and not data and steps is not None and batch_size is None:
        return Batching((), None, 1, steps)
    data = as_batch(data)
    count = count_examples(data)
    size = count if batch_size is None else min(COUNT.check("batch_size", batch_size), count)
    period = -(-count // size)
    total = steps if epochs is None else epochs * period
    return Batching(data, size if size < count else None, period, _LENGTH.check("steps", total))


def held_out_arrays(held_out: Tree) -> tuple | None:
    if held_out is None:
        return None
    if is_stream(held_out):
        raise TypeError("held_out must be arrays, not an iterator of batches")
    count_examples(arrays := as_batch(held_out))
    return arrays


class Stream:
    """The batches of an iterable, for so many epochs or steps. It notes if they run out early."""

    def __init__(self, data: Any, epochs: int | None, steps: int | None) -> None:
        self.data, (self.epochs, self.steps), self.ran_out = data, length(epochs, steps), False
        if iter(data) is data and self.epochs is not None and self.epochs > 1:
            raise ValueError(
                "an iterator runs only once: give steps, or an iterable that starts again"
            )

    def _passes(self) -> Iterator[Any]:
        for number in itertools.count() if self.epochs is None else range(self.epochs):
            is_empty = True
            for batch in self.data:
                is_empty = False
                yield batch
            if is_empty and not number:
                raise ValueError("there is no data: the iterable yielded no batch")
            if is_empty:
                self.ran_out = True
                return

    def after(self, done: int) -> Iterator[tuple]:
        for batch in map(as_batch, itertools.islice(self._passes(), done, self.steps)):
            count_examples(batch)
            yield batch
