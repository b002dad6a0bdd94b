"""Chat templates and tokenisation: the shard gets the same token ids as transformers gives for the same input."""

import contextlib
import json

import pytest
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer

from api_client import http_client
from references import ABSENT, SHARED, SMOLLM2
from scripted_shard import serve_scripted, write_tokenizer

SHARED_MODEL = SHARED / "reference/tiny-deepseek-v2"

# This template marks turns as DeepSeek's does, puts the system prompts first, and drops earlier reasoning.
REASONING_TEMPLATE = """\
{%- set state = namespace(system=[]) -%}
{%- for turn in messages | selectattr('role', 'equalto', 'system') -%}
  {%- set state.system = state.system + [turn.content] -%}
{%- endfor -%}
{{ bos_token ~ state.system | join('\\n\\n') }}
{%- for turn in messages -%}
  {%- if turn.role == 'system' %}{% continue %}{% endif -%}
  <｜{{ turn.role.title() }}｜>{{ turn.content.split('</think>')[-1].lstrip('\\n') }}
  {%- if turn.role == 'assistant' %}{{ eos_token }}{% endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}
  <｜Assistant｜>{{ '<think>' if thinking is defined and thinking else '</think>' }}
{%- endif -%}
"""

# This template uses block trimming, macros, Python's methods and printing, and the functions that transformers adds.
ORNATE_TEMPLATE = """\
{% macro header(turn) %}
<mark>{{ turn['role'] | upper }}{{ ' (%s)' | format(turn.name) if 'name' in turn else '' }}
{% endmacro %}
{# The year alone, so that both sides agree. #}
{{ bos_token }}{{ strftime_now('%Y') }} {{ tools }} {{ tools is iterable }} {{ messages | length > 1 }}
{% for turn in messages %}
    {% if turn.role not in ('system', 'user', 'assistant', 'tool') %}
        {{ raise_exception('Unknown role: ' + turn.role) }}
    {% endif %}
    {{ header(turn) -}}
    {% generation %}{{ turn.content | trim }}{% endgeneration %}

    {% for call in turn.get('tool_calls', []) %}
{{ call.function | tojson }} {{ call | tojson(indent=2) }} {{ call.function.arguments }}
    {% endfor %}
    {% if turn.tool_call_id %}for {{ turn.tool_call_id[::-1] }}{% endif %}
{{ loop.index0 % 2 }}/{{ loop.revindex }}{{ eos_token if not loop.last or add_generation_prompt }}
{% endfor %}
"""

# As in DeepSeek-V3 and R1, a turn has either content or tool calls, and a role with no branch is skipped.
EITHER_TEMPLATE = """\
{% for turn in messages %}
    {% if turn.role == 'assistant' and turn.content is none %}
calls {{ turn.tool_calls | map(attribute='function.name') | join(' ') }}
    {% elif turn.role in ('user', 'assistant', 'tool') %}
{{ turn.role + ' ' + turn.content }}
    {% endif %}
{% endfor %}
"""

TEXTS = [
    "Hello, world!",
    "  two spaces\n\n\tand a tab \r\n",
    "深海 🌊 café e\u0301 \x00 ſ İ",
    "it's 1234567.89, I'LL say",
    "a</s> b<|im_end|>c <｜end▁of▁sentence｜>",
]
CALL = {
    "id": "c1",
    "type": "function",
    "function": {"name": "深度", "arguments": {"at": "<'a'>", "m": [0.5, 2.0, None]}},
}
CONVERSATIONS = [
    # The last text is left out, since in a chat its control tokens stay text. test_api_control_tokens.py covers that.
    *([{"role": "user", "content": text}] for text in TEXTS[:-1]),
    [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "How deep? ", "name": "Ann"},
        {"role": "assistant", "content": "Hm.</think>\nI will look.", "tool_calls": [CALL]},
        {"role": "tool", "content": "11 km", "tool_call_id": "c1"},
        {"role": "user", "content": ""},
    ],
]


def sentencepiece(folder, metaspace):
    """Writes a tokenizer like Llama 2's. Its newer form has a Metaspace pre-tokenizer, and its older a normalizer."""
    merges = [("▁", "a"), ("l", "l"), ("▁", "t"), ("▁", "▁")]
    tokens = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁alt", *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges, byte_fallback=True))
    if metaspace:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    stages = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    tokenizer.decoder = decoders.Sequence(stages)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    named = [{"name": "rag", "template": "unused"}, {"name": "default", "template": REASONING_TEMPLATE}]
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    (folder / "special_tokens_map.json").write_text(json.dumps({"bos_token": {"content": "<s>"}, "eos_token": "</s>"}))
    return folder


def ornate(folder):
    write_tokenizer(folder, chat_template="overridden by the file")
    (folder / "chat_template.jinja").write_text(ORNATE_TEMPLATE, newline="\r\n")
    return folder


def smollm2(folder):
    return snapshot_download(SMOLLM2, allow_patterns=["*.json"])


def tiny_deepseek(folder):
    if not SHARED_MODEL.is_dir():
        pytest.skip(ABSENT)
    return SHARED_MODEL


MODELS = {
    "ornate": ornate,
    "sentencepiece": lambda folder: sentencepiece(folder, metaspace=False),
    "metaspace": lambda folder: sentencepiece(folder, metaspace=True),
    "smollm2": smollm2,
    "tiny-deepseek": tiny_deepseek,
}


