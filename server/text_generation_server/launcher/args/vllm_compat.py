"""Compatibility with vLLM: the flags of `vllm serve` that model cards and deployments commonly give.

They have no variables, as in vLLM. Names such as HOST and MODEL are often set for other reasons.
"""

# ruff takes each declaration for a shared default, but it is a dataclass field.
# ruff: noqa: RUF009

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loguru import logger

from text_generation_server.checkpoint.quant_config import Quantize
from text_generation_server.launcher.args.declare import Section, flag_name, given_in
from text_generation_server.launcher.args.parsers import parse_fraction
from text_generation_server.launcher.args.vllm_values import (
    only,
    parse_max_model_len,
    parse_quantization,
    parse_speculative_config,
    parse_token_count,
)
from text_generation_server.system.errors import StartupError

# Each of these is a flag's help, and also the reason that its log line or refusal gives.
_ALWAYS_PARSED = "Tool calls and reasoning are always parsed, in the syntax that the model's template shows."
_ALWAYS_CHUNKED = "Prompts always run in chunks, beside decoding."
_USE_BACKEND = "--backend chooses the kernels."
_USE_LOG_LEVEL = "LOG_LEVEL chooses what is logged."
_USE_TENSOR_PARALLELISM = (
    "Split a model with --num-shard, --expert-parallel and --nnodes, or run several servers behind a load balancer."
)
_OWN_TOKENIZER = (
    "The tokenizer in the model's folder or GGUF file is used. --tokenizer-config-path replaces its settings."
)
_EDIT_CONFIG = "A model runs as its config.json or GGUF header says: edit that in a copy of the model."
_MERGE_ADAPTERS = "Merge an adapter into its model's weights, and serve those."

_HONOURED = Section("vLLM's spellings", has_variables=False)
_IGNORED = Section("vLLM's options that are not needed", has_variables=False)
_REFUSED = Section("vLLM's options that are not supported", has_variables=False)

# The field of `Flags` that takes each of these flags' values.
_OWN_NAMES = {
    "model": "model_id",
    "host": "hostname",
    "max_model_len": "max_total_tokens",
    "tensor_parallel_size": "num_shard",
    "enable_expert_parallel": "expert_parallel",
    "gpu_memory_utilization": "cuda_memory_fraction",
    "max_num_seqs": "max_batch_size",
    "max_num_batched_tokens": "max_batch_prefill_tokens",
    "max_logprobs": "max_top_n_tokens",
    "quantization": "quantize",
    "speculative_config": "speculate",
    "download_dir": "huggingface_hub_cache",
    "ssl_certfile": "tls_cert",
    "ssl_keyfile": "tls_key",
}


def _needless(reason: str, *accepted: str, **options: Any) -> Any:
    """Declares a flag that is accepted with the values which ask for what Benthic does anyway."""
    return _IGNORED.flag(None, reason, parser=only(*accepted, otherwise=reason), metavar="|".join(accepted), **options)


