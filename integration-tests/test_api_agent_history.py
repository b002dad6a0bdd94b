"""What an agent adds to a request by itself, or cannot take back from its history, is mapped, skipped or noted."""

import itertools

import pytest
from anthropic.types.beta import BetaMessage

from api_client import events
from chat_families import FAMILIES
from scripted_shard import scripted_model

QUESTION = {"role": "user", "content": "Dive!"}
ANSWER = {"role": "assistant", "content": "Down."}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
MAX_TOTAL_TOKENS = 2000


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = FAMILIES["qwen"].save(tmp_path_factory.mktemp("model"))
    with scripted_model(folder, f"--max-total-tokens={MAX_TOTAL_TOKENS}") as model:
        yield model


def post(model, route, turns, **fields):
    body = {"input": turns} if route == "responses" else {"messages": turns, "max_tokens": 9}
    return model.http.post(f"/v1/{route}", json=body | fields)


def prompt(model, route, turns, **fields):
    model.says("</s>")
    reply = post(model, route, turns, **fields)
    assert reply.status_code == 200, reply.text
    return model.prompt


def text(words, type_="text"):
    return {"type": type_, "text": words}


def tool_use(number, result, name="run", thinking=None):
    """Returns a call and its result, as two of Anthropic's messages."""
    call = [{"type": "tool_use", "id": f"toolu_{number}", "name": name, "input": {"step": number}}]
    thought = [{"type": "thinking", "thinking": thinking, "signature": ""}] if thinking else []
    output = {"type": "tool_result", "tool_use_id": f"toolu_{number}", "content": result}
    return [{"role": "assistant", "content": thought + call}, {"role": "user", "content": [output]}]


@pytest.mark.parametrize(
    ("route", "text_type", "image"),
    [
        ("chat/completions", "text", {"type": "image_url", "image_url": {"url": "data:,"}}),
        ("responses", "input_text", {"type": "input_image", "image_url": "data:,"}),
        ("messages", "text", IMAGE),
    ],
)
def test_an_image_is_refused_only_in_the_opening_question(model, route, text_type, image):
    shown = {"role": "user", "content": [text("Look", text_type), image, text("here", text_type)]}
    reply = post(model, route, [shown])
    assert reply.status_code == 400
    assert f"`{image['type']}`" in reply.json()["error"]["message"]
    for turns in ([shown, QUESTION], [shown, ANSWER, QUESTION], [QUESTION, ANSWER, shown]):
        assert "Look\n\n[Unsupported Image]\n\nhere" in prompt(model, route, turns)


@pytest.mark.parametrize(
    ("block", "expected"),
    [
        (IMAGE, "[Unsupported Image]"),
        ({"type": "tool_reference", "tool_name": "sound"}, "sound"),
        ({"type": "document", "title": "Log", "source": {"type": "text", "data": "Calm."}}, "Log\n\nCalm."),
        ({"type": "document", "source": {"type": "content", "content": [text("A"), text("B")]}}, "A\n\nB"),
        (
            {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}},
            "[Unsupported document type: application/pdf]",
        ),
        ({"type": "search_result", "title": "Sea", "source": "atlas", "content": [text("Wet")]}, "Sea\n\natlas\n\nWet"),
        ({"type": "hologram", "text": {}, "content": 7}, "[Unsupported content type: hologram]"),
    ],
)
def test_a_block_becomes_text_in_a_result_and_in_a_turn(model, block, expected):
    assert f"result: {expected}</s>" in prompt(model, "messages", [QUESTION, *tool_use(1, [block])])
    turns = [QUESTION, ANSWER, {"role": "user", "content": [block]}]
    assert f"user: {expected}</s>" in prompt(model, "messages", turns)


def test_another_providers_blocks_are_skipped(model):
    blocks = [
        {"type": "redacted_thinking", "data": "AAAA"},
        {"type": "compaction", "content": "So far."},
        {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "sea"}},
        {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": {"error_code": "unavailable"}},
        {"type": "unheard_of", "name": [], "content": 7},
        text("Down."),
    ]
    expected = prompt(model, "messages", [QUESTION, ANSWER | {"content": "So far.\n\nDown."}, QUESTION])
    assert prompt(model, "messages", [QUESTION, ANSWER | {"content": blocks}, QUESTION]) == expected


