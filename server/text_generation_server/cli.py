"""The `text-generation-server` command: the checkpoint tools, and the shard that the launcher starts.

Each subcommand imports its implementation as it runs, because torch takes seconds to import and --help should not.
"""

import io
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Annotated

import typer
from loguru import logger

from text_generation_server.commands.quantize.options import Activations, Dialect, LayerPattern, Options, Scheme, Target
from text_generation_server.launcher.args.tgi_compat import check_download_options
from text_generation_server.launcher.variables import SHARD_TOKEN_VARIABLE
from text_generation_server.launcher.version import VERSION_HELP, print_version
from text_generation_server.shard.settings import ShardConfig, ShardEndpoint
from text_generation_server.system.errors import StartupError
from text_generation_server.system.logs import configure_logging
from text_generation_server.system.signals import interrupt_on_stop_signals

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    # The output is plain text, because rich panels cut long lists of values short.
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)

_MODEL_HELP = (
    "A folder or a GGUF file, else a short name, else a Hub id or owner/repo:TAG, as for the launcher's --model-id."
)
Revision = Annotated[str | None, typer.Option(help="Branch, tag or commit on the Hub.", show_default="main")]


def _print_version(is_requested: bool) -> None:
    print_version("text-generation-server", is_requested)


@app.callback()
def commands(
    version: Annotated[
        bool, typer.Option("--version", "-V", help=VERSION_HELP, is_eager=True, callback=_print_version)
    ] = False,
) -> None:
    """Benthic's checkpoint tools and model shard. To serve a model, run text-generation-launcher."""


@app.command()
def quantize(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help=f"{_MODEL_HELP} It may be quantised already.")],
    out: Annotated[str, typer.Argument(metavar="OUT", help="The folder to write.")],
    scheme: Annotated[Scheme, typer.Option(help="How the linear layers are stored.")],
    dialect: Annotated[
        Dialect | None,
        typer.Option(
            "--format",
            help="native is DeepSeek's own layout, which only fp8-block has.",
            show_default="native for fp8-block, else compressed-tensors",
        ),
    ] = None,
    activations: Annotated[
        Activations | None,
        typer.Option(
            help="How the config permits an engine to quantise activations as it runs.",
            show_default="group for fp8-block and mxfp8, token for fp8-dynamic, else none",
        ),
    ] = None,
    ignore: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN",
            help="Layers to leave unquantised: a glob for whole parts of a name (down_proj, layers.0, '*.kv_*'), "
            "or re: and a regular expression. Repeatable. lm_head, embeddings and routers are always left.",
        ),
    ] = None,
    revision: Revision = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace OUT, if it holds a checkpoint and nothing else.")
    ] = False,
) -> None:
    """Write a quantised copy of a checkpoint, with no GPU or calibration data."""
    configure_logging()
    interrupt_on_stop_signals()
    with _exit_on_startup_error():
        options = Options(
            source=source,
            out=out,
            target=Target.choose(scheme, dialect, activations),
            revision=revision,
            ignore=[LayerPattern(text) for text in ignore or ()],
            overwrite=overwrite,
        )
        from text_generation_server.commands.quantize.command import convert

        print(convert(options))


@app.command()
def inspect(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=f"{_MODEL_HELP} A config file alone gives a plan.")],
    revision: Revision = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Tell from its headers how a checkpoint is stored and whether it would load."""
    # Programs read the report, so nothing else may go to stdout.
    with redirect_stdout(sys.stderr):
        configure_logging()
        from text_generation_server.commands.inspect.render import print_report
        from text_generation_server.commands.inspect.report import inspect_model

        report = inspect_model(model, revision)
    print_report(report, as_json)
    if not report.loads:
        raise typer.Exit(1)


@app.command()
def download_weights(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=_MODEL_HELP)],
    revision: Revision = None,
    json_output: Annotated[bool, typer.Option("--json-output", help="Log one JSON object on each line.")] = False,
    logger_level: Annotated[str | None, typer.Option(help="In place of LOG_LEVEL.")] = None,
    weights_cache_override: Annotated[Path | None, typer.Option(envvar="WEIGHTS_CACHE_OVERRIDE", hidden=True)] = None,
    # The remaining options are TGI's, which its init containers pass.
    extension: Annotated[str, typer.Option(hidden=True)] = ".safetensors",
    merge_lora: Annotated[bool, typer.Option(hidden=True)] = False,
    auto_convert: Annotated[bool, typer.Option(hidden=True)] = False,
    trust_remote_code: Annotated[bool, typer.Option(hidden=True)] = False,
) -> None:
    """Download into the Hub cache what serving a model needs."""
    configure_logging(json_output=json_output, level=logger_level)
    interrupt_on_stop_signals()
    with _exit_on_startup_error():
        check_download_options(
            extension=extension, merge_lora=merge_lora, auto_convert=auto_convert, trust_remote_code=trust_remote_code
        )
        from text_generation_server.launcher.preflight import download_only

        download_only(model, revision, weights_cache_override)


@app.command()
def serve(
    path: Annotated[Path, typer.Argument(help="The model's folder, or its GGUF file.")],
    config: Annotated[str, typer.Option(metavar="JSON", help="The ShardConfig that all ranks share.")],
    uds_path: Annotated[Path, typer.Option()],
    tcp_address: str | None = None,
    tokenizer_folder: Annotated[Path | None, typer.Option(help="Where tokenizer.json is, if not in PATH.")] = None,
    checkpoint_digest: Annotated[str | None, typer.Option(help="What keys the prefix cache on disk.")] = None,
    json_output: bool = False,
) -> None:
    """Run one rank. Internal: only the launcher of the same version knows these options."""
    # systemd signals every process of a service, but the router needs the shards while it drains. The launcher kills
    # them afterwards.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    configure_logging(f"shard {os.environ.get('RANK', '0')}", json_output=json_output)
    from text_generation_server.shard.serve import serve

    endpoint = ShardEndpoint(uds_path, tcp_address, os.environ.get(SHARD_TOKEN_VARIABLE))
    with _exit_on_startup_error():
        serve(path, ShardConfig.from_json(config), endpoint, tokenizer_folder, checkpoint_digest)


@contextmanager
def _exit_on_startup_error() -> Iterator[None]:
    """Logs a StartupError's message with no traceback, and exits with status 1."""
    try:
        yield
    except StartupError as error:
        logger.error("{}", error)
        raise typer.Exit(1) from None


def main() -> None:
    # The reports quote paths, which may have bytes that are not UTF-8.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    app()
