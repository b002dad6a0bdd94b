"""The router and llguidance, on the tokenizer files that are built from a GGUF header."""

import os
import random
from pathlib import Path

import pytest
from gguf import TokenType
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from chat_families import CALLS, FAMILIES, TOOLS
from gguf_vocabularies import byte_level_header, converted_header, load_tokenizer, write_tokenizer_files
from references import SMOLLM2
from scripted_shard import scripted_model
from text_generation_server.checkpoint.gguf.model import read_gguf

# This names the `models` folder of llama.cpp's source.
VECTORS = os.environ.get("BENTHIC_LLAMA_CPP_VOCABS")
VOCABULARIES = (
    "command-r deepseek-coder deepseek-llm falcon gpt-2 llama-bpe llama-spm mpt phi-3 qwen2 qwen35 refact starcoder"
)
QUESTION = [{"role": "user", "content": "ab"}]


@pytest.mark.skipif(not VECTORS, reason="needs BENTHIC_LLAMA_CPP_VOCABS")
@pytest.mark.parametrize("name", VOCABULARIES.split())
def test_the_router_passes_the_vectors_of_llama_cpp(tmp_path, name):
    file = Path(VECTORS) / f"ggml-vocab-{name}.gguf"
    texts = Path(f"{file}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = Path(f"{file}.out").read_text().splitlines()
    assert texts
    with scripted_model(write_tokenizer_files(read_gguf(file), tmp_path)) as model:
        for text, line in zip(texts, lines, strict=True):
            ids = list(map(int, line.split()))
            assert (
                model.http.post("/tokenize", json={"prompt": text, "add_special_tokens": False}).json()["tokens"] == ids
            )
            assert model.http.post("/detokenize", json={"tokens": ids}).json()["prompt"] == text


def test_a_real_tokenizer_survives_conversion():
    file = hf_hub_download(SMOLLM2, "tokenizer.json")
    original, converted = Tokenizer.from_file(file), load_tokenizer(converted_header(file, "smollm"))
    fragments = ["The", " sea", "'s", "WE'LL", "2027", "½", "海", "é", "🌊", "):", " ", "   ", "\n", "\t", "<|im_end|>"]
    texts = ["".join(random.Random(seed).choices(fragments, k=40)) for seed in range(100)]
    for text in [*texts, Path(__file__).read_text()]:
        ids = original.encode(text).ids
        assert converted.encode(text).ids == ids
        assert converted.decode(ids) == original.decode(ids)


@pytest.mark.parametrize(
    ("opening", "add_bos", "expected"),
    [
        ("{{ bos_token }}", True, 1),
        ("<s>", True, 1),
        ("{% if tools %}{{ bos_token }}{% endif %}", True, 1),
        ("", True, 1),
        ("", False, 0),
    ],
)
def test_a_prompt_has_bos_once_if_the_model_wants_it(tmp_path, opening, add_bos, expected):
    template = {"tokenizer.chat_template": opening + "{{ messages[-1].content }}"}
    gguf = byte_level_header(other=template, add_bos_token=add_bos)
    with scripted_model(write_tokenizer_files(gguf, tmp_path)) as model:
        for route, body in [("chat/completions", {"messages": QUESTION}), ("completions", {"prompt": "ab"})]:
            model.http.post(f"/v1/{route}", json=body | {"max_tokens": 1}).raise_for_status()
            assert model.prompt == "<s>" * expected + "ab"


def test_latin_letters_that_are_added_tokens_come_out_as_text_and_a_turn_ends(tmp_path):
    """DeepSeek-Coder has "ü" as an added token, and it is also the byte-level symbol of a byte."""
    gguf = byte_level_header({"ü": TokenType.USER_DEFINED, "<|eot_id|>": TokenType.USER_DEFINED})
    with scripted_model(write_tokenizer_files(gguf, tmp_path)) as model:
        model.says("für 海<|eot_id|>more")
        [choice] = model.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 50}).json()["choices"]
        assert (choice["text"], choice["finish_reason"]) == ("für 海", "stop")


@pytest.mark.parametrize("token_type", [TokenType.CONTROL, TokenType.USER_DEFINED])
@pytest.mark.parametrize("name", ["deepseek-v3.1", "deepseek-v4", "kimi-k2"])
def test_reasoning_and_calls_are_parsed_whatever_type_their_markers_have(tmp_path, name, token_type):
    family = FAMILIES[name]
    template = {"tokenizer.chat_template": family.template} if family.template else {}
    markers = dict.fromkeys([*family.markers, "<think>", "</think>"], token_type)
    # The unused token leaves a gap in the ids before the markers.
    gguf = byte_level_header({"[PAD259]": TokenType.UNUSED} | markers, template)
    (tmp_path / "config.json").write_text(f'{{"model_type": "{family.model_type}"}}')
    request = {"messages": QUESTION, "tools": TOOLS, "reasoning_effort": "high", "max_tokens": 900}
    with scripted_model(write_tokenizer_files(gguf, tmp_path)) as model:
        model.says("<end>")
        model.http.post("/v1/chat/completions", json=request | {"tool_choice": "required", "reasoning_effort": "none"})
        assert model.allows(family.write(CALLS))

        model.http.post("/v1/chat/completions", json=request).raise_for_status()
        model.says(("" if model.prompt.endswith("<think>") else "<think>") + f"Hm</think>{family.write(CALLS)}<end>")
        message = model.http.post("/v1/chat/completions", json=request).json()["choices"][0]["message"]
        assert message["reasoning_content"] == "Hm"
        assert [call["function"]["name"] for call in message["tool_calls"]] == [name for name, _ in CALLS]
