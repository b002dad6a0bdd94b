"""Log levels, formats, progress lines and rate limits."""

import io
import json
import sys
from datetime import UTC, datetime

import pytest
from loguru import logger

from text_generation_server.system import logs
from text_generation_server.system.logs import ThrottledLog, configure_logging, parse_log_level, relay_output


@pytest.mark.parametrize(
    ("log_filter", "level"),
    [
        ("", "INFO"),
        ("WARN", "WARNING"),
        ("warn,text_generation_router=debug", "WARNING"),
        ("text_generation_launcher=debug, error", "DEBUG"),
        ("hyper[conn{id=1}]=trace,loud,=,", "INFO"),
    ],
)
def test_rust_filters(log_filter, level):
    assert parse_log_level(log_filter) == level


def test_lines_are_labelled_plain_text_on_stdout(monkeypatch, capsys):
    monkeypatch.setenv("LOG_LEVEL", "warn")
    configure_logging("shard 1")
    logger.info("quiet")
    logger.warning("{}", "<red>{text}</red>")
    [line] = capsys.readouterr().out.splitlines()
    assert line.endswith("WARNING shard 1: <red>{text}</red>")


def test_json_holds_any_message_traceback_or_stray_output_on_one_line(monkeypatch, capsys):
    monkeypatch.delenv("LOG_LEVEL", raising=False)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    monkeypatch.setattr(sys, "stderr", sys.stderr)
    configure_logging("shard 1", json_output=True)
    logger.warning("{}", 'two\n"lines"')
    logger.opt(exception=ValueError("why")).error("Failed")
    relay_output("The router", io.BytesIO(b'{"message": "its own"}\n\npanicked \xff\n'), json_output=True)
    print("A library's warning", file=sys.stderr)
    warning, error, own, stray, library = map(json.loads, capsys.readouterr().out.splitlines())
    assert (warning["level"], warning["message"], warning["process"]) == ("WARN", 'two\n"lines"', "shard 1")
    assert datetime.fromisoformat(warning["timestamp"]).tzinfo == UTC
    assert error["message"] == "Failed\nValueError: why\n"
    assert own == {"message": "its own"}
    assert (stray["message"], stray["process"]) == ("panicked \ufffd", "router")
    assert library["message"] == "A library's warning"


def test_download_progress_is_whole_lines(monkeypatch, capsys):
    monkeypatch.delenv("LOG_LEVEL", raising=False)
    monkeypatch.setattr(logs, "_PROGRESS_INTERVAL_SECONDS", 0)
    configure_logging()
    with logs.LoggedProgress(desc="model.safetensors", total=4000, unit="B", unit_scale=True) as bar:
        bar.update(1000)
    output, errors = capsys.readouterr()
    assert "model.safetensors: 25% of 4.00kB" in output
    assert "\r" not in output
    assert errors == ""


@pytest.mark.parametrize(("seconds", "expected"), [(0, ["{a}", "b"]), (3600, ["{a}"])])
def test_a_throttled_log_drops_lines_that_come_too_soon(seconds, expected):
    lines = []
    log = ThrottledLog(seconds)
    sink = logger.add(lambda line: lines.append(line.record["message"]))
    log.info("{a}")
    log.info("b")
    logger.remove(sink)
    assert lines == expected
