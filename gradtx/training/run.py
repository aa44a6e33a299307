"""The side of a training run that is on the host, between two chunks of compiled steps."""

import operator
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.arrays.numerics import all_finite
from gradtx.first_order.iterates import eval_params
from gradtx.staging.compiling import call_compiled, compiled
from gradtx.training.loop import Log, LoopOptions, LoopState, Trainer, was_diverging
from gradtx.training.losses import Loss
from gradtx.training.result import Fit, FitHistory, Status, extended
from gradtx.training.saving import Checkpoints

_SECONDS_BETWEEN_REPORTS = 0.2


class _Report(NamedTuple):
    """What the host needs to know after a chunk of steps."""

    steps: int
    finite: bool  # The parameters.
    diverged: bool
    was_diverging: bool


class Run:
    """A run on the host: its position, and the logs that its history does not have yet."""

    def __init__(
        self,
        loss: Loss,
        optimizer: Any,
        options: LoopOptions,
        held_out: Any,
        least_batch: int | None,
        at: LoopState,
        history: FitHistory,
    ) -> None:
        self.loss, self.options, self.held_out = loss, options, held_out
        evaluation = held_out and loss.for_evaluation(at.call(held_out), least_batch)
        self._trainer = Trainer(
            {}, evaluation or None, optimizer, options, False, loss.model.frozen
        )
        self._compiled: dict[tuple, Callable] = {}  # An iterable's batches may differ in shape.
        # One assignment commits each change, so an interrupt finds the position and logs in step.
        self._done: tuple = at, len(history.loss), history, ()

    @property
    def at(self) -> LoopState:
        return self._done[0]

    @property
    def steps(self) -> int:
        return self._done[1]

    def first_chunk(self, data: tuple) -> int:
        """So many steps that a small model does not wait for the host, and a large one shows."""
        rows = self.options.batch_size or max((x.size for x in jax.tree.leaves(data)), default=1)
        return max(2**18 // (rows * sum(x.size for x in jax.tree.leaves(self.at.params))), 1)

    def advance(self, data: tuple, count: int) -> tuple[Log, _Report]:
        """Make up to `count` steps, unless they leave parameters that are not finite."""
        at, steps, history, logs = self._done
        inputs = at, data, self.held_out, np.int32(steps + count)
        leaves, treedef = jax.tree.flatten(data)
        if (types := (treedef, *map(jax.typeof, leaves))) not in self._compiled:
            losses = self.loss.for_training(at.call(data), self.options.batch_size)
            trainer = self._trainer._replace(losses=losses)
            self._compiled[types] = compiled(_run, trainer, example=inputs)
        at, log, numbers = self._compiled[types](inputs)
        report = _Report(*np.asarray(numbers).tolist())
        log = jax.tree.map(lambda rows: np.asarray(rows)[: report.steps - steps], log)
        if report.finite:
            self._done = at, report.steps, history, (logs, log)
        return log, report

    def history(self) -> FitHistory:
        at, steps, history, nested = self._done
        logs: list[Log] = []
        while nested:
            nested, log = nested
            logs.append(log)
        every = None if self.held_out is None else self.options.evaluate_every
        self._done = at, steps, extended(history, logs[::-1], every), ()
        return self._done[2]

    def result(self, status: Status) -> Fit:
        at, history, names = self.at, self.history(), list(self.loss.metrics)
        params = eval_params(at.opt_state, at.params)
        measured: list[Any] = [None]
        if self.held_out is not None and self.steps in history.held_out_steps[-1:]:
            measured = [float(x[-1]) for x in (history.held_out, *history.metrics.values())]
        elif self.held_out is not None:
            call = at.call(self.held_out)._replace(params=params)
            measured = call_compiled(operator.call, self._trainer.evaluation, call).tolist()
        model_state, variables = self.loss.states(at.model_state)
        return Fit(
            params=self.loss.model.build(params, variables),
            opt_state=at.opt_state,
            model_state=model_state,
            history=history,
            status=status,
            steps=self.steps,
            skipped=int(at.skipped),
            held_out_loss=measured[0],
            position=at[3:],
            metrics=dict(zip(names, measured[1:], strict=True)),
            last_params=None if params is at.params else at.params,
        )


def follow(
    run: Run, chunks: Iterator, bar: Any, saves: Checkpoints | None, callback: Any
) -> Status:
    """Run the chunks, and do what is due between them."""
    was_diverging = False
    try:
        for log, report in chunks:
            if report.finite:
                bar.set_postfix_str(f"loss={log.loss[-1]:.4g}", refresh=False)
                bar.update(len(log.loss))
            if report.diverged or not report.finite:
                return "diverged"
            was_diverging = report.was_diverging
            if saves and saves.is_due(run.steps):
                saves.save(run.at, run.history())
            is_due = callback and run.steps % run.options.evaluate_every == 0  # type: ignore[operator]
            if is_due and callback(run.result("running")):
                return "stopped"
    except KeyboardInterrupt:
        return "interrupted"
    return "diverged" if was_diverging else "finished"


def _run(trainer: Trainer, inputs: tuple) -> tuple:
    at, log = trainer.run(*inputs)
    finite = all_finite(jax.tree.leaves(at.params))
    # One array, because each costs a transfer.
    return at, log, jnp.stack([at.steps, finite, at.diverged, was_diverging(at)])


def over_arrays(run: Run, data: tuple, end: int, pauses: list[int]) -> Iterator[tuple]:
    """Chunks about as long as the wait between reports. One ends at each multiple of a pause."""
    size = min(run.first_chunk(data), run.options.log_rows)
    while run.steps < end:
        started = time.perf_counter()
        count = min(size, end - run.steps, *(pause - run.steps % pause for pause in pauses))
        chunk = run.advance(data, count)
        speed = count / (time.perf_counter() - started)
        size = min(max(int(speed * _SECONDS_BETWEEN_REPORTS), 1), run.options.log_rows)
        yield chunk
