"""Weights that are quantized as they load, through Triton."""

import numpy as np
import pytest

from support.checkpoints import COUNTING, COUNTING_IDS, GPT2
from support.library import open_executor
from support.serving import Server, rows


@pytest.mark.slow
@pytest.mark.parametrize("quantization", ["int8", pytest.param("int4", marks=pytest.mark.sweep)])
def test_every_dialect_answers_from_the_quantized_weights(quantization):
    with open_executor(GPT2, quantization=quantization) as executor:
        (wanted,) = executor.generate(COUNTING, max_tokens=6, logprobs=0).completions
    assert wanted.text == " 5, 6, 7,"
    with Server(GPT2, f"--quantization={quantization}", "--deterministic") as server:
        native = server.generate(text_input=COUNTING, max_tokens=6, logprobs=0)
        vllm = server.generate("vllm_model", text_input=COUNTING, parameters={"max_tokens": 6, "temperature": 0})
        tensors = rows(input_ids=COUNTING_IDS, input_lengths=8, request_output_len=6, return_log_probs=True)
        (core,) = server.call("tensorrt_llm", **tensors).rest()
    assert (native["text_output"], vllm["text_output"]) == (wanted.text, COUNTING + wanted.text)
    assert core["output_log_probs"] == [[[float(np.float32(one.chosen.logprob)) for one in wanted.scores]]]
