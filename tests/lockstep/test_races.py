"""Races are reported, and what barriers, locks and fences put in order is not."""

import itertools

import pytest
import torch
import warp as wp
from hypothesis import example, given
from hypothesis import strategies as st

from gpulab.lockstep import lockstep, run_cuda, run_kernel
from gpulab.lockstep.machine import scheduler
from gpulab.lockstep.machine.memory import declared_name

pytestmark = pytest.mark.usefixtures("cuda_compiler")


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int32)


SCRIPTED = """
template <bool in_shared> __global__ void scripted(int* actions, int* barriers, int* memory, int* seen) {
    __shared__ __align__(16) int kept[4];
    int* place = in_shared ? kept : memory;
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    #pragma unroll 1
    for (int step = 0; step < 4; step++) {
        int action = actions[step * 256 + i];
        if (action == 1) seen[i] += place[0];
        if (action == 2) place[0] = i;
        if (action == 3) atomicAdd(place, 1);
        if (action == 4) seen[i] += *(volatile int*)place;
        if (action == 5) { int4 all = *(int4*)place; seen[i] += all.x + all.y + all.z + all.w; }
        if (action == 6) ((char*)place)[1] = i;
        if (action == 7) seen[i] += ((short*)place)[1];
        if (action == 8) atomicAdd(place + 3, 1);
        if (barriers[step] == 1) __syncwarp();
        if (barriers[step] == 2) __syncthreads();
    }
}
"""
ACTIONS = {  # the kind of each, and the bytes that it touches
    1: ("read", range(4)),
    2: ("write", range(4)),
    3: ("atomic", range(4)),
    4: ("volatile", range(4)),
    5: ("read", range(16)),
    6: ("write", [1]),
    7: ("read", [2, 3]),
    8: ("atomic", range(12, 16)),
}


