"""Logging for the Python processes, as plain text or JSON lines. It obeys TGI's LOG_LEVEL and LOG_COLORIZE."""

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

# This maps the level names of Rust's `tracing`, which LOG_LEVEL uses, to those of loguru.
_LEVELS = {"trace": "TRACE", "debug": "DEBUG", "info": "INFO", "warn": "WARNING", "error": "ERROR", "off": "CRITICAL"}
# TGI's shards log through its launcher, so this one target names all the Python processes.
_TARGET = "text_generation_launcher"
_TEXT_FORMAT = "<dim>{time:YYYY-MM-DDTHH:mm:ss.SSSSSS!UTC}Z</> <level>{level:>5}</> <dim>{extra[label]}</>{message}"
# A child's longer lines are split, so that one with no end cannot fill the memory.
_MAX_LINE_BYTES = 1 << 18
_PROGRESS_INTERVAL_SECONDS = 5

_stdout_lock = RLock()


def configure_logging(label: str | None = None, *, json_output: bool = False, level: str | None = None) -> None:
    """Sends the log to stdout, with `label` on each line to tell the processes apart. `level` overrides LOG_LEVEL."""

    def write_json(message: "Message") -> None:
        _write_stdout(_record_as_json(message, label))

    logger.remove()
    logger.configure(extra={"label": f"{label}: " if label else ""})
    logger.add(
        write_json if json_output else _write_stdout,
        level=parse_log_level(level or os.environ.get("LOG_LEVEL", "")),
        format=_TEXT_FORMAT,
        colorize=should_colorize(),
        # Tracebacks must not show the values of local variables, which may be tokens or prompts.
        diagnose=False,
        backtrace=False,
    )
    if json_output:
        sys.excepthook = lambda *error: logger.opt(exception=error).error("Unexpected error")
        sys.stderr = _JsonStderr(label)


def parse_log_level(log_filter: str) -> str:
    """Returns loguru's level for the Python processes, from a filter such as "warn,text_generation_router=debug".

    The filter has the syntax of Rust's `tracing`. A directive that is not understood is skipped.
    """
    levels_by_target = {}
    for directive in log_filter.lower().split(","):
        target, _, level = directive.strip().rpartition("=")
        level = level.replace("warning", "warn")
        if level in _LEVELS:
            levels_by_target[target] = _LEVELS[level]
    default_level = levels_by_target.get("", "INFO")
    return levels_by_target.get(_TARGET, default_level)


def should_colorize() -> bool:
    # LOG_COLORIZE=1 turns colour off, as it does in TGI.
    if os.environ.get("LOG_COLORIZE") == "1" or os.environ.get("NO_COLOR"):
        return False
    return sys.stdout.isatty() or os.environ.get("FORCE_COLOR") == "1"


def relay_output(child_name: str, output: IO[bytes], json_output: bool) -> None:
    """Copies a child's output to this process's log, until it ends.

    Native libraries and crashes write plain text. With `json_output`, each such line is wrapped in a JSON object.
    """
    label = child_name.lower().removeprefix("the ")
    while line := output.readline(_MAX_LINE_BYTES):
        text = line.decode(errors="replace").rstrip()
        is_json = text.startswith('{"') and text.endswith("}")
        if is_json or not json_output:
            _write_stdout(f"{text}\n")
        elif text:
            _write_stdout(_json_line(datetime.now(UTC), "WARN", text, label))


class ThrottledLog:
    """A rate-limited logger. It logs its first message, and then at most one in each interval."""

    def __init__(self, interval_seconds: float) -> None:
        self._interval_seconds = interval_seconds
        self._last_time = -math.inf

    def info(self, message: str) -> None:
        self._log("INFO", message)

    def warning(self, message: str) -> None:
        self._log("WARNING", message)

    def _log(self, level: str, message: str) -> None:
        now = time.monotonic()
        if now - self._last_time >= self._interval_seconds:
            self._last_time = now
            logger.log(level, "{}", message)


class LoggedProgress(tqdm):  # type: ignore[type-arg]
    """A tqdm progress bar that logs a line every few seconds, and none for work that ends sooner."""

    def __init__(self, **options: Any) -> None:
        options |= {
            "bar_format": "{desc}: {percentage:.0f}% of {total_fmt}B at {rate_fmt}, {remaining} left",
            "delay": _PROGRESS_INTERVAL_SECONDS,
            "mininterval": _PROGRESS_INTERVAL_SECONDS,
            "miniters": 1,
            # This discards the line breaks that tqdm writes around `display`.
            "file": io.StringIO(),
        }
        super().__init__(**options)

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        logger.info("{}", self)


class _JsonStderr(io.TextIOBase):
    """A replacement for stderr, which turns the plain text that libraries write there into JSON warnings."""

    def __init__(self, label: str | None) -> None:
        self._label = label
        self._real_stderr = sys.stderr

    def fileno(self) -> int:
        return self._real_stderr.fileno()

    def write(self, text: str) -> int:
        # This bypasses loguru, which reports its own failures on stderr.
        if text.strip():
            _write_stdout(_json_line(datetime.now(UTC), "WARN", text.strip(), self._label))
        return len(text)


def _record_as_json(message: "Message", label: str | None) -> str:
    record = message.record
    text = record["message"]
    if error := record["exception"]:
        text += "\n" + "".join(traceback.format_exception(*error))
    level = record["level"].name.replace("WARNING", "WARN")
    # A number that a call passes by name, such as `dropped_lines`, becomes a field, so that readers need not parse it.
    numbers = {name: value for name, value in record["extra"].items() if isinstance(value, int | float)}
    return _json_line(record["time"], level, text, label, **numbers)


def _json_line(logged_at: datetime, level: str, message: str, label: str | None, **numbers: float) -> str:
    """Formats one line of the JSON log, with the same field and level names as the router's."""
    timestamp = f"{logged_at.astimezone(UTC):%Y-%m-%dT%H:%M:%S.%fZ}"
    fields = {"timestamp": timestamp, "level": level, "message": message, "target": _TARGET, "process": label}
    return json.dumps(numbers | fields) + "\n"


def _write_stdout(line: str) -> None:
    # `print` looks stdout up for each line, so a progress bar that takes stdout over can keep the log above itself.
    with _stdout_lock:
        print(line, end="", flush=True)
