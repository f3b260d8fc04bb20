"""`Executor`, which runs the engine inside the caller's own process."""

import asyncio
import atexit
import contextlib
import itertools
import os
import queue
import threading
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Self, TypeVar, overload

import numpy as np

from headrace.api.config import ExecutorConfig
from headrace.api.control_methods import Controls, Report
from headrace.api.operations import Operation
from headrace.api.request import Prompt, Request, SamplingConfig
from headrace.api.result import Response, Result
from headrace.api.stats import IterationStats, RequestStatsPerIteration
from headrace.base.errors import HeadraceError, RequestError, StartupError, UnavailableError
from headrace.base.tenants import ANONYMOUS
from headrace.engine.loop import EngineLoop
from headrace.frontend.input_processor import InputProcessor
from headrace.frontend.lists import embedding_request, list_window, reranking_request
from headrace.frontend.output_collector import OutputCollector
from headrace.protocol.output import EngineOutput

if TYPE_CHECKING:
    from headrace.models.loading import Model

_MAX_PENDING_RESULTS = 4096

_Entry = TypeVar("_Entry")
_Sink = Callable[[Response], None]
_Timeout = float | timedelta | None


@dataclass(frozen=True)
class _OpenRequest:
    collector: OutputCollector
    client_id: Any
    sink: _Sink


