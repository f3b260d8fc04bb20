"""Reads a checkpoint's generation config through transformers."""

import copy
import json
import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from headrace.api.request import SamplingConfig
from headrace.base.errors import StartupError, first_line
from headrace.base.messages import show
from headrace.base.option_types import Integer, ListOf, Number, OptionType, Text, is_integer
from headrace.models.checkpoint import whisper_prompt
from headrace.models.checkpoint.files import read_json
from headrace.models.checkpoint.generation_keys import GGUF_SAMPLING, LEFT_TO_THE_REQUEST, unsupported_keys
from headrace.models.families.spec import DecoderSpec
from headrace.protocol.model_info import CHECKPOINT_OPTIONS, GenerationConstraints, GenerationRules, TranscriptionInfo

logger = logging.getLogger(__name__)

_MAX_VALUES = 2**24
# Older versions of transformers wrote their default into every config, so this value is nobody's choice.
_LIBRARY_MAX_LENGTH = 20


@dataclass(frozen=True)
class Generation:
    """What a checkpoint says about how its answers are generated."""

    eos_token_ids: list[int] = field(default_factory=list)
    samples_by_default: bool = False
    sampling_defaults: dict[str, float] = field(default_factory=dict)
    constraints: GenerationConstraints | None = None
    """How an encoder-decoder's output begins. Unlike `rules`, this holds in every dialect."""
    rules: GenerationRules = field(default_factory=GenerationRules)
    transcription: TranscriptionInfo | None = None


def read_generation(
    folder: Path | None, raw_config: dict[str, Any], spec: DecoderSpec, tokenizer_eos: int | None
) -> Generation:
    if not spec.generates:
        return Generation()
    settings = _read_settings(folder, raw_config)
    # Chat models often name the end of a turn in only one of these three places.
    named = [raw_config.get("eos_token_id"), settings.get("eos_token_id"), tokenizer_eos]
    eos_token_ids = sorted({token_id for value in named for token_id in _ids_in_vocabulary(value, spec)})
    # transformers samples from Whisper only if its caller passes a temperature.
    options = ("repetition_penalty",) if _reads_audio(spec) else CHECKPOINT_OPTIONS
    try:
        generation = Generation(
            eos_token_ids=eos_token_ids,
            samples_by_default=bool(settings.get("do_sample")) and not _reads_audio(spec),
            sampling_defaults=SamplingConfig.check_all({name: settings.get(name) for name in options}),
            constraints=_decoder_start(settings, raw_config, spec) if spec.encoder else None,
            rules=_rules(settings, spec),
            transcription=whisper_prompt.transcription_info(settings, eos_token_ids) if _reads_audio(spec) else None,
        )
    except ValueError as error:
        raise StartupError(f"in the checkpoint's generation config, {error}") from None
    _log_what_is_not_applied(settings, generation.rules, spec)
    return generation


