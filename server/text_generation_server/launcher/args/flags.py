"""The launcher's flags, under TGI's names. TGI's others are in `tgi_compat.py`, and vLLM's in `vllm_compat.py`.

A flag's declaration here also decides where its value goes:

- To the shards, if `ShardConfig` has a field of the same name. That field holds the default.
- To the router, if the declaration says `to_router=True`. The router's own parser is `router/src/args.rs`, and both
  read the defaults from `router_defaults.json`.

A value of None is not passed on, which leaves the choice to the router or the shard.
"""

# ruff takes each declaration for a shared default, but it is a dataclass field.
# ruff: noqa: RUF009

import json
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from text_generation_server.checkpoint.memory import DEFAULT_STEP_TOKENS
from text_generation_server.checkpoint.quant_config import Quantize
from text_generation_server.launcher.args.declare import Section
from text_generation_server.launcher.args.parsers import (
    parse_batch_sizes,
    parse_folder_to_create,
    parse_fraction,
    parse_otlp_endpoint,
    parse_size,
)
from text_generation_server.launcher.args.tgi_compat import DEFAULT_MASTER_PORT, parse_quantize
from text_generation_server.launcher.args.vllm_values import parse_dtype, parse_kv_cache_dtype
from text_generation_server.launcher.version import VERSION_HELP, print_version
from text_generation_server.shard.settings import (
    DEFAULT_PREFIX_CACHE_BYTES,
    MAX_DRAFT_TOKENS,
    BackendName,
    Dtype,
    KVCacheDtype,
    ShardConfig,
)

_ROUTER_DEFAULTS = json.loads(Path(__file__).with_name("router_defaults.json").read_text())

_MAIN = Section("Main options")
_ACCESS = Section("Who may call")
_FILES = Section("The model's files")
_BATCHING = Section("Lengths and batching")
_REQUESTS = Section("What a request may ask")
_HARDWARE = Section("Hardware")
_SHARDING = Section("Several shards and hosts")
_OPERATION = Section("Logs, traces and stopping")


class BoolValue(StrEnum):
    """The value of a boolean flag that is not a switch, but takes `true` or `false`."""

    TRUE = "true"
    FALSE = "false"


def _router_default(name: str) -> str:
    """Returns a default that the router applies, as --help shows it."""
    return str(_ROUTER_DEFAULTS[name])


def _print_version(is_requested: bool) -> bool:
    print_version("text-generation-launcher", is_requested)
    return is_requested


