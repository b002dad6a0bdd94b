"""vLLM's flags are honoured, accepted where they ask for what Benthic does anyway, or refused by name."""

import shlex
from pathlib import Path

import pytest

from text_generation_server.checkpoint.files import Checkpoint
from text_generation_server.launcher.commands import router_command


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--host 0.0.0.0", "--hostname 0.0.0.0"),
        ("--max-model-len 4096", "--max-total-tokens 4096"),
        ("--max-model-len 32k", "--max-total-tokens 32000"),
        ("--max_model_len=32K", "--max-total-tokens 32768"),
        ("--max-model-len 25.6k", "--max-total-tokens 25600"),
        ("--max-model-len 1M", "--max-total-tokens 1048576"),
        ("--max-model-len -1", ""),
        ("--max-model-len 8k --max-total-tokens 8000", "--max-total-tokens 8000"),
        ("--tensor-parallel-size 2 --enable-expert-parallel", "--num-shard 2 --expert-parallel"),
        ("-tp 4 -pp 1 -p 81", "--num-shard 4 --port 81"),
        ("--max-num-seqs 8", "--max-batch-size 8"),
        ("--max-num-seqs 256", "--max-batch-size 256 --max-concurrent-requests 256"),
        ("--max-num-seqs 256 --max-concurrent-requests 9", "--max-batch-size 256 --max-concurrent-requests 9"),
        ("--max-num-batched-tokens 8K", "--max-batch-prefill-tokens 8192"),
        ("--max-logprobs 0", "--max-top-n-tokens 0"),
        ("--quantization fp8", "--quantize fp8"),
        ("-q awq_marlin", "--quantize awq"),
        ("--quantization modelopt_fp4", ""),
        ("--dtype auto --kv-cache-dtype auto", ""),
        ("--dtype half --kv-cache-dtype fp8", "--dtype float16 --kv-cache-dtype fp8_e4m3fn"),
        ("--download-dir /models", "--huggingface-hub-cache /models"),
        ("--ssl-certfile c --ssl-keyfile k", "--tls-cert c --tls-key k"),
        ("--enforce-eager", "--cuda-graphs 0"),
        ("""--speculative-config '{"method": "deepseek_mtp", "num_speculative_tokens": 2}'""", "--speculate 2"),
        ("""--speculative-config '{"num_speculative_tokens": 1}'""", "--speculate 1"),
        ("--enable-auto-tool-choice --tool-call-parser kimi_k2 --reasoning-parser deepseek_r1", ""),
        ("--tokenizer m/ --tokenizer-mode deepseek_v32 --block-size 256 --enable-chunked-prefill", ""),
    ],
)
def test_a_flag_gives_the_settings_that_ours_does(invoke, theirs, ours):
    settings, output = invoke("--model", "m", *shlex.split(theirs))
    assert settings is not None, output
    assert settings == invoke("--model-id", "m", *ours.split())[0]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--model other", "--model contradicts --model-id"),
        ("-tp 2 --num-shard 4", "--tensor-parallel-size contradicts --num-shard"),
        ("--enforce-eager --cuda-graphs 1,2", "--enforce-eager contradicts --cuda-graphs"),
        ("--enable-prefix-caching --no-enable-prefix-caching", "contradicts --no-enable-prefix-caching"),
        ("--max-model-len 1.5", "'--max-model-len': '1.5' is not a whole number"),
        ("--max-model-len 9999M", "'--max-model-len': '9999M' is not a whole number"),
        ("--gpu-memory-utilization 90", "--gpu-memory-utilization"),
        ("--quantization bitsandbytes", "'bitsandbytes' is not built"),
        ("--dtype double", "'double' is not one of auto, float32"),
        ("--data-parallel-size 16", "Split a model with --num-shard"),
        ("--tokenizer other", "--tokenizer-config-path"),
        ("--tokenizer-mode mistral", "'mistral' is not supported"),
        ("""--speculative-config '{"method": "eagle3", "num_speculative_tokens": 2}'""", "--speculate N"),
        ("--speculative-config {", "it is not JSON"),
        ("--hf-overrides {}", "--hf-overrides is not supported. A model runs as its config.json or GGUF header"),
        ("--seed 0", "--seed is not supported"),
        ("--headless", "--headless needs a --node-rank above 0"),
    ],
)
def test_a_refusal_names_the_flag_and_what_to_do(invoke, flags, words):
    settings, output = invoke("--model-id", "m", *shlex.split(flags))
    assert settings is None
    assert words in output


def test_a_flag_wins_over_our_variable_and_has_none_of_its_own(invoke):
    settings, _ = invoke("--model", "m", "-tp", "2", MODEL_ID="other", NUM_SHARD="4", HOST="0.0.0.0", SEED="1")
    assert (settings.model_id, settings.world_size, str(settings.bind_address)) == ("m", 2, "127.0.0.1")
    assert "Missing option '--model-id'" in invoke(MODEL="m")[1]


@pytest.mark.parametrize(("flag", "variable"), [("--enable-prefix-caching", "0"), ("--no-enable-prefix-caching", "1")])
def test_the_prefix_caching_switches_win_over_the_variable(invoke, flag, variable):
    settings, _ = invoke("--model", "m", flag, PREFIX_CACHING=variable)
    command = router_command(settings, Checkpoint("m", Path("/m"), {}), [])
    assert ("--no-prefix-caching" in command) == flag.startswith("--no-")


def test_gpu_memory_utilization_is_the_whole_share(invoke):
    config = invoke("--model", "m", "--device", "cuda", "--gpu-memory-utilization", "0.85")[0].shard_config
    assert config.cuda_memory_fraction * config.wiggle_room == 0.85
