"""Reads the text files that people write and save with any editor: model configs, settings and API keys."""

import codecs
import io
from pathlib import Path

from headrace.base.errors import StartupError


def read_text_file(path: Path, *, replace_errors: bool = False) -> str:
    """Reads UTF-8, with or without a byte order mark, or UTF-16 with one. Every line ending becomes a newline.

    Other bytes raise a `StartupError` that names the file. A caller that needs only the file's ASCII parts passes
    `replace_errors`, so that a comment may be in any encoding. `OSError` is left to the caller.
    """
    content = path.read_bytes()
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    encoding = "utf-16" if is_utf16 else "utf-8-sig"
    try:
        return io.TextIOWrapper(io.BytesIO(content), encoding, "replace" if replace_errors else "strict").read()
    except UnicodeDecodeError as error:
        raise StartupError(f"cannot read {path}: {error}; save it as UTF-8") from None
