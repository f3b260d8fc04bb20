"""The text models: the wiring of `ensemble`, and `tensorrt_llm_bls`, which follows that wiring in one process."""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace.api.result import Result
from headrace.base.errors import RequestError
from headrace.base.option_types import Flag
from headrace.base.options import option
from headrace_triton.dialects.dialect import Dialect, Incoming, Outputs, Row, Times
from headrace_triton.dialects.tensorrt.core import TENSORRT_LLM, CoreSettings, parse_core
from headrace_triton.dialects.tensorrt.processing import PREPROCESSING, PreSettings, preprocess
from headrace_triton.dialects.tensorrt.tensors import RELAYED_OUTPUTS, TEXT_OUTPUT, lacking
from headrace_triton.dialects.tensors import ONE, Tensor

# Each map gives, for a step's input, the tensor that feeds it.
TO_PREPROCESSING = {
    "QUERY": "text_input",
    "REQUEST_OUTPUT_LEN": "max_tokens",
    "DECODER_QUERY": "decoder_text_input",
    "STOP_WORDS_DICT": "stop_words",
    "BAD_WORDS_DICT": "bad_words",
} | {
    name.upper(): name
    for name in ("embedding_bias_words", "embedding_bias_weights", "end_id", "pad_id", "prompt_table_extra_id")
}

PREPROCESSING_TO_CORE = {
    "input_ids": "INPUT_ID",
    "input_lengths": "REQUEST_INPUT_LEN",
    "request_output_len": "REQUEST_OUTPUT_LEN",
    "end_id": "OUT_END_ID",
    "pad_id": "OUT_PAD_ID",
    "decoder_input_ids": "DECODER_INPUT_ID",
    "decoder_input_lengths": "REQUEST_DECODER_INPUT_LEN",
    # As ids too, since a special token has no text to match.
    "stop_words_list": "STOP_WORDS_IDS",
    "bad_words_list": "BAD_WORDS_IDS",
    "embedding_bias": "EMBEDDING_BIAS",
    "return_text": "RETURN_TEXT",
}
_BETWEEN_STEPS = ("return_text", "return_cancel_handle")

_SAME_NAME = (
    *("temperature", "repetition_penalty", "presence_penalty", "frequency_penalty", "min_length", "min_tokens"),
    *("random_seed", "seed", "beam_width", "num_return_sequences", "exclude_input_in_output", "num_draft_tokens"),
    *("cache_salt", "request_priority", "request_timeout", "data_parallel_rank", "routing_key"),
)
_SAME_PREFIX = ("return_", "prompt_embedding_", "prompt_vocab_", "lora_", "guided_decoding_")
_CORE = {tensor.name: tensor for tensor in TENSORRT_LLM.inputs}
TO_CORE = {
    "streaming": "stream",
    "runtime_top_k": "top_k",
    "runtime_top_p": "top_p",
    "len_penalty": "length_penalty",
    "stop_words_text": "stop_words",
    "bad_words_text": "bad_words",
} | {
    name: name for name in _CORE if (name in _SAME_NAME or name.startswith(_SAME_PREFIX)) and name not in _BETWEEN_STEPS
}

CORE_TO_POSTPROCESSING = {
    "TOKENS_BATCH": "output_ids",
    "SEQUENCE_LENGTH": "sequence_length",
    "TEXT": "text_output",
    "CANCEL_HANDLE": "cancel_handle",
}


def _outer_inputs() -> tuple[Tensor, ...]:
    inner = _CORE | {tensor.name: tensor for tensor in PREPROCESSING.inputs}
    outer = {name: dataclasses.replace(inner[own], name=name) for own, name in (TO_PREPROCESSING | TO_CORE).items()}
    return tuple(outer.values())


ENSEMBLE_INPUTS = _outer_inputs()
ENSEMBLE_OUTPUTS = (TEXT_OUTPUT, *RELAYED_OUTPUTS)

_BLS_INPUTS = (
    *ENSEMBLE_INPUTS,
    Tensor("use_draft_logits", "BOOL", ONE),  # the engine's own drafts are exact without them
    Tensor("image_bytes_input", "UINT8", (-1, -1, -1, -1), binary=True),
    Tensor("image_url_input", "STRING", ONE),
    *lacking("a separate vision model", ("image_input", "FP16", (-1, 3, -1, -1))),
    *lacking("video input", ("video_bytes_input", "UINT8", (-1, -1, -1, -1))),
)
_CLIENT_NAMES = TO_CORE | {
    "input_ids": "text_input",
    "request_output_len": "max_tokens",
    "decoder_input_ids": "decoder_text_input",
    "stop_words_list": "stop_words",
    "bad_words_list": "bad_words",
    "embedding_bias": "embedding_bias_weights",
}


@dataclass(frozen=True, kw_only=True)
class BlsSettings(CoreSettings, PreSettings):
    accumulate_tokens: bool = option(False, Flag(), "Each streamed response holds all the text so far")


def _images(inputs: Mapping[str, Any]) -> list[str | bytes]:
    """Pixels become a PPM file by a header before them."""
    pictures = inputs.get("image_bytes_input", np.empty(0))
    if pictures.size and (pictures.ndim != 4 or pictures.shape[-1] != 3):
        raise RequestError(f"image_bytes_input must be [images, height, width, 3], not {list(pictures.shape)}")
    files = [b"P6 %d %d 255\n" % one.shape[1::-1] + one.tobytes() for one in pictures if one.size]
    return [*files, inputs.get("image_url_input", "")]


def _parse(incoming: Incoming) -> Row:
    def routed(wiring: dict[str, str]) -> dict[str, Any]:
        return {name: incoming.inputs[source] for name, source in wiring.items() if source in incoming.inputs}

    if not isinstance(incoming.inputs.get("text_input"), str) or "max_tokens" not in incoming.inputs:
        raise RequestError("a request needs text_input, as text, and max_tokens")
    prepared = preprocess(dataclasses.replace(incoming, inputs=routed(TO_PREPROCESSING)))
    inputs = {name: _CORE[name].read(np.array(prepared[source])) for name, source in PREPROCESSING_TO_CORE.items()}
    inputs["images"] = _images(incoming.inputs)
    row = parse_core(dataclasses.replace(incoming, inputs=inputs | routed(TO_CORE)), _CLIENT_NAMES)
    earlier: dict[int, str] = defaultdict(str)

    def render(result: Result, times: Times) -> list[Outputs]:
        responses = row.render(result, times)
        for outputs, completion in zip(responses, result.completions, strict=False):
            (outputs["text_output"],) = outputs["text_output"]
            if incoming.settings.accumulate_tokens and completion.beam_score is None:
                earlier[completion.index] += completion.text
                outputs["text_output"] = [earlier[completion.index]]
        return responses

    return dataclasses.replace(row, render=render)


BLS = Dialect("tensorrt_llm_bls", _BLS_INPUTS, ENSEMBLE_OUTPUTS, _parse, settings=BlsSettings, batched=True)
