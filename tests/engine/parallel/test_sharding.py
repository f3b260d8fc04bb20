"""One model on several ranks, as real processes on Gloo, against transformers and against one device."""

import time

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file

from headrace import Executor, ExecutorConfig, StartupError, UnavailableError
from support.adapters import adapted_logits, write_adapter
from support.checkpoints import assert_close, assert_greedy, logits_of, random_ids, reference_logits, write_tiny
from support.encoders import random_rows, write_encoder, write_encoder_decoder
from support.families import MECHANISMS
from support.formats import write_quantized
from support.library import open_executor, preemptions, request, run_together
from support.serving import FOLLOWER, is_alive

pytestmark = pytest.mark.lengthy  # Each rank is a process that imports torch.

TENSOR, PIPELINE = {"tensor_parallel": 2}, {"pipeline_parallel": 2}
BOTH = TENSOR | PIPELINE
MIXTRAL = {"family": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
GEMMA = {"family": "gemma2", "head_dim": 16, "sliding_window": 20, "num_hidden_layers": 5}
WITH_MAMBA2 = ("granitemoehybrid", "nemotron_h")
SCORED = {"max_tokens": 8, "ignore_eos": True, "return_generation_logits": True}
PROMPTS = [random_ids(length, seed=length) for length in (1, 31, 45, 70)]


def slow(*values, **named):
    return pytest.param(*values, marks=pytest.mark.slow, **named)


def followers():
    return [one for one in psutil.Process().children() if is_alive(one) and FOLLOWER in one.cmdline()]


@pytest.mark.parametrize(
    ("model", "options"),
    [
        pytest.param({"num_key_value_heads": 1, "attention_bias": True}, TENSOR, id="fewer KV heads than ranks"),
        slow({"family": "gpt2"}, {"tensor_parallel": 3}, id="fused and tied, on three"),
        slow(GEMMA, BOTH, id="windows, output norms and uneven stages"),
        slow(MECHANISMS["minimax_m2"], TENSOR, id="norms over the heads of all ranks"),
        *(
            pytest.param(model, PIPELINE if family in WITH_MAMBA2 else BOTH, id=family, marks=pytest.mark.sweep)
            for family, model in MECHANISMS.items()
        ),
        slow({"num_hidden_layers": 3}, {"pipeline_parallel": 3}, id="three stages"),
        slow(MIXTRAL, BOTH | {"kernels": "reference"}, id="reference kernels"),
        slow(MIXTRAL, BOTH | {"kernels": "cuda"}, id="cuda kernels"),
        slow({}, TENSOR | {"kernels": "cuda"}, id="cuda kernels, overlapping"),
    ],
)
def test_logits_are_transformers(tmp_path, model, options):
    """The vocabulary has 211 ids, which no size divides."""
    write_tiny(tmp_path, **model)
    with open_executor(tmp_path, max_num_tokens=40, max_batch_size=4, overlap=True, **options) as executor:
        results = run_together(executor, [request(prompt, **SCORED) for prompt in PROMPTS])
        if "kernels" not in options:
            alone = executor.generate(PROMPTS[2], cache_salt="anew", **SCORED)
            assert torch.equal(logits_of(alone), logits_of(results[2]))
    for prompt, result in zip(PROMPTS, results, strict=True):
        assert_greedy(tmp_path, prompt, result.token_ids)
        assert_close(logits_of(result), reference_logits(tmp_path, prompt, result.token_ids))
    assert not followers()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", pytest.param("qwen3_moe", marks=pytest.mark.sweep)])
@torch.no_grad()
def test_reordered_4_bit_groups_split_by_tensor(tmp_path, family):
    model = write_quantized(tmp_path, {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True}, family)
    with open_executor(tmp_path, dtype="float32", **TENSOR) as executor:
        result = executor.generate(PROMPTS[1], max_tokens=1, return_generation_logits=True)
    assert_close(logits_of(result), model(torch.tensor([PROMPTS[1]])).logits[0, -1:])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["t5", "whisper", "bert", pytest.param("bart", marks=pytest.mark.sweep)])
def test_encoders_split_by_tensor(tmp_path, name):
    prompt, asked = random_ids(40, seed=0), SCORED
    if name == "bert":
        write_encoder(tmp_path, num_attention_heads=4)
        asked = {}
    else:
        write_encoder_decoder(tmp_path, name, **{"num_heads": 4} if name == "t5" else {"decoder_attention_heads": 4})
    if name == "whisper":
        prompt, asked = [], SCORED | {"encoder_input_features": random_rows(80, 8)}
    outputs = []
    for options in ({}, TENSOR):
        with open_executor(tmp_path, **options) as executor:
            result = executor.generate(prompt, **asked)
        outputs.append(result.embedding if name == "bert" else logits_of(result))
    assert_close(*outputs)
    with pytest.raises(StartupError, match="pipeline_parallel cannot be applied to an encoder"):
        open_executor(tmp_path, **PIPELINE)


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("mixtral"), **MIXTRAL)


@pytest.fixture(scope="module")
def adapter(tmp_path_factory, tiny):
    return write_adapter(tmp_path_factory.mktemp("adapter"), tiny)


