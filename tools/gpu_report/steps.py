"""A report is made of steps. Each runs in a process of its own, so that a crash or a hang ends only that step."""

import contextlib
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from gpulab.workbook.measure.results import Results, load_results

ROOT = Path(__file__).parents[2]
STAGE_SECONDS = 540


class Outcome(NamedTuple):
    name: str
    status: str  # "passed", "failed" or "skipped"
    reason: str = ""


class Step(NamedTuple):
    folder: Path
    stage: str
    name: str  # of a test file, a benchmark or a lesson

    def file(self, ending: str) -> Path:
        return self.folder / self.stage / (self.name.removeprefix("tests/").replace("/", "-") + ending)

    def outcomes(self) -> list[Outcome] | None:
        """None until the step has run to its end, and again if its record is lost or damaged."""
        try:
            outcomes = [Outcome(*row) for row in json.loads(self.file(".outcomes.json").read_bytes())]
        except (FileNotFoundError, ValueError, TypeError):
            return None
        has_times = self.stage == "benchmarks" and any(outcome.status == "passed" for outcome in outcomes)
        return None if has_times and self.results() is None else outcomes

    def results(self) -> Results | None:
        """The times that a benchmark has saved."""
        try:
            return load_results(self.file(".json"))
        except (FileNotFoundError, ValueError):
            return None

    def finish(self, outcomes: list[Outcome]) -> None:
        self.file(".outcomes.json").write_text(json.dumps(outcomes, indent=1))

    def has_failed(self) -> bool:
        return any(outcome.status == "failed" for outcome in self.outcomes() or [])

    def command(self) -> list[str]:
        return [sys.executable, "-u", "-m", "tools.gpu_report.worker", str(self.folder), self.stage, self.name]


def end_with_its_children(process: psutil.Popen) -> None:
    """A lesson's kernel would otherwise go on holding the GPU's memory."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for member in [*process.children(recursive=True), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


class Stage:
    """Runs steps until its time is up. What it does not finish is left for the next call."""

    def __init__(self) -> None:
        self.deadline = time.monotonic() + STAGE_SECONDS

    def stop(self) -> None:
        self.deadline = 0

    def run(self, step: Step) -> None:
        """In a spare folder, so that an attempt which is cut short does not replace a finished one."""
        start = time.monotonic()
        if start >= self.deadline:
            return
        with tempfile.TemporaryDirectory(prefix="running-", dir=step.folder) as spare:
            attempt = step._replace(folder=Path(spare))
            self.attempt(attempt)
            verdict = "cut short" if attempt.outcomes() is None else "FAILED" if attempt.has_failed() else "ok"
            if attempt.outcomes() is not None or step.outcomes() is None:
                shutil.copytree(attempt.folder / step.stage, step.folder / step.stage, dirs_exist_ok=True)
        print(f"{step.stage:<11}{step.name:<50}{time.monotonic() - start:4.0f} s  {verdict}", flush=True)

    def attempt(self, step: Step) -> None:
        start = time.monotonic()
        step.file("").parent.mkdir()
        with step.file(".log").open("wb") as log:
            # In a session of its own, Ctrl-C does not reach it, and so is not recorded as its failure.
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            process = psutil.Popen(step.command(), cwd=ROOT, start_new_session=True, **streams)
            while (exit_code := process.poll()) is None and time.monotonic() < self.deadline:
                time.sleep(0.1)
            end_with_its_children(process)
        seconds = time.monotonic() - start
        if step.outcomes() is None and exit_code is not None:
            last_line = step.file(".log").read_text(errors="replace").strip().rpartition("\n")[2]
            step.finish([Outcome(step.name, "failed", f"its process ended with code {exit_code}: {last_line}")])
        elif step.outcomes() is None and seconds > 0.95 * STAGE_SECONDS:  # another call would get no further
            step.finish([Outcome(step.name, "failed", f"it did not end within {seconds:.0f} s")])
