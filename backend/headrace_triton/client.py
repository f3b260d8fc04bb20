"""The HTTP client with which `headrace generate` and `headrace control` reach a running server."""

import base64
import http.client
import json
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterator, Mapping
from typing import Any

from headrace.base.errors import HeadraceError, first_line
from headrace.integration import NO_CHAT_TEMPLATE


def stream_text(
    url: str, name: str, text: str, chat: bool | None, options: Mapping[str, Any], api_key: str | None = None
) -> Iterator[str]:
    """If `chat` is None, the text goes as a user's message unless the model has no chat template."""
    if chat is not False:
        try:
            messages = json.dumps([{"role": "user", "content": text}])
            yield from _stream(url, name, {"messages": messages}, options, api_key)
            return
        except HeadraceError as error:
            if chat or NO_CHAT_TEMPLATE not in str(error):
                raise
    yield from _stream(url, name, {"text_input": text}, options, api_key)


def _stream(
    url: str, name: str, prompt: Mapping[str, Any], options: Mapping[str, Any], api_key: str | None
) -> Iterator[str]:
    body = {**prompt, "stream": True, "sampling_parameters": json.dumps(options)}
    finished = False
    for response in _call_model(url, name, "generate_stream", body, api_key):
        finished = "finish_reason" in response
        yield response.get("text_output", "")
    if not finished:
        raise HeadraceError(f"{url} closed the stream before the answer's end")


def send_operation(
    url: str, name: str, request: Mapping[str, Any], tensors: bytes | None, api_key: str | None = None
) -> str:
    """Returns the control model's response, which is JSON."""
    body = {"request": json.dumps(request)}
    if tensors:
        body["tensors"] = base64.b64encode(tensors).decode()
    return "".join(response["response"] for response in _call_model(url, name, "generate", body, api_key))


def _call_model(
    url: str, name: str, route: str, body: Mapping[str, Any], api_key: str | None
) -> Iterator[dict[str, Any]]:
    """Yields the responses of the Triton model `name`, and raises `HeadraceError` for an error among them."""
    base = url if "://" in url else f"http://{url}"
    try:
        endpoint = f"{base.rstrip('/')}/v2/models/{urllib.parse.quote(name)}/{route}"
        for response in _post(endpoint, json.dumps(body).encode(), api_key):
            if "error" in response:
                raise HeadraceError(response["error"])
            yield response
    except (OSError, ValueError, http.client.HTTPException) as error:
        cause = getattr(error, "reason", None) or first_line(error)
        raise HeadraceError(f"no answer from {base} ({cause}); is `headrace serve` running there?") from None


def _post(url: str, body: bytes, api_key: str | None) -> Iterator[dict[str, Any]]:
    """Yields each line of JSON in the response, whether that is a plain body or server-sent events."""
    is_local = urllib.parse.urlsplit(url).hostname in ("localhost", "127.0.0.1")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({} if is_local else None))
    request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
    if api_key is not None:
        request.add_unredirected_header("Authorization", f"Bearer {api_key}")
    try:
        response = opener.open(request)
    except urllib.error.HTTPError as refusal:
        response = refusal
    with response:
        for line in response:
            if line.strip():
                yield json.loads(line.removeprefix(b"data:"))
