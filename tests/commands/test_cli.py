import argparse
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import time
import tomllib
import urllib.request
import venv
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement
from tqdm import tqdm

import gpulab
from gpulab.commands import cli, export
from gpulab.commands.cli import main
from gpulab.commands.doctor import warp_driver_advice
from gpulab.workbook import sweep
from gpulab.workbook.measure import timing
from gpulab.workbook.measure.machine import pick_device
from tests.helpers import ROOT, run_python

COMMANDS = ("lab", "doctor", "export", "bench", "data")
START_THE_SCRIPT = """
import contextlib, sys, gpulab_command
with contextlib.redirect_stderr(sys.stdout):
    try:
        gpulab_command.main()
    except SystemExit as end:
        print("exit", end.code, "with", sorted({"gpulab", "numpy", "torch", "warp"} & sys.modules.keys()))
"""


@pytest.mark.parametrize(
    "arguments, code, words",
    [
        ("--version", 0, f"gpulab {gpulab.__version__}\n"),
        ("--help", 0, "usage: gpulab [-h] [--version]"),
        *[(f"{command} --help", 0, f"usage: gpulab {command}") for command in COMMANDS],
        ("", 2, "required: command"),
        ("export nothing", 2, "invalid choice"),
        ("bench all --repeats 0", 2, "--repeats: must be a whole number of at least 1"),
        ("bench all --repeats many", 2, "--repeats: must be a whole number of at least 1"),
        *[(f"bench all --device {name}", 2, "such as cuda:1") for name in ("gpu", "mps", "cuda:", "cuda:-1")],
    ],
)
def test_help_and_usage_errors_load_no_library(arguments, code, words):
    printed = run_python(START_THE_SCRIPT, *arguments.split(), PYTHONPATH=None)  # a pretended GPU would load torch
    assert words in printed and printed.endswith(f"exit {code} with []\n")


def test_every_option_has_help(monkeypatch):
    helps, add = [], argparse.ArgumentParser.add_argument

    def add_and_record(parser, *names, **options):
        helps.append(options.get("help"))
        return add(parser, *names, **options)

    monkeypatch.setattr(argparse.ArgumentParser, "add_argument", add_and_record)
    cli.make_parser()
    assert len(helps) > len(COMMANDS) and all(helps)


def test_the_parser_offers_every_layer_that_can_be_exported():
    assert set(cli.LAYERS) == set(export.LAYERS)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_only_a_terminal_gets_a_progress_bar(monkeypatch, capsys, is_terminal):
    """A notebook shows stderr on pink, and keeps the box when the bar is wiped."""
    monkeypatch.setattr(timing, "tqdm", lambda sizes, **options: tqdm(sizes, **options | {"delay": 0}))
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    sweep(lambda size: {"nothing": lambda: None}, [1, 2])
    assert bool(capsys.readouterr().err) == is_terminal


def test_doctor(capsys):
    assert main(["doctor"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.startswith("works") for line in lines[:2]] == [torch.cuda.is_available(), True]
    assert "R580 or newer, found 550.54.15. Upgrade the driver, or install a +cu12" in warp_driver_advice(
        (13, 4), "550.54.15"
    )
    assert warp_driver_advice((12, 8), "550.54.15") is None and warp_driver_advice((13, 4), "580.65") is None


def test_a_required_gpu_is_never_skipped(monkeypatch):
    monkeypatch.setenv("GPULAB_REQUIRE_GPU", "1")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(RuntimeError, match="GPULAB_REQUIRE_GPU"):
        pick_device()
    command = [sys.executable, "-m", "pytest", "tests/layers/ball_query/test_ball_query.py::test_side_stream"]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True
    )
    assert done.returncode == 1 and "needs a CUDA device" in done.stdout


def test_a_lesson_runs_from_an_installed_wheel(tmp_path):
    """A new environment gets the wheel, and borrows only the libraries from this one."""

    def run(*command):
        done = subprocess.run(
            command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": ""}, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", ROOT)
    venv.create(tmp_path / "env", symlinks=True)
    python = tmp_path / "env/bin/python"
    packages = Path(run(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))").strip())
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", *tmp_path.glob("*.whl"))
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    assert str(packages) in run(python, "-c", "import gpulab; print(gpulab.__file__)")
    assert run(tmp_path / "env/bin/gpulab", "--version") == f"gpulab {gpulab.__version__}\n"
    assert "MIT License" in run(tmp_path / "env/bin/gpulab", "export", "layer_norm")
    run(tmp_path / "env/bin/gpulab", "lab", "copy", "--no-open")
    assert list((tmp_path / "copy/data/results").glob("*.json"))
    run(python, "-m", "pytest", "--nbval-lax", "--nbval-current-env", "copy/notebooks/00_start_here.ipynb")


def test_the_first_lesson_runs_in_jupyterlab(tmp_path):
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    if not chromium:
        pytest.skip("needs chromium on the PATH")
    from playwright.sync_api import expect, sync_playwright

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = (
        f"--no-browser --ip 127.0.0.1 --port {port} --IdentityProvider.token=test --LabApp.expose_app_in_browser=True"
    )
    offline = "--LabApp.news_url=None --LabApp.extension_manager=readonly"
    offline += " --LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"
    private = {f"JUPYTER{name}_DIR": str(tmp_path / name) for name in ("_CONFIG", "_DATA", "_RUNTIME")}
    command = [sys.executable, "-m", "gpulab", "lab", tmp_path / "copy", "--", *flags.split(), *offline.split()]
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | private) as server, sync_playwright() as playwright:
        try:
            for _ in range(240):
                try:
                    urllib.request.urlopen(f"http://127.0.0.1:{port}/api", timeout=5).close()
                    break
                except OSError:
                    time.sleep(0.5)
            browser = playwright.chromium.launch(
                executable_path=chromium, args=["--disable-background-networking", "--disable-quic"]
            )
            page = browser.new_page(viewport={"width": 1200, "height": 9000})
            page.goto(f"http://127.0.0.1:{port}/?token=test")
            expect.set_options(timeout=240_000)
            expect(page.get_by_text("Python 3 (ipykernel) | Idle")).to_be_visible()
            page.evaluate("jupyterapp.commands.execute('notebook:clear-all-cell-outputs')")
            expect(page.locator(".jp-OutputArea-output")).to_have_count(0)
            page.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")
            expect(page.get_by_text("Results read back by the host")).to_be_visible()
            assert page.locator(".jp-RenderedImage img").count() == 2 and page.locator("mjx-container").count() > 0
            assert page.locator("[data-mime-type='application/vnd.jupyter.stderr'], mjx-merror").count() == 0

            page.evaluate("void jupyterapp.commands.execute('terminal:create-new')")
            expect(page.locator(".xterm-helper-textarea")).to_be_focused()
            page.keyboard.type("command -v gpulab > draft && mv draft found\n")
            found = tmp_path / "copy/found"
            for _ in range(240):
                if found.exists():
                    break
                time.sleep(0.5)
            assert found.read_text().strip().endswith("gpulab")
        finally:
            server.terminate()


def test_the_workbook_asks_for_nothing_newer_than_colab_has():
    colab = {"torch": "2.11.0", "triton": "3.6.0", "ipywidgets": "7.7.1", "psutil": "5.9.5"}  # August 2026
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needs = map(Requirement, project["dependencies"] + project["optional-dependencies"]["workbook"])
    assert {need.name for need in needs if need.name in colab and colab[need.name] in need.specifier} == colab.keys()
