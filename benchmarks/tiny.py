"""A random Llama with a tokenizer, for measuring all but the arithmetic."""

from typing import Any

import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from text import python_reference

_TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant:"


def write_tiny_model(folder: str, vocabulary: int, context: int = 8192, seed: int = 0, **sizes: Any) -> None:
    torch.manual_seed(seed)
    config = AutoConfig.for_model("llama", vocab_size=vocabulary, max_position_embeddings=context, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([python_reference()], vocabulary, show_progress=False)
    tokenizer.save(f"{folder}/tokenizer.json")
    PreTrainedTokenizerFast(tokenizer_file=f"{folder}/tokenizer.json", chat_template=_TEMPLATE).save_pretrained(folder)
