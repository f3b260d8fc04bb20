"""Adapters against PEFT, their caches, and what is refused."""

import shutil
import threading

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForSeq2SeqLM

from headrace import RequestError, StartupError
from headrace.adapters.bank import AdapterBank
from support.adapters import adapted_logits, as_tensors, with_adapter, write_adapter
from support.checkpoints import assert_close, edit_json, logits_of, random_ids, reference_logits, write_tiny
from support.encoders import write_encoder, write_encoder_decoder
from support.library import FORMS_SWEPT_ON_CUDA, open_executor, request, run_together

PROMPT = random_ids(70, seed=0)
SCORED = {"max_tokens": 4, "ignore_eos": True, "return_generation_logits": True}


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    kinds = {
        "all": {},
        "half": {"dtype": torch.float16, "target_modules": ["q_proj", "v_proj"], "r": 3},
        "stabilised": {"dtype": torch.bfloat16, "use_rslora": True, "r": 20, "lora_alpha": 8},
        "patterned": {"rank_pattern": {"k_proj": 12, "layers.1.mlp.up_proj": 2}, "alpha_pattern": {"o_proj": 4}},
        "one layer": {"target_modules": ["down_proj"], "layers_to_transform": [1]},
    }
    return {
        name: write_adapter(tmp_path_factory.mktemp("adapter"), tiny, seed, **settings)
        for seed, (name, settings) in enumerate(kinds.items())
    }


@pytest.mark.parametrize("form", FORMS_SWEPT_ON_CUDA)
def test_a_mixed_batch_gives_pefts_logits(tiny, adapters, form):
    names, limits = [*adapters, None, "all"], {"max_loras": 3, "max_num_tokens": 100, "max_batch_size": 4}
    with open_executor(tiny, lora=adapters, kernels=form, max_lora_rank=20, overlap=True, **limits) as executor:
        results = run_together(executor, [request(PROMPT[:40], lora_name=name, **SCORED) for name in names])
    for name, result in zip(names, results, strict=True):
        base = reference_logits(tiny, PROMPT[:40], result.token_ids)
        wanted = adapted_logits(tiny, adapters[name], PROMPT[:40], result.token_ids) if name else base
        assert_close(logits_of(result), wanted)
        assert name is None or (wanted - base).abs().max() > 0.1
    assert [result.num_cached_tokens for result in results] == [0] * 6 + [32]


@pytest.mark.parametrize("options", [{}, {"dtype": "bfloat16", "quantization": "int8"}], ids=str)
def test_an_adapters_logits_do_not_depend_on_the_batch(tiny, adapters, options):
    requests = [request(random_ids(5 + seed, seed), lora_name=[*adapters][seed % 2], **SCORED) for seed in range(30)]
    with open_executor(tiny, lora=adapters, device="cpu", prefix_caching=False, **options) as executor:
        alone = [run_together(executor, [one])[0] for one in requests]
        for one, other in zip(alone, run_together(executor, requests), strict=True):
            assert torch.equal(logits_of(one), logits_of(other))


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("family", "module_ids"),
    [
        ({}, None),
        ({"family": "phi3", "pad_token_id": 0}, {"qkv_proj": 0, "o_proj": 4, "gate_up_proj": 5, "down_proj": 6}),
        ({"family": "gpt2"}, {"c_attn": 0, "c_fc": 5}),
        ({"family": "gemma2", "head_dim": 16}, None),
        ({"family": "mixtral", "num_local_experts": 4}, {"q_proj": 1, "o_proj": 4}),
    ],
)
def test_folders_and_tensors_agree_with_peft_in_each_family(tmp_path, family, module_ids):
    model = write_tiny(tmp_path / "model", **family)
    folder = write_adapter(tmp_path / "adapter", model, **{"target_modules": [*module_ids]} if module_ids else {})
    tensors, converted = as_tensors(folder, *[module_ids] * bool(module_ids)), tmp_path / "converted"
    converted.mkdir()
    for name, values in tensors.items():
        np.save(converted / f"model.{name}.npy", np.array(values)[None])
    uses = [{"lora_name": "a"}, {"lora_task_id": 7, **tensors}, {"lora_task_id": 7}, {"lora_task_id": 9}]
    with open_executor(model, lora={"a": folder, "9": converted}) as executor:
        for result in run_together(executor, [request(PROMPT, **use, **SCORED) for use in uses]):
            assert_close(logits_of(result), adapted_logits(model, folder, PROMPT, result.token_ids))


