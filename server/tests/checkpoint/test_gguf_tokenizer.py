"""The tokenizer, chat templates and generation config that are built from a GGUF header."""

import json
import math
import random
from contextlib import suppress
from itertools import product

import numpy as np
import pytest
from gguf import TokenType
from loguru import logger
from tokenizers import Regex, Tokenizer, decoders, pre_tokenizers
from transformers import AutoTokenizer, GenerationConfig
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

from gguf_vocabularies import byte_level_header, converted_header, header, load_tokenizer, write_tokenizer_files
from references import SHARED, needs_shared
from text_generation_server.checkpoint.gguf.model import read_gguf
from text_generation_server.checkpoint.gguf.pre_tokenizers import PRE_TOKENIZERS
from text_generation_server.checkpoint.gguf.tokenizer import tokenizer_files
from text_generation_server.system.errors import StartupError

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = TokenType
# This is the id of the first of `byte_level_header`'s extra tokens.
EXTRA = 259
FRAGMENTS = [
    *["sea", "Sea", "SEA", "camelCase", "it's", "WE'LL", "ǅ", "é", "海水", "カナ", "바다", "समुद्र", "🌊", "。"],
    *["1", "1234567", "3.14", "٣", "½", "f(x):", "://", "==", "_", "/", " ", " ", "  ", "\t", "\n", "\r\n", "\u3000"],
]


def random_texts(fragments, count=100):
    return ["".join(random.Random(seed).choices(fragments, k=seed % 30)) for seed in range(count)]


def pieces(tokenizer, text):
    return [decoders.ByteLevel().decode([piece]) for piece, _ in tokenizer.pre_tokenizer.pre_tokenize_str(text)]


def read_json(gguf, name):
    return json.loads(tokenizer_files(gguf)[name])


@pytest.mark.parametrize("pre", PRE_TOKENIZERS)
def test_every_pre_tokenizer_keeps_all_of_a_text(pre):
    tokenizer = load_tokenizer(byte_level_header(pre=pre))
    text = "".join(FRAGMENTS)
    assert tokenizer.decode(tokenizer.encode(text).ids) == text


@pytest.mark.parametrize("pre", ["llama-bpe", "dbrx", "qwen2", "deepseek-r1-qwen", "qwen35", "tekken", "gpt-4o"])
def test_text_is_split_as_transformers_splits_it(pre):
    tokenizer = load_tokenizer(byte_level_header(pre=pre))
    oracle = pre_tokenizers.Split(Regex(GGUF_PRE_TOKENIZER_SPLITS[pre]), "isolated")
    for text in random_texts(FRAGMENTS):
        assert pieces(tokenizer, text) == [piece for piece, _ in oracle.pre_tokenize_str(text)]


@pytest.mark.parametrize(
    ("pre", "expected"),
    [
        ("deepseek-v3", ["It", "'s", " ", "123", "45", " ", "海水カナ", "바다", ".x", " (!\n\n", " ", " end"]),
        ("joyai-llm", ["a", "\n\n", "123", "4", "_id"]),
        ("deepseek-llm", ["It", "'", "s", " ", "12345", " ", "海水바다", "。", " é", "\n", "\n", " ", " (", "a", "  "]),
        # These letters are cased, and are not in DeepSeek's list.
        ("deepseek-llm", ["a", "𝐀", "b", "ქ", "c"]),
        ("deepseek-coder", ["x", " =", " f", "(", "1", "2", ")", "\n", "   ", " é", "海"]),
        ("smollm", ["It", "'s", " ", "1", "2", " sea", "!?", "\n", " end"]),
        ("gpt-2", ["It", "'s", " 12345", " ", " sea"]),
        ("glm4", ["IT", "'S", " ", "123", "45", ".x"]),
    ],
)
def test_a_family_splits_text_by_its_own_rules(pre, expected):
    assert pieces(load_tokenizer(byte_level_header(pre=pre)), "".join(expected)) == expected


@pytest.mark.parametrize(("pre", "expected"), [("llama-bpe", 1), ("tekken", 1), ("glm4", 1), ("qwen2", 3)])
def test_only_some_families_take_a_word_that_no_merges_lead_to(pre, expected):
    assert (
        len(load_tokenizer(byte_level_header({"sea": NORMAL}, pre=pre, add_bos_token=False)).encode("sea")) == expected
    )


