"""Quantizes a GGUF file with llama.cpp. It takes the two paths, and a type such as Q4_0 or Q4_K_M."""

import ctypes
import sys

import llama_cpp


def main(source: str, target: str, kind: str) -> int:
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    return int(llama_cpp.llama_model_quantize(source.encode(), target.encode(), ctypes.byref(options)))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
