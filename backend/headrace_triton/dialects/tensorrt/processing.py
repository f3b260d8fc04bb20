"""The `preprocessing` and `postprocessing` models, which need only the tokenizer."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace.api.request import SamplingConfig
from headrace.base.errors import RequestError
from headrace.base.option_types import Flag, show
from headrace.base.options import option
from headrace.integration import InputProcessor
from headrace_triton.dialects.dialect import Dialect, Incoming, Outputs, Settings
from headrace_triton.dialects.tensorrt.tensors import lacking
from headrace_triton.dialects.tensorrt.words import pack_words
from headrace_triton.dialects.tensors import ANY, ONE, Tensor

_PICTURES = (-1, -1, -1, -1)

_PRE_INPUTS = (
    Tensor("QUERY", "STRING", ONE, required=True),
    Tensor("REQUEST_OUTPUT_LEN", "INT32", ONE, required=True),
    *(Tensor(name, "STRING", ANY) for name in ("STOP_WORDS_DICT", "BAD_WORDS_DICT", "EMBEDDING_BIAS_WORDS")),
    Tensor("EMBEDDING_BIAS_WEIGHTS", "FP32", ANY),
    *(Tensor(name, "INT32", ONE) for name in ("END_ID", "PAD_ID")),
    Tensor("DECODER_QUERY", "STRING", ONE),
    Tensor("PROMPT_TABLE_EXTRA_ID", "UINT64", ONE),
    *lacking(
        "a separate vision model",
        ("IMAGE_BYTES", "UINT8", _PICTURES),
        ("IMAGE_URL", "STRING", ONE),
    ),
    *lacking("video input", ("VIDEO_BYTES", "UINT8", _PICTURES)),
)
_PRE_OUTPUTS = (
    *(Tensor(name, "INT32", ANY) for name in ("INPUT_ID", "DECODER_INPUT_ID", "REQUEST_OUTPUT_LEN")),
    *(
        Tensor(name, "INT32", ONE)
        for name in ("REQUEST_INPUT_LEN", "REQUEST_DECODER_INPUT_LEN", "OUT_END_ID", "OUT_PAD_ID")
    ),
    *(Tensor(name, "INT32", (2, -1)) for name in ("STOP_WORDS_IDS", "BAD_WORDS_IDS")),
    Tensor("EMBEDDING_BIAS", "FP32", ANY),
    Tensor("RETURN_TEXT", "BOOL", ONE),
    Tensor("OUT_PROMPT_TABLE_EXTRA_IDS", "UINT64", ANY),
    # Never sent, but NVIDIA's BLS asks for them by name.
    Tensor("PIXEL_VALUES", "FP16", _PICTURES),
    *(Tensor(name, "INT64", ANY) for name in ("ASPECT_RATIO_IDS", "ATTENTION_MASK")),
    Tensor("ASPECT_RATIO_MASK", "INT64", (-1, -1)),
    Tensor("CROSS_ATTENTION_MASK", "INT64", (-1, -1, -1)),
    Tensor("IMAGE_SIZES", "INT64", (2,)),
    Tensor("IMAGE_GRID_THW", "INT64", (3,)),
    Tensor("IS_VIDEO_INPUT", "BOOL", ONE),
    Tensor("VISION_INPUT_ID", "INT32", ANY),
)
_POST_INPUTS = (
    Tensor("TOKENS_BATCH", "INT32", (-1, -1), required=True),
    Tensor("SEQUENCE_LENGTH", "INT32", ANY, required=True),
    Tensor("TEXT", "STRING", ANY),
    Tensor("CANCEL_HANDLE", "STRING", ONE),
)


@dataclass(frozen=True, kw_only=True)
class PreSettings(Settings):
    add_special_tokens: bool = option(True, Flag(), "Let the tokenizer add BOS and the like")


@dataclass(frozen=True, kw_only=True)
class PostSettings(Settings):
    skip_special_tokens: bool = option(True, Flag(), "Leave special tokens out of the text")


def preprocess(incoming: Incoming) -> dict[str, Any]:
    """One row's outputs, without the batch axis."""
    inputs, input_processor = incoming.inputs, incoming.input_processor
    encoder, config = input_processor.encoder, SamplingConfig(add_special_tokens=incoming.settings.add_special_tokens)
    token_ids = encoder.encode(inputs["QUERY"], config, "text_input")
    end_id = _special_id(input_processor, "eos_token", -1)
    pad_id = inputs.get("PAD_ID", pad_id_of(input_processor))
    decoder_ids = [pad_id]
    if decoder_text := inputs.get("DECODER_QUERY"):
        if input_processor.model.encoder is None:
            raise RequestError("decoder_text_input needs an encoder-decoder, and this model is none")
        decoder_ids = encoder.encode(decoder_text, SamplingConfig(), "decoder_text_input", continues=True)
    # Text has no ids past the vocabulary, which are the only ones that would get the table's id.
    extra_ids = {"OUT_PROMPT_TABLE_EXTRA_IDS": [0] * len(token_ids)} if "PROMPT_TABLE_EXTRA_ID" in inputs else {}
    return extra_ids | {
        "INPUT_ID": token_ids,
        "REQUEST_INPUT_LEN": [len(token_ids)],
        "REQUEST_OUTPUT_LEN": [inputs["REQUEST_OUTPUT_LEN"]],
        "DECODER_INPUT_ID": decoder_ids,
        "REQUEST_DECODER_INPUT_LEN": [len(decoder_ids)],
        "STOP_WORDS_IDS": pack_words(_tokenise(input_processor, "stop", inputs.get("STOP_WORDS_DICT", []))),
        "BAD_WORDS_IDS": pack_words(_tokenise(input_processor, "bad", inputs.get("BAD_WORDS_DICT", []))),
        "EMBEDDING_BIAS": _bias(
            input_processor, inputs.get("EMBEDDING_BIAS_WORDS", []), inputs.get("EMBEDDING_BIAS_WEIGHTS", [])
        ),
        "OUT_END_ID": [inputs.get("END_ID", end_id)],
        "OUT_PAD_ID": [pad_id],
        "RETURN_TEXT": [True],
    }


