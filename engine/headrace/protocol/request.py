"""The request that a frontend sends to the engine, and its parts. They are plain data."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from headrace.api.chat_formats import Phase, ReasoningFormat
from headrace.base.tenants import ANONYMOUS, Tenant
from headrace.protocol.media import MediaFile, MropePositions, PromptEmbeddings, Recording
from headrace.protocol.model_info import GenerationConstraints, LookaheadConfig, ModelInfo
from headrace.protocol.pooling_head import HeadLayer

DEFAULT_RETENTION = 35


@dataclass(frozen=True, slots=True)
class SamplingParams:
    """The sampler's settings. The field names appear in request dumps."""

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
    """The conditions that end a sequence. The field names appear in request dumps."""

    max_tokens: int
    min_tokens: int = 0
    token_ids: frozenset[int] = frozenset()
    strings: tuple[str, ...] = ()
    keep_stop_text: bool = False
    sequences: tuple[tuple[int, ...], ...] = ()
    words_after: int = 0
    """The number of tokens before `strings` and `sequences` may match. `min_tokens` holds back only `token_ids`."""
    end_id: int | None = None
    """The request's own EOS id, which is one of `token_ids`. Its text is never kept."""


@dataclass(frozen=True, slots=True)
class CallGrammar:
    """Constrains tool calls to the given tools, in one of `TOOL_FORMATS`."""

    format: str
    schemas: str
    """A JSON object with the parameters of each tool that may be called, by its name."""


@dataclass(frozen=True, slots=True)
class Grammar:
    """A constraint for structured output. The reply must fit `text`, or consist of the tool calls of `calls`.

    If `kind` is empty, the reply must be one tool call.
    """

    kind: str
    text: str
    starts_after: int | None = None
    """The last id of the opening that a checkpoint forces, such as Whisper's."""
    calls: CallGrammar | None = None


@dataclass(frozen=True, slots=True)
class LogitsParams:
    """The settings of the logits processors, which change the logits before the sampler sees them."""

    bad_words: tuple[str, ...] = ()
    bad_sequences: tuple[tuple[int, ...], ...] = ()
    no_repeat_ngram_size: int = 0
    logit_bias: dict[int, float] = field(default_factory=dict)
    allowed_token_ids: tuple[int, ...] = ()
    processors: tuple[str, ...] = ()
    grammar: Grammar | None = None
    constraints: GenerationConstraints | None = None
    thinking_token_budget: int | None = None

    @property
    def reads_history(self) -> bool:
        """Whether a logits processor needs the tokens that were generated so far."""
        if self.thinking_token_budget is not None or (self.constraints is not None and self.constraints.reads_history):
            return True
        return any((self.bad_words, self.bad_sequences, self.no_repeat_ngram_size, self.processors, self.grammar))


@dataclass(frozen=True, slots=True)
class LogprobsParams:
    """Says which log-probs, logits and other values are returned for each position."""

    num_logprobs: int | None = None
    """The number of likeliest tokens to return with each generated token. With None, no log-probs are returned."""
    num_prompt_logprobs: int | None = None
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
    """Draft tokens that the client has proposed for the start of the output."""

    token_ids: list[int]
    logits: np.ndarray | None = None
    acceptance_threshold: float | None = None
    stop_after_draft: bool = False


@dataclass(frozen=True, slots=True)
class DetokenizerParams:
    """Says how token ids become bytes. The engine and the frontend must agree, since stop strings cut by bytes."""

    skip_special_tokens: bool = True
    starts_text: bool = False
    """No text precedes the output, so a tokenizer's leading space is dropped."""
    kept_ids: frozenset[int] = frozenset()
    """These special tokens are never skipped."""
    stop_string_ids: frozenset[int] = frozenset()
    """These skipped special tokens occur in stop strings. They match those strings, but stay out of the text."""
    reasoning: ReasoningFormat | None = None
    """If this is set, the output's bytes leave out the reasoning and the framing."""
    phase: Phase = Phase.ANSWER
    """The phase that the reply is in at the end of the prompt."""


@dataclass(frozen=True, slots=True)
class Retention:
    """The eviction priority that the blocks of a range of tokens have after their request has freed them."""

    start: int
    end: int | None
    priority: int
    seconds: float | None = None
    session: str | None = None


@dataclass(frozen=True, slots=True)
class SessionParams:
    id: str | None
    """With None, the request opens a session."""
    closes: bool = False
    continue_from: int | None = None
    """The turn to continue from. None means the latest turn, and 0 the start of the session."""
    offset: int | None = None
    replaces: bool = False
    drops_output: bool = False
    continuation: list[int] = field(default_factory=list)
    """These token ids replace the request's prompt if the session's history precedes it."""
    refusal: str | None = None
    """The reason why the prompt cannot follow other tokens, if it cannot."""
    is_chat: bool = False
    num_returned: int = 1


