"""The work around the engine that every front end shares: requests into jobs, and deltas into results."""

from collections import defaultdict

from headrace.core.protocol import Delta, Ending, Job, ModelInfo, Rendering, Summary
from headrace.errors import RequestError
from headrace.request import Completion, Request, Result, SamplingConfig
from headrace.sampling.defaults import resolve_bans, resolve_sampling, resolve_stopping
from headrace.text.pieces import ByteStream, Pieces
from headrace.text.prompts import PromptEncoder
from headrace.text.render import TextRenderer


class Answer:
    """Collects one request's deltas. Whatever has arrived since the last `take` goes into one result."""

    def __init__(self, job: Job, streaming: bool, pieces: Pieces | None, echo: Completion | None) -> None:
        self.job = job
        self.summary: Summary | None = None
        self.facts = Summary()
        """Known from the first token on."""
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
        self.summary, self.facts = delta.summary, delta.summary or delta.opening or self.facts
        if delta.ending is not None:
            self._endings[delta.index] = delta.ending
            self.error = self.error or delta.ending.error

    def take(self) -> Result | None:
        if not self._token_ids or not (self._streaming or self.summary):
            return None
        completions = [self._complete(index, token_ids) for index, token_ids in sorted(self._token_ids.items())]
        self._token_ids, self.has_results = {}, True
        num_cached = self.facts.num_cached_tokens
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
        self.model = model
        self.encoder = PromptEncoder(model)
        self._pieces = Pieces(self.encoder.tokenizer) if self.encoder.tokenizer else None

    def prepare(self, job_id: int, request: Request, prompt_name: str = "prompt") -> Answer:
        """Raises `RequestError` for anything that the engine could not serve."""
        config, pieces = request.sampling_config, self._pieces
        prompt = self.encoder.encode(request.prompt, config, prompt_name)
        self._check_words(config)

        starts_text = pieces is not None and config.skip_special_tokens and pieces.special_ids.issuperset(prompt)
        job = Job(
            job_id,
            prompt,
            resolve_stopping(config, self.model, len(prompt)),
            resolve_sampling(config, self.model),
            Rendering(config.skip_special_tokens, starts_text),
            resolve_bans(config),
        )
        echo = Completion(0, prompt, self._prompt_text(request, prompt)) if config.echo else None
        return Answer(job, request.streaming, pieces, echo)

    def decode(self, token_ids: list[int], skip_special_tokens: bool) -> str:
        if self._pieces is None:
            return ""
        stream = ByteStream(self._pieces, Rendering(skip_special_tokens, starts_text=True))
        return b"".join(map(stream.step, token_ids)).decode(errors="replace")

    def _check_words(self, config: SamplingConfig) -> None:
        self.encoder.check_ids(config.stop_token_ids, "stop_token_ids")
        if (config.end_id or 0) >= self.model.vocab_size:
            raise RequestError(f"end_id is {config.end_id}; it must be from -1 to {self.model.vocab_size - 1}")
        for name in ("stop_token_sequences", "bad_token_sequences"):
            self.encoder.check_ids([token_id for run in getattr(config, name) for token_id in run], name)
        for name in ("stop", "bad_words"):
            if getattr(config, name) and self._pieces is None:
                raise RequestError(f"{name} needs a tokenizer, and this model has none; use token ids")

    def _prompt_text(self, request: Request, prompt: list[int]) -> str:
        if isinstance(request.prompt, str):
            return request.prompt
        return self.decode(prompt, request.sampling_config.skip_special_tokens)
