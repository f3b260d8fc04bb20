"""Configs that were made for other backends, as people save them."""

import json

import pytest

from headrace import ExecutorConfig, StartupError
from headrace_triton.configs.reading import read_config

CLEAN_JSON = (
    '{\n  "model": "owner/name",\n  "dtype": "half",\n  "enable_prefix_caching": false,\n  "max_num_seqs": 4\n}\n'
)
CLEAN_YAML = "model: owner/name\ndtype: float16\nmax_batch_size: 4\nkv_cache_config:\n  enable_block_reuse: false\n"
SAVED = {
    "clean": str.encode,
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "quoted": lambda text: text.replace("false", '"False"').replace(": 4", ': "4"').encode(),
}


@pytest.fixture
def version(tmp_path):
    (tmp_path / "1").mkdir()
    return tmp_path / "1"


def read(version, backend="tensorrtllm", gpu=None, **parameters):
    values = {name: {"string_value": value} for name, value in parameters.items()}
    config = {"backend": backend, "max_batch_size": 8 * (backend == "tensorrtllm"), "output": [], "parameters": values}
    return read_config(config, version, gpu)


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize(
    ("name", "content"), [("model.json", CLEAN_JSON), ("model.yaml", CLEAN_YAML)], ids=["json", "yaml"]
)
def test_files_load_the_same_however_they_were_saved(version, name, content, saved):
    (version / name).write_bytes(SAVED[saved](content))
    deployment = read(version, "headrace").deployment
    assert deployment.model == "owner/name"
    assert deployment.config == ExecutorConfig(dtype="float16", prefix_caching=False, max_batch_size=4)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.json", '{"model": "a",}', "cannot read .*model.json: it is not valid JSON"),
        ("model.json", "", "cannot read .*model.json"),
        ("model.json", "[]", "model.json must hold a mapping"),
        ("model.json", "{}", 'needs the parameter "model"'),
        ("model.yaml", "model: [a", "cannot read .*model.yaml: it is not valid YAML"),
        ("model.yaml", "model: a\npytorch_backend_config:\n  kv_cache_dtype: nvfp4", "kv_cache_dtype is 'nvfp4'"),
        ("model.yaml", "model: a\npytorch_backend_config:\n  load_format: dummy", "load_format is 'dummy'"),
        ("model.yaml", "model: a\nlora_config:\n  lora_ckpt_source: nemo", "lora_ckpt_source is 'nemo'"),
        ("model.yaml", "model: a\nlora_config:\n  lora_scale: 2", "unknown setting 'lora_config.lora_scale'"),
        ("model.yaml", "speculative_config:\n  use_relaxed_acceptance_for_thinking: true", "for_thinking is True"),
        *(
            ("model.json", json.dumps({"model": "a"} | setting), f"in .*model.json, {message}")
            for setting, message in [
                ({"quantization": "hqq"}, "quantization is 'hqq', which cannot be applied.*none, int8, int4, fp8"),
                ({"rope_scaling": {"factor": 4}}, "rope_scaling is"),
                ({"enable_lora": "true"}, "enable_lora is true, which needs"),
                ({"context_parallel_size": 2}, "context_parallel_size is 2"),
                ({"guided_decoding_backend": "xgrammar:disable-any-whitespace"}, "guided_decoding_backend is"),
                ({"speculative_config": {"acceptance_method": "typical"}}, "speculative_config.acceptance_method is"),
                ({"seed": "none"}, "seed is 'none', which cannot be applied"),
                ({"dtype": "int8"}, "dtype is 'int8', which cannot be applied"),
                ({"max_num_seqs": 1.5}, "max_num_seqs is 1.5"),
                ({"max_model_length": 9}, "unknown setting 'max_model_length'; did you mean 'max_model_len'"),
            ]
        ),
    ],
)
def test_a_wrong_file_is_named_with_its_cause(version, name, content, message):
    (version / name).write_text(content)
    with pytest.raises(StartupError, match=message):
        read(version, "headrace")


@pytest.mark.parametrize("saved", SAVED)
def test_vllms_adapters_are_found_beside_their_list(version, saved):
    (version / "model.json").write_text('{"model": "a", "enable_lora": "true", "quantization": "awq_marlin"}')
    (version / "multi_lora.json").write_bytes(SAVED[saved]('{\n"sql": "mine"\n}\n'))
    (version / "mine").mkdir()
    changed = read(version, "headrace").deployment.config.changed()
    assert changed == {"lora": {"sql": str(version / "mine")}, "quantization": "awq"}


def test_the_other_backends_layouts_become_ours(version, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "auto")
    assert read(version, model="a", gpu_device_ids="3, 1", participant_ids="2,3").deployment.config.changed() == {
        "tensor_parallel": 2,
        "device_ids": (3, 1),
        "participant_ids": (2, 3),
    }
    with pytest.raises(StartupError, match="gpu_device_ids is '0,1;2,3', which cannot be applied"):
        read(version, model="a", gpu_device_ids="0,1;2,3")
    sizes = {"tensor_parallel_size": 4, "pipeline_parallel_size": "2", "enable_expert_parallel": True}
    (version / "model.json").write_text(json.dumps({"model": "a", "distributed_executor_backend": "ray"} | sizes))
    changed = read(version, "headrace").deployment.config.changed()
    assert changed == {"tensor_parallel": 4, "pipeline_parallel": 2, "workers": "ray"}


