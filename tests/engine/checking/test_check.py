"""`headrace check` passes what is right, fails on a fault that is planted in Headrace, and says when it cannot tell."""

import dataclasses
import re
import sys

import pytest
import torch
from sentence_transformers import SentenceTransformer, SparseEncoder
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer
from sentence_transformers.sparse_encoder.modules import SpladePooling
from transformers import AutoModelForMaskedLM, AutoModelForSequenceClassification, AutoModelForTokenClassification

from headrace.checking import run
from headrace.executor import Executor
from headrace_triton.cli import main
from support.adapters import write_adapter
from support.checkpoints import edit_json, write_speaking, write_tiny
from support.encoders import linked_copy, write_bert, write_encoder, write_encoder_decoder, write_vision_model
from support.formats import SIZES, write_quantized

pytestmark = pytest.mark.lengthy

WINDOW = 1100  # The long prompt's default length does not reach it.
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }} Call with <tool_call></tool_call>.{% endif %}"
    "{% for message in messages %}<{{ message.role }}>{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\n</tool_call>'
    "{% endfor %}</end>{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)
CHATS = {"chat", "system", "tools", "tool result"}


@dataclasses.dataclass
class Outcome:
    status: int
    report: str
    log: str

    def inputs(self, outcome):
        """The names in the report's rows that have this outcome."""
        return set(re.findall(rf"^  (\S.*?)  .* {outcome}(?::.*)?$", self.report, re.MULTILINE))


@pytest.fixture
def check(capsys, caplog):
    def check(*arguments):
        status = main(["check", *map(str, arguments)])
        printed = capsys.readouterr()
        return Outcome(status, printed.out, printed.err + caplog.text)

    return check


@pytest.fixture
def misread(monkeypatch, tmp_path):
    """Plants a fault. The engine gets a copy of the checkpoint to edit, and the library reads the original."""

    def misread(folder):
        copy = linked_copy(folder, tmp_path / "misread")
        monkeypatch.setattr(run, "Executor", lambda _, config: Executor(copy, config))
        return copy

    return misread


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("decoder")
    write_speaking(folder, family="mistral", sliding_window=WINDOW, max_position_embeddings=2048)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    modules = [
        Transformer(str(write_bert(tmp_path_factory.mktemp("bert"))), max_seq_length=60),
        Pooling(48),
        Normalize(),
    ]
    model = SentenceTransformer(modules=modules, prompts={"query": "Ask: "}, device="cpu")
    model.save(str(folder), create_model_card=False)
    return folder


def test_a_decoder_passes_in_float32_and_as_it_would_be_served(check, decoder):
    outcome = check(decoder, "--quantization=int8")
    texts = {"short prompt", "mixed scripts", f"{WINDOW + 96} tokens", f"{WINDOW + 96} tokens, cached"}
    assert outcome.inputs("ok") == {*texts, *CHATS, "generation config", "embedding"}
    assert "PASS: 18 answers agree with those of transformers." in outcome.report
    exact, rounded = re.search(r"difference: (\S+) in float32; (\S+) in float32, int8 weights", outcome.report).groups()
    assert float(exact) < 1e-4 < float(rounded)
    assert outcome.status == 0


@pytest.mark.parametrize("window", [None, WINDOW - 1])
def test_a_wrong_window_fails_on_the_long_prompt_alone(check, misread, decoder, window):
    edit_json(misread(decoder) / "config.json", sliding_window=window)
    outcome = check(decoder)
    assert outcome.inputs("DIFFERS") == {f"{WINDOW + 96} tokens", f"{WINDOW + 96} tokens, cached"}
    assert "FAIL: 2 of 10 answers" in outcome.report
    assert outcome.status == 1


