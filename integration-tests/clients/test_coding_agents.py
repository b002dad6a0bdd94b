"""The real Codex CLI and Claude Code work through the router, with a scripted model in each of DeepSeek's formats."""

import contextlib
import itertools
import json
import re

import pytest
from PIL import Image

from chat_families import FAMILIES
from coding_agents import REASONING, ClaudeCode, Codex, Dialogue
from deployment.network import loopback_only
from published_templates import published_template
from scripted_shard import scripted_model, write_tokenizer
from serving import scrape

pytestmark = pytest.mark.clients

END = "<｜end▁of▁sentence｜>"
# Each format has a family's syntax for calls, and trl's copy of its published template if it has one.
FORMATS = {
    "v4": ("deepseek-v4", None),
    "v3.2": ("deepseek-v3.2", None),
    "v3.1": ("deepseek-v3.1", "deepseekv3_v6"),
    "r1-distill": ("deepseek-v3", "deepseek_r1_distill"),
}
# These formats have no place for the reasoning of an earlier turn.
IN_PLACE_OF_REASONING = {"v3.1": "</think>", "r1-distill": ""}
DONE = f"All done.{END}"
TASK = "Change the depth in dive.txt."
BEFORE, AFTER = 'depth = "shallow"\n', 'depth = "深い"\n'
PATCH = f"*** Begin Patch\n*** Update File: dive.txt\n@@\n-{BEFORE}+{AFTER}*** End Patch\n"
# Each of these is in the agent's system prompt, in a message that it adds by itself, or in a tool's description.
OWN_WORDS = {
    Codex: ["You are a coding agent", "<permissions instructions>", "<environment_context>", "Runs a command in a PTY"],
    ClaudeCode: ["You are a Claude agent", "Primary working directory", "Performs exact string replacement"],
}
SUMMARY_REQUESTS = {Codex: "CONTEXT CHECKPOINT COMPACTION", ClaudeCode: "a <summary> block"}


@contextlib.contextmanager
def serve(folder, format_name, *flags, **options):
    """Serves a scripted model in a network namespace, which the agents that the block runs then share."""
    family_name, template_name = FORMATS[format_name]
    family = FAMILIES[family_name]
    template = template_name and published_template(template_name)
    write_tokenizer(folder, special=[END], added=family.markers, chat_template=template, eos_token=END)
    (folder / "config.json").write_text(json.dumps({"model_type": family.model_type}))
    with loopback_only(), scripted_model(folder, *flags, **options) as model:
        model.family = family
        yield model


def start(agent_class, model, folder, **settings):
    agent = agent_class(model.router.url, folder, **settings)
    (agent.project / "dive.txt").write_text(BEFORE)
    Image.new("RGB", (8, 8)).save(agent.project / "chart.png")
    return agent


def calling(model, *calls):
    """Returns the model's answer that makes the calls. DSML puts a blank line between text and calls."""
    return "On it." + "\n\n" * ("｜DSML｜" in model.family.markers) + model.family.write(calls) + END


def look_and_edit(agent):
    """Returns the calls with which the agent reads the file, looks at an image, and edits the file."""
    if isinstance(agent, Codex):
        return [
            ("exec_command", {"cmd": "cat dive.txt"}),
            ("view_image", {"path": "chart.png"}),
            ("exec_command", {"cmd": f"apply_patch <<'END'\n{PATCH}END"}),
        ]
    path = str(agent.project / "dive.txt")
    return [
        ("Read", {"file_path": path}),
        ("Read", {"file_path": str(agent.project / "chart.png")}),
        # Claude Code adds `replace_all` to this call in its history, and the call must still hit the cache.
        ("Edit", {"file_path": path, "old_string": BEFORE, "new_string": AFTER}),
    ]


def assert_finished_the_edit(agent, done):
    assert (done.returncode, done.stdout.strip()) == (0, "All done.")
    assert (agent.project / "dive.txt").read_text() == AFTER


