"""Settings and requests of the other backends that change answers, and the services around a running server."""

import json

import numpy as np
import pytest
import torch

from headrace import StartupError
from support.adapters import with_adapter, write_adapter
from support.checkpoints import assert_close, edit_json, reference_of, tokenizer_of, write_speaking
from support.library import open_executor
from support.serving import Server, eventually

WINDOW = 96


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("foreign")
    write_speaking(root / "model", family="mistral", sliding_window=WINDOW)
    write_adapter(root / "adapter", root / "model")
    (root / "template.jinja").write_text("old {{ messages[0].content }}")
    return root


@pytest.fixture(scope="module")
def server(root, collector):
    shared = {
        "model": str(root / "model"),
        "chat_template": str(root / "template.jinja"),
        "disable_sliding_window": True,
        "otlp_endpoint": f"http://127.0.0.1:{collector.server_port}",
    }
    vllm = json.dumps(shared | {"seed": 7, "distributed_executor_backend": "ray", "lora_folders": "/"})
    native = "".join(
        f'parameters {{ key: "{name}", value {{ string_value: "{value}" }} }}\n'
        for name, value in (shared | {"lora_folders": "/"}).items()
    )
    files = {
        "vllm_model/config.pbtxt": 'backend: "vllm"',
        "vllm_model/1/model.json": vllm,
        "llm_api/config.pbtxt": 'backend: "tensorrtllm"',
        "llm_api/1/model.yaml": json.dumps(shared | {"lora_config": {"lora_target_modules": ["attn_q"]}}),
        "headrace/config.pbtxt": f'backend: "headrace"\n{native}',
        "headrace/1/.keep": "",
    }
    for name, content in files.items():
        (root / "models" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "models" / name).write_text(content)
    environment = {
        "RAY_ADDRESS": "",
        "RAY_TMPDIR": str(root),
        "OTEL_SERVICE_NAME": "mill",
        "OTEL_EXPORTER_OTLP_HEADERS": "x-team=red",
        "NO_PROXY": "127.0.0.1",
    }
    with Server(
        root / "models", "--", "--model-control-mode=explicit", "--load-model=*", environment=environment
    ) as up:
        yield up


def reload(server, model):
    server.control("unload", model)
    eventually(lambda: '"UNLOADING"' not in server.fetch("/v2/repository/index", {})[1])
    server.control("load", model)


def test_the_openai_frontends_embedding_request(server, root):
    asked = json.dumps({"input": "The mill", "pooling_params": {"dimensions": [4]}})
    switches = {"return_num_input_tokens": True, "return_num_output_tokens": True}
    answer = server.call("vllm_model", embedding_request=asked, **switches).rest()[0]
    token_ids = tokenizer_of(root / "model").encode("The mill")
    with torch.no_grad():
        state = reference_of(root / "model").model(torch.tensor([token_ids])).last_hidden_state[0, -1, :4]
    assert_close(json.loads(answer["text_output"][0]), state / state.norm())
    assert (answer["num_input_tokens"], answer["num_output_tokens"]) == ([len(token_ids)], [0])
    assert "text_input is required" in server.post("vllm_model", stream=False)[1]["error"]


def test_vllms_seed_repeats_a_run_and_a_stray_file_starts_no_second_engine(server, root):
    def run():
        reload(server, "vllm_model")
        return [server.generate("vllm_model", text_input="a")["text_output"] for _ in range(3)]

    first = run()
    (root / "model/notes.txt").write_text("No engine reads this.")
    assert run() == first
    assert len(set(first)) == 3
    assert server.log.count("KV pool of") == 1


def test_disable_sliding_window_limits_the_context_to_the_window(server, root):
    assert f"max_model_len is {WINDOW}" in server.post("vllm_model", text_input="a" * WINDOW)[1]["error"]
    with pytest.raises(StartupError, match=f"disable_sliding_window limits the context to .* {WINDOW} tokens"):
        open_executor(root / "model", disable_sliding_window=True, max_model_len=WINDOW + 1)


@pytest.mark.parametrize(
    ("keys", "favourite", "wanted"),
    [
        ({"disable_any_whitespace": True}, " ", '{"open":true}'),
        ({"whitespace_pattern": r"\n"}, "\n", '{\n"open"\n:\ntrue\n}'),
        ({"disable_additional_properties": True, "disable_any_whitespace": True}, ",", '{"open":true}'),
    ],
)
def test_vllms_keys_for_the_layout_of_json(server, root, keys, favourite, wanted):
    schema = {"type": "object", "properties": {"open": {"const": True}}, "required": ["open"]}
    (favourite_id,) = tokenizer_of(root / "model").encode(favourite)
    options = {"temperature": 0, "max_tokens": 40, "logit_bias": {favourite_id: 100}}
    options["structured_outputs"] = json.dumps({"json": schema, "regex": None, "disable_fallback": False} | keys)
    inputs = {"text_input": "a", "exclude_input_in_output": True, "sampling_parameters": json.dumps(options)}
    assert server.generate("vllm_model", **inputs)["text_output"].strip() == wanted


def test_the_llm_apis_lora_inputs(server, root):
    inputs = {"text_input": "The mill", "sampling_param_max_tokens": 1, "return_cumulative_logprob": True}
    lora = {"lora_id": 1, "lora_name": "mine", "lora_path": str(root / "adapter")}
    answer = server.generate("llm_api", **inputs, **lora, lora_ckpt_source="hf")
    token_ids = torch.tensor([tokenizer_of(root / "model").encode("The mill")])
    with torch.no_grad():
        logits = with_adapter(root / "model", root / "adapter")(token_ids).logits[0, -1]
    assert np.isclose(answer["cumulative_logprob"], logits.log_softmax(0).max(), atol=1e-3)

    astra = write_adapter(root / "astra", root / "model")
    edit_json(astra / "adapter_config.json", init_lora_weights="astra")
    for wrong, message in [
        ({"lora_id": 1}, "must be given together"),
        (lora | {"lora_ckpt_source": "nemo"}, "only hf is supported"),
        (lora | {"lora_path": str(root / "model")}, "holds no adapter"),
        (lora | {"lora_path": str(astra)}, "init_lora_weights 'astra'"),
    ]:
        assert message in server.post("llm_api", **inputs, **wrong)[1]["error"]


def test_spans_go_to_the_standard_path_and_follow_the_otel_variables(server, collector):
    server.generate(text_input="a", max_tokens=1, traceparent=f"00-{'ab' * 16}-{'cd' * 8}-01")
    assert eventually(lambda: collector.posts) == [("/v1/traces", "red", "mill")]


def test_a_reloaded_model_has_the_edited_chat_template(server, root):
    def prompt():
        messages = json.dumps([{"role": "user", "content": "mill"}])
        return server.generate(messages=messages, max_tokens=0, echo=True)["text_output"]

    assert prompt() == "old mill"
    (root / "template.jinja").write_text("new {{ messages[0].content }}")
    reload(server, "headrace")
    assert prompt() == "new mill"
