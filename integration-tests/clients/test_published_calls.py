"""A call, as transformers renders it with a published template, is parsed back and allowed by the grammar."""

import json
from functools import partial

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from chat_families import FAMILIES
from published_templates import published_template
from scripted_shard import scripted_model, write_tokenizer

pytestmark = pytest.mark.clients

# Each template in trl maps to the family whose marker tokens it uses.
TEMPLATES = {
    **dict.fromkeys(["deepseekv3", "deepseekv3_v4"], "deepseek-v3"),
    "deepseekv3_v5": "deepseek-v3.1",
    **dict.fromkeys(["qwen2_5", "qwen3", "qwen3_instruct_2507"], "qwen"),
    **dict.fromkeys(["qwen3_coder", "qwen3_coder_v2", "qwen3_coder_next"], "qwen3-coder"),
    **dict.fromkeys(["llama3_1", "llama3_2"], "llama"),
    **dict.fromkeys(["mistral_7b_v0_3", "mistral_nemo"], "mistral"),
    "mistral_medium_3_5": "devstral",
    **dict.fromkeys(["glm4moe", "glm4_7"], "glm-4.7"),
    "minicpm5": "minicpm",
}
# These write a nested value as Python prints it, which is parsed. Under a grammar, the model must write it as JSON.
PRINT_PYTHON = ("qwen3_coder_v2", "minicpm5")

PROPERTIES = {
    "code": {"type": "string", "description": "Any text"},
    "line": {"type": "integer", "description": "A number"},
    "ratio": {"type": "number", "description": "A fraction"},
    "force": {"type": "boolean", "description": "A switch"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}], "description": "Text, or nothing"},
    "mode": {"enum": ["1", "fast", None], "description": "A choice"},
    "edits": {"type": "array", "items": {"type": "object"}, "description": "A list"},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool", "parameters": parameters}}
    for name, parameters in [
        ("edit", {"type": "object", "properties": PROPERTIES}),
        ("edit-all.now", {"type": "object", "properties": {}}),
    ]
]
QUESTION = {"role": "user", "content": "Edit it."}
STRINGS = [
    "",
    "12",
    "null",
    '"quoted"',
    "\n\n    if a < b && c:\r\n\t\treturn '海\\n'  \n\n",
    '```json\n{"a": [1}\n```\n',
    "<a>&amp;</a> <![CDATA[ ]]> </parameter> </param > </function>",
]
SCALARS = {"ratio": -0.5, "line": 7, "force": True, "note": None, "mode": "1"}
NESTED = {"edits": [{"old": 'it\'s "a"\n', "all": False, "at": [1, None]}], "note": "None of it", "mode": None}


@pytest.fixture(scope="module", params=TEMPLATES)
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    template = published_template(request.param)
    ends_of_turn = ["<｜end▁of▁sentence｜>", "<|im_end|>", "<|eot_id|>"]
    write_tokenizer(
        folder, special=[*FAMILIES[TEMPLATES[request.param]].markers, *ends_of_turn], chat_template=template
    )
    with scripted_model(folder) as model:
        model.name, model.template = request.param, template
        yield model


def render(model, turn):
    options = {"chat_template": model.template, "tools": TOOLS, "bos_token": "<s>", "eos_token": "</s>"}
    [prompt], _ = render_jinja_template([[QUESTION, {"role": "assistant"} | turn]], **options)
    return prompt


def written(model, calls):
    """Returns what the template writes for `calls` where it would write an answer's text."""
    spell = partial(json.dumps, ensure_ascii=False) if model.name.startswith("deepseek") else dict
    tool_calls = [
        {"id": f"abcdefgh{index}", "type": "function", "function": {"name": name, "arguments": spell(arguments)}}
        for index, (name, arguments) in enumerate(calls)
    ]
    before, after = render(model, {"content": "ANSWER"}).split("ANSWER")
    prompt = render(model, {"content": "", "tool_calls": tool_calls})
    assert prompt.startswith(before.rstrip())
    assert prompt.endswith(after)
    return prompt.removeprefix(before.rstrip()).removesuffix(after).strip()


def ask(model, **options):
    request = {"messages": [QUESTION], "tools": TOOLS, "reasoning_effort": "none", "max_tokens": 2000}
    reply = model.http.post("/v1/chat/completions", json=request | options)
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"][0]["message"]


def answers(model, arguments):
    """Yields a list of calls for each of `arguments`, and one of several calls if the template takes that."""
    yield from ([("edit", given)] for given in arguments)
    if not model.name.startswith("llama"):
        yield [("edit", SCALARS), ("edit-all.now", {}), ("edit", {"code": "a"})]


def test_calls_are_parsed_back(model):
    """The tokenizer gives nearly every byte a token of its own, so the parser sees the finest split."""
    for calls in answers(model, [SCALARS, NESTED, *({"code": text, "line": 1} for text in STRINGS)]):
        model.says(written(model, calls) + "</s>")
        message = ask(model)
        parsed = [(call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"]]
        assert message["content"] is None
        # Comparing JSON text tells `true` from `1`.
        assert json.dumps([(name, json.loads(text)) for name, text in parsed]) == json.dumps(calls)


@pytest.mark.parametrize("choice", ["required", "auto"])
def test_the_grammar_allows_calls_as_they_are_written(model, choice):
    model.says("</s>")
    strict = [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS]
    ask(model, tools=strict, tool_choice=choice)
    nested = [] if model.name in PRINT_PYTHON else [NESTED]
    # Where `</function>` is a token, the model would have to spell it out in a string, unlike this test's tokenizer.
    strings = [text.replace("</function>", "") if model.name == "minicpm5" else text for text in STRINGS]
    for calls in answers(model, [SCALARS, *nested, *({"code": text, "line": 1} for text in strings)]):
        assert model.allows(written(model, calls)), calls
    for unfit in [{"line": "seven"}, {"force": 2}, {"mode": "slow"}, {"other": 1}]:
        assert not model.allows(written(model, [("edit", unfit)])), unfit
