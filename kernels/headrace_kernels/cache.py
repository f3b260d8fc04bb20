"""Finds the folder in which Headrace keeps what it could compute again. This module imports no torch."""

import os
from pathlib import Path


def cache_folder(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "headrace", name)
