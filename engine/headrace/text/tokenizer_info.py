"""What an engine tells its front ends about the tokenizer, as plain data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TokenizerInfo:
    serialised: str
    """The tokenizer as transformers resolved it, in the `tokenizers` format."""
    chat_template: str | None
    special_tokens: dict[str, str]
    truncation_side: str = "right"
    gives_token_types: bool = True
    """If not, transformers gives the second text of a pair the same type as the first."""
