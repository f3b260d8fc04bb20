"""llama.cpp, one request after another, on a GGUF file. Answers each line of requests with their counts."""

import json
import os
import sys

import llama_cpp
import numpy as np


def _generate(model: llama_cpp.Llama, prompt: list[int], count: int) -> int:
    """Bypasses the wrapper's own sampler, which would add its Python to llama.cpp's time."""
    model.reset()
    answer: list[int] = []
    while len(answer) < count:
        model.eval(answer[-1:] or prompt)
        logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(model.ctx, -1), [model.n_vocab()])
        answer.append(int(logits.argmax()))
    return len(answer)


def main(path: str) -> None:
    threads = len(os.sched_getaffinity(0))
    sizes = {"n_ctx": 4096, "n_threads": threads, "n_threads_batch": threads}
    model = llama_cpp.Llama(path, use_mmap=False, flash_attn=True, verbose=False, **sizes)
    for line in sys.stdin:
        print(json.dumps([_generate(model, *request) for request in json.loads(line)]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
