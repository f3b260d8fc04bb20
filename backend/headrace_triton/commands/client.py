"""The client of Triton's HTTP port, with which `generate`, `chat`, `status` and `control` reach a running server."""

import base64
import http.client
import json
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from headrace.base.errors import HeadraceError, first_line
from headrace.integration import NO_CHAT_TEMPLATE

_UNKNOWN_MODEL = "unknown model"
_ONLY_EMBEDS = "the model only embeds or scores text, and generates none; use /v1/embeddings or /v1/rerank"


@dataclass(frozen=True)
class HttpClient:
    """Calls Triton's HTTP port. Each `name` is that of a Triton model, and failures raise `HeadraceError`."""

    url: str
    api_key: str | None = None

    def stream_text(self, name: str, text: str, chat: bool | None, options: Mapping[str, Any]) -> Iterator[str]:
        """If `chat` is None, the text goes as a user's message unless the model has no chat template."""
        if chat is not False:
            try:
                for response in self.stream_chat(name, [{"role": "user", "content": text}], options):
                    yield response.get("text_output", "")
                return
            except HeadraceError as error:
                if chat or NO_CHAT_TEMPLATE not in str(error):
                    raise
        for response in self._stream(name, {"text_input": text}, options):
            yield response.get("text_output", "")

    def stream_chat(self, name: str, messages: list[Any], options: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        return self._stream(name, {"messages": json.dumps(messages)}, options)

    def send_operation(self, name: str, request: Mapping[str, Any], tensors: bytes | None) -> str:
        """Returns the control model's response, which is JSON."""
        body = {"request": json.dumps(request)}
        if tensors:
            body["tensors"] = base64.b64encode(tensors).decode()
        try:
            return "".join(response["response"] for response in self._call(_route(name, "generate"), body))
        except HeadraceError as error:
            if _UNKNOWN_MODEL not in str(error):
                raise
            raise HeadraceError(
                f"the server has no control model {name!r}; start it with --enable-control, "
                "or name its control model with --model"
            ) from None

    def loaded_models(self) -> list[str]:
        """Reads the names from the statistics, since API keys close the repository's index."""
        (statistics,) = self._call("/v2/models/stats", None)
        return sorted({model["name"] for model in statistics["model_stats"]})

    def config(self, name: str) -> dict[str, Any]:
        (config,) = self._call(_route(name, "config"), None)
        return config

    def describe(self, name: str) -> str:
        """Returns a native model's description, which is JSON."""
        (response,) = self._call(_route(name, "generate"), {"task": "describe"})
        return str(response["description"])

    def _stream(self, name: str, prompt: Mapping[str, Any], options: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        body = {**prompt, "stream": True, "sampling_parameters": json.dumps(options)}
        finished = False
        try:
            for response in self._call(_route(name, "generate_stream"), body):
                if "embedding" in response or "class_scores" in response:
                    raise HeadraceError(_ONLY_EMBEDS)
                finished = "finish_reason" in response
                yield response
        except HeadraceError as error:
            if "this model only encodes" in str(error):
                raise HeadraceError(_ONLY_EMBEDS) from None
            raise
        if not finished:
            raise HeadraceError(f"{self.url} closed the stream before the answer's end")

    def _call(self, route: str, body: Mapping[str, Any] | None) -> Iterator[dict[str, Any]]:
        base = with_scheme(self.url)
        try:
            for response in self._send(base + route, None if body is None else json.dumps(body).encode()):
                if isinstance(response.get("error"), dict):
                    raise HeadraceError(f"{base} is the OpenAI gateway; --url needs Triton's HTTP port, such as 8000")
                if "error" in response:
                    raise HeadraceError(response["error"])
                yield response
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = getattr(error, "reason", None) or first_line(error)
            raise HeadraceError(f"no answer from {base} ({cause}); is `headrace serve` running there?") from None

    def _send(self, url: str, body: bytes | None) -> Iterator[dict[str, Any]]:
        """Yields each line of JSON in the response, whether that is a plain body or server-sent events."""
        is_local = urllib.parse.urlsplit(url).hostname in ("localhost", "127.0.0.1")
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({} if is_local else None))
        request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
        if self.api_key is not None:
            request.add_unredirected_header("Authorization", f"Bearer {self.api_key}")
        try:
            response = opener.open(request)
        except urllib.error.HTTPError as refusal:
            response = refusal
        with response:
            for line in response:
                if line.strip():
                    yield json.loads(line.removeprefix(b"data:"))


def with_scheme(url: str) -> str:
    return (url if "://" in url else f"http://{url}").rstrip("/")


def _route(name: str, action: str) -> str:
    return f"/v2/models/{urllib.parse.quote(name)}/{action}"
