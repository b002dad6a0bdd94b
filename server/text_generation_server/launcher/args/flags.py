"""The flags that have an effect, under TGI's names. Each class is a section of --help.

A default of None leaves the choice to the router or the shard.
"""

# `flag` returns a dataclass field, and no shared default.
# ruff: noqa: RUF009

from dataclasses import MISSING, dataclass
from pathlib import Path

from text_generation_server.checkpoint.quant_config import Quantize
from text_generation_server.launcher.args.declare import count, file_path, flag, port_number
from text_generation_server.launcher.args.parsers import (
    Backend,
    CacheDtype,
    Dtype,
    Truth,
    parse_batch_sizes,
    parse_collector,
    parse_fraction,
    parse_quantize,
)

_MAX_DRAFTS = 32


@dataclass(frozen=True, kw_only=True)
class Main:
    """Main options."""

    model_id: str = flag(
        MISSING,
        "A folder, else a short name (deepseek-v2, deepseek-v2-lite, deepseek-v2-236b, deepseek-v3, deepseek-r1, "
        "deepseek-v3.2, deepseek-v4-flash), else a Hub id.",
    )
    quantize: Quantize | None = flag(
        None,
        "fp8, int8 (or eetq) and int4 quantise a 16- or 32-bit checkpoint while loading. A quantised checkpoint needs "
        "no flag, but its format may be named: those, or "
        f"{', '.join(value for value in Quantize if not value.works_at_load)}.",
        parser=parse_quantize,
        metavar="FORMAT",
    )
    num_shard: int | None = count(
        None,
        "Processes to split the model over, on all hosts.",
        show_default="one for each visible GPU or host",
    )
    # The command fills in the default, and reads the variable, in which a name means something else than in the flag.
    hostname: str = flag(
        None,
        "IP address or name to listen on. 0.0.0.0 is all interfaces. An address may also be given in HOSTNAME.",
        envvar=None,
        show_default="127.0.0.1, or 0.0.0.0 in a container",
    )
    port: int = port_number(3000, "Port to listen on.", short="-p")


@dataclass(frozen=True, kw_only=True)
class Access:
    """Who may call."""

    api_key: str | None = flag(None, "The bearer token that requests need. Prefer the variable.", secret=True)
    api_key_file: Path | None = file_path("More keys, one on each line. Blank lines and # comments are skipped.")
    tls_cert: Path | None = file_path("A PEM certificate chain, with which to serve HTTPS.")
    tls_key: Path | None = file_path("The certificate's PEM private key.")
    allowed_host: list[str] | None = flag(
        None,
        "A Host header to accept on loopback with no key, such as a proxy's, or * for any. Repeatable.",
        metavar="NAME",
    )
    cors_allow_origin: list[str] | None = flag(
        None, "An origin that browsers may call from, or * for any. Repeatable.", metavar="ORIGIN", show_default="none"
    )


@dataclass(frozen=True, kw_only=True)
class Model:
    """The model's files."""

    revision: str | None = flag(None, "Branch, tag or commit on the Hub.", show_default="main")
    served_model_name: str | None = flag(None, "The name that the API reports.", show_default="the model id")
    tokenizer_config_path: Path | None = flag(None, "A tokenizer_config.json, with its chat template, to use instead.")
    huggingface_hub_cache: Path | None = flag(
        None,
        "The cache of Hub models.",
        envvar=["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"],
        show_default="$HF_HOME/hub",
    )
    weights_cache_override: Path | None = flag(None, "A folder that holds the Hub model's weights files.")


@dataclass(frozen=True, kw_only=True)
class Batching:
    """Lengths and batching."""

    max_input_tokens: int | None = count(None, "Longest prompt.", show_default="one below the total")
    max_input_length: int | None = count(None, "The older name of --max-input-tokens.")
    max_total_tokens: int | None = count(
        None, "Longest prompt plus answer.", min=2, show_default="what model and cache allow"
    )
    max_concurrent_requests: int = count(128, "Requests queued or running. More get status 429.")
    max_batch_size: int | None = count(None, "Requests running at once.")
    max_batch_prefill_tokens: int = count(1024, "Tokens in one step. Longer prompts run in chunks.")
    max_batch_total_tokens: int | None = count(
        None, "Tokens in the cache, on a CPU.", min=2, show_default="from free memory"
    )
    speculate: int = count(
        0,
        "Tokens to guess and verify in each step, by MTP or n-gram look-up. Answers do not change. 0 is off.",
        min=0,
        max=_MAX_DRAFTS,
    )


