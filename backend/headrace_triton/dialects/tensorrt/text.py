"""The text models: the wiring of `ensemble`, and `tensorrt_llm_bls`, which follows that wiring in one process.

Each wiring maps the inputs of a step to the tensors that feed them.
"""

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
from headrace_triton.dialects.dialect import Dialect, Incoming, Outputs, ParsedRow, RowTimes
from headrace_triton.dialects.tensorrt.core import TENSORRT_LLM, parse_core
from headrace_triton.dialects.tensorrt.options import CoreSettings
from headrace_triton.dialects.tensorrt.processing import PREPROCESSING, PreprocessingSettings, preprocess
from headrace_triton.dialects.tensorrt.tensors import IMAGES, RELAYED_OUTPUTS, TEXT_OUTPUT
from headrace_triton.dialects.tensors import ONE, Tensor

TO_PREPROCESSING = {
    "QUERY": "text_input",
    "REQUEST_OUTPUT_LEN": "max_tokens",
    "DECODER_QUERY": "decoder_text_input",
    "STOP_WORDS_DICT": "stop_words",
    "BAD_WORDS_DICT": "bad_words",
    "EMBEDDING_BIAS_WORDS": "embedding_bias_words",
    "EMBEDDING_BIAS_WEIGHTS": "embedding_bias_weights",
    "END_ID": "end_id",
    "PAD_ID": "pad_id",
    "PROMPT_TABLE_EXTRA_ID": "prompt_table_extra_id",
}

PREPROCESSING_TO_CORE = {
    "input_ids": "INPUT_ID",
    "input_lengths": "REQUEST_INPUT_LEN",
    "request_output_len": "REQUEST_OUTPUT_LEN",
    "end_id": "OUT_END_ID",
    "pad_id": "OUT_PAD_ID",
    "decoder_input_ids": "DECODER_INPUT_ID",
    "decoder_input_lengths": "REQUEST_DECODER_INPUT_LEN",
    # The words go as ids as well as text, since a special token has no text to match.
    "stop_words_list": "STOP_WORDS_IDS",
    "bad_words_list": "BAD_WORDS_IDS",
    "embedding_bias": "EMBEDDING_BIAS",
    "return_text": "RETURN_TEXT",
}

_CORE_INPUTS = {tensor.name: tensor for tensor in TENSORRT_LLM.inputs}
_PASSED_NAMES = (
    "temperature",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "min_length",
    "min_tokens",
    "random_seed",
    "seed",
    "beam_width",
    "num_return_sequences",
    "exclude_input_in_output",
    "num_draft_tokens",
    "cache_salt",
    "request_priority",
    "request_timeout",
    "data_parallel_rank",
    "routing_key",
)
_PASSED_PREFIXES = ("return_", "prompt_embedding_", "prompt_vocab_", "lora_", "guided_decoding_")
_SET_BY_THE_ENSEMBLE = ("return_text", "return_cancel_handle")


def _is_passed_through(name: str) -> bool:
    """Says whether the text models have this input of `tensorrt_llm` under the same name."""
    return (name in _PASSED_NAMES or name.startswith(_PASSED_PREFIXES)) and name not in _SET_BY_THE_ENSEMBLE


TO_CORE = {
    "streaming": "stream",
    "runtime_top_k": "top_k",
    "runtime_top_p": "top_p",
    "len_penalty": "length_penalty",
    "stop_words_text": "stop_words",
    "bad_words_text": "bad_words",
    **{name: name for name in _CORE_INPUTS if _is_passed_through(name)},
}

CORE_TO_POSTPROCESSING = {
    "TOKENS_BATCH": "output_ids",
    "SEQUENCE_LENGTH": "sequence_length",
    "TEXT": "text_output",
    "CANCEL_HANDLE": "cancel_handle",
}


def _ensemble_inputs() -> tuple[Tensor, ...]:
    step_inputs = _CORE_INPUTS | {tensor.name: tensor for tensor in PREPROCESSING.inputs}
    inputs = {}
    for step_name, name in (TO_PREPROCESSING | TO_CORE).items():
        inputs[name] = dataclasses.replace(step_inputs[step_name], name=name)
    return tuple(inputs.values())


