"""Says where a GPU's time goes while some work runs."""

from collections import Counter
from collections.abc import Callable

from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

_SHOWN_LINES = 16
_NAME_LENGTH = 28


def print_timeline(work: Callable[[], object]) -> None:
    """Prints the kernels that take the most time. A kernel's neighbors tell its uses apart.

    Kernels start early and wait for their inputs, so each counts only from the end of the one before it.
    """
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        work()
    assert trace.profiler is not None
    assert trace.profiler.kineto_results is not None
    events = [event for event in trace.profiler.kineto_results.events() if event.device_type() == DeviceType.CUDA]
    events.sort(key=lambda event: event.end_ns())
    names = [event.name()[:_NAME_LENGTH] for event in events]
    nanoseconds = Counter[str]()
    counts = Counter[str]()
    for index in range(1, len(events) - 1):
        previous_end = events[index - 1].end_ns()
        start = max(events[index].start_ns(), previous_end)
        use = f"{names[index]}, between {names[index - 1]} and {names[index + 1]}"
        nanoseconds.update({use: events[index].end_ns() - start, "idle": start - previous_end})
        counts.update([use, "idle"])
    total = nanoseconds.total()
    print(f"{total / 1e9:.2f} s on the GPU:")
    for use, own in nanoseconds.most_common(_SHOWN_LINES):
        print(f"{own / total:6.1%} {counts[use]:7,} times {own / counts[use] / 1000:8.1f} us  {use}")