class Executor(Controls):
    """Runs a model on a thread of its own. Every method may be called from any thread."""

    def __init__(self, model: str | os.PathLike[str], config: ExecutorConfig | None = None) -> None:
        """`model` is a Hub name or a folder. Raises `StartupError` if it cannot be served."""
        from headrace.models.loading import open_model

        config = config or ExecutorConfig()
        self._start(open_model(os.fspath(model), config.load_config), config)

    @classmethod
    def from_weights(cls, model_config: Any, weights: Mapping[str, Any], config: ExecutorConfig | None = None) -> Self:
        """Takes a transformers config or its dict, and tensors by their names in a checkpoint or a `state_dict`."""
        from headrace.models.loading import model_in_memory

        config = config or ExecutorConfig()
        executor = cls.__new__(cls)
        executor._start(model_in_memory(model_config, weights, config.load_config), config)
        return executor

    def _start(self, model: "Model", config: ExecutorConfig) -> None:
        from headrace.control.controller import Controller
        from headrace.startup.engine import start_engine

        if config.is_routed or config.participant_ids:
            raise StartupError("an Executor is one engine; replicas, Ray and participant_ids need `headrace serve`")
        engine = start_engine(model, config)
        self._input_processor = InputProcessor(engine.model)
        self._recorder = engine.recorder
        self._loop = EngineLoop(
            engine, config.scheduler_config, config.session_config, config.observability_config, self._deliver
        )
        self._controller = Controller(self._loop, config)
        self._ids = itertools.count(1)
        self._changed = threading.Condition()
        self._open: dict[int, _OpenRequest] = {}
        self._ready: dict[int, list[Response]] = {}
        self._stopped = False
        self._thread = threading.Thread(target=self._run, name="headrace-engine", daemon=True)
        self._thread.start()
        # A step must not be running while the interpreter frees its buffers.
        atexit.register(self.shutdown)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def shutdown(self) -> None:
        """Ends open requests with `abort` and frees the model. Their responses can still be awaited."""
        self._loop.close()
        self._thread.join()
        atexit.unregister(self.shutdown)

    def can_enqueue_requests(self) -> bool:
        """Returns False while the queue is full, and after `shutdown`."""
        return self._loop.has_room

    def enqueue_request(self, request: Request) -> int:
        """Returns the request's id. A request that is refused gets a response with the error."""
        return self.enqueue_requests([request])[0]

    def enqueue_requests(self, requests: Sequence[Request]) -> list[int]:
        return self._submit(requests, self._keep)

    def cancel_request(self, request_id: int) -> None:
        """Ends the request with `abort` and the tokens that it has. Does nothing if it has already finished."""
        self._loop.cancel(request_id)

    def get_num_responses_ready(self, request_id: int | None = None) -> int:
        with self._changed:
            if request_id is None:
                return sum(map(len, self._ready.values()))
            return len(self._ready.get(request_id, []))

    @overload
    def await_responses(self, ids: int | None = None, timeout: _Timeout = None) -> list[Response]: ...

    @overload
    def await_responses(self, ids: Sequence[int], timeout: _Timeout = None) -> list[list[Response]]: ...

    def await_responses(self, ids: int | Sequence[int] | None = None, timeout: _Timeout = None) -> list[Any]:
        """Takes the responses of any request, of one, or of each of several.

        Waits until there is one for each, or for `timeout` seconds. An id that has no more to come gives none.
        """
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        with self._changed:
            if ids is None:
                self._changed.wait_for(lambda: self._ready or self._stopped, seconds)
                return [response for request_id in list(self._ready) for response in self._ready.pop(request_id)]
            wanted = [ids] if isinstance(ids, int) else ids
            self._changed.wait_for(lambda: all(map(self._needs_no_wait, wanted)), seconds)
            taken = [self._ready.pop(request_id, []) for request_id in wanted]
        return taken[0] if isinstance(ids, int) else taken

    def get_latest_iteration_stats(self) -> list[IterationStats]:
        """Returns the statistics of the steps since the last call, oldest first, as far as the history reaches."""
        return _drain(self._recorder.iterations)

    def get_latest_request_stats(self) -> list[RequestStatsPerIteration]:
        """Returns the state of each request at each step since the last call, as far as the history reaches."""
        return _drain(self._recorder.requests)

    def get_expert_load(self) -> np.ndarray | None:
        """Returns the tokens that each expert has computed, as [MoE layers, experts]. It is None for a dense model."""
        return self._recorder.expert_load()

    def generate(self, prompt: Prompt, **options: Any) -> Result:
        """Waits for one whole result, or raises its error. The options are those of `SamplingConfig`."""
        responses: queue.SimpleQueue[Response] = queue.SimpleQueue()
        (request_id,) = self._submit([Request(prompt, SamplingConfig.from_mapping(options))], responses.put)
        try:
            return _result_of(responses.get())
        finally:
            self.cancel_request(request_id)

    def generate_many(self, prompts: Iterable[Prompt | Request], **options: Any) -> Iterator[Result]:
        """Yields a result for each of any number of prompts, in their order. It takes them as the queue has room.

        A prompt that is a `Request` brings options of its own. A prompt's error is raised in its result's place, and
        cancels the rest, as does closing the iterator.
        """
        _check_is_list(prompts, "prompts")
        config = SamplingConfig.from_mapping(options)

        def request_of(entry: Prompt | Request) -> Request:
            if not isinstance(entry, Request):
                return Request(entry, config)
            return Request(entry.prompt, SamplingConfig.from_mapping(options | entry.sampling_config.changed()))

        return self._run_in_order(map(request_of, prompts))

    def embed(self, texts: Iterable[Prompt], **options: Any) -> np.ndarray:
        """Returns a row for each text: its embedding or, from a classifier, its scores."""
        _check_is_list(texts, "texts")
        config = SamplingConfig.from_mapping(options)
        return self._rows_of(embedding_request(text, config, self._input_processor.model) for text in texts)

    def rerank(self, query: str, documents: Iterable[str], **options: Any) -> np.ndarray:
        """Returns a cross-encoder's score for each document, or a row of scores if the model has several labels."""
        _check_is_list(documents, "documents")
        config = SamplingConfig.from_mapping(options)
        model = self._input_processor.model
        scores = self._rows_of(reranking_request(query, document, config, model) for document in documents)
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def classify(self, texts: Iterable[Prompt], **options: Any) -> list[Result]:
        """Returns a result for each text, which has a classifier's `labels`, or a token classifier's `entities`."""
        pooling = self._input_processor.model.pooling
        if pooling is None or not pooling.labels:
            raise RequestError("classify needs a classifier, and this model has no labels")
        _check_is_list(texts, "texts")
        return list(self.generate_many(texts, **options))

    def transcribe(self, audio: bytes | str, **options: Any) -> Result:
        """Returns Whisper's transcript of an audio file, which is given as its bytes or in base64."""
        return self.generate([], audio=[audio], **options)

    async def stream(self, prompt: Prompt, **options: Any) -> AsyncGenerator[Result, None]:
        """Yields the results of one request as they are generated. Closing the generator cancels the request."""
        request_id, responses = self._start_stream(prompt, options)
        try:
            while True:
                result = _result_of(await responses.get())
                yield result
                if result.is_final:
                    return
        finally:
            self.cancel_request(request_id)

    def open_session(self) -> str:
        """Opens a session, and returns the id that requests give as `session_id`."""
        return str(self.generate([], open_session=True).session_id)

    def close_session(self, session_id: str) -> None:
        """Closes a session. Its open requests still run to their end."""
        self.generate([], session_id=session_id, close_session=True)

    async def stream_resumable(
        self, inputs: AsyncIterable[Prompt | Request], **options: Any
    ) -> AsyncGenerator[Result, None]:
        """Extends one sequence with each input as it arrives, and yields the results. `is_final` ends one input's
        output.

        An input that is a `Request` brings options of its own. With `max_tokens` 0, an input is only prefilled.
        """
        session_id = await asyncio.to_thread(self.open_session)
        request_ids: list[int] = []
        streams = asyncio.Queue[asyncio.Queue[Response] | None]()

        async def feed() -> None:
            try:
                async for entry in inputs:
                    request = entry if isinstance(entry, Request) else Request(entry)
                    merged = options | request.sampling_config.changed() | {"session_id": session_id}
                    request_id, responses = self._start_stream(request.prompt, merged)
                    request_ids.append(request_id)
                    streams.put_nowait(responses)
            finally:
                streams.put_nowait(None)

        feeding = asyncio.create_task(feed())
        try:
            while (responses := await streams.get()) is not None:
                while True:
                    result = _result_of(await responses.get())
                    yield result
                    if result.is_final:
                        break
            await feeding
        finally:
            feeding.cancel()
            for request_id in request_ids:
                self.cancel_request(request_id)
            self._submit([Request([], SamplingConfig(session_id=session_id, close_session=True))], lambda _: None)

    def _perform(self, operation: Operation) -> Report:
        return self._controller.perform(operation)

    def _rows_of(self, requests: Iterable[Request]) -> np.ndarray:
        rows: list[np.ndarray] = []
        for result in self._run_in_order(iter(requests)):
            row = result.class_scores if result.embedding is None else result.embedding
            if result.token_logits is not None:
                raise RequestError("this model labels each token, so use classify")
            if row is None:
                raise UnavailableError(f"the request at index {len(rows)} was aborted")
            rows.append(row)
        pooling = self._input_processor.model.pooling
        return np.stack(rows) if rows else np.empty((0, pooling.width if pooling else 0), np.float32)

    def _run_in_order(self, requests: Iterator[Request]) -> Iterator[Result]:
        """Results that finish early wait for their turn. If too many wait, no more requests start."""
        model = self._input_processor.model
        window = max(list_window(ANONYMOUS, model.max_batch_size, self._loop.max_queue_size), model.max_batch_size)
        arrivals: queue.SimpleQueue[Response] = queue.SimpleQueue()
        order: deque[int] = deque()
        finished: dict[int, Response] = {}
        try:
            while True:
                num_open = len(order) - len(finished)
                room = min(window - num_open, _MAX_PENDING_RESULTS + window - len(order))
                order += self._submit(list(itertools.islice(requests, room)), arrivals.put)
                if not order:
                    return
                response = arrivals.get()
                finished[response.request_id] = response
                while order and order[0] in finished:
                    yield _result_of(finished.pop(order.popleft()))
        finally:
            for request_id in order:
                self.cancel_request(request_id)

    def _needs_no_wait(self, request_id: int) -> bool:
        return request_id in self._ready or request_id not in self._open

    def _start_stream(self, prompt: Prompt, options: dict[str, Any]) -> tuple[int, asyncio.Queue[Response]]:
        loop = asyncio.get_running_loop()
        responses = asyncio.Queue[Response]()

        def sink(response: Response) -> None:
            with contextlib.suppress(RuntimeError):  # The event loop may have closed.
                loop.call_soon_threadsafe(responses.put_nowait, response)

        request = Request(prompt, SamplingConfig.from_mapping(options), streaming=True)
        (request_id,) = self._submit([request], sink)
        return request_id, responses

    def _submit(self, requests: Sequence[Request], sink: _Sink) -> list[int]:
        ids = [next(self._ids) for _ in requests]
        accepted = {}
        for request_id, request in zip(ids, requests, strict=True):
            try:
                collector = self._input_processor.prepare(request_id, request)
                accepted[request_id] = _OpenRequest(collector, request.client_id, sink)
            except RequestError as error:
                sink(Response(request_id, request.client_id, error=error))
        with self._changed:
            self._open |= accepted
            refusals = self._loop.submit([request.collector.request for request in accepted.values()])
            for request_id, refusal in refusals.items():
                self._fail(request_id, refusal)
        return ids

    def _keep(self, response: Response) -> None:
        with self._changed:
            self._ready.setdefault(response.request_id, []).append(response)
            self._changed.notify_all()

    def _deliver(self, outputs: list[EngineOutput]) -> None:
        with self._changed:
            for output in outputs:
                self._open[output.request_id].collector.add(output)
            for request_id in dict.fromkeys(output.request_id for output in outputs):
                request = self._open[request_id]
                collector = request.collector
                if collector.summary and collector.error:
                    self._fail(request_id, collector.error)
                elif result := collector.take():
                    if result.is_final:
                        del self._open[request_id]
                    request.sink(Response(request_id, request.client_id, result))

    def _fail(self, request_id: int, error: HeadraceError) -> None:
        request = self._open.pop(request_id)
        request.sink(Response(request_id, request.client_id, error=error))

    def _run(self) -> None:
        self._loop.run()
        with self._changed:
            for request_id in list(self._open):
                self._fail(request_id, UnavailableError(self._loop.closed_because))
            self._stopped = True
            self._changed.notify_all()


def _check_is_list(values: object, name: str) -> None:
    if isinstance(values, str):
        raise RequestError(f"{name} must be a list, and this is a single text")


def _result_of(response: Response) -> Result:
    if response.error is not None:
        raise response.error
    assert response.result is not None
    return response.result


def _drain(history: deque[_Entry]) -> list[_Entry]:
    entries = []
    with contextlib.suppress(IndexError):
        while True:
            entries.append(history.popleft())
    return entries
