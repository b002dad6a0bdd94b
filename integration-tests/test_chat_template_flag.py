"""`--chat-template FILE` replaces whatever would otherwise render a conversation."""

import json
import subprocess

import pytest

from scripted_shard import ROUTER, scripted_model, write_tokenizer

TEMPLATE = (
    "{% for tool in tools or [] %}\n{{ tool | tojson }}\n{% endfor %}\n"
    "{% for message in messages %}\n{{ message.role }} → {{ message.content }}\n{% endfor %}\n"
)
REQUEST = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
TOOL = {"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}


@pytest.mark.parametrize(
    ("encoding", "newline", "has_templates"),
    [("utf-8", "\n", True), ("utf-8-sig", "\r\n", True), ("utf-16", "\r\n", False)],
)
def test_the_file_replaces_the_models_templates_or_the_built_in_renderer(tmp_path, encoding, newline, has_templates):
    write_tokenizer(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "deepseek_v4"}))
    if has_templates:
        (tmp_path / "chat_template.jinja").write_text("{% broken")
        (tmp_path / "additional_chat_templates").mkdir()
        (tmp_path / "additional_chat_templates/tool_use.jinja").write_text("theirs {{ messages }}")
    (tmp_path / "ours").write_text(TEMPLATE, encoding=encoding, newline=newline)

    with scripted_model(tmp_path, f"--chat-template={tmp_path / 'ours'}") as model:
        model.http.post("/v1/chat/completions", json=REQUEST).raise_for_status()
        assert model.prompt == "user → Hi\n"
        model.http.post("/v1/chat/completions", json=REQUEST | {"tools": [TOOL]}).raise_for_status()
        assert model.prompt == f"{json.dumps(TOOL)}\nuser → Hi\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "does not exist"),
        (b"", "is not a Jinja template that reads `messages`"),
        (b"Notes on messages", "is not a Jinja template that reads `messages`"),
        (b'{"chat_template": "{{ messages }}"}', "give such a file as --tokenizer-config-path"),
        (b"{{ messages }}\n{% endif %}", "syntax error"),
        (b"{{ messages }} \xe9", "is not UTF-8"),
    ],
)
def test_a_faulty_file_is_named_before_serving(tmp_path, content, message):
    write_tokenizer(tmp_path)
    file = tmp_path / "ours.jinja"
    if content is not None:
        file.write_bytes(content)
    command = [ROUTER, "--check", f"--model-path={tmp_path}", f"--chat-template={file}"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert str(file) in result.stderr
    assert message in result.stderr
