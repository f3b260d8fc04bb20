"""The work around the engine that every front end shares: requests into jobs, and deltas into results."""

from collections import defaultdict

from headrace.core.protocol import Delta, Ending, Job, ModelInfo, Rendering, Summary
from headrace.errors import RequestError
from headrace.request import Completion, Request, Result
from headrace.sampling.defaults import resolve_sampling, resolve_stopping
from headrace.text.pieces import ByteStream, Pieces
from headrace.text.prompts import PromptEncoder
from headrace.text.render import TextRenderer


class Answer:
    """Collects one request's deltas. Whatever has arrived since the last `take` goes into one result."""

    def __init__(self, job: Job, streaming: bool, pieces: Pieces | None, echo: Completion | None) -> None:
        self.job = job
        self.summary: Summary | None = None
        self.error: str | None = None
        self._streaming = streaming
        self._echo = echo
        self._renderers = defaultdict[int, TextRenderer](lambda: TextRenderer(job, pieces)) if pieces else None
        self._token_ids: dict[int, list[int]] = {}
        self._endings: dict[int, Ending] = {}
        self._started: set[int] = set()
        self.num_output_tokens = 0
        self.has_results = False

    def add(self, delta: Delta) -> None:
        self._token_ids.setdefault(delta.index, []).extend(delta.token_ids)
        self.num_output_tokens += len(delta.token_ids)
        self.summary = delta.summary
        if delta.ending is not None:
            self._endings[delta.index] = delta.ending
            self.error = self.error or delta.ending.error

    def take(self) -> Result | None:
        if not self._token_ids or not (self._streaming or self.summary):
            return None
        completions = [self._complete(index, token_ids) for index, token_ids in sorted(self._token_ids.items())]
        self._token_ids, self.has_results = {}, True
        num_cached = self.summary.num_cached_tokens if self.summary else 0
        return Result(completions, self.summary is not None, len(self.job.prompt), self.num_output_tokens, num_cached)

    def _complete(self, index: int, token_ids: list[int]) -> Completion:
        ending = self._endings.get(index)
        text = "" if self._renderers is None else self._renderers[index].render(token_ids, ending)
        if self._echo is not None and index not in self._started:
            token_ids, text = self._echo.token_ids + token_ids, self._echo.text + text
            self._started.add(index)
        if ending is None:
            return Completion(index, token_ids, text)
        return Completion(index, token_ids, text, ending.reason, ending.stop_reason)


class Frontend:
    def __init__(self, model: ModelInfo) -> None:
        self._model = model
        self._encoder = PromptEncoder(model)
        self._pieces = Pieces(self._encoder.tokenizer) if self._encoder.tokenizer else None

    def prepare(self, job_id: int, request: Request, prompt_name: str = "prompt") -> Answer:
        """Raises `RequestError` for anything that the engine could not serve."""
        config, pieces = request.sampling_config, self._pieces
        prompt = self._encoder.encode(request.prompt, config, prompt_name)
        self._encoder.check_ids(config.stop_token_ids, "stop_token_ids")
        if config.stop and pieces is None:
            raise RequestError("stop needs a tokenizer, and this model has none; use stop_token_ids")

        starts_text = pieces is not None and config.skip_special_tokens and pieces.special_ids.issuperset(prompt)
        job = Job(
            job_id,
            prompt,
            resolve_stopping(config, self._model, len(prompt)),
            resolve_sampling(config, self._model),
            Rendering(config.skip_special_tokens, starts_text),
        )
        echo = Completion(0, prompt, self._prompt_text(request, prompt)) if config.echo else None
        return Answer(job, request.streaming, pieces, echo)

    def _prompt_text(self, request: Request, prompt: list[int]) -> str:
        if isinstance(request.prompt, str):
            return request.prompt
        if self._pieces is None:
            return ""
        stream = ByteStream(self._pieces, Rendering(request.sampling_config.skip_special_tokens, starts_text=True))
        return b"".join(map(stream.step, prompt)).decode(errors="replace")
