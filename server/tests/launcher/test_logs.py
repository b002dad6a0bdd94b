import pytest
from loguru import logger

from text_generation_server.launcher import progress
from text_generation_server.logs import configure_logging, log_level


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
    assert log_level(log_filter) == level


def test_lines_are_labelled_plain_text_on_stdout(monkeypatch, capsys):
    monkeypatch.setenv("LOG_LEVEL", "warn")
    configure_logging("shard 1")
    logger.info("quiet")
    logger.warning("{}", "<red>{text}</red>")
    [line] = capsys.readouterr().out.splitlines()
    assert line.endswith("WARNING shard 1: <red>{text}</red>")


def test_download_progress_is_whole_lines(monkeypatch, capsys):
    monkeypatch.delenv("LOG_LEVEL", raising=False)
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    configure_logging()
    with progress.LoggedProgress(desc="model.safetensors", total=4000, unit="B", unit_scale=True) as bar:
        bar.update(1000)
    output, errors = capsys.readouterr()
    assert "model.safetensors: 25% of 4.00kB" in output
    assert "\r" not in output
    assert errors == ""
