"""One page on what passed, what failed and what was skipped."""

import collections
import textwrap
from typing import Any

from gpulab.workbook.measure.report import Table
from tools.gpu_report.steps import Step

STATUSES = ("passed", "failed", "skipped")
MOST_LINES = 12  # in each list
WIDTH = 240


def listed(title: str, lines: list[str]) -> list[str]:
    shown = [f"  {textwrap.shorten(line, WIDTH, placeholder=' ...')}" for line in lines[:MOST_LINES]]
    if len(lines) > MOST_LINES:
        shown.append(f"  and {len(lines) - MOST_LINES} more, in the files that end in .outcomes.json")
    return ["", title, *shown] if lines else []


def summary(machine: dict[str, Any], stages: dict[str, list[Step]]) -> str:
    rows, failures, unfinished = [], [], []
    skips: collections.Counter[str] = collections.Counter()
    for stage, steps in stages.items():
        outcomes = [outcome for step in steps for outcome in step.outcomes() or []]
        left = [step.name for step in steps if step.outcomes() is None]
        counts = collections.Counter(outcome.status for outcome in outcomes)
        rows.append([stage, *(counts[status] for status in STATUSES), f"{len(steps) - len(left)} of {len(steps)}"])
        skips.update(f"{stage}: {outcome.reason}" for outcome in outcomes if outcome.status == "skipped")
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
        str(Table(["stage", *STATUSES, "steps finished"], rows)),
        *listed("Failed (each step has a .log file in its stage's folder)", failures),
        *listed("Skipped", [f"{count} in {reason}" for reason, count in skips.most_common()]),
        *listed("Not finished (run the same command again to go on)", unfinished),
    ]
    return "\n".join(lines) + "\n"