def test_a_wrong_template_fails_on_the_chats_and_a_short_prompt_is_noted(check, misread, decoder):
    (misread(decoder) / "chat_template.jinja").write_text(TEMPLATE.replace("</end>", "</end> "))
    outcome = check(decoder, "--prompt-tokens=50")
    assert (outcome.status, outcome.inputs("DIFFERS")) == (1, CHATS)
    assert "DIFFERS: from token" in outcome.report
    assert f"does not pass the model's window of {WINDOW} tokens" in outcome.report


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"sequence_bias": [[[7], 50.0]]}, {"sequence_bias": None}),
        ({"sequence_bias": [[[7], 50.0]]}, {"eos_token_id": 7}),
        ({"sequence_bias": [[[7], 50.0]], "eos_token_id": 7}, {"eos_token_id": 2}),
    ],
    ids=["dropped bias", "early end", "late end"],
)
def test_a_misread_generation_config_fails(check, misread, tiny, tmp_path, theirs, ours):
    folder = linked_copy(tiny, tmp_path / "model")
    edit_json(folder / "generation_config.json", **theirs)
    edit_json(misread(folder) / "generation_config.json", **ours)
    outcome = check(folder)
    assert (outcome.status, outcome.inputs("DIFFERS")) == (1, {"generation config"})


def test_a_fault_that_rounding_would_hide_fails_in_float32(check, misread, tmp_path):
    folder = write_tiny(tmp_path / "model", dtype=torch.bfloat16, rms_norm_eps=1e-6)
    assert check(folder).status == 0
    edit_json(misread(folder) / "config.json", rms_norm_eps=1e-4)
    outcome = check(folder)
    exact, rounded = outcome.report.split("In bfloat16")
    assert (outcome.status, "DIFFERS" in exact, "DIFFERS" in rounded) == (1, True, False)


@pytest.mark.parametrize(
    ("file", "changes", "differing"),
    [
        ("1_Pooling/config.json", {}, set()),
        (
            "1_Pooling/config.json",
            {"pooling_mode": "cls"},
            {"short text", "mixed scripts", "long text", "prompt query"},
        ),
        ("sentence_bert_config.json", {"max_seq_length": 59}, {"long text"}),
        ("config_sentence_transformers.json", {"prompts": {"query": "Tell: "}}, {"prompt query"}),
    ],
    ids=["right", "pooling", "length", "prompt"],
)
def test_an_embedder_fails_exactly_where_it_is_misread(check, misread, embedder, file, changes, differing):
    edit_json(misread(embedder) / file, **changes)
    outcome = check(embedder)
    assert outcome.inputs("DIFFERS") == {f"embedding, {name}" for name in differing}
    assert outcome.status == (1 if differing else 0)


def test_a_cross_encoder_passes_and_fails_without_its_sigmoid(check, misread, tmp_path):
    folder = write_bert(tmp_path / "model", kind=AutoModelForSequenceClassification, num_labels=1)
    assert check(folder).status == 0
    edit_json(misread(folder) / "config.json", sbert_ce_default_activation_function="torch.nn.modules.linear.Identity")
    outcome = check(folder)
    assert (outcome.status, outcome.inputs("DIFFERS")) == (1, {"score"})


@pytest.mark.parametrize("task", ["tokens", "sparse", "score head"])
def test_another_head_passes_and_fails_with_a_wrong_activation(check, misread, tmp_path, task):
    folder = tmp_path / "model"
    if task == "tokens":
        write_bert(folder, kind=AutoModelForTokenClassification)
    elif task == "sparse":
        base = Transformer(str(write_bert(tmp_path / "base", kind=AutoModelForMaskedLM)), transformer_task="fill-mask")
        SparseEncoder(modules=[base, SpladePooling("max")], device="cpu").save(str(folder), create_model_card=False)
    else:
        write_encoder(folder, "qwen3", AutoModelForSequenceClassification)
    outcome = check(folder)
    assert outcome.status == 0, outcome
    edit_json(misread(folder) / "config.json", hidden_act="relu")
    assert check(folder).status == 1


@pytest.mark.parametrize(
    ("name", "fault"), [("t5", {"relative_attention_max_distance": 64}), ("whisper", {"activation_function": "relu"})]
)
def test_an_encoder_decoder_passes_and_fails_when_it_is_misread(check, misread, tmp_path, name, fault):
    write_encoder_decoder(folder := tmp_path / "model", name)
    assert check(folder).status == 0
    edit_json(misread(folder) / "config.json", **fault)
    outcome = check(folder)
    assert outcome.status == 1, outcome.report


