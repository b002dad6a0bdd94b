"""The official clients of OpenAI, Anthropic and Hugging Face work against a server of a real model."""

import math
import re
from typing import Literal

import openai
import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import ValidationError
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from pydantic import BaseModel
from transformers import AutoTokenizer

from api_client import anthropic_client, events, http_client, openai_client
from references import SMOLLM2
from serving import serve

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"model": "tgi", "temperature": 0}


class Capital(BaseModel):
    city: Literal["Lyon", "Paris", "Rome"]


@pytest.fixture(scope="module")
def server():
    # In float32, rounding cannot make a cached or batched answer differ from a lone one.
    with serve(SMOLLM2, "--dtype", "float32") as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with openai_client(server) as client:
        yield client


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(SMOLLM2)


def test_the_model_is_listed(client):
    assert [model.id for model in client.models.list()] == [SMOLLM2]
    assert client.models.retrieve(SMOLLM2).id == SMOLLM2


def test_chat_whole_and_streamed(client, tokenizer):
    request = GREEDY | {"messages": QUESTION, "max_completion_tokens": 100, "logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**request)
    [choice] = whole.choices
    assert "Paris" in choice.message.content
    assert (choice.finish_reason, whole.model) == ("stop", SMOLLM2)
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_dict=False)
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(prompt), len(choice.logprobs.content))

    *tokens, end = choice.logprobs.content
    assert end.token == tokenizer.eos_token
    assert b"".join(bytes(token.bytes) for token in tokens).decode() == choice.message.content
    assert all(token.logprob == token.top_logprobs[0].logprob > token.top_logprobs[1].logprob for token in tokens)

    with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    assert (streamed.choices[0].message.role, streamed.choices[0].finish_reason) == ("assistant", "stop")
    assert streamed.choices[0].message.content == choice.message.content
    assert len(streamed.choices[0].logprobs.content) == len(choice.logprobs.content)
    assert streamed.usage.total_tokens == whole.usage.total_tokens
    assert streamed.id != whole.id


def test_replies_fit_the_clients_types_strictly(server):
    options = {"max_tokens": 3, "n": 2}
    chat = {"messages": QUESTION, "logprobs": True, "top_logprobs": 1} | options
    with http_client(server) as http:
        ChatCompletion.model_validate(http.post("/v1/chat/completions", json=chat).json(), strict=True)
        completion = http.post("/v1/completions", json={"prompt": "Hi", "logprobs": 1} | options)
        Completion.model_validate(completion.json(), strict=True)
        streamed = chat | {"stream": True, "stream_options": {"include_usage": True}}
        *chunks, done = events(http.post("/v1/chat/completions", json=streamed))
    *chunks, last = (ChatCompletionChunk.model_validate(chunk, strict=True) for chunk in chunks)
    assert done == "[DONE]"
    assert {(chunk.id, chunk.usage) for chunk in chunks} == {(last.id, None)}
    assert sorted(chunk.choices[0].index for chunk in chunks if chunk.choices[0].delta.role) == [0, 1]
    assert last.choices == []
    assert last.usage.completion_tokens > 0


def test_a_stop_string_is_cut(client):
    [choice] = client.completions.create(**GREEDY, prompt="1, 2, 3, 4,", stop="7", max_tokens=20).choices
    assert (choice.text, choice.finish_reason) == (" 5, 6, ", "stop")


def test_a_list_of_prompts_is_answered_in_order(client, tokenizer):
    prompts = ["1, 2, 3, 4,", "The sea is", "def add(a, b):"]
    alone = [client.completions.create(**GREEDY, prompt=prompt, max_tokens=4) for prompt in prompts]
    for batch in (prompts, [tokenizer.encode(prompt) for prompt in prompts]):
        together = client.completions.create(**GREEDY, prompt=batch, max_tokens=4, n=2)
        assert [choice.index for choice in together.choices] == list(range(6))
        assert [choice.text for choice in together.choices] == [one.choices[0].text for one in alone for _ in range(2)]
        assert together.usage.prompt_tokens == sum(one.usage.prompt_tokens for one in alone)
        assert together.usage.completion_tokens == 6 * 4


def test_a_seed_repeats_its_choices_and_they_differ(client):
    def sample(seed):
        reply = client.completions.create(model="tgi", prompt="Once", max_tokens=8, temperature=1.5, n=2, seed=seed)
        return [choice.text for choice in reply.choices]

    first = sample(-1)
    assert sample(-1) == first
    assert len({*first, *sample(2**64 - 2)}) == 4


