"""Decides which of the server's lines the user sees."""

import logging
import re
import sys
import threading
from collections import deque
from typing import IO

from headrace.base.logs import logs_json, read_line

logger = logging.getLogger(__name__)

_TRITON_RECORD = re.compile(r"(?:([IWEF])\d{4} [\d:.]+|[\d:T-]+Z ([IWEF])) \d+ [^\]]+\] ")
_SIGNAL_NOTICE = re.compile(r"Signal \((2|15)\) received\.")
_LOADED = re.compile(r"successfully loaded '([^']+)'")
_LOAD_FAILED = re.compile(r"(?:failed to load|Poll failed for model directory) '([^']+)'")
# Triton logs these on every machine without a GPU, and then goes on.
_ABOUT_A_MISSING_GPU = re.compile(r"CudaDriverHelper|CUDA (driver|memory pool)|pinned system memory|libcuda\.so")
_LEVELS = {"I": logging.INFO, "W": logging.WARNING, "E": logging.ERROR, "F": logging.CRITICAL}
_MAX_SHOWN_COMPLAINTS = 8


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
        self.settled_models: set[str] = set()
        """The models that Triton has loaded, or has failed to load."""
        self._verbose = verbose
        self._shown_at_startup: set[tuple[str, str]] = set()
        self._complaints: deque[str] = deque(maxlen=200)
        self._thread = threading.Thread(target=self._read, args=[pipe], daemon=True)
        self._thread.start()

    def _read(self, pipe: IO[bytes]) -> None:
        level = "E"
        for raw in pipe:
            line = raw.decode(errors="replace").rstrip("\n")
            if entry := read_line(line):
                self._show_headrace_line(line, entry)
                continue
            record = _TRITON_RECORD.match(line)
            level = _level_of(line, record, level)
            message = line[record.end() :] if record else line
            if not self.serving and (settled := _LOADED.search(message) or _LOAD_FAILED.search(message)):
                self.settled_models.add(settled[1])
            if self._verbose or (self.serving and level != "I"):
                self._show_triton_line(line, message, level)
            elif line and level != "I" and (level != "W" or not record):
                self._complaints.append(message)

    def _show_headrace_line(self, line: str, entry: tuple[str, str]) -> None:
        if not self.serving:
            if entry[0] == "error":
                self.explained = True
            # Every model that waits for an engine reports that engine's failure.
            if entry in self._shown_at_startup and not self._verbose:
                return
            self._shown_at_startup.add(entry)
        print(line, file=sys.stderr, flush=True)

    def _show_triton_line(self, line: str, message: str, level: str) -> None:
        if logs_json():
            logger.log(_LEVELS[level], "tritonserver: %s", message)
        else:
            print(line, file=sys.stderr, flush=True)

    def wait(self, seconds: float) -> None:
        """Waits for the pipe to close, which it does once every process that the server started has ended."""
        self._thread.join(seconds)

    def complaint(self) -> str:
        """Returns the last errors that were not shown. Those that say why a model did not load come last."""
        # After a wrong option, Triton prints its whole usage, all of it indented.
        lines = [line for line in self._complaints if not line[0].isspace()]
        failures = [line for line in lines if _LOAD_FAILED.search(line)]
        others = [line for line in lines if line not in failures and not _ABOUT_A_MISSING_GPU.search(line)]
        shown = [line.strip('"').replace("\\n", "\n").rstrip() for line in dict.fromkeys([*others, *failures])]
        return "\n".join(shown[-_MAX_SHOWN_COMPLAINTS:])
