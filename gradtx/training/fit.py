"""`fit`: a training loop that can be stopped and taken up again."""

import itertools
import operator
import time
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.arrays.numerics import all_finite
from gradtx.core.transformation import Stage, for_compiling, rule_of
from gradtx.data import as_start, count_examples
from gradtx.progress_bar import open_bar
from gradtx.second_order.search import recorded
from gradtx.settings import COUNT, Interval, Tree
from gradtx.staging.compiling import call_compiled, compiled
from gradtx.training.batching import (
    Batching,
    as_batch,
    batching,
    held_out_arrays,
    is_stream,
    length,
)
from gradtx.training.loop import Log, LoopState, Trainer, begin, check_noise, was_diverging
from gradtx.training.losses import Loss, merge, split

SEED = Interval(0, 2**32, integer=True)
_SECONDS_BETWEEN_REPORTS = 0.2


class _Report(NamedTuple):
    """What the host needs to know after a chunk of steps."""

    steps: int
    skipped: int
    finite: bool  # The parameters.
    diverged: bool
    was_diverging: bool


type Chunk = tuple[LoopState, Log, _Report]


class FitHistory(NamedTuple):
    """The loss on each step's batch, and the held-out loss after each of `held_out_steps`.

    `params`, if asked for, stacks the start and the parameters after each step.
    """

    loss: np.ndarray
    held_out: np.ndarray
    held_out_steps: np.ndarray
    params: Tree | None


class Fit(NamedTuple):
    """The outcome of `fit`. Pass it in place of the parameters to go on from here.

    Attributes:
        params: the last finite parameters.
        opt_state: the optimizer's state.
        model_state: the model's, if it has one.
        history: `loss` for each step, and `held_out` after each of `held_out_steps`.
        status: "finished", "diverged" or "interrupted".
        steps: how many were made in all.
        skipped: how many of them were not finite.
        held_out_loss: at the end, if there are held-out data.
    """

    params: Tree
    opt_state: Tree
    model_state: Tree
    history: FitHistory
    status: Literal["finished", "diverged", "interrupted"]
    steps: int
    skipped: int
    held_out_loss: float | None
    position: tuple  # The seed, and what the test for divergence has seen.

    def __repr__(self) -> str:
        text = f"{self.status} after {self.steps:,} steps"
        if self.steps:
            text += f", last loss {self.history.loss[-1]:.4g}"
        if self.held_out_loss is not None:
            text += f", held-out loss {self.held_out_loss:.4g}"
        return text + f", {self.skipped:,} non-finite steps skipped" * bool(self.skipped)