@pytest.mark.parametrize(
    ("pre", "stated", "composes"),
    [("qwen2", None, True), ("qwen2", False, False), ("smollm", None, False), ("smollm", True, True)],
)
def test_accents_are_composed_as_in_the_published_tokenizer(pre, stated, composes):
    tokenizer = load_tokenizer(byte_level_header(pre=pre, **{"normalizer.nfc": stated}))
    assert (tokenizer.encode("e\u0301").ids == tokenizer.encode("é").ids) == composes


def test_added_tokens_stay_whole_and_keep_their_ids():
    extra = {"[PAD259]": UNUSED, "<｜User｜>": CONTROL, "<think>": USER_DEFINED, "  ": USER_DEFINED, "abc": NORMAL}
    tokenizer = load_tokenizer(byte_level_header(extra, merges=["a b", "ab c"]))
    ids = tokenizer.encode("<s><｜User｜><think>  abc").ids
    assert ids == [0, *range(EXTRA + 1, EXTRA + 5)]
    assert tokenizer.decode([EXTRA, *ids]) == "<think>  abc"


@pytest.mark.parametrize("token_type", [UNUSED, USER_DEFINED, UNKNOWN, NORMAL])
def test_padding_of_any_type_is_no_part_of_the_tokenizer(token_type):
    tokenizer = load_tokenizer(byte_level_header({"[PAD259]": token_type, "[PAD260]": token_type}))
    assert tokenizer.get_vocab_size() == EXTRA


def test_an_unused_token_is_neither_matched_nor_merged():
    extra = {"<unused0>": UNUSED, "abc": UNUSED, "<x>": CONTROL}
    gguf = byte_level_header(extra, merges=["a b", "ab c"], padding_token_id=EXTRA)
    tokenizer = load_tokenizer(gguf)
    encoding = tokenizer.encode("<unused0>abc<x>")
    assert (encoding.tokens, encoding.ids[-1]) == ([*"<unused0>", "ab", "c", "<x>"], EXTRA + 2)
    assert "pad_token" not in read_json(gguf, "tokenizer_config.json")


def test_empty_and_unreadable_tokens_do_not_move_the_others():
    tokens = ["\ufffd", "\ufffd", "", "", "<x>", "<x>", "<y>"]
    types = [NORMAL, NORMAL, NORMAL, CONTROL, CONTROL, UNUSED, CONTROL]
    tokenizer = load_tokenizer(header(model="gpt2", pre="gpt-2", tokens=tokens, token_type=types, merges=[]))
    assert tokenizer.encode("<x><y>").ids == [4, 6]
    assert tokenizer.decode([1, 2, 3, 5]) == ""


def test_markers_that_a_file_has_as_ordinary_tokens_become_control_tokens():
    extra = dict.fromkeys(["<|im_start|>", "<|im_end|>", "<EOS>", "<|other|>"], NORMAL)
    template = {"tokenizer.chat_template": "<|im_start|>{{ messages }}"}
    tokenizer = load_tokenizer(byte_level_header(extra, template, eos_token_id=EXTRA + 2))
    assert tokenizer.encode("<|im_start|><|im_end|><EOS>").ids == [EXTRA, EXTRA + 1, EXTRA + 2]
    assert tokenizer.decode(list(range(EXTRA, EXTRA + 4))) == "<|other|>"


@pytest.mark.parametrize("token_id", [2, 9999, -1, 0xFFFF_FFFF])
def test_a_padding_id_that_is_ordinary_or_absent_names_no_special_token(token_id):
    assert "pad_token" not in read_json(byte_level_header(padding_token_id=token_id), "tokenizer_config.json")


