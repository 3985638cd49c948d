"""The progress bar of one stage of a run."""

import sys
import time
from typing import Any

from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.callbacks.progress.tqdm_progress import Tqdm


class StageBar(TQDMProgressBar):
    """Names the stage, and writes to stderr so that stdout holds only results."""

    def __init__(self, label: str) -> None:
        super().__init__()
        self.label = label

    def init_train_tqdm(self) -> Tqdm:
        return _LabelledTqdm(desc=self.label, disable=self.is_disabled, dynamic_ncols=True)

    init_validation_tqdm = init_train_tqdm


class _LabelledTqdm(Tqdm):
    """Keeps its label. In a log file, where every refresh stays, it refreshes seldom."""

    _shown = 0.0

    def set_description(self, *_: Any, **__: Any) -> None:
        pass

    def refresh(self, *args: Any, **kwargs: Any) -> None:
        if sys.stderr.isatty() or (self.n and time.monotonic() - self._shown > 10):
            self._shown = time.monotonic()
            super().refresh(*args, **kwargs)
