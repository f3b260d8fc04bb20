"""Sets up logging for Headrace's own programs. As a library, Headrace leaves logging to its caller."""

import logging

PREFIX = "headrace: "
"""Every line starts with this, so that `headrace serve` can tell Headrace's lines from Triton's."""


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level = "" if record.levelno <= logging.INFO else f"{record.levelname.lower()}: "
        return "\n".join(PREFIX + line for line in (level + super().format(record)).splitlines())


def log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    for package in ("headrace", "headrace_triton"):
        logger = logging.getLogger(package)
        logger.handlers = [handler]
        logger.propagate = False
        logger.setLevel(logging.INFO)