@dataclass(frozen=True, kw_only=True)
class Flags:
    """The value of each of the launcher's flags, in the order of --help."""

    model_id: str = _MAIN.flag(
        None,
        "A folder or a GGUF file, else a short name (deepseek-v2, deepseek-v2-lite, deepseek-v2-236b, deepseek-v3, "
        "deepseek-r1, deepseek-v3.2, deepseek-v4-flash), else a Hub id. owner/repo:TAG chooses a GGUF model on the "
        "Hub. Required.",
    )
    quantize: Quantize | None = _MAIN.flag(
        None,
        "fp8, int8 (or eetq) and int4 quantise a 16- or 32-bit checkpoint while loading. A quantised checkpoint needs "
        "no flag, but its format may be named: those, or "
        f"{', '.join(value for value in Quantize if not value.works_at_load)}.",
        parser=parse_quantize,
        metavar="FORMAT",
    )
    num_shard: int | None = _MAIN.integer(
        None, "Processes to split the model over, on all hosts.", show_default="one for each visible GPU or host"
    )
    # `default_hostname` supplies the default and reads HOSTNAME, since a name there is rarely the user's choice.
    hostname: str = _MAIN.flag(
        None,
        "IP address or name to listen on. 0.0.0.0 is all interfaces. An address may also be given in HOSTNAME.",
        envvar=None,
        show_default="127.0.0.1, or 0.0.0.0 in a container",
    )
    port: int = _MAIN.port(3000, "Port to listen on.", short="-p", to_router=True)

    api_key: str | None = _ACCESS.flag(None, "The bearer token that requests need. Prefer the variable.", secret=True)
    api_key_file: Path | None = _ACCESS.file(
        "More keys, one on each line. Blank lines and # comments are skipped.", to_router=True, to_router_check=True
    )
    tls_cert: Path | None = _ACCESS.file(
        "A PEM certificate chain, with which to serve HTTPS.", to_router=True, to_router_check=True
    )
    tls_key: Path | None = _ACCESS.file("The certificate's PEM private key.", to_router=True, to_router_check=True)
    allowed_host: list[str] | None = _ACCESS.flag(
        None,
        "A Host header to accept on loopback with no key, such as a proxy's, or * for any. Repeatable.",
        metavar="NAME",
    )
    cors_allow_origin: list[str] | None = _ACCESS.flag(
        None, "An origin that browsers may call from, or * for any. Repeatable.", metavar="ORIGIN", show_default="none"
    )

    revision: str | None = _FILES.flag(None, "Branch, tag or commit on the Hub.", show_default="main")
    served_model_name: str | None = _FILES.flag(None, "The name that the API reports.", show_default="the model id")
    tokenizer_config_path: Path | None = _FILES.flag(
        None, "A tokenizer_config.json, with its chat template, to use instead.", to_router=True, to_router_check=True
    )
    chat_template: Path | None = _FILES.file(
        "A Jinja file to use in place of the model's chat templates.", to_router=True, to_router_check=True
    )
    huggingface_hub_cache: Path | None = _FILES.flag(
        None, "The cache of Hub models.", envvar=["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"], show_default="$HF_HOME/hub"
    )
    weights_cache_override: Path | None = _FILES.flag(None, "A folder that holds the Hub model's weights files.")

    max_input_tokens: int | None = _BATCHING.integer(None, "Longest prompt.", show_default="one below the total")
    max_input_length: int | None = _BATCHING.integer(None, "The older name of --max-input-tokens.")
    max_total_tokens: int | None = _BATCHING.integer(
        None, "Longest prompt plus answer.", min=2, show_default="what model and cache allow", to_router=True
    )
    max_concurrent_requests: int = _BATCHING.integer(
        ShardConfig.max_concurrent_requests, "Requests queued or running. More get status 429.", to_router=True
    )
    max_batch_size: int | None = _BATCHING.integer(None, "Sequences running at once.", to_router=True)
    max_batch_prefill_tokens: int | None = _BATCHING.integer(
        None,
        "Tokens in one step. Longer prompts run in chunks.",
        show_default=f"{DEFAULT_STEP_TOKENS}, or from free memory with experts on disk",
        to_router=True,
    )
    max_batch_total_tokens: int | None = _BATCHING.integer(
        None, "Tokens in the cache, on a CPU.", min=2, show_default="from free memory"
    )
    prefix_cache_dir: Path | None = _BATCHING.flag(
        None,
        "A folder in which to keep the prefix cache across evictions and restarts. Its files hold what users wrote.",
        parser=parse_folder_to_create,
        metavar="DIR",
    )
    prefix_cache_size: int | None = _BATCHING.flag(
        None,
        "The most that --prefix-cache-dir holds on each host, such as 500MB or 2TiB.",
        parser=parse_size,
        metavar="SIZE",
        show_default=f"{DEFAULT_PREFIX_CACHE_BYTES // 10**9}GB",
    )
    speculate: int = _BATCHING.integer(
        ShardConfig.speculate,
        "Tokens to guess and verify in each step, by MTP or n-gram look-up. Answers do not change. 0 is off.",
        min=0,
        max=MAX_DRAFT_TOKENS,
        to_router=True,
    )

    max_best_of: int | None = _REQUESTS.integer(
        None, "Largest best_of.", show_default=_router_default("max_best_of"), to_router=True
    )
    max_stop_sequences: int | None = _REQUESTS.integer(
        None, "Most stop strings.", min=0, show_default=_router_default("max_stop_sequences"), to_router=True
    )
    max_top_n_tokens: int | None = _REQUESTS.integer(
        None,
        "Largest top_n_tokens and top_logprobs.",
        min=0,
        show_default=_router_default("max_top_n_tokens"),
        to_router=True,
    )
    max_client_batch_size: int | None = _REQUESTS.integer(
        None, "Most prompts in one request.", show_default=_router_default("max_client_batch_size"), to_router=True
    )
    payload_limit: int | None = _REQUESTS.integer(
        None, "Most bytes in a body.", max=2**63 - 1, show_default=_router_default("payload_limit"), to_router=True
    )
    enable_prefill_logprobs: bool = _REQUESTS.flag(
        False,
        "Score the prompt for decoder_input_details.",
        envvar=["ENABLE_PREFILL_LOGPROBS", "REQUEST_LOGPROBS"],
        to_router=True,
    )
    disable_grammar_support: bool = _REQUESTS.flag(False, "Refuse requests for structured output.", to_router=True)
    allow_control_tokens: bool = _REQUESTS.flag(
        False,
        "Read control tokens in chat messages as such, and not as text. For trusted callers only.",
        to_router=True,
    )
    override_generation_config: str | None = _REQUESTS.flag(
        None,
        'Sampling defaults for /v1 in place of generation_config.json\'s, such as {"temperature": 1}. null unsets one.',
        metavar="JSON",
        to_router=True,
        to_router_check=True,
    )
    read_timeout: int | None = _REQUESTS.integer(
        None,
        "Seconds allowed for a request's headers, and for any pause in its body.",
        show_default=_router_default("read_timeout"),
        to_router=True,
    )
    idle_timeout: int | None = _REQUESTS.integer(
        None,
        "Seconds that a connection stays open with no request.",
        show_default=_router_default("idle_timeout"),
        to_router=True,
    )
    validation_workers: int | None = _REQUESTS.integer(
        None, "Threads that tokenise.", show_default=_router_default("validation_workers"), to_router=True
    )

    dtype: Dtype | None = _HARDWARE.flag(
        None,
        "Precision of the computation; float32 is exact.",
        parser=parse_dtype,
        metavar=f"[auto|{'|'.join(Dtype)}]",
    )
    backend: BackendName = _HARDWARE.flag(
        ShardConfig.backend,
        "Kernels: cpu is native code, triton is for GPUs, reference is plain torch on any device.",
        envvar="BENTHIC_BACKEND",
    )
    device: str | None = _HARDWARE.flag(None, "A torch device, such as cpu, cuda or mps.", envvar="BENTHIC_DEVICE")
    kv_cache_dtype: KVCacheDtype | None = _HARDWARE.flag(
        None, "An 8-bit cache, on a GPU.", parser=parse_kv_cache_dtype, metavar=f"[auto|{'|'.join(KVCacheDtype)}]"
    )
    expert_cache_size: int | None = _HARDWARE.flag(
        None,
        "Leave the routed experts on disk, and cache this much of them on each host, such as 300MB or 40GiB.",
        parser=parse_size,
        metavar="SIZE",
        show_default="from free memory, if the model does not fit",
    )
    cuda_graphs: tuple[int, ...] | None = _HARDWARE.flag(
        None, "Batch sizes to capture as CUDA graphs, or 0 for none.", parser=parse_batch_sizes, metavar="N,N,..."
    )
    cuda_memory_fraction: float | None = _HARDWARE.flag(
        None, "Share of each GPU's memory to use.", parser=parse_fraction, metavar="SHARE", show_default="1.0"
    )

    sharded: BoolValue | None = _SHARDING.flag(
        None, "true insists on several shards; false means one, unless --num-shard is given."
    )
    expert_parallel: bool = _SHARDING.flag(
        ShardConfig.expert_parallel, "Place whole experts on the shards, in place of a slice of every expert."
    )
    nnodes: int = _SHARDING.integer(1, "Hosts that share the model. Each runs this command, with its own --node-rank.")
    node_rank: int = _SHARDING.integer(0, "This host's number. Host 0 serves the API.", min=0)
    master_addr: str | None = _SHARDING.flag(None, "Host 0's address, at which several hosts meet.")
    master_port: int | None = _SHARDING.port(
        None, "Port at which they meet.", show_default=f"{DEFAULT_MASTER_PORT} for several hosts, else a free one"
    )
    master_secret: str | None = _SHARDING.flag(
        None, "A secret that all hosts share, and prove to each other. Prefer the variable.", secret=True
    )
    shard_uds_path: Path | None = _SHARDING.flag(
        None, "Prefix of the shards' sockets; -RANK is appended.", show_default="in a private temporary folder"
    )

    json_output: bool = _OPERATION.flag(False, "Log one JSON object on each line.", to_router=True)
    otlp_endpoint: str | None = _OPERATION.flag(
        None,
        "An OTLP/gRPC collector to send traces to.",
        parser=parse_otlp_endpoint,
        metavar="http://HOST:PORT",
        to_router=True,
    )
    otlp_service_name: str | None = _OPERATION.flag(
        None,
        "The service.name of the router's spans.",
        show_default=_router_default("otlp_service_name"),
        to_router=True,
    )
    env: bool = _OPERATION.flag(False, "Log versions and hardware, then start as usual.", short="-e", envvar=None)
    version: bool = _OPERATION.flag(
        False, VERSION_HELP, short="-V", envvar=None, is_eager=True, callback=_print_version
    )
    # The launcher needs this value too, to know how long to wait for the router.
    graceful_termination_timeout: int = _OPERATION.integer(
        _ROUTER_DEFAULTS["graceful_termination_timeout"],
        "Seconds that running requests get to finish after SIGTERM.",
        min=0,
        short="-g",
        to_router=True,
    )
    step_timeout: int | None = _OPERATION.integer(
        None,
        "Seconds after which an unanswered step counts as a hang, and stops the server.",
        envvar="BENTHIC_STEP_TIMEOUT",
        show_default=f"{_router_default('step_timeout_with_experts_on_disk')} with experts on disk, "
        f"else {_router_default('step_timeout_on_cpu')} on a CPU, "
        f"else {_router_default('step_timeout_on_accelerator')}",
        to_router=True,
    )
