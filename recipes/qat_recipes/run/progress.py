"""The progress bar of one stage of a run."""

import sys
from typing import Any

from lightning.pytorch.callbacks import TQDMProgressBar
from tqdm import tqdm


class StageBar(TQDMProgressBar):
    """Names the stage, and writes to stderr so that stdout holds only results."""

    def __init__(self, label: str, batches: int) -> None:
        # In a log file every refresh stays, so there are only twenty or so.
        super().__init__(refresh_rate=1 if sys.stderr.isatty() else max(1, batches // 20))
        self.label, self.batches = label, batches
        self.bar: Any = None

    def init_train_tqdm(self) -> Any:
        layout = self.label + ": {percentage:3.0f}%|{bar}{r_bar}"
        self.bar = tqdm(
            total=self.batches, bar_format=layout, disable=self.is_disabled, dynamic_ncols=True
        )
        return self.bar

    init_validation_tqdm = init_train_tqdm

    def on_exception(self, *_: Any, **__: Any) -> None:
        if self.bar is not None:
            self.bar.close()  # so that the error starts a line of its own
