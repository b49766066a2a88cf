"""The neighbor list's kernels, one thread per atom. A search runs twice: without the pair arrays it
counts into `starts`, and after a running sum it writes each atom's pairs from that atom's start."""

from typing import Any

import warp as wp

from gpulab.layers.checks import GAVE_UP, MAX_ROWS, record_count
from gpulab.layers.lattice import BASIS, CELL, DUAL, MAX_IMAGES, STEPS, lattice_of
from gpulab.layers.launch import Boxes16, Points16, packed, positive
from gpulab.layers.tree import (
    children_in,
    lowest_bit,
    next_leaf,
    point_distances,
    row_at,
    row_in,
    span_of,
    start_walk,
    within,
)

NOTES = 32  # leaves that an atom's first run can note down, which spares the second run the walk
END, LOST = -1, -2  # follows the last note; replaces the first if they did not all fit


@wp.func
def pair_vector(start: Any, end: Any, shift: wp.vec3i, cell: wp.mat33d):
    """The one formula that decides a pair. It is exactly antisymmetric, so both directions agree."""
    if (shift[0] | shift[1] | shift[2]) == 0:
        return end - start
    # Two long vectors cancel here, which float32 cannot afford.
    return type(start)(wp.vec3d(end) - wp.vec3d(start) + wp.vec3d(shift) * cell)


@wp.func
def is_listed(i: int, j: int, shift: wp.vec3i, half: bool):
    if i != j:
        return i < j or not half
    leading = wp.where(shift[0] != 0, shift[0], wp.where(shift[1] != 0, shift[1], shift[2]))
    return leading > 0 or (leading < 0 and not half)


@wp.func
def append_hits(
    leaf: int,
    hits: int,
    shift: wp.vec3i,
    end: int,
    order: wp.array[wp.int64],
    wraps: wp.array[wp.vec3i],
    edge_j: wp.array[wp.int64],
    shifts: wp.array[wp.vec3i],
):
    to_j, to_shifts, from_wraps = packed(edge_j), packed(shifts), packed(wraps)
    while hits != 0:
        j = positive(row_at(order, leaf, lowest_bit(hits)))
        to_j[positive(end)] = wp.int64(j)
        if wraps.shape[0] > 0:
            to_shifts[positive(end)] = shift - from_wraps[j]
        hits &= hits - 1
        end += 1


@wp.func
def complete_pairs(
    i: int,
    starts: wp.array[wp.int64],
    positions: wp.array[Any],
    periodic: bool,
    cell: wp.mat33d,
    edge_i: wp.array[wp.int64],
    edge_j: wp.array[wp.int64],
    shifts: wp.array[wp.vec3i],
    vectors: wp.array[Any],
    distances: wp.array[Any],
):
    """Write the rest of an atom's pairs, given their `edge_j` and, if periodic, their `shifts`."""
    atoms, to_i, from_j, to_shifts = packed(positions), packed(edge_i), packed(edge_j), packed(shifts)
    to_vectors, to_distances = packed(vectors), packed(distances)
    position = positions[i]
    pair, stop = positive(starts[i]), int(starts[i + 1])
    while pair < stop:
        shift = wp.vec3i(0)
        if periodic:
            shift = to_shifts[pair]
        vector = pair_vector(position, atoms[positive(from_j[pair])], shift, cell)
        to_i[pair] = wp.int64(i)
        to_shifts[pair] = shift
        to_vectors[pair] = vector
        to_distances[pair] = wp.length(vector)
        pair += 1


