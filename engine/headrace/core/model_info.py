"""What an engine tells its front ends of the model. Plain data only."""

from dataclasses import dataclass, field

import numpy as np

from headrace.kv.layout import KvLayout
from headrace.text.tokenizer_info import TokenizerInfo


@dataclass(frozen=True, slots=True)
class Lookahead:
    window: int
    ngram: int
    verified: int

    @property
    def num_tokens(self) -> int:
        return (self.window + self.verified) * (self.ngram - 1)


@dataclass(frozen=True, slots=True)
class Site:
    """A product that adapters may change."""

    role: str
    layer: int
    modules: tuple[str, ...]
    """By their names in the checkpoint: one for each part, or one for all."""
    widths: tuple[int, ...]
    inputs: int


@dataclass(frozen=True)
class AdapterInfo:
    sites: list[Site]
    most_rank: int
    largest: float
    """Of the dtype that slots have."""

    def can_hold(self, values: np.ndarray) -> bool:
        return bool(-self.largest <= values.min() and values.max() <= self.largest)


@dataclass(frozen=True)
class PoolingInfo:
    mode: str
    normalises: bool
    """By default: an embedding to length 1, and a classifier's logits by a sigmoid."""
    width: int
    classifies: bool = False
    token_types: int = 0
    """A type's tokens have their ids raised by so many vocabularies."""
    lowercases: bool = False


@dataclass(frozen=True, slots=True)
class Script:
    """What an encoder-decoder's checkpoint says of its answers."""

    start_ids: tuple[int, ...]
    opening: tuple[tuple[int, ...], ...] = ()
    """For each of the first new tokens, the ids that it may be."""
    suppressed: tuple[int, ...] = ()
    """After those. The next ones, only at first."""
    suppressed_first: tuple[int, ...] = ()


@dataclass(frozen=True)
class EncoderInfo:
    script: Script
    max_length: int
    max_decoder_prompt: int
    mel_bins: int = 0


@dataclass(frozen=True)
class VisionInfo:
    token_id: int
    max_images: int


@dataclass(frozen=True)
class ModelInfo:
    """What a front end needs to check and prepare requests."""

    vocab_size: int
    max_model_len: int
    max_prompt_len: int
    eos_token_ids: list[int] = field(default_factory=list)
    samples_by_default: bool = False
    sampling_defaults: dict[str, float] = field(default_factory=dict)
    tokenizer: TokenizerInfo | None = None
    hidden_size: int = 0
    max_batch_size: int = 1
    num_blocks: int = 0
    max_logits_bytes: int = 0
    logits_processors: list[str] = field(default_factory=list)
    max_draft_tokens: int = 0
    """0 without speculation."""
    lookahead: Lookahead | None = None
    layout: KvLayout = field(default_factory=KvLayout)
    prefix_caching: bool = True
    request_timeout: float | None = None
    batching_type: str = "inflight"
    generates: bool = True
    pooling: PoolingInfo | None = None
    encoder: EncoderInfo | None = None
    """Of an encoder-decoder."""
    vision: VisionInfo | None = None
    adapters: AdapterInfo | None = None
    routes_per_token: int = 0
    """Layers with experts, times the experts of a token."""
    metric_labels: dict[str, list[str]] = field(default_factory=dict)
    is_routed: bool = False
    hands_over: bool = False
    peers: list[str] = field(default_factory=list)

    def room(self, prompt_length: int, num_sequences: int) -> int:
        """The most new tokens that a request can be given."""
        return self.layout.room(self.num_blocks, self.max_model_len, prompt_length, num_sequences)
