"""The `preprocessing` and `postprocessing` models, which need only the tokenizer."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace.api.request import SamplingConfig
from headrace.base.errors import RequestError
from headrace.base.messages import show
from headrace.base.option_types import Flag
from headrace.base.options import option
from headrace.integration import InputProcessor
from headrace_triton.dialects.dialect import Dialect, Incoming, Outputs, Settings
from headrace_triton.dialects.tensorrt.tensors import IMAGES
from headrace_triton.dialects.tensorrt.words import pack_words
from headrace_triton.dialects.tensors import ANY, MATRIX, ONE, Tensor

_PREPROCESSING_INPUTS = (
    Tensor("QUERY", "STRING", ONE, required=True),
    Tensor("REQUEST_OUTPUT_LEN", "INT32", ONE, required=True),
    Tensor("STOP_WORDS_DICT", "STRING", ANY),
    Tensor("BAD_WORDS_DICT", "STRING", ANY),
    Tensor("EMBEDDING_BIAS_WORDS", "STRING", ANY),
    Tensor("EMBEDDING_BIAS_WEIGHTS", "FP32", ANY),
    Tensor("END_ID", "INT32", ONE),
    Tensor("PAD_ID", "INT32", ONE),
    Tensor("DECODER_QUERY", "STRING", ONE),
    Tensor("PROMPT_TABLE_EXTRA_ID", "UINT64", ONE),
    Tensor("IMAGE_BYTES", "UINT8", IMAGES, needs="a separate vision model"),
    Tensor("IMAGE_URL", "STRING", ONE, needs="a separate vision model"),
    Tensor("VIDEO_BYTES", "UINT8", IMAGES, needs="a separate vision model"),
)
_PREPROCESSING_OUTPUTS = (
    Tensor("INPUT_ID", "INT32", ANY),
    Tensor("DECODER_INPUT_ID", "INT32", ANY),
    Tensor("REQUEST_OUTPUT_LEN", "INT32", ANY),
    Tensor("REQUEST_INPUT_LEN", "INT32", ONE),
    Tensor("REQUEST_DECODER_INPUT_LEN", "INT32", ONE),
    Tensor("OUT_END_ID", "INT32", ONE),
    Tensor("OUT_PAD_ID", "INT32", ONE),
    Tensor("STOP_WORDS_IDS", "INT32", (2, -1)),
    Tensor("BAD_WORDS_IDS", "INT32", (2, -1)),
    Tensor("EMBEDDING_BIAS", "FP32", ANY),
    Tensor("RETURN_TEXT", "BOOL", ONE),
    Tensor("OUT_PROMPT_TABLE_EXTRA_IDS", "UINT64", ANY),
    # The remaining outputs are never sent, but NVIDIA's BLS asks for them by name.
    Tensor("PIXEL_VALUES", "FP16", IMAGES),
    Tensor("ASPECT_RATIO_IDS", "INT64", ANY),
    Tensor("ATTENTION_MASK", "INT64", ANY),
    Tensor("ASPECT_RATIO_MASK", "INT64", MATRIX),
    Tensor("CROSS_ATTENTION_MASK", "INT64", (-1, -1, -1)),
    Tensor("IMAGE_SIZES", "INT64", (2,)),
    Tensor("IMAGE_GRID_THW", "INT64", (3,)),
    Tensor("IS_VIDEO_INPUT", "BOOL", ONE),
    Tensor("VISION_INPUT_ID", "INT32", ANY),
)
_POSTPROCESSING_INPUTS = (
    Tensor("TOKENS_BATCH", "INT32", MATRIX, required=True),
    Tensor("SEQUENCE_LENGTH", "INT32", ANY, required=True),
    Tensor("TEXT", "STRING", ANY),
    Tensor("CANCEL_HANDLE", "STRING", ONE),
)
_POSTPROCESSING_OUTPUTS = (Tensor("OUTPUT", "STRING", ANY),)

# Every list of words has the limits of the option `bad_words`.
_WORD_LIST = next(declared.kind for declared in SamplingConfig.declared() if declared.name == "bad_words")


@dataclass(frozen=True, kw_only=True)
class PreprocessingSettings(Settings):
    add_special_tokens: bool = option(
        True, Flag(), "Whether the tokenizer adds its special tokens, such as BOS, to the prompt"
    )


@dataclass(frozen=True, kw_only=True)
class PostprocessingSettings(Settings):
    skip_special_tokens: bool = option(True, Flag(), "Whether special tokens are left out of the text")


def preprocess(incoming: Incoming) -> dict[str, Any]:
    """Returns one row's outputs, without the batch axis."""
    inputs = incoming.inputs
    input_processor = incoming.input_processor
    config = SamplingConfig(add_special_tokens=incoming.settings.add_special_tokens)
    token_ids = input_processor.prompt_encoder.encode(inputs["QUERY"], config, "text_input")
    pad_id = inputs.get("PAD_ID", pad_id_of(input_processor))
    decoder_ids = _decoder_ids(input_processor, inputs.get("DECODER_QUERY"), pad_id)
    outputs = {
        "INPUT_ID": token_ids,
        "REQUEST_INPUT_LEN": [len(token_ids)],
        "REQUEST_OUTPUT_LEN": [inputs["REQUEST_OUTPUT_LEN"]],
        "DECODER_INPUT_ID": decoder_ids,
        "REQUEST_DECODER_INPUT_LEN": [len(decoder_ids)],
        "STOP_WORDS_IDS": pack_words(_tokenize_words(input_processor, "stop_words", inputs.get("STOP_WORDS_DICT", []))),
        "BAD_WORDS_IDS": pack_words(_tokenize_words(input_processor, "bad_words", inputs.get("BAD_WORDS_DICT", []))),
        "EMBEDDING_BIAS": _embedding_bias(
            input_processor, inputs.get("EMBEDDING_BIAS_WORDS", []), inputs.get("EMBEDDING_BIAS_WEIGHTS", [])
        ),
        "OUT_END_ID": [inputs.get("END_ID", _special_token_id(input_processor, "eos_token", -1))],
        "OUT_PAD_ID": [pad_id],
        "RETURN_TEXT": [True],
    }
    if "PROMPT_TABLE_EXTRA_ID" in inputs:
        # Only ids past the vocabulary would get the table's id, and text has none of those.
        outputs["OUT_PROMPT_TABLE_EXTRA_IDS"] = [0] * len(token_ids)
    return outputs


