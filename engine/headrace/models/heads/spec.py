"""The description of a draft head that has one decoder layer, as MTP and EAGLE-3 heads do."""

from collections.abc import Callable
from dataclasses import dataclass

from headrace.models.checkpoint.weights import Checkpoint
from headrace.models.families.spec import DecoderSpec


@dataclass(frozen=True)
class LayerHeadSpec:
    """At each position, such a head reads a hidden state and the embedding of the next token, each through a norm.

    MTP projects the two onto its residual. EAGLE-3 keeps the hidden state as its residual, and attends from both.
    """

    is_eagle: bool
    decoder: DecoderSpec
    """It has the head's layer, and the names of that layer, the final norm and any embedding or LM head."""
    open_weights: Callable[[], Checkpoint]
    taps: tuple[int, ...]
    projection: str
    """In MTP, this projects the two inputs. In EAGLE-3, it joins the taps into one hidden state."""
    embedding_norm: str
    hidden_norm: str
    tap_size: int
    """The width of each tap, which is the hidden size of the model."""
    norms_residual: bool = False
    """Whether EAGLE-3's residual starts as the hidden state after its norm."""
    draft_vocab_size: int | None = None
    """The number of rows in the head's own LM head, or None if it uses the model's."""
