"""Log output of the launcher and the shards, under TGI's variables."""

import os
import sys

from loguru import logger

_LEVELS = {"trace": "TRACE", "debug": "DEBUG", "info": "INFO", "warn": "WARNING", "error": "ERROR", "off": "CRITICAL"}
# TGI's shards log through its launcher, so this one target names all the Python processes.
_TARGET = "text_generation_launcher"


def configure_logging(label: str | None = None) -> None:
    """Sends the log to stdout, with `label` on each line to tell the processes apart."""
    logger.remove()
    logger.configure(extra={"label": f"{label}: " if label else ""})
    logger.add(
        # Looked up for each line, so that a progress bar which takes over stdout can keep the log above itself.
        lambda line: print(line, end="", flush=True),
        level=log_level(os.environ.get("LOG_LEVEL", "")),
        format="<dim>{time:YYYY-MM-DDTHH:mm:ss.SSSSSS!UTC}Z</> <level>{level:>5}</> <dim>{extra[label]}</>{message}",
        # LOG_COLORIZE=1 turns colour off, as it does in TGI.
        colorize=sys.stdout.isatty() and os.environ.get("LOG_COLORIZE") != "1" and not os.environ.get("NO_COLOR"),
        # The values of local variables may be tokens or prompts.
        diagnose=False,
        backtrace=False,
    )


def log_level(log_filter: str) -> str:
    """Our level in a Rust filter such as "warn,text_generation_router=debug". What is not understood is skipped."""
    levels = {}
    for directive in log_filter.lower().split(","):
        target, _, level = directive.strip().rpartition("=")
        if level in _LEVELS:
            levels[target] = _LEVELS[level]
    return levels.get(_TARGET) or levels.get("", "INFO")