@dataclass(frozen=True, slots=True)
class LoraRequest:
    """Selects an adapter by its name, or by a client's task id, which may come with TensorRT-LLM's tensors."""

    name: str | None = None
    task_id: int | None = None
    weights: np.ndarray | None = None
    lora_config: tuple[tuple[int, ...], ...] = ()
    tenant: str = ""
    """The name of the tenant whose `task_id` it is."""
    is_resent: bool = False
    """The router has added the weights, which an earlier request brought."""


@dataclass(frozen=True, slots=True)
class EncoderInput:
    """What an encoder-decoder's encoder reads. The request's prompt is then the decoder's."""

    token_ids: list[int]
    features: np.ndarray | None = None
    """A spectrogram with the shape [frames, mel bins], which the engine turns into ids and prompt embeddings."""
    returns_output: bool = False
    recording: Recording | None = None
    """The engine makes a request with `features` of each of its windows."""


@dataclass(frozen=True, slots=True)
class PoolingParams:
    """Says how a request's hidden states become an embedding or a classifier's scores."""

    normalizes: bool
    dimensions: int | None = None
    classifies: bool = False
    truncate_dim: int | None = None
    """As in sentence-transformers, this cut follows the normalization, whereas that of `dimensions` precedes it."""
    head: tuple[HeadLayer, ...] = ()
    """The engine fills this in, so that the weights never pass between processes."""
    per_token: bool = False
    """Whether each token gets scores."""
    score_token_ids: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class ObservabilityParams:
    label: str = ""
    """The id by which the client knows the request."""
    no_logs: bool = False
    traceparent: str | None = None
    tracestate: str | None = None


@dataclass(frozen=True, slots=True)
class RoutingParams:
    replica: int | None = None
    key: str | None = None


@dataclass(frozen=True, slots=True)
class KvTransferTicket:
    """Entitles a request to fetch the KV blocks of a prompt, which the engine at this address has computed."""

    host: str
    port: int
    id: str


@dataclass(frozen=True, slots=True)
class EngineRequest:
    """A request that has been validated and tokenized, with every default filled in."""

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
    """The number of tokens at the prompt's start that come from its session."""
    lora: LoraRequest | None = None
    prompt_embeddings: PromptEmbeddings | None = None
    media: tuple[MediaFile, ...] = ()
    """Each file has one placeholder token in the prompt, which the engine replaces. They are in the same order."""
    processor_options: str = "{}"
    """The arguments for the checkpoint's processor, as a JSON object."""
    mrope_positions: MropePositions | None = None
    bidirectional_spans: tuple[tuple[int, int], ...] = ()
    """The start and the end of each run of prompt tokens that attend to each other in both directions."""
    encoder_input: EncoderInput | None = None
    pooling: PoolingParams | None = None
    observability: ObservabilityParams = ObservabilityParams()
    routing: RoutingParams = RoutingParams()
    exports_kv: bool = False
    """Whether the prompt's KV blocks are exported to a peer. The request's summary then gets a ticket."""
    kv_ticket: KvTransferTicket | None = None
    resumed_token_ids: tuple[tuple[int, ...] | None, ...] = ()
    """For each sequence, the tokens that another replica has generated, or None if the sequence finished there."""
    tenant: Tenant = ANONYMOUS
    cancel_handle: str | None = None
    """A random name by which any frontend of the engine can cancel the request."""
    batch_id: str | None = None
    """The rows of one large request share a random name, and are paced together as one costly request."""

    @property
    def num_input_tokens(self) -> int:
        return len(self.encoder_input.token_ids if self.encoder_input else self.prompt_token_ids)

    @property
    def recording(self) -> Recording | None:
        return self.encoder_input.recording if self.encoder_input else None

    @property
    def needs_last_token(self) -> bool:
        """Whether the host may choose another token than the sampler, and so must see each before the next step."""
        return self.beam_search is not None or self.draft is not None

    @property
    def reads_last_token(self) -> bool:
        """Whether the host must see each token before the next is sampled. The forward pass need not wait for that."""
        return self.sampling.top_p_decay < 1 or (self.logits_params is not None and self.logits_params.reads_history)

    @property
    def changes_logits(self) -> bool:
        """Whether an edit or a penalty may change the logits before they are sampled."""
        sampling = self.sampling
        has_penalties = sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty
        return bool(has_penalties or self.logits_params or self.stopping.min_tokens)

    @property
    def is_plain(self) -> bool:
        """Whether, past `min_tokens`, the host only checks a token for a stop, and passes its log-probs on."""
        wants_arrays = self.logprobs.logits or self.logprobs.hidden_states or self.logprobs.routed_experts
        return not (wants_arrays or self.needs_last_token or self.reads_last_token or self.logits_params)


MultimodalEncoder = Callable[[EngineRequest, ModelInfo], EngineRequest]
"""Replaces a request's media or spectrogram with ids past the vocabulary, and their prompt embeddings."""
