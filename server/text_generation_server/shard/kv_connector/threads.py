"""The connector's background threads."""

import os
from collections.abc import Callable
from threading import Thread

from loguru import logger


def repeat_in_background(name: str, work: Callable[[], None]) -> None:
    """Calls `work` over and over on a new thread. An exception ends the process, since requests would wait for ever."""

    def repeat() -> None:
        try:
            while True:
                work()
        except Exception:
            logger.exception("The {} failed", name)
            os._exit(1)

    Thread(target=repeat, name=name, daemon=True).start()