@pytest.fixture(scope="module")
def sharded(tmp_path_factory, tiny, adapter):
    tiers = {"kv_cache_tokens": 256, "host_cache_bytes": "400KB", "storage": tmp_path_factory.mktemp("blocks")}
    others = {"lora": {"a": adapter}, "speculation": "ngram", "preemption_mode": "swap", "max_num_tokens": 50}
    with open_executor(tiny, **BOTH, **tiers, **others) as executor:
        yield executor


def test_an_adapter_gives_pefts_logits(sharded, tiny, adapter):
    adapted, plain = run_together(sharded, [request(PROMPTS[2], lora_name=name, **SCORED) for name in ("a", None)])
    assert_close(logits_of(adapted), adapted_logits(tiny, adapter, PROMPTS[2], adapted.token_ids))
    assert_close(logits_of(plain), reference_logits(tiny, PROMPTS[2], plain.token_ids))


def test_beams_samples_and_drafts_are_those_of_one_device(sharded, tiny):
    repeating = {"allowed_token_ids": [7, 8], "max_tokens": 30}
    ways = {"beam_width": 3, "max_tokens": 9}, {"n": 3, "temperature": 1.0, "seed": 1, "max_tokens": 9}, repeating
    with open_executor(tiny) as whole:
        got, wanted = ([one.generate([7, 8] * 17, **way) for way in ways] for one in (sharded, whole))
    assert got[2].drafts.num_accepted > 0
    for one, other in zip(got, wanted, strict=True):
        assert [own.token_ids for own in one.completions] == [own.token_ids for own in other.completions]


def test_blocks_come_back_from_every_tier(sharded, tiny):
    prompts, asked = [random_ids(70, seed) for seed in range(4)], {"max_tokens": 70, "ignore_eos": True}
    first = run_together(sharded, [request(prompt, **asked) for prompt in prompts])
    assert preemptions(sharded) > 0
    again = [sharded.generate(prompt, **asked) for prompt in prompts]
    time.sleep(0.2)  # for the last writes
    sharded.flush_cache()
    stored = sharded.generate(prompts[0], **asked)
    assert sum(one.metrics.cached_tokens["host"] for one in again) > 0
    assert stored.metrics.cached_tokens["storage"] == 64
    for prompt, result in zip([*prompts, *prompts, prompts[0]], [*first, *again, stored], strict=True):
        assert_greedy(tiny, prompt, result.token_ids)


def test_updates_and_released_memory_reach_every_rank(sharded, tiny, tmp_path):
    trained, before = write_tiny(tmp_path, seed=1), sharded.checksum_weights()
    sharded.update_weights_from_disk(path=trained)
    sharded.release_memory()
    sharded.resume_memory()
    assert_greedy(trained, PROMPTS[3], sharded.generate(PROMPTS[3], **SCORED).token_ids)
    assert sharded.checksum_weights()["device_checksum"] != before["device_checksum"]
    sharded.update_weights_from_tensors(tensors=load_file(tiny / "model.safetensors"))
    assert sharded.checksum_weights() == before
    assert sharded.health()["step_seconds"] > 0


@pytest.mark.slow
def test_routes_and_loads_come_from_every_stage(mixtral):
    reports = []
    for options in ({}, BOTH):
        with open_executor(mixtral, **options) as executor:
            routes = executor.generate(PROMPTS[2], max_tokens=4, return_routed_experts=True).routed_experts
            reports.append((routes, executor.get_expert_load()))
    assert all(map(np.array_equal, *reports))


@pytest.mark.slow
def test_a_pipeline_runs_half_the_batch_in_each_stage_and_fails_with_a_rank(long_winded):
    others = followers()
    with open_executor(long_winded, **PIPELINE) as executor:
        run_together(executor, [request([seed + 3], max_tokens=20, ignore_eos=True) for seed in range(6)])
        sizes = [step.inflight_batching_stats.num_gen_requests for step in executor.get_latest_iteration_stats()]
        assert sizes[1:] == [3] * 38
        request_id = executor.enqueue_request(request([5], ignore_eos=True))
        (follower,) = set(followers()) - set(others)
        follower.kill()
        (response,) = executor.await_responses(request_id, timeout=10)
    assert isinstance(response.error, UnavailableError)
    assert "rank 1" in response.error_msg


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_parallel": 3}, "tensor_parallel is 3, .* 6 heads, 2 KV heads and an MLP of 100; these do: 1, 2$"),
        ({"pipeline_parallel": 3}, "with 2 layers; these do: 1, 2$"),
        (TENSOR | {"device_ids": "0"}, "device_ids has 1 GPUs, but there are 2 ranks"),
        (TENSOR | {"device_ids": "1,1"}, "device_ids must be distinct"),
        (TENSOR | {"device_ids": "0,1", "device": "cpu"}, "device_ids names GPUs"),
        ({"device_ids": [900]}, "device_ids has 900, but torch"),
        (TENSOR | {"participant_ids": [0]}, "participant_ids has 1 ranks, but the engine has 2"),
        ({"expert_parallel": True}, "expert_parallel needs data_parallel"),
        ({"data_parallel": 2}, "an Executor is one engine"),
    ],
)
def test_a_layout_that_cannot_work_is_refused(tiny, options, message):
    with pytest.raises(StartupError, match=message):
        Executor(tiny, ExecutorConfig(**options))
