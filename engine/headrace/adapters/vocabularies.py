"""The vocabularies of adapters that add tokens. Frontends learn of them at the start, so later ones can add none."""

import json
from dataclasses import replace
from pathlib import Path

from headrace.adapters.adapter import AdapterWeights
from headrace.adapters.folders import TOKENIZER, added_tokens_of, saved_table_rows
from headrace.api.layer_configs import LoadConfig
from headrace.base.errors import HeadraceError
from headrace.models.checkpoint.tokenizer import open_tokenizer
from headrace.models.loading import Model
from headrace.protocol.model_info import AdapterInfo, AdapterVocabulary
from headrace.protocol.tokenizer_info import TokenizerInfo


def read_vocabulary(folder: Path, model: Model, config: LoadConfig) -> AdapterVocabulary | None:
    """Returns None unless the adapter has a larger embedding than the model, or one with a tokenizer of more tokens."""
    num_rows = saved_table_rows(folder, model.spec, config.allow_pickle)
    if not num_rows:
        return None
    size = max(num_rows, model.spec.vocab_size)
    eos_token_ids = model.generation.eos_token_ids
    if (folder / TOKENIZER).exists():
        tokenizer, eos_id = open_tokenizer(folder, replace(config, tokenizer=None))
        if tokenizer and not _added_tokens(tokenizer) <= _added_tokens(model.tokenizer):
            if not tokenizer.chat_templates and model.tokenizer:
                tokenizer = replace(tokenizer, chat_templates=model.tokenizer.chat_templates)
            own_eos_ids = [] if eos_id is None or eos_id in eos_token_ids else [eos_id]
            return AdapterVocabulary(size, tokenizer, [*eos_token_ids, *own_eos_ids])
    return AdapterVocabulary(size, model.tokenizer, eos_token_ids) if size > model.spec.vocab_size else None


def check_vocabulary(name: str | None, weights: AdapterWeights, info: AdapterInfo, model: Model) -> None:
    """Raises unless the slots have room for the adapter's tables, and its requests get the tokens that it knows."""
    own = info.vocabularies.get(name) if name else None
    num_rows = max((len(table) for table in (weights.embedding, weights.head) if table is not None), default=0)
    size = max(num_rows, model.spec.vocab_size)
    if size > model.spec.vocab_size and model.spec.needs_token_ids:
        raise HeadraceError("it adds tokens, which the embeddings inside this model's layers lack")
    if size != (own.size if own else model.spec.vocab_size):
        raise HeadraceError(
            "its vocabulary has a new size, so it must be named in the option lora when the engine starts"
        )
    if weights.added_tokens and not weights.added_tokens <= _added_tokens(own.tokenizer if own else model.tokenizer):
        raise HeadraceError("it adds tokens, so it must be named in the option lora when the engine starts")
    max_rows = info.table_shape[0] if info.table_shape else 0
    if num_rows > max_rows:
        raise HeadraceError(
            f"it has an embedding or LM head of {num_rows} rows; the limit is {max_rows} (max_lora_vocab_size)"
        )


def _added_tokens(tokenizer: TokenizerInfo | None) -> frozenset[tuple[int, str]]:
    return added_tokens_of(json.loads(tokenizer.serialized)) if tokenizer else frozenset()
