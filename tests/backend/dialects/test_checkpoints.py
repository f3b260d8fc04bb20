"""Quantized checkpoints, streamed weights and the less common families, through Triton."""

import json
import shutil

import pytest
import torch

from support.adapters import adapted_logits, write_adapter
from support.checkpoints import assert_close, assert_greedy, edit_json, random_ids, reference_logits, write_tiny
from support.families import HYBRIDS, MECHANISMS
from support.formats import write_quantized
from support.gguf_files import write_gguf
from support.serving import Server, joined, rows
from support.shrinking import write_shrunk
from support.variants import (
    DENSE_SPARSITY,
    SHORT_CONTEXT,
    write_bidirectional_embedder,
    write_llama_with_own_code,
    write_phi4_mini,
)

pytestmark = pytest.mark.slow

DIALECTS = "--dialects=native,tensorrt_llm"
PROMPT, COUNT = random_ids(30, seed=0), 6


def answer_of(server, prompt=PROMPT):
    native = server.generate(input_ids=prompt, max_tokens=COUNT, ignore_eos=True)["output_ids"]
    tensors = rows(input_ids=prompt, input_lengths=len(prompt), request_output_len=COUNT, end_id=-1)
    assert joined(server.call("tensorrt_llm", **tensors).rest(), "output_ids")[-COUNT:] == native
    return native


@pytest.mark.parametrize(
    ("settings", "family"),
    [
        pytest.param({"quant_method": "awq", "bits": 4, "group_size": 32}, "llama", marks=pytest.mark.sweep),
        pytest.param({"quant_method": "gptq", "bits": 4, "group_size": 32}, "olmo2", marks=pytest.mark.sweep),
        pytest.param({"quant_method": "fp8"}, "granite", marks=pytest.mark.sweep),
    ],
)
@torch.no_grad()
def test_a_quantized_checkpoint(tmp_path, settings, family):
    model = write_quantized(tmp_path, settings, family)
    with Server(tmp_path, DIALECTS, "--dtype=float32") as server:
        answer = answer_of(server)
    assert model(torch.tensor([PROMPT + answer])).logits[0, -COUNT - 1 : -1].argmax(1).tolist() == answer


@torch.no_grad()
def test_a_gguf_file(tmp_path):
    model = write_gguf(tmp_path / "tiny.gguf")
    with Server(tmp_path / "tiny.gguf", DIALECTS, "--dtype=float32") as server:
        answer = answer_of(server)
        assert server.generate(text_input="Hello", max_tokens=3, ignore_eos=True)["text_output"]
    assert model(torch.tensor([PROMPT + answer])).logits[0, -COUNT - 1 : -1].argmax(1).tolist() == answer


def test_a_hybrid_and_the_memory_of_its_states(tmp_path):
    write_tiny(tmp_path, **HYBRIDS["qwen4_moe_text"])
    prompt = random_ids(70, seed=0)
    with Server(tmp_path, DIALECTS, "--max-batch-size=4") as server:
        assert_greedy(tmp_path, prompt, answer_of(server, prompt))
        server.await_idle()
        assert server.metric("state_bytes_capacity") > 0 == server.metric("state_bytes_used")


@pytest.mark.sweep
@pytest.mark.parametrize("family", ["glm_moe_dsa", "gemma4_text", "mamba"])
def test_other_kinds_of_cache(tmp_path, family):
    write_tiny(tmp_path, **MECHANISMS.get(family, {"family": family}))
    with Server(tmp_path, DIALECTS, "--max-batch-size=4") as server:
        assert_greedy(tmp_path, PROMPT, answer_of(server))


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_dora_with_added_tokens(tmp_path):
    model = write_tiny(tmp_path / "model")
    settings = {"use_dora": True, "modules_to_save": ["embed_tokens", "lm_head"], "vocab_size": 220}
    adapter = write_adapter(tmp_path / "adapter", model, **settings)
    with Server(model, DIALECTS, f"--lora=a={adapter}") as server:
        answer = server.generate(input_ids=[215, *PROMPT], lora_name="a", max_tokens=COUNT)["output_ids"]
    assert adapted_logits(model, adapter, [215, *PROMPT], answer, 220).argmax(1).tolist() == answer


def test_streamed_experts_and_their_record(tmp_path):
    write_tiny(tmp_path, "mixtral", num_local_experts=4)
    with Server(tmp_path, DIALECTS, "--kernels=reference", "--gpu-weights-percent=0.25", "--enable-control") as server:
        assert_greedy(tmp_path, PROMPT, answer_of(server))
        server.operate("start_expert_record")
        server.generate(input_ids=PROMPT[:9], max_tokens=1)
        assert list(map(sum, server.operate("stop_expert_record")["tokens"])) == [2 * 9] * 2


def test_an_embedder_that_is_not_causal(tmp_path):
    text = "A channel brings water to the wheel."
    wanted = write_bidirectional_embedder(tmp_path).encode(text)
    with Server(tmp_path / "embedder", "--dialects=native,vllm") as server:
        assert_close(server.generate(text_input=text)["embedding"], wanted)
        answer = server.generate("vllm_model", text_input="", embedding_request=json.dumps({"input": text}))
        assert_close(json.loads(answer["text_output"]), wanted)


def test_phi4_minis_shape_with_a_long_context_and_dense_sparsity(tmp_path):
    original = write_phi4_mini(tmp_path / "original")
    folder = shutil.copytree(original, tmp_path / "sparse")
    edit_json(folder / "config.json", quantization_config=DENSE_SPARSITY)
    prompt = random_ids(3 * SHORT_CONTEXT, seed=0)
    with Server(folder, DIALECTS, "--max-model-len=8192", "--max-num-tokens=32", "--max-batch-size=4") as server:
        assert_greedy(original, prompt, answer_of(server, prompt))


@pytest.mark.sweep
def test_a_known_type_with_its_own_code(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    with Server(write_llama_with_own_code(tmp_path / "own"), "--trust-remote-code") as server:
        answer = answer_of(server)
    assert reference_logits(tiny, PROMPT, answer).argmin(1).tolist() == answer


@pytest.mark.sweep
def test_a_type_whose_config_lacks_the_usual_keys(tmp_path):
    with Server(write_shrunk(tmp_path, "ergo")) as server:
        assert_greedy(tmp_path, PROMPT, answer_of(server))
