"""Count several rivals, each in a lockstep of its own, so that each can be predicted by itself."""

from collections.abc import Callable, Mapping

from gpulab.lockstep import lockstep
from gpulab.lockstep.run import Run


def count_each(rivals: Mapping[str, Callable[[], object]], check: bool = True) -> dict[str, Run]:
    """The rivals take CPU tensors. Without `check`, lockstep looks for no races or overruns, and is quicker."""
    runs = {}
    for name, rival in rivals.items():
        with lockstep(check) as runs[name]:
            rival()
    return runs