def test_a_bias_steers_the_answer_but_not_its_log_probability(client, tokenizer):
    [token] = tokenizer.encode(" squid")
    [choice] = client.completions.create(
        **GREEDY, prompt="1, 2, 3,", max_tokens=1, logit_bias={token: 100}, logprobs=1
    ).choices
    [logprob], [top] = choice.logprobs.token_logprobs, choice.logprobs.top_logprobs
    assert choice.text == " squid"
    assert top[" squid"] == logprob < max(top.values()) - 5


def test_allowed_token_ids_leave_the_likeliest_of_them(client, tokenizer):
    request = GREEDY | {"prompt": "The capital of France is", "logprobs": 5}
    [top] = client.completions.create(**request, max_tokens=1).choices[0].logprobs.top_logprobs
    _, *others = top
    allowed = {"allowed_token_ids": [token for text in others for token in tokenizer.encode(text)]}
    [choice] = client.completions.create(**request, max_tokens=6, extra_body=allowed).choices
    assert (choice.logprobs.tokens[0], set(choice.logprobs.tokens) - set(others)) == (others[0], set())

    under_grammar = {"allowed_token_ids": tokenizer.encode("7"), "guided_regex": r"\d{3}"}
    assert client.completions.create(**request, max_tokens=6, extra_body=under_grammar).choices[0].text == "777"


def test_a_bad_word_loses_only_its_last_token(client):
    prompt = "one two three four five six seven " * 3 + "one two three four"

    def tokens(*bad_words):
        request = GREEDY | {"prompt": prompt, "max_tokens": 3, "logprobs": 0}
        return client.completions.create(**request, extra_body={"bad_words": bad_words}).choices[0].logprobs.tokens

    assert tokens() == tokens("four five") == [" five", " six", " seven"]
    assert " five" not in tokens("five")
    *kept, last = tokens("six seven")
    assert (kept, last != " seven") == ([" five", " six"], True)


def test_echo_scores_the_whole_prompt_even_when_it_is_cached(client, tokenizer):
    prompt = "The 海 is deep. " * 20
    ids = tokenizer.encode(prompt)
    client.completions.create(**GREEDY, prompt=prompt, max_tokens=1)
    cached = client.completions.create(**GREEDY, prompt=prompt, max_tokens=1).usage
    assert 0 < cached.prompt_tokens_details.cached_tokens < cached.prompt_tokens

    request = GREEDY | {"echo": True, "logprobs": 1}
    [scored] = client.completions.create(**request, prompt=ids, max_tokens=0).choices
    assert (scored.text, scored.finish_reason) == (prompt, "length")
    first, *rest = scored.logprobs.token_logprobs
    assert first is None
    assert len(rest) == len(ids) - 1
    assert all(math.isfinite(logprob) and logprob <= 0 for logprob in rest)

    [longer] = client.completions.create(**request, prompt=prompt, max_tokens=2).choices
    logprobs = longer.logprobs
    assert logprobs.token_logprobs[1:-2] == pytest.approx(rest, abs=1e-3)
    assert logprobs.token_logprobs[-1] == max(logprobs.top_logprobs[-1].values())
    whole_tokens = [pair for pair in zip(logprobs.tokens, logprobs.text_offset, strict=True) if "bytes:" not in pair[0]]
    assert all(longer.text.startswith(token, offset) for token, offset in whole_tokens)

    chunks = [chunk.choices[0] for chunk in client.completions.create(**request, prompt=ids, max_tokens=2, stream=True)]
    assert "".join(chunk.text for chunk in chunks) == longer.text
    assert [offset for chunk in chunks for offset in chunk.logprobs.text_offset] == logprobs.text_offset


def test_prompt_logprobs_are_those_of_echo_in_vllms_form(client, tokenizer):
    ids = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_dict=False)
    request = GREEDY | {"max_tokens": 1, "extra_body": {"prompt_logprobs": 2}}
    echoed = client.completions.create(**GREEDY, prompt=ids, max_tokens=0, echo=True, logprobs=2).choices[0].logprobs
    [completion] = client.completions.create(**request, prompt=ids, logprobs=0).choices
    chat = client.chat.completions.create(**request, messages=QUESTION, logprobs=True)
    assert (len(completion.logprobs.top_logprobs[0]), chat.choices[0].logprobs.content[0].top_logprobs) == (1, [])
    for first, *positions in (completion.prompt_logprobs, chat.prompt_logprobs):
        assert first is None
        for token, scores, expected in zip(ids[1:], positions, echoed.top_logprobs[1:], strict=True):
            assert scores[str(token)]["decoded_token"] == tokenizer.decode(token)
            ranked = sorted(scores.values(), key=lambda score: -score["logprob"])
            assert [score["logprob"] for score in ranked] == pytest.approx(list(expected.values()), abs=1e-3)
            assert [score["rank"] for score in ranked] in ([1, 2], [1, 2, None])


