"""The Hugging Face files that a GGUF header implies for its tokenizer, chat templates and sampling defaults."""

import json
import re
from typing import Any

from loguru import logger

from text_generation_server.checkpoint.config import Config
from text_generation_server.checkpoint.files import TEMPLATES_FOLDER, TOKENIZER_CONFIG_FILE, TOKENIZER_FILE
from text_generation_server.checkpoint.gguf.model import GgufModel
from text_generation_server.checkpoint.gguf.tokenizer_json import tokenizer_json
from text_generation_server.checkpoint.gguf.vocabulary import Vocabulary, read_vocabulary

# A template's name becomes a file's, so it may have only the characters that converters leave in it.
_TEMPLATE_KEY = re.compile(r"tokenizer\.chat_template(?:\.([A-Za-z0-9_]{1,100}))?")
_BLOCK_OR_BOS = re.compile(
    r"(\{#|\{%[-+]?\s*(?:if|for|macro)\b)|(#\}|\{%[-+]?\s*end(?:if|for|macro)\b)|\{\{-?\s*bos_token\s*-?\}\}"
)
_TOKEN_NAMES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
_SAMPLING_NAMES = {"temp": "temperature", "top_p": "top_p", "min_p": "min_p", "penalty_repeat": "repetition_penalty"}
_IGNORED_KEYS = ("general.sampling.mirostat", "general.sampling.xtc_probability", "tokenizer.ggml.suppress_tokens")


def tokenizer_files(gguf: GgufModel) -> dict[str, str]:
    """Returns the text of each file, by its path within a checkpoint's folder."""
    keys = Config(gguf.metadata, str(gguf.files[0]))
    templates = _read_chat_templates(keys)
    vocabulary = read_vocabulary(keys, "\n".join(templates.values()))
    for key in _IGNORED_KEYS:
        if keys.values.get(key):
            logger.warning("{} sets {}, which is not supported and has no effect", gguf.files[0], key)
    return {
        TOKENIZER_FILE: json.dumps(tokenizer_json(keys, vocabulary), ensure_ascii=False),
        TOKENIZER_CONFIG_FILE: json.dumps(_tokenizer_config(vocabulary), ensure_ascii=False, indent=2),
        "generation_config.json": json.dumps(_generation_config(keys, vocabulary), indent=2),
        **{path: _with_bos(template, vocabulary) for path, template in templates.items()},
    }


def _read_chat_templates(keys: Config) -> dict[str, str]:
    """Returns the templates by the paths at which transformers looks for them."""
    templates = {}
    for key, template in keys.values.items():
        if not (match := _TEMPLATE_KEY.fullmatch(key)):
            continue
        if not isinstance(template, str):
            raise keys.refusal(key, "must be a string")
        # Some files only name a format that llama.cpp has built in. As Jinja, that name would be the whole prompt.
        if "{{" in template or "{%" in template:
            templates[f"{TEMPLATES_FOLDER}/{match[1]}.jinja" if match[1] else "chat_template.jinja"] = template
        elif template:
            logger.warning("{}, so it is left out: give one with --chat-template", keys.refusal(key, "is not Jinja"))
    return templates


def _with_bos(template: str, vocabulary: Vocabulary) -> str:
    """Makes a template start with BOS if the model wants it.

    llama.cpp adds BOS to a chat's prompt itself, so some publishers take it out of the template. The router adds none.
    """
    bos = vocabulary.named_token("bos")
    if not vocabulary.add_bos or bos is None or _always_writes_bos(template):
        return template
    if "bos_token" not in template and bos not in template:
        return "{{ bos_token }}" + template
    # BOS may come only between turns, or only in some chats. Jinja drops a template's last newline.
    return (
        "{% set rendered_chat +%}" + template.removesuffix("\n") + "{%+ endset %}"
        "{{ '' if rendered_chat.lstrip().startswith(bos_token) else bos_token }}{{ rendered_chat }}"
    )


def _always_writes_bos(template: str) -> bool:
    """True if the template has `{{ bos_token }}` outside every block and comment."""
    depth = 0
    for start, end in _BLOCK_OR_BOS.findall(template):
        depth += bool(start) - bool(end)
        if not (start or end or depth):
            return True
    return False


def _tokenizer_config(vocabulary: Vocabulary) -> dict[str, Any]:
    return {
        # With a model's own class, transformers would replace the stages in tokenizer.json.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "add_bos_token": vocabulary.add_bos,
        "add_eos_token": vocabulary.add_eos,
        "clean_up_tokenization_spaces": False,
        **{name: token for role, name in _TOKEN_NAMES.items() if (token := vocabulary.named_token(role))},
    }


def _generation_config(keys: Config, vocabulary: Vocabulary) -> dict[str, Any]:
    config = {
        "bos_token_id": vocabulary.named_ids.get("bos"),
        "eos_token_id": vocabulary.stop_ids or None,
        "pad_token_id": vocabulary.named_ids.get("padding"),
        **_sampling_defaults(keys),
    }
    return {name: value for name, value in config.items() if value is not None}


def _sampling_defaults(keys: Config) -> dict[str, Any]:
    defaults: dict[str, Any] = {}
    for short_name, name in _SAMPLING_NAMES.items():
        if (key := f"general.sampling.{short_name}") in keys:
            # The file has float32, in which 0.6 is 0.60000002.
            defaults[name] = float(f"{keys.number(key, allow_zero=True):.7g}")
    if (key := "general.sampling.top_k") in keys:
        defaults["top_k"] = max(keys.integer(key, minimum=-1, maximum=1 << 31), 0)
    if defaults.get("temperature") == 0:
        del defaults["temperature"]
        return {"do_sample": False, **defaults}
    return {"do_sample": True, **defaults} if defaults else {}
