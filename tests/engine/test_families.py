"""Each family against transformers, on tiny random checkpoints that transformers writes."""

import pytest
import torch

from headrace_kernels import FORMS
from support.checkpoints import assert_greedy, edit_json, random_ids, write_tiny
from support.library import open_executor, request, run_together


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 10000.0, **parameters}}


LLAMA3_ROPE = rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=32)
FAMILIES = {
    "qwen3": {"family": "qwen3", "head_dim": 16, "tie_word_embeddings": True},
    "gpt2": {"family": "gpt2"},
    "llama 2": {"num_key_value_heads": 6},
    "llama 3, sharded": {**LLAMA3_ROPE, "shard_size": "100KB"},
    "llama with biases": {"attention_bias": True, "mlp_bias": True},
    "linear scaling": rope("linear", factor=4.0),
    "dynamic scaling": rope("dynamic", factor=4.0),
    "mistral": {"family": "mistral", "head_dim": 24, "sliding_window": None},
    "qwen2": {"family": "qwen2"},
    "qwen2 with yarn": {"family": "qwen2", **rope("yarn", factor=4.0, original_max_position_embeddings=32)},
    "gpt2 scaled by layer": {"family": "gpt2", "scale_attn_by_inverse_layer_idx": True},
    "stored as bfloat16": {"dtype": torch.bfloat16},
    "stored as float16": {"dtype": torch.float16},
}
# The interpreter is slow, and the first two families reach every branch of the kernels.
CASES = [(name, form) for name in FAMILIES for form in FORMS if form != "cuda" or name in list(FAMILIES)[:2]]


@pytest.mark.parametrize(("name", "form"), CASES)
def test_greedy_tokens_are_transformers(tmp_path, name, form):
    write_tiny(tmp_path, **FAMILIES[name])
    prompts = [random_ids(length, seed=length) for length in (1, 31, 45)]
    options = {"dtype": "float32", "kernels": form, "max_num_tokens": 40, "max_batch_size": 4, "overlap": True}
    with open_executor(tmp_path, **options) as executor:
        results = run_together(executor, [request(prompt, max_tokens=8, ignore_eos=True) for prompt in prompts])
    for prompt, result in zip(prompts, results, strict=True):
        assert len(result.token_ids) == 8
        assert_greedy(tmp_path, prompt, result.token_ids)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_stays_near_transformers(tiny, dtype):
    prompt = random_ids(70, seed=0)
    with open_executor(tiny, dtype=dtype) as executor:
        assert_greedy(tiny, prompt, executor.generate(prompt, max_tokens=40, ignore_eos=True).token_ids, tie=0.2)


def test_the_generation_config_gives_defaults_and_every_eos_id(tmp_path):
    prompt = random_ids(9, seed=0)
    with open_executor(write_tiny(tmp_path)) as executor:
        greedy = executor.generate(prompt, max_tokens=12).token_ids
        sampled = executor.generate(prompt, max_tokens=12, temperature=3, top_k=7, seed=1, ignore_eos=True).token_ids
    edit_json(tmp_path / "generation_config.json", eos_token_id=[2, greedy[5]], do_sample=True, temperature=3, top_k=7)
    with open_executor(tmp_path) as executor:
        assert executor.generate(prompt, temperature=0).token_ids == greedy[: greedy.index(greedy[5]) + 1]
        assert executor.generate(prompt, max_tokens=12, seed=1, ignore_eos=True).token_ids == sampled
        assert len({tuple(executor.generate(prompt, max_tokens=12).token_ids) for _ in range(5)}) > 1
