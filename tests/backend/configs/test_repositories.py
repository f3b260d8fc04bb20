"""Repositories that users already have, and several models in one server."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from headrace_triton.cli import main
from support.checkpoints import COUNTING, COUNTING_IDS, GPT2, assert_greedy, random_ids, write_tiny
from support.serving import ENGINE, Server, eventually, is_alive, joined, rows

EXAMPLE = Path(__file__).parents[3] / "client_examples/own_tokenizer"

# In the manner of NVIDIA's: reshaped scalars, dynamic batching, an old type, and parameters left unfilled.
TENSORRT_CONFIG = f"""
backend: "tensorrtllm"
max_batch_size: 4
model_transaction_policy {{ decoupled: true }}
dynamic_batching {{ preferred_batch_size: [4] max_queue_delay_microseconds: 20000 }}
instance_group [{{ count: 1 kind: KIND_CPU }}]
input [
  {{ name: "input_ids" data_type: TYPE_INT32 dims: [-1] allow_ragged_batch: true }},
  {{ name: "input_lengths" data_type: TYPE_INT32 dims: [1] reshape: {{ shape: [] }} }},
  {{ name: "request_output_len" data_type: TYPE_INT32 dims: [1] reshape: {{ shape: [] }} }},
  {{ name: "runtime_top_k" data_type: TYPE_FP32 dims: [1] reshape: {{ shape: [] }} optional: true }},
  {{ name: "eagle_tree" data_type: TYPE_INT32 dims: [1] optional: true }}
]
output [{{ name: "output_ids" data_type: TYPE_INT32 dims: [-1, -1] }}]
parameters {{ key: "gpt_model_path" value {{ string_value: "{GPT2}" }} }}
parameters {{ key: "gpt_model_type" value {{ string_value: "inflight_fused_batching" }} }}
parameters {{ key: "multi_block_mode" value {{ string_value: "true" }} }}
parameters {{ key: "enable_chunked_context" value {{ string_value: "${{enable_chunked_context}}" }} }}
"""
FILES = {
    "tensorrt_llm/config.pbtxt": TENSORRT_CONFIG,
    "tensorrt_llm/1/.keep": "",
    "theirs/config.pbtxt": 'backend: "vllm"\ninstance_group [{ count: 1 kind: KIND_MODEL }]',
    "theirs/1/model.json": json.dumps({"model": GPT2, "enforce_eager": "true"}),
    "llm_api/config.pbtxt": 'backend: "tensorrtllm"\ninstance_group [{ count: 1 kind: KIND_CPU }]',
    "llm_api/1/model.yaml": f"model: {GPT2}\nbackend: pytorch\ntriton_config:\n  max_batch_size: 0\n  decoupled: True",
    "least/config.pbtxt": f'backend: "headrace"\nparameters {{ key: "model", value {{ string_value: "{GPT2}" }} }}',
    "least/1/.keep": "",
    "chatty/config.pbtxt": f"""
        backend: "headrace" max_batch_size: 1 model_transaction_policy {{ decoupled: true }}
        input [{{ name: "max_tokens" data_type: TYPE_INT32 dims: [1] }}]
        parameters {{ key: "model" value {{ string_value: "{GPT2}" }} }}
        parameters {{ key: "max_beam_width" value {{ string_value: "4" }} }}
        parameters {{ key: "decoding_mode" value {{ string_value: "beam_search" }} }}
        parameters {{ key: "accumulate_tokens" value {{ string_value: "true" }} }}""",
    "chatty/1/.keep": "",
}


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    root = shutil.copytree(EXAMPLE, tmp_path_factory.mktemp("theirs") / "models")
    for name, content in FILES.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)
    with Server(root) as server:
        yield server


def test_all_share_one_engine_and_unused_settings_are_named_once(theirs):
    assert len(theirs.children(ENGINE)) == 1
    unused = "multi_block_mode", "enforce_eager", "backend"
    assert [theirs.log.count(f"no effect here: {name}") for name in unused] == [1] * 3
    assert theirs.generate("least", text_input=COUNTING, max_tokens=2)["text_output"] == " 5,"


def test_a_tensorrt_llm_config(theirs):
    def start(length, **others):
        return theirs.call(
            "tensorrt_llm",
            **rows(input_ids=COUNTING_IDS[:length], input_lengths=length, request_output_len=2, **others),
        )

    calls = [start(8, runtime_top_k=1.0, seed=4), start(6), start(8, runtime_top_k=1.5), start(8, eagle_tree=1)]
    long, short, lossy, unknown = (call.rest()[0] for call in calls)
    assert (long["output_ids"], short["output_ids"]) == ([[[*COUNTING_IDS, 642, 11]]], [[COUNTING_IDS]])
    assert "runtime_top_k must be an integer" in lossy["error"]
    assert "eagle_tree is in the model config, but Headrace does not support it" in unknown["error"]


def test_a_vllm_config(theirs):
    assert joined(theirs.events("theirs", text_input=COUNTING, temperature=0, max_tokens=2)) == " 5,"
    assert not any(name.startswith("vllm:") for name, _, _ in theirs.scrape())


def test_the_llm_api_form(theirs):
    answer = theirs.generate("llm_api", text_input=COUNTING, sampling_param_stop="7", return_stop_reason=True)
    assert (answer["text_output"], answer["stop_reason"]) == (COUNTING + " 5, 6, ", "7")
    inputs = {"text_input": COUNTING, "streaming": True, "sampling_param_exclude_input_from_output": True}
    options = {"sampling_param_max_tokens": 4, "return_finish_reason": True, "sampling_param_return_perf_metrics": True}
    *_, last = theirs.call("llm_api", **inputs, **options).rest()
    assert (last["text_output"], last["finish_reason"], last["kv_cache_missed_block"]) == ([" 5, 6,"], ["length"], [1])
    sampled = {"sampling_param_temperature": 100.0, "sampling_param_seed": np.uint64(1)}
    assert theirs.call("llm_api", **inputs, **options, **sampled).rest()[-1]["text_output"] != last["text_output"]


def test_the_llm_api_forms_beams_and_logprob(theirs):
    inputs = {"text_input": COUNTING, "sampling_param_max_tokens": 2, "return_cumulative_logprob": True}
    greedy, searched = (theirs.generate("llm_api", sampling_param_beam_width=width, **inputs) for width in (1, 3))
    assert searched["text_output"] == greedy["text_output"] == COUNTING + " 5,"
    assert searched["cumulative_logprob"] == pytest.approx(greedy["cumulative_logprob"])
    assert greedy["cumulative_logprob"] < 0


def test_the_llm_api_forms_stop_is_an_error_for_both(theirs):
    call = theirs.call("llm_api", request_id="a", text_input=COUNTING, streaming=True, sampling_param_max_tokens=1000)
    call.next()
    assert "cancelled" in theirs.call("llm_api", request_id="a", text_input="", stop=True).rest()[0]["error"]
    assert "cancelled" in call.rest()[-1]["error"]


def test_the_bls_can_accumulate(theirs):
    assert list(theirs.events("chatty", text_input=COUNTING, max_tokens=4))[-1]["text_output"] == " 5, 6,"


def test_any_width_up_to_the_configs_maximum_works(theirs):
    calls = [
        theirs.call("chatty", **rows(text_input=COUNTING, max_tokens=4, beam_width=width)) for width in (1, 2, 4, 5)
    ]
    *answers, refused = (call.rest()[0] for call in calls)
    assert [len(set(answer["text_output"])) for answer in answers] == [1, 2, 4]
    assert "beam_width is 5; the limit is 4" in refused["error"]


def test_the_decoding_mode_decides_which_inputs_count(theirs):
    answer = theirs.generate("chatty", text_input=COUNTING, max_tokens=2, top_k=999, temperature=99)
    assert answer["text_output"] == COUNTING + " 5,"


def test_the_example_of_ones_own_tokenizer(theirs):
    assert theirs.generate("own_ensemble", text_input="1,  2,\n3,  4,", max_tokens=2)["text_output"] == COUNTING + " 5,"


@pytest.mark.slow
def test_two_llms_a_reload_with_new_weights_and_unloading_the_first(tmp_path):
    def answer(model, checkpoint):
        token_ids = server.generate(model, input_ids=prompt, max_tokens=8, ignore_eos=True)["output_ids"]
        assert_greedy(checkpoint, prompt, token_ids)
        return token_ids

    prompt = random_ids(40, seed=0)
    first, second, newer = (write_tiny(tmp_path / f"checkpoint {seed}", seed=seed) for seed in range(3))
    live = shutil.copytree(first, tmp_path / "live")
    for name, checkpoint in (("a", live), ("b", second)):
        assert main(["init", str(checkpoint), str(tmp_path), f"--name={name}", "--dialects=native"]) == 0
    with Server(
        tmp_path / "model_repository", "--", "--model-control-mode=explicit", "--load-model=a", "--load-model=b"
    ) as server:
        assert answer("a", first) != answer("b", second)
        engines, stubs = server.children(ENGINE), server.children("b_0_0")

        server.control("load", "b_unary")
        server.control("unload", "b")
        eventually(
            lambda: any(
                name == "headrace_requests_running" and own["model"] == "b_unary" for name, own, _ in server.scrape()
            )
        )
        eventually(lambda: stubs and not any(map(is_alive, stubs)))
        answer("b_unary", second)
        assert list(map(is_alive, engines)) == [True, True]

        shutil.copy(newer / "model.safetensors", live)
        (tmp_path / "model_repository/a/1/.keep").touch()  # Triton reloads only what has changed in its repository
        server.control("load", "a")
        answer("a", newer)
        eventually(lambda: sum(map(is_alive, engines)) == 1)
        server.await_idle()


def test_init_installs_under_nvidias_names_only_when_asked(tmp_path):
    assert (
        main(["init", GPT2, str(tmp_path / "plain")])
        == main(["init", GPT2, str(tmp_path / "all"), "--replace-backends"])
        == 0
    )
    installed = [
        {path.parent.name for path in (tmp_path / name).glob("backends/*/model.py")} for name in ("plain", "all")
    ]
    assert installed == [{"headrace"}, {"headrace", "tensorrtllm", "vllm"}]
