"""requirements.lock, which fixes the image's Python packages, agrees with pyproject.toml. `make lock` updates it."""

import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[3]
IMAGE_PLATFORM = {
    "os_name": "posix",
    "platform_system": "Linux",
    "python_full_version": "3.11.0",
    "python_version": "3.11",
    "sys_platform": "linux",
}


def locked_requirements() -> list[Requirement]:
    """Parsing fails on an option, such as an index URL, which would tie the lock to one machine's mirror."""
    lines = [line.strip() for line in (ROOT / "requirements.lock").read_text().splitlines()]
    return [Requirement(line) for line in lines if line and not line.startswith("#")]


def applies(requirement: Requirement, machine: str) -> bool:
    return requirement.marker is None or requirement.marker.evaluate(IMAGE_PLATFORM | {"platform_machine": machine})


def test_every_entry_is_an_exact_version_that_any_index_can_serve() -> None:
    for requirement in locked_requirements():
        assert requirement.url is None
        [pin] = requirement.specifier
        assert pin.operator == "=="
        # A local version, such as torch's +cpu, would not suit both image targets.
        assert "+" not in pin.version


@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
def test_the_lock_satisfies_the_declared_dependencies(machine: str) -> None:
    versions = {}
    for requirement in locked_requirements():
        if applies(requirement, machine):
            [pin] = requirement.specifier
            versions[canonicalize_name(requirement.name)] = pin.version

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for dependency in map(Requirement, project["dependencies"]):
        if applies(dependency, machine):
            version = versions.get(canonicalize_name(dependency.name))
            assert version is not None, f"{dependency.name} is not locked: run `make lock`"
            assert dependency.specifier.contains(version), f"{dependency} is locked at {version}: run `make lock`"