def find_neighbors(
    first: int,
    leaves: wp.array[Points16],
    boxes: wp.array[Boxes16],
    order: wp.array[wp.int64],
    systems: wp.array[wp.int64],
    lattices: wp.array2d[wp.mat33d],
    images: wp.array[wp.vec2d],
    wraps: wp.array[wp.vec3i],
    wrapped: wp.array[wp.vec3],
    atoms_order: wp.array[wp.int64],
    notes: wp.array2d[wp.vec2i],
    epsilon: float,
    positions: wp.array[wp.vec3],
    batch: wp.array[wp.int64],
    cutoff: float,
    half: bool,
    starts: wp.array[wp.int64],
    edge_i: wp.array[wp.int64],
    edge_j: wp.array[wp.int64],
    shifts: wp.array[wp.vec3i],
    vectors: wp.array[wp.vec3],
    distances: wp.array[float],
) -> None:
    i = row_in(atoms_order, first + wp.tid())
    counting, periodic = distances.shape[0] == 0, lattices.shape[0] > 0
    if counting and starts[0] < wp.int64(0):
        starts[i + 1] = wp.int64(GAVE_UP)
        return
    if not counting and starts[i + 1] > wp.int64(distances.shape[0]):  # past `max_pairs`
        return
    home = wrapped[i]
    span = span_of(systems, batch, i, order.shape[0])
    end = wp.int64(0)
    if not counting:  # while counting, `starts[i]` is another thread's to write
        end = starts[i]

    # The images of the cell that the sphere overlaps: for most atoms of a large cell, only one.
    system, low, extent, cell = int(0), wp.vec3i(0), wp.vec3i(1), wp.mat33d()
    scale = type(cutoff)(cutoff)  # of what wrapping has rounded
    if periodic:
        scale += wp.max(wp.abs(home))
        system = lattice_of(batch, i, lattices.shape[0])
        cell = lattices[system, CELL]
        for axis in range(3):
            dual = lattices[system, DUAL][axis]
            fraction, reach = wp.dot(dual, wp.vec3d(home)), wp.length(dual) * wp.float64(cutoff)
            reach += wp.float64(epsilon) * (reach + wp.dot(wp.abs(dual), wp.abs(wp.vec3d(home))))
            low[axis] = int(wp.floor(fraction - reach))
            extent[axis] = int(wp.floor(fraction + reach)) - low[axis] + 1
        # Only where the host could not look: a bad atom has no neighbors, a bad cell overflows any list.
        atoms = wp.float64(span[1] - span[0] + 1)
        sure_pairs = atoms * (atoms * images[system][1] - wp.float64(1.0)) / wp.float64(2.0)
        bad_cell = not images[system][0] <= wp.float64(MAX_IMAGES) or sure_pairs > wp.float64(MAX_ROWS)
        bad_cell = bad_cell or (lattices.shape[0] > 1 and batch[i] != wp.int64(system))
        extent = wp.where(bad_cell or not wp.isfinite(home), wp.vec3i(0), extent)
        end += wp.where(bad_cell, wp.int64(GAVE_UP), wp.int64(0))

    note = int(0)
    replay = not counting and notes[i, 0][0] != LOST
    for number in range(extent[0] * extent[1] * extent[2]):
        query, image_shift = type(home)(home), wp.vec3i(0)
        if periodic:
            layer = number // extent[2]
            image = wp.vec3d(low + wp.vec3i(layer // extent[1], layer % extent[1], number % extent[2]))
            query = type(home)(wp.vec3d(home) - image * lattices[system, BASIS])
            image_shift = wp.vec3i(image * lattices[system, STEPS]) + wraps[i]
        if replay:
            while notes[i, note][1] >> 16 == number:
                hits = notes[i, note][1] & 0xFFFF
                append_hits(notes[i, note][0], hits, image_shift, int(end), order, wraps, edge_j, shifts)
                end += wp.int64(wp.bit_count(hits))
                note += 1
            continue
        if counting and end > wp.max(starts[0], wp.int64(256)):
            break  # this atom alone has spent the budget

        # The tree holds wrapped, rounded atoms. Within `slack` of the sphere only `pair_vector` can tell.
        slack = epsilon * (scale + wp.length(query - home))
        outer, inner = (cutoff + slack) * (cutoff + slack), (cutoff - slack) * wp.abs(cutoff - slack)
        walk = start_walk(boxes, order.shape[0], span, query, outer)
        while True:
            walk = next_leaf(boxes, walk, query, outer, False)
            if walk.leaf < 0:
                break
            squares = point_distances(leaves, walk.leaf, query)
            hits = within(squares, outer) & children_in(span, 1, walk.leaf)
            # The atom itself is in doubt too, and so is any pair of a half list.
            doubtful = hits & (wp.where(half, -1, ~within(squares, inner)) | within(squares, slack * slack))
            while doubtful != 0:
                lane = lowest_bit(doubtful)
                doubtful &= doubtful - 1
                j, shift = positive(row_at(order, walk.leaf, lane)), wp.vec3i(0)
                if periodic:
                    shift = image_shift - wraps[j]
                if not (
                    is_listed(i, j, shift, half)
                    and wp.length(pair_vector(positions[i], positions[j], shift, cell)) < cutoff
                ):
                    hits ^= 1 << lane
            if counting:
                notes[i, wp.min(note, NOTES - 1)] = wp.vec2i(walk.leaf, (number << 16) | hits)
                note = wp.min(note + wp.where(number < 0x8000, int(hits != 0), NOTES), NOTES)
            else:
                append_hits(walk.leaf, hits, image_shift, int(end), order, wraps, edge_j, shifts)
            end += wp.int64(wp.bit_count(hits))

    if counting:
        notes[i, note % NOTES] = wp.vec2i(wp.where(note < NOTES, END, LOST))
        record_count(starts, i, end)
    else:
        complete_pairs(i, starts, positions, periodic, cell, edge_i, edge_j, shifts, vectors, distances)


def filter_candidates(
    first: int,
    candidate_starts: wp.array[wp.int64],
    candidate_j: wp.array[wp.int64],
    candidate_shifts: wp.array[wp.vec3i],
    cells: wp.array[wp.mat33d],
    kept: wp.array[wp.uint8],
    positions: wp.array[wp.vec3],
    batch: wp.array[wp.int64],
    cutoff: float,
    half: bool,
    starts: wp.array[wp.int64],
    edge_i: wp.array[wp.int64],
    edge_j: wp.array[wp.int64],
    shifts: wp.array[wp.vec3i],
    vectors: wp.array[wp.vec3],
    distances: wp.array[float],
) -> None:
    """The search without a tree: through a skin's candidates or, if there are none, all of a small molecule."""
    i = first + wp.tid()
    periodic, everyone, cell = cells.shape[0] > 0, candidate_starts.shape[0] == 0, wp.mat33d()
    if periodic:
        cell = cells[lattice_of(batch, i, cells.shape[0])]
    start, stop = i * positions.shape[0], (i + 1) * positions.shape[0]
    if not everyone:
        start = int(candidate_starts[i])
        stop = int(candidate_starts[i + 1])
    atoms, from_j, from_shifts, keep = packed(positions), packed(candidate_j), packed(candidate_shifts), packed(kept)
    candidate = positive(start)

    if distances.shape[0] == 0:
        position = positions[i]
        count = int(0)
        while candidate < stop:
            j, shift = candidate - start, wp.vec3i(0)
            if not everyone:
                j = int(from_j[positive(candidate)])
            if periodic:
                shift = from_shifts[candidate]
            near = int(wp.length(pair_vector(position, atoms[positive(j)], shift, cell)) < cutoff)
            if everyone:  # an `and` on `near` would be a branch that nothing can predict
                near &= int(is_listed(i, j, shift, half))
            keep[positive(candidate)] = wp.uint8(near)
            count += near
            candidate += 1
        starts[i + 1] = wp.int64(count)
    elif starts[i + 1] <= wp.int64(distances.shape[0]):
        to_j, to_shifts = packed(edge_j), packed(shifts)
        pair, end = positive(starts[i]), int(starts[i + 1])
        while pair < end:  # a miss is written too, then overwritten: cheaper than a branch
            if everyone:
                to_j[positive(pair)] = wp.int64(candidate - start)
            else:
                to_j[positive(pair)] = from_j[positive(candidate)]
            if periodic:
                to_shifts[positive(pair)] = from_shifts[positive(candidate)]
            pair += int(keep[positive(candidate)])
            candidate += 1
        complete_pairs(i, starts, positions, periodic, cell, edge_i, edge_j, shifts, vectors, distances)


def pad_pairs(
    first: int,
    cutoff: float,
    starts: wp.array[wp.int64],
    edge_i: wp.array[wp.int64],
    edge_j: wp.array[wp.int64],
    shifts: wp.array[wp.vec3i],
    vectors: wp.array[wp.vec3],
    distances: wp.array[float],
) -> None:
    slot = first + wp.tid()
    total = starts[starts.shape[0] - 1]
    overflowed = total > wp.int64(distances.shape[0])
    if overflowed or wp.int64(slot) >= total:
        edge_i[slot] = wp.int64(-1)
        edge_j[slot] = wp.int64(-1)
        shifts[slot] = wp.vec3i(0)
        vectors[slot] = type(vectors[0])(wp.where(overflowed, type(cutoff)(wp.nan), type(cutoff)(0.0)))
        distances[slot] = wp.where(overflowed, type(cutoff)(wp.nan), cutoff)
