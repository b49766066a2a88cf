"""How `wgmma` finds a matrix in shared memory, from the 64 bits of a *descriptor*.

The matrix is made of *cores*, each 8 pieces of 16 bytes. It is two cores deep along the axis that is summed over.
A *swizzle* permutes the pieces within lines of 32, 64 or 128 bytes, so that a core lies in all 32 banks.
"""

import numpy as np

from gpulab.lockstep.checks.access_kinds import Access
from gpulab.lockstep.instructions.accesses import reach
from gpulab.lockstep.instructions.operands import Operands, Read
from gpulab.lockstep.machine.memory import SHARED_SPACING, SHARED_WINDOW
from gpulab.lockstep.machine.source_lines import SourceLine
from gpulab.lockstep.machine.threads import WARP, Lanes

GROUP = 4 * WARP  # the threads that make one product
PIECE, WORD = 16, np.dtype(np.uint32)
LINE_BYTES = np.array([0, 128, 64, 32])  # by a descriptor's last two bits. The first, no swizzle, is refused.
BASE_OFFSET = 7 << 49  # for a swizzle that starts in the middle of its pattern


def piece_offsets(descriptors: np.ndarray, rows: int, transposed: bool) -> np.ndarray:
    """For each descriptor, where each piece starts, core after core."""
    descriptors = descriptors[:, None]
    start, leading, stride = (PIECE * (descriptors >> shift & 0x3FFF) for shift in (0, 16, 32))
    line = LINE_BYTES[descriptors >> 62 & 3]
    pieces_a_line = line // PIECE
    across, deep, piece = np.indices((rows // 8, 2, 8)).reshape(3, -1)
    if transposed:
        core = across // pieces_a_line * leading + across % pieces_a_line * PIECE + deep * stride
    else:
        core = across * stride + deep * PIECE
    offsets = start + core + piece * line
    return offsets ^ (offsets // 128 % pieces_a_line * PIECE)


def read_pieces(lanes: Lanes, addresses: np.ndarray, access: Access) -> np.ndarray:
    """As if each group's threads took a piece each, in rounds. So it is checked and counted as any other load."""
    rounds = []
    for first in range(0, addresses.shape[1], GROUP):
        wanted = addresses[:, first : first + GROUP]
        takers = Lanes(lanes.wave, lanes.threads.reshape(-1, GROUP)[:, : wanted.shape[1]].ravel())
        words = np.empty((wanted.size, 4), WORD)
        for memory, index, chosen in reach(takers, wanted.ravel(), WORD, 4, access):
            words[chosen] = memory.reshape(-1, 4).take(index // 4, axis=0)
        rounds.append(words.reshape(*wanted.shape, 4))
    return np.concatenate(rounds, axis=1)


def tile_reader(operand: str, operands: Operands, rows: int, transposed: bool, line: SourceLine) -> Read:
    """For each group, so many rows of A or columns of B, as 8 words each."""
    # A descriptor holds only an address's last 18 bits, which do not tell lockstep's shared variables apart.
    if sum(address < SHARED_WINDOW for address in operands.addresses.values()) != 1:
        raise NotImplementedError("in a kernel with several arrays in shared memory, or none")
    read_descriptor, access = operands.reader(operand, "s64"), Access("reads", line)

    def read_tile(lanes: Lanes) -> np.ndarray:
        descriptors = lanes.each(read_descriptor(lanes))[::GROUP]
        if (unknown := (descriptors >> 62 == 0) | (descriptors & BASE_OFFSET != 0)).any():
            fault = "gives `wgmma` a matrix with no swizzle, or with a base offset. Lockstep knows neither."
            raise NotImplementedError(lanes.wave.report(lanes.threads[GROUP * unknown.argmax()], fault, line))
        distinct, which = np.unique(descriptors, return_inverse=True)  # most groups have the same
        addresses = SHARED_WINDOW + SHARED_SPACING + piece_offsets(distinct, rows, transposed)
        cores = read_pieces(lanes, addresses[which], access).reshape(-1, rows // 8, 2, 8, 4)
        if transposed:
            cores = cores.view(np.uint16).swapaxes(3, 4).copy().view(WORD)
        return cores.swapaxes(2, 3).reshape(-1, rows, 8)

    return read_tile
