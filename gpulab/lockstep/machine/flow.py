"""Cut a kernel into stretches without branches, in an order in which a warp's lanes meet again.

Lanes that disagree at a branch go separate ways. Those at the earliest stretch always run first, so the others
wait where the ways join. For that, each loop must be one run of stretches that ends in its only way back.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import networkx as nx

from gpulab.lockstep.machine.ptx import Instruction

EXIT = -1
JUMPS = ("bra", "bra.uni", "ret", "exit")


@dataclass
class Stretch:
    instructions: list[Instruction] = field(default_factory=list)
    condition: str = ""  # the predicate that decides between the two ways on, if there are two
    if_true: int = EXIT
    otherwise: int = EXIT


def waits_for_others(instruction: Instruction) -> bool:
    if instruction.opcode.startswith(("ldmatrix.", "stmatrix.", "mma.", "wgmma.")):  # a warp must already be whole
        return False
    return instruction.opcode.startswith(("bar.", "barrier.")) or ".sync" in instruction.opcode


def cut(instructions: list[Instruction]) -> list[Stretch]:
    """A stretch starts at each label, after each jump, and at each instruction where threads wait."""
    stretches, labels = [Stretch()], {}
    for instruction in instructions:
        if instruction.opcode == "label" or waits_for_others(instruction):
            stretches.append(Stretch())
        if instruction.opcode == "label":
            labels[instruction.operands[0]] = len(stretches) - 1
            continue
        stretches[-1].instructions.append(instruction)
        if instruction.opcode in JUMPS:
            stretches.append(Stretch())
    for number, stretch in enumerate(stretches):
        stretch.if_true = stretch.otherwise = number + 1 if number + 1 < len(stretches) else EXIT
        if stretch.instructions and (last := stretch.instructions[-1]).opcode in JUMPS:
            stretch.condition, stretch.if_true = last.guard, labels[last.operands[0]] if last.operands else EXIT
            if not last.guard:
                stretch.otherwise = stretch.if_true
    return stretches


def in_lockstep_order(instructions: list[Instruction]) -> list[Stretch]:
    stretches = cut(instructions)
    graph = nx.DiGraph()
    for number, stretch in enumerate(stretches):
        graph.add_edges_from([(number, stretch.if_true), (number, stretch.otherwise)])
    steps_from_start = nx.shortest_path_length(graph, 0)

    def close_loop(loop: nx.DiGraph, head: int) -> int:
        """Send every way back to the head through one new, empty stretch."""
        stretches.append(Stretch(if_true=head, otherwise=head))
        for number in list(loop.predecessors(head)):
            loop.remove_edge(number, head)
            if stretches[number].if_true == head:
                stretches[number].if_true = len(stretches) - 1
            if stretches[number].otherwise == head:
                stretches[number].otherwise = len(stretches) - 1
        return len(stretches) - 1

    def ordered(part: nx.DiGraph) -> Iterator[int]:
        loops = nx.condensation(part)  # a node for each loop, and for each stretch outside the loops
        members = nx.get_node_attributes(loops, "members")
        for node in nx.lexicographical_topological_sort(loops, key=lambda node: min(members[node])):
            loop, head = part.subgraph(members[node]).copy(), min(members[node], key=steps_from_start.__getitem__)
            if loop.number_of_edges() == 0:
                yield head
            else:
                way_back = close_loop(loop, head)
                yield from ordered(loop)
                yield way_back

    order = list(ordered(graph.subgraph(steps_from_start.keys() - {EXIT})))
    position = {number: place for place, number in enumerate(order)} | {EXIT: EXIT}
    for stretch in (stretches[number] for number in order):
        stretch.if_true, stretch.otherwise = position[stretch.if_true], position[stretch.otherwise]
    return [stretches[number] for number in order]
