"""Command-line options that are declared as the fields of dataclasses, with a section of --help for each class."""

import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import MISSING, Field, field, fields
from itertools import groupby
from pathlib import Path
from typing import Any

import typer
from typer.core import TyperCommand

_MAX_COUNT = 2**31 - 1
_MAX_PORT = 2**16 - 1
# Noise in --help, since most bounds are only those of an integer. An error still states them.
_RANGE = re.compile(r"; \d+<=x<=\d+")


def flag(default: Any, meaning: str, *, short: str | None = None, secret: bool = False, **option: Any) -> Any:
    """A field whose name gives the flag and, unless `envvar` says otherwise, the variable. MISSING is required."""
    metadata = {"short": [short] if short else [], "option": {"help": meaning, **option}}
    return field(default=default, repr=not secret, metadata=metadata)


def count(default: int | None, meaning: str, **option: Any) -> Any:
    usual: dict[str, Any] = {"min": 1, "max": _MAX_COUNT, "metavar": "N"}
    return flag(default, meaning, **usual | option)


def port_number(default: int | None, meaning: str, **option: Any) -> Any:
    return count(default, meaning, max=_MAX_PORT, **option)


def file_path(meaning: str) -> Any:
    return flag(None, meaning, parser=_parse_path, metavar="PATH")


def flag_name(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


def command_with(sections: Sequence[type], run: Callable[..., None]) -> typer.Typer:
    """`run` gets each field of the `sections` as a keyword argument. A section's docstring is its title."""
    parameters = [_parameter(declared, section) for section in sections for declared in fields(section)]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    # Plain text: rich panels cut long flag names short, and wrap errors in boxes that read badly in a log.
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.command(cls=_Sectioned, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})(run)
    return app


def _parse_path(text: str) -> Path:
    # Path("") is the working directory, which would give a misleading error later.
    if not text.strip():
        raise typer.BadParameter("it is empty.")
    return Path(text)


def _parameter(declared: Field[Any], section: type) -> inspect.Parameter:
    option = typer.Option(
        ... if declared.default is MISSING else declared.default,
        flag_name(declared.name),
        *declared.metadata["short"],
        rich_help_panel=str(section.__doc__).removesuffix("."),
        **{"envvar": declared.name.upper()} | declared.metadata["option"],
    )
    return inspect.Parameter(declared.name, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=declared.type)


class _Sectioned(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        for title, options in groupby(self.get_params(ctx), lambda option: getattr(option, "rich_help_panel", None)):
            with formatter.section(title or "Help"):
                records = filter(None, (option.get_help_record(ctx) for option in options))
                formatter.write_dl([(names, _RANGE.sub("", meaning)) for names, meaning in records])
