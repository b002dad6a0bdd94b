import os

import pytest
from typer.testing import CliRunner

from text_generation_server.launcher import cli, launch
from text_generation_server.system import gpus


@pytest.fixture
def invoke(monkeypatch):
    """A function that runs the launcher's command, and returns its settings (None if refused) and its output.

    The command stops where it would launch, so nothing is bound or downloaded. It sees only the given variables.
    """
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(gpus, "query_nvidia_smi", lambda _: [])
    monkeypatch.setattr(gpus, "_amd_architectures", lambda _: [])

    def invoke(*arguments, **env):
        launched = []
        monkeypatch.setattr(launch, "launch", launched.append)
        os.environ.clear()
        os.environ.update(env)
        result = CliRunner().invoke(cli.build_app(), arguments, catch_exceptions=False)
        assert bool(launched) == (result.exit_code == 0)
        return launched[0] if launched else None, result.output

    return invoke
