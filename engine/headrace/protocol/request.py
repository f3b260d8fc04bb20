"""A request and its news, as they pass between a front end and the engine. Plain data only."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from headrace.api.chat_formats import Phase, ReasoningFormat
from headrace.base.tenants import ANONYMOUS, Tenant
from headrace.protocol.model_info import GenerationConstraints, LookaheadConfig, ModelInfo
from headrace.protocol.pooling_head import HeadLayer

DEFAULT_RETENTION = 35


@dataclass(frozen=True, slots=True)
class SamplingParams:
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    penalize_prompt: bool = False
    top_p_decay: float = 1.0
    top_p_min: float = 0.0
    top_p_reset_ids: frozenset[int] = frozenset()


@dataclass(frozen=True, slots=True)
class StopParams:
    max_tokens: int
    min_tokens: int = 0
    token_ids: frozenset[int] = frozenset()
    strings: tuple[str, ...] = ()
    keep_stop_text: bool = False
    sequences: tuple[tuple[int, ...], ...] = ()
    words_after: int = 0
    """Tokens before strings and sequences match. `min_tokens` holds back the ids."""
    end_id: int | None = None
    """One of `token_ids`, whose text is never kept."""


@dataclass(frozen=True, slots=True)
class CallGrammar:
    format: str
    schemas: str
    """A JSON object with the parameters of each tool that may be called, by its name."""


@dataclass(frozen=True, slots=True)
class Grammar:
    """The reply must be an answer that fits `text`, or calls. Without a `kind`, it must be one call."""

    kind: str
    text: str
    starts_after: int | None = None
    """The last id of the opening that a checkpoint forces, such as Whisper's."""
    calls: CallGrammar | None = None


@dataclass(frozen=True, slots=True)
class LogitsParams:
    """What changes the logits before the sampler sees them."""

    bad_strings: tuple[str, ...] = ()
    bad_sequences: tuple[tuple[int, ...], ...] = ()
    no_repeat_ngram_size: int = 0
    bias: dict[int, float] = field(default_factory=dict)
    allowed_ids: tuple[int, ...] = ()
    processors: tuple[str, ...] = ()
    grammar: Grammar | None = None
    script: GenerationConstraints | None = None
    thinking_budget: int | None = None

    @property
    def reads_history(self) -> bool:
        if self.thinking_budget is not None or (self.script is not None and self.script.reads_history):
            return True
        return any((self.bad_strings, self.bad_sequences, self.no_repeat_ngram_size, self.processors, self.grammar))


@dataclass(frozen=True, slots=True)
class LogprobsParams:
    top: int | None = None
    """Of new tokens. None scores none."""
    prompt_top: int | None = None
    prompt_start: int = 1
    token_ids: tuple[int, ...] = ()
    mode: str = "raw"
    entropy: bool = False
    num_nans: bool = False
    context_logits: bool = False
    logits: bool = False
    hidden_states: bool = False
    routed_experts: bool = False


@dataclass(frozen=True, slots=True)
class BeamSearchParams:
    length_penalty: float = 1.0
    early_stopping: bool = False
    diversity_rate: float = 0.0
    report_every_step: bool = False


@dataclass(frozen=True, slots=True)
class ClientDraft:
    token_ids: list[int]
    logits: np.ndarray | None = None
    threshold: float | None = None
    ends_answer: bool = False


@dataclass(frozen=True, slots=True)
class DetokenizerParams:
    """How ids become bytes. The engine and the front end must agree on it, since cut points count bytes."""

    skip_special_tokens: bool = True
    starts_text: bool = False
    """No text precedes the answer, so a tokenizer's leading space is dropped."""
    kept_ids: frozenset[int] = frozenset()
    """Special tokens that are never skipped."""
    stop_string_ids: frozenset[int] = frozenset()
    """Skipped special tokens that stop strings spell out. They match those strings, but stay out of the text."""
    reasoning: ReasoningFormat | None = None
    """With this, the answer's bytes leave out the reasoning and the framing."""
    phase: Phase = Phase.ANSWER
    """Where the prompt has left the reply."""


@dataclass(frozen=True, slots=True)
class Retention:
    """How much the blocks of some tokens are worth, once their request has let go of them."""

    start: int
    end: int | None
    priority: int
    seconds: float | None = None
    session: str | None = None


@dataclass(frozen=True, slots=True)
class SessionParams:
    id: str | None
    """None opens a session."""
    closes: bool = False
    parent: int | None = None
    """The turn to go on from. None is the latest, and 0 is none."""
    offset: int | None = None
    replaces: bool = False
    drops_output: bool = False
    continuation: list[int] = field(default_factory=list)
    """What stands for the job's prompt if tokens precede it."""
    refusal: str | None = None
    """Why it cannot follow other tokens."""
    is_chat: bool = False
    num_returned: int = 1


