"""GGUF files are served as the weights that the gguf package reads from them."""

import importlib
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer

from headrace import ExecutorConfig, StartupError
from headrace.models.gguf.unpacking import unpack
from headrace.models.loading import open_model
from support.checkpoints import (
    SMOLLM,
    TINY_VOCABULARY,
    assert_close,
    logits_of,
    random_ids,
    reference_of,
    write_tiny,
)
from support.families import MECHANISMS
from support.gguf_files import MIXED, write_gguf
from support.library import open_executor

PROMPT = random_ids(40, seed=0)
ROOT = Path(__file__).parents[3]
LLAMA_CPP = ROOT / "build/llama_cpp"
needs_llama_cpp = pytest.mark.skipif(not (LLAMA_CPP / ".built").exists(), reason="`make benchmark` builds llama.cpp")


@torch.no_grad()
def both_logits(path, model, **options):
    with open_executor(path, **options) as executor:
        served = logits_of(executor.generate(PROMPT, max_tokens=1, return_generation_logits=True))
    return served, model(torch.tensor([PROMPT])).logits[0, -1:]


def unpacked(path, parts=None):
    """Does in this process what a server has another do, which takes some seconds to start."""
    folder = path.parent / "unpacked"
    folder.mkdir()
    unpack(folder, parts or [path])
    return folder


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "tiny-Q4_K_M.gguf"
    model = write_gguf(path, keys={"general.sampling.temp": 0.6})
    return path, unpacked(path), model


@pytest.mark.parametrize("kernels", ["cpu", "reference", pytest.param("cuda", marks=pytest.mark.sweep)])
def test_a_file_of_mixed_types(mixed, kernels):
    _, folder, model = mixed
    assert_close(*both_logits(folder, model, dtype="float32", kernels=kernels, quantization="gguf", max_batch_size=2))


def test_the_default_precision_rounds_the_inputs_only_a_little(mixed):
    _, folder, model = mixed
    served, wanted = both_logits(folder, model)
    assert (torch.as_tensor(served) - wanted).abs().max() < 0.05 * wanted.abs().max()


def test_the_tokenizer_the_template_and_the_ends_of_an_answer(mixed):
    opened = open_model(str(mixed[1]), ExecutorConfig().load_config)
    # SmolLM's rules split digits, so the merge of 1 and 2 never applies.
    assert Tokenizer.from_str(opened.tokenizer.serialized).encode("<|im_start|>12").tokens == ["<|im_start|>", "1", "2"]
    assert opened.raw_config["eos_token_id"] == [256, 257]
    assert "<|im_start|>assistant" in (mixed[1] / "chat_template.jinja").read_text()
    assert transformers.GenerationConfig.from_pretrained(mixed[1]).temperature == 0.6


@pytest.mark.parametrize(
    ("keys", "refused_when_greedy", "refused_when_sampling"),
    [
        ({"mirostat": 0, "mirostat_tau": 5.0, "xtc_probability": 0.0, "penalty_last_n": 64}, [], []),
        ({"mirostat": 2, "xtc_threshold": 0.1}, [], ["mirostat"]),
        ({"penalty_repeat": 1.1, "penalty_last_n": 64}, ["penalty_last_n"], ["penalty_last_n"]),
        ({"a_later_sampler": 1}, ["a_later_sampler"], ["a_later_sampler"]),
    ],
)
def test_sampling_keys_that_cannot_be_applied_are_refused(tmp_path, keys, refused_when_greedy, refused_when_sampling):
    write_gguf(tmp_path / "tiny.gguf", keys={f"general.sampling.{key}": value for key, value in keys.items()})
    rules = open_model(str(unpacked(tmp_path / "tiny.gguf")), ExecutorConfig().load_config).generation.rules
    for mode, refused in (("greedy", refused_when_greedy), ("sampling", refused_when_sampling)):
        assert rules.unsupported.get(mode, []) == [f"general.sampling.{key}" for key in refused]


def test_an_unknown_way_of_splitting_text_gives_no_tokenizer_rather_than_a_wrong_one(tmp_path):
    write_gguf(tmp_path / "a.gguf", keys={"tokenizer.ggml.pre": "tomorrow"})
    assert open_model(str(unpacked(tmp_path / "a.gguf")), ExecutorConfig().load_config).tokenizer is None


def test_a_type_without_a_kernel_is_converted(tmp_path):
    model = write_gguf(tmp_path / "a.gguf", MIXED | {"ffn_down": "IQ4_NL"})
    served, wanted = both_logits(unpacked(tmp_path / "a.gguf"), model, dtype="float32")
    assert (torch.as_tensor(served) - wanted).abs().max() < 0.05 * wanted.abs().max()


@pytest.mark.lengthy
def test_a_model_in_several_files_on_the_hub(tmp_path, monkeypatch):
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()
    model = write_gguf(snapshot / "tiny-Q4_K_M.gguf", max_tensors=12)
    (snapshot / "mmproj-Q4_K_M.gguf").touch()
    (snapshot / "tiny-Q4_K_S.gguf").touch()
    monkeypatch.setattr("headrace.models.checkpoint.hub.download_matching", lambda *args, **options: snapshot)
    monkeypatch.setattr("headrace.models.gguf.locating.cache_folder", lambda name: tmp_path)
    assert_close(*both_logits("someone/tiny-GGUF:q4_k_m", model, dtype="float32"))
    with pytest.raises(StartupError, match=r"someone/tiny-GGUF has no GGUF file of the type Q4_K$"):
        open_executor("someone/tiny-GGUF:Q4_K")
    (snapshot / "tiny-Q4_K_M-00002-of-00002.gguf").unlink()
    with pytest.raises(StartupError, match=r"00002-of-00002\.gguf is missing"):
        open_executor(snapshot / "tiny-Q4_K_M-00001-of-00002.gguf")


