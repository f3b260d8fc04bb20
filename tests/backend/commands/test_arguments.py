"""Flags in vLLM's spellings, from a config file and from the environment, and the hints for unknown names."""

import pytest

from headrace import ExecutorConfig, RequestError, SamplingConfig, StartupError
from headrace_triton.cli import main
from headrace_triton.commands.arguments import parse_arguments
from headrace_triton.configs.deployment import SERVED_OPTIONS
from support.checkpoints import write_tiny


def changed(*arguments):
    args = parse_arguments(["serve", *map(str, arguments)])
    return ExecutorConfig.from_mapping({option.name: getattr(args, option.name) for option in SERVED_OPTIONS}).changed()


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--no-enable-prefix-caching --max-num-seqs 8", {"prefix_caching": False, "max_batch_size": 8}),
        ("--enable-prefix-caching --enforce-eager --enable-auto-tool-choice --tool-call-parser hermes", {}),
        ("--dtype half --max-model-len 4k", {"dtype": "float16", "max_model_len": 4000}),
        ("--max_model_len=1.5K --max-num-batched-tokens 2k", {"max_model_len": 1536, "max_num_tokens": 2000}),
        ("-tp 2 --pipeline-parallel-size 3", {"tensor_parallel": 2, "pipeline_parallel": 3}),
        ("--enable-lora --lora-modules a=x b=y", {"lora": {"a": "x", "b": "y"}}),
        ('--lora-modules {"name":"a","path":"x"}', {"lora": {"a": "x"}}),
        ("--swap-space 2 --max-model-len auto --seed 0", {"host_cache_bytes": 2**31}),
        ('--limit-mm-per-prompt {"image":2} -q awq_marlin', {"max_images": 2, "quantization": "awq"}),
    ],
)
def test_vllms_flags_set_their_equivalents(flags, options):
    assert changed("gpt2", *flags.split()) == changed(*flags.split(), "--model", "gpt2") == options


@pytest.mark.parametrize("flag", ["--rope-theta=5", "--generation-config=vllm", "--seed=3"])
def test_a_flag_of_vllm_that_would_change_answers_is_refused(flag):
    with pytest.raises(StartupError, match=f"{flag.partition('=')[0]} is .* does not support"):
        changed("gpt2", flag)


def test_a_flag_wins_over_a_variable_and_that_over_the_file(tmp_path, monkeypatch):
    config = tmp_path / "config.yaml"
    lines = ["model: gpt2", "max-num-seqs: 1", "max_model_len: 1k", "threads: 1", "prefix-caching: false", "port: 81"]
    lines += [
        "revision: 0123",
        "lora: {a: x}",
        "served-model-name: [b, c]",
        "device-ids: [3]",
        "dtype:",
        "verbose: yes",
    ]
    config.write_text("\r\n".join(lines), "utf-16")
    for name, value in {"MAX_BATCH_SIZE": "2", "THREADS": "2", "CONFIG": config, "DETERMINISTIC": "1"}.items():
        monkeypatch.setenv(f"HEADRACE_{name}", str(value))
    monkeypatch.setenv("HEADRACE_PORT", "tcp://10.0.0.1:9000")
    monkeypatch.setenv("HEADRACE_METRICS_PORT", "tcp://10.0.0.1:8002")
    assert changed("--max-num-seqs=3") == {
        "max_batch_size": 3,
        "threads": 2,
        "deterministic": True,
        "max_model_len": 1000,
        "prefix_caching": False,
        "revision": "0123",
        "lora": {"a": "x"},
        "device_ids": (3,),
    }
    args = parse_arguments(["serve"])
    assert (args.model, args.served_model_name, args.openai_port, args.verbose) == ("gpt2", ["b", "c"], 81, True)
    assert parse_arguments(["serve", "--threads=1", "other"]).model == "other"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("max-model-length: 5", "did you mean 'max-model-len'"),
        ("max-num-seqs: 5\nmax_batch_size: 6", "set the same option"),
        ("prefix-caching: perhaps", "prefix-caching must be true or false"),
        ("- a", "must have a line"),
        ("api-key: [sesame", "is not valid YAML"),
    ],
)
def test_a_wrong_config_file_is_refused_by_name(tmp_path, text, cause):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(StartupError, match=cause) as raised:
        changed("gpt2", "--config", tmp_path / "config.yaml")
    assert "config.yaml" in str(raised.value)
    assert "sesame" not in str(raised.value)


@pytest.mark.parametrize(
    ("flag", "hint"),
    [
        ("--context-length", "--max-model-len"),
        ("--use-prefix-caching", "--prefix-caching"),
        ("--disable-prefix-caching", "--no-enable-prefix-caching"),
        ("--allow-pickles", None),
        ("--allow-credentials", None),
        ("--min-model-len", None),
    ],
)
def test_no_hint_is_opposite_or_unsafe(capsys, flag, hint):
    with pytest.raises(SystemExit):
        parse_arguments(["serve", "gpt2", flag])
    assert capsys.readouterr().err.partition("did you mean '")[2].partition("'")[0] == (hint or "")


@pytest.mark.parametrize(
    ("key", "hint"), [("max_completion_tokens", "max_tokens"), ("response_format", "structured_outputs")]
)
def test_another_servers_request_key_gets_its_equivalent(key, hint):
    with pytest.raises(RequestError, match=f"did you mean '{hint}'"):
        SamplingConfig.from_mapping({key: 1})


def test_init_adds_a_second_checkpoint_and_leaves_the_first_alone(tmp_path):
    def configs():
        return {path.parent.name: path.read_text() for path in tmp_path.glob("model_repository/*/config.pbtxt")}

    def init(name, *flags):
        return main(["init", str(tmp_path / name), *flags, str(tmp_path)])

    for name in ("first", "second"):
        write_tiny(tmp_path / name)
    assert init("first") == 0
    first = configs()
    assert [
        init("second"),
        init("second"),
        init("second", "--threads=1"),
        init("second", "--threads=1", "--force"),
    ] == [0, 0, 1, 0]
    assert configs().items() > first.items()
    assert len(configs()) == 2 * len(first)
    assert 'model_name: "second_tensorrt_llm"' in configs()["second_ensemble"]
    assert "threads" in configs()["second"]
