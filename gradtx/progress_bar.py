"""Progress bars for terminals and notebooks."""

from typing import Any

import numpy as np
from tqdm import tqdm


def open_bar(show: bool, **options: Any) -> Any:
    if not show:
        return tqdm(disable=True, **options)
    # Imported late, because in a notebook it looks for widgets and warns if there are none.
    from tqdm import auto

    return auto.tqdm(**options)


class Bar:
    """A bar that compiled code can drive.

    It opens at the first report and closes when told, so that one instance serves many runs.
    """

    def __init__(self, total: int) -> None:
        self.total = total
        self._bar: Any = None

    def report(self, steps: Any, value: Any) -> None:
        if self._bar is None:
            self._bar = open_bar(True, total=self.total, unit="step")
        self._bar.set_postfix(loss=f"{float(value):.6g}", refresh=False)
        self._bar.update(max(int(steps) - self._bar.n, 0))

    def close(self, _: np.ndarray) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None