@pytest.mark.parametrize(
    ("extra", "keys", "expected"),
    [
        ({"<a>": CONTROL, "<b>": CONTROL}, {"eot_token_id": EXTRA, "eom_token_id": EXTRA + 1}, ["<a>", "<b>"]),
        ({"<|eot_id|>": CONTROL, "<|eom_id|>": CONTROL, "<|python_tag|>": CONTROL}, {}, ["<|eot_id|>", "<|eom_id|>"]),
        ({"</s>": NORMAL, "<|im_end|>": USER_DEFINED, "<|fim_pad|>": CONTROL}, {}, ["<|im_end|>"]),
        ({"<|end|>": CONTROL}, {}, ["<|end|>"]),
        ({"<|end|>": CONTROL, "<|return|>": CONTROL}, {}, ["<|return|>"]),
    ],
)
def test_an_answer_stops_at_eos_and_at_the_end_of_a_turn(extra, keys, expected):
    gguf = byte_level_header(extra, **keys)
    tokenizer, stop_ids = load_tokenizer(gguf), read_json(gguf, "generation_config.json")["eos_token_id"]
    assert list(map(tokenizer.id_to_token, stop_ids)) == ["<end>", *expected]
    assert tokenizer.decode(stop_ids) == ""


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, [258]),
        ({"add_bos_token": True}, [0, 258]),
        ({"add_bos_token": True, "add_eos_token": True}, [0, 258, 1]),
        ({"pre": "llama-bpe"}, [0, 258]),
        ({"pre": "tekken"}, [0, 258]),
        ({"pre": "llama-bpe", "add_bos_token": False}, [258]),
        ({"pre": "llama-bpe", "bos_token_id": None}, [258]),
    ],
)
def test_transformers_adds_bos_as_the_file_or_its_family_says(tmp_path, keys, expected):
    assert (
        AutoTokenizer.from_pretrained(write_tokenizer_files(byte_level_header(**keys), tmp_path)).encode("ab")
        == expected
    )


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{% if tools %}b{% endif %}{{- bos_token -}} a", "<s>a"),
        ("{% for message in messages %}{{ bos_token + message.content }}{% endfor %}", "<s>a<s>a"),
        ("{% for message in messages %}{% if not loop.first %}{{ bos_token }}{% endif %}a{% endfor %}", "<s>a<s>a"),
        ("{# {{ bos_token }} #}a", "<s>a"),
        ("\n{{ 'a' }}<s>\n  \n", "<s>\na<s>\n  "),
    ],
)
def test_a_chat_starts_with_one_bos_wherever_the_template_mentions_it(tmp_path, template, expected):
    gguf = byte_level_header(other={"tokenizer.chat_template": template}, add_bos_token=True)
    tokenizer = AutoTokenizer.from_pretrained(write_tokenizer_files(gguf, tmp_path))
    assert tokenizer.apply_chat_template([{"role": "user", "content": "a"}] * 2, tokenize=False) == expected


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "qwen3", "qwen3_moe", "deepseek_v2", "deepseek_v3"])
def test_transformers_reads_the_files_beside_any_config(tmp_path, model_type):
    templates = {"tokenizer.chat_template": "{{ bos_token }}a", "tokenizer.chat_template.tool_use": "{{ 'tools' }}"}
    # For this one type, transformers applies Qwen's pattern whatever the files say.
    pre = "qwen2" if model_type == "qwen2" else "deepseek-v3"
    gguf = byte_level_header({"<｜User｜>": CONTROL, "12": NORMAL}, templates, pre=pre, merges=["a b", "1 2"])
    (write_tokenizer_files(gguf, tmp_path) / "config.json").write_text(json.dumps({"model_type": model_type}))
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    text = "<｜User｜>ab 12 海"
    assert tokenizer.encode(text) == load_tokenizer(gguf).encode(text).ids
    messages = [{"role": "user", "content": ""}]
    assert tokenizer.apply_chat_template(messages, tokenize=False) == "<s>a"
    assert tokenizer.apply_chat_template(messages, tools=[{"name": "f"}], tokenize=False) == "tools"


def test_only_jinja_with_a_plain_name_becomes_a_template_file():
    templates = {"tokenizer.chat_template": "chatml", "tokenizer.chat_template.../../x": "{{ messages }}"}
    assert not any(name.endswith(".jinja") for name in tokenizer_files(byte_level_header(other=templates)))


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        ({}, {}),
        ({"temp": 0.0}, {"do_sample": False}),
        (
            {"temp": float(np.float32(0.6)), "top_k": 20, "top_p": float(np.float32(0.95)), "min_p": 0.0},
            {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0},
        ),
        ({"penalty_repeat": 1.5, "top_k": -1}, {"do_sample": True, "repetition_penalty": 1.5, "top_k": 0}),
    ],
)
def test_sampling_keys_become_the_generation_config(stated, expected):
    gguf = byte_level_header(other={f"general.sampling.{name}": value for name, value in stated.items()})
    config = read_json(gguf, "generation_config.json")
    assert config == {"bos_token_id": 0, "eos_token_id": [1], **expected}
    GenerationConfig(**config).validate(strict=True)


