"""Where the time of one call goes, by self time, so that the shares sum to 100%."""

import collections
import contextlib
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile, record_function
from torch.utils.data import DataLoader

from gpulab.layers.torch_internals import profiler_range
from gpulab.lockstep.patching import muted_stderr, replaced
from gpulab.lockstep.tables import ShownAsTable, Table
from gpulab.workbook.measure.machine import Device, hardware, synchronize
from gpulab.workbook.measure.report import format_seconds

WAITS, COPIES, PYTHON, REST = "host waits", "copies", "Python and other libraries", "the rest"
WAITING = r"cu(da)?(Stream|Device|Event|Ctx)Synchronize|aten::(item|_local_scalar_dense)$"
COPYING = r"aten::(copy_|to|_to_copy|clone|contiguous|reshape|flatten)$"
# Ops whose answer the host must read. On a GPU, each call drains the queue.
READS_BACK = r"aten::(_local_scalar_dense|nonzero|equal|masked_select|bincount|_unique2|unique_dim|unique_consecutive)$"
# What these read is on the host already: an assertion's value on a CPU, a loader's seed, and Adam's count of steps.
READS_THE_HOST = r"aten::_assert_async|enumerate\(DataLoader\)|Optimizer\.step#(?!LBFGS)"


@dataclass(repr=False)
class Breakdown(ShownAsTable):
    host: dict[str, float]  # seconds by group, largest first
    device: dict[str, float]  # the same for the GPU's own timeline; empty on the CPU
    reads_back: int
    hardware: str
    groups: tuple[str, ...] = ()

    def share(self, group: str) -> float:
        """A group's part of the work, in both phases unless one is named. It is a part of the GPU's time where
        there is one. Otherwise, and for the host's waits, it is a part of the host's."""
        seen = [*self.host, *self.device]
        known = [*self.groups, *map(without_phase, seen), WAITS, COPIES, PYTHON]
        if self.groups:
            known.append(REST)
        has_phases = any(name != without_phase(name) for name in seen)
        if group not in known and not (has_phases and without_phase(group) in known):
            raise ValueError(f"this breakdown has no group {group!r}. It has {list(dict.fromkeys(known))}")
        seconds = self.host if group == WAITS else self.device or self.host
        own = [value for name, value in seconds.items() if group in (name, without_phase(name))]
        return sum(own) / sum(seconds.values())

    def table(self, rows: int = 8) -> Table:
        lines = [
            [timeline, name, format_seconds(value), f"{value / sum(seconds.values()):.1%}"]
            for timeline, seconds in (("GPU", self.device), ("host", self.host))
            for name, value in largest(seconds, rows).items()
        ]
        caption = f"Measured on {self.hardware}. Results read back by the host: {self.reads_back}."
        return Table(["timeline", "what", "self time", "share"], lines, caption)

    def __repr__(self) -> str:
        return "<breakdown>"


def without_phase(name: str) -> str:
    return name.removesuffix(", forward").removesuffix(", backward")


def largest(seconds: Mapping[str, float], count: int) -> dict[str, float]:
    """The largest groups, always with waits and copies, and what is left as one."""
    top = [name for name in seconds if name != REST][:count]
    kept = {name: value for name, value in seconds.items() if name in top or name in (WAITS, COPIES)}
    rest = sum(value for name, value in seconds.items() if name not in kept)
    return {**kept, REST: rest} if rest else kept


