"""Quantised checkpoints, streamed weights and the less common families, through Triton."""

import pytest
import torch

from support.checkpoints import assert_greedy, random_ids, write_tiny
from support.formats import write_quantised
from support.serving import Server, joined, rows

pytestmark = pytest.mark.slow

PROMPT, COUNT = random_ids(30, seed=0), 6


def answer_of(server):
    native = server.generate(input_ids=PROMPT, max_tokens=COUNT, ignore_eos=True)["output_ids"]
    tensors = rows(input_ids=PROMPT, input_lengths=len(PROMPT), request_output_len=COUNT, end_id=-1)
    assert joined(server.call("tensorrt_llm", **tensors).rest(), "output_ids")[-COUNT:] == native
    return native


@pytest.mark.parametrize(
    ("settings", "family"),
    [
        ({"quant_method": "awq", "bits": 4, "group_size": 32}, "llama"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 32}, "olmo2"),
        ({"quant_method": "fp8"}, "granite"),
    ],
)
@torch.no_grad()
def test_a_quantised_checkpoint(tmp_path, settings, family):
    model = write_quantised(tmp_path, settings, family)
    with Server(tmp_path, "--dtype=float32") as server:
        answer = answer_of(server)
    assert model(torch.tensor([PROMPT + answer])).logits[0, -COUNT - 1 : -1].argmax(1).tolist() == answer


def test_streamed_experts_and_their_record(tmp_path):
    write_tiny(tmp_path, "mixtral", num_local_experts=4)
    with Server(tmp_path, "--kernels=reference", "--gpu-weights-percent=0.25", "--enable-control") as server:
        assert_greedy(tmp_path, PROMPT, answer_of(server))
        server.operate("start_expert_record")
        server.generate(input_ids=PROMPT[:9], max_tokens=1)
        assert list(map(sum, server.operate("stop_expert_record")["tokens"])) == [2 * 9] * 2
