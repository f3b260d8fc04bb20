"""`headrace batch`, which sends a file in OpenAI's batch format through a running gateway.

The output has a row for each row of the input, in the same order. So a run that was killed goes on after its last row.
"""

import fcntl
import hashlib
import json
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any, BinaryIO

import tqdm
import urllib3

from headrace.base.errors import HeadraceError, RequestError, first_line
from headrace.base.json_parsing import parse_json
from headrace.base.messages import show, unknown_name
from headrace_triton.commands.client import with_scheme
from headrace_triton.text_files import open_text_file

URLS = ("/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/responses", "/v1/rerank", "/v1/score")
PATIENCE_SECONDS = 120
"""The run stops if the server is unavailable for this long."""

_KEYS = ("custom_id", "method", "url", "body")
_ROWS_PER_CONNECTION = 8
"""Rows that finish early wait for those before them. There may be this many rows in memory for each connection."""
_RETRY_SECONDS = 0.5


@dataclass(frozen=True)
class _Row:
    line_number: int
    text: str

    @property
    def id(self) -> str:
        """The id has a hash of the row's text, so that a run does not resume from the output of another input."""
        digest = hashlib.sha256(self.text.encode(errors="surrogateescape")).hexdigest()
        return f"batch_req_{self.line_number}_{digest[:16]}"


@dataclass(frozen=True)
class BatchSummary:
    num_rows: int
    num_failed: int


