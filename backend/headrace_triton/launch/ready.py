"""The message that `serve` prints once it answers."""

import json
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path

from headrace.integration import has_chat_template, has_tokenizer, only_encodes, read_json
from headrace_triton.api_keys import KEY_VARIABLE
from headrace_triton.configs.deployment import Deployment
from headrace_triton.launch.endpoints import SERVICE_LABELS, Endpoints
from headrace_triton.repository import ServedModels

_TEXT_PROMPT = {"text_input": "Once upon a time"}


def ready_message(
    subject: str, models: Iterable[str], endpoints: Endpoints, sample: tuple[str, str] | None, needs_key: bool
) -> str:
    where = ", ".join(
        f"{SERVICE_LABELS[service]} {endpoints.address}:{port}" for service, port in endpoints.ports.items()
    )
    message = f"Headrace is ready: {subject} ({where})\n  models: {', '.join(sorted(models))}"
    if sample is None or "http" not in endpoints.ports:
        return message
    route, body = sample
    url = f"{endpoints.reachable_at}:{endpoints.ports['http']}/v2/models/{route}"
    header = f' -H "Authorization: Bearer ${KEY_VARIABLE}"' if needs_key else ""
    return f"{message}\n\n  curl -N {url}{header} -d {shlex.quote(body)}\n"


def sample_request(deployment: Deployment, models: ServedModels) -> tuple[str, str] | None:
    """Returns a route and a body that work, if there are any. `deployment.model` must be a local folder."""
    checkpoint = Path(deployment.model)
    has_native = "native" in models.dialect_groups
    reads_text = bool(deployment.config.tokenizer) or has_tokenizer(checkpoint)
    hf_config = read_json(checkpoint / "config.json")
    if hf_config.get("model_type") == "whisper":
        return None  # A spectrogram is too long for a command line.
    if only_encodes(hf_config):
        return (f"{models.name}/generate", json.dumps(_TEXT_PROMPT)) if has_native and reads_text else None
    if has_native:
        return _generation_sample(models.name, _native_prompt(deployment, reads_text), stream=True)
    if not reads_text:
        return None
    if "vllm" in models.dialect_groups:
        return _generation_sample("vllm_model", _TEXT_PROMPT, stream=True)
    return _generation_sample("ensemble", _TEXT_PROMPT, stream=models.decoupled)


def _native_prompt(deployment: Deployment, reads_text: bool) -> Mapping[str, object]:
    config = deployment.config
    if not reads_text:
        return {"input_ids": [1, 2, 3]}
    if config.chat_template or (not config.tokenizer and has_chat_template(Path(deployment.model))):
        return {"messages": json.dumps([{"role": "user", "content": "What is a headrace?"}])}
    return _TEXT_PROMPT


def _generation_sample(model: str, prompt: Mapping[str, object], stream: bool) -> tuple[str, str]:
    route = "generate_stream" if stream else "generate"
    return f"{model}/{route}", json.dumps({**prompt, "max_tokens": 64, "stream": stream})
