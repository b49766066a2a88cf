"""Find the line of Python that each PTX instruction came from.

The compiler marks instructions with `.loc`. One from Warp's headers also says where it was inlined, and so
on outwards, until a line of Python is reached. But the compiler spells out each such chain only once. When it
copies code, as in unrolling a loop, the copy names only a place in a header, which many lines of Python share.
A copy then takes the line of the earlier instruction whose neighbors look the most like its own.
"""

import codecs
import collections
import linecache
import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

Place = tuple[int, ...]  # file, line, column
REGISTER = re.compile(r"%\w+")
NEIGHBORS = np.arange(-24, 25)
WEIGHTS = 1 / (4 + np.abs(NEIGHBORS))  # near neighbors say more


class SourceLine(NamedTuple):
    file: str
    number: int

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.number).strip()

    @property
    def label(self) -> str:
        where = os.path.basename(self.file) if os.path.exists(self.file) else "its cell"
        return f"line {self.number} of {where}"

    def __str__(self) -> str:
        return f"{self.label}: {self.text}"

    @property
    def short_label(self) -> str:
        return f"{os.path.basename(self.file)}:{self.number}" if os.path.exists(self.file) else str(self.number)


class Location(NamedTuple):
    place: Place
    inlined_at: Place | None

    @classmethod
    def read(cls, directive: str) -> "Location":
        own, *caller = (tuple(map(int, numbers)) for numbers in re.findall(r"\s(\d+) (\d+) (\d+)", directive))
        return cls(own, caller[0] if caller else None)


def python_files(text: str) -> dict[int, str]:
    files = re.findall(r'^\s*\.file\s+(\d+) "(.*)"', text, re.MULTILINE)
    return {
        int(number): os.fsdecode(codecs.escape_decode(path)[0])
        for number, path in files
        if not path.endswith((".h", ".hpp", ".cu", ".cuh"))
    }


def assign_lines(instructions: Sequence[Any], files: dict[int, str], first_line: SourceLine) -> None:
    """Set each instruction's `line`: the innermost line of Python, or `first_line` until there is one."""
    numbering: dict[object, int] = {}
    looks, location = [], None
    for instruction in instructions:
        location = instruction.locations[-1] if instruction.locations else location
        looks.append(numbering.setdefault((location, instruction.opcode), len(numbering)))
    surroundings = np.lib.stride_tricks.sliding_window_view(np.pad(looks, NEIGHBORS[-1]), len(NEIGHBORS))

    latest: dict[Place, SourceLine] = {}  # the line that each place in a header last belonged to
    earlier: dict[Place, list[int]] = collections.defaultdict(list)  # the instructions so far inlined at each place
    line = first_line
    for number, instruction in enumerate(instructions):
        for place, caller in instruction.locations:
            if place[0] in files:
                line = SourceLine(files[place[0]], place[1]) if place[1] else line
            elif caller is not None and caller[0] in files:
                line = SourceLine(files[caller[0]], caller[1]) if caller[1] else line
            elif caller is None:
                continue
            elif len(instruction.locations) == 1 and (candidates := earlier[caller]):
                likeness = (surroundings[candidates] == surroundings[number]) @ WEIGHTS
                line = instructions[candidates[::-1][likeness[::-1].argmax()]].line
            else:
                line = latest.get(caller, line)
            latest[place] = line
        instruction.line = line
        for _, caller in instruction.locations:
            if caller is not None:
                earlier[caller].append(number)
    follow_moved_code(instructions)


def follow_moved_code(instructions: Sequence[Any]) -> None:
    """What the compiler has moved, as out of a loop, is marked with line 0, or not at all. It takes the line of
    the first instruction that uses its result."""
    moved, was_moved, after_a_load = [], False, False
    for instruction in instructions:
        is_load = instruction.opcode.startswith("ld.global")
        if instruction.locations:
            was_moved = instruction.locations[-1].place[1] == 0
        elif is_load and not after_a_load:  # a load in its own place always has a mark
            was_moved = True
        moved.append(was_moved)
        after_a_load = is_load

    first_use: dict[str, SourceLine] = {}
    for instruction, was_moved in zip(reversed(instructions), reversed(moved), strict=True):
        results, *inputs = [REGISTER.findall(operand) for operand in instruction.operands] or [[]]
        if instruction.opcode.startswith(("st.", "red.")):
            results, inputs = [], [results, *inputs]
        if was_moved:
            instruction.line = next((first_use[name] for name in results if name in first_use), instruction.line)
        first_use |= {name: instruction.line for names in inputs for name in names}