def test_a_sampler_that_benthic_lacks_is_named_in_the_log():
    messages = []
    sink = logger.add(messages.append)
    tokenizer_files(byte_level_header(other={"general.sampling.mirostat": 2, "general.sampling.xtc_probability": 0.0}))
    logger.remove(sink)
    [message] = messages
    assert "general.sampling.mirostat" in message


def sentencepiece_header(scores, other=None, **keys):
    """The ids are those of <unk>, <s>, </s> and each byte, and then of the tokens in `scores`."""
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *scores]
    types = [UNKNOWN, CONTROL, CONTROL, *[BYTE] * 256, *[NORMAL] * len(scores)]
    defaults = {"model": "llama", "tokens": tokens, "token_type": types, "scores": [0.0] * 259 + list(scores.values())}
    return header(other, **defaults | keys)


def sentencepiece(text, scores):
    """SentencePiece's BPE: join the neighbours that make the best token, and the leftmost of equals, until none do."""
    symbols = list("▁" + text.replace(" ", "▁")) if text else []
    while joinable := [index for index in range(len(symbols) - 1) if symbols[index] + symbols[index + 1] in scores]:
        index = max(joinable, key=lambda index: scores[symbols[index] + symbols[index + 1]])
        symbols[index : index + 2] = [symbols[index] + symbols[index + 1]]
    return [
        token
        for symbol in symbols
        for token in ([symbol] if symbol in scores else map("<0x{:02X}>".format, symbol.encode()))
    ]


@pytest.mark.parametrize("seed", range(4))
def test_sentencepiece_merges_by_score(seed):
    rng = random.Random(seed)
    words = [
        space + "".join(word) for size in (1, 2, 3) for word in product("abcd", repeat=size) for space in ("", "▁")
    ]
    # As in Llama 2, the runs of spaces share the lowest score.
    scores = {"▁" * size: -1e9 for size in (2, 4, 1, 3, 6, 5)} | dict.fromkeys("abcd", -1000.0)
    scores |= {word: -rng.random() for word in rng.sample(words, 90)}
    tokenizer = load_tokenizer(sentencepiece_header(scores))
    for text in random_texts([*"abcdabcd  海\n", " " * 7]):
        encoding = tokenizer.encode(text)
        assert encoding.tokens == ["<s>", *sentencepiece(text, scores)]
        assert tokenizer.decode(encoding.ids) == text


def test_sentencepiece_with_equal_scores_merges_by_id_and_spaces_last():
    scores = dict.fromkeys(["▁▁", "bc", "ab", "▁a", "▁", "a", "b", "c"], -1000.0)
    assert load_tokenizer(sentencepiece_header(scores)).encode(" abc").tokens == ["<s>", "▁", "▁a", "bc"]


@pytest.mark.parametrize(
    ("keys", "name", "expected"),
    [
        ({}, "", "<s> ▁a </s> ▁a </s> ▁ ▁a"),
        ({"pre": "default", "add_bos_token": False}, "", "▁a </s> ▁a </s> ▁ ▁a"),
        ({"add_space_prefix": False}, "", "<s> a </s> a </s> ▁a"),
        ({"metaspace.prepend_scheme": "first"}, "", "<s> ▁a </s> a </s> ▁a"),
        ({}, "Phi-3.5 mini", "<s> ▁a </s> ▁a </s> ▁a"),
    ],
)
def test_sentencepiece_puts_a_space_before_text_as_the_file_says(keys, name, expected):
    gguf = sentencepiece_header({"▁a": -1.0, "▁": -2.0, "a": -3.0}, {"general.name": name}, **keys)
    tokenizer = load_tokenizer(gguf)
    assert " ".join(map(tokenizer.id_to_token, tokenizer.encode("a</s>a</s> a").ids)) == expected
    assert tokenizer.decode(tokenizer.encode("a a").ids) == "a a"


