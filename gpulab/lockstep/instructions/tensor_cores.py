"""The tensor cores' matrix products: `mma.sync`, which a warp makes, and `wgmma`, which a group of four warps makes.

Each adds A times B to sums in float32. A warp has 16 rows of A and of the sums, and the shared axis is 32 bytes long.
Across a warp, one register is 8 rows of 4 words. A GPU runs a `wgmma` in the background, and lockstep at once.
"""

import re

import numpy as np

from gpulab.lockstep.instructions.arithmetic import Operation, opcodes
from gpulab.lockstep.instructions.operands import Operands, Read, Step, parts_of
from gpulab.lockstep.instructions.rounding import from_bfloat16
from gpulab.lockstep.instructions.shared_tiles import GROUP, tile_reader
from gpulab.lockstep.machine.ptx import Instruction
from gpulab.lockstep.machine.threads import WARP, Lanes

OF_A_WARP = re.compile(r"mma\.sync\.aligned\.m16n8k(?P<depth>\d+)\.row\.col\.f32\.(?P<kind>\w+)\.(?P=kind)\.f32")
OF_A_GROUP = re.compile(
    r"wgmma\.mma_async\.sync\.aligned\.m64n(?P<columns>\d+)k(?P<depth>\d+)\.f32\.(?P<kind>\w+)\.(?P=kind)"
)
WAITS = re.compile(r"wgmma\.(fence|commit_group|wait_group)\.sync\.aligned|fence\.proxy\.async\b.*")
DEPTHS = {"f16": 16, "bf16": 16, "tf32": 8}  # values in 32 bytes
TF32_BITS = np.uint32(0xFFFFE000)  # a tensor core ignores the last 13 bits of a float32


@opcodes(r"cvt\.rna\.tf32\.f32")
def to_tf32() -> Operation:
    """To the nearest, and a tie away from zero."""

    def convert(a: np.ndarray) -> np.ndarray:
        return np.where(np.isnan(a), 0x7FFFFFFF, a.view(np.uint32) + 0x1000) & TF32_BITS

    return Operation(convert, "b32", ["f32"])


def numbers_in(words: np.ndarray, kind: str) -> np.ndarray:
    """As float64, so that the order in which NumPy sums them hardly matters."""
    if kind == "tf32":
        return (words & TF32_BITS).view(np.float32).astype(np.float64)
    halves = from_bfloat16(words.view(np.uint16)) if kind == "bf16" else words.view(np.float16)
    return halves.astype(np.float64)


def registers_reader(operand: str, operands: Operands, kind: str) -> Read:
    """For `{%r1, %r2}`: a row for each register."""
    readers = [operands.reader(register, kind) for register in parts_of(operand)]
    return lambda lanes: np.array([lanes.each(read(lanes)) for read in readers])


def fragment_reader(operand: str, operands: Operands) -> Read:
    """For each warp, the rows of A or the columns of B, as 8 words each. The later registers hold the last 4 words."""
    read = registers_reader(operand, operands, "b32")

    def read_fragment(lanes: Lanes) -> np.ndarray:
        words = read(lanes).reshape(2, -1, lanes.warp_count, 8, 4)  # half of the words, eight rows, warp, row, word
        return words.transpose(2, 1, 3, 0, 4).reshape(lanes.warp_count, -1, 8)

    return read_fragment


def as_registers(products: np.ndarray) -> np.ndarray:
    """Four registers hold 16 x 8 sums: a lane has two neighbors in one row, and the two that are 8 rows below."""
    columns = products.shape[-1]
    pieces = products.reshape(-1, 2, 8, columns // 8, 4, 2)  # warp, eight rows, row, eight columns, pair, neighbor
    return pieces.transpose(3, 1, 5, 0, 2, 4).reshape(columns // 2, -1)


def check_teams(lanes: Lanes, size: int, instruction: Instruction) -> None:
    blocks, within = np.divmod(lanes.threads, lanes.wave.launch.grid.padded_block)
    teams = blocks * WARP + within // size  # a block has at most 32 warps
    if (short := np.bincount(teams)[teams] < size).any():
        fault = f"multiplies matrices without its whole {'warp' if size == WARP else 'group of four warps'}"
        raise RuntimeError(lanes.wave.report(lanes.threads[short.argmax()], fault, instruction.line))


def product(instruction: Instruction, operands: Operands, kind: str, team: int, readers: list[Read]) -> Step:
    """`readers` give the words of A's rows and of B's columns, and the sums so far."""
    read_a, read_b, read_sums = readers
    writers = [operands.writer(register, "f32") for register in parts_of(instruction.operands[0])]

    def step(lanes: Lanes) -> None:
        check_teams(lanes, team, instruction)
        a, b = numbers_in(read_a(lanes), kind), numbers_in(read_b(lanes), kind)
        products = a.reshape(len(b), -1, DEPTHS[kind]) @ b.swapaxes(1, 2)
        sums = (as_registers(products) + read_sums(lanes)).astype(np.float32, order="C")
        for write, values in zip(writers, sums, strict=True):
            write(lanes, values)
        lanes.wave.launch.meter.work.tensor_flops[kind] += 2 * products.size * DEPTHS[kind]

    return step


def product_of_a_warp(instruction: Instruction, operands: Operands, kind: str) -> Step:
    _, a, b, sums = instruction.operands
    readers = [fragment_reader(a, operands), fragment_reader(b, operands), registers_reader(sums, operands, "f32")]
    return product(instruction, operands, kind, WARP, readers)


def product_of_a_group(instruction: Instruction, operands: Operands, kind: str, columns: int) -> Step:
    """B is in shared memory, and A may be. In half precision, the last operands say which of those are transposed."""
    sums, a, b, keeps_sums, sign_of_a, sign_of_b, *transposed = instruction.operands
    if (sign_of_a, sign_of_b) != ("1", "1"):
        raise NotImplementedError("with a negated matrix")
    if a.startswith("{"):
        read_a = fragment_reader(a, operands)
    else:
        read_a = tile_reader(a, operands, 64, transposed[:1] == ["1"], instruction.line)
    read_b = tile_reader(b, operands, columns, transposed[-1:] == ["1"], instruction.line)
    read_sums, read_keeps = registers_reader(sums, operands, "f32"), operands.reader(keeps_sums, "pred")

    def read_kept_sums(lanes: Lanes) -> np.ndarray:
        return np.where(read_keeps(lanes), read_sums(lanes), 0)

    return product(instruction, operands, kind, GROUP, [read_a, read_b, read_kept_sums])


def tensor_core_step(instruction: Instruction, operands: Operands) -> Step | None:
    if WAITS.fullmatch(instruction.opcode):
        return lambda lanes: None
    match = OF_A_WARP.fullmatch(instruction.opcode) or OF_A_GROUP.fullmatch(instruction.opcode)
    if match is None or DEPTHS.get(match["kind"]) != int(match["depth"]):
        return None
    if match.re is OF_A_WARP:
        return product_of_a_warp(instruction, operands, match["kind"])
    return product_of_a_group(instruction, operands, match["kind"], int(match["columns"]))
