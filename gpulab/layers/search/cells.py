"""A hashed cell list. Space is cut into cubes a little wider than the radius, so a ball reaches only the 27 around it.

Each cell is hashed to a bucket, and the points are sorted by bucket, so memory follows the points and not their
extent. Cells that share a bucket cost time, but never a wrong answer: every point's distance is tested.
"""

import torch
import warp as wp

from gpulab.layers.search.devices import path_for
from gpulab.layers.search.masks import LANES, lanes_equal
from gpulab.layers.search.packs import load, load_wide
from gpulab.layers.search.structs import Struct

CELL_MARGIN = 1.0012345  # covers rounding, and keeps evenly spaced points from falling into step with the cells
FAR_CELLS = 2.0**40  # beyond so many cells from the origin, float64 rounds by more than that margin
COLUMN = 64  # so many cells along z have consecutive buckets, and three of them are read as one run of points
SECTIONS = 16  # parts of the table, for the 4 x 4 remainders of x and y


@wp.struct
class CellList:
    section_bits: int  # a section has `2**section_bits + COLUMN` buckets
    ends: wp.array[int]  # where each bucket ends in the sorted points. Bucket 0 is for those that are not finite.
    batched: bool
    systems: wp.array[wp.types.vector(LANES, wp.int64)]  # if batched, the system in each slot


@wp.struct
class Scan:
    """One thread's way through the packs in the cells around a point."""

    center: wp.vec3ui
    system: wp.int64
    offset: wp.vec3i  # of the next cell from the center
    columns_left: int
    slot: int  # what is left of the current run
    stop: int
    pack: int  # the pack to test now
    lanes: int  # and those of its lanes that belong to the run


@wp.func
def cell_at(place: wp.vec3d) -> wp.vec3ui:
    """`place` is measured in cells. Their numbers wrap around, which is just one more way to share a bucket."""
    cell = wp.vec3ui()
    for axis in range(3):
        number = wp.int64(wp.floor(place[axis]))
        if wp.abs(place[axis]) >= wp.float64(FAR_CELLS):  # out here, a cell is 2**12 consecutive floats
            number = wp.cast(wp.abs(place[axis]), wp.int64) >> wp.int64(12)
            number = wp.where(place[axis] > wp.float64(0.0), number, ~number)
        cell[axis] = wp.uint32(number + wp.int64(COLUMN // 2))  # flat clouds at z = 0 lie mid-column
    return cell


@wp.func
def bucket_of(cell: wp.vec3ui, system: wp.int64, section_bits: int) -> int:
    """No two of the 27 cells around a point share a bucket, or a point would be found twice. Their columns lie in
    different sections. Columns start on multiples of 4, so the last two cells of one miss the first two of the next."""
    column = wp.vec4ui(cell[0], cell[1], cell[2] // wp.uint32(COLUMN), wp.uint32(system))
    mixed = wp.dot(column, wp.vec4ui(0x2C1B3C6D, 0x297A2D39, 0x5BD1E995, 0x1B873593))  # any large odd numbers
    mixed = (mixed ^ (mixed >> wp.uint32(15))) * wp.uint32(0x45D9F3B5)
    section = (4 * (int(cell[0]) & 3) + (int(cell[1]) & 3) + (int(system) & 15)) & 15
    start = section * ((1 << section_bits) + COLUMN) + (int(mixed >> wp.uint32(32 - section_bits)) & ~3)
    return 1 + start + int(cell[2] % wp.uint32(COLUMN))


@wp.func
def sort_key(cells: CellList, point: wp.vec3d, cells_per_length: wp.float64, system: wp.int64, row: int) -> wp.int64:
    bucket = bucket_of(cell_at(point * cells_per_length), system, cells.section_bits)
    return wp.int64(wp.where(wp.isfinite(point), bucket, 0)) << wp.int64(32) | wp.int64(row)


@wp.func
def start_scan(place: wp.vec3d, system: wp.int64, all_around: bool) -> Scan:
    """The middle column comes first: most of its points are in the ball."""
    return Scan(cell_at(place), system, wp.vec3i(0, 0, -1), wp.where(all_around, 9, 1), 0, 0, 0, 0)


@wp.func
def next_pack(cells: CellList, scan: wp.ref[Scan]) -> bool:
    """Move `scan.pack` and `scan.lanes` on, or return False if no pack is left."""
    while scan.slot >= scan.stop:
        if scan.columns_left == 0:
            return False
        cell = scan.center + wp.vec3ui(scan.offset)
        bucket = bucket_of(cell, scan.system, cells.section_bits)
        run = wp.min(2 - scan.offset[2], COLUMN - int(cell[2] % wp.uint32(COLUMN)))
        scan.slot = load(cells.ends, bucket - 1)
        scan.stop = load(cells.ends, bucket - 1 + run)
        x, y, z = scan.offset[0], scan.offset[1], scan.offset[2] + run
        if z == 2:  # on to the next column. (x, y) goes (0, 0), (0, 1), (1, -1), ... (1, 1), (-1, -1), ... (0, -1).
            x, y, z = x + int(y == 1), wp.where(y == 1, -1, y + 1), -1
            scan.columns_left -= 1
        scan.offset = wp.vec3i(wp.where(x == 2, -1, x), y, z)
    scan.pack = scan.slot >> 4
    scan.lanes = (1 << wp.min(scan.stop - LANES * scan.pack, LANES)) - (1 << (scan.slot & (LANES - 1)))
    scan.slot = LANES * (scan.pack + 1)
    if cells.batched:
        scan.lanes &= lanes_equal(load_wide(cells.systems, scan.pack), scan.system)
    return True


@wp.func
def skip_rows_above(cells: CellList, scan: wp.ref[Scan], keys: wp.array[wp.int64], row: int) -> None:
    """A bucket is sorted by row, so once the scan has passed `row`, it can go on with the next bucket."""
    if scan.slot < scan.stop:
        key = load(keys, scan.slot)
        if int(key) > row:
            scan.slot = load(cells.ends, int(key >> wp.int64(32)))


def size_cells(cells: Struct, points: torch.Tensor, batched: bool) -> None:
    """Give the table of a `CellList` two to four buckets for each point."""
    cells.set(section_bits=min(max((2 * len(points) // SECTIONS).bit_length(), 2), 26), batched=batched)
    if batched:
        cells.systems = points.new_empty(len(points) // LANES + 1, LANES, dtype=torch.int64)


def sort_into_cells(cells: Struct, keys: torch.Tensor) -> torch.Tensor:
    """Fills the table. Returns the keys by bucket and then by row, so a key's low half is the point in its slot."""
    path = path_for(keys.device)
    keys = path.sort_keys(keys)
    cells.ends = path.bucket_ends(keys, 1 + SECTIONS * (2**cells.section_bits + COLUMN))
    return keys
