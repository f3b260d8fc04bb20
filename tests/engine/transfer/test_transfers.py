"""Prefill and decode apart: the blocks that move, the dialects that ask for it, and every way in which it fails."""

import json
import socket

import numpy as np
import psutil
import pytest
from safetensors.torch import load_file

from headrace import RequestError, StartupError
from support.adapters import write_adapter
from support.checkpoints import assert_close, logits_of, random_ids, write_tiny
from support.encoders import random_rows
from support.families import HYBRIDS
from support.launcher import free_ports
from support.library import FORMS_SWEPT_ON_CUDA, open_executor
from support.serving import Server, eventually, joined, rows

PREFILL = {"do_remote_decode": True, "do_remote_prefill": False, "remote_engine_id": None, "remote_block_ids": None}
PROMPT = random_ids(70, seed=0)
BRIEF = {"max_tokens": 5, "ignore_eos": True}
WINDOWS = {"max_attention_window": [40, 512], "sink_token_length": 4, "kv_cache_dtype": "int8"}


def handed_over(prefill, prompt=PROMPT, **options):
    return prefill.generate(prompt, kv_transfer_params=PREFILL, **options).kv_transfer_params


def figures(executor):
    return executor.loads()["transfers"]


@pytest.fixture
def roles():
    (port,) = free_ports(1)
    return {"transfer_port": port}, {"peers": [f"127.0.0.1:{port}"]}


@pytest.mark.parametrize("form", FORMS_SWEPT_ON_CUDA)
def test_only_the_last_token_is_computed_again(tiny, roles, form):
    common, asked = {"kernels": form, "max_batch_size": 2}, BRIEF | {"return_generation_logits": True}
    with open_executor(tiny, **roles[0], **common) as prefill, open_executor(tiny, **roles[1], **common) as decode:
        for length in (1, 33, 70):
            params = handed_over(prefill, prompt := random_ids(length, seed=length))
            result = decode.generate(prompt, kv_transfer_params=params, **asked)
            assert result.metrics.cached_tokens["peer"] == length - 1
            assert_close(logits_of(result), logits_of(prefill.generate(prompt, cache_salt="anew", **asked)))
        assert [figures(decode)[name] for name in ("transfers", "transfer_failures")] == [3, 0]
        eventually(lambda: figures(decode)["transfer_blocks_held"] == figures(prefill)["transfer_blocks_held"] == 0)


def test_a_recurrent_state_goes_along(roles, tmp_path):
    hybrid = write_tiny(tmp_path, **HYBRIDS["qwen3_5_text"])
    asked = BRIEF | {"return_generation_logits": True}
    with open_executor(hybrid, **roles[0]) as prefill, open_executor(hybrid, **roles[1]) as decode:
        result = decode.generate(PROMPT, kv_transfer_params=handed_over(prefill), **asked)
        assert result.metrics.cached_tokens["peer"] == 64
        assert_close(logits_of(result), logits_of(prefill.generate(PROMPT, cache_salt="anew", **asked)))


@pytest.mark.parametrize("layout", [WINDOWS, pytest.param({"tensor_parallel": 2}, marks=pytest.mark.slow)])
def test_features_go_along(tiny, roles, tmp_path, layout):
    common = {"lora": {"a": write_adapter(tmp_path, tiny)}, "max_num_tokens": 50, "overlap": True, **layout}
    ways = [
        {"lora_name": "a", "cache_salt": "b"},
        {"beam_width": 3},
        {"n": 2, "temperature": 1.0, "seed": 1},
        {"prompt_embedding_table": random_rows(1, 72)},
    ]
    with open_executor(tiny, **roles[0], **common) as prefill, open_executor(tiny, **roles[1], **common) as decode:
        for seed, way in enumerate(ways):
            prompt = random_ids(140, seed) + [211, 5] * ("prompt_embedding_table" in way)
            result = decode.generate(prompt, kv_transfer_params=handed_over(prefill, prompt, **way), **way, **BRIEF)
            assert result.num_cached_tokens == len(prompt) - 1
            assert result.completions == prefill.generate(prompt, **way | {"cache_salt": "anew"}, **BRIEF).completions


