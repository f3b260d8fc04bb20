"""The message that `serve` prints once it answers."""

import json
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from headrace.base.logs import format_as_json, logs_json
from headrace.integration import has_chat_template, has_tokenizer, only_encodes, read_json
from headrace_triton.api_keys import KEY_VARIABLE
from headrace_triton.configs.deployment import Deployment
from headrace_triton.launch.endpoints import SERVICE_LABELS, Endpoints
from headrace_triton.repository import ServedModels

_TEXT_PROMPT = {"text_input": "Once upon a time"}


@dataclass(frozen=True)
class Samples:
    """A route and a body that work, for each of the two ports that has any."""

    openai: tuple[str, str] | None = None
    triton: tuple[str, str] | None = None


def announce(message: str) -> None:
    """Prints the message to standard output, whatever the log's level."""
    if logs_json():
        message = format_as_json(message)
    print(message, flush=True)


def ready_message(
    subject: str,
    models: Iterable[str],
    endpoints: Endpoints,
    samples: Samples,
    openai_port: int | None,
    needs_key: bool,
) -> str:
    """`openai_port` is None if there is no gateway."""
    where = ", ".join(
        f"{SERVICE_LABELS[service]} {endpoints.address}:{port}" for service, port in endpoints.ports.items()
    )
    lines = [f"Headrace is ready: {subject}"]
    if openai_port is not None:
        lines[0] += f" at http://{endpoints.address}:{openai_port}/v1 (OpenAI API)"
    lines += [f"  Triton: {where}", f"  models: {', '.join(sorted(models))}"]
    header = f' -H "Authorization: Bearer ${KEY_VARIABLE}"' if needs_key else ""
    for sample, port in ((samples.openai, openai_port), (samples.triton, endpoints.ports.get("http"))):
        if sample is not None and port is not None:
            route, body = sample
            lines += ["", f"  curl -N {endpoints.reachable_at}:{port}{route}{header} -d {shlex.quote(body)}"]
    return "\n".join(lines) + "\n"


def sample_requests(deployment: Deployment, models: ServedModels) -> Samples:
    """`deployment.model` must be a local folder."""
    native = _triton_sample(deployment, models)
    if native is None:
        return Samples()
    route, body = native
    return Samples(_openai_sample(deployment, models.served_names[0], json.loads(body)), (f"/v2/models/{route}", body))


def _openai_sample(deployment: Deployment, name: str, native_body: Mapping[str, Any]) -> tuple[str, str]:
    body: dict[str, Any] = {"model": name}
    if "messages" in native_body:
        return "/v1/chat/completions", json.dumps(
            body | {"messages": json.loads(native_body["messages"]), "max_tokens": 64}
        )
    if "max_tokens" in native_body:
        return "/v1/completions", json.dumps(
            body | {"prompt": native_body.get("text_input") or native_body["input_ids"]}
        )
    architectures = read_json(Path(deployment.model) / "config.json").get("architectures") or []
    if any("Classification" in architecture for architecture in architectures):
        return "/v1/rerank", json.dumps(body | {"query": "What is a headrace?", "documents": ["A channel.", "A race."]})
    return "/v1/embeddings", json.dumps(body | {"input": native_body["text_input"]})


def _triton_sample(deployment: Deployment, models: ServedModels) -> tuple[str, str] | None:
    """Returns a route and a body that work, if there are any."""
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