@dataclass(frozen=True, slots=True)
class LoraRequest:
    """By the operator's name for it, or by a client's id, perhaps with TensorRT-LLM's tensors."""

    name: str | None = None
    task_id: int | None = None
    weights: np.ndarray | None = None
    rows: tuple[tuple[int, ...], ...] = ()
    tenant: str = ""
    """The name of the tenant whose `task_id` it is."""
    is_resent: bool = False
    """The router has added the weights, which an earlier request brought."""


@dataclass(frozen=True, slots=True)
class PromptEmbeddings:
    """Embeddings that ids from `first_id` on stand for: in the job's source if it has one, and else in its prompt."""

    rows: np.ndarray
    first_id: int

    def used_by(self, token_ids: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """The places of such ids, and their rows."""
        indices = np.array(token_ids, np.int64) - self.first_id
        places = np.flatnonzero(indices >= 0)
        return places, self.rows[indices[places]]


@dataclass(frozen=True, slots=True)
class EncoderInput:
    """What an encoder-decoder's encoder reads. The job's prompt is then the decoder's."""

    token_ids: list[int]
    features: np.ndarray | None = None
    """[frames, mel bins], which the engine turns into ids and a table."""
    returns_output: bool = False


@dataclass(frozen=True, slots=True)
class PoolingParams:
    normalizes: bool
    dimensions: int | None = None
    classifies: bool = False
    truncate_dim: int | None = None
    """As in sentence-transformers, this cut follows the normalisation, whereas that of `dimensions` precedes it."""
    head: tuple[HeadLayer, ...] = ()
    """The engine fills this in, so that the weights never pass between processes."""


@dataclass(frozen=True, slots=True)
class ObservabilityParams:
    label: str = ""
    """The id that its client knows it by."""
    no_logs: bool = False
    traceparent: str | None = None
    tracestate: str | None = None


@dataclass(frozen=True, slots=True)
class RoutingParams:
    replica: int | None = None
    key: str | None = None


@dataclass(frozen=True, slots=True)
class KvTransferTicket:
    """For the blocks of a prompt, which the engine at this address has computed."""

    host: str
    port: int
    id: str


@dataclass(frozen=True, slots=True)
class EngineRequest:
    """A request that has been checked and tokenised, with every default filled in."""

    id: int
    prompt_token_ids: list[int]
    stopping: StopParams
    sampling: SamplingParams = SamplingParams()
    detokenizer: DetokenizerParams = DetokenizerParams()
    logits_params: LogitsParams | None = None
    logprobs: LogprobsParams = LogprobsParams()
    num_sequences: int = 1
    beam_search: BeamSearchParams | None = None
    draft: ClientDraft | None = None
    max_draft_tokens: int | None = None
    lookahead: LookaheadConfig | None = None
    priority: int = 0
    timeout: float | None = None
    cache_salt: str | None = None
    retention: tuple[Retention, ...] = ()
    session: SessionParams | None = None
    history_length: int = 0
    """Tokens at the prompt's start that come from its session."""
    lora: LoraRequest | None = None
    prompt_embeddings: PromptEmbeddings | None = None
    images: tuple[bytes, ...] = ()
    """Each has one token in the prompt, which the engine replaces."""
    encoder_input: EncoderInput | None = None
    pooling: PoolingParams | None = None
    observability: ObservabilityParams = ObservabilityParams()
    routing: RoutingParams = RoutingParams()
    exports_kv: bool = False
    """Its summary gets a ticket."""
    ticket: KvTransferTicket | None = None
    resumed_token_ids: tuple[tuple[int, ...] | None, ...] = ()
    """By sequence, what another replica has generated. None for one that has ended there."""
    tenant: Tenant = ANONYMOUS
    cancel_handle: str | None = None
    """A random name by which any front end of the engine can cancel the job."""
    batch_id: str | None = None
    """The rows of one large request share a random name, and are paced together as one costly request."""

    @property
    def num_input_tokens(self) -> int:
        return len(self.encoder_input.token_ids if self.encoder_input else self.prompt_token_ids)

    @property
    def needs_last_token(self) -> bool:
        """Whether the host must see each token before it plans the next."""
        guided = self.logits_params is not None and self.logits_params.reads_history
        return guided or self.sampling.top_p_decay < 1 or self.beam_search is not None or self.draft is not None

    @property
    def is_plain(self) -> bool:
        """Past its `min_tokens`, the host has nothing to do for a token but to see whether it stops the answer."""
        return self.logprobs == LogprobsParams() and not (self.needs_last_token or self.logits_params)


Tower = Callable[[EngineRequest, ModelInfo], EngineRequest]
"""Replaces a request's images or spectrogram by ids past the vocabulary, and a table of their embeddings."""
