"""Makes the GGUF files that llama.cpp is measured on, with llama.cpp's own converter and quantizer."""

import importlib
import os
import runpy
import subprocess
import sys
from pathlib import Path
from typing import Any

from headrace.models.checkpoint.files import find_checkpoint, has_tokenizer

GGUF_TYPES = {"none": "F16", "int8": "Q8_0", "int4": "Q4_0"}
"""The type that stands beside each of Headrace's precisions."""


def gguf_of(model: str, precision: str, llama_cpp: Path) -> Path:
    """`precision` is one of Headrace's, or a GGUF type. The file is kept in the folder `llama_cpp`."""
    kind = GGUF_TYPES.get(precision, precision)
    path = llama_cpp / f"{Path(model).name}-{kind}.gguf"
    if path.exists():
        return path
    unfinished = path.with_suffix(".part")
    if kind == "F16":
        command = [sys.executable, __file__, llama_cpp / "source", find_checkpoint(model), unfinished]
    else:
        quantizer = Path(__file__).with_name("quantize_llama_cpp.py")
        command = [llama_cpp / "venv/bin/python", quantizer, gguf_of(model, "none", llama_cpp), unfinished, kind]
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    return unfinished.rename(path)


def _convert(source: Path, checkpoint: Path, path: Path) -> None:
    """A checkpoint of random weights has no tokenizer, so the converter is made to write none."""
    sys.path[:0] = [os.fspath(source), os.fspath(source / "gguf-py")]
    if not has_tokenizer(checkpoint):
        base = importlib.import_module("conversion.base").TextModel
        initialize = base.__init__

        def without_vocabulary(converter: Any, *arguments: object, **options: object) -> None:
            initialize(converter, *arguments, **options)
            converter.set_vocab = lambda: _write_no_vocabulary(converter)

        base.__init__ = without_vocabulary
    sys.argv = ["convert", os.fspath(checkpoint), "--outtype=f16", f"--outfile={path}"]
    runpy.run_path(os.fspath(source / "convert_hf_to_gguf.py"), run_name="__main__")


def _write_no_vocabulary(converter: Any) -> None:
    writer = converter.gguf_writer
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(converter.hparams["vocab_size"])


if __name__ == "__main__":
    _convert(*map(Path, sys.argv[1:]))
