"""Decides which of the server's lines the user sees."""

import re
import sys
import threading
from collections import deque
from typing import IO

from headrace.base.logs import PREFIX

_TRITON_RECORD = re.compile(r"(?:([IWEF])\d{4} [\d:.]+|[\d:T-]+Z ([IWEF])) \d+ [^\]]+\] ")
_SIGNAL_NOTICE = re.compile(r"Signal \((2|15)\) received\.")


def _level_of(line: str, record: re.Match[str] | None, previous_level: str) -> str:
    """Returns Triton's letter for a line's log level. A line without one usually continues the line before it."""
    if _SIGNAL_NOTICE.fullmatch(line):
        return "I"
    if record:
        return record[1] or record[2]
    # Only a table continues an info record. Any other text has been written past Triton's logger.
    if previous_level == "I" and line and not line.startswith(("+", "|")):
        return "W"
    return previous_level


class ServerOutput:
    """Passes on Headrace's lines, and Triton's warnings once it serves. Keeps the rest to explain a failed start."""

    def __init__(self, pipe: IO[bytes], verbose: bool) -> None:
        self.serving = False
        self.explained = verbose
        """Whether the user has seen why the start failed, if it did."""
        self._verbose = verbose
        self._shown_at_startup: set[str] = set()
        self._complaints: deque[str] = deque(maxlen=200)
        self._thread = threading.Thread(target=self._read, args=[pipe], daemon=True)
        self._thread.start()

    def _read(self, pipe: IO[bytes]) -> None:
        level = "E"
        for raw in pipe:
            line = raw.decode(errors="replace").rstrip("\n")
            record = _TRITON_RECORD.match(line)
            level = _level_of(line, record, level)
            if line.startswith(PREFIX):
                self._show_headrace_line(line)
            elif self._verbose or (self.serving and level != "I"):
                print(line, file=sys.stderr, flush=True)
            elif line and level != "I" and (level != "W" or not record):
                self._complaints.append(line[record.end() :] if record else line)

    def _show_headrace_line(self, line: str) -> None:
        if not self.serving:
            if line.startswith(f"{PREFIX}error: "):
                self.explained = True
            # Every model that waits for an engine reports that engine's failure.
            if line in self._shown_at_startup and not self._verbose:
                return
            self._shown_at_startup.add(line)
        print(line, file=sys.stderr, flush=True)

    def wait(self, seconds: float) -> None:
        """Waits for the pipe to close, which it does once every process that the server started has ended."""
        self._thread.join(seconds)

    def complaint(self) -> str:
        """Returns the last errors that were not shown."""
        # After a wrong option, Triton prints its whole usage, all of it indented.
        lines = [line for line in self._complaints if not line[0].isspace()]
        return "\n".join(dict.fromkeys(lines[-8:]))