def _read_settings(folder: Path | None, raw_config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keys that are set. As in transformers, `config.json` counts only without a generation config."""
    if folder is not None and (folder / "generation_config.json").exists():
        stored = read_json(folder / "generation_config.json")
    else:
        stored = copy.deepcopy(dict(raw_config)) | {"_from_model_config": True}
    try:
        config = GenerationConfig.from_dict(stored)
    except Exception as error:  # transformers checks a config with errors of many types.
        raise StartupError(f"cannot use the checkpoint's generation config: {first_line(error)}") from None
    return {key: value for key, value in vars(config).items() if value is not None}


def _reads_audio(spec: DecoderSpec) -> bool:
    return spec.encoder is not None and spec.encoder.mel_bins > 0


def _effective_keys(settings: Mapping[str, Any], spec: DecoderSpec) -> set[str]:
    """Returns the keys that the checkpoint's own library reads, which is transformers or llama.cpp."""
    declared = set(vars(GenerationConfig())) | {key for key in settings if key.startswith(GGUF_SAMPLING)}
    return declared | whisper_prompt.UNSUPPORTED if _reads_audio(spec) else declared


def _decoder_start(
    settings: Mapping[str, Any], raw_config: Mapping[str, Any], spec: DecoderSpec
) -> GenerationConstraints:
    candidates = (
        settings.get("decoder_start_token_id"),
        settings.get("bos_token_id"),
        raw_config.get("decoder_start_token_id"),
        settings.get("pad_token_id"),
    )
    valid_ids = (_ids_in_vocabulary(value, spec) for value in candidates)
    start_ids = next(filter(None, valid_ids), None)
    if start_ids is None:
        raise StartupError("the checkpoint names no decoder_start_token_id")
    if not _reads_audio(spec):
        forced = _ids_in_vocabulary(settings.get("forced_bos_token_id"), spec)
        return GenerationConstraints(start_ids + forced, length_offset=len(forced))

    allowed_ids = whisper_prompt.transcript_opening(settings, raw_config)
    opening = tuple(_checked("a token that opens a transcript", ids, _token_ids(spec)) for ids in allowed_ids)
    if len(opening) == 1 and len(opening[0]) == 1:
        # An English-only model has no language to report, so `<|notimestamps|>` joins its prompt.
        start_ids += opening[0]
        opening = ()
    return GenerationConstraints(
        start_ids,
        opening,
        suppressed=_ids_in_vocabulary(settings.get("suppress_tokens"), spec),
        suppressed_first=_ids_in_vocabulary(settings.get("begin_suppress_tokens"), spec),
        length_offset=-len(opening),
    )


def _rules(settings: Mapping[str, Any], spec: DecoderSpec) -> GenerationRules:
    def read(key: str, kind: OptionType, default: Any) -> Any:
        return _checked(key, settings[key], kind) if key in settings else default

    count = Integer(0)
    # transformers does not let `bad_words_ids` ban an EOS id.
    eos_alone = {(token_id,) for token_id in _ids_in_vocabulary(settings.get("eos_token_id"), spec)}
    bad_sequences = read("bad_words_ids", ListOf(_token_ids(spec), _MAX_VALUES), ())
    any_token_ids = ListOf(Integer(-1), _MAX_VALUES)
    constraints = GenerationConstraints(
        suppressed=_ids_in_vocabulary(read("suppress_tokens", any_token_ids, ()), spec),
        suppressed_first=_ids_in_vocabulary(read("begin_suppress_tokens", any_token_ids, ()), spec),
        bad_sequences=tuple(sequence for sequence in bad_sequences if sequence not in eos_alone),
        sequence_bias=_sequence_bias(settings.get("sequence_bias", []), spec),
        no_repeat_ngram_size=read("no_repeat_ngram_size", count, 0),
        encoder_no_repeat_ngram_size=0 if _reads_audio(spec) else read("encoder_no_repeat_ngram_size", count, 0),
        min_new_tokens=read("min_new_tokens", count, 0),
        min_length=0 if "min_new_tokens" in settings else read("min_length", count, 0),
        forced_eos_id=min(read("forced_eos_token_id", _token_ids(spec), ()), default=None),
    )

    max_new_tokens = read("max_new_tokens", Integer(1), None)
    max_length = read("max_length", Integer(0, 2**63 - 1), None)
    if max_new_tokens is not None or max_length == _LIBRARY_MAX_LENGTH:
        max_length = None
    if _reads_audio(spec) and max_length:
        # transformers adds Whisper's prompt to `max_length`.
        max_new_tokens = max_length
        max_length = None
    effective = _effective_keys(settings, spec)
    return GenerationRules(
        constraints=constraints,
        forced_bos_id=read("forced_bos_token_id", Integer(0, spec.vocab_size - 1), None),
        max_new_tokens=max_new_tokens,
        max_length=max_length,
        stop_strings=read("stop_strings", ListOf(Text(1024), 256), ()),
        unsupported=unsupported_keys({key: value for key, value in settings.items() if key in effective}),
    )


def _sequence_bias(pairs: Any, spec: DecoderSpec) -> tuple[tuple[tuple[int, ...], float], ...]:
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 and pair[0] for pair in pairs):
        raise ValueError(f"sequence_bias must hold pairs of token ids and a bias, not {show(pairs)}")
    biases = {}
    for token_ids, bias in pairs:
        sequence = _checked("a sequence in sequence_bias", token_ids, _token_ids(spec))
        biases[sequence] = _checked("a bias in sequence_bias", bias, Number(-math.inf, 1e30))
    return tuple(biases.items())


def _log_what_is_not_applied(settings: Mapping[str, Any], rules: GenerationRules, spec: DecoderSpec) -> None:
    if settings.get("num_beams", 1) != 1 or settings.get("num_return_sequences", 1) != 1:
        options = {"n": 1} | {option: settings[key] for key, option in LEFT_TO_THE_REQUEST.items() if key in settings}
        uses_beams = settings.get("num_beams", 1) != 1
        logger.warning(
            "the checkpoint suggests %s, which stays each request's choice; the options for it are %s",
            f"beam search (num_beams is {settings['num_beams']})" if uses_beams else "num_return_sequences",
            json.dumps(options if uses_beams else {"n": options["n"]}),
        )
    if unsupported := sorted({key for keys in rules.unsupported.values() for key in keys}):
        logger.warning(
            "the generation config's %s cannot be applied, so a request whose answer that would change is refused "
            "unless it sets ignore_generation_config",
            ", ".join(unsupported),
        )
    known = _effective_keys(settings, spec)
    if _reads_audio(spec):
        known |= whisper_prompt.APPLIED | whisper_prompt.HARMLESS
    if unread := sorted(key for key in settings.keys() - known if not key.startswith("_")):
        logger.info("transformers does not read the generation config's %s, and nor does Headrace", ", ".join(unread))


def _checked(name: str, value: Any, kind: OptionType) -> Any:
    try:
        return kind.convert(value)
    except (ValueError, OverflowError) as error:
        raise ValueError(kind.error_message(name, value, error)) from None


def _token_ids(spec: DecoderSpec) -> OptionType:
    return ListOf(Integer(0, spec.vocab_size - 1), _MAX_VALUES)


def _ids_in_vocabulary(value: Any, spec: DecoderSpec) -> tuple[int, ...]:
    """Takes one id or a list of them. An id that the model cannot generate needs neither a ban nor a stop."""
    values = value if isinstance(value, list | tuple) else [value]
    return tuple(token_id for token_id in values if is_integer(token_id) and 0 <= token_id < spec.vocab_size)
