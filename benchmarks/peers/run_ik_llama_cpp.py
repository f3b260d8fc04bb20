"""ik_llama.cpp, one request after another, on a GGUF file. Answers each line of requests with their counts."""

import json
import os
import sys

import numpy as np
from ik_llama_cpp import _ctypes_api, _internals


def _generate(context: _internals.IkContext, prompt: list[int], count: int) -> int:
    """Bypasses the wrapper's own sampler, which walks the vocabulary in Python."""
    context.kv_cache_clear()
    answer: list[int] = []
    while len(answer) < count:
        tokens = answer[-1:] or prompt
        batch = _internals.make_batch_range(tokens, pos_start=len(prompt) + len(answer) - len(tokens))
        if context.decode(batch):
            raise RuntimeError("ik_llama.cpp has failed to decode")
        _ctypes_api.llama_batch_free(batch)
        answer.append(int(np.ctypeslib.as_array(context.get_logits(), [context.model.n_vocab]).argmax()))
    return len(answer)


def main(path: str) -> None:
    # The library prints to the standard output, which carries the answers.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    context = _internals.IkContext(_internals.IkModel(path, use_mmap=False), n_threads=len(os.sched_getaffinity(0)))
    for line in sys.stdin:
        print(json.dumps([_generate(context, *request) for request in json.loads(line)]), file=answers, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