ENSEMBLE_INPUTS = _ensemble_inputs()
ENSEMBLE_OUTPUTS = (TEXT_OUTPUT, *RELAYED_OUTPUTS)

_BLS_INPUTS = (
    *ENSEMBLE_INPUTS,
    Tensor("use_draft_logits", "BOOL", ONE),  # It has no effect, since the engine's drafts are exact without logits.
    Tensor("image_bytes_input", "UINT8", IMAGES, binary=True),
    Tensor("image_url_input", "STRING", ONE),
    Tensor("image_input", "FP16", (-1, 3, -1, -1), needs="a separate vision model"),
    Tensor("video_bytes_input", "UINT8", IMAGES, binary=True),
)
_CLIENT_NAMES = TO_CORE | {
    "input_ids": "text_input",
    "videos": "video_bytes_input",
    "request_output_len": "max_tokens",
    "decoder_input_ids": "decoder_text_input",
    "stop_words_list": "stop_words",
    "bad_words_list": "bad_words",
    "embedding_bias": "embedding_bias_weights",
}


@dataclass(frozen=True, kw_only=True)
class BlsSettings(CoreSettings, PreprocessingSettings):
    accumulate_tokens: bool = option(
        False, Flag(), "Whether each streamed response holds all the text so far, rather than only the new text"
    )


def _parse(incoming: Incoming) -> ParsedRow:
    if not isinstance(incoming.inputs.get("text_input"), str) or "max_tokens" not in incoming.inputs:
        raise RequestError("a request needs text_input, as text, and max_tokens")
    preprocessed = preprocess(dataclasses.replace(incoming, inputs=_route(incoming.inputs, TO_PREPROCESSING)))
    core_inputs = {
        name: _CORE_INPUTS[name].read(np.array(preprocessed[feeder])) for name, feeder in PREPROCESSING_TO_CORE.items()
    }
    core_inputs["images"] = [
        *_ppm_files("image_bytes_input", incoming.inputs),
        incoming.inputs.get("image_url_input", ""),
    ]
    if frames := _ppm_files("video_bytes_input", incoming.inputs):
        # The client has sampled these frames already. FFmpeg reads PPM files in a row as a video.
        core_inputs |= {"videos": [b"".join(frames)], "mm_processor_kwargs": {"do_sample_frames": False}}
    core_inputs |= _route(incoming.inputs, TO_CORE)
    core_row = parse_core(dataclasses.replace(incoming, inputs=core_inputs), _CLIENT_NAMES)
    text_so_far: dict[int, str] = defaultdict(str)

    def render(result: Result, times: RowTimes) -> list[Outputs]:
        responses = core_row.render(result, times)
        for outputs, completion in zip(responses, result.completions, strict=False):
            outputs["text_output"] = outputs["text_output"][0]  # The text models send it without the batch axis.
            if incoming.settings.accumulate_tokens and completion.beam_score is None:
                text_so_far[completion.index] += completion.text
                outputs["text_output"] = [text_so_far[completion.index]]
        return responses

    return dataclasses.replace(core_row, render=render)


def _route(tensors: Mapping[str, Any], wiring: Mapping[str, str]) -> dict[str, Any]:
    return {name: tensors[feeder] for name, feeder in wiring.items() if feeder in tensors}


def _ppm_files(name: str, inputs: Mapping[str, Any]) -> list[bytes]:
    pixels = inputs.get(name, np.empty(0))
    if pixels.size and (pixels.ndim != 4 or pixels.shape[-1] != 3):
        raise RequestError(f"{name} must be [images, height, width, 3], not {list(pixels.shape)}")
    return [_ppm_file(image) for image in pixels if image.size]


def _ppm_file(image: np.ndarray) -> bytes:
    """The engine takes images as files, and a PPM file is only a header before the RGB bytes."""
    height, width, _ = image.shape
    return b"P6\n%d %d\n255\n" % (width, height) + image.tobytes()


BLS = Dialect("tensorrt_llm_bls", _BLS_INPUTS, ENSEMBLE_OUTPUTS, _parse, settings=BlsSettings, batched=True)