def test_another_providers_items_are_skipped(model):
    items = [
        {"type": "reasoning", "summary": [text("Thought.", "summary_text")], "encrypted_content": "AAAA"},
        {"type": "web_search_call", "action": {"type": "search", "query": "sea"}},
        {"type": "local_shell_call", "call_id": "1", "action": {"command": ["ls"]}},
        {"type": "shell_call_output", "call_id": "1", "output": [{"stdout": ""}]},
        {"type": "tool_search_call", "execution": "server", "arguments": {}},
        {"type": "compaction", "encrypted_content": "AAAA"},
        {"type": "item_reference", "id": "msg_1"},
        {"id": "msg_2"},
        {"type": "unheard_of", "role": 1, "content": {}, "arguments": [], "output": 2},
    ]
    expected = prompt(model, "responses", [QUESTION, ANSWER, QUESTION])
    assert prompt(model, "responses", [QUESTION, *items, ANSWER, *items, QUESTION]) == expected
    for turns, parameter in [
        ([QUESTION, {"type": "compaction_trigger"}], "input[1].type"),
        ([QUESTION, {"type": "function_call", "name": []}], "input[1].name"),
        ([QUESTION | {"content": [text("A"), {"type": "input_text"}]}], "input[0].content[1].text"),
    ]:
        assert post(model, "responses", turns).json()["error"]["param"] == parameter


def test_chat_takes_reasoning_parts_and_a_null_result(model):
    call = {"id": "call_1", "function": {"name": "run", "arguments": "{}"}}
    parts = [{"type": "thinking", "thinking": "Hm."}, {"type": "redacted_thinking", "data": "AAAA"}, text("Down.")]
    result = {"role": "tool", "tool_call_id": "call_1", "content": None}
    plain = [QUESTION, ANSWER | {"reasoning_content": "Hm.", "tool_calls": [call]}, result | {"content": ""}]
    turns = [QUESTION, ANSWER | {"content": parts, "tool_calls": [call]}, result]
    assert prompt(model, "chat/completions", turns) == prompt(model, "chat/completions", plain)
    assert "Hm.|Down." in model.prompt


def test_a_message_from_another_agent_reaches_the_prompt(model):
    parts = [text("Task:", "input_text"), {"type": "encrypted_content", "encrypted_content": "Look"}]
    assert "user: Task:\n\nLook</s>" in prompt(model, "responses", [{"type": "agent_message", "content": parts}])


def test_hints_change_nothing(model):
    hints = {"text": {"verbosity": "low"}, "truncation": "auto", "context_management": [{"type": "compaction"}]}
    assert prompt(model, "responses", [QUESTION], **hints) == prompt(model, "responses", [QUESTION])
    edits = [{"type": "compact_20260112"}, {"type": "clear_thinking_20251015", "keep": "all"}]
    turns = [QUESTION, *tool_use(1, "Done", thinking="Hm."), ANSWER, QUESTION]
    assert prompt(model, "messages", turns, context_management={"edits": edits}) == prompt(model, "messages", turns)


def test_malformed_arguments_return_as_the_model_wrote_them(tmp_path):
    family = FAMILIES["deepseek-v3.1"]
    written = family.frame % (family.call % ("run", "{'line': 1}"))
    with scripted_model(family.save(tmp_path)) as model:
        model.says(f"{written}</s>")
        [call] = post(model, "messages", [QUESTION], tools=[{"name": "run"}], max_tokens=99).json()["content"]
        result = {"type": "tool_result", "tool_use_id": call["id"], "content": "What?"}
        turns = [QUESTION, ANSWER | {"content": [call]}, QUESTION | {"content": [result]}]
        assert written in prompt(model, "messages", turns, tools=[{"name": "run"}])


def test_a_changing_billing_block_leaves_the_prefix_cached_and_the_usage_says_so(model):
    def send(version, **fields):
        system = [text(f"x-anthropic-billing-header: cc_version={version};"), text("Be brave. " * 20)]
        return post(model, "messages", [QUESTION], system=system, **fields)

    model.says("</s>")
    first = send(1).json()["usage"]
    assert "billing" not in model.prompt
    num_tokens = len(model.shard.admitted[-1].token_ids)
    assert (first["input_tokens"], first["cache_read_input_tokens"]) == (num_tokens, 0)
    start, *_, delta, _ = events(send(2, stream=True))
    cached = (num_tokens - 1) // 16 * 16
    for usage in (send(3).json()["usage"], start["message"]["usage"], delta["usage"]):
        assert (usage["input_tokens"], usage["cache_read_input_tokens"]) == (num_tokens - cached, cached)
    response = post(model, "responses", [QUESTION], instructions="Be brave. " * 20).json()["usage"]
    assert (response["input_tokens"], response["input_tokens_details"]["cached_tokens"]) == (num_tokens, cached)


