"""What an engine tells its frontends about the model, as plain data."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from headrace.protocol.kv_layout import KvLayout
from headrace.protocol.tokenizer_info import TokenizerInfo


@dataclass(frozen=True, slots=True)
class LookaheadConfig:
    """The window size, the n-gram size and the verification set size of lookahead decoding."""

    window_size: int
    ngram_size: int
    verification_set_size: int

    @property
    def num_tokens(self) -> int:
        return (self.window_size + self.verification_set_size) * (self.ngram_size - 1)


@dataclass(frozen=True, slots=True)
class LoraSite:
    """A linear layer that LoRA adapters may change."""

    role: str
    layer: int
    modules: tuple[str, ...]
    """The names of its modules in the checkpoint. There is one for each part of a fused layer, or one for all."""
    widths: tuple[int, ...]
    inputs: int
    is_by_head: bool = False
    """Whether `ops.AdaptHeads` applies the site, which needs another layout of its matrices."""


@dataclass(frozen=True)
class AdapterVocabulary:
    """What requests for an adapter with added tokens use in place of the model's own."""

    size: int
    tokenizer: TokenizerInfo | None
    eos_token_ids: list[int]


@dataclass(frozen=True)
class AdapterInfo:
    sites: list[LoraSite]
    max_rank: int
    max_value: float
    """The largest finite value of the dtype that the adapter slots have."""
    table_shape: tuple[int, int] | None = None
    """The largest embedding or LM head that a slot has room for, if it has any."""
    vocabularies: dict[str, AdapterVocabulary] = field(default_factory=dict)
    """The vocabulary of each of the operator's adapters that adds tokens, by the adapter's name."""

    def can_hold(self, values: np.ndarray) -> bool:
        return bool(-self.max_value <= values.min() and values.max() <= self.max_value)


@dataclass(frozen=True)
class ChatWrapping:
    """How sentence-transformers turns a text into chat messages before it tokenizes it."""

    format: str
    """A message's content is a string if this is `flat`, and typed parts if `structured`. `auto` asks the template."""
    variables: dict[str, Any]
    """The chat template gets these."""
    restores_suffix: bool = True
    """Whether a text that was cut still ends with the tokens that the template puts last."""


@dataclass(frozen=True)
class TextPreparation:
    """What sentence-transformers does to a text before the model reads it."""

    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None
    lowercases: bool = False
    add_special_tokens: bool = True
    chat: ChatWrapping | None = None
    max_length: int | None = None
    """The maximum number of tokens in a decoder's text. For an encoder, `max_model_len` is that limit."""
    pools_prompt: bool = True
    """This is False if the checkpoint wants a prompt's tokens left out of the pooling, which Headrace cannot do."""


@dataclass(frozen=True)
class HeadModule:
    """One of sentence-transformers' modules after the pooling: `Dense`, `LayerNorm`, `Normalize` or `SpladePooling`."""

    kind: str
    path: str
    inputs: int
    outputs: int
    has_bias: bool = True
    activation: str = "Identity"
    has_residual: bool = False


@dataclass(frozen=True)
class PoolingInfo:
    modes: tuple[str, ...]
    """The poolings whose results are joined. A model that classifies tokens has none."""
    normalizes: bool
    """Whether, by default, an embedding is scaled to length 1, or a classifier's logits go through a sigmoid."""
    width: int
    classifies: bool = False
    num_token_types: int = 0
    """The number of token types. The ids of the tokens of type t are raised by t times the vocabulary size."""
    text: TextPreparation = TextPreparation()
    head: tuple[HeadModule, ...] = ()
    """The modules between the pooling and the last normalization."""
    truncate_dim: int | None = None
    refusal: str | None = None
    """The reason why this model cannot embed, though it can generate."""
    labels: tuple[str, ...] = ()
    """The name of each of a classifier's scores."""
    problem_type: str | None = None
    """transformers' key of this name, which decides how logits become the labels' probabilities."""
    score_token_ids: tuple[int, ...] = ()
    """A reranker that can generate scores with the first token's logit, less the second's if there is one."""
    skipped_last_id: int | None = None
    """A decoder's score head reads the last token that is not this padding."""

    @property
    def is_sparse(self) -> bool:
        return any(module.kind == "SpladePooling" for module in self.head)


@dataclass(frozen=True, slots=True)
class TimestampRules:
    """What Whisper's rules for timestamps need to know. The ids of timestamps follow `no_timestamps_id`."""

    no_timestamps_id: int
    eos_id: int
    max_initial_index: int | None = None


@dataclass(frozen=True)
class TranscriptionInfo:
    """What Whisper's generation config says about transcribing files."""

    timestamps: TimestampRules | None = None
    language_ids: dict[str, int] = field(default_factory=dict)
    """The token of each language, by its code and by its English name."""
    task_ids: dict[str, int] = field(default_factory=dict)
    earlier_text_id: int | None = None
    """The token that opens text which precedes the audio."""
    returns_timestamps: bool = False
    conditions_on_earlier_windows: bool = False