def assert_no_errors(model, agent):
    names = ("benthic_refused_requests_total", "tgi_request_failure")
    errors = {series: count for series, count in scrape(model.router).items() if series.startswith(names) and count}
    # Claude Code opens its connection early with a request for /api/hello, and ignores the answer.
    assert errors == ({'benthic_refused_requests_total{status="404"}': 1} if isinstance(agent, ClaudeCode) else {})


def assert_each_prompt_extends_the_last(dialogue, format_name):
    for (prompt, answer), (next_prompt, _) in itertools.pairwise(dialogue.turns):
        expected = prompt + answer
        if format_name in IN_PLACE_OF_REASONING:
            expected = re.sub(f"<think>\\n?{REASONING}</think>", IN_PLACE_OF_REASONING[format_name], expected)
        # As lists of lines, the prompts are reported by their first difference.
        assert next_prompt[: len(expected)].split("\n") == expected.split("\n")


@pytest.mark.parametrize("format_name", FORMATS)
@pytest.mark.parametrize("agent_class", [Codex, ClaudeCode])
def test_a_tool_loop_reads_a_file_and_an_image_and_edits_the_file(tmp_path, agent_class, format_name):
    with serve(tmp_path, format_name) as model:
        agent = start(agent_class, model, tmp_path)
        dialogue = Dialogue(model, [*(calling(model, call) for call in look_and_edit(agent)), DONE])
        assert_finished_the_edit(agent, agent.run(TASK))
        assert_no_errors(model, agent)

    first, with_text, with_image, _ = (prompt for prompt, _ in dialogue.turns)
    assert [words for words in [TASK, *OWN_WORDS[agent_class]] if words not in first] == []
    assert BEFORE.strip() in with_text
    assert "[Unsupported Image]" in with_image
    assert_each_prompt_extends_the_last(dialogue, format_name)


def test_codex_applies_a_patch_with_its_custom_tool(tmp_path):
    with serve(tmp_path, "v4") as model:
        # Codex offers that tool only to a model whose name it knows.
        agent = start(Codex, model, tmp_path, model_name="gpt-5.5")
        dialogue = Dialogue(model, [calling(model, ("apply_patch", {"input": PATCH})), DONE])
        assert_finished_the_edit(agent, agent.run(TASK))
        assert_no_errors(model, agent)
    assert_each_prompt_extends_the_last(dialogue, "v4")


def read_log(agent):
    """Returns a call that adds about 9,000 tokens to the prompt, since the test tokenizer has a token for each byte."""
    (agent.project / "log.txt").write_text("fish and eels\n" * 600)
    return (
        ("exec_command", {"cmd": "cat log.txt"}) if isinstance(agent, Codex) else ("Bash", {"command": "cat log.txt"})
    )


@pytest.mark.parametrize(
    ("agent_class", "context_length", "is_told"),
    [(Codex, 55_000, True), (ClaudeCode, 100_000, True), (ClaudeCode, 70_000, False)],
)
def test_an_agent_with_an_api_key_compacts_a_full_context(tmp_path, agent_class, context_length, is_told):
    with serve(tmp_path, "v4", f"--max-total-tokens={context_length}", env={"API_KEY": "secret"}) as model:
        agent = start(
            agent_class, model, tmp_path, api_key="secret", context_length=context_length if is_told else None
        )
        reading = calling(model, read_log(agent))

        def answers():
            while SUMMARY_REQUESTS[agent_class] not in model.prompt:
                yield reading
            yield f"<summary>Only fish so far.</summary>{END}"
            yield DONE

        dialogue = Dialogue(model, answers())
        done = agent.run(TASK)
        if is_told:
            assert_no_errors(model, agent)

    assert (done.returncode, done.stdout.strip()) == (0, "All done.")
    last_prompt, _ = dialogue.turns[-1]
    assert "Only fish so far." in last_prompt


def test_codex_says_that_the_context_is_full_if_it_was_not_told_the_length(tmp_path):
    with serve(tmp_path, "v4", "--max-total-tokens=1000") as model:
        done = start(Codex, model, tmp_path).run(TASK)
    assert done.returncode == 1
    assert "ran out of room in the model's context window" in done.stderr
