"""The normaliser: every message reaches the prompt, in its place, whatever the template would drop, move or refuse."""

import json

import pytest

from chat_families import FAMILIES
from conversations import TOOLS, assert_nothing_is_lost, assert_prompts_extend, render
from scripted_shard import scripted_model, write_tokenizer

CALLS = (
    "{% for call in turn.tool_calls %}<tool_call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\n'
    "</tool_call>{% endfor %}"
)
TURNS = (
    "{% for turn in messages if turn.role != 'system' %}[{{ turn.role }}]{{ turn.content }}" + CALLS + "{% endfor %}"
)

# Each template has a habit of some published ones, which its name describes.
TEMPLATES = {
    "keeps-the-last-system-message": (
        "{{ (messages | selectattr('role', 'eq', 'system') | map(attribute='content') | list or ['']) | last }}" + TURNS
    ),
    "moves-system-messages-to-the-top": (
        "{{ messages | selectattr('role', 'eq', 'system') | map(attribute='content') | join('\\n\\n') }}" + TURNS
    ),
    "moves-the-system-prompt-to-the-last-turn": (
        "{% for turn in messages if turn.role != 'system' %}[{{ turn.role }}]"
        "{{ messages[0].content + ': ' if loop.last and turn.role == 'user' and messages[0].role == 'system' }}"
        "{{ turn.content }}" + CALLS + "{% endfor %}"
    ),
    "drops-the-text-of-a-call": (
        "{{ tools | tojson if tools }}{% for turn in messages %}[{{ turn.role }}]"
        "{% if turn.tool_calls %}" + CALLS + "{% else %}{{ turn.content }}{% endif %}{% endfor %}"
    ),
    "marks-only-the-first-call": (
        "{% set state = namespace(marker='<tool_call>') %}{% for turn in messages %}[{{ turn.role }}]{{ turn.content }}"
        "{% for call in turn.tool_calls %}{{ state.marker }}{% set state.marker = '' %}{{ call.function | tojson }}"
        "{% endfor %}{% endfor %}"
    ),
    "needs-a-description-and-types": (
        "{% for tool in tools or [] %}{{ tool.function.name + ': ' + tool.function.description }}"
        "{% for name, field in tool.function.parameters.properties.items() %}{{ name + ' is ' + field.type }}"
        "{% endfor %}{% endfor %}" + TURNS.replace(" if turn.role != 'system'", "")
    ),
    "checks-every-turn": (
        "{% set next = {'start': ['system', 'user'], 'system': ['user'], 'user': ['assistant'], 'assistant': ['user'],"
        " 'calls': ['tool'], 'tool': ['tool', 'assistant']} %}{% set state = namespace(last='start') %}"
        "{{ tools | tojson if tools }}{% for turn in messages %}"
        "{{ raise_exception('Out of turn') if turn.role not in next[state.last] }}"
        "{{ raise_exception('Empty') if turn.role == 'assistant' and not turn.content and not turn.tool_calls }}"
        "{% set state.last = 'calls' if turn.tool_calls else turn.role %}"
        "[{{ turn.role }}]{{ turn.content }}" + CALLS + "{% endfor %}"
    ),
}


def save(folder, name):
    if name in FAMILIES:
        return FAMILIES[name].save(folder)
    write_tokenizer(folder, chat_template=TEMPLATES[name])
    return folder


@pytest.mark.parametrize("name", [*TEMPLATES, *FAMILIES])
def test_nothing_is_lost_and_each_prompt_extends_the_last(tmp_path, name):
    with scripted_model(save(tmp_path, name)) as model:
        assert_nothing_is_lost(model, count=40)
        assert_prompts_extend(model, count=3)


def say(role, content):
    return {"role": role, "content": content}


def call(content, *ids):
    calls = [{"id": id, "function": {"name": "f", "arguments": "{}"}} for id in ids or "a"]
    return say("assistant", content) | {"tool_calls": calls}


def result(content, id="a"):
    return say("tool", content) | {"tool_call_id": id}


CALL = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
REMINDER = "<system-reminder>\nL\n</system-reminder>"
S, D, U, A, LATE = (
    say("system", "S"),
    say("developer", "D"),
    say("user", "U"),
    say("assistant", "A"),
    say("system", "L"),
)

EXPECTED = {
    "keeps-the-last-system-message": [
        ([S, D, U, LATE], f"S\n\nD[user]U\n\n{REMINDER}"),
        ([U, A, LATE, U], f"[user]U[assistant]A[user]{REMINDER}\n\nU"),
        ([U, call(None), result("R"), LATE], f"[user]U[assistant]{CALL}[tool]R[user]{REMINDER}"),
        # What the template renders well is left to it.
        ([A, U, U], "[assistant]A[user]U[user]U"),
    ],
    "moves-the-system-prompt-to-the-last-turn": [([S, U, A, U], "[user]S\n\nU[assistant]A[user]U")],
    "drops-the-text-of-a-call": [
        ([S, U, LATE, call("T"), result("R")], f"[system]S[user]U[system]L[assistant]T\n{CALL}[tool]R"),
        ([U, call("", "a", "b"), result("2", "b"), result("1")], f"[user]U[assistant]{CALL}{CALL}[tool]1[tool]2"),
    ],
    "marks-only-the-first-call": [
        ([U, *[call(None), result("R")] * 2], "[user]U" + f"[assistant]{CALL}[tool]R" * 2),
    ],
    "checks-every-turn": [
        ([S, A, A, U, say("assistant", ""), U], "[system]S[user][assistant]A\n\nA[user]U\n\nU"),
        ([U, call("T"), result("R"), U, LATE], f"[user]U[assistant]T{CALL}[tool]R\n\nU\n\n{REMINDER}"),
        ([U, call(None), U], f"[user]U[assistant]{CALL}[user]U"),
        ([result("R"), U], "[user]<tool_response>\nR\n</tool_response>\nU"),
    ],
}


