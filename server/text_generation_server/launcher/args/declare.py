"""Helpers that declare command-line flags as the fields of a dataclass, and build a typer command from them.

The field `max_best_of` gives the flag --max-best-of and the variable MAX_BEST_OF.
"""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import Field, dataclass, field, fields
from itertools import groupby
from typing import Any

import typer
from typer.core import TyperCommand

from text_generation_server.launcher.args.parsers import parse_path

MAX_INT32 = 2**31 - 1
_MAX_PORT = 2**16 - 1
# The bounds that typer appends to an integer's help. Most are only those of an int32, and an error still states them.
_BOUNDS_IN_HELP = re.compile(r"; \d+<=x<=\d+| +\[\d+<=x<=\d+\]")


@dataclass(frozen=True)
class FlagSpec:
    """The declaration of one flag, apart from the name, type and default that its dataclass field holds."""

    section: str
    help: str
    short: str | None
    # The router gets the flag's value under the same name.
    to_router: bool
    # The router's --check run, which precedes the download of the weights, gets it too.
    to_router_check: bool
    typer_options: Mapping[str, Any]


@dataclass(frozen=True)
class Section:
    """A titled group of flags in --help. Each method returns a dataclass field that declares a flag in the group."""

    title: str
    has_variables: bool = True

    def flag(
        self,
        default: Any,
        help: str,
        *,
        short: str | None = None,
        secret: bool = False,
        to_router: bool = False,
        to_router_check: bool = False,
        **typer_options: Any,
    ) -> Any:
        """A `secret` is left out of the dataclass's repr."""
        if not self.has_variables:
            typer_options["envvar"] = None
        spec = FlagSpec(self.title, help, short, to_router, to_router_check, typer_options)
        return field(default=default, repr=not secret, metadata={"spec": spec})

    def integer(self, default: int | None, help: str, *, min: int = 1, max: int = MAX_INT32, **options: Any) -> Any:
        return self.flag(default, help, min=min, max=max, metavar="N", **options)

    def port(self, default: int | None, help: str, **options: Any) -> Any:
        return self.integer(default, help, max=_MAX_PORT, **options)

    def file(self, help: str, **options: Any) -> Any:
        return self.flag(None, help, parser=parse_path, metavar="PATH", **options)


def flag_name(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


def flag_specs(flags_class: type) -> dict[str, FlagSpec]:
    """Returns the declaration of each flag in a dataclass, by the name of its field."""
    return {declared.name: declared.metadata["spec"] for declared in fields(flags_class)}


def given_in(flags: object, section: Section) -> dict[str, str]:
    """Returns the help of each of a section's flags that was given, by the name of its field."""
    specs = flag_specs(type(flags))
    return {name: spec.help for name, spec in specs.items() if spec.section == section.title and getattr(flags, name)}


def build_command(flags_classes: Sequence[type], run: Callable[..., None]) -> typer.Typer:
    """Returns a command that calls `run` with its `context`, and each field of the dataclasses as a keyword."""
    # typer takes a command's options from its function's signature, and has no public way to add one otherwise.
    parameters = [_as_parameter(declared) for flags_class in flags_classes for declared in fields(flags_class)]
    context = inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context)
    run.__signature__ = inspect.Signature([context, *parameters])  # type: ignore[attr-defined]
    # The output is plain text: rich panels cut long flag names short, and wrap errors in boxes that clutter a log.
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    context_settings = {
        "help_option_names": ["-h", "--help"],
        "max_content_width": 120,
        # As in vLLM, --max_model_len means --max-model-len.
        "token_normalize_func": lambda token: token.replace("_", "-"),
    }
    app.command(cls=_SectionedCommand, context_settings=context_settings)(run)
    return app


def _as_parameter(declared: Field[Any]) -> inspect.Parameter:
    spec: FlagSpec = declared.metadata["spec"]
    names = [flag_name(declared.name)]
    if spec.short:
        names.append(spec.short)
    options = {"envvar": declared.name.upper(), **spec.typer_options}
    option = typer.Option(declared.default, *names, help=spec.help, rich_help_panel=spec.section, **options)
    # A parser makes the whole value from one word. From a tuple's annotation, typer would expect several words.
    annotation = object if "parser" in options else declared.type
    return inspect.Parameter(declared.name, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=annotation)


class _SectionedCommand(TyperCommand):
    """A command whose plain-text --help has sections, which typer itself prints only as rich panels."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        for title, options in groupby(self.get_params(ctx), lambda option: getattr(option, "rich_help_panel", None)):
            with formatter.section(title or "Help"):
                records = filter(None, (option.get_help_record(ctx) for option in options))
                formatter.write_dl([(names, _BOUNDS_IN_HELP.sub("", text)) for names, text in records])