@pytest.mark.lengthy
def test_a_transfer_that_fails_is_recomputed_and_an_abandoned_one_is_freed(tiny, roles, tmp_path, caplog):
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        open_executor(tiny, **roles[0], transfer_expiry=0.5) as prefill,
    ):
        mute = silent.getsockname()[1]
        peers = [*roles[1]["peers"], f"127.0.0.1:{mute}"]
        with open_executor(tiny, peers=peers, transfer_timeout=0.3) as decode:
            wanted = prefill.generate(PROMPT, **BRIEF).token_ids

            def assert_recomputed(params):
                decode.flush_cache()
                result = decode.generate(PROMPT, kv_transfer_params=params, **BRIEF)
                assert (result.token_ids, result.num_cached_tokens) == (wanted, 0)

            abandoned = handed_over(prefill)
            assert (figures(prefill)["transfer_blocks_held"], prefill.loads()["tokens_used"]) == (3, 0)
            eventually(lambda: not figures(prefill)["transfer_blocks_held"])
            assert_recomputed(abandoned)
            assert_recomputed(abandoned | {"remote_port": mute})
            assert_recomputed(handed_over(prefill, random_ids(70, seed=1)))
            other = load_file(write_tiny(tmp_path, seed=1) / "model.safetensors")
            prefill.update_weights_from_tensors(tensors=other, weight_version="0")
            assert_recomputed(handed_over(prefill))
            last = handed_over(prefill)
            prefill.shutdown()
            assert_recomputed(last)
            assert [figures(decode)[name] for name in ("transfers", "transfer_failures")] == [0, 5]
    assert "prompts are computed again" in caplog.text


@pytest.mark.parametrize("op", ["flush_cache", "pause", "release_memory", "update_weights_from_disk", "failure"])
def test_a_peer_never_waits_for_blocks_that_no_step_will_copy(tiny, roles, op):
    with open_executor(tiny, **roles[0]) as prefill, open_executor(tiny, **roles[1], transfer_timeout=600) as decode:
        wanted = decode.generate(PROMPT, cache_salt="anew", **BRIEF).token_ids
        loop, step = prefill._loop, prefill._loop.step

        def step_and_pause():
            deltas = step()
            loop.is_paused = any(delta.summary for delta in deltas)
            return deltas

        loop.step = step_and_pause
        params = handed_over(prefill)
        if op == "failure":
            loop.call(lambda: loop.engine.scheduler.abandon([loop.engine.scheduler.schedule()]))
        else:
            prefill.control(op, **({"path": tiny} if "disk" in op else {}))
        result = decode.generate(PROMPT, kv_transfer_params=params, timeout=20, **BRIEF)
        assert (result.token_ids, result.num_cached_tokens) == (wanted, 0 if op == "failure" else 69)


def test_a_peer_with_another_secret_gets_nothing(tiny, roles, monkeypatch):
    monkeypatch.setenv("HEADRACE_CLUSTER_SECRET", "a" * 16)
    with open_executor(tiny, **roles[0]) as prefill, open_executor(tiny, **roles[1]) as decode:
        params = handed_over(prefill)
        monkeypatch.setenv("HEADRACE_CLUSTER_SECRET", "b" * 16)
        assert decode.generate(PROMPT, kv_transfer_params=params, **BRIEF).num_cached_tokens == 0
        assert figures(prefill)["transfer_blocks_held"] == 3


def test_what_cannot_work_is_refused(tiny, roles, monkeypatch):
    elsewhere = {"do_remote_prefill": True, "remote_host": "127.0.0.1", "remote_port": 9, "remote_request_id": "a"}
    with open_executor(tiny, **roles[1]) as decode:
        for options, message in (
            ({"kv_transfer_params": elsewhere}, "'127.0.0.1:9', which is not among this engine's peers"),
            ({"kv_transfer_params": elsewhere | {"remote_port": "x"}}, "must have remote_port as an integer"),
            ({"kv_transfer_params": PREFILL}, "has no transfer_port"),
            ({"kv_transfer_params": {"do_remote_decod": True}}, "did you mean 'do_remote_decode'"),
            ({"kv_transfer_params": PREFILL, "open_session": True}, "cannot be combined with a session"),
            ({"data_parallel_rank": 1}, "the only replica is 0"),
        ):
            with pytest.raises(RequestError, match=message):
                decode.generate(PROMPT, **options)
        with pytest.raises(RequestError, match="scale needs a router"):
            decode.scale(data_parallel=2)
    monkeypatch.delenv("HEADRACE_CLUSTER_SECRET", raising=False)
    for options, message in (
        ({"peers": "192.0.2.1:5600"}, "needs HEADRACE_CLUSTER_SECRET"),
        (roles[0] | {"cluster_address": "192.0.2.1"}, "needs HEADRACE_CLUSTER_SECRET"),
        (roles[0] | {"cluster_address": "0.0.0.0"}, "must be a machine's IPv4 address"),
        (roles[0] | {"prefix_caching": False}, "without prefix_caching"),
        ({"transfer_timeout": 1}, "would have no effect"),
    ):
        with pytest.raises(StartupError, match=message):
            open_executor(tiny, **options)


