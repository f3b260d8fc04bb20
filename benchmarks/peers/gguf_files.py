"""Makes the GGUF files that llama.cpp is measured on, with llama.cpp's own converter and quantizer."""

import importlib
import os
import runpy
import subprocess
import sys
from pathlib import Path
from typing import Any

from headrace.models.checkpoint.files import find_checkpoint, read_json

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
        convert(find_checkpoint(model), unfinished, llama_cpp, "f16")
    else:
        quantizer = Path(__file__).with_name("quantize_llama_cpp.py")
        _run(llama_cpp / "venv/bin/python", quantizer, gguf_of(model, "none", llama_cpp), unfinished, kind)
    return unfinished.rename(path)


def convert(checkpoint: Path, path: Path, llama_cpp: Path, dtype: str) -> None:
    _run(sys.executable, __file__, llama_cpp / "source", checkpoint, path, dtype)


def _run(*command: object) -> None:
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if result.returncode:
        raise RuntimeError(f"llama.cpp has failed: {result.stderr[-1000:]}")


def _convert(source: Path, checkpoint: Path, path: Path, dtype: str) -> None:
    """A checkpoint of random weights has no tokenizer, so the converter is made to write none."""
    sys.path[:0] = [os.fspath(source), os.fspath(source / "gguf-py")]
    base = importlib.import_module("conversion.base").TextModel
    if not (checkpoint / "tokenizer.model").exists():
        # The converter would import sentencepiece before it looks for the file.
        base._set_vocab_sentencepiece = lambda converter: (checkpoint / "tokenizer.model").stat()
    if not (checkpoint / "tokenizer_config.json").exists():
        initialize = base.__init__

        def without_vocabulary(converter: Any, *arguments: object, **options: object) -> None:
            initialize(converter, *arguments, **options)
            converter.set_vocab = lambda: _write_no_vocabulary(converter)

        base.__init__ = without_vocabulary
    sys.argv = ["convert", os.fspath(checkpoint), f"--outtype={dtype}", f"--outfile={path}"]
    if read_json(checkpoint / "config.json")["model_type"].startswith("qwen3_5"):
        sys.argv.append("--no-mtp")
    runpy.run_path(os.fspath(source / "convert_hf_to_gguf.py"), run_name="__main__")


def _write_no_vocabulary(converter: Any) -> None:
    writer = converter.gguf_writer
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(converter.hparams["vocab_size"])


if __name__ == "__main__":
    _convert(Path(sys.argv[1]), Path(sys.argv[2]), Path(sys.argv[3]), sys.argv[4])
