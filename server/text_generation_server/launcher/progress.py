"""Download progress for a log, where a bar that redraws itself would be noise."""

import io
from typing import Any

from loguru import logger
from tqdm import tqdm

_SECONDS_BETWEEN_LINES = 5


class LoggedProgress(tqdm):  # type: ignore[type-arg]
    """Writes a line now and then, and none for a file that arrives quickly."""

    def __init__(self, **options: Any) -> None:
        options |= {
            "bar_format": "{desc}: {percentage:.0f}% of {total_fmt}B at {rate_fmt}, {remaining} left",
            "delay": _SECONDS_BETWEEN_LINES,
            "mininterval": _SECONDS_BETWEEN_LINES,
            "miniters": 1,
            # For the line breaks that tqdm writes around `display`.
            "file": io.StringIO(),
        }
        super().__init__(**options)

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        logger.info("{}", self)