@given(
    script=st.dictionaries(
        st.tuples(st.integers(0, 3), st.sampled_from([0, 1, 2, 33, 34, 64, 65, 200])),
        st.sampled_from([1, 1, 3, 3, *ACTIONS]),
        min_size=2,
        max_size=5,
    ),
    barriers=st.lists(st.sampled_from([0, 1, 2, 2]), min_size=4, max_size=4),
    in_shared=st.booleans(),
)
@example(script={(0, 0): 7, (1, 1): 6}, barriers=[0] * 4, in_shared=False)  # parts of one element
@example(script={(0, 0): 5, (1, 1): 6}, barriers=[0] * 4, in_shared=True)
@example(script={(0, 200): 5, (3, 0): 8}, barriers=[2] * 4, in_shared=False)  # in two waves
@example(script={(0, 0): 3, (0, 64): 3, (1, 65): 1}, barriers=[2] * 4, in_shared=False)
@example(script={(0, 0): 1, (0, 33): 1, (1, 34): 3}, barriers=[1] * 4, in_shared=True)
def test_a_race_is_found_exactly_when_some_pair_of_accesses_is_one(script, barriers, in_shared):
    def is_race(first, second):
        (early, a), (late, b) = sorted([first, second])
        kinds, touched = zip(ACTIONS[script[first]], ACTIONS[script[second]], strict=True)
        between = barriers[early:late]
        meet = set(touched[0]) & set(touched[1]) and (a // 64 == b // 64 or not in_shared)
        ordered = a == b or (2 in between and a // 64 == b // 64) or (1 in between and a // 32 == b // 32)
        return meet and not ordered and ("write" in kinds or set(kinds) == {"read", "atomic"})

    def run():
        with pytest.MonkeyPatch.context() as patch, lockstep():
            patch.setattr(scheduler, "WAVE_WARPS", 4)  # two blocks at a time
            name = f"scripted<{str(in_shared).lower()}>"
            run_cuda(SCRIPTED, name, 4, 64, actions, torch.tensor(barriers).int(), ints(4), ints(256))

    actions = ints(4, 256)
    for when_and_who, action in script.items():
        actions[when_and_who] = action
    if any(itertools.starmap(is_race, itertools.combinations(script, 2))):
        with pytest.raises(RuntimeError, match=r"`kept` in a race" if in_shared else r"memory\[\d\] in a race"):
            run()
    else:
        run()


@wp.kernel
def tally(mistake: int, count: wp.array[int], largest: wp.array[float], out: wp.array[float]):
    i = wp.tid()
    wp.atomic_add(count, 0, 1)
    wp.atomic_max(largest, 0, float(i))
    if mistake == 1:
        out[i] = float(count[0])
    if mistake == 2:
        out[i] = largest[0]


def test_a_read_beside_atomics_is_a_race_but_not_the_one_inside_atomic_max():
    with lockstep():
        run_kernel(tally, 40, 0, count := ints(1), largest := torch.zeros(1), out := torch.zeros(40))
        assert (count.item(), largest.item()) == (40, 39)
        with pytest.raises(RuntimeError, match=r"reads count\[0\] in a race .* atomically.*\n.*float\(count\[0\]\)"):
            run_kernel(tally, 40, 1, count, largest, out)
        with pytest.raises(RuntimeError, match=r"reads largest\[0\] in a race .*\n.*out\[i\] = largest\[0\]"):
            run_kernel(tally, 40, 2, count, largest.zero_(), out)


@wp.kernel
def peek_first(largest: wp.array[float], out: wp.array[float]):
    i = wp.tid()
    early = largest[0]  # the compiler lets the loop of atomic_max begin with this load
    wp.atomic_max(largest, 0, float(i))
    out[i] = 2.0 * early


@wp.kernel
def add_up_peeks(largest: wp.array[float], total: wp.array[float]):
    early = largest[0]
    wp.atomic_max(largest, 0, float(wp.tid()))
    wp.atomic_add(total, 0, early)


@wp.kernel
def add_up_gains(largest: wp.array[float], total: wp.array[float]):
    value = float(wp.tid())
    wp.atomic_add(total, 0, wp.max(value - wp.atomic_max(largest, 0, value), 0.0))


def test_a_read_before_atomic_max_is_a_race_but_its_result_is_not():
    with lockstep():
        for kernel in (peek_first, add_up_peeks):
            with pytest.raises(RuntimeError, match=r"largest\[0\] in a race"):
                run_kernel(kernel, 40, torch.zeros(1), torch.zeros(40))
        run_kernel(add_up_gains, 40, torch.zeros(1), gains := torch.zeros(1))
        run_kernel(old_extremes, 40, largest := torch.zeros(1, 3), out := torch.zeros(40, 3))
    assert (largest == 39).all() and (out < 39).all() and gains == 39


def test_atomic_max_of_rising_values_takes_steps_in_proportion_to_its_threads():
    with lockstep(max_steps=100 * 500):
        run_kernel(tally, 500, 0, ints(1), largest := torch.zeros(1), torch.zeros(500))
    assert largest == 499


@wp.kernel
def old_extremes(largest: wp.array[wp.vec3], out: wp.array[wp.vec3]):
    out[wp.tid()] = wp.atomic_max(largest, 0, wp.vec3(float(wp.tid())))


SWAPS = """
__global__ void swaps(float* product, int* table) {
    int old = *(int*)product, assumed;
    do {
        assumed = old;
        old = atomicCAS((int*)product, assumed, __float_as_int(2 * __int_as_float(assumed)));
    } while (old != assumed);
    for (int slot = 0; ; slot++)
        if (table[slot] == 0 && atomicCAS(table + slot, 0, threadIdx.x + 1) == 0) break;
}
"""


def test_compare_and_swap_loops_of_ones_own():
    with lockstep():
        run_cuda(SWAPS, "swaps", 1, 10, product := torch.ones(1), table := ints(10))
    assert product.item() == 2**10 and sorted(table.tolist()) == list(range(1, 11))


SWAP_ONCE = """
__global__ void swap_once(int* swaps, int* memory, int* old) {
    int* own = swaps + 3 * threadIdx.x;
    old[threadIdx.x] = atomicCAS(memory + own[0], own[1], own[2]);
}
"""


@given(st.lists(st.tuples(*[st.integers(0, 2)] * 3), min_size=1, max_size=70))
def test_swaps_act_as_if_one_at_a_time(swaps):
    with lockstep():
        run_cuda(SWAP_ONCE, "swap_once", 1, len(swaps), torch.tensor(swaps).int(), memory := ints(3), old := ints(70))
    values = [0, 0, 0]
    for thread, (place, expected, new) in enumerate(swaps):
        assert old[thread] == values[place]
        values[place] = new if values[place] == expected else values[place]
    assert memory.tolist() == values


LAST_BLOCK = """
__device__ unsigned finished;
__global__ void last_block(int mistake, int* values, int* parts, int* total) {
    __shared__ bool is_last;
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (mistake != 1) parts[i] = 2 * values[i];
    if (mistake == 2) __threadfence_block(); else if (mistake != 3) __threadfence();
    if (mistake == 1) parts[i] = 2 * values[i];
    if (mistake != 4) __syncthreads();
    if (threadIdx.x == 0) is_last = atomicAdd(&finished, 1) == gridDim.x - (mistake == 5 ? 2 : 1);
    __syncthreads();
    if (!is_last) return;
    for (int j = threadIdx.x; j < gridDim.x * blockDim.x; j += blockDim.x) atomicAdd(total, parts[j]);
    if (threadIdx.x == 0) finished = 0;
}
"""


@pytest.mark.parametrize("wave_warps", [4, 1024])
def test_the_last_block_may_sum_what_the_others_wrote_before_their_fence(wave_warps, monkeypatch):
    monkeypatch.setattr(scheduler, "WAVE_WARPS", wave_warps)
    values = torch.arange(320, dtype=torch.int32)
    with lockstep():
        run_cuda(LAST_BLOCK, "last_block", 5, 64, 0, values, ints(320), total := ints(1))
        assert total.item() == 2 * values.sum()
        for mistake in range(1, 6):  # too early a fence, too weak a one, none, no barrier, and not the last block
            with pytest.raises(RuntimeError, match=r"parts\[\d+\] in a race"):
                run_cuda(LAST_BLOCK, "last_block", 5, 64, mistake, values, ints(320), total)


LOCKED = """
__global__ void locked(int team, int mistake, int* locks, int* sums) {
    int lane = threadIdx.x % team;
    int* lock = locks + (mistake == 1 ? blockIdx.x : 0);
    if (lane == 0) while (atomicCAS(lock, 0, 1) != 0);
    __threadfence();
    if (team == 32) __syncwarp(); else if (team == 64) __syncthreads();
    sums[lane] += 1;
    if (team == 32) __syncwarp(); else if (team == 64) __syncthreads();
    if (mistake != 2) __threadfence();
    if (lane == 0 && mistake != 3) atomicExch(lock, 0);
}
"""


@pytest.mark.parametrize("team", [1, 32, 64])
def test_a_spin_lock_held_by_a_thread_a_warp_or_a_block(team):
    block = 4 if team == 1 else 64
    with lockstep(max_steps=30_000):
        run_cuda(LOCKED, "locked", 3, block, team, 0, ints(3), sums := ints(team))
        assert sums.tolist() == [3 * block // team] * team
        for mistake in (1, 2):  # a lock for each block, and no fence
            with pytest.raises(RuntimeError, match=r"(?s)sums\[\d+\] in a race.*after a fence.*check=False"):
                run_cuda(LOCKED, "locked", 3, block, team, mistake, ints(3), sums)
        with pytest.raises(RuntimeError, match="still in a loop"):
            run_cuda(LOCKED, "locked", 3, block, team, 3, ints(3), sums)


@pytest.mark.parametrize(
    "symbol, name",
    [
        ("_ZZ3sumPfE4tile", "tile"),
        ("_ZZ1fILi32EEvvE2As_0", "As"),
        ("_ZN2wp11row_2_sums1E", "row_2_sums1"),
        ("s2", "s2"),
    ],
)
def test_a_variable_has_the_name_that_it_was_declared_with(symbol, name):
    assert declared_name(symbol) == name


@pytest.mark.parametrize(
    "blocks, threads, cure", [(1, 2, "put a barrier between"), (2, 1, "No barrier can order two blocks")]
)
def test_a_barrier_is_suggested_only_within_a_block(blocks, threads, cure):
    with lockstep(), pytest.raises(RuntimeError, match=cure):
        run_cuda("__global__ void one(int* out) { *out = 1; }", "one", blocks, threads, ints(1))
