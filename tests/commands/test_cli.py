import hashlib
import os
import re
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

from gpulab import bundle
from gpulab.commands.cli import main
from gpulab.commands.doctor import warp_driver_advice
from gpulab.workbook import recorded, sweep
from gpulab.workbook.measure import timing
from gpulab.workbook.measure.machine import pick_device
from tests.helpers import ROOT


def test_lab_never_overwrites_a_readers_edits(tmp_path, capsys):
    assert main(["lab", str(tmp_path), "--no-open"]) == 0
    edited, deleted = tmp_path / "notebooks/03_ball_query.ipynb", tmp_path / "docs/api.md"
    edited.write_text("mine")
    deleted.unlink()
    assert main(["lab", str(tmp_path), "--no-open"]) == 0
    assert edited.read_text() == "mine" and deleted.exists() and f"Kept your {edited}" in capsys.readouterr().out


OLD_FILES = {
    "notebooks/00_start_here.ipynb": "Next: [1. Ball query](01_ball_query.ipynb).",
    "notebooks/01_ball_query.ipynb": "an old lesson",
    "notebooks/02_neighbor_list.ipynb": "another old lesson",
    "docs/api.md": "an old page",
    "docs/benchmarks.md": "another old page",
}


@pytest.fixture
def old_folder(tmp_path, monkeypatch):
    """A folder with 0.1.0's names, and a list of checksums that fits it."""
    folder, checksums = tmp_path / "book", tmp_path / "checksums"
    for name, text in OLD_FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    rows = [f"{hashlib.sha256(text.encode()).hexdigest()}  {name}\n" for name, text in OLD_FILES.items()]
    checksums.write_text("".join(rows))
    monkeypatch.setattr(bundle, "OLD_CHECKSUMS", checksums)
    return folder


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def listed_under(words, folder, report):
    section = re.search(rf"{words}.*:\n((?:  .*\n)+)", report)[1]
    return [Path(line.strip()).relative_to(folder).as_posix() for line in section.splitlines()]


def test_lab_brings_an_old_folder_up_to_date(old_folder, capsys):
    mine = {"notebooks/01_ball_query.ipynb": b"solved", "docs/api.md": b"notes", "data/results/mine.json": b"{}"}
    (old_folder / "data/results").mkdir(parents=True)
    for name, content in mine.items():
        (old_folder / name).write_bytes(content)
    assert main(["lab", str(old_folder), "--no-open"]) == 0

    after, report = contents(old_folder), capsys.readouterr().out
    lessons = {f"notebooks/{path.name}": path.read_bytes() for path in ROOT.glob("notebooks/*.ipynb")}
    assert (mine | lessons).items() <= after.items()
    assert after["docs/benchmarks.md"] == (ROOT / "docs/benchmarks.md").read_bytes()
    assert after["notebooks/02_neighbor_list.ipynb"] == b"another old lesson"
    assert listed_under("up to date", old_folder, report) == ["docs/benchmarks.md", "notebooks/00_start_here.ipynb"]
    assert listed_under("your edits", old_folder, report) == ["docs/api.md", "notebooks/01_ball_query.ipynb"]
    assert listed_under("no longer used", old_folder, report) == ["notebooks/02_neighbor_list.ipynb"]
    assert main(["lab", str(old_folder), "--no-open"]) == 0 and contents(old_folder) == after


@pytest.mark.parametrize("edited", [OLD_FILES["notebooks/00_start_here.ipynb"] + " and outputs", "all rewritten"])
def test_the_new_start_lesson_goes_beside_an_edited_old_one(old_folder, edited):
    old_start = old_folder / "notebooks/00_start_here.ipynb"
    old_start.write_text(edited)
    new_start = old_folder / bundle.copy_workbook(old_folder).start
    assert new_start.read_bytes() == (ROOT / "notebooks/00_start_here.ipynb").read_bytes()
    new_start.write_text("edited in its turn")
    assert old_folder / bundle.copy_workbook(old_folder).start == new_start
    assert (old_start.read_text(), new_start.read_text()) == (edited, "edited in its turn")


def test_an_edited_start_lesson_of_this_release_stays_the_start(tmp_path):
    start = tmp_path / bundle.copy_workbook(tmp_path).start
    start.write_bytes(start.read_bytes() + b" ")
    again = bundle.copy_workbook(tmp_path)
    assert tmp_path / again.start == start and not again.added and not again.old_edited


def test_lab_leaves_a_link_to_an_old_file_alone(old_folder, tmp_path):
    link, elsewhere = old_folder / "docs/api.md", tmp_path / "api.md"
    link.rename(elsewhere)
    link.symlink_to(elsewhere)
    bundle.copy_workbook(old_folder)
    assert link.is_symlink() and elsewhere.read_text() == "an old page"


def test_lab_changes_nothing_in_a_checkout(old_folder):
    (old_folder / "gpulab").mkdir()
    (old_folder / "gpulab/bundle.py").touch()
    before = contents(old_folder)
    assert main(["lab", str(old_folder), "--no-open"]) == 0 and contents(old_folder) == before


def test_the_checksums_cover_the_released_lessons():
    lessons = [name.stem for name in bundle.old_checksums() if name.suffix == ".ipynb"]
    assert (len(lessons), lessons[0], lessons[-1]) == (7, "00_start_here", "06_scaling_out")


@pytest.mark.parametrize("terminal", [".", "notebooks"])
def test_bench_saves_where_the_lessons_look(tmp_path, monkeypatch, terminal):
    bundle.copy_workbook(tmp_path)
    before = len(recorded("layer_norm", tmp_path / "data/results"))
    monkeypatch.chdir(tmp_path / terminal)
    small = ["--only", "1,000 x 128, float32", "--repeats", "1"]
    assert main(["bench", "layer_norm", *small, "--output", "data/results/mine.json"]) == 0
    monkeypatch.chdir(tmp_path / "notebooks")
    assert len(recorded("layer_norm")) == before + 1


def test_other_outputs_are_saved_where_they_say(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert bundle.place_of_result(Path("data/results/mine.json")) == Path("data/results/mine.json")
    bundle.copy_workbook(tmp_path)
    monkeypatch.chdir(tmp_path / "notebooks")
    assert bundle.place_of_result(Path("mine.json")) == Path("mine.json")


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
    command = [sys.executable, "-m", "pytest", "tests/layers/test_ball_query.py::test_side_stream"]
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