def test_a_vision_model_passes_and_fails_when_its_processor_is_misread(check, misread, tmp_path):
    _, processor = write_vision_model(folder := tmp_path / "model", "llava")
    assert check(folder, "--prompt-tokens=50").status == 0
    processor.image_processor.image_mean = [0.0, 0.0, 0.0]
    processor.save_pretrained(misread(folder))
    outcome = check(folder, "--prompt-tokens=50")
    assert (outcome.status, outcome.inputs("DIFFERS")) == (1, {"image"})


def test_a_quantized_checkpoint_passes_and_fails_with_a_wrong_activation(check, misread, tmp_path, monkeypatch):
    monkeypatch.setitem(SIZES, "hidden_size", 384)  # transformers takes only whole blocks.
    monkeypatch.setitem(SIZES, "intermediate_size", 128)
    write_quantized(folder := tmp_path / "model", {"quant_method": "fp8", "weight_block_size": [64, 128]})
    assert check(folder).status == 0
    edit_json(misread(folder) / "config.json", hidden_act="relu")
    assert check(folder).status == 1


def test_each_adapter_is_compared_with_peft(check, tiny, tmp_path, monkeypatch):
    one, other = (write_adapter(tmp_path / str(seed), tiny, seed) for seed in range(2))
    arguments = (tiny, f"--lora=one={one}", f"--lora=other={other}", "--prompt-tokens=50")
    assert check(*arguments).status == 0
    confused = {"one": str(one), "other": str(one)}
    monkeypatch.setattr(
        run, "Executor", lambda model, config: Executor(model, dataclasses.replace(config, lora=confused))
    )
    outcome = check(*arguments)
    assert {name.rpartition(", ")[2] for name in outcome.inputs("DIFFERS")} == {"adapter other"}
    assert outcome.status == 1


def test_a_refused_chat_is_listed_and_a_refused_long_prompt_prevents_a_pass(check, decoder):
    template = "{{ raise_exception('no system turn') if messages[0].role == 'system' }}{{ messages[-1].content }}"
    outcome = check(decoder, f"--chat-template={template}", "--prompt-tokens=50")
    assert (outcome.status, outcome.inputs("not compared")) == (0, {"system"})
    assert "1 more could not be compared" in outcome.report
    outcome = check(decoder, "--no-chunked-prefill", "--max-num-tokens=600")
    assert f"{WINDOW + 96} tokens" in outcome.inputs("not compared")
    assert (outcome.status, "INCONCLUSIVE" in outcome.report) == (2, True)


def assert_stopped(outcome, message):
    assert (outcome.status, outcome.report) == (2, "")
    assert message in outcome.log
    assert "Traceback" not in outcome.log


def test_what_cannot_be_checked_is_named(check, tiny, embedder, tmp_path):
    edit_json(linked_copy(embedder, tmp_path) / "1_Pooling/config.json", pooling_mode="median")
    assert_stopped(check(tmp_path), "asks for the pooling ['median']")
    assert_stopped(check(tmp_path / "absent"), "absent")
    assert_stopped(check(tiny, "--data-parallel=2"), "a check runs one engine")
    assert_stopped(check(tiny, "--prompt-tokens=501"), "--prompt-tokens may be at most 500")


def test_a_checkpoint_that_the_library_misreads_neither_passes_nor_fails(check, tmp_path):
    write_quantized(tmp_path, {"quant_method": "fp8"})
    assert_stopped(check(tmp_path), "nothing to compare with: it does not read the quantized tensor")


def test_a_missing_library_is_named_before_headrace_runs(check, tiny, embedder, tmp_path, monkeypatch):
    adapter = write_adapter(tmp_path, tiny)
    monkeypatch.delattr(run, "Executor")
    for module in ("sentence_transformers", "peft"):
        monkeypatch.setitem(sys.modules, module, None)
    assert_stopped(check(embedder), "run `pip install sentence-transformers`")
    assert_stopped(check(tiny, f"--lora=mine={adapter}"), "run `pip install peft`")
