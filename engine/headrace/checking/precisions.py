"""The engine configurations that a check runs, and the limit that each is held to."""

import dataclasses

from headrace.api.config import ExecutorConfig
from headrace.api.layer_configs import STORED_FORMATS
from headrace.checking.decoders import long_prompt_length
from headrace.checking.report import Precision
from headrace.checking.subject import Subject

_FLOAT32 = Precision("float32", 2e-4, is_exact=True)
_LIMIT_IN_16_BITS = 0.05
_LIMIT_IN_8_BITS = 0.2
_MAX_CHUNK = 256
_MIN_CHUNK = 32
_BATCH_SIZE = 8


def plan_runs(subject: Subject, asked_length: int | None) -> dict[Precision, ExecutorConfig]:
    """Returns the runs of a check, the last of which is the engine as it would serve.

    A run in float32 precedes it, since rounding hides small faults.
    """
    config = _with_small_steps(subject, asked_length)
    dtype = str(subject.dtype).removeprefix("torch.") if config.dtype == "auto" else config.dtype
    if subject.library_rounds_activations:
        return {Precision(f"{dtype}, against quantized activations", _LIMIT_IN_8_BITS): config}

    # The library's kernels for quantized weights may compute in 16 bits, whatever dtype it is given.
    float32 = Precision("float32, from quantized weights", _LIMIT_IN_16_BITS) if subject.quantization else _FLOAT32
    roundings = []
    if config.quantization not in ("none", *STORED_FORMATS):
        roundings.append(f"{config.quantization} weights")
    if config.kv_cache_dtype != "auto":
        roundings.append(f"{config.kv_cache_dtype} KV")
    if dtype == "float32" and not roundings:
        return {float32: config}
    limit = _LIMIT_IN_8_BITS if roundings or subject.quantization else _LIMIT_IN_16_BITS
    served = Precision(", ".join([dtype, *roundings]), limit)
    exact = dataclasses.replace(config, dtype="float32", quantization="none", kv_cache_dtype="auto")
    return {float32: exact, served: config}


def _with_small_steps(subject: Subject, asked_length: int | None) -> ExecutorConfig:
    """Unless the user has sized the steps, they are small enough that the long prompt is prefilled in chunks."""
    config = dataclasses.replace(subject.config, revision=None)
    is_chunked = subject.spec.causal and not subject.spec.encoder and config.chunked_prefill
    if not is_chunked or config.max_num_tokens:
        return config
    batch_size = config.max_batch_size or _BATCH_SIZE
    chunk = min(long_prompt_length(subject, asked_length) // 3, _MAX_CHUNK)
    return dataclasses.replace(config, max_batch_size=batch_size, max_num_tokens=max(chunk, _MIN_CHUNK, batch_size))