@contextlib.contextmanager
def labelled_warp_launches() -> Iterator[None]:
    """torch's profiler cannot see `wp.launch`, so wrap it in a range named after the kernel."""
    if (warp := sys.modules.get("warp")) is None:
        yield
        return
    launch = warp.launch

    def labelled(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        with profiler_range(f"warp::{kernel.__name__}"):
            return launch(kernel, *args, **kwargs)

    with replaced(warp, "launch", labelled):
        yield


@contextlib.contextmanager
def labelled_loader_starts() -> Iterator[None]:
    """torch names the fetching of a batch, but not `iter(loader)`, which draws a seed and starts the workers."""
    start = DataLoader.__iter__

    def labelled(loader: DataLoader[Any]) -> Any:
        with profiler_range("enumerate(DataLoader)#start"):
            return start(loader)

    with replaced(DataLoader, "__iter__", labelled):
        yield


def names_around(event: Any) -> list[str]:
    """The op's own name, and then those of the ops and ranges that it ran in."""
    names = []
    while event is not None:
        names.append(event.name)
        event = event.cpu_parent
    return names


def first_match(names: list[str], groups: Mapping[str, str]) -> str | None:
    return next((group for group, pattern in groups.items() if any(re.search(pattern, name) for name in names)), None)


def is_asked_for(names: list[str], groups: Mapping[str, str] | None) -> bool:
    """Waits and copies stand apart, unless a group names those very ops."""
    own = [name for name in names if re.match(f"{WAITING}|{COPYING}|cudaMemcpy", name)]
    return first_match(own, groups or {}) is not None


def is_read_back(names: list[str]) -> bool:
    """An op that reads several values inside itself counts once."""
    own, *around = names
    if not re.match(READS_BACK, own):
        return False
    return not any(re.match(f"{READS_BACK}|{READS_THE_HOST}", name) for name in around)


def group_of(names: list[str], groups: Mapping[str, str] | None, phases: bool) -> str:
    is_wait = re.match(WAITING, names[0])
    # A copy that an op makes for itself, as `addmm` does of its bias, is that op's own work.
    only_copying = names[0] == "aten::copy_" and all(re.match(COPYING, op) for op in names if op.startswith("aten::"))
    is_copy = only_copying or names[0].startswith("cudaMemcpy")
    if (is_wait or is_copy) and not is_asked_for(names, groups):
        return WAITS if is_wait else COPIES
    if names == [PYTHON]:
        return PYTHON
    group = names[0] if groups is None else first_match(names, groups) or REST
    backward = any(name.startswith("autograd::engine") for name in names)
    return f"{group}, {'backward' if backward else 'forward'}" if phases else group


def breakdown(
    function: Callable[[], object],
    device: Device = "cpu",
    *,
    groups: Mapping[str, str] | None = None,
    phases: bool = False,
    warmup: int = 1,
    repeats: int = 1,
) -> Breakdown:
    """Profile one call. `groups` maps a label to a regular expression: an op goes to the first label
    that matches its name, or that of an op or range around it. `phases` splits forward from backward.
    Of several `repeats`, the call with the median time is kept."""
    return breakdowns_in_turn({"": function}, device, groups=groups, phases=phases, warmup=warmup, repeats=repeats)[""]


def breakdowns_in_turn(
    functions: Mapping[str, Callable[[], object]],
    device: Device = "cpu",
    *,
    groups: Mapping[str, str] | None = None,
    phases: bool = False,
    warmup: int = 1,
    repeats: int = 5,
) -> dict[str, Breakdown]:
    """`breakdown` of several functions, which take turns, so that a slow moment of the machine hits them all alike."""
    if repeats < 1:
        raise ValueError(f"repeats must be at least 1, got {repeats}")
    for function in [*functions.values()] * warmup:
        function()
    calls: dict[str, list[Breakdown]] = {name: [] for name in functions}
    for name, function in [*functions.items()] * repeats:
        calls[name].append(profile_once(function, device, groups, phases))
    for profiles in calls.values():
        profiles.sort(key=lambda call: sum(call.host.values()))
    return {name: profiles[(repeats - 1) // 2] for name, profiles in calls.items()}


def profile_once(
    function: Callable[[], object], device: Device, groups: Mapping[str, str] | None, phases: bool
) -> Breakdown:
    synchronize(device)
    activities = [ProfilerActivity.CPU] + [ProfilerActivity.CUDA] * (torch.device(device).type == "cuda")
    profiler = profile(activities=activities)
    with muted_stderr(), warnings.catch_warnings(action="ignore"):
        profiler.start()
    try:
        with labelled_warp_launches(), labelled_loader_starts(), record_function(PYTHON):
            function()
            synchronize(device)
    finally:
        with muted_stderr():
            profiler.stop()

    host: dict[str, float] = collections.defaultdict(float)
    gpu: dict[str, float] = collections.defaultdict(float)
    events = [event for event in profiler.events() or [] if event.device_type == torch.autograd.DeviceType.CPU]
    caller = next(event.thread for event in events if event.name == PYTHON)
    for event in events:
        names = names_around(event)
        group = group_of(names, groups, phases)
        host[group] += event.self_cpu_time_total / 1e6
        if event.thread != caller:  # CUDA's backward pass runs on another thread, while the caller idles
            host[PYTHON] -= event.self_cpu_time_total / 1e6
        for kernel in event.kernels:
            is_copy = kernel.name.startswith("Memcpy") and not is_asked_for(names, groups)
            gpu[COPIES if is_copy else group] += kernel.duration / 1e6
    on_gpu = [e for e in profiler.events() or [] if e.device_type != torch.autograd.DeviceType.CPU]
    gpu_seconds = sum(event.device_time_total for event in on_gpu if not event.is_user_annotation) / 1e6
    gpu["kernels that no op claims"] = gpu_seconds - sum(gpu.values())

    def ranked(seconds: Mapping[str, float]) -> dict[str, float]:
        return {name: value for name, value in sorted(seconds.items(), key=lambda item: -item[1]) if value > 1e-9}

    reads_back = sum(is_read_back(names_around(event)) for event in events)
    return Breakdown(ranked(host), ranked(gpu), reads_back, hardware(device), tuple(groups or ()))