@pytest.mark.parametrize("name", EXPECTED)
def test_what_each_message_becomes(tmp_path, name):
    with scripted_model(save(tmp_path, name)) as model:
        for messages, expected in EXPECTED[name]:
            assert render(model, {"messages": messages}) == expected


def test_tools_are_left_to_the_template_unless_it_fails_on_them(tmp_path):
    def prompt(tool):
        return render(model, {"messages": [U], "tools": [{"function": tool}]})

    typed, bare, untyped = TOOLS
    with scripted_model(save(tmp_path, "needs-a-description-and-types")) as model:
        assert prompt(typed) == "read_file: Reads a filepath is string[user]U"
        assert prompt(bare) == "list_files: [user]U"
        assert prompt(untyped).startswith(f"[system]You can call these tools:\n{json.dumps(untyped)}\n")


@pytest.mark.parametrize(
    ("accepted", "expected"),
    [
        (["none", "high"], "none high high high high high high"),
        (["low", "medium", "xhigh"], "low low low medium xhigh xhigh xhigh"),
    ],
)
def test_a_level_of_effort_that_the_template_refuses_becomes_the_nearest(tmp_path, accepted, expected):
    check = f"{{{{ raise_exception('No') if reasoning_effort is defined and reasoning_effort not in {accepted} }}}}"
    write_tokenizer(tmp_path, chat_template=check + "{{ reasoning_effort }}")
    with scripted_model(tmp_path) as model:
        levels = ["none", "minimal", "low", "medium", "high", "xhigh", "max"]
        assert [render(model, {"messages": [U], "reasoning_effort": level}) for level in levels] == expected.split()


def test_only_a_tag_that_ends_reasoning_lets_the_template_drop_text(tmp_path):
    template = (
        "{% for turn in messages %}[{{ turn.role }}]"
        "{{ turn.content.split('</think>')[-1] if turn.role == 'assistant' else turn.content }}{% endfor %}"
    )
    write_tokenizer(tmp_path, added=["<think>", "</think>"], chat_template=template)
    quoting_call = {"function": {"name": "f", "arguments": {"a": "</think>"}}}
    with scripted_model(tmp_path) as model:
        for answer, expected in [
            ({"content": "Hm.</think>A"}, "A"),
            ({"content": "<think>Hm.</think>A", "reasoning_content": "Hm."}, "A"),
            ({"content": "<think>Hm.</think>A </think> B"}, "A </think> B"),
            ({"content": "A </think> B", "reasoning_content": "Hm."}, "A </think> B"),
            ({"content": "A", "tool_calls": [quoting_call]}, "A\n" + CALL.replace("{}", '{"a": "</think>"}')),
        ]:
            prompt = render(model, {"messages": [U, {"role": "assistant"} | answer, U]})
            assert prompt == f"[user]U[assistant]{expected}[user]U"


def test_a_late_system_message_keeps_reasoning_that_is_written_only_while_reasoning_is_on(tmp_path):
    reasoning = (
        "{{ turn.reasoning_content if thinking and 'user' not in messages[loop.index:] | map(attribute='role') }}"
    )
    turns = "{% for turn in messages %}{% if turn.role != 'system' %}[{{ turn.role }}]%s{% endif %}{% endfor %}"
    write_tokenizer(tmp_path, chat_template=turns.replace("%s", reasoning + "{{ turn.content }}" + CALLS))
    messages = [U, call("") | {"reasoning_content": "Hm."}, result("R"), LATE]
    with scripted_model(tmp_path) as model:
        prompt = render(model, {"messages": messages, "reasoning_effort": "high"})
    assert prompt == f"[user]U[assistant]Hm.{CALL}[tool]R\n\n{REMINDER}"


def test_v3_1_gets_its_tools_in_the_words_of_its_model_card(tmp_path):
    with scripted_model(save(tmp_path, "deepseek-v3.1")) as model:
        prompt = render(model, {"messages": [S, U], "tools": [{"function": tool} for tool in TOOLS[:2]]})
    assert prompt.startswith(
        "system: S\n\n## Tools\nYou have access to the following tools:\n\n"
        f"### read_file\nDescription: Reads a file\n\nParameters: {json.dumps(TOOLS[0]['parameters'])}\n\n"
        '### list_files\nDescription: \n\nParameters: {"type": "object", "properties": {}}\n\n'
        "IMPORTANT: ALWAYS adhere to this exact format for tool use:\n<｜tool▁calls▁begin｜>"
    )
    assert "chain them directly without separators or spaces</s>user: U" in prompt
