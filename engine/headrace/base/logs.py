"""Sets up logging for Headrace's own programs. As a library, Headrace leaves logging to its caller.

A server's settings are environment variables, so that they reach each of its processes, under any Triton.
"""

import datetime
import json
import logging
import os
import re
from collections.abc import Sequence

from headrace.base.errors import StartupError
from headrace.base.messages import show

FORMAT_VARIABLE = "HEADRACE_LOG_FORMAT"
LEVEL_VARIABLE = "HEADRACE_LOG_LEVEL"
FORMATS = ("text", "json")
LEVELS = ("debug", "info", "warning", "error")

_MODEL_VARIABLE = "HEADRACE_LOGGED_MODEL"
_PACKAGES = ("headrace", "headrace_triton")
_TEXT_LINE = re.compile(r"\d{4}-[\d:.T-]+Z (debug|info|warning|error|critical) (?:\[.*?\] )?(.*)")


class _CommandFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level = "" if record.levelno <= logging.INFO else f"{record.levelname.lower()}: "
        return "\n".join(f"headrace: {line}" for line in (level + super().format(record)).splitlines())


class _ServerFormatter(logging.Formatter):
    """Each line of a text record has the whole heading, so that `headrace serve` can tell it from Triton's lines."""

    def __init__(self, is_json: bool, model: str | None) -> None:
        super().__init__()
        self._is_json = is_json
        self._model = model

    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.datetime.fromtimestamp(record.created, datetime.UTC)
        time = moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")
        level = record.levelname.lower()
        message = super().format(record)
        fields = getattr(record, "fields", {})
        if self._is_json:
            return json.dumps({"time": time, "level": level, "model": self._model, "message": message, **fields})
        heading = f"{time} {level} [{self._model}]" if self._model else f"{time} {level}"
        return "\n".join(f"{heading} {line}" for line in message.splitlines())


def log_for_command() -> None:
    """Logs in the short form that suits a command which ends at once."""
    _install(_CommandFormatter(), logging.INFO, _PACKAGES)


def log_to_stderr(model: str | None = None, libraries: Sequence[str] = ()) -> None:
    """Logs for a process of a server. The processes that it starts name the same `model` unless they give another."""
    if model is not None:
        os.environ[_MODEL_VARIABLE] = checkpoint_name(model)
    formatter = _ServerFormatter(logs_json(), os.environ.get(_MODEL_VARIABLE))
    _install(formatter, logging.getLevelName(_setting(LEVEL_VARIABLE, LEVELS, "info").upper()), _PACKAGES)
    _install(formatter, logging.WARNING, libraries)


def logs_json() -> bool:
    return _setting(FORMAT_VARIABLE, FORMATS, "text") == "json"


def format_as_json(message: str) -> str:
    """Returns the line that a JSON log would have for the message."""
    record = logging.makeLogRecord({"msg": message, "levelname": "INFO"})
    return _ServerFormatter(True, os.environ.get(_MODEL_VARIABLE)).format(record)


def log_request(logger: logging.Logger, entry: dict[str, object]) -> None:
    """Logs a request that has ended. The JSON is ASCII, so a client's text cannot pose as a line of the log."""
    logger.info("request %s", json.dumps(entry), extra={"fields": {"request": entry}})


def read_line(line: str) -> tuple[str, str] | None:
    """Returns the level and the message of a line of a server's log, or None if Headrace has not written it."""
    if line.startswith('{"time": '):
        try:
            record = json.loads(line)
            return record["level"], record["message"]
        except (ValueError, KeyError):
            return None
    match = _TEXT_LINE.fullmatch(line)
    return (match[1], match[2]) if match else None


def checkpoint_name(model: str) -> str:
    """Returns the Hub name of a folder in the Hub's cache. Any other name stays as it is."""
    match = re.search(r"/models--([^/]+)/snapshots/[^/]+/?$", model)
    return match[1].replace("--", "/") if match else model


def _setting(variable: str, choices: Sequence[str], default: str) -> str:
    value = os.environ.get(variable, "").lower() or default
    if value not in choices:
        raise StartupError(f"{variable} must be one of {', '.join(choices)}, not {show(value)}")
    return value


def _install(formatter: logging.Formatter, level: int, names: Sequence[str]) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(formatter)
    for name in names:
        logger = logging.getLogger(name)
        logger.handlers = [handler]
        logger.propagate = False
        logger.setLevel(level)
