"""What `fit` returns."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple, get_args

import jax
import numpy as np

from gradtx.arrays.label import Label
from gradtx.core.leaves import is_none
from gradtx.settings import Tree
from gradtx.training.loop import Log

type Status = Literal["finished", "diverged", "interrupted", "stopped", "out of data", "running"]

_STATUSES = get_args(Status.__value__)


class FitHistory(NamedTuple):
    """The loss on each step's batch, and the held-out loss after each of `held_out_steps`.

    `metrics` has the values of each at those steps. `params`, if asked for, stacks the start and
    the parameters after each step.
    """

    loss: np.ndarray
    held_out: np.ndarray
    held_out_steps: np.ndarray
    params: Tree | None
    metrics: dict[str, np.ndarray] = {}  # noqa: RUF012  Never changed in place.


def continued(old: FitHistory | None, start: Tree, metrics: Sequence[str]) -> FitHistory:
    """A history that is ready for more steps, which keep their parameters if there is a `start`."""
    old = old or FitHistory(np.zeros(0, "f4"), np.zeros(0, "f4"), np.zeros(0, int), None)
    path = old.params if old.params is not None else jax.tree.map(lambda x: x[None], start)
    unmeasured = np.full_like(old.held_out, np.nan)
    measured = {name: old.metrics.get(name, unmeasured) for name in metrics}
    return old._replace(params=None if start is None else path, metrics=measured)


def extended(old: FitHistory, logs: Sequence[Log], every: int | None) -> FitHistory:
    """With the steps of some `logs`, which were evaluated `every` so many."""
    losses = np.concatenate([old.loss, *(log.loss for log in logs)])
    steps = np.arange(len(old.loss), len(losses)) + 1
    evaluated = steps % every == 0 if every else np.zeros(len(steps), bool)
    blank = np.zeros((0, 1 + len(old.metrics)), "f4")
    held_out, *metrics = np.concatenate([blank, *(log.held_out for log in logs)])[evaluated].T
    rows = zip(sorted(old.metrics), metrics, strict=True)
    joined = lambda *parts: np.concatenate(parts)
    return FitHistory(
        losses,
        np.append(old.held_out, held_out),
        np.append(old.held_out_steps, steps[evaluated]),
        jax.tree.map(joined, old.params, *(log.params for log in logs)),
        {name: np.append(old.metrics[name], values) for name, values in rows},
    )


class Fit(NamedTuple):
    """The outcome of `fit`. Pass it in place of the parameters to go on from here.

    Pickle saves it, and so does Orbax.

    Attributes:
        params: the last finite parameters or model, or their average if the optimizer keeps one.
        opt_state: the optimizer's state.
        model_state: the one that was passed as such, if any.
        history: `loss` for each step, and `held_out` and `metrics` after each of `held_out_steps`.
        status: "finished", "diverged", "interrupted", "stopped" by the callback, or "out of data".
        steps: how many were made in all.
        skipped: how many of them were not finite.
        held_out_loss: at the end, if there are held-out data.
        metrics: likewise.
        last_params: where training goes on from, if `params` is an average.
    """

    params: Tree
    opt_state: Tree
    model_state: Tree
    history: FitHistory
    status: Status
    steps: int
    skipped: int
    held_out_loss: float | None
    position: tuple  # The seed, and what the test for divergence has seen.
    metrics: dict[str, float] = {}  # noqa: RUF012
    last_params: Tree = None

    def __repr__(self) -> str:
        text = f"{self.status} after {self.steps:,} steps"
        if self.steps:
            text += f", last loss {self.history.loss[-1]:.4g}"
        if self.held_out_loss is not None:
            text += f", held-out loss {self.held_out_loss:.4g}"
        text += "".join(f", {name} {value:.4g}" for name, value in self.metrics.items())
        return text + f", {self.skipped:,} non-finite steps skipped" * bool(self.skipped)


def _flatten(fit: Fit) -> tuple[list, None]:
    """Orbax saves neither a string nor an empty array."""
    fields = fit._asdict()
    if isinstance(fit.status, str) and fit.status in _STATUSES:
        fields["status"] = Label(_STATUSES.index(fit.status), _STATUSES)
    if isinstance(fit.history, FitHistory):
        unless_empty = lambda x: None if getattr(x, "size", 1) == 0 else x
        fields["history"] = jax.tree.map(unless_empty, fit.history)
    return [(jax.tree_util.GetAttrKey(name), x) for name, x in fields.items()], None


def _unflatten(_: None, values: Iterable[Any]) -> Fit:
    fields = dict(zip(Fit._fields, values, strict=True))
    code = getattr(fields["status"], "code", None)
    # A map over the tree may have put anything in its leaves.
    if isinstance(code, int | np.ndarray | np.integer) and code in range(len(_STATUSES)):
        history = fields["history"]
        blank = continued(None, None, list(history.metrics))
        or_empty = lambda empty, x: empty if x is None else x
        filled = jax.tree.map(or_empty, blank, history, is_leaf=is_none)
        fields |= {"status": _STATUSES[int(code)], "history": filled}
    return Fit(**fields)


jax.tree_util.register_pytree_with_keys(Fit, _flatten, _unflatten)