class Pair:
    """The router and transformers' tokenizer, both loaded from the same folder."""

    def __init__(self, folder, shard, http):
        self.reference, self.shard, self.http = AutoTokenizer.from_pretrained(folder), shard, http

    def ids(self, route, **body):
        reply = self.http.post(route, json={"max_tokens": 1} | body)
        assert reply.status_code == 200, reply.text
        return list(self.shard.admitted[-1].token_ids)

    def chat(self, messages, **options):
        return self.ids("/v1/chat/completions", messages=messages, **options)

    def expected(self, messages, **options):
        return self.reference.apply_chat_template(messages, return_dict=False, **options)


@contextlib.contextmanager
def serve_pair(folder):
    with serve_scripted(folder) as (router, shard), http_client(router) as http:
        yield Pair(folder, shard, http)


@pytest.fixture(scope="module", params=MODELS)
def pair(request, tmp_path_factory):
    with serve_pair(MODELS[request.param](tmp_path_factory.mktemp("model"))) as pair:
        yield pair


@pytest.mark.parametrize("messages", CONVERSATIONS)
def test_chat_ids(pair, messages):
    # Unlike transformers, the router adds to the text the tool calls that a template would omit.
    if "tool_calls" not in pair.reference.get_chat_template():
        messages = [message | {"tool_calls": None} for message in messages if message["role"] != "tool"]
    assert pair.chat(messages) == pair.expected(messages, add_generation_prompt=True)
    assert pair.chat(messages, add_generation_prompt=False) == pair.expected(messages)
    thinking = pair.chat(messages, chat_template_kwargs={"thinking": True})
    assert thinking == pair.expected(messages, add_generation_prompt=True, thinking=True)


@pytest.mark.parametrize("text", TEXTS)
def test_raw_prompt_ids(pair, text):
    ids, expected = pair.ids("/v1/completions", prompt=text), pair.reference.encode(text)
    # transformers ignores `add_bos_token`, which DeepSeek's files rely on.
    if pair.reference.name_or_path == str(SHARED_MODEL):
        expected = [pair.reference.bos_token_id, *pair.reference.encode(text, add_special_tokens=False)]
    assert ids == expected


def test_a_last_assistant_message_is_continued(pair):
    def ending(content, **fields):
        return [{"role": "user", "content": "Count."}, {"role": "assistant", "content": content, **fields}]

    untrimmed = pair.expected(ending("1, 2, "), continue_final_message=True)
    assert pair.chat(ending("1, 2, "), continue_final_message=True) == untrimmed
    assert pair.chat(ending("1, 2, ", prefix=True)) == untrimmed
    assert pair.chat(ending("1, 2, ")) == pair.expected(ending("1, 2,"), continue_final_message=True)


def test_other_spellings_of_a_conversation_give_the_same_prompt(pair):
    parts = [{"type": "text", "text": "How"}, {"type": "text", "text": "deep?"}]
    spelled = [
        {"role": "developer", "content": "Be brief.", "name": None},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "user", "content": parts},
    ]
    plain = [
        {"role": "system", "content": "Be brief."},
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "user", "content": "How\n\ndeep?"},
    ]
    assert pair.chat(spelled) == pair.chat(plain)


def test_tool_calls_reach_a_template_that_wants_their_content_null(tmp_path):
    def history(**content):
        turn = {"role": "assistant", "tool_calls": [CALL], **content}
        return [{"role": "assistant", "content": "", "tool_calls": []}, turn, {"role": "tool", "content": "11 km"}]

    write_tokenizer(tmp_path, chat_template=EITHER_TEMPLATE)
    with serve_pair(tmp_path) as pair:
        # The expected prompt is written out, since transformers 5 removes a null content and fails on this template.
        expected = pair.reference.encode("assistant \ncalls 深度\ntool 11 km\n")
        for content in [{"content": None}, {"content": ""}, {}]:
            assert pair.chat(history(**content)) == expected


@pytest.mark.parametrize("role", ["User", "function"])
def test_a_role_that_the_template_would_skip_is_refused(tmp_path, role):
    write_tokenizer(tmp_path, chat_template=EITHER_TEMPLATE)
    messages = [{"role": name, "content": "x"} for name in ("tool", role, "user")]
    with serve_pair(tmp_path) as pair:
        reply = pair.http.post("/v1/chat/completions", json={"messages": messages, "max_tokens": 1})
    assert (reply.status_code, reply.json()["error_type"]) == (400, "template_error")
    assert f"`messages[1].role` is `{role}`" in reply.json()["error"]["message"]


def test_a_template_named_tool_use_takes_conversations_with_tools(tmp_path):
    named = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "{{ tools | tojson }}"}]
    write_tokenizer(tmp_path, chat_template=named)
    tools = [{"type": "function", "function": {"name": "dive", "description": "潜水 <&>"}}]
    with serve_pair(tmp_path) as pair:
        for options in ({}, {"tools": tools}):
            assert pair.chat(CONVERSATIONS[0], **options) == pair.expected(CONVERSATIONS[0], **options)


def test_a_templates_own_error_reaches_the_client(tmp_path):
    with serve_pair(ornate(tmp_path)) as pair:
        reply = pair.http.post("/v1/chat/completions", json={"messages": [{"role": "eel", "content": "x"}]})
    assert (reply.status_code, reply.json()["error_type"]) == (400, "template_error")
    assert "Unknown role: eel" in reply.json()["error"]["message"]
