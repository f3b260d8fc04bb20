"""Tokenizers and sets of templates that transformers opens."""

import json

import pytest
from transformers import AutoTokenizer, ByT5Tokenizer, CTRLTokenizer, PreTrainedTokenizerFast

from headrace import ExecutorConfig, RequestError, SamplingConfig, StartupError
from headrace.frontend.input_processor import InputProcessor
from headrace.models.checkpoint.tokenizer import open_tokenizer
from headrace.protocol.model_info import ModelInfo
from support.chats import ASK, TIDE, byte_tokenizer
from support.checkpoints import edit_json

ECHO = "{{ messages[0].content }}"


def frontend_of(folder, **options):
    info, _ = open_tokenizer(folder, ExecutorConfig(**options))
    return InputProcessor(ModelInfo(1000, 1000, 1000, tokenizer=info))


def ids_of(frontend, prompt, **options):
    return frontend.prompt_encoder.encode(prompt, SamplingConfig(**options), "prompt")


@pytest.fixture
def folder(tmp_path):
    PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer()).save_pretrained(tmp_path)
    return tmp_path


def test_byt5s_tokenizer_gives_transformers_ids(tmp_path):
    ByT5Tokenizer().save_pretrained(tmp_path)
    reference = AutoTokenizer.from_pretrained(tmp_path)
    frontend = frontend_of(tmp_path)
    for text in (" a 鰻\n", "The <extra_id_0> turns <0x41>.", "a </s> b <pad>"):
        token_ids = ids_of(frontend, text)
        assert token_ids == reference.encode(text)
        assert frontend.decode(token_ids, True) == reference.decode(token_ids, skip_special_tokens=True)


def test_another_tokenizer_in_python_is_named_and_leaves_token_ids(tmp_path, caplog):
    (tmp_path / "vocab.json").write_text(json.dumps({"a": 0, "<unk>": 1}))
    (tmp_path / "merges.txt").write_text("#version: 0.2\n")
    CTRLTokenizer(str(tmp_path / "vocab.json"), str(tmp_path / "merges.txt")).save_pretrained(tmp_path)
    assert ids_of(frontend_of(tmp_path), [0, 1]) == [0, 1]
    assert "CTRLTokenizer" in caplog.text
    with pytest.raises(StartupError, match="CTRLTokenizer"):
        frontend_of(None, tokenizer=str(tmp_path))


def test_a_list_of_templates_needs_no_default(folder):
    templates = [{"name": "rag", "template": f"rag {ECHO}"}, {"name": "tool_use", "template": "{{ tools | tojson }}"}]
    edit_json(folder / "tokenizer_config.json", chat_template=templates)
    reference = AutoTokenizer.from_pretrained(folder)
    frontend = frontend_of(folder)
    wanted = reference.apply_chat_template(ASK, chat_template="rag")["input_ids"]
    assert ids_of(frontend, ASK, chat_template_kwargs={"chat_template": "rag"}) == wanted
    assert ids_of(frontend_of(folder, chat_template="rag"), ASK) == wanted
    wanted = reference.apply_chat_template(ASK, tools=[TIDE])["input_ids"]
    assert ids_of(frontend, ASK, tools=[TIDE], tool_format="hermes") == wanted
    with pytest.raises(RequestError, match="which are rag, tool_use"):
        ids_of(frontend, ASK)


def test_a_broken_template_of_the_checkpoint_fails_only_chats(folder):
    (folder / "chat_template.jinja").write_text("{% for %}")
    frontend = frontend_of(folder)
    assert ids_of(frontend, "a") == AutoTokenizer.from_pretrained(folder).encode("a")
    with pytest.raises(RequestError, match="not valid Jinja"):
        ids_of(frontend, ASK)
    with pytest.raises(StartupError, match="not valid Jinja"):
        frontend_of(folder, chat_template=str(folder / "chat_template.jinja"))


@pytest.mark.parametrize("name", ["chat_template.jinja", "additional_chat_templates/rag.jinja", "own.jinja"])
def test_a_template_saved_on_windows_gives_the_clean_files_prompt(folder, name):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text(f"Q:\n{ECHO}\n", encoding="utf-8-sig", newline="\r\n")
    frontend = frontend_of(folder, chat_template=str(folder / name) if name == "own.jinja" else None)
    arguments = {"chat_template": "rag"} if "rag" in name else {}
    assert frontend.decode(ids_of(frontend, ASK, chat_template_kwargs=arguments), False) == f"Q:\n{ASK[0]['content']}"
