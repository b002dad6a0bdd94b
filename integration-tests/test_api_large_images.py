"""Images that an agent sends with its history do not count towards the payload limit."""

import base64
import json
import random

import pytest

from chat_families import FAMILIES
from scripted_shard import scripted_model


def chat(data, text):
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}
    return {"messages": history([image, {"type": "text", "text": text}])}


def responses(data, text):
    image = {"type": "input_image", "image_url": f"data:image/png;base64,{data}"}
    return {"input": history([image, {"type": "input_text", "text": text}]), "max_output_tokens": 1}


def messages(data, text):
    image = {"type": "image", "source": {"data": data, "type": "base64", "media_type": "image/png"}}
    return {"messages": history([image, {"type": "text", "text": text}])}


def history(parts):
    return [
        {"role": "user", "content": parts},
        {"role": "assistant", "content": "Hm."},
        {"role": "user", "content": parts},
    ]


def png(length):
    return base64.b64encode(b"\x89PNG\r\n\x1a\n" + random.Random(0).randbytes(length)).decode()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with scripted_model(FAMILIES["deepseek-v4"].save(tmp_path_factory.mktemp("model"))) as model:
        model.says("</s>")
        yield model


@pytest.mark.parametrize(
    ("route", "make_body"), [("/v1/chat/completions", chat), ("/v1/responses", responses), ("/v1/messages", messages)]
)
def test_large_images_give_the_same_prompt_as_small_ones(model, route, make_body):
    def post(data, text, is_chunked=False):
        body = make_body(data, text)
        content = json.dumps(body if route == "/v1/responses" else body | {"max_tokens": 1}).encode()
        headers = {"content-type": "application/json"}
        return model.http.post(route, content=iter([content]) if is_chunked else content, headers=headers).status_code

    # Text that looks like an image is text.
    text = f'"url": "data:image/png;base64,{png(30)}"'
    assert post(png(10), text) == 200
    expected = model.prompt
    assert expected.count(text) == 2
    for is_chunked in (False, True):
        assert (post(png(3_000_000), text, is_chunked), model.prompt) == (200, expected)
        assert post(png(10), png(800_000), is_chunked) == 413


def test_images_have_a_limit_of_their_own(model):
    content = json.dumps(chat("A" * 34_000_000, "")).encode()
    reply = model.http.post(
        "/v1/chat/completions", content=iter([content]), headers={"content-type": "application/json"}
    )
    assert reply.status_code == 413