@dataclass(frozen=True, kw_only=True)
class Requests:
    """What a request may ask."""

    max_best_of: int | None = count(None, "Largest best_of.", show_default="2")
    max_stop_sequences: int | None = count(None, "Most stop strings.", min=0, show_default="32")
    max_top_n_tokens: int | None = count(None, "Largest top_n_tokens and top_logprobs.", min=0, show_default="20")
    max_client_batch_size: int | None = count(None, "Most prompts in one request.", show_default="64")
    payload_limit: int | None = count(None, "Most bytes in a body.", max=2**63 - 1, show_default="2000000")
    enable_prefill_logprobs: bool = flag(
        False, "Score the prompt for decoder_input_details.", envvar=["ENABLE_PREFILL_LOGPROBS", "REQUEST_LOGPROBS"]
    )
    disable_grammar_support: bool = flag(False, "Refuse requests for structured output.")
    allow_control_tokens: bool = flag(
        False, "Read control tokens in chat messages as such, and not as text. For trusted callers only."
    )
    override_generation_config: str | None = flag(
        None,
        'Sampling defaults for /v1 in place of generation_config.json\'s, such as {"temperature": 1}. null unsets one.',
        metavar="JSON",
    )
    read_timeout: int | None = count(
        None, "Seconds allowed for a request's headers, and for any pause in its body.", show_default="30"
    )
    idle_timeout: int | None = count(None, "Seconds that a connection stays open with no request.", show_default="75")
    validation_workers: int | None = count(None, "Threads that tokenise.", show_default="2")


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """Hardware."""

    dtype: Dtype | None = flag(None, "Precision of the computation; float32 is exact.")
    backend: Backend = flag(
        Backend.AUTO,
        "Kernels: cpu is native code, triton is for GPUs, reference is plain torch on any device.",
        envvar="BENTHIC_BACKEND",
    )
    device: str | None = flag(None, "A torch device, such as cpu, cuda or mps.", envvar="BENTHIC_DEVICE")
    kv_cache_dtype: CacheDtype | None = flag(None, "An 8-bit cache, on a GPU.")
    cuda_graphs: str | None = flag(
        None, "Batch sizes to capture as CUDA graphs, or 0 for none.", parser=parse_batch_sizes, metavar="N,N,..."
    )
    cuda_memory_fraction: float | None = flag(
        None, "Share of each GPU's memory to use.", parser=parse_fraction, metavar="SHARE", show_default="1.0"
    )


@dataclass(frozen=True, kw_only=True)
class Sharding:
    """Several shards and hosts."""

    sharded: Truth | None = flag(None, "true insists on several shards; false means one, unless --num-shard is given.")
    expert_parallel: bool = flag(False, "Place whole experts on the shards, in place of a slice of every expert.")
    nnodes: int = count(1, "Hosts that share the model. Each runs this command, with its own --node-rank.")
    node_rank: int = count(0, "This host's number. Host 0 serves the API.", min=0)
    master_addr: str | None = flag(None, "Host 0's address, at which several hosts meet.")
    master_port: int | None = port_number(
        None, "Port at which they meet.", show_default="29500 for several hosts, else a free one"
    )
    master_secret: str | None = flag(
        None, "A secret that all hosts share, and prove to each other. Prefer the variable.", secret=True
    )
    shard_uds_path: Path | None = flag(
        None, "Prefix of the shards' sockets; -RANK is appended.", show_default="in a private temporary folder"
    )


@dataclass(frozen=True, kw_only=True)
class Operation:
    """Logs, traces and stopping."""

    json_output: bool = flag(False, "Log one JSON object on each line.")
    otlp_endpoint: str | None = flag(
        None, "An OTLP/gRPC collector to send traces to.", parser=parse_collector, metavar="http://HOST:PORT"
    )
    otlp_service_name: str | None = flag(
        None, "The service.name of the router's spans.", show_default="text-generation-inference.router"
    )
    env: bool = flag(False, "Log versions and hardware, then start as usual.", short="-e", envvar=None)
    graceful_termination_timeout: int = count(
        90, "Seconds that running requests get to finish after SIGTERM.", min=0, short="-g"
    )
    step_timeout: int | None = count(
        None,
        "Seconds after which an unanswered step counts as a hang, and stops the server.",
        envvar="BENTHIC_STEP_TIMEOUT",
        show_default="600 on a CPU, else 120",
    )
