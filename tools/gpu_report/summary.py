"""One page on what passed, what failed and what was skipped."""

import collections
import textwrap
from typing import Any

from gpulab.lockstep.tables import Table
from tools.gpu_report.steps import Step

STATUSES = ("passed", "failed", "skipped")
MOST_LINES = 12  # in each list
UNITS = "It counts back ends, test cases, contenders on a workload, and lessons. The times are in results.json."


def listed(title: str, lines: list[str]) -> list[str]:
    layout = {"initial_indent": "  ", "subsequent_indent": "      ", "break_on_hyphens": False, "max_lines": 4}
    shown = [textwrap.fill(line, 120, **layout) for line in lines[:MOST_LINES]]
    if len(lines) > MOST_LINES:
        shown.append(f"  and {len(lines) - MOST_LINES} more, in the files that end in .outcomes.json")
    return ["", title, *shown] if lines else []


def counted(by_stage: collections.Counter[str]) -> str:
    return ", ".join(f"{count} in {stage}" for stage, count in by_stage.items())


def summary(machine: dict[str, Any], stages: dict[str, list[Step]]) -> str:
    rows, failures, unfinished = [], [], []
    skips: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)  # by reason, then stage
    for stage, steps in stages.items():
        outcomes = [outcome for step in steps for outcome in step.outcomes() or []]
        left = [step.name for step in steps if step.outcomes() is None]
        counts = collections.Counter(outcome.status for outcome in outcomes)
        rows.append([stage, *(counts[status] for status in STATUSES), f"{len(steps) - len(left)} of {len(steps)}"])
        for outcome in outcomes:
            if outcome.status == "skipped":
                skips[outcome.reason][stage] += 1
        unfinished += [f"{stage}: {', '.join(left)}"] if left else []
        for step in steps:  # a line for each, so that one step cannot crowd out the others
            if failed := [outcome for outcome in step.outcomes() or [] if outcome.status == "failed"]:
                others = f" and {len(failed) - 1} more" if len(failed) > 1 else ""
                failures.append(f"{stage}: {failed[0].name}{others}: {failed[0].reason}")
    versions = machine["versions"]
    lines = [
        f"gpulab {versions['gpulab']}, commit {machine['commit']}, {machine['date']}",
        f"GPU: {machine['hardware']}, driver {machine['driver'] or 'unknown'}, torch {versions['torch']}",
        f"Host: {machine['host']}",
        "",
        str(Table(["stage", *STATUSES, "steps finished"], rows, UNITS)),
        *listed("Failed (each step has a .log file in its stage's folder)", failures),
        *listed("Skipped", [f"{counted(by_stage)}: {reason}" for reason, by_stage in skips.items()]),
        *listed("Not finished (`make gpu-report` goes on with all of these)", unfinished),
    ]
    return "\n".join(lines) + "\n"
