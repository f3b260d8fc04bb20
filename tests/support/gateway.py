"""The official SDKs as clients of a gateway, and a repository with a model for each kind of route."""

import contextlib
import http.client
import json

import anthropic
import openai
from transformers import AutoTokenizer

from headrace_triton.cli import main
from support.adapters import write_adapter
from support.chats import EOS_ID, RECITE, trl_templates
from support.checkpoints import CROSS_ENCODER, GPT2, MINILM, write_tiny
from support.encoders import write_vision_model
from support.serving import TIMEOUT

KEY, OTHER_KEY = "first-key", "second-key"
RECITING = {"logits_processors": ["recite"]}
ENDLESS = {"model": "talker", "prompt": "a", "max_tokens": 30_000, "ignore_eos": True}
CORK = {"port": "Cork", "days": 2}
CORK_CALL = f'<tool_call>\n{{"name": "tide", "arguments": {json.dumps(CORK)}}}\n</tool_call>'
CLOCK_CALL = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'


def write_repository(folder):
    """The model `talker` has random weights and Qwen3's template. Its queue is short, so that lists outgrow it."""
    tokenizer = AutoTokenizer.from_pretrained(GPT2)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.chat_template = trl_templates()["qwen3"]
    tokenizer.save_pretrained(folder / "talker")
    sizes = {"vocab_size": len(tokenizer), "hidden_size": 24, "max_position_embeddings": 2**15}
    write_tiny(folder / "talker", eos_token_id=EOS_ID, **sizes)
    write_adapter(folder / "poet", folder / "talker", spread=0.5)
    write_vision_model(folder / "seer", "llava")
    talker = [f"--lora=poet={folder / 'poet'}", f"--logits-processors={RECITE}", "--enable-control", "--log-requests"]
    talker += [f"--control-folders={folder}", "--max-batch-size=8", "--max-queue-size=8", "--max-loras=2"]
    for model, *flags in (
        [folder / "talker", *talker, "--served-model-name", "talker", "org/alias"],
        [folder / "seer", "--served-model-name=seer"],
        [MINILM, "--max-batch-size=8", "--max-queue-size=8"],
        [CROSS_ENCODER],
    ):
        assert main(["init", str(model), str(folder), "--dialects=native", "--threads=1", *flags]) == 0
    for unary in folder.glob("model_repository/*_unary/config.pbtxt"):
        unary.unlink()  # Each Triton model costs a process.
        (unary.parent / "1/.keep").unlink()
        (unary.parent / "1").rmdir()
        unary.parent.rmdir()
    return folder / "model_repository"


def openai_client(address, key=KEY):
    """It validates every reply and every chunk against the SDK's types."""
    options = {"max_retries": 0, "timeout": TIMEOUT, "_strict_response_validation": True}
    return openai.OpenAI(base_url=f"http://{address}/v1", api_key=key, **options)


def anthropic_client(address, key=KEY):
    options = {"max_retries": 0, "timeout": TIMEOUT, "_strict_response_validation": True}
    return anthropic.Anthropic(base_url=f"http://{address}", api_key=key, **options)


def send(address, path, body=None, key=KEY, headers=None):
    connection = http.client.HTTPConnection(address, timeout=TIMEOUT)
    content = json.dumps(body) if isinstance(body, dict) else body
    authorization = {"authorization": f"Bearer {key}"} if key else {}
    connection.request("GET" if body is None else "POST", path, content, authorization | (headers or {}))
    return connection


def fetch(address, path, body=None, key=KEY, headers=None):
    """Returns the status and the JSON."""
    with contextlib.closing(send(address, path, body, key, headers)) as connection:
        response = connection.getresponse()
        return response.status, json.loads(response.read())


def events_of(address, path, body):
    with contextlib.closing(send(address, path, body | {"stream": True})) as connection:
        lines = [line.removeprefix(b"data: ").strip() for line in connection.getresponse() if line.startswith(b"data")]
    assert lines.pop() == b"[DONE]"
    return list(map(json.loads, lines))
