"""What `sweep` returns."""

import numbers
from typing import Any, NamedTuple

import numpy as np

from gradtx.settings import Tree


class Trial(NamedTuple):
    """One setting of one optimizer. Each array has one row for each seed."""

    name: str
    settings: dict[str, Any]
    tx: Any
    losses: np.ndarray
    diverged: bool  # With any seed.
    curves: np.ndarray
    params: Tree | None  # The start and every step, if `keep_params`.
    metrics: dict[str, np.ndarray] = {}  # noqa: RUF012  Never changed in place.

    @property
    def loss(self) -> float:
        return np.inf if self.diverged else float(self.losses.mean())

    def __repr__(self) -> str:
        settings = ", ".join(f"{key}={_show(value)}" for key, value in self.settings.items())
        return f"{self.name}({settings})"


def _show(value: Any) -> str:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return f"{value:.3g}" if is_number else str(value)


class Sweep:
    """All `trials`, from best to worst. Prints as a table."""

    def __init__(
        self, trials: list[Trial], grids: dict[str, dict[str, list]], measure: str
    ) -> None:
        self.trials = sorted(trials, key=lambda trial: trial.loss)
        self.grids, self.measure = grids, measure

    @property
    def winners(self) -> dict[str, Trial]:
        """The best trial of each optimizer that has one which did not diverge."""
        best = {trial.name: trial for trial in reversed(self.trials) if not trial.diverged}
        return {name: best[name] for name in self.grids if name in best}

    @property
    def best(self) -> Trial:
        if self.trials[0].diverged:
            raise ValueError("every run diverged: try lower rates")
        return self.trials[0]

    @property
    def edges(self) -> dict[str, list[str]]:
        """For each optimizer, the settings whose best value is the grid's lowest or highest."""

        def at_edge(value: Any, values: list) -> bool:
            ordered = all(isinstance(x, numbers.Real) and not isinstance(x, bool) for x in values)
            return ordered and len(set(values)) > 1 and value in (min(values), max(values))

        return {
            name: [
                key
                for key, value in trial.settings.items()
                if at_edge(value, self.grids[name][key])
            ]
            for name, trial in self.winners.items()
        }

    def __repr__(self) -> str:
        keys = list({key: None for grid in self.grids.values() for key in grid})
        rows = [["optimizer", *keys, self.measure, *self.trials[0].metrics, ""]]
        winners, edges = self.winners, self.edges
        for trial in self.trials:
            score, note = "diverged", ""
            if not trial.diverged:
                score = f"{trial.loss:.4g}" + f" ± {trial.losses.std():.2g}" * (
                    len(trial.losses) > 1
                )
            if winners.get(trial.name) is trial:
                note = "best" if trial is self.trials[0] else f"best {trial.name}"
                if edges[trial.name]:
                    note += f", but at the grid's edge in {', '.join(edges[trial.name])}"
            settings = (_show(trial.settings.get(key, "")) for key in keys)
            metrics = (f"{values.mean():.4g}" for values in trial.metrics.values())
            rows.append([trial.name, *settings, score, *metrics, note])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
