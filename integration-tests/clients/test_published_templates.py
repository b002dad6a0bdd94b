"""The router renders the model families' published chat templates as transformers does. trl ships copies of them."""

import json

import pytest
from transformers import AutoTokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from chat_families import CALLS, FAMILIES, TOOLS
from conversations import assert_nothing_is_lost, assert_prompts_extend
from published_templates import published_template
from scripted_shard import scripted_model, write_tokenizer
from tool_loops import AGENTS, assert_loop_hits_the_cache

pytestmark = pytest.mark.clients

# Each template maps to the family whose tool-call syntax it uses. A suffix such as _v2 is trl's, not a model version.
TEMPLATES = {
    **dict.fromkeys(["deepseek_r1_distill", "deepseekv3", *(f"deepseekv3_v{n}" for n in (2, 3, 4))], "deepseek-v3"),
    **dict.fromkeys(["deepseekv3_v5", "deepseekv3_v6"], "deepseek-v3.1"),
    **dict.fromkeys(["qwen2_5", "qwen3", "qwen3_instruct_2507", "qwen3_thinking_2507"], "qwen"),
    **dict.fromkeys(["llama3_1", "llama3_2"], "llama"),
    **dict.fromkeys(["llama3", "mistral", "mistral_v2", "qwen2", "smollm2"], "plain"),
}
SYSTEM, QUESTION = {"role": "system", "content": " Be brief.\n"}, {"role": "user", "content": "How 深 is <it>? "}
CONVERSATIONS = [
    [QUESTION],
    [SYSTEM, QUESTION],
    [QUESTION, {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nVery."}, QUESTION],
    [SYSTEM, QUESTION, {"role": "assistant", "content": "Very.", "reasoning_content": "Hm."}, QUESTION],
]


@pytest.fixture(scope="module", params=TEMPLATES)
def model(request, tmp_path_factory):
    folder, family = tmp_path_factory.mktemp("model"), TEMPLATES[request.param]
    template = published_template(request.param)
    write_tokenizer(folder, added=FAMILIES[family].markers, chat_template=template, add_bos_token=True)
    with scripted_model(folder) as model:
        model.family, model.template, model.reference = family, template, AutoTokenizer.from_pretrained(folder)
        yield model


def ids(model, messages, **options):
    """Sends a chat request, and returns the token ids of the prompt that the shard got."""
    reply = model.http.post("/v1/chat/completions", json={"messages": messages, "max_tokens": 1} | options)
    assert reply.status_code == 200, reply.text
    return list(model.shard.admitted[-1].token_ids)


def assert_same_prompt(model, actual, messages, **options):
    expected = model.reference.apply_chat_template(messages, add_generation_prompt=True, return_dict=False, **options)
    assert model.prompt == model.reference.decode(expected)
    assert actual == expected


def history(count, format_arguments, content=None):
    """Returns a conversation with `count` tool calls and their results."""
    calls = [
        {"id": f"call_{name}", "type": "function", "function": {"name": name, "arguments": format_arguments(arguments)}}
        for name, arguments in CALLS[:count]
    ]
    results = [{"role": "tool", "content": f"{call['id']} is done", "tool_call_id": call["id"]} for call in calls]
    return [QUESTION, {"role": "assistant", "content": content, "tool_calls": calls}, *results]


def as_text(arguments):
    return json.dumps(arguments, ensure_ascii=False)


@pytest.mark.parametrize("messages", CONVERSATIONS)
def test_conversations(model, messages):
    for switches in [{}, *({"thinking": on, "enable_thinking": on} for on in (True, False))]:
        assert_same_prompt(model, ids(model, messages, chat_template_kwargs=switches), messages, **switches)


def test_tools_and_their_history_as_the_template_writes_them(model):
    """The router converts tool calls from the form that OpenAI's clients send to the form that the template expects."""
    if model.family in ("qwen", "llama"):
        assert_same_prompt(model, ids(model, history(1, as_text), tools=TOOLS), history(1, dict, ""), tools=TOOLS)
    elif model.family != "plain":
        ids(model, history(2, dict))
        # This bypasses `apply_chat_template`, which removes the null content that older templates look for.
        content = None if "message['content'] is not none %}" in model.template else ""
        options = {"chat_template": model.template, "add_generation_prompt": True, "bos_token": "<s>"}
        [expected], _ = render_jinja_template([history(2, as_text, content)], eos_token="</s>", **options)
        assert model.prompt == expected
    else:
        assert ids(model, history(2, dict)) == ids(model, history(2, as_text))


def test_no_message_or_result_can_forge_a_control_token(model):
    added = model.tokenizer.get_added_tokens_decoder()

    def added_ids(text):
        messages = history(1, as_text, "")
        messages[0], messages[-1] = (message | {"content": text} for message in (messages[0], messages[-1]))
        return [id for id in ids(model, messages, tools=TOOLS) if id in added]

    assert added_ids("".join(token.content for token in added.values())) == added_ids("harmless")


@pytest.mark.parametrize("content", [None, "Down we go."])
def test_nothing_of_a_tool_loop_is_left_out(model, content):
    ids(model, [SYSTEM, *history(2, as_text, content)], tools=TOOLS)
    for text in [
        "Be brief.",
        "潜水",
        as_text(CALLS[0][1]),
        "call_dive is done",
        "call_dive_home is done",
        content or "",
    ]:
        assert text in model.prompt


def test_turning_reasoning_off_leaves_a_templates_own_switch_to_act(model):
    if "thinking is defined" in model.template:
        messages = history(1, as_text, "")
        expected = ids(model, messages, chat_template_kwargs={"thinking": False})
        assert ids(model, messages, reasoning_effort="none") == expected
    else:
        ids(model, [QUESTION], reasoning_effort="none")
        assert model.prompt.rstrip().endswith("</think>") == ("</think>" in model.template)


def test_the_syntax_of_calls_is_recognised(model):
    ids(model, [QUESTION], tools=TOOLS, tool_choice="required", reasoning_effort="none")
    assert model.allows(FAMILIES[model.family].write(CALLS))


# These formats list the tools before the user's last message, so a new question changes the earlier turns.
MOVES_TOOLS = ["mistral_7b_v0_3", "mistral_nemo"]
# Some of these are for architectures that do not load. A fine-tune may bring any template, so they are tried too.
OTHER_TEMPLATES = [
    *["qwen3_coder", "qwen3_coder_v2", "qwen2_base", "mistral_v3", "mistral_medium_3_5", "llama3_1_v2", "tinyllama"],
    *["minicpm5", "deepseekv4_1_flash", "glm4_7", "gemma", "gemma4", "phi4_mini", "cohere2", "gptoss", "smollm3"],
]


@pytest.mark.parametrize("name", [*TEMPLATES, *MOVES_TOOLS, *OTHER_TEMPLATES])
def test_nothing_is_lost_and_each_prompt_extends_the_last(tmp_path, name):
    write_tokenizer(tmp_path, chat_template=published_template(name))
    with scripted_model(tmp_path) as model:
        assert_nothing_is_lost(model)
        assert_prompts_extend(model, has_later_users=name not in MOVES_TOOLS)


DEEPSEEK_END = "<｜end▁of▁sentence｜>"
DEEPSEEK_TOKENS = ("<｜User｜>", "<｜Assistant｜>", "<｜tool▁output▁begin｜>", "<｜tool▁output▁end｜>")


@pytest.mark.parametrize("name", [name for name in TEMPLATES if name.startswith("deepseek")])
def test_a_tool_loop_hits_the_prefix_cache(tmp_path, name):
    family, template = FAMILIES[TEMPLATES[name]], published_template(name)
    added = [*family.markers, *DEEPSEEK_TOKENS]
    write_tokenizer(tmp_path, special=[DEEPSEEK_END], added=added, chat_template=template, eos_token=DEEPSEEK_END)
    # R1 always reasons, and its format drops that reasoning from earlier turns.
    is_r1 = name in ("deepseek_r1_distill", "deepseekv3", "deepseekv3_v2")
    options = {"reasoning": "<think>\nHm.\n</think>\n\n", "keeps_answers": False} if is_r1 else {}
    with scripted_model(tmp_path) as model:
        for agent in AGENTS:
            assert_loop_hits_the_cache(model, family, agent, end_of_turn=DEEPSEEK_END, **options)
