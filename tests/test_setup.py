"""The lock, and the settings that the tests themselves run with."""

import os
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.helpers import ROOT

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
LOCK = [Requirement(line) for line in (ROOT / "constraints.txt").read_text().splitlines() if not line.startswith("#")]


def for_machine(requirements, python, platform, processor):
    machine = {
        "python_version": python,
        "python_full_version": f"{python}.9",
        "sys_platform": platform,
        "platform_machine": processor,
    }
    return [need for need in requirements if need.marker is None or need.marker.evaluate(machine)]


@pytest.mark.parametrize("python", ["3.11", "3.12", "3.13"])
@pytest.mark.parametrize("platform, processor", [("linux", "x86_64"), ("linux", "aarch64"), ("darwin", "arm64")])
def test_the_lock_has_one_fitting_version_of_every_dependency(python, platform, processor):
    """If this fails, run `make lock`."""
    project, extras = PYPROJECT["project"], PYPROJECT["project"]["optional-dependencies"]
    lists = [project["dependencies"], extras["workbook"], extras["test"]]
    lists += PYPROJECT["dependency-groups"].values()
    needs = [Requirement(text) for texts in lists for text in texts if not text.startswith("gpulab[")]
    pins = for_machine(LOCK, python, platform, processor)
    for need in for_machine(needs, python, platform, processor):
        versions = [str(pin.specifier).removeprefix("==") for pin in pins if pin.name == canonicalize_name(need.name)]
        assert len(versions) == 1 and versions[0] in need.specifier, f"{need} is locked at {versions}"


@pytest.mark.skipif(sys.platform != "linux", reason="reads the settings of GNU's OpenMP")
def test_torchs_idle_threads_do_not_spin():
    environment = os.environ | {"OMP_DISPLAY_ENV": "verbose"}
    environment.pop("OMP_WAIT_POLICY", None)
    command = [sys.executable, "-c", "import conftest"]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=True)
    assert "GOMP_SPINCOUNT = '0'" in done.stderr
