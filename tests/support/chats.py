"""Real chat templates from the trl wheel, and a random model that says what a test wants."""

import ast
import functools
import importlib.metadata
import json
import os
import uuid
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SCRIPT_FOLDER = "HEADRACE_TEST_SCRIPT_FOLDER"
RECITE = "recite=support.chats:recite"
EOS_ID = 50256
TIDE = {
    "type": "function",
    "function": {
        "name": "tide",
        "description": "Gives the time of high water",
        "parameters": {
            "type": "object",
            "properties": {
                "port": {"type": "string", "description": "Its name"},
                "days": {"type": "integer", "description": "How far ahead"},
                "metric": {"type": "boolean", "description": "Whether to use metres"},
                "extra": {"type": "object", "description": "Anything else", "additionalProperties": True},
            },
            "required": ["port"],
        },
    },
}
CLOCK = {
    "type": "function",
    "function": {"name": "clock", "description": "Gives the time", "parameters": {"type": "object", "properties": {}}},
}
ASK = [{"role": "user", "content": "When is high water?"}]


@functools.cache
def trl_templates():
    """Returns trl's chat templates by file name. trl lacks its dependencies here, so it is never imported."""
    folder = Path(importlib.metadata.distribution("trl").locate_file("trl/chat_templates"))
    return {path.stem: path.read_text(encoding="utf-8") for path in sorted(folder.glob("*.jinja"))}


@functools.cache
def trl_response_template(name):
    """One of those in trl's source, which is read as data."""
    source = importlib.metadata.distribution("trl").locate_file("trl/chat_template_utils.py").read_text("utf-8")
    assignments = (node for node in ast.parse(source).body if isinstance(node, ast.Assign))
    value = next(node.value for node in assignments if ast.unparse(node.targets[0]) == f"{name}_template")
    return ast.literal_eval(ast.unparse(value).replace("_XML_INLINE_VALUE_PARSER", "{'name': 'text'}"))


def byte_tokenizer():
    """Returns a tokenizer with a token for each byte, so that a stream of its tokens is cut at every point."""
    vocabulary = {letter: index for index, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def call_of(name, arguments, call_id="abcdefgh1"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def set_script(folder, text):
    """The next request that names the processor `recite` prefers this text, and then EOS."""
    (folder / "script.json").write_text(json.dumps({"text": text, "id": uuid.uuid4().hex}))


@functools.cache
def _tokenizer(folder):
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


_prompt_lengths = {}


def recite(token_ids, logits):
    """Once a guide has pushed the model off its script, it prefers to stop."""
    folder = Path(os.environ[SCRIPT_FOLDER])
    script = json.loads((folder / "script.json").read_text())
    tokenizer = _tokenizer(folder)
    said_ids = token_ids[_prompt_lengths.setdefault(script["id"], len(token_ids)) :]
    whole_ids = tokenizer.encode(script["text"]).ids
    said = tokenizer.decode(said_ids, skip_special_tokens=False)
    logits[EOS_ID] += 100
    if len(said_ids) < len(whole_ids) and said_ids == whole_ids[: len(said_ids)]:
        logits[whole_ids[len(said_ids)]] += 1000
    # A grammar may cut the same text into other tokens.
    rest = script["text"].removeprefix(said) if script["text"].startswith(said) else ""
    for length in range(1, min(len(rest), 32) + 1):
        if len(token_ids := tokenizer.encode(rest[:length]).ids) == 1:
            logits[token_ids[0]] += 200 + length
