"""Front ends share an engine exactly as long as no file that it reads has changed."""

import pytest

from headrace import ExecutorConfig
from headrace.service.rendezvous import registry_name

CHECKPOINT = ("config.json", "model.safetensors", "tokenizer.json", "additional_chat_templates/tool_use.jinja")
READ = [
    *(f"model/{name}" for name in (*CHECKPOINT, "1_Pooling/config.json")),
    *("tokenizer/tokenizer.json", "tokenizer/chat_template.jinja", "template.jinja"),
    *("draft/config.json", "draft/model.safetensors", "own_processors/__init__.py", "own_processors/bans.py"),
]
UNREAD = ["model/README.md", "model/.nfs0001", "model/optimizer.pt", "model/train.py", "tokenizer/model.safetensors"]


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content)


@pytest.mark.parametrize("changed", READ + UNREAD)
def test_the_key_covers_the_files_that_are_read_and_only_those(tiny, tmp_path, monkeypatch, changed):
    content = (tiny / "config.json").read_text()
    for name in READ:
        write(tmp_path / name, content)
    monkeypatch.syspath_prepend(tmp_path)
    config = ExecutorConfig(
        tokenizer=tmp_path / "tokenizer",
        chat_template=tmp_path / "template.jinja",
        speculation="draft",
        draft_model=tmp_path / "draft",
        logits_processors="ban=own_processors.bans:ban",
    )
    before = registry_name(1, tmp_path / "model", config)
    write(tmp_path / changed, content + "\n")
    assert (registry_name(1, tmp_path / "model", config) != before) == (changed in READ)


def test_an_inline_template_is_not_taken_for_a_path(tiny):
    short, long = (registry_name(1, tiny, ExecutorConfig(chat_template="{{ a }}" * count)) for count in (1, 9999))
    assert short != long
