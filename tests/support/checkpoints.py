"""Real checkpoints, tiny random ones, and transformers' answers as the reference."""

import functools
import json
import random

import numpy as np
import torch
import transformers
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

GPT2 = "openai-community/gpt2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
T5, WHISPER = "google-t5/t5-small", "openai/whisper-tiny"
MINILM, CROSS_ENCODER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
FLAN_T5 = "google/flan-t5-small"
MPNET = "sentence-transformers/all-mpnet-base-v2"
MODERNBERT = "answerdotai/ModernBERT-base"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
NER = "dslim/bert-base-NER"
HUB_MODELS = frozenset({MPNET, MODERNBERT, SENTIMENT, NER, GPT2, SMOLLM, T5, FLAN_T5, WHISPER, MINILM, CROSS_ENCODER})
"""A test that names one of these downloads it, so it is not among the quick tests."""
COUNTING = "1, 2, 3, 4,"
COUNTING_IDS = [16, 11, 362, 11, 513, 11, 604, 11]
TINY_VOCABULARY = 211

_TIE = 2e-3
_CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_TINY = {
    "vocab_size": TINY_VOCABULARY,
    "hidden_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,  # sharp enough for attention to matter
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def causal_class(config):
    """transformers' auto class lacks Mistral 4, which is published only under a vision tower."""
    return transformers.Mistral4ForCausalLM if config.model_type == "mistral4" else AutoModelForCausalLM


def write_tiny(folder, family="llama", seed=0, dtype=torch.float32, shard_size="1GB", **changes):
    grouped = {} if family == "gpt2" else {"intermediate_size": 100, "num_key_value_heads": 2}
    config = AutoConfig.for_model(family, **_TINY | grouped | changes)
    randomised(causal_class(config), config, seed).to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    return folder


def write_speaking(folder, seed=0, **changes):
    """A tiny model with a tokenizer, for the dialects that take text."""
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([], 256, show_progress=False)
    write_tiny(folder, seed=seed, vocab_size=256, **changes)
    tokenizer.save(f"{folder}/tokenizer.json")
    PreTrainedTokenizerFast(tokenizer_file=f"{folder}/tokenizer.json").save_pretrained(folder)
    return folder


def write_chatting(folder, seed=0):
    """A tiny model with one token for each byte, a ChatML template, and a context that no test outlasts."""
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([], 256, show_progress=False)
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    write_tiny(folder, seed=seed, vocab_size=258, max_position_embeddings=2**17, eos_token_id=257)
    tokenizer.save(f"{folder}/tokenizer.json")
    wrapped = PreTrainedTokenizerFast(tokenizer_file=f"{folder}/tokenizer.json", eos_token="<|im_end|>")
    wrapped.chat_template = _CHATML
    wrapped.save_pretrained(folder)
    return folder


@torch.no_grad()
def randomised(kind, config, seed=0):
    torch.manual_seed(seed)
    model = kind.from_config(config) if hasattr(kind, "from_config") else kind(config)
    for vector in (parameter for parameter in model.parameters() if parameter.ndim == 1):
        vector += torch.randn_like(vector) * 0.2  # biases start at 0 and scales at 1, which would hide faults
    randomise_buffers(model)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter -= 4  # A state that decayed within a few tokens would hide faults.
    return model.eval()


def randomise_buffers(model):
    """A router's bias and a layer's scalar are no parameters, since gradients do not train them."""
    for name, buffer in model.named_buffers():
        if name.endswith(("e_score_correction_bias", "expert_bias")):
            buffer.normal_(std=0.2)
        elif name.endswith("layer_scalar"):
            buffer.uniform_(0.6, 1.2)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def random_ids(length, seed, vocabulary=TINY_VOCABULARY):
    return random.Random(seed).choices(range(3, vocabulary), k=length)


@functools.cache
def tokenizer_of(model):
    return AutoTokenizer.from_pretrained(model)


@functools.lru_cache(maxsize=3)
def reference_of(model):
    kind = causal_class(AutoConfig.from_pretrained(model))
    return kind.from_pretrained(model, dtype=torch.float32, attn_implementation="eager").eval()


@torch.no_grad()
def reference_logits(model, prompt, answer):
    """transformers' logits at each place of the answer."""
    return reference_of(model)(torch.tensor([prompt + answer]), use_cache=False).logits[0, len(prompt) - 1 : -1]


def assert_greedy(model, prompt, answer, tie=_TIE):
    """Each token is transformers' choice after the tokens before it, or ties with that."""
    logits = reference_logits(model, prompt, answer)
    gaps = logits.amax(1) - logits[range(len(answer)), answer]
    assert gaps.max() <= tie, f"token {gaps.argmax()} of {answer} is {gaps.max()} below transformers' choice"


def logits_of(result):
    return torch.from_numpy(np.stack([place.logits for place in result.completions[0].scores]))


def assert_close(got, wanted, tolerance=2e-4):
    """As a share of the largest value."""
    got, wanted = (torch.as_tensor(np.array(one)) for one in (got, wanted))
    torch.testing.assert_close(got, wanted, rtol=0, atol=tolerance * float(wanted.abs().max()), check_dtype=False)
