"""The flags and their environment variables, under TGI's names."""

from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import Annotated, TypeVar

import typer
from loguru import logger
from typer import Option

from text_generation_server.errors import StartupError
from text_generation_server.launcher.addresses import bind_address
from text_generation_server.launcher.settings import Backend, Dtype, Quantize, Settings
from text_generation_server.launcher.variables import check_unread_variables, drop_service_links
from text_generation_server.logs import configure_logging

Choice = TypeVar("Choice", bound=StrEnum)

_MAX_PORT = 2**16 - 1
_MAX_COUNT = 2**31 - 1
_MAX_DRAFTS = 32
_TGI_QUANTIZERS = ("bitsandbytes", "bitsandbytes-fp4", "bitsandbytes-nf4")

# Plain text: rich panels cut long flag names short, and wrap errors in boxes that read badly in a log.
app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def run() -> None:
    configure_logging("launcher")
    drop_service_links()
    app()


def _one_of(choices: type[Choice], *, not_built: tuple[str, ...]) -> Callable[[str], Choice]:
    """A parser that tells a feature which we lack from a typing error."""

    def parse(value: str) -> Choice:
        try:
            return choices(value)
        except ValueError:
            problem = "is not built into this version" if value in not_built else "is unknown"
            raise typer.BadParameter(f"{value!r} {problem}. Supported: {', '.join(choices)}.") from None

    return parse


def _quantize(value: str) -> Quantize:
    if value == "eetq":
        logger.info("--quantize eetq is TGI's name for int8")
        return Quantize.INT8
    return _one_of(Quantize, not_built=_TGI_QUANTIZERS)(value)


def _limit(variable: str, meaning: str, *, least: int = 1, default: str | bool = True) -> object:
    return Option(envvar=variable, help=meaning, min=least, max=_MAX_COUNT, metavar="N", show_default=default)


@app.command(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
def launcher(
    model_id: Annotated[
        str,
        Option(
            envvar="MODEL_ID",
            help="A folder, else a short name (deepseek-v2, deepseek-v2-lite, deepseek-v2-236b), else a Hub id.",
        ),
    ],
    revision: Annotated[
        str | None,
        Option(envvar="REVISION", help="Branch, tag or commit on the Hub.", show_default="main"),
    ] = None,
    quantize: Annotated[
        Quantize | None,
        Option(
            envvar="QUANTIZE",
            help="fp8, int8 (or eetq) and int4 quantise a 16- or 32-bit checkpoint while loading. A quantised "
            "checkpoint needs no flag, but its format may be named: those, or "
            f"{', '.join(value for value in Quantize if not value.works_at_load)}.",
            parser=_quantize,
            metavar="FORMAT",
        ),
    ] = None,
    dtype: Annotated[
        Dtype | None,
        Option(envvar="DTYPE", help="Precision of the computation; float32 is exact."),
    ] = None,
    backend: Annotated[
        Backend,
        Option(
            envvar="BENTHIC_BACKEND",
            help="Kernels: cpu is native code, reference is plain torch on any device.",
            parser=_one_of(Backend, not_built=("triton",)),
            metavar=f"<{'|'.join(Backend)}>",
        ),
    ] = Backend.AUTO,
    device: Annotated[
        str | None,
        Option(envvar="BENTHIC_DEVICE", help="A torch device, such as cpu, cuda or mps."),
    ] = None,
    hostname: Annotated[
        str,
        Option(envvar="HOSTNAME", help="IP address to listen on, or localhost."),
    ] = "0.0.0.0",
    port: Annotated[
        int,
        Option("--port", "-p", envvar="PORT", help="Port to listen on.", min=1, max=_MAX_PORT, metavar="N"),
    ] = 3000,
    max_input_tokens: Annotated[
        int | None, _limit("MAX_INPUT_TOKENS", "Longest prompt.", default="one below the total")
    ] = None,
    max_total_tokens: Annotated[
        int | None,
        _limit("MAX_TOTAL_TOKENS", "Longest prompt plus answer.", least=2, default="what model and cache allow"),
    ] = None,
    max_batch_prefill_tokens: Annotated[
        int, _limit("MAX_BATCH_PREFILL_TOKENS", "Tokens in one step. Longer prompts run in chunks.")
    ] = 1024,
    max_batch_total_tokens: Annotated[
        int | None, _limit("MAX_BATCH_TOTAL_TOKENS", "Tokens in the cache.", least=2, default="from free memory")
    ] = None,
    max_concurrent_requests: Annotated[
        int, _limit("MAX_CONCURRENT_REQUESTS", "Requests queued or running. More get status 429.")
    ] = 128,
    speculate: Annotated[
        int,
        Option(
            envvar="SPECULATE",
            help="Tokens to guess by n-gram look-up and verify in each step. Answers do not change. 0 is off.",
            min=0,
            max=_MAX_DRAFTS,
            metavar="N",
        ),
    ] = 0,
    num_shard: Annotated[
        int,
        Option(envvar="NUM_SHARD", help="Processes to split the model over.", min=1, metavar="N"),
    ] = 1,
    master_addr: Annotated[
        str,
        Option(envvar="MASTER_ADDR", help="Address at which the shards meet."),
    ] = "localhost",
    master_port: Annotated[
        int | None,
        Option(
            envvar="MASTER_PORT",
            help="Port at which the shards meet.",
            min=1,
            max=_MAX_PORT,
            metavar="N",
            show_default="a free one",
        ),
    ] = None,
    shard_uds_path: Annotated[
        Path | None,
        Option(
            envvar="SHARD_UDS_PATH",
            help="Prefix of the shards' sockets; -RANK is appended.",
            show_default="in a private temporary folder",
        ),
    ] = None,
) -> None:
    """Serve a model over TGI's and OpenAI's HTTP APIs."""
    try:
        check_unread_variables()
        settings = Settings(
            model_id=model_id,
            revision=revision,
            quantize=quantize,
            dtype=dtype,
            backend=backend,
            device=device,
            host=bind_address(hostname),
            port=port,
            max_input_tokens=max_input_tokens,
            max_total_tokens=max_total_tokens,
            max_batch_prefill_tokens=max_batch_prefill_tokens,
            max_batch_total_tokens=max_batch_total_tokens,
            max_concurrent_requests=max_concurrent_requests,
            speculate=speculate,
            num_shard=num_shard,
            master_addr=master_addr,
            master_port=master_port,
            shard_uds_path=shard_uds_path,
        )
        # Imported late, so that --help and a wrong flag do not wait for the Hub client.
        from text_generation_server.launcher.launch import launch

        launch(settings)
    except StartupError as error:
        logger.error("{}", error)
        raise typer.Exit(1) from None
    except KeyboardInterrupt:
        pass
    logger.info("Stopped")
