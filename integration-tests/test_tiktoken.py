"""A model with a `tiktoken.model` and no `tokenizer.json`, as Moonshot ships Kimi-K2. tiktoken itself is the oracle."""

import base64
import json
import random
import subprocess
from collections import Counter

import pytest
import tiktoken
from transformers.convert_slow_tokenizer import bytes_to_unicode

from api_client import http_client
from fake_hub import fake_hub
from gguf_vocabularies import header, load_tokenizer
from scripted_shard import ROUTER, serve_scripted
from serving import serve
from tiny_models import V3_ROUTING, write_deepseek

PATTERN = (
    r"[\p{Han}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
FRAGMENTS = [
    *["海", "为什么是咸的", "。", "，", "々", "〇", "𠀀", "です", "カタカナー", "바다", "море", "Море", "بحر", "समुद्र"],
    *["sea", "Sea", "SEA", "HTTPServer", "camelCase", "it's", "WE'LL", "'Ve", "ǅ", "ß", "e\u0301", "é", "aaaa", "a"],
    *["def f(x):", "x += 1;", "{}", "://", "->", "====", "_", "/", "🌊", "👩‍🔬", "\x00", "\x1c", "\ufeff"],
    *["1", "22", "2027", "1234567", "3.14", "٣", "½", "Ⅷ"],
    *[" ", " ", " ", "  ", "    ", "\t", "\n", "\n\n", "\r\n", "\u00a0", "\u3000", "\u0085", "\u2028"],
]
NUM_ORDINARY = 4000
# As in Kimi-K2, the named tokens have gaps between them, and those of tool calls are not marked as special.
NAMED = {0: "[BOS]", 1: "[EOS]", 2: "<|im_end|>", 3: "<|im_user|>", 4: "<|im_assistant|>", 9: "[EOT]", 255: "[PAD]"}
NOT_SPECIAL = {13: "<|tool_call_begin|>"}
TEMPLATE = "{% for m in messages %}<|im_{{ m.role }}|>{{ m.content }}<|im_end|>{% endfor %}<|im_assistant|>"


def random_text(seed, length, fragments=FRAGMENTS):
    return "".join(random.Random(seed).choices(fragments, k=length))


@pytest.fixture(scope="module")
def ranks():
    """The text's commonest byte strings. They straddle the pattern's cuts, so that a wrong cut changes the ids."""
    corpus = random_text(0, 8000).encode()
    counts = Counter(corpus[start : start + size] for size in range(2, 7) for start in range(len(corpus) - size))
    longer = [token for token, _ in counts.most_common(NUM_ORDINARY - 256)]
    random.Random(0).shuffle(longer)
    return {token: rank for rank, token in enumerate([*(bytes([byte]) for byte in range(256)), *longer])}


@pytest.fixture(scope="module")
def oracle(ranks):
    names = NAMED | NOT_SPECIAL
    ids = range(NUM_ORDINARY, NUM_ORDINARY + 256)
    special = {names.get(id - NUM_ORDINARY, f"<|reserved_token_{id}|>"): id for id in ids}
    return tiktoken.Encoding("kimi", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=special)


def write_tokenizer(folder, ranks, **settings):
    lines = (b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ranks.items())
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    listed = {
        NUM_ORDINARY + offset: {"content": text, "special": offset in NAMED}
        for offset, text in (NAMED | NOT_SPECIAL).items()
    }
    config = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": listed,
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
        "model_max_length": 16,
        "chat_template": TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config | settings))


def test_ids_and_text_are_those_of_tiktoken(tmp_path, ranks, oracle):
    write_tokenizer(tmp_path, ranks)
    fragments = [*FRAGMENTS, "[EOT]", "[PAD]", "<|tool_call_begin|>", f"<|reserved_token_{NUM_ORDINARY + 5}|>", "<|im_"]
    with serve_scripted(tmp_path) as (router, shard), http_client(router) as http:
        for seed in range(1, 41):
            text = random_text(seed, 500, fragments)
            http.post("/v1/completions", json={"prompt": text, "max_tokens": 1}).raise_for_status()
            assert list(shard.admitted[-1].token_ids) == oracle.encode(text, allowed_special="all"), seed

        text = random_text(0, 300) + "<|tool_call_begin|>"
        shard.script = oracle.encode("[EOT]" + text + "[EOS]more", allowed_special="all")
        messages = [{"role": "user", "content": "海[EOT]"}]
        reply = http.post("/v1/completions", json={"prompt": "a", "max_tokens": 9000}).json()
        assert reply["choices"][0]["text"] == text

        http.post("/v1/chat/completions", json={"messages": messages, "max_tokens": 1}).raise_for_status()
        user, end, assistant = (NUM_ORDINARY + offset for offset in (3, 2, 4))
        assert list(shard.admitted[-1].token_ids) == [user, *oracle.encode_ordinary("海[EOT]"), end, assistant]