@dataclass(frozen=True, slots=True)
class GenerationConstraints:
    """What a checkpoint's generation config does to the logits of an output."""

    start_ids: tuple[int, ...] = ()
    """An encoder-decoder's output follows these ids."""
    opening: tuple[tuple[int, ...], ...] = ()
    """For each of the first new tokens, the ids that it may be."""
    suppressed: tuple[int, ...] = ()
    """These ids never come after the opening."""
    suppressed_first: tuple[int, ...] = ()
    """These ids cannot be the first after the opening."""
    bad_sequences: tuple[tuple[int, ...], ...] = ()
    sequence_bias: tuple[tuple[tuple[int, ...], float], ...] = ()
    no_repeat_ngram_size: int = 0
    encoder_no_repeat_ngram_size: int = 0
    min_new_tokens: int = 0
    min_length: int = 0
    """As in transformers, this counts the decoder's prompt too."""
    forced_eos_id: int | None = None
    """An output that reaches its length limit ends with this id."""
    length_offset: int = 0
    """transformers counts this many more new tokens than Headrace, since it ends the decoder's prompt elsewhere."""
    timestamps: TimestampRules | None = None

    @property
    def reads_history(self) -> bool:
        if self.no_repeat_ngram_size or self.encoder_no_repeat_ngram_size or self.bad_sequences or self.timestamps:
            return True
        return any(len(token_ids) > 1 for token_ids, _ in self.sequence_bias)


@dataclass(frozen=True)
class GenerationRules:
    """The part of a generation config that a request gets unless it sets `ignore_generation_config`."""

    constraints: GenerationConstraints = GenerationConstraints()
    forced_bos_id: int | None = None
    max_new_tokens: int | None = None
    max_length: int | None = None
    stop_strings: tuple[str, ...] = ()
    unsupported: dict[str, list[str]] = field(default_factory=dict)
    """The keys that Headrace cannot apply, under each of `greedy`, `sampling` and `beams` whose outputs they change."""


@dataclass(frozen=True)
class EncoderInfo:
    constraints: GenerationConstraints
    max_length: int
    max_decoder_prompt: int
    mel_bins: int = 0
    transcription: TranscriptionInfo | None = None


@dataclass(frozen=True)
class MediaInfo:
    """The kinds of media that a decoder takes, out of `image`, `video` and `audio`."""

    placeholders: dict[str, int] = field(default_factory=dict)
    """For each kind, the token that marks the place of a file in a prompt."""
    limits: dict[str, int] = field(default_factory=dict)
    """For each kind that is served, the most files in one request."""
    refusals: dict[str, str] = field(default_factory=dict)
    """For a kind that the model may have but that is not served, the reason."""
    frame: tuple[int, int] | None = None
    """The tokens around a placeholder that the processor must see with it, since it may replace them too."""


@dataclass(frozen=True)
class ModelInfo:
    """What a frontend needs to validate and prepare requests."""

    vocab_size: int
    max_model_len: int
    max_prompt_len: int
    eos_token_ids: list[int] = field(default_factory=list)
    samples_by_default: bool = False
    sampling_defaults: dict[str, float] = field(default_factory=dict)
    generation_rules: GenerationRules = GenerationRules()
    tokenizer: TokenizerInfo | None = None
    hidden_size: int = 0
    max_batch_size: int = 1
    num_blocks: int = 0
    max_logits_bytes: int = 0
    logits_processors: list[str] = field(default_factory=list)
    max_draft_tokens: int = 0
    """This is 0 without speculative decoding."""
    lookahead: LookaheadConfig | None = None
    kv_layout: KvLayout = field(default_factory=KvLayout)
    prefix_caching: bool = True
    request_timeout: float | None = None
    batching_type: str = "inflight"
    is_generative: bool = True
    pooling: PoolingInfo | None = None
    encoder: EncoderInfo | None = None
    """Only an encoder-decoder model has this."""
    media: MediaInfo = MediaInfo()
    mrope_dim: int = 0
    """With multimodal RoPE on Headrace's layers, the number of a head's values that it rotates."""
    max_bidirectional_tokens: int = 0
    """The longest image whose tokens can attend to each other, which needs them all in one step."""
    adapters: AdapterInfo | None = None
    num_routed_experts_per_token: int = 0
    """The number of MoE layers, times the number of experts that each token is routed to."""
    has_hidden_states: bool = True
    """Whether requests can bring prompt embeddings, and ask for hidden states."""
    needs_token_ids: bool = False
    """Whether the model's layers look tokens up again, so that requests cannot bring prompt embeddings."""
    metric_labels: dict[str, list[str]] = field(default_factory=dict)
    speculates_by_default: bool = False
    """Whether the operator has left `speculation` at `auto`."""
    is_routed: bool = False
    exports_kv: bool = False
    peers: list[str] = field(default_factory=list)

    @property
    def logits_size(self) -> int:
        """The width of the logits, which also have room for the tokens that adapters add."""
        shape = self.adapters and self.adapters.table_shape
        return max(self.vocab_size, shape[0]) if shape else self.vocab_size

    def for_adapter(self, name: str | None) -> Self:
        """Returns the model as the requests for this adapter see it."""
        own = self.adapters.vocabularies.get(name) if self.adapters and name else None
        if own is None:
            return self
        return replace(self, vocab_size=own.size, tokenizer=own.tokenizer, eos_token_ids=own.eos_token_ids)

    def max_new_tokens(self, prompt_length: int, num_sequences: int) -> int:
        """Returns the maximum number of new tokens that each sequence of a request can be given."""
        return self.kv_layout.max_new_tokens(self.num_blocks, self.max_model_len, prompt_length, num_sequences)


CHECKPOINT_OPTIONS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
"""The sampling options whose defaults come from the checkpoint's generation config."""
