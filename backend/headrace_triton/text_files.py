"""Reads the text files that people write and save with any editor: model configs, settings, API keys and batches."""

import codecs
import io
from pathlib import Path

from headrace.base.errors import StartupError


def read_text_file(path: Path, *, replace_errors: bool = False) -> str:
    """Reads UTF-8, with or without a byte order mark, or UTF-16 with one. Every line ending becomes a newline.

    Other bytes raise a `StartupError` that names the file. A caller that needs only the file's ASCII parts passes
    `replace_errors`, so that a comment may be in any encoding. `OSError` is left to the caller.
    """
    try:
        with open_text_file(path, "replace" if replace_errors else "strict") as file:
            return file.read()
    except UnicodeDecodeError as error:
        raise StartupError(f"cannot read {path}: {error}; save it as UTF-8") from None


def open_text_file(path: Path, errors: str) -> io.TextIOWrapper:
    """Opens what `read_text_file` reads, for a file that may be too large for memory."""
    file = open(path, "rb")  # noqa: SIM115 (the wrapper closes it)
    is_utf16 = file.peek().startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return io.TextIOWrapper(file, "utf-16" if is_utf16 else "utf-8-sig", errors)
