"""Spaces large JSON bodies out, since Triton parses one on a thread that also writes other clients' streams."""

import asyncio
import time

from headrace_triton.launch.proxy.outline import Outline

# These are half of Triton's speeds, so that the streams keep half of the thread's time.
_BYTES_PER_SECOND = 100e6
_VALUES_PER_SECOND = 4e6
_NEGLIGIBLE_SECONDS = 0.01


class Pacer:
    def __init__(self) -> None:
        self._free_at = 0.0

    async def wait_for_turn(self, outline: Outline) -> None:
        seconds = len(outline.text) / _BYTES_PER_SECOND + outline.num_values / _VALUES_PER_SECOND
        if seconds < _NEGLIGIBLE_SECONDS:
            return
        now = time.monotonic()
        turn = max(now, self._free_at)
        self._free_at = turn + seconds
        await asyncio.sleep(turn - now)
