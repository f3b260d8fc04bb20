"""Makes a tokenizer and a generation config of a GGUF file's metadata."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

from headrace.base.errors import first_line
from headrace.base.messages import show
from headrace.models.checkpoint.generation_keys import GGUF_SAMPLING

# A file only names the rules by which its text is split. transformers would take GPT-2's for a name that it lacks.
_SPLITS_LIKE_GPT2 = {"gpt-2", "phi-2"}
_SPLITS_DIGITS_FIRST = {"smollm", "refact", "starcoder"}
_NORMALIZES = {"qwen2", "deepseek-r1-qwen", "qwen35"}
_PREFERS_WHOLE_WORDS = {"llama3", "llama-v3", "llama-bpe", "falcon3", "pixtral", "tekken"}

_CONTROL_TOKEN = 3
# A file has room for few EOS ids, so llama.cpp also ends an answer at these control tokens.
_ENDS_OF_TURNS = {
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|endoftext|>",
    "<end_of_turn>",
    "<eos>",
}
_SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def write_tokenizer(path: Path, metadata: Mapping[str, Any]) -> str | None:
    """Writes the tokenizer beside the file. Returns None, or else the reason why that cannot be done."""
    splitting = metadata.get("tokenizer.ggml.pre")
    is_known = splitting in GGUF_PRE_TOKENIZER_SPLITS.keys() | _SPLITS_LIKE_GPT2 | _SPLITS_DIGITS_FIRST
    is_byte_level = metadata.get("tokenizer.ggml.model") == "gpt2"
    if "tokenizer.ggml.tokens" not in metadata:
        return "it has no vocabulary"
    if is_byte_level and not is_known:
        return f"its way of splitting text, {show(splitting)}, is not known"
    try:
        tokenizer: Any = PreTrainedTokenizerFast.from_pretrained(path.parent, gguf_file=path.name)
    except Exception as error:  # transformers reports a bad vocabulary with errors of many types.
        return f"transformers cannot convert it ({first_line(error)})"
    backend = tokenizer.backend_tokenizer
    if is_byte_level and splitting in _SPLITS_DIGITS_FIRST:
        digits = pre_tokenizers.Digits(individual_digits=True)
        backend.pre_tokenizer = pre_tokenizers.Sequence([digits, pre_tokenizers.ByteLevel(add_prefix_space=False)])
    if splitting in _NORMALIZES:
        backend.normalizer = normalizers.NFC()
    if splitting in _PREFERS_WHOLE_WORDS:
        backend.model.ignore_merges = True
        tokenizer.add_bos_token = metadata.get("tokenizer.ggml.add_bos_token", True)
    prefix = "tokenizer.chat_template."
    if named := {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}:
        tokenizer.chat_template = {
            name: text for name, text in {"default": tokenizer.chat_template, **named}.items() if text
        }
    tokenizer.save_pretrained(path.parent)
    return None


def generation_config(metadata: Mapping[str, Any]) -> dict[str, Any]:
    eos_ids = [metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom")]
    tokens = zip(metadata.get("tokenizer.ggml.tokens", ()), metadata.get("tokenizer.ggml.token_type", ()), strict=False)
    eos_ids += [index for index, (text, kind) in enumerate(tokens) if kind == _CONTROL_TOKEN and text in _ENDS_OF_TURNS]
    sampling = {name: metadata.get(GGUF_SAMPLING + key) for key, name in _SAMPLING_KEYS.items()}
    config = {
        "bos_token_id": metadata.get("tokenizer.ggml.bos_token_id"),
        "eos_token_id": [token_id for token_id in dict.fromkeys(eos_ids) if token_id is not None] or None,
        "do_sample": True if sampling["temperature"] else None,
        # The file holds these in float32, which is not quite what their author wrote.
        **{name: round(value, 6) for name, value in sampling.items() if value is not None},
        **_other_sampling_keys(metadata),
    }
    return {key: value for key, value in config.items() if value is not None}


def _other_sampling_keys(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keys that would change llama.cpp's answers and that Headrace cannot apply, and so must refuse."""
    stored = {key.removeprefix(GGUF_SAMPLING): metadata[key] for key in metadata if key.startswith(GGUF_SAMPLING)}
    has_effect = {
        **dict.fromkeys(_SAMPLING_KEYS, False),
        **dict.fromkeys(("xtc_probability", "xtc_threshold"), stored.get("xtc_probability")),
        **dict.fromkeys(("mirostat", "mirostat_tau", "mirostat_eta"), stored.get("mirostat")),
        # Headrace's penalty covers the whole context, as a window of -1 does.
        "penalty_last_n": stored.get("penalty_repeat", 1) != 1 and stored.get("penalty_last_n") != -1,
    }
    return {GGUF_SAMPLING + key: value for key, value in stored.items() if has_effect.get(key, True)}
