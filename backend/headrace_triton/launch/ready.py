"""The message that `serve` prints once it answers."""

import json
import shlex
from collections.abc import Iterable
from pathlib import Path

from headrace.integration import has_chat_template, has_tokenizer, only_encodes, read_json
from headrace_triton.api_keys import KEY_VARIABLE
from headrace_triton.configs.deployment import Deployment
from headrace_triton.launch.endpoints import Endpoints
from headrace_triton.repository import Offer

_LABELS = {"http": "HTTP", "grpc": "gRPC", "metrics": "metrics"}
_TEXT = {"text_input": "Once upon a time"}


def ready_message(
    subject: str, models: Iterable[str], endpoints: Endpoints, sample: tuple[str, str] | None, needs_key: bool
) -> str:
    where = ", ".join(f"{_LABELS[service]} {endpoints.address}:{port}" for service, port in endpoints.ports.items())
    message = f"Headrace is ready: {subject} ({where})\n  models: {', '.join(sorted(models))}"
    if sample is None or "http" not in endpoints.ports:
        return message
    route, body = sample
    url = f"{endpoints.reachable_at}:{endpoints.ports['http']}/v2/models/{route}"
    header = f' -H "Authorization: Bearer ${KEY_VARIABLE}"' if needs_key else ""
    return f"{message}\n\n  curl -N {url}{header} -d {shlex.quote(body)}\n"


def sample_request(resolved: Deployment, offer: Offer) -> tuple[str, str] | None:
    """A route and a body that work."""
    checkpoint, config, stream = Path(resolved.model), resolved.config, True
    prompt: dict[str, object] = dict(_TEXT)
    reads_text = bool(config.tokenizer) or has_tokenizer(checkpoint)
    described = read_json(checkpoint / "config.json")
    if described.get("model_type") == "whisper":  # a spectrogram is too long for a command line
        return None
    if only_encodes(described):
        return (f"{offer.name}/generate", json.dumps(prompt)) if "native" in offer.groups and reads_text else None
    if "native" in offer.groups:
        model = offer.name
        if not reads_text:
            prompt = {"input_ids": [1, 2, 3]}
        elif config.chat_template or (not config.tokenizer and has_chat_template(checkpoint)):
            prompt = {"messages": json.dumps([{"role": "user", "content": "What is a headrace?"}])}
    elif not reads_text:
        return None
    else:
        model, stream = ("vllm_model", True) if "vllm" in offer.groups else ("ensemble", offer.decoupled)
    return f"{model}/generate{'_stream' * stream}", json.dumps(prompt | {"max_tokens": 64, "stream": stream})
