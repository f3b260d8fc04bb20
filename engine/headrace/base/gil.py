"""Lets a long loop in a preparing thread share the interpreter with the step loop."""

import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

_Item = TypeVar("_Item")

_WORK_SECONDS = 0.0005
_REST_SECONDS = 0.002


def paced(items: Iterable[_Item]) -> Iterator[_Item]:
    """Yields the items, and rests between them. A thread that never rests costs the step loop 5 ms at each call."""
    rest_at = time.perf_counter() + _WORK_SECONDS
    for item in items:
        if time.perf_counter() > rest_at:
            time.sleep(_REST_SECONDS)
            rest_at = time.perf_counter() + _WORK_SECONDS
        yield item
