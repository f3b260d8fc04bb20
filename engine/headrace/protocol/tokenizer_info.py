"""What an engine tells its frontends about the tokenizer, as plain data."""

from dataclasses import dataclass, field
from typing import Any

from tokenizers import Tokenizer


@dataclass(frozen=True)
class TokenizerInfo:
    serialized: str
    """The tokenizer as transformers resolved it, in the `tokenizers` format."""
    chat_templates: dict[str, str]
    """The chat templates by name. A checkpoint with only one calls it "default"."""
    special_tokens: dict[str, str]
    processor_templates: dict[str, str] = field(default_factory=dict)
    """A model with a vision tower uses these in place of `chat_templates`, as its processor does."""
    response_template: dict[str, Any] | None = None
    split_special_tokens: bool = False
    chat_control_tokens: list[str] | None = None
    truncation_side: str = "right"
    gives_token_types: bool = True
    """If this is False, transformers gives the second text of a pair the same type as the first."""
    model_max_length: int | None = None

    @property
    def chat_template(self) -> str | None:
        return (self.chat_templates or self.processor_templates).get("default")

    def load(self) -> Tokenizer:
        tokenizer: Tokenizer = Tokenizer.from_str(self.serialized)
        tokenizer.encode_special_tokens = self.split_special_tokens  # The serialized form leaves this out.
        return tokenizer
