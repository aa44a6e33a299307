"""A progress bar that compiled code can drive."""

from typing import Any

import numpy as np
from tqdm.auto import tqdm


class Bar:
    """Opens at the first report and closes when told, so that one instance serves many runs."""

    def __init__(self, total: int) -> None:
        self.total = total
        self._bar: Any = None

    def report(self, steps: Any, value: Any) -> None:
        if self._bar is None:
            self._bar = tqdm(total=self.total, unit="step")
        self._bar.set_postfix(loss=f"{float(value):.6g}", refresh=False)
        self._bar.update(max(int(steps) - self._bar.n, 0))

    def close(self, _: np.ndarray) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None
