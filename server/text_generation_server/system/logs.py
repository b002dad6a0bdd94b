"""Log output of the launcher and the shards, under TGI's variables."""

import io
import json
import math
import os
import sys
import time
import traceback
from datetime import UTC, datetime
from threading import RLock
from typing import IO, TYPE_CHECKING, Any

from loguru import logger
from tqdm import tqdm

if TYPE_CHECKING:
    from loguru import Message

_LEVELS = {"trace": "TRACE", "debug": "DEBUG", "info": "INFO", "warn": "WARNING", "error": "ERROR", "off": "CRITICAL"}
# TGI's shards log through its launcher, so this one target names all the Python processes.
_TARGET = "text_generation_launcher"
# A child's longer lines are split, so that one with no end cannot fill the memory.
_MAX_LINE_BYTES = 1 << 18

_stdout = RLock()


def configure_logging(label: str | None = None, *, json_output: bool = False, level: str | None = None) -> None:
    """Sends the log to stdout, with `label` on each line to tell the processes apart."""
    logger.remove()
    logger.configure(extra={"label": f"{label}: " if label else ""})
    logger.add(
        (lambda line: _write(_record_as_json(line, label))) if json_output else _write,
        level=log_level(level or os.environ.get("LOG_LEVEL", "")),
        format="<dim>{time:YYYY-MM-DDTHH:mm:ss.SSSSSS!UTC}Z</> <level>{level:>5}</> <dim>{extra[label]}</>{message}",
        colorize=wants_colour(),
        # The values of local variables may be tokens or prompts.
        diagnose=False,
        backtrace=False,
    )
    if json_output:
        sys.excepthook = lambda *error: logger.opt(exception=error).error("Unexpected error")
        sys.stderr = _Warnings(label)


def wants_colour() -> bool:
    # LOG_COLORIZE=1 turns colour off, as it does in TGI.
    if os.environ.get("LOG_COLORIZE") == "1" or os.environ.get("NO_COLOR"):
        return False
    return sys.stdout.isatty() or os.environ.get("FORCE_COLOR") == "1"


class ThrottledLog:
    """Logs its first line, and then at most one in so many seconds."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._last = seconds, -math.inf

    def info(self, message: str) -> None:
        self._log("INFO", message)

    def warning(self, message: str) -> None:
        self._log("WARNING", message)

    def _log(self, level: str, message: str) -> None:
        if time.monotonic() - self._last >= self._seconds:
            self._last = time.monotonic()
            logger.log(level, "{}", message)


def relay(process: str, output: IO[bytes], json_output: bool) -> None:
    """Copies a child's log to ours. Native libraries and crashes write plain text, which is wrapped in a JSON log."""
    while line := output.readline(_MAX_LINE_BYTES):
        text = line.decode(errors="replace").rstrip()
        if not json_output or (text.startswith('{"') and text.endswith("}")):
            _write(f"{text}\n")
        elif text:
            _write(_as_json(datetime.now(UTC), "WARN", text, process.lower().removeprefix("the ")))


class _Warnings(io.TextIOBase):
    """Stands for stderr, where libraries write their warnings as plain text."""

    def __init__(self, process: str | None) -> None:
        self._process, self._replaced = process, sys.stderr

    def fileno(self) -> int:
        return self._replaced.fileno()

    def write(self, text: str) -> int:
        # Not through loguru, which reports its own failures here.
        if text.strip():
            _write(_as_json(datetime.now(UTC), "WARN", text.strip(), self._process))
        return len(text)


def _record_as_json(line: "Message", process: str | None) -> str:
    record = line.record
    message = record["message"]
    if error := record["exception"]:
        message += "\n" + "".join(traceback.format_exception(*error))
    # A number that a call passes by name, such as `dropped_lines`, is also a field, which needs no parsing.
    numbers = {name: value for name, value in record["extra"].items() if isinstance(value, int | float)}
    return _as_json(record["time"], record["level"].name.replace("WARNING", "WARN"), message, process, **numbers)


def _as_json(moment: datetime, level: str, message: str, process: str | None, **numbers: float) -> str:
    """With the router's names for the fields and the levels."""
    timestamp = f"{moment.astimezone(UTC):%Y-%m-%dT%H:%M:%S.%fZ}"
    fields = {"timestamp": timestamp, "level": level, "message": message, "target": _TARGET, "process": process}
    return json.dumps(numbers | fields) + "\n"


def _write(line: str) -> None:
    # stdout is looked up for each line, so that a progress bar which takes it over can keep the log above itself.
    with _stdout:
        print(line, end="", flush=True)


def log_level(log_filter: str) -> str:
    """Our level in a Rust filter such as "warn,text_generation_router=debug". What is not understood is skipped."""
    levels = {}
    for directive in log_filter.lower().split(","):
        target, _, level = directive.strip().rpartition("=")
        level = level.replace("warning", "warn")
        if level in _LEVELS:
            levels[target] = _LEVELS[level]
    return levels.get(_TARGET) or levels.get("", "INFO")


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