@pytest.mark.parametrize(
    ("gguf", "message"),
    [
        (header(), "model is missing"),
        (byte_level_header(model="t5"), r"model \('t5'\) is not supported"),
        (byte_level_header(pre=None), "pre is missing"),
        (byte_level_header(pre="default"), "pre .* names no pre-tokenizer"),
        (byte_level_header(pre="novel"), r"pre \('novel'\) is not supported. Supported: .*deepseek-v3"),
        (byte_level_header(tokens=None), "tokens is missing"),
        (byte_level_header(tokens=[]), "tokens .* must have from 1 to"),
        (byte_level_header(tokens=[1]), "tokens .* must be a list of strings"),
        (byte_level_header(tokens=["a", "a"], token_type=None), "tokens .* has 'a' twice, as ids 0 and 1"),
        (byte_level_header(token_type=[1]), "token_type .* has 1 items, and there are 259 tokens"),
        (byte_level_header({"x1": 9}), "token_type .* has the unknown type 9"),
        (byte_level_header(merges=None), "merges is missing"),
        (byte_level_header(merges=["a c"]), "merges .* has 'a c', which"),
        (byte_level_header(merges=["ab"]), "merges .* has 'ab', which"),
        (byte_level_header(eos_token_id=259), r"eos_token_id \(259\) is not the id of one of the 259 tokens"),
        (byte_level_header(bos_token_id="0"), "bos_token_id .* must be an integer"),
        (
            byte_level_header(bos_token_id=None, add_bos_token=True),
            "add_bos_token .* needs tokenizer.ggml.bos_token_id",
        ),
        (byte_level_header(**{"normalizer.lowercase": True}), "lowercase .* is not supported"),
        (byte_level_header(other={"tokenizer.chat_template": 1}), "chat_template .* must be a string"),
        (byte_level_header(other={"general.sampling.temp": math.nan}), "temp .* must be a number"),
        (sentencepiece_header({"a": math.nan}), "scores .* has a NaN"),
        (sentencepiece_header({"a" * 513: 0.0}), "tokens .* has over 512 characters in token 259"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_metadata_is_refused_by_file_and_key(gguf, message):
    with pytest.raises(StartupError, match=rf"^model\.gguf: [\w.]+\.{message}"):
        tokenizer_files(gguf)


def test_any_value_of_any_key_is_refused_or_gives_a_tokenizer():
    values = [-5, 0, 7, 1 << 63, 0.5, math.inf, True, "", "x", [], [[1]], ["a b"], [0.5], [1] * 259, [6] * 259]
    names = ["eot_token_id", "unknown_token_id", "padding_token_id", "add_eos_token", "add_space_prefix", "pre"]
    for valid in (byte_level_header(), sentencepiece_header({})):
        keys = [*valid.metadata, *(f"tokenizer.ggml.{name}" for name in names), "general.sampling.top_k"]
        for key, value in product(keys, values):
            with suppress(StartupError):
                load_tokenizer(header(valid.metadata | {key: value})).encode("ab 海")


@needs_shared
@pytest.mark.parametrize("name", ["v2lite-q4_k_m", "v3-q2_k", "v3-iq2_xxs", "v2lite-iq4_xs-split"])
def test_a_converted_file_gives_the_ids_of_its_original(name):
    folder = SHARED / "gguf" / name
    expected = json.loads((folder / "expected.json").read_text())
    tokenizer = load_tokenizer(read_gguf(min(folder.glob("*.gguf"))))
    assert tokenizer.encode(expected["text"]).ids == expected["input_ids"]
    assert tokenizer.decode(expected["input_ids"][1:], skip_special_tokens=False) == expected["text"]


@needs_shared
def test_the_reference_models_tokenizer_survives_conversion():
    file = SHARED / "reference" / "tiny-deepseek-v4" / "tokenizer.json"
    original, converted = Tokenizer.from_file(str(file)), load_tokenizer(converted_header(file, "gpt-2"))
    for text in random_texts([*FRAGMENTS, " the", "<｜User｜>"]):
        assert converted.encode(text).ids == original.encode(text, add_special_tokens=False).ids