@pytest.mark.parametrize("share", [0, 0.001, 0.5, 0.999])
def test_a_truncated_file_is_refused(mixed, tmp_path, share):
    path = Path(shutil.copy(mixed[0], tmp_path))
    os.truncate(path, int(share * path.stat().st_size))
    with pytest.raises(StartupError, match="is truncated, damaged, or no GGUF file"):
        unpacked(path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"keys": {"general.architecture": "rwkv7"}}, "architecture 'rwkv7' is not supported; these are: gemma3"),
        ({"keys": {"llama.attention.clamp_kqv": 8.0}}, "llama.attention.clamp_kqv = 8.0 is not supported"),
        ({"keys": {"llama.attention.head_count": 0}}, "its metadata is inconsistent"),
        ({"keys": {"llama.block_count": 1}}, r"the tensor blk\.1\..* which its architecture does not explain"),
        ({"keys": {"llama.block_count": 3}}, r"no tensor model\.layers\.2"),
        ({"keys": {"llama.feed_forward_length": 256}}, r"gate_proj\.weight has shape \[512, 256\]"),
        ({"tensors": {"blk.0.attn_sinks.weight": np.ones(8, "f4")}}, "attn_sinks.weight, which its architecture"),
    ],
)
def test_an_inconsistent_file_is_refused_with_its_cause(tmp_path, changes, message):
    write_gguf(tmp_path / "a.gguf", **changes)
    with pytest.raises(StartupError, match=message):
        open_executor(unpacked(tmp_path / "a.gguf"))


def test_a_file_that_has_been_replaced_is_not_read_by_its_old_index(tmp_path):
    write_gguf(tmp_path / "a.gguf")
    folder = unpacked(tmp_path / "a.gguf")
    write_gguf(tmp_path / "a.gguf", MIXED | {"attn_q": "Q4_0"})
    with pytest.raises(StartupError, match="has changed"):
        open_executor(folder)


@pytest.fixture
def converted(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("peers.gguf_files")


LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 500.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 500.0}
ORIGINAL = {"original_max_position_embeddings": 128}
CONVERTED = {
    "llama": {"family": "llama", "rope_parameters": LLAMA3 | ORIGINAL, "attention_bias": True},
    "mixtral": {"family": "mixtral", "num_local_experts": 4},
    "qwen2": {"family": "qwen2", "rope_parameters": YARN | ORIGINAL},
    "qwen3": {"family": "qwen3", "head_dim": 16},
    "qwen3_moe": {"family": "qwen3_moe", "num_experts": 8, "moe_intermediate_size": 32, "norm_topk_prob": True},
    "granite": {"family": "granite", "logits_scaling": 2.0, "residual_multiplier": 0.5, "embedding_multiplier": 3.0},
    "gemma3": {
        "family": "gemma3_text",
        "num_hidden_layers": 6,
        "head_dim": 16,
        "query_pre_attn_scalar": 16,
        "sliding_window": 12,
    },
    "lfm2": MECHANISMS["lfm2"] | {"conv_bias": False},
    "qwen3_5_text": MECHANISMS["qwen3_5_text"],
    "qwen3_5_moe_text": MECHANISMS["qwen3_5_text"]
    | {
        "family": "qwen3_5_moe_text",
        "num_experts": 8,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 32,
    },
}


@pytest.mark.sweep
@needs_llama_cpp
@pytest.mark.parametrize("name", CONVERTED)
def test_each_architecture_as_llama_cpp_converts_it(tmp_path, converted, name):
    source = write_tiny(tmp_path / "source", **CONVERTED[name])
    if name == "gemma3":  # Its converter counts the tokens in this file.
        vocabulary = {"model": {"vocab": dict.fromkeys(range(TINY_VOCABULARY))}, "added_tokens": []}
        (source / "tokenizer.json").write_text(json.dumps(vocabulary))
    converted.convert(source, tmp_path / "a.gguf", LLAMA_CPP, "f32")
    assert_close(*both_logits(unpacked(tmp_path / "a.gguf"), reference_of(source)))


@pytest.mark.sweep
@needs_llama_cpp
@pytest.mark.parametrize("kind", ["Q4_0", "Q4_K_M", "Q8_0"])
def test_smollm_as_llama_cpp_quantizes_it(converted, kind):
    """transformers reads the same file with code of its own."""
    path = converted.gguf_of(SMOLLM, kind, LLAMA_CPP)
    model = transformers.AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name, dtype=torch.float32)
    assert_close(*both_logits(path, model, dtype="float32"))
    tokenizer = Tokenizer.from_str(open_model(str(path), ExecutorConfig().load_config).tokenizer.serialized)
    text = (ROOT / "docs/performance.md").read_text() + "<|im_start|>naïve  東京 😀"
    assert tokenizer.encode(text).ids == Tokenizer.from_pretrained(SMOLLM).encode(text).ids