def run_batch(source: Path, target: Path, url: str, api_key: str | None, concurrency: int) -> BatchSummary:
    if not source.is_file():
        raise HeadraceError(f"{source} is no file")
    if target.exists() and (not target.is_file() or target.samefile(source)):
        raise HeadraceError(f"the output {target} must be a file other than the input")
    num_rows = sum(1 for _ in _read_rows(source))
    sender = _Sender(url, api_key, concurrency)
    sender.check_server()
    rows = _read_rows(source)
    with open(target, "a+b") as output:
        try:
            fcntl.flock(output, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise HeadraceError(f"another run is writing {target}") from None
        num_done, num_failed = _skip_finished(output, rows, source, target)
        with tqdm.tqdm(total=num_rows, initial=num_done, unit="row", file=sys.stderr, mininterval=0.5) as progress:
            for result in sender.results(rows):
                output.write(json.dumps(result, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")
                output.flush()
                num_failed += result["error"] is not None
                progress.update()
    return BatchSummary(num_rows, num_failed)


def _read_rows(path: Path) -> Iterator[_Row]:
    """Bytes that are not UTF-8 spoil only their own row."""
    with open_text_file(path, "surrogateescape") as lines:
        for number, line in enumerate(lines, 1):
            if text := line.strip():
                yield _Row(number, text)


def _skip_finished(output: BinaryIO, rows: Iterator[_Row], source: Path, target: Path) -> tuple[int, int]:
    """Returns the numbers of the output's rows and of errors among them. A row that a kill has cut is dropped."""
    num_done = 0
    num_failed = 0
    size = 0
    output.seek(0)
    for line in output:
        start = b'{"id": "batch_req_'
        if not line.endswith(b"\n") and line[: len(start)] == start[: len(line)]:
            break
        row = next(rows, None)
        if row is None or not line.startswith(b'{"id": "%b"' % row.id.encode()):
            raise HeadraceError(
                f"{target} exists, and its row {num_done + 1} does not answer that of {source}; "
                "remove it, or choose another output"
            )
        num_done += 1
        num_failed += not line.rstrip().endswith(b'"error": null}')
        size += len(line)
    output.truncate(size)
    return num_done, num_failed


class _Sender:
    def __init__(self, url: str, api_key: str | None, concurrency: int) -> None:
        self._base = with_scheme(url).removesuffix("/v1")
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {api_key}"} if api_key else {})
        self._pool = urllib3.PoolManager(maxsize=concurrency, headers=headers, retries=False)
        self._concurrency = concurrency
        self._stopping = threading.Event()

    def check_server(self) -> None:
        try:
            response = self._pool.request("GET", f"{self._base}/v1/models", timeout=PATIENCE_SECONDS)
        except urllib3.exceptions.HTTPError:
            raise HeadraceError(f"no answer from {self._base}; is `headrace serve` running there?") from None
        if response.status == HTTPStatus.UNAUTHORIZED:
            raise HeadraceError(_error_in(response)["message"])
        if response.status not in (HTTPStatus.OK, HTTPStatus.SERVICE_UNAVAILABLE):
            raise HeadraceError(f"{self._base} has no /v1/models; --url needs the OpenAI port, such as 9000")

    def results(self, rows: Iterator[_Row]) -> Iterator[dict[str, Any]]:
        pending: deque[Future[dict[str, Any]]] = deque()
        threads = ThreadPoolExecutor(self._concurrency)
        try:
            for row in rows:
                pending.append(threads.submit(self._answer, row))
                while pending and (pending[0].done() or len(pending) >= self._concurrency * _ROWS_PER_CONNECTION):
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            self._stopping.set()
            threads.shutdown(wait=False, cancel_futures=True)

    def _answer(self, row: _Row) -> dict[str, Any]:
        result: dict[str, Any] = {"id": row.id, "custom_id": None, "response": None}
        try:
            request = _parse_row(row)
            result["custom_id"] = request.get("custom_id")
            _check_request(request)
        except RequestError as error:
            return result | {"error": {"code": "invalid_request", "message": f"line {row.line_number}: {error}"}}
        response = self._post(request["url"], json.dumps(request["body"]).encode())
        is_ok = response.status == HTTPStatus.OK
        body = response.json() if is_ok else {"error": _error_in(response)}
        request_id = response.headers.get("x-request-id")
        result["response"] = {"status_code": response.status, "request_id": request_id, "body": body}
        if is_ok:
            return result | {"error": None}
        failure = body["error"]
        return result | {"error": {"code": failure.get("code") or failure.get("type"), "message": failure["message"]}}

    def _post(self, path: str, body: bytes) -> Any:
        """A full queue is waited out. A server that is away stops the run, so that no row gets an error for it."""
        unavailable_since = None
        while True:
            try:
                response = self._pool.request("POST", self._base + path, body=body)
                cause = _error_in(response)["message"] if response.status != HTTPStatus.OK else ""
            except urllib3.exceptions.HTTPError as error:
                response = None
                cause = first_line(error)
            status = HTTPStatus.SERVICE_UNAVAILABLE if response is None else response.status
            if status == HTTPStatus.UNAUTHORIZED:
                raise HeadraceError(cause)
            if status == HTTPStatus.SERVICE_UNAVAILABLE:
                unavailable_since = unavailable_since or time.monotonic()
            elif status == HTTPStatus.TOO_MANY_REQUESTS:
                unavailable_since = None
            else:
                return response
            has_lasted = unavailable_since is not None and time.monotonic() - unavailable_since > PATIENCE_SECONDS
            if has_lasted or self._stopping.wait(_RETRY_SECONDS):
                raise HeadraceError(f"{self._base} is unavailable ({cause}); run the same command again to go on")


def _parse_row(row: _Row) -> dict[str, Any]:
    try:
        row.text.encode()
    except UnicodeEncodeError:
        raise RequestError("the row is not valid UTF-8") from None
    request = parse_json("the row", row.text)
    if not isinstance(request, dict):
        raise RequestError(f"the row must be a JSON object, not {show(request)}")
    return request


def _check_request(request: dict[str, Any]) -> None:
    if unknown := request.keys() - _KEYS:
        raise RequestError(unknown_name("key", min(unknown), _KEYS))
    if request.get("custom_id") is None:
        raise RequestError("custom_id is required")
    if request.get("method") not in ("POST", None):
        raise RequestError(f"method must be POST, not {show(request['method'])}")
    if request.get("url") not in URLS:
        raise RequestError(f"url must be one of {', '.join(URLS)}, not {show(request.get('url'))}")
    if not isinstance(request.get("body"), dict):
        raise RequestError(f"body must be a JSON object, not {show(request.get('body'))}")
    for name in ("stream", "background"):
        if request["body"].get(name):
            raise RequestError(f"{name} does not apply to a batch")


def _error_in(response: Any) -> dict[str, Any]:
    """A proxy before the gateway may answer with something other than OpenAI's error object."""
    try:
        error = response.json()["error"]
        return {**error, "message": error["message"]}
    except (ValueError, KeyError, TypeError):
        return {"message": f"the server answered with status {response.status}", "code": "server_error"}