def fit(
    loss: Callable,
    params: Tree | Fit,
    data: Any,
    tx: Stage,
    *,
    batch_size: int | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    held_out: Any = None,
    evaluate_every: int | None = None,
    opt_state: Tree = None,
    model_state: Tree = None,
    seed: int = 0,
    keep_params: bool = False,
    progress: bool = True,
) -> Fit:
    """Train `loss(params, *batch)`, a mean over examples, with a gradtx or Optax transformation.

    A loss with a parameter named `key` or `rng` gets a new random key at each step. One with a
    parameter named `train` gets `False` there during evaluation. Steps whose loss or gradient is
    not finite are skipped. The run stops as "diverged" when that goes on, or when the loss stays
    above 10,000 times `max(|first loss|, 1)`. On Ctrl-C it returns what it has.

    Args:
        loss: with `model_state`, it also takes `state=` and returns `(loss, new state)`.
        params: the start, or an earlier result to go on from.
        data: a tuple of arrays with one row for each example, one array or dict of them, or an
            iterable of such batches. `()` with `steps` runs a loss that takes no data.
        tx: the optimizer.
        batch_size: 1 for stochastic descent, `None` for the full batch. Each epoch is shuffled
            anew, and its last batch may be smaller.
        epochs: how many passes to add. The default is 1.
        steps: how many steps to add, in place of `epochs`.
        held_out: arrays like `data`, to evaluate on.
        evaluate_every: in steps. By default once an epoch, or every 100 batches of an iterable.
        opt_state: a state of `tx` to start from, as from your own loop or `from_optax`.
        model_state: what the model carries but does not train, such as batch statistics.
        seed: for the order of the examples and the keys.
        keep_params: record the parameters after every step.
        progress: show a progress bar.

    >>> x = jnp.linspace(0, 1, 50)
    >>> loss = lambda slope, x, y: ((slope * x - y) ** 2).mean()
    >>> data, tx = (x, 3 * x), gradtx.sgd(0.5)
    >>> result = gradtx.fit(loss, 0, data, tx, batch_size=8, epochs=10, progress=False)
    >>> print(result.status, f"{result.params:.3f}")
    finished 3.000
    """
    rule_of(tx)
    stream = is_stream(data)
    if stream and batch_size is not None:
        raise ValueError("batch_size applies to arrays, and an iterable brings its own batches")
    source = Batching((), None, 100, 0) if stream else batching(data, batch_size, epochs, steps)
    held_out, earlier = held_out_arrays(held_out), params if isinstance(params, Fit) else None
    trained, others = split(earlier.params if earlier else as_start(params))
    if earlier and earlier.status == "diverged":
        raise ValueError(
            "this run diverged, so it cannot go on: start again with a lower rate. "
            "curvature.report(..., optimizer=(tx, state)) at the start gives the stable limit"
        )
    user_loss, optimizer = Loss(loss, others), for_compiling(tx, trained)
    if earlier:
        at = LoopState(trained, earlier.opt_state, earlier.model_state, *earlier.position)
        opt_state = earlier.opt_state if opt_state is None else opt_state
    else:
        seed = SEED.check("seed", seed)
        at = call_compiled(_begin, optimizer, (trained, model_state, np.uint32(seed)))
    if opt_state is not None:
        at = at._replace(opt_state=_without_record(opt_state))
    check_noise(tx, at.opt_state, bool(user_loss.key_name), stream or source.batch_size is not None)

    every = COUNT.check(
        "evaluate_every", source.period if evaluate_every is None else evaluate_every
    )
    options = source.options(every, 1 if stream else 64 if keep_params else 4096, keep_params)
    evaluation = held_out and user_loss.for_evaluation(at.call(held_out), source.batch_size)
    runs: dict[tuple, Callable] = {}  # An iterable's batches may differ in shape.
    report = _Report(*((earlier.steps, earlier.skipped) if earlier else (0, 0)), True, False, False)

    def advance(at: LoopState, data: tuple, now: int, stop: int) -> Chunk:
        inputs = at, data, held_out, np.int32(stop)
        leaves, treedef = jax.tree.flatten(data)
        if (types := (treedef, *map(jax.typeof, leaves))) not in runs:
            losses = user_loss.for_training(at.call(data), source.batch_size)
            trainer = Trainer(losses, evaluation or None, optimizer, options)
            runs[types] = compiled(_run, trainer, example=inputs)
        at, log, numbers = runs[types](inputs)
        report = _Report(*np.asarray(numbers).tolist())
        return at, jax.tree.map(lambda rows: np.asarray(rows)[: report.steps - now], log), report

    if stream:
        batches = _batches(data, *length(epochs, steps))
        chunks, total = _over_stream(advance, at, report.steps, batches), steps
    else:
        chunks, total = (
            _over_arrays(advance, at, report.steps, source, options.log_rows),
            source.steps,
        )

    # One assignment commits each chunk, so an interrupt finds the position and its logs in step.
    done: tuple[LoopState, tuple, _Report] = at, (), report
    status: Any = "finished"
    with open_bar(progress, total=total, unit="step") as bar:
        try:
            for at, log, report in chunks:
                if report.finite:  # Or else keep the last parameters that were.
                    done = at, (done[1], log), report
                    bar.set_postfix_str(f"loss={log.loss[-1]:.4g}", refresh=False)
                    bar.update(len(log.loss))
                if report.diverged or not report.finite:
                    break
            if report.was_diverging or not report.finite:
                status = "diverged"
        except KeyboardInterrupt:
            status = "interrupted"
        bar.set_description(status)

    at, logs, report = done
    start = trained if keep_params else None
    history = _extend(earlier and earlier.history, logs, start, every, held_out)
    final = None
    if report.steps in history.held_out_steps[-1:] and held_out is not None:
        final = float(history.held_out[-1])
    elif held_out is not None:
        evaluation = user_loss.for_evaluation(at.call(held_out), 1)
        final = float(call_compiled(operator.call, evaluation, at.call(held_out)))
    counts = report.steps, report.skipped
    return Fit(merge(at.params, others), *at[1:3], history, status, *counts, final, at[3:])


