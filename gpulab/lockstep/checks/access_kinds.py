"""The kinds of access to memory, and which of them clash when two threads make them in no set order."""

from typing import Literal

from gpulab.lockstep.machine.source_lines import SourceLine

Kind = Literal["write", "read", "atomic", "atomic read"]
CLASHES: dict[Kind, tuple[Kind, ...]] = {
    "write": ("write", "read", "atomic", "atomic read"),
    "read": ("write", "atomic"),
    "atomic": ("write", "read"),
    "atomic read": ("write",),
}


class Access:
    """What an instruction does to memory. Its `verb` is "reads", "writes" or "atomically updates"."""

    def __init__(self, verb: str, line: SourceLine, opcode: str = "", is_gather: bool = False) -> None:
        self.verb, self.line, self.is_gather = verb, line, is_gather
        words = set(opcode.split("."))
        self.kind: Kind = "atomic"
        if verb == "reads":
            self.kind = "atomic read" if words & {"volatile", "relaxed", "acquire"} else "read"
        elif verb == "writes" and not words & {"relaxed", "release"}:  # `volatile` does not make `*p += 1` safe
            self.kind = "write"
        # For handovers.py:
        self.acquires = self.kind == "atomic read" or "atom" in words
        self.may_release = self.kind == "atomic"
        self.has_fence = bool(words & {"release", "acq_rel"})
        self.whole_gpu = "cta" not in words
        self.may_lock = bool(words & {"cas", "exch", "inc", "volatile", "acquire"})  # for the advice in a report
