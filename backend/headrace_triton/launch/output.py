"""Decides which of the server's lines the user sees."""

import re
import sys
import threading
from collections import deque
from typing import IO

from headrace.base.logs import PREFIX

_TRITON_RECORD = re.compile(r"(?:([IWEF])\d{4} [\d:.]+|[\d:T-]+Z ([IWEF])) \d+ [^\]]+\] ")
_SIGNAL_NOTICE = re.compile(r"Signal \((2|15)\) received\.")


class ServerOutput:
    """Passes on Headrace's lines, and Triton's warnings once it serves. Keeps the rest to explain a failed start."""

    def __init__(self, pipe: IO[bytes], verbose: bool) -> None:
        self.serving = False
        self.explained = verbose
        self._verbose = verbose
        self._said: set[str] = set()
        self._complaints: deque[str] = deque(maxlen=200)
        self._thread = threading.Thread(target=self._read, args=[pipe], daemon=True)
        self._thread.start()

    def _read(self, pipe: IO[bytes]) -> None:
        level = "E"
        for raw in pipe:
            line = raw.decode(errors="replace").rstrip("\n")
            if record := _TRITON_RECORD.match(line):
                level = record[1] or record[2]
            elif not line.startswith(("+", "|")) and line and level == "I":
                level = "W"  # not the rest of a table, so something wrote past Triton's logger
            if _SIGNAL_NOTICE.fullmatch(line):
                level = "I"
            ours = line.startswith(PREFIX)
            self.explained |= line.startswith(f"{PREFIX}error: ") and not self.serving
            # Every model that waits for an engine reports that engine's failure.
            if ours and not self.serving and not self._verbose and line in self._said:
                continue
            self._said |= {line} if ours and not self.serving else set()
            if ours or self._verbose or (self.serving and level != "I"):
                print(line, file=sys.stderr, flush=True)
            elif line and level != "I" and (level != "W" or not record):
                self._complaints.append(line[record.end() :] if record else line)

    def wait(self, seconds: float) -> None:
        """The pipe closes once every process that the server started has ended."""
        self._thread.join(seconds)

    def complaint(self) -> str:
        # After a wrong option, Triton prints its whole usage, all of it indented.
        lines = [line for line in self._complaints if not line[0].isspace()]
        return "\n".join(dict.fromkeys(lines[-8:]))