def test_old_reasoning_is_cleared_on_request(model):
    turns = []
    for number in range(3):
        turns += [QUESTION, *tool_use(number, "Done", thinking=f"Thought {number}."), ANSWER]
    edit = {"type": "clear_thinking_20251015", "keep": {"type": "thinking_turns", "value": 2}}
    cleared = prompt(model, "messages", [*turns, QUESTION], context_management={"edits": [edit]})
    assert [f"Thought {number}." in cleared for number in range(3)] == [False, True, True]


def test_old_tool_results_are_cleared_once_the_trigger_is_passed(model):
    names = ["run", "keep", "run", "run"]
    uses = [tool_use(number, f"Result {number}. " * 9, name) for number, name in enumerate(names)]
    turns = [QUESTION, *itertools.chain(*uses)]
    full_length = post(model, "messages/count_tokens", turns).json()["input_tokens"]

    def kept(trigger, value, **settings):
        edit = {"type": "clear_tool_uses_20250919", "trigger": {"type": trigger, "value": value}} | settings
        fields = {"context_management": {"edits": [edit | {"keep": {"type": "tool_uses", "value": 1}}]}}
        message = BetaMessage.model_validate(post(model, "messages", turns, **fields).json())
        length = len(model.shard.admitted[-1].token_ids)
        assert post(model, "messages/count_tokens", turns, **fields).json()["input_tokens"] == length
        assert (
            sum(edit.cleared_input_tokens for edit in message.context_management.applied_edits) == full_length - length
        )
        return [number for number in range(4) if f"Result {number}." in model.prompt]

    model.says("</s>")
    assert kept("input_tokens", full_length) == kept("tool_uses", 4) == [0, 1, 2, 3]
    assert kept("tool_uses", 3, clear_at_least={"type": "input_tokens", "value": 999}) == [0, 1, 2, 3]
    assert kept("input_tokens", full_length - 1) == [3]
    assert '{"step": 0}' in model.prompt
    assert kept("tool_uses", 3, exclude_tools=["keep"], clear_tool_inputs=True) == [1, 3]
    assert '{"step": 0}' not in model.prompt


def test_truncation_drops_the_oldest_turns_and_keeps_the_instructions_and_the_task(model):
    items = [{"role": "developer", "content": "Rules."}, QUESTION, ANSWER, {"role": "user", "content": "The task."}]
    for number in range(30):
        items.append({"type": "function_call", "call_id": str(number), "name": f"call{number}_", "arguments": "{}"})
        items.append({"type": "function_call_output", "call_id": str(number), "output": f"result{number}_" + "~" * 50})
    assert post(model, "responses", items).json()["error"]["code"] == "context_length_exceeded"

    truncated = prompt(model, "responses", items, truncation="auto", max_output_tokens=100)
    assert truncated.startswith("system: Rules.</s>user: The task.</s>")
    calls, results = ([n for n in range(30) if f"{kind}{n}_" in truncated] for kind in ("call", "result"))
    assert calls == results == list(range(calls[0], 30))
    # One more call and its result would not have fitted.
    assert MAX_TOTAL_TOKENS - 250 < len(model.shard.admitted[-1].token_ids) <= MAX_TOTAL_TOKENS - 100

    huge = [QUESTION, ANSWER, {"role": "user", "content": "~" * MAX_TOTAL_TOKENS}]
    assert post(model, "responses", huge, truncation="auto").json()["error"]["code"] == "context_length_exceeded"


def test_a_stream_that_waits_sends_real_events(model):
    model.says("Down.</s>")
    request = {"model": "tgi", "messages": [QUESTION], "max_tokens": 9, "stream": True}
    model.shard.may_run.clear()
    try:
        with (
            model.openai.responses.stream(model="tgi", input="Dive!") as response,
            model.http.stream("POST", "/v1/messages", json=request) as reply,
        ):
            message = events(reply)
            waiting = [event.type for event in itertools.islice(response, 3)]
            assert waiting == ["response.created", "response.in_progress", "response.in_progress"]
            assert [event["type"] for event in itertools.islice(message, 2)] == ["message_start", "ping"]
            model.shard.may_run.set()
            assert response.get_final_response().output_text == "Down."
            rest = [event["type"] for event in message]
            assert "message_start" not in rest
            assert rest[-1] == "message_stop"
    finally:
        model.shard.may_run.set()
