"""The checks on the launcher's flags, and the values that follow from them."""

import pytest

from text_generation_server.system import gpus


@pytest.mark.parametrize("name", ["API_KEY", "API_KEY_FILE", "TLS_CERT", "TLS_KEY", "MASTER_SECRET"])
@pytest.mark.parametrize("value", ["", "\n"])
def test_an_empty_credential_is_refused(invoke, name, value):
    settings, output = invoke(MODEL_ID="m", **{name: value})
    assert settings is None
    assert name in output


@pytest.mark.parametrize(
    ("arguments", "env", "shards"),
    [
        ("", {"CUDA_VISIBLE_DEVICES": "0,2, 3", "NVIDIA_VISIBLE_DEVICES": "0"}, 3),
        ("", {"CUDA_VISIBLE_DEVICES": "", "NVIDIA_VISIBLE_DEVICES": "0,1"}, 1),
        ("", {"CUDA_VISIBLE_DEVICES": "0,1,-1,2"}, 2),
        ("--sharded true", {"NVIDIA_VISIBLE_DEVICES": "GPU-8f2c,GPU-11aa"}, 2),
        ("", {"NVIDIA_VISIBLE_DEVICES": "all"}, 4),
        ("", {"NVIDIA_VISIBLE_DEVICES": "void"}, 4),
        ("", {"NVIDIA_VISIBLE_DEVICES": "none"}, 1),
        ("--device cuda", {}, 4),
        ("--sharded false", {}, 1),
        ("--sharded false --num-shard 2", {}, 2),
        ("--backend cpu", {}, 1),
        ("--device cpu", {}, 1),
        ("--device cuda:1", {}, 1),
        ("--nnodes 2 --master-addr a", {"MASTER_SECRET": "s"}, 8),
        ("--nnodes 2 --master-addr a --device cpu", {"MASTER_SECRET": "s"}, 2),
    ],
)
def test_shards_on_a_machine_with_four_gpus(invoke, monkeypatch, arguments, env, shards):
    monkeypatch.setattr(gpus, "query_nvidia_smi", lambda _: ["GPU-0", "GPU-1", "GPU-2", "GPU-3"])
    settings, _ = invoke(*arguments.split(), MODEL_ID="m", **env)
    assert settings.world_size == shards


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--quantize bitsandbytes-nf4", "'bitsandbytes-nf4' is not built"),
        ("--quantize fp9", "'fp9' is unknown"),
        ("--backend tpu", "--backend"),
        ("--kv-cache-dtype fp4", "--kv-cache-dtype"),
        ("--cuda-graphs 1,-2", "--cuda-graphs"),
        ("--cuda-memory-fraction 0", "--cuda-memory-fraction"),
        ("--cuda-memory-fraction nan", "--cuda-memory-fraction"),
        ("--cuda-memory-fraction half", "--cuda-memory-fraction"),
        ("--validation-workers 0", "--validation-workers"),
        ("--max-batch-size 0", "--max-batch-size"),
        ("--sharded", "--sharded"),
        ("--sharded true", "at least 2 visible GPUs"),
        ("--max-input-tokens 8 --max-input-length 8", "give only one"),
        ("--nnodes 2", "needs --master-addr"),
        ("--nnodes 2 --master-addr a", "needs MASTER_SECRET"),
        ("--api-key --json-output", "what follows it is another flag"),
        ("--node-rank 1", "must be below --nnodes"),
        ("--nnodes 2 --num-shard 3", "must be a multiple of --nnodes"),
        ("--nnodes 2 --master-addr a --port 29500", "both 29500"),
        ("--otlp-endpoint https://collector", "TLS is not built"),
        ("--api-key=", "--api-key (API_KEY) is empty"),
        ("--api-key-file=", "'--api-key-file'"),
        ("--tls-cert /tls.crt", "give both or neither"),
        ("--tls-key /tls.key", "give both or neither"),
        ("--read-timeout 0", "--read-timeout"),
        ("--dtype int8", "--dtype"),
        ("--backend cpu --device cuda:0", "use --backend reference"),
        ("--port 0", "--port"),
        ("--port 65536", "--port"),
        ("--num-shard 0", "--num-shard"),
        ("--max-concurrent-requests 0", "--max-concurrent-requests"),
        ("--max-batch-prefill-tokens -1", "--max-batch-prefill-tokens"),
        ("--prefix-cache-size 1GB", "--prefix-cache-size needs --prefix-cache-dir"),
        ("--prefix-cache-dir /kv --prefix-cache-size 0", "--prefix-cache-size is 0"),
        ("--prefix-cache-dir /kv --prefix-cache-size much", "'much' is not a size"),
        ("--prefix-cache-dir /kv --no-enable-prefix-caching", "--prefix-cache-dir needs prefix caching"),
        ("--prefix-cache-dir=", "it is empty"),
        ("--prefix-cache-dir ~no-such-user/kv", "the home folder of '~no-such-user/kv' is unknown"),
        ("--speculate 33", "--speculate"),
        ("--max-total-tokens 1", "--max-total-tokens"),
        ("--max-total-tokens 4294967296", "--max-total-tokens"),
        ("--max-input-tokens 8 --max-total-tokens 8", "must be below --max-total-tokens (8)"),
        ("--max-input-tokens 8 --max-batch-total-tokens 8", "must be below --max-batch-total-tokens (8)"),
        ("--max-total-tokens 9 --max-batch-total-tokens 8", "cannot exceed --max-batch-total-tokens (8)"),
        ("--num-shard 2 --master-port 3000", "both 3000"),
        ("--lora-adapters x", "--lora-adapters (LORA_ADAPTERS) is not supported"),
        ("--rope-scaling linear", "--rope-scaling (ROPE_SCALING) is not supported"),
        ("--rope-factor 2", "--rope-factor (ROPE_FACTOR) is not supported"),
        ("--ngrok", "--ngrok (NGROK) is not supported"),
    ],
)
def test_a_wrong_flag_is_refused_before_launch(invoke, arguments, message):
    settings, output = invoke("--model-id", "m", *arguments.split(), CUDA_VISIBLE_DEVICES="")
    assert settings is None
    assert message in output


def test_limits_at_their_edges_are_accepted(invoke):
    settings, _ = invoke(MODEL_ID="m", MAX_INPUT_TOKENS="7", MAX_TOTAL_TOKENS="8", MAX_BATCH_TOTAL_TOKENS="8")
    assert (settings.max_input_tokens, settings.max_total_tokens, settings.max_batch_total_tokens) == (7, 8, 8)


def test_a_stale_cache_size_does_not_stop_a_gpu_server(invoke):
    settings, _ = invoke("--device=cuda", MODEL_ID="m", MAX_TOTAL_TOKENS="9", MAX_BATCH_TOTAL_TOKENS="8")
    assert settings is not None