def _without_record(state: Tree) -> Tree:
    """A search's last evaluation says nothing if the data or the loss have changed since."""
    record = recorded(state)
    return state | {"search": record | {"value": record["value"] + jnp.inf}} if record else state


def _begin(tx: Any, data: tuple) -> LoopState:
    return begin(tx, *data)


def _run(trainer: Trainer, inputs: tuple) -> tuple:
    at, log = trainer.run(*inputs)
    finite = all_finite(jax.tree.leaves(at.params))
    # One array, because each costs a transfer.
    return at, log, jnp.stack([at.steps, at.skipped, finite, at.diverged, was_diverging(at)])


def _over_arrays(
    advance: Callable, at: LoopState, now: int, source: Batching, most: int
) -> Iterator[Chunk]:
    """Chunks of steps, each about as long as the wait between two reports."""
    size, end = 1, now + source.steps
    while now < end:
        started = time.perf_counter()
        at, log, report = advance(at, source.data, now, min(now + size, end))
        speed = (report.steps - now) / (time.perf_counter() - started)
        now, size = report.steps, min(max(int(speed * _SECONDS_BETWEEN_REPORTS), 1), most)
        yield at, log, report


def _batches(data: Any, epochs: int | None, steps: int | None) -> Iterator[tuple]:
    if iter(data) is data and epochs is not None and epochs > 1:
        raise ValueError("an iterator runs only once: give steps, or an iterable that starts again")

    def passes() -> Iterator[tuple]:
        for number in itertools.count() if epochs is None else range(epochs):
            batch = None
            for batch in map(as_batch, data):
                count_examples(batch)
                yield batch
            if batch is None and number:
                return
            if batch is None:
                raise ValueError("there is no data: the iterable yielded no batch")

    return itertools.islice(passes(), steps)


def _over_stream(
    advance: Callable, at: LoopState, first: int, batches: Iterator[tuple]
) -> Iterator[Chunk]:
    for now, batch in enumerate(batches, first):
        at, log, report = advance(at, batch, now, now + 1)
        yield at, log, report


def _extend(
    old: FitHistory | None, chain: tuple, start: Tree, every: int, held_out: Any
) -> FitHistory:
    """Add logs, nested as `((..., second last), last)`, to a history."""
    logs: list[Log] = []
    while chain:
        chain, log = chain
        logs.append(log)
    logs.reverse()
    old = old or FitHistory(np.zeros(0, "f4"), np.zeros(0, "f4"), np.zeros(0, int), None)
    losses = np.concatenate([old.loss, *(log.loss for log in logs)])
    steps = np.arange(len(old.loss), len(losses)) + 1
    evaluated = (steps % every == 0) & (held_out is not None)
    values = np.concatenate([old.held_out[:0], *(log.held_out for log in logs)])[evaluated]
    path = None
    if start is not None:
        head = jax.tree.map(lambda x: x[None], start) if old.params is None else old.params
        path = jax.tree.map(
            lambda *parts: np.concatenate(parts), head, *(log.params for log in logs)
        )
    return FitHistory(
        losses,
        np.append(old.held_out, values),
        np.append(old.held_out_steps, steps[evaluated]),
        path,
    )
