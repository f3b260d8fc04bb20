"""What a native model says about itself to the gateway and to `headrace status`."""

from typing import Literal

import msgspec


class Load(msgspec.Struct, frozen=True):
    running: int
    waiting: int
    kv_blocks_used: int
    kv_blocks_capacity: int


class Description(msgspec.Struct, frozen=True):
    names: tuple[str, ...]
    """The names by which OpenAI's clients ask for the model."""
    checkpoint: str
    kind: Literal["generation", "embedding", "classification"]
    max_model_len: int
    temperature: float
    """The temperature in the checkpoint's generation config, or else 1."""
    has_reasoning: bool
    """Whether the model's reasoning can be told from its text, so that it can be given a budget."""
    adapters: tuple[str, ...]
    list_window: int
    """How many requests of one list the caller should have open at a time, so that they fit into its queue."""
    is_ready: bool
    load: Load
    tenant: str
    """An opaque name of the caller's API key. It is empty if the model has no keys."""
    num_tenants: int
    gives_scores: bool = False
    """Whether the model scores pairs of texts itself, which a reranker that can also generate does."""
