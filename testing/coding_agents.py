"""Runs the real Codex CLI and Claude Code against a scripted model, cut off from the network and the user's files."""

import os
import socket
import subprocess
from dataclasses import dataclass
from importlib.metadata import distribution
from pathlib import Path

from serving import TIMEOUT

REASONING = "Let me see."


@dataclass
class Agent:
    """A coding agent that works in a new project under `folder`, with the settings that docs/agents.md gives."""

    url: str
    folder: Path
    model_name: str = "deepseek-v4"
    api_key: str | None = None
    context_length: int | None = None

    def __post_init__(self):
        self.project, self._home, self._scratch = (self.folder / name for name in ("project", "home", "tmp"))
        for folder in (self.project, self._home, self._scratch):
            folder.mkdir()

    def run(self, task):
        """Gives the agent a task and permission to edit the project. Returns the finished process."""
        # Both programs call their makers' servers unasked.
        assert [name for _, name in socket.if_nameindex()] == ["lo"], "Run an agent only inside loopback_only()"
        done = subprocess.run(
            [*self.command(), task],
            env={"HOME": str(self._home), "TMPDIR": str(self._scratch), "PATH": os.defpath, **self.environment()},
            cwd=self.project,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=TIMEOUT,
        )
        # pytest shows what a test printed only if it fails.
        print(done.stdout, done.stderr)
        return done


class Codex(Agent):
    def command(self):
        settings = {
            "model_provider": "benthic",
            "model_providers.benthic.name": "Benthic",
            "model_providers.benthic.base_url": f"{self.url}/v1",
            "model_providers.benthic.env_key": self.api_key and "BENTHIC_API_KEY",
            "model": self.model_name,
            "model_context_window": self.context_length,
        }
        program = distribution("openai-codex-cli-bin").locate_file("codex_cli_bin/bin/codex")
        flags = [f"--config={name}={value}" for name, value in settings.items() if value]
        return [program, "exec", "--skip-git-repo-check", "--sandbox=workspace-write", *flags]

    def environment(self):
        return {"BENTHIC_API_KEY": self.api_key} if self.api_key else {}


class ClaudeCode(Agent):
    def command(self):
        program = distribution("claude-agent-sdk").locate_file("claude_agent_sdk/_bundled/claude")
        return [program, "--print", "--permission-mode=acceptEdits"]

    def environment(self):
        variables = {
            "ANTHROPIC_BASE_URL": self.url,
            "ANTHROPIC_AUTH_TOKEN": self.api_key or "unused",
            "ANTHROPIC_MODEL": self.model_name,
            "CLAUDE_CODE_MAX_CONTEXT_TOKENS": self.context_length,
        }
        return {name: str(value) for name, value in variables.items() if value}


class Dialogue:
    """A script for a scripted model that has one answer for each request, in order.

    Like a real model, it reasons first if the prompt has opened the reasoning.
    """

    def __init__(self, model, answers):
        # Each request's prompt and the answer to it, as text.
        self.turns = []
        self._model = model
        self._answers = iter(answers)
        self._num_earlier_requests = len(model.shard.admitted)
        self._token_ids = []
        model.shard.script = self

    def __len__(self):
        return len(self._current_answer())

    def __getitem__(self, index):
        return self._current_answer()[index]

    def _current_answer(self):
        if self._num_earlier_requests + len(self.turns) < len(self._model.shard.admitted):
            prompt = self._model.prompt
            reasoning = f"{REASONING}</think>" if prompt.rstrip().endswith("<think>") else ""
            answer = reasoning + next(self._answers)
            self.turns.append((prompt, answer))
            self._token_ids = self._model.tokenizer.encode(answer).ids
        return self._token_ids
