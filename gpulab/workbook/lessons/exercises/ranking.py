"""Exercises that ask which of two kernels is faster, and why. The judge is `run.predict`."""

from collections.abc import Callable, Mapping

from gpulab.lockstep.prediction import Prediction
from gpulab.workbook.lessons.counting import count_each
from gpulab.workbook.lessons.progress import record_solved
from gpulab.workbook.measure.report import format_seconds, note

NEITHER = "neither"
CLOSE = 1.2  # the model cannot tell apart two times that are within this factor
LIMITS_SHOWN = 4  # for each rival, after a wrong answer


def check_ranking(
    name: str,
    rivals: Mapping[str, Callable[[], object]],
    gpu: str,
    scale: float,
    *,
    faster: str | None = None,
    limit: str | None = None,
) -> None:
    """`faster` names one of the two `rivals`, or "neither". `limit` is the resource that holds back the slower one."""
    __tracebackhide__ = True
    if len(rivals) != 2:
        raise ValueError(f"rivals must hold two functions by name, got {list(rivals)}")
    if faster is None and limit is None:
        print(f"{name}: not solved yet")
        return
    if faster not in (choices := [*rivals, NEITHER]):
        raise ValueError(f"faster must be one of {choices}, got {faster!r}")
    predictions = {rival: run.predict(gpu, scale=scale) for rival, run in count_each(rivals).items()}
    if idle := [rival for rival, prediction in predictions.items() if not prediction.launches]:
        raise ValueError(f"{idle[0]} launches no kernel, so there is nothing to predict")
    quick, slow = sorted(predictions, key=lambda rival: predictions[rival].seconds)
    if limit not in (resources := list(predictions[slow].by_resource)):
        in_a_tie = ", even in a tie" if faster == NEITHER else ""
        raise ValueError(f"limit must be one of {resources}{in_a_tie}, got {limit!r}")

    is_tie = predictions[slow].seconds < CLOSE * predictions[quick].seconds
    if faster != (NEITHER if is_tie else quick):
        raise AssertionError(f"{name}: the model disagrees about which is faster.\n{workings(predictions, gpu)}")
    needs = predictions[slow].by_resource  # over several launches, even the largest may be far below the whole time
    if CLOSE * needs[limit] < needs[predictions[slow].limit]:
        raise AssertionError(f"{name}: the ranking is right, but not its reason.\n{workings(predictions, gpu)}")
    print(f"{name}: correct")
    note(summary(predictions, gpu))
    record_solved(name)


def summary(predictions: Mapping[str, Prediction], gpu: str) -> str:
    times = [f"{name} takes {format_seconds(p.seconds)}, set by {p.limit}" for name, p in predictions.items()]
    return f"Predicted for the {gpu}: {'; '.join(times)}."


def workings(predictions: Mapping[str, Prediction], gpu: str) -> str:
    """The largest limits' times, against which readers can check their own arithmetic."""
    lines = [summary(predictions, gpu), "Each limit by itself would take:"]
    for name, prediction in predictions.items():
        largest = sorted(prediction.by_resource.items(), key=lambda item: -item[1])[:LIMITS_SHOWN]
        times = [f"{limit} {format_seconds(seconds)}" for limit, seconds in largest if seconds]
        lines.append(f"    {name}: {'; '.join(times)}")
    return "\n".join(lines)
