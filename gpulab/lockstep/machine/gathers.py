"""Which reads are gathers: those whose address the kernel works out from something that it has read."""

from collections.abc import Sequence

from gpulab.lockstep.machine.links import followed, uses_in
from gpulab.lockstep.machine.ptx import NAME, Instruction


def reads_data(instruction: Instruction) -> bool:
    """Shared and local memory count too, since an index may have passed through them."""
    return instruction.opcode.startswith(("ld", "atom.")) and not instruction.opcode.startswith("ld.param")


def mark_gathers(instructions: Sequence[Instruction]) -> None:
    links = uses_in(instructions, but=("cp.",))
    for handover in (each for each in instructions if each.opcode.startswith("st.param")):  # to or from a function
        for source in NAME.findall(handover.operands[1]):
            links[source] += NAME.findall(handover.operands[0])
    data = followed(NAME.findall(" ".join(each.operands[0] for each in instructions if reads_data(each))), links)
    for read in (each for each in instructions if each.opcode.startswith(("ld.", "cp.async.ca", "cp.async.cg"))):
        read.is_gather = not data.isdisjoint(NAME.findall(read.operands[1]))