@torch.no_grad()
def test_encoders_and_cross_attention_take_adapters(tmp_path):
    write_encoder_decoder(tmp_path / "t5", "t5")
    folder, ids = write_adapter(tmp_path / "a", tmp_path / "t5", kind=AutoModelForSeq2SeqLM), torch.tensor([PROMPT])
    with open_executor(tmp_path / "t5", lora={"a": folder}) as executor:
        _, result = run_together(executor, [request(PROMPT, lora_name=name, **SCORED) for name in (None, "a")])
    reference = with_adapter(tmp_path / "t5", folder, AutoModelForSeq2SeqLM)
    assert_close(
        logits_of(result), reference(ids, decoder_input_ids=torch.tensor([[1, *result.token_ids[:-1]]])).logits[0]
    )

    write_encoder(tmp_path / "bert")
    folder = write_adapter(tmp_path / "b", tmp_path / "bert", kind=AutoModel, target_modules=["query", "output.dense"])
    with open_executor(tmp_path / "bert", lora={"b": folder}) as executor:
        embedding = executor.generate(PROMPT, lora_name="b").embedding
    assert_close(embedding, with_adapter(tmp_path / "bert", folder, AutoModel)(ids).last_hidden_state[0].mean(0))


def test_new_weights_under_an_old_name_share_no_blocks(tiny, adapters, tmp_path):
    folder = shutil.copytree(adapters["all"], tmp_path / "own")
    with open_executor(tiny, lora={"own": folder}) as executor:
        executor.generate(PROMPT, lora_name="own", **SCORED)
        executor.generate(PROMPT, lora_task_id=1, **as_tensors(adapters["all"]), **SCORED)
        shutil.copytree(adapters["stabilised"], folder, dirs_exist_ok=True)
        by_name = executor.generate(PROMPT, lora_name="own", **SCORED)
        executor.generate([5], lora_task_id=1, **as_tensors(adapters["half"]), **SCORED)
        with pytest.raises(RequestError, match="does not fit"):
            executor.generate([5], lora_task_id=1, lora_weights=[[1.0]], lora_config=[[1, 0, 8]])
        by_id = executor.generate(PROMPT, lora_task_id=1, **SCORED)
        (folder / "adapter_model.safetensors").write_bytes(b"half a file")
        with pytest.raises(RequestError, match="the adapter 'own' cannot be used: cannot read"):
            executor.generate(PROMPT, lora_name="own")
    for name, result in (("stabilised", by_name), ("half", by_id)):
        assert result.num_cached_tokens == 0
        assert_close(logits_of(result), adapted_logits(tiny, adapters[name], PROMPT, result.token_ids))


def test_the_caches_evict_all_but_what_is_pinned(tiny, adapters, monkeypatch):
    packed, loaded, pack, load = [], [], AdapterBank.pack, AdapterBank.load
    monkeypatch.setattr(AdapterBank, "pack", lambda *args: packed.append(args[2]) or pack(*args))
    monkeypatch.setattr(AdapterBank, "load", lambda *args: loaded.append(args[2].pinned_as) or load(*args))
    lora, tensors = {"kept": adapters["half"], "other": adapters["all"]}, as_tensors(adapters["all"])
    with open_executor(tiny, lora=lora, pinned_loras="kept", max_loras=2, lora_cache_bytes="180KB") as executor:
        first = [executor.generate(PROMPT, lora_name=name, max_tokens=9).token_ids for name in lora]
        for task_id in (1, 2):
            scaled = tensors | {"lora_weights": tensors["lora_weights"] / (1 + task_id)}
            executor.generate(PROMPT, lora_task_id=task_id, max_tokens=1, **scaled)
        with pytest.raises(RequestError, match="lora_task_id 1 is unknown, or was evicted"):
            executor.generate(PROMPT, lora_task_id=1)
        assert [executor.generate(PROMPT, lora_name=name, max_tokens=9).token_ids for name in lora] == first
    assert packed == loaded == ["kept", None, None, None, None]


