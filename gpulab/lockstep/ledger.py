"""Where a call of `bytes_moved` notes the bytes of each launch, and any work that it could not count."""

import collections
import contextlib
import contextvars
from collections.abc import Iterator
from typing import NoReturn

ON_ANOTHER_THREAD = "it ran on another thread. Run it on the thread that calls bytes_moved, or let it end first"


class Ledger:
    def __init__(self) -> None:
        self.by_name: collections.Counter[str] = collections.Counter()
        self.uncounted: list[str] = []  # why, for each


LEDGERS = contextvars.ContextVar[tuple[Ledger, ...]]("gpulab.ledgers", default=())  # one for each nested call
of_all_threads: set[Ledger] = set()
IN_AN_OP = contextvars.ContextVar("gpulab.in_an_op", default=False)


def note_uncounted(name: str, reason: str) -> str:
    """A thread without a ledger may be working for any of those that have one."""
    message = f"bytes_moved cannot count {name}: {reason if LEDGERS.get() else ON_ANOTHER_THREAD}."
    for ledger in LEDGERS.get() or of_all_threads.copy():
        ledger.uncounted.append(message)
    return message


def refuse(name: str, reason: str) -> NoReturn:
    raise RuntimeError(note_uncounted(name, reason))


@contextlib.contextmanager
def open_ledger() -> Iterator[Ledger]:
    """At its end it raises for any work that was not counted, even if the first error for that was caught."""
    ledger = Ledger()
    token = LEDGERS.set((*LEDGERS.get(), ledger))
    of_all_threads.add(ledger)
    try:
        yield ledger
    finally:
        of_all_threads.discard(ledger)
        LEDGERS.reset(token)
    if ledger.uncounted:
        raise RuntimeError(ledger.uncounted[0])


@contextlib.contextmanager
def counted_as_one_op() -> Iterator[None]:
    """Lockstep leaves a launch inside it alone. On a GPU, some of torch's own ops are Triton kernels."""
    token = IN_AN_OP.set(True)
    try:
        yield
    finally:
        IN_AN_OP.reset(token)