def test_the_dialects_carry_the_ticket(speaking, single):
    """One engine has both roles here, and forgets its blocks between the two requests."""
    (port,) = free_ports(1)
    with Server(speaking, f"--transfer-port={port}", f"--peers=127.0.0.1:{port}", "--enable-control") as server:
        text, greedy = "A prompt that is longer than one block of tokens.", {"temperature": 0, **BRIEF}
        wanted = single.generate(text, **greedy)
        for model, wrap in (("headrace", dict), ("vllm_model", lambda **extra: {"extra_args": extra})):

            def ask(params, model=model, wrap=wrap):
                options = json.dumps(greedy | wrap(kv_transfer_params=params))
                return server.generate(model, text_input=text, sampling_parameters=options)

            # The delay holds back the step that would copy the blocks out, so that the flush comes before it.
            server.operate("slow_down", seconds=0.5)
            params = json.loads(ask(PREFILL)["kv_transfer_params"])
            server.operate("flush_cache")
            server.operate("slow_down", seconds=0)
            assert ask(params)["text_output"].removeprefix(text) == wanted.text

        core = rows(input_ids=PROMPT, input_lengths=70, request_output_len=5, streaming=True)
        (context,) = server.call("tensorrt_llm", {"request_type": "context_only"}, **core).rest()
        server.operate("flush_cache")
        core["context_phase_params"] = np.array(context["context_phase_params"], np.uint8)
        answer = server.call("tensorrt_llm", {"request_type": "generation_only"}, **core).rest()
        assert joined(answer, "output_ids") == single.generate(PROMPT, **BRIEF).token_ids
        assert joined([context], "output_ids") == joined(answer, "output_ids")[:1]
        assert "exactly if" in server.call("tensorrt_llm", **core).rest()[0]["error"]
        core["context_phase_params"] = np.ones((1, 9), np.uint8)
        assert (
            "is not what" in server.call("tensorrt_llm", {"request_type": "generation_only"}, **core).rest()[0]["error"]
        )

        server.await_idle()
        assert server.metric("cached_tokens_by_tier_total", tier="peer") == 2 * (wanted.num_input_tokens - 1) + 69
        assert (server.metric("transfers_total"), server.metric("transfer_failures_total")) == (3, 0)
        assert min(server.metric("transfer_bytes_total"), server.metric("transfer_seconds_total")) > 0
        assert (
            server.metric("disaggregated_serving_metrics", "nv_trt_llm_", disaggregated_serving_type="request_count")
            == 3
        )


@pytest.mark.slow
def test_the_router_pairs_the_roles_and_does_without_a_dead_prefill_replica(speaking, single):
    with Server(speaking, "--dialects=native", "--prefill-replicas=1", "--enable-control") as server:
        options = {"temperature": 1.0, "seed": 3, **BRIEF}
        answer = server.generate(input_ids=PROMPT, **options)
        assert (answer["output_ids"], answer["num_cached_tokens"]) == (single.generate(PROMPT, **options).token_ids, 69)
        eventually(lambda: server.metric("replica_prompt_tokens_total", replica="prefill-0") == 70)
        eventually(lambda: (server.metric("prompt_tokens_total"), server.metric("generation_tokens_total")) == (70, 5))

        server.operate("pause")
        call = server.call(input_ids=PROMPT[::-1], parameters=options)
        eventually(lambda: server.operate("loads")["waiting"])
        psutil.Process(server.operate("loads")["replicas"][1]["engine_pid"]).kill()
        eventually(lambda: server.operate("loads")["replicas"][0]["waiting"])
        server.operate("resume")
        assert call.rest()[0]["output_ids"] == single.generate(PROMPT[::-1], **options).token_ids