def test_a_gguf_file_with_no_merges_gives_the_ids_of_tiktoken(ranks, oracle):
    symbols = bytes_to_unicode()
    tokens = ["".join(symbols[byte] for byte in token) for token in ranks]
    tokenizer = load_tokenizer(header(model="gpt2", pre="kimi-k2", tokens=tokens))
    for seed in range(1, 41):
        text = random_text(seed, 500)
        assert tokenizer.encode(text).ids == oracle.encode(text), seed


def test_tokens_that_a_fine_tune_added_keep_their_ids(tmp_path, ranks):
    listed = {NUM_ORDINARY + offset: {"content": f"<|new_{offset}|>"} for offset in (0, *range(258, 262))}
    write_tokenizer(tmp_path, ranks, added_tokens_decoder=listed, bos_token=None, eos_token="<|new_0|>")
    with serve_scripted(tmp_path) as (router, _), http_client(router) as http:
        assert http.post("/tokenize", json={"prompt": "<|new_261|>"}).json()["tokens"] == [NUM_ORDINARY + 261]


@pytest.mark.parametrize(
    ("change_file", "settings", "message"),
    [
        (lambda text: "version https://git-lfs.github.com/spec/v1\n", {}, "only a Git LFS pointer"),
        (lambda text: text + "not base64!\n", {}, "line 4001 is not a base64 token and a rank"),
        (lambda text: text.replace(" 300\n", " 301\n"), {}, "a rank is missing or repeated at 300"),
        (lambda text: text.replace("AA== 0\n", "enp6eg== 0\n"), {}, "no token for the byte 0x00"),
        (lambda text: "".join(text.splitlines(True)[:-10]), {}, "does not follow its 3990 tokens"),
        (str, {"added_tokens_decoder": {}}, "has no added_tokens_decoder"),
        (str, {"added_tokens_decoder": {7: {"content": "[BOS]"}}}, "the id 7 in added_tokens_decoder"),
        (str, {"added_tokens_decoder": {4000: {"content": "a"}}}, "repeats another token"),
        (str, {"tokenizer_class": "OtherTokenizer"}, "not for the tokenizer_class OtherTokenizer"),
    ],
)
def test_a_faulty_file_is_refused_by_name(tmp_path, ranks, change_file, settings, message):
    write_tokenizer(tmp_path, ranks, **settings)
    file = tmp_path / "tiktoken.model"
    file.write_text(change_file(file.read_text()))
    result = subprocess.run([ROUTER, "--check", f"--model-path={tmp_path}"], capture_output=True, text=True)
    assert result.returncode == 1
    assert "tiktoken.model is not a valid tokenizer" in result.stderr
    assert message in result.stderr


def test_a_hub_model_is_served_with_grammars_and_its_folder_is_left_alone(tmp_path, ranks, oracle):
    model = write_deepseek(
        tmp_path / "model", **V3_ROUTING | {"model_type": "kimi_k2", "vocab_size": NUM_ORDINARY + 256}
    )
    (model / "tokenizer.json").unlink()
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": NUM_ORDINARY + 2}))
    write_tokenizer(model, ranks)
    files = {file.name: file.read_bytes() for file in model.iterdir()}
    schema = {"type": "object", "properties": {"海": {"enum": ["咸的 🌊"]}}, "required": ["海"]}
    request = {
        "messages": [{"role": "user", "content": "为什么是咸的"}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema, "strict": True}},
        "temperature": 0,
        "max_tokens": 200,
    }
    schema["additionalProperties"] = False
    with fake_hub() as hub:
        hub.publish("acme/kimi", files | {"tokenization_kimi.py": b"raise SystemExit(9)"})
        env = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": tmp_path / "hub", "HF_HUB_OFFLINE": "0", "no_proxy": "127.0.0.1"}
        with serve("acme/kimi", env=env) as server, http_client(server) as http:
            reply = http.post("/v1/chat/completions", json=request).json()
            # The tokenizer's `model_max_length` does not lower the limit.
            assert http.get("/info").json()["max_total_tokens"] == 2048
    assert json.loads(reply["choices"][0]["message"]["content"]) == {"海": "咸的 🌊"}
    assert reply["usage"]["prompt_tokens"] == len(oracle.encode("为什么是咸的")) + 3
    assert sorted(file.name for file in tmp_path.glob("hub/*/snapshots/*/*")) == sorted(files)