@dataclass(frozen=True, kw_only=True)
class VllmFlags:
    """The flags of vLLM that Benthic's own do not share a name with."""

    model: str | None = _HONOURED.flag(None, "--model-id.")
    host: str | None = _HONOURED.flag(None, "--hostname.")
    max_model_len: int | None = _HONOURED.flag(
        None, "--max-total-tokens. 32k is 32000, and 32K is 32768.", parser=parse_max_model_len, metavar="N"
    )
    tensor_parallel_size: int | None = _HONOURED.integer(None, "--num-shard.", short="-tp")
    enable_expert_parallel: bool = _HONOURED.flag(False, "--expert-parallel.", short="-ep")
    gpu_memory_utilization: float | None = _HONOURED.flag(
        None, "--cuda-memory-fraction, with no TGI_WIGGLE_ROOM.", parser=parse_fraction, metavar="SHARE"
    )
    max_num_seqs: int | None = _HONOURED.integer(
        None, "--max-batch-size. It also raises the default of --max-concurrent-requests."
    )
    max_num_batched_tokens: int | None = _HONOURED.flag(
        None, "--max-batch-prefill-tokens.", parser=parse_token_count, metavar="N"
    )
    max_logprobs: int | None = _HONOURED.integer(None, "--max-top-n-tokens.", min=0)
    quantization: Quantize | None = _HONOURED.flag(
        None, "--quantize.", short="-q", parser=parse_quantization, metavar="METHOD"
    )
    speculative_config: int | None = _HONOURED.flag(
        None, "--speculate, for the methods mtp and ngram.", parser=parse_speculative_config, metavar="JSON"
    )
    download_dir: Path | None = _HONOURED.file("--huggingface-hub-cache.")
    ssl_certfile: Path | None = _HONOURED.file("--tls-cert.")
    ssl_keyfile: Path | None = _HONOURED.file("--tls-key.")
    enforce_eager: bool = _HONOURED.flag(False, "--cuda-graphs 0.")
    enable_prefix_caching: bool = _HONOURED.flag(False, "PREFIX_CACHING=1, which is the default.")
    no_enable_prefix_caching: bool = _HONOURED.flag(False, "PREFIX_CACHING=0.")

    enable_auto_tool_choice: bool = _IGNORED.flag(False, _ALWAYS_PARSED)
    tool_call_parser: str | None = _IGNORED.flag(None, _ALWAYS_PARSED)
    enable_reasoning: bool = _IGNORED.flag(False, _ALWAYS_PARSED)
    reasoning_parser: str | None = _IGNORED.flag(None, _ALWAYS_PARSED)
    tokenizer: str | None = _IGNORED.flag(None, _OWN_TOKENIZER)
    tokenizer_mode: str | None = _needless(_OWN_TOKENIZER, "auto", "hf", "slow", "deepseek_v32", "deepseek_v4")
    chat_template_content_format: str | None = _needless("A template gets each message's text.", "auto", "string")
    generation_config: str | None = _needless(
        "The model's own sampling defaults apply. --override-generation-config replaces them.", "auto"
    )
    load_format: str | None = _needless(
        "The model's files decide between .safetensors and GGUF.", "auto", "safetensors", "gguf"
    )
    language_model_only: bool = _IGNORED.flag(False, "Only text is served.")
    enable_prompt_tokens_details: bool = _IGNORED.flag(False, "The usage always counts cached tokens.")
    enable_chunked_prefill: bool = _IGNORED.flag(False, _ALWAYS_CHUNKED)
    no_enable_chunked_prefill: bool = _IGNORED.flag(False, _ALWAYS_CHUNKED)
    async_scheduling: bool = _IGNORED.flag(False, "Steps always overlap.")
    block_size: str | None = _IGNORED.flag(None, "The size of a KV cache block is fixed.")
    swap_space: str | None = _IGNORED.flag(None, "A preempted sequence is computed again, and never swapped.")
    cpu_offload_gb: str | None = _needless("Weights stay on their device: use --quantize or --num-shard.", "0")
    pipeline_parallel_size: str | None = _needless(_USE_TENSOR_PARALLELISM, "1", short="-pp")
    data_parallel_size: str | None = _needless(_USE_TENSOR_PARALLELISM, "1", short="-dp")
    decode_context_parallel_size: str | None = _needless(_USE_TENSOR_PARALLELISM, "1", short="-dcp")
    distributed_executor_backend: str | None = _needless("The launcher starts the shards. --nnodes joins hosts.", "mp")
    headless: bool = _IGNORED.flag(False, "The host of --node-rank 0 serves the API, and no other does.")
    compilation_config: str | None = _IGNORED.flag(None, _USE_BACKEND)
    attention_backend: str | None = _IGNORED.flag(None, _USE_BACKEND)
    attention_config: str | None = _IGNORED.flag(None, _USE_BACKEND)
    moe_backend: str | None = _IGNORED.flag(None, _USE_BACKEND)
    disable_custom_all_reduce: bool = _IGNORED.flag(False, _USE_BACKEND)
    guided_decoding_backend: str | None = _IGNORED.flag(None, "Structured output always uses llguidance.")
    disable_log_requests: bool = _IGNORED.flag(False, _USE_LOG_LEVEL)
    no_enable_log_requests: bool = _IGNORED.flag(False, _USE_LOG_LEVEL)
    disable_log_stats: bool = _IGNORED.flag(False, _USE_LOG_LEVEL)
    uvicorn_log_level: str | None = _IGNORED.flag(None, _USE_LOG_LEVEL)

    # A server that ignored these would give other answers, or be open to other callers, than was asked.
    hf_overrides: str | None = _REFUSED.flag(None, _EDIT_CONFIG)
    rope_theta: str | None = _REFUSED.flag(None, _EDIT_CONFIG)
    hf_config_path: str | None = _REFUSED.flag(None, _EDIT_CONFIG)
    tokenizer_revision: str | None = _REFUSED.flag(None, "--revision chooses the commit of all of a model's files.")
    default_chat_template_kwargs: str | None = _REFUSED.flag(
        None, "Give chat_template_kwargs in each request, or set the variables in a --chat-template."
    )
    seed: str | None = _REFUSED.flag(None, "Give a seed in each request.")
    allowed_origins: str | None = _REFUSED.flag(None, "Give each origin as --cors-allow-origin.")
    enable_lora: bool = _REFUSED.flag(False, _MERGE_ADAPTERS)
    lora_modules: str | None = _REFUSED.flag(None, _MERGE_ADAPTERS)
    data_parallel_size_local: str | None = _REFUSED.flag(None, _USE_TENSOR_PARALLELISM)
    data_parallel_start_rank: str | None = _REFUSED.flag(None, _USE_TENSOR_PARALLELISM)
    data_parallel_address: str | None = _REFUSED.flag(None, _USE_TENSOR_PARALLELISM)
    data_parallel_rpc_port: str | None = _REFUSED.flag(None, _USE_TENSOR_PARALLELISM)

    def apply(self, own_values: Mapping[str, Any], sources: Mapping[str, str]) -> dict[str, Any]:
        """Returns the arguments of `Settings`: the values of Benthic's own flags, with what these flags ask for.

        `sources` says where each own value came from. A flag of vLLM's wins over a variable, as any flag does.
        """
        values = dict(own_values)
        for name, own_name, value in self._translations():
            if sources[own_name] == "COMMANDLINE" and values[own_name] != value:
                raise StartupError(f"{flag_name(name)} contradicts {flag_name(own_name)}: give only one of them")
            values[own_name] = value
        self._refuse_unsupported(values)

        if self.enable_prefix_caching or self.no_enable_prefix_caching:
            values["prefix_caching"] = self.enable_prefix_caching
        # vLLM's share is all that the server may take, whereas TGI's is multiplied by a margin.
        values["has_wiggle_room"] = self.gpu_memory_utilization is None
        # With fewer request slots than this, the batch could never fill.
        if self.max_num_seqs and sources["max_concurrent_requests"] == "DEFAULT":
            values["max_concurrent_requests"] = max(values["max_concurrent_requests"], self.max_num_seqs)
        return values

    def log_effects(self) -> None:
        """Logs what each flag became, since later messages name only Benthic's own flags."""
        for name, own_name, _ in self._translations():
            logger.info("{} sets {}", flag_name(name), flag_name(own_name))
        for name, reason in given_in(self, _IGNORED).items():
            logger.info("{} has no effect. {}", flag_name(name), reason)

    def _translations(self) -> Iterator[tuple[str, str, Any]]:
        """Yields the name of each given flag that sets one of Benthic's, that flag's name, and its value."""
        for name, own_name in _OWN_NAMES.items():
            value = getattr(self, name)
            if value is not None and value is not False:
                yield name, own_name, value
        if self.enforce_eager:
            yield "enforce_eager", "cuda_graphs", ()

    def _refuse_unsupported(self, values: Mapping[str, Any]) -> None:
        if given := given_in(self, _REFUSED):
            raise StartupError(" ".join(f"{flag_name(name)} is not supported. {why}" for name, why in given.items()))
        if self.enable_prefix_caching and self.no_enable_prefix_caching:
            raise StartupError("--enable-prefix-caching contradicts --no-enable-prefix-caching: give only one of them")
        if self.tokenizer and Path(self.tokenizer) != Path(values["model_id"] or ""):
            raise StartupError(f"--tokenizer is supported only if it names the model itself. {_OWN_TOKENIZER}")
        if self.headless and values["node_rank"] == 0:
            raise StartupError("--headless needs a --node-rank above 0, because host 0 serves the API")
