"""The figures of lesson 0."""

from collections.abc import Sequence

import matplotlib.pyplot as plt

from gpulab.workbook.drawing.plots import log_axes


def draw_first_and_later_calls(seconds: Sequence[float]) -> None:
    microseconds = [1e6 * time for time in seconds]
    first, later = plt.subplots(1, 2, figsize=(9, 3.2))[1]
    first.plot(range(1, 21), microseconds[:20], "o-")
    first.set(xlabel="call", ylabel="time (µs)", title="The first 20 calls", xticks=[1, 5, 10, 15, 20])
    log_axes(first, "y")
    later.hist(microseconds[20:], bins=40)
    later.set(xlabel="time (µs)", ylabel="calls", title=f"The other {len(seconds) - 20}")


def draw_prediction(sizes: Sequence[int], measured: Sequence[float], predicted: Sequence[float]) -> None:
    axes = plt.subplots()[1]
    axes.loglog(sizes, [1e6 * time for time in measured], "o", label="measured")
    axes.loglog(sizes, [1e6 * time for time in predicted], "--", label="predicted")
    axes.set(xlabel="values", ylabel="time of x.add_(1) (µs)")
    log_axes(axes, "y")
    axes.legend()