def test_ray_is_used_only_where_a_cluster_was_started(version, tmp_path, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    (version / "model.json").write_text('{"model": "a", "distributed_executor_backend": "ray"}')
    assert read(version, "headrace").deployment.config.workers == "local"
    (tmp_path / "ray").mkdir()
    (tmp_path / "ray/ray_current_cluster").touch()
    assert read(version, "headrace").deployment.config.workers == "ray"


@pytest.mark.parametrize(
    ("content", "wanted"),
    [
        ("", {}),
        ("enable_lora: false", {}),
        ("enable_lora: true", {"lora_folders": ("/",)}),
        ("lora_config: {lora_dir: [a], max_lora_rank: 8}", {"lora_folders": ("/",), "max_lora_rank": 8}),
        ("enable_lora: true\nlora_folders: /adapters", {"lora_folders": ("/adapters",)}),
    ],
)
def test_the_llm_api_takes_paths_from_requests_only_once_lora_is_enabled(version, content, wanted):
    (version / "model.yaml").write_text(f"model: a\n{content}")
    assert read(version, "headrace").deployment.config.changed() == wanted


def test_a_tokenizer_dir_that_would_give_other_ids_is_refused(version, tmp_path):
    for name, vocabulary in (("model", "a"), ("copy", "a"), ("other", "b")):
        (tmp_path / name).mkdir()
        (tmp_path / name / "vocab.txt").write_text(vocabulary)
    for harmless in ("model", "copy", "${tokenizer_dir}"):
        config = read(version, dialect="preprocessing", model="model", tokenizer_dir=harmless).deployment.config
        assert config.tokenizer is None
    with pytest.raises(StartupError, match="tokenizer_dir is 'other', but its tokenizer files differ"):
        read(version, dialect="preprocessing", model="model", tokenizer_dir="other")
    config = read(version, dialect="preprocessing", model="model", tokenizer_dir="other", tokenizer="other")
    assert config.deployment.config.tokenizer == str(tmp_path / "other")


def test_tensorrt_llms_adapters_are_named_by_their_ids(version):
    (version / "7").mkdir()
    config = read(
        version, model="a", lora_prefetch_dir=str(version), lora_cache_max_adapter_size="16"
    ).deployment.config
    assert config.changed() == {"lora": {"7": str(version / "7")}, "max_lora_rank": 16}


def test_tensorrt_llms_parameters_are_applied_or_named(version, caplog):
    caplog.set_level("INFO", "headrace_triton")
    config = read(
        version,
        gpt_model_path="owner/name",
        tokenizer_dir="another/model",
        max_tokens_in_paged_kv_cache="2560",
        max_attention_window_size="4096,2560",
        enable_kv_cache_reuse="False",
        exclude_input_in_output="True",
        decoding_mode="${decoding_mode}",
        encoder_model_path="",
        batch_scheduler_policy="guaranteed_no_evict",
        gpu_device_ids="1",
        gpt_model_type="V1",
        sink_token_length="4",
        kv_cache_host_memory_bytes="45000000000",
        kv_cache_onboard_blocks="false",
        multi_block_mode="true",
    )
    assert (config.deployment.model, config.settings.exclude_input_in_output) == ("owner/name", True)
    assert config.deployment.config.changed() == {
        "device_ids": (1,),
        "max_attention_window": (4096, 2560),
        "sink_token_length": 4,
        "capacity_policy": "guaranteed_no_evict",
        "batching_type": "static",
        "host_cache_bytes": 45 * 10**9,
        "onboard_blocks": False,
        "free_gpu_memory_fraction": 0.9,
        "kv_cache_tokens": 2560,
        "prefix_caching": False,
    }
    assert caplog.text.count("no effect here: tokenizer_dir, multi_block_mode") == 1


@pytest.mark.parametrize(
    ("name", "content", "wanted"),
    [
        (
            "model.json",
            '{"model": "a", "swap_space": 0.5, "preemption_mode": "swap", "kv_cache_dtype": "fp8_e4m3"}',
            {"host_cache_bytes": 2**29, "preemption_mode": "swap", "kv_cache_dtype": "int8"},
        ),
        (
            "model.yaml",
            "model: a\nkv_cache_config: {host_cache_size: 999, max_attention_window: [8, 9]}\nscheduler_config:\n"
            "  {capacity_scheduler_policy: GUARANTEED_NO_EVICT, context_chunking_policy: FIRST_COME_FIRST_SERVED}",
            {"host_cache_bytes": 999, "max_attention_window": (8, 9), "capacity_policy": "guaranteed_no_evict"},
        ),
    ],
)
def test_memory_settings_of_the_other_backends(version, name, content, wanted):
    (version / name).write_text(content)
    assert read(version, "headrace").deployment.config.changed() == wanted


def test_a_compiled_engine_is_refused_until_the_model_is_named(version, tmp_path):
    (tmp_path / "rank0.engine").touch()
    parameters = {"gpt_model_path": str(tmp_path), "tokenizer_dir": "another/model"}
    with pytest.raises(StartupError, match=r'compiled TensorRT engine.*set the parameter "model"'):
        read(version, **parameters)
    assert read(version, model="owner/name", **parameters).deployment.model == "owner/name"


def test_an_engine_folder_that_is_gone_asks_for_the_model(version):
    with pytest.raises(StartupError, match=r'no folder; add the parameter "model"'):
        read(version, gpt_model_path="/engines/llama/1-gpu")


def test_an_instance_on_a_gpu_runs_there(version):
    assert read(version, "vllm", gpu=2, model="a").deployment.config.device == "cuda:2"
