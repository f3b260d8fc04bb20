"""A model or a configuration that cannot be served is refused with its cause."""

import shutil

import pytest

from headrace import ExecutorConfig, StartupError
from headrace.base.host import available_memory, usable_cores
from headrace.runner import sizing
from support.checkpoints import edit_json, random_ids
from support.library import open_executor


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "copy")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "vit", "architectures": ["ViTModel"], "vocab_size": None}, "ViTModel.*not supported.*qwen3"),
        ({"architectures": ["LlamaForQuestionAnswering"]}, "LlamaForQuestionAnswering.*not supported"),
        ({"architectures": ["LlamaForSequenceClassification"]}, r"no tensor .*score\.weight"),
        ({"quantization_config": {"quant_method": "hqq"}}, r"quantized \(hqq\)"),
        ({"hidden_act": "none such"}, "none such"),
        ({"num_hidden_layers": 3}, r"no tensor model\.layers\.2"),
        ({"intermediate_size": 64}, r"has shape \[100, 72\], but config.json implies \[64, 72\]"),
        ({"hidden_size": "wide"}, "cannot use .*config.json"),
    ],
)
def test_a_wrong_config_is_refused(copy, changes, message):
    edit_json(copy / "config.json", **changes)
    with pytest.raises(StartupError, match=message):
        open_executor(copy)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_cut_or_missing_file_is_named(copy, name):
    (copy / name).write_bytes((copy / name).read_bytes()[:-20])
    with pytest.raises(StartupError, match=f"cannot read .*{name}"):
        open_executor(copy)
    (copy / name).unlink()
    with pytest.raises(StartupError, match=f"has no {name}"):
        open_executor(copy)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_model_len": 513}, "513, above the model's context of 512"),
        ({"max_model_len": 200, "kv_cache_tokens": 64}, "pool holds 64 tokens"),
        ({"kv_cache_tokens": 2**31 - 1}, "too little memory: kv_cache_tokens"),
        ({"device": "cuda:99"}, "device is cuda:99"),
        ({"dtype": "int3"}, "dtype must be one of auto, bfloat16"),
        ({"quantization": "awq"}, "the checkpoint is not stored that way"),
        ({"revision": "main"}, "applies to hub models"),
    ],
)
def test_a_wrong_option_is_refused(tiny, options, message):
    with pytest.raises(StartupError, match=message):
        open_executor(tiny, **options)


def test_an_unknown_option_suggests_the_nearest():
    with pytest.raises(StartupError, match="did you mean 'max_batch_size'"):
        ExecutorConfig.from_mapping({"max_batchsize": 3})


def test_a_small_pool_lowers_the_length_limit_and_says_so(tiny, caplog):
    with open_executor(tiny, kv_cache_tokens=64) as executor:
        assert executor.generate(random_ids(60, seed=0), ignore_eos=True).num_output_tokens == 4
    assert "lowered from 512" in caplog.text


def test_the_pool_follows_free_memory(tiny, monkeypatch):
    def pool_blocks(megabytes):
        monkeypatch.setattr(sizing, "available_memory", lambda: megabytes * 2**20)
        with open_executor(tiny, device="cpu") as executor:
            executor.generate([5], max_tokens=1)
            return executor.get_latest_iteration_stats()[0].kv_cache_stats.max_num_blocks

    assert 1.9 < pool_blocks(80) / pool_blocks(40) < 2.2
    with pytest.raises(StartupError, match="too little memory: the weights"):
        pool_blocks(0)


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/own",
            "sys/fs/cgroup/pod/own/memory.max": "max",
            "sys/fs/cgroup/pod/memory.max": "1000",
            "sys/fs/cgroup/pod/memory.current": "700",
            "sys/fs/cgroup/pod/memory.stat": "anon 500\ninactive_file 200",
            "sys/fs/cgroup/pod/cpu.max": "150000 100000",
        },
        {
            "proc/self/cgroup": "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": "700",
            "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 200",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "50000",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
        },
    ],
    ids=["cgroups 2", "cgroups 1"],
)
def test_container_limits_are_respected(tmp_path, files):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    assert (available_memory(tmp_path), usable_cores(tmp_path)) == (500, 1)
