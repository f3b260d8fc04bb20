"""The sampler of `headrace_kernels.sampling`, by sorting, one row at a time."""

import numpy as np
import torch
from numpy.typing import NDArray

from headrace_kernels import NO_TOKEN, ops
from headrace_kernels.batch import Batch, StepShape
from headrace_kernels.sampling import MIX_FIRST, MIX_SECOND, SETTINGS


def sample(op: ops.Sample, batch: Batch, shape: StepShape) -> None:
    for output, token in enumerate(batch.output_tokens[: shape.outputs].tolist()):
        row = int(batch.token_rows[token])
        position = int(batch.positions[token]) + 1 + op.shift
        settings = batch.settings[row].cpu().numpy().view(SETTINGS)[0]
        history = batch.tokens[row, :position].cpu().numpy()
        logits = _penalize(op.logits[output].cpu().numpy(), history, settings)
        op.logits[output] = torch.from_numpy(logits)
        batch.sampled[output] = choice = _choose(logits, int(batch.rope_positions[token]) + 1 + op.shift, settings)
        if batch.output_kept[output]:
            batch.tokens[row, position] = max(choice, 0)


def mask(op: ops.Mask, batch: Batch, shape: StepShape) -> None:
    token_ids = torch.arange(op.logits.shape[1], device=op.logits.device)
    for words in op.bitmask[: shape.outputs]:
        is_allowed = words[1 + token_ids // 32] >> token_ids % 32 & 1
        op.logits[int(words[0])].masked_fill_(is_allowed == 0, -torch.inf)


def _penalize(logits: NDArray[np.float32], history: NDArray[np.int32], settings: np.void) -> NDArray[np.float32]:
    logits = logits.copy()
    penalty = settings["repetition_penalty"]
    seen, counted = (ids[ids < len(logits)] for ids in (history, history[settings["counted_from"] :]))
    logits[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
    counts = np.bincount(counted, minlength=len(logits)).astype(np.float32)
    return logits - (counts * settings["frequency_penalty"] + np.sign(counts) * settings["presence_penalty"])


def _choose(logits: NDArray[np.float32], position: int, settings: np.void) -> int:
    if not np.isfinite(logits.max()):
        return NO_TOKEN
    if settings["temperature"] == 0:
        return int(logits.argmax())

    weights = np.exp((logits.astype(np.float64) - logits.max()) / settings["temperature"])
    weights[weights < settings["min_p"]] = 0
    order = np.argsort(-logits)
    if 0 < settings["top_k"] < len(logits):
        weights[logits < logits[order[settings["top_k"] - 1]]] = 0
    if settings["top_p"] < 1:
        mass = np.cumsum(weights[order])
        last_kept = order[np.searchsorted(mass, settings["top_p"] * mass[-1])]
        weights[logits < logits[last_kept]] = 0
    return int((weights / _noise(len(logits), position, settings)).argmax())


def _noise(vocabulary: int, position: int, settings: np.void) -> NDArray[np.float64]:
    inner = _mix(_mix(np.array([position], np.uint32)) ^ settings["key_low"])
    outer = _mix(inner ^ settings["key_high"])
    bits = _mix(_mix(np.arange(vocabulary, dtype=np.uint32) ^ inner) ^ outer)
    return -np.log1p(-(bits + 0.5) / 2**32)


def _mix(bits: NDArray[np.uint32]) -> NDArray[np.uint32]:
    bits = (bits ^ (bits >> np.uint32(16))) * np.uint32(MIX_FIRST)
    bits = (bits ^ (bits >> np.uint32(15))) * np.uint32(MIX_SECOND)
    return bits ^ (bits >> np.uint32(16))