def test_an_over_long_prompt_raises_the_clients_own_error(client):
    with pytest.raises(openai.BadRequestError) as raised:
        client.chat.completions.create(model="tgi", messages=[{"role": "user", "content": "a " * 9000}], stream=True)
    assert raised.value.code == "context_length_exceeded"


def test_parse_gives_an_instance(client):
    [choice] = client.chat.completions.parse(**GREEDY, messages=QUESTION, response_format=Capital).choices
    assert choice.message.parsed == Capital(city="Paris")
    assert client.responses.parse(**GREEDY, input=QUESTION, text_format=Capital).output_parsed == Capital(city="Paris")


def test_a_tool_loop_on_a_model_that_was_never_taught_tools(client):
    messages = [{"role": "user", "content": "What is the password of Paris?"}]
    request = GREEDY | {"messages": messages, "tools": [openai.pydantic_function_tool(Capital, name="password")]}
    with client.chat.completions.stream(**request, tool_choice="required", parallel_tool_calls=False) as stream:
        [choice] = stream.get_final_completion().choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.parsed_arguments) == ("tool_calls", Capital(city="Paris"))

    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "The password is 4217."}]
    digits = {"type": "regex", "value": r"The password is \d{4}"}
    [choice] = client.chat.completions.create(**request, tool_choice="none", response_format=digits).choices
    assert choice.message.content == "The password is 4217"


def test_responses_and_messages_give_the_chat_answer(client, server):
    chat = client.chat.completions.create(**GREEDY, messages=QUESTION, max_tokens=8)
    expected = chat.choices[0].message.content, chat.usage.prompt_tokens
    response = client.responses.create(**GREEDY, input=QUESTION[0]["content"], max_output_tokens=8)
    assert (response.output_text, response.usage.input_tokens) == expected
    with anthropic_client(server) as anthropic:
        message = anthropic.messages.create(model="tgi", messages=QUESTION, max_tokens=8, extra_body=GREEDY)
        assert (message.content[0].text, message.usage.input_tokens + message.usage.cache_read_input_tokens) == expected
        parsed = anthropic.messages.parse(
            model="tgi", messages=QUESTION, max_tokens=20, output_format=Capital, extra_body=GREEDY
        )
        assert parsed.parsed_output == Capital(city="Paris")


def test_the_hugging_face_client(server):
    client = InferenceClient(server.url, api_key="unused")
    assert client.text_generation("1, 2, 3,", max_new_tokens=3, return_full_text=False) == " 4,"
    *_, last = client.text_generation("1, 2, 3,", max_new_tokens=3, stream=True, details=True)
    assert (last.token.text, last.details.finish_reason) == (",", "length")
    address = {"type": "regex", "value": r"\d{1,3}(\.\d{1,3}){3}"}
    assert re.fullmatch(address["value"], client.text_generation("IP:", grammar=address, return_full_text=False))
    with pytest.raises(ValidationError, match="top_k"):
        client.text_generation("x", top_k=0)

    schema = {"type": "json_schema", "json_schema": {"name": "capital", "schema": Capital.model_json_schema()}}
    chunks = client.chat_completion(QUESTION, temperature=0, response_format=schema, stream=True)
    assert Capital.model_validate_json("".join(chunk.choices[0].delta.content for chunk in chunks)).city == "Paris"
    tool = {"type": "function", "function": {"name": "visit", "parameters": Capital.model_json_schema()}}
    [choice] = client.chat_completion(QUESTION, temperature=0, tools=[tool], tool_choice="visit").choices
    assert Capital.model_validate_json(choice.message.tool_calls[0].function.arguments)


@pytest.mark.parametrize("line_break", ["\x0b", "\x1c", "\x85", "\u2028", "\u2029"], ids=ascii)
def test_a_unicode_line_break_does_not_cut_an_event_in_two(server, line_break):
    client = InferenceClient(server.url, api_key="unused")
    text = f"one{line_break}two"
    grammar = {"type": "regex", "value": text}
    outputs = client.text_generation("Count:", grammar=grammar, stream=True, details=True)
    assert "".join(output.token.text for output in outputs if not output.token.special) == text
    chunks = client.chat_completion(QUESTION, response_format=grammar, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