def pad_id_of(input_processor: InputProcessor) -> int:
    return _special_id(input_processor, "pad_token", _special_id(input_processor, "eos_token", -1))


def _special_id(input_processor: InputProcessor, role: str, otherwise: int) -> int:
    described, tokenizer = input_processor.model.tokenizer, input_processor.encoder.tokenizer
    token_id = tokenizer.token_to_id(described.special_tokens.get(role, "")) if described and tokenizer else None
    return otherwise if token_id is None else int(token_id)


def _tokenise(input_processor: InputProcessor, kind: str, words: list[str]) -> list[list[int]]:
    (declared,) = (one for one in SamplingConfig.declared() if one.name == "bad_words")
    try:
        checked = declared.kind.convert(words)
    except ValueError:
        raise RequestError(f"{kind}_words must be {declared.kind}, not {show(words)}") from None
    tokenizer = input_processor.encoder.tokenizer
    assert tokenizer is not None  # the prompt was tokenised first
    return [encoding.ids for encoding in tokenizer.encode_batch_fast(list(checked), add_special_tokens=False)]


def _bias(input_processor: InputProcessor, words: list[str], weights: list[float]) -> Any:
    if not any(words):
        return []
    if len(words) != len(weights):
        raise RequestError(f"embedding_bias_words has {len(words)} elements, but embedding_bias_weights {len(weights)}")
    bias = np.zeros(input_processor.model.vocab_size, np.float32)
    kept = [weight for word, weight in zip(words, weights, strict=True) if word]
    for token_ids, weight in zip(_tokenise(input_processor, "embedding_bias", words), kept, strict=True):
        np.add.at(bias, input_processor.encoder.check_ids(token_ids, "embedding_bias_words"), weight)
    return bias


def _padding(name: str, first: Outputs) -> Any:
    if name.endswith("_WORDS_IDS"):
        return [[0], [-1]]  # for the ids, and for the offsets
    return first["OUT_PAD_ID"][0][0] if name == "INPUT_ID" else 0


def _postprocess(incoming: Incoming) -> Outputs:
    inputs, input_processor, skip = incoming.inputs, incoming.input_processor, incoming.settings.skip_special_tokens
    if "TEXT" in inputs:  # finished where the whole stream is known
        if not skip:
            raise RequestError("skip_special_tokens belongs in the config of tensorrt_llm, which makes this text")
        return {"OUTPUT": inputs["TEXT"]}
    beams, lengths = inputs["TOKENS_BATCH"], inputs["SEQUENCE_LENGTH"]
    if len(beams) != len(lengths) or not all(0 <= length <= len(beams[0]) for length in lengths):
        raise RequestError(f"SEQUENCE_LENGTH is {show(lengths)}, but TOKENS_BATCH has the shape {np.shape(beams)}")
    trimmed = (
        input_processor.encoder.check_ids(beam[:end], "TOKENS_BATCH") for beam, end in zip(beams, lengths, strict=True)
    )
    return {"OUTPUT": [input_processor.decode(token_ids, skip) for token_ids in trimmed]}


PREPROCESSING = Dialect(
    "preprocessing",
    _PRE_INPUTS,
    _PRE_OUTPUTS,
    transform=lambda incoming: {name: [value] for name, value in preprocess(incoming).items()},
    settings=PreSettings,
    batched=True,
    padding=_padding,
)
POSTPROCESSING = Dialect(
    "postprocessing",
    _POST_INPUTS,
    (Tensor("OUTPUT", "STRING", ANY),),
    transform=_postprocess,
    settings=PostSettings,
    batched=True,
    cancel_handle_input="CANCEL_HANDLE",
    inline_bytes=2**18,  # The pieces of a stream are smaller than this, and so stay in their order.
)
