"""Lets a long loop in a thread that prepares requests share the GIL with the step loop."""

import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

_Item = TypeVar("_Item")

_WORK_SECONDS = 0.0005
_REST_SECONDS = 0.002


def paced(items: Iterable[_Item]) -> Iterator[_Item]:
    """Yields the items, and sleeps now and then to release the GIL.

    Beside a thread that never sleeps, the step loop waits 5 ms for the GIL after each call that releases it.
    """
    rest_at = time.perf_counter() + _WORK_SECONDS
    for item in items:
        if time.perf_counter() > rest_at:
            time.sleep(_REST_SECONDS)
            rest_at = time.perf_counter() + _WORK_SECONDS
        yield item