@pytest.mark.parametrize("stage", ["pack", "_copy"])
def test_others_run_while_an_adapter_loads(tiny, adapters, monkeypatch, stage):
    gate, original = threading.Event(), getattr(AdapterBank, stage)
    monkeypatch.setattr(AdapterBank, stage, lambda *args: gate.wait(60) and original(*args))
    with open_executor(tiny, max_loras=1) as executor:
        waiting = executor.enqueue_request(request(PROMPT, lora_task_id=1, **as_tensors(adapters["all"]), **SCORED))
        assert executor.generate(PROMPT, max_tokens=20, ignore_eos=True).num_output_tokens == 20
        assert executor.get_num_responses_ready(waiting) == 0
        gate.set()
        assert executor.await_responses(waiting)[0].result.num_output_tokens == 4


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "it has no tensor .*lora_magnitude_vector"),
        ({"peft_type": "IA3"}, "peft_type 'IA3'"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "all"}, "bias 'all'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights 'pissa'"),
        ({"r": 65}, r"rank 65; the limit is 64 \(max_lora_rank\)"),
        ({"r": 4}, r"has shape \[8, \d+\], but this model needs \[4, \d+\]"),
        ({"lora_alpha": 1e9, "dtype": "float16"}, "not finite"),
        ({"rank_pattern": {"(": 1}}, "not as PEFT"),
    ],
)
def test_other_kinds_of_adapter_are_refused(tiny, adapters, tmp_path, changes, message):
    edit_json(shutil.copytree(adapters["all"], tmp_path / "a") / "adapter_config.json", **changes)
    with pytest.raises(StartupError, match=f"the adapter 'a' cannot be used: .*{message}"):
        open_executor(tiny, lora={"a": tmp_path / "a"}, dtype=changes.get("dtype"))


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize(
    ("other", "targets", "message"),
    [
        ({"num_hidden_layers": 3}, ["q_proj"], "it changes model.layers.2.self_attn.q_proj"),
        ({"num_hidden_layers": 1}, ["q_proj"], "made for another model"),
        ({"hidden_size": 48}, ["q_proj"], "but this model needs"),
        ({"vocab_size": 200, "hidden_size": 48}, ["lm_head"], "lm_head.* but this model needs"),
    ],
)
def test_an_adapter_for_another_model_is_refused(tiny, tmp_path, other, targets, message):
    folder = write_adapter(tmp_path / "a", write_tiny(tmp_path / "other", **other), target_modules=targets)
    with pytest.raises(StartupError, match=message):
        open_executor(tiny, lora={"a": folder})


def test_a_pickled_adapter_needs_the_operators_word(tiny, adapters, tmp_path):
    stored = shutil.copytree(adapters["all"], tmp_path / "a") / "adapter_model.safetensors"
    torch.save(load_file(stored), stored.with_suffix(".bin"))
    stored.unlink()
    with pytest.raises(StartupError, match="unless allow_pickle"):
        open_executor(tiny, lora={"a": stored.parent})
    with open_executor(tiny, lora={"a": stored.parent}, allow_pickle=True) as executor:
        result = executor.generate(PROMPT, lora_name="a", **SCORED)
    assert_close(logits_of(result), adapted_logits(tiny, adapters["all"], PROMPT, result.token_ids))


def test_bad_requests_name_their_cause(tiny, adapters):
    row = np.ones((1, 8 * 144), np.float32)
    cases = [
        ({"lora_name": "al"}, "unknown adapter 'al'; did you mean 'all'"),
        ({"lora_task_id": 3}, "lora_task_id 3 is unknown"),
        ({"lora_name": "all", "lora_task_id": 3}, "cannot be combined"),
        ({"lora_weights": row, "lora_config": [[1, 0, 8]]}, "without lora_task_id"),
        ({"lora_task_id": 3, "lora_config": [[1, 0, 8]]}, "without lora_weights"),
        *(
            ({"lora_task_id": 3, "lora_weights": weights, "lora_config": config}, message)
            for weights, config, message in [
                (row, [], "for each of 1 rows"),
                (row, [[1, 2, 8]], "module id 1 in layer 2"),
                (row, [[13, 0, 8]], "module id 13"),
                (row, [[1, 0, 65]], "rank 65"),
                (row, [[2, 0, 8]], "row 0 must have 768 values, and then only zeros"),
                (row, [[5, 0, 8]], "row 0 must have 1376 values"),
                (row.repeat(2, 0), [[1, 0, 8]] * 2, "twice"),
                (row * np.nan, [[1, 0, 8]], "finite"),
            ]
        ),
    ]
    with open_executor(tiny, lora=adapters) as executor:
        for options, message in cases:
            with pytest.raises(RequestError, match=message):
                executor.generate([5], **options)
    with open_executor(tiny, max_loras=0) as executor, pytest.raises(RequestError, match="max_loras"):
        executor.generate([5], lora_task_id=1)
