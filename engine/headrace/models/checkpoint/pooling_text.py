"""Reads how sentence-transformers prepares a checkpoint's text: its prompts, its chat template and its length."""

from pathlib import Path

from headrace.base.errors import StartupError
from headrace.base.messages import show
from headrace.base.option_types import Flag, Integer
from headrace.models.checkpoint.sentence_files import Settings, transformer_settings
from headrace.protocol.model_info import ChatWrapping, TextPreparation

_LENGTH = Integer(1, 10**40)  # A tokenizer without a limit saves 10**30.
# By task, these are the names of the model's output and of the Transformer module's output.
_OUTPUTS = {
    "feature-extraction": ("last_hidden_state", "token_embeddings"),
    "sequence-classification": ("logits", "scores"),
    "text-generation": ("logits", "causal_logits"),
    "fill-mask": ("logits", "token_embeddings"),
}
_TOKENIZER_SECTIONS = ("tokenizer_args", "processor_kwargs")
_TRANSFORMER_KEYS = {
    *("transformer_task", "modality_config", "module_output_name", "processing_kwargs"),
    *("max_seq_length", "do_lower_case", *_TOKENIZER_SECTIONS),
    *("model_args", "model_kwargs", "config_args", "config_kwargs"),
    # These choose how the library computes, or matter only to its `encode_query` and `encode_document`.
    *("backend", "unpad_inputs", "query_length", "document_length"),
}
# Padding is masked, so it changes no answer.
_SIZE_KEYS = {"max_length", "truncation", "padding", "padding_side", "pad_to_multiple_of", "return_tensors"}
# `apply_chat_template` takes these itself, instead of passing them to the template.
_NOT_VARIABLES = {
    *("chat_template", "continue_final_message", "conversation", "messages", "tokenize", "tokenizer_kwargs"),
    *("return_dict", "return_assistant_tokens_mask"),
}


def read_text_preparation(transformer: Settings, general: Settings, task: str) -> TextPreparation:
    """`general` is `config_sentence_transformers.json`."""
    transformer.allow_only(_TRANSFORMER_KEYS)
    transformer.choice("transformer_task", task)
    transformer.choice("module_output_name", _OUTPUTS[task][1])
    for key in _TOKENIZER_SECTIONS:
        transformer.section(key).allow_only(("model_max_length", "padding_side", "use_fast", "trust_remote_code"))
    for key in ("model_args", "model_kwargs"):
        transformer.section(key).allow_only(("dtype", "torch_dtype", "attn_implementation", "trust_remote_code"))
    for key in ("config_args", "config_kwargs"):
        transformer.section(key).allow_only(("use_cache", "trust_remote_code"))

    processing = transformer.section("processing_kwargs")
    processing.allow_only(("common", "text", "chat_template", "image", "audio", "video"))
    processing.section("image").allow_only(())
    add_special_tokens = True
    for key in ("text", "common"):
        section = processing.section(key)
        section.allow_only({*_SIZE_KEYS, "add_special_tokens"})
        section.choice("truncation", "longest_first", True)
        add_special_tokens = section.get("add_special_tokens", Flag(), add_special_tokens)

    prompts = _prompts(general)
    return TextPreparation(
        prompts=prompts,
        default_prompt_name=general.choice("default_prompt_name", None, *prompts),
        lowercases=transformer.get("do_lower_case", Flag(), False),
        add_special_tokens=add_special_tokens,
        chat=_chat_wrapping(transformer, task),
    )


def text_length(folder: Path) -> int | None:
    """Returns the number of tokens at which sentence-transformers truncates a text, if the checkpoint names one."""
    sources = [(Settings.read(folder, "tokenizer_config.json"), "model_max_length")]
    if (folder / "modules.json").exists():
        transformer = transformer_settings(folder)
        processing = transformer.section("processing_kwargs")
        groups = ["text", "common"]
        if "message" in transformer.section("modality_config").values:
            groups = ["common", "text", "chat_template"]
        sources.append((transformer, "max_seq_length"))
        sources += [(transformer.section(key), "model_max_length") for key in _TOKENIZER_SECTIONS]
        sources += [(processing.section(key), "max_length") for key in groups]
    # Each of these settings overrides those before it.
    lengths = (settings.get(key, _LENGTH) for settings, key in reversed(sources))
    return next((length for length in lengths if length is not None), None)


def _prompts(general: Settings) -> dict[str, str]:
    prompts = {} if general.values.get("model_type") == "CrossEncoder" else {"query": "", "document": ""}
    for name, text in general.section("prompts").values.items():
        if not isinstance(text, str | None):
            raise StartupError(f"in {general.name}, the prompt {name} must be text, not {show(text)}")
        prompts[name] = text or ""
    return prompts


def _chat_wrapping(transformer: Settings, task: str) -> ChatWrapping | None:
    """A checkpoint that takes messages gets every text as one."""
    modalities = transformer.section("modality_config")
    if not modalities.values:
        return None
    name = "message" if "message" in modalities.values else "text"
    if name not in modalities.values:
        raise StartupError(f"{modalities.name} has neither text nor message")
    modality = modalities.section(name)
    modality.allow_only(("method", "method_output_name", "format"))
    modality.choice("method", "forward")
    modality.choice("method_output_name", _OUTPUTS[task][0])
    if name == "text":
        return None

    arguments = transformer.section("processing_kwargs").section("chat_template")
    arguments.allow_only(arguments.values.keys() - _NOT_VARIABLES)
    arguments.choice("truncation", "longest_first", True)
    return ChatWrapping(
        format=modality.choice("format", "auto", "flat", "structured"),
        variables={key: value for key, value in arguments.values.items() if key not in {*_SIZE_KEYS, "restore_suffix"}},
        restores_suffix=arguments.get("restore_suffix", Flag(), True),
    )
