"""Measures what quantized weights and an 8-bit cache cost in perplexity, on real text."""

import argparse
from pathlib import Path

from contenders import peer
from headrace import Executor, ExecutorConfig
from peers.gguf_files import gguf_of
from text import logprobs_of, perplexity, real_text
from workloads import MODEL

_PIECE_TOKENS = 1000
_PIECE_STARTS = range(0, 100_000, 10_000)
_SETTINGS: dict[str, dict[str, str]] = {
    "16-bit": {},
    "`--kv-cache-dtype int8`": {"kv_cache_dtype": "int8"},
    "`--quantization int8`": {"quantization": "int8"},
    "`--quantization int4`": {"quantization": "int4"},
}
_GGUF_TYPES = ("Q8_0", "Q4_K_M", "Q4_0")


def formats(llama_cpp: Path | None) -> dict[str, tuple[str, dict[str, str]]]:
    """Returns the model and the options of each row."""
    rows = {name: (MODEL, settings) for name, settings in _SETTINGS.items()}
    if llama_cpp:
        rows |= {f"GGUF, {kind}": (str(gguf_of(MODEL, kind, llama_cpp).absolute()), {}) for kind in _GGUF_TYPES}
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--openvino", type=Path, help="A folder with OpenVINO's `venv`, and its export in `int8`")
    parser.add_argument("--llama-cpp", type=Path, help="A folder with llama-cpp-python's `venv`, to make GGUF files")
    args = parser.parse_args()
    text = real_text()
    figures = {}
    pieces = [text[start:][:_PIECE_TOKENS] for start in _PIECE_STARTS]
    for name, (model, settings) in formats(args.llama_cpp).items():
        with Executor(model, ExecutorConfig.from_mapping({"device": "cpu"} | settings)) as executor:
            figures[name] = perplexity([one for piece in pieces for one in logprobs_of(executor, piece)])
    if args.openvino:
        with peer(args.openvino / "venv/bin/python", "score_openvino.py", args.openvino / "int8") as score:
            figures["OpenVINO, int8"] = perplexity(score(pieces))
    print("| | Perplexity | Change |\n|---|---|---|")
    for name, figure in figures.items():
        print(f"| {name} | {figure:.3f} | {figure / figures['16-bit'] - 1:+.2%} |")


if __name__ == "__main__":
    main()