def pad_id_of(input_processor: InputProcessor) -> int:
    eos_id = _special_token_id(input_processor, "eos_token", -1)
    return _special_token_id(input_processor, "pad_token", eos_id)


def _special_token_id(input_processor: InputProcessor, role: str, default: int) -> int:
    info = input_processor.model.tokenizer
    tokenizer = input_processor.prompt_encoder.tokenizer
    if not info or not tokenizer:
        return default
    token_id = tokenizer.token_to_id(info.special_tokens.get(role, ""))
    return default if token_id is None else int(token_id)


def _decoder_ids(input_processor: InputProcessor, text: str | None, pad_id: int) -> list[int]:
    if not text:
        return [pad_id]
    if input_processor.model.encoder is None:
        raise RequestError("decoder_text_input needs an encoder-decoder, and this model is none")
    return input_processor.prompt_encoder.encode(text, SamplingConfig(), "decoder_text_input", continues=True)


def _tokenize_words(input_processor: InputProcessor, name: str, words: list[str]) -> list[list[int]]:
    try:
        checked = _WORD_LIST.convert(words)
    except ValueError:
        raise RequestError(f"{name} must be {_WORD_LIST}, not {show(words)}") from None
    tokenizer = input_processor.prompt_encoder.tokenizer
    assert tokenizer is not None  # The prompt was tokenized first.
    return [encoding.ids for encoding in tokenizer.encode_batch_fast(list(checked), add_special_tokens=False)]


def _embedding_bias(input_processor: InputProcessor, words: list[str], weights: list[float]) -> Any:
    if not any(words):
        return []
    if len(words) != len(weights):
        raise RequestError(f"embedding_bias_words has {len(words)} elements, but embedding_bias_weights {len(weights)}")
    bias = np.zeros(input_processor.model.vocab_size, np.float32)
    # Tokenizing drops the empty words, so their weights go too.
    kept_weights = [weight for word, weight in zip(words, weights, strict=True) if word]
    tokenized = _tokenize_words(input_processor, "embedding_bias_words", words)
    for token_ids, weight in zip(tokenized, kept_weights, strict=True):
        np.add.at(bias, input_processor.prompt_encoder.check_ids(token_ids, "embedding_bias_words"), weight)
    return bias


def _preprocess_with_batch_axis(incoming: Incoming) -> Outputs:
    return {name: [value] for name, value in preprocess(incoming).items()}


def _preprocessing_padding(name: str, first_row: Outputs) -> Any:
    if name.endswith("_WORDS_IDS"):
        return [[0], [-1]]  # The ids are padded with 0, and the offsets with -1.
    return first_row["OUT_PAD_ID"][0][0] if name == "INPUT_ID" else 0


def _postprocess(incoming: Incoming) -> Outputs:
    inputs = incoming.inputs
    input_processor = incoming.input_processor
    skip_special_tokens = incoming.settings.skip_special_tokens
    # In Headrace's ensemble, `tensorrt_llm` has detokenized already, since only it knows the whole stream.
    if "TEXT" in inputs:
        if not skip_special_tokens:
            raise RequestError("skip_special_tokens belongs in the config of tensorrt_llm, which makes this text")
        return {"OUTPUT": inputs["TEXT"]}
    beams = inputs["TOKENS_BATCH"]
    lengths = inputs["SEQUENCE_LENGTH"]
    if len(beams) != len(lengths) or not all(0 <= length <= len(beams[0]) for length in lengths):
        raise RequestError(f"SEQUENCE_LENGTH is {show(lengths)}, but TOKENS_BATCH has the shape {np.shape(beams)}")
    texts = []
    for beam, length in zip(beams, lengths, strict=True):
        token_ids = input_processor.prompt_encoder.check_ids(beam[:length], "TOKENS_BATCH")
        texts.append(input_processor.decode(token_ids, skip_special_tokens))
    return {"OUTPUT": texts}


PREPROCESSING = Dialect(
    "preprocessing",
    _PREPROCESSING_INPUTS,
    _PREPROCESSING_OUTPUTS,
    transform=_preprocess_with_batch_axis,
    settings=PreprocessingSettings,
    batched=True,
    padding=_preprocessing_padding,
)
POSTPROCESSING = Dialect(
    "postprocessing",
    _POSTPROCESSING_INPUTS,
    _POSTPROCESSING_OUTPUTS,
    transform=_postprocess,
    settings=PostprocessingSettings,
    batched=True,
    cancel_handle_input="CANCEL_HANDLE",
    inline_bytes=2**18,  # The responses of a stream are smaller than this, and so stay in their order.
)
