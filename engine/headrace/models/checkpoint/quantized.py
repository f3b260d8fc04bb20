"""Reads quantised checkpoints as the plain matrices that they stand for."""

from collections.abc import Mapping
from typing import Any

import torch

from headrace.base.errors import StartupError, first_line
from headrace.models.checkpoint.weights import Checkpoint
from headrace_kernels.quantization import FP8

_CODES = (".qweight", ".weight_packed")
_SCALES = (".weight_scale", ".weight_scale_inv")
_COMPANIONS = (
    *(*_SCALES, ".qzeros", ".scales", ".g_idx", ".weight_zero_point", ".weight_shape", ".weight_g_idx"),
    # Of activations and the KV cache, which we do not round by them.
    *(".input_scale", ".input_zero_point", ".activation_scale", ".q_scale", ".k_scale", ".v_scale", ".kv_scale"),
)
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble of a word that holds each of its eight outputs


def _unpacked(words: torch.Tensor, bits: int) -> torch.Tensor:
    """Each int32 of a row becomes several values, from its low bits up."""
    if words.dtype != torch.int32 or 32 % bits:
        raise ValueError(f"{bits} bits in {words.dtype} are not supported")
    return (words[..., None] >> torch.arange(0, 32, bits, dtype=torch.int32) & 2**bits - 1).flatten(1)


def _the_one(candidates: set[int], what: str) -> int:
    if len(candidates) != 1:
        raise ValueError(f"quantization_config does not tell its {what}")
    return candidates.pop()


class DequantizedWeights(Checkpoint):
    """A quantised `X.weight` comes as float32."""

    def __init__(self, source: Checkpoint, settings: Mapping[str, Any]) -> None:
        super().__init__()
        self._source, self._settings, self.method = source, settings, settings["quant_method"]
        self._schemes = [group.get("weights") or {} for group in (settings.get("config_groups") or {}).values()]
        for name in source:
            if name.endswith((".act.scales", "_global_scale")):
                raise StartupError(f"the checkpoint is quantised in a way that is not supported: it has {name}")
            if not name.endswith(_COMPANIONS):
                self._entries[f"{name.rpartition('.')[0]}.weight" if name.endswith(_CODES) else name] = name

    def close(self) -> None:
        super().close()
        self._source.close()

    @property
    def has_fp8_codes(self) -> bool:
        return any(self.fp8_codes(name) for name in self if name.endswith(".weight"))

    def fp8_codes(self, name: str) -> tuple[torch.Tensor, torch.Tensor] | None:
        """With a step for each output, if the matrix is stored as our kernels multiply it."""
        module = name.removesuffix(".weight")
        if f"{module}.weight_scale" not in self._source or f"{module}.weight_zero_point" in self._source:
            return None
        codes, steps = self._source.stored(self._entries[name]), self._source.stored(f"{module}.weight_scale")
        if codes.dtype != FP8 or tuple(steps.shape) not in ((), (1,), (1, 1), (len(codes), 1)):
            return None
        return codes, steps.flatten().float().expand(len(codes))

    def _load(self, name: str) -> torch.Tensor:
        stored, module = self._entries[name], name.removesuffix(".weight")
        codes = self._source.stored(stored)
        try:
            if stored.endswith(".qweight"):
                return (self._awq if self.method == "awq" else self._gptq)(module, codes).T
            if stored.endswith(".weight_packed"):
                return self._packed(module, codes)
            if codes.dtype in (FP8, torch.int8):
                return self._scaled(module, codes, self._optional(f"{module}.weight_zero_point"))
        except (ValueError, RuntimeError, IndexError, KeyError, TypeError) as error:
            raise StartupError(f"cannot read the quantised tensor {stored}: {first_line(error)}") from None
        if any(module + finish in self._source for finish in _SCALES):
            raise StartupError(f"the tensor {name} has scales, but is stored as {codes.dtype}, which is not supported")
        return codes

    def _optional(self, name: str) -> torch.Tensor | None:
        return self._source.stored(name) if name in self._source else None

    def _by_groups(self, module: str, codes: torch.Tensor, zeros: torch.Tensor) -> torch.Tensor:
        """Takes and gives [inputs, outputs]."""
        size, scales = self._settings.get("group_size", 128), self._source.stored(f"{module}.scales").float()
        groups = self._optional(f"{module}.g_idx")
        groups = torch.arange(len(codes)) // (size if size > 0 else len(codes)) if groups is None else groups.long()
        if scales.shape != zeros.shape or len(scales) != groups.max() + 1:
            raise ValueError(f"its scales of shape {list(scales.shape)} do not fit group_size {size}")
        return (codes - zeros[groups]) * scales[groups]

    def _awq(self, module: str, words: torch.Tensor) -> torch.Tensor:
        codes, zeros = (
            _unpacked(one, 4).unflatten(1, (-1, 8))[..., _AWQ_ORDER].flatten(1)
            for one in (words, self._source.stored(f"{module}.qzeros"))
        )
        return self._by_groups(module, codes, zeros)

    def _gptq(self, module: str, words: torch.Tensor) -> torch.Tensor:
        bits, version = self._settings["bits"], self._settings.get("checkpoint_format") or self._settings.get("format")
        # The first version stores each zero less one.
        offset = 0 if str(version).lower() == "gptq_v2" else 1
        zeros = (_unpacked(self._source.stored(f"{module}.qzeros"), bits) + offset) % 2**bits
        return self._by_groups(module, _unpacked(words.T, bits).T, zeros)

    def _packed(self, module: str, words: torch.Tensor) -> torch.Tensor:
        outputs, inputs = self._source.stored(f"{module}.weight_shape").tolist()
        widths = {scheme["num_bits"] for scheme in self._schemes if scheme.get("type") == "int"}
        bits = _the_one({bits for bits in widths if -(-inputs * bits // 32) == words.shape[1]}, "number of bits")
        if (zeros := self._optional(f"{module}.weight_zero_point")) is not None and zeros.dtype == torch.int32:
            zeros = _unpacked(zeros.T, bits).T[:outputs] - 2 ** (bits - 1)
        return self._scaled(module, _unpacked(words, bits)[:, :inputs] - 2 ** (bits - 1), zeros)

    def _scaled(self, module: str, codes: torch.Tensor, zeros: torch.Tensor | None) -> torch.Tensor:
        """A scale covers the matrix, an output, a group of its inputs, or a block."""
        name = next((module + finish for finish in _SCALES if module + finish in self._source), module + _SCALES[0])
        scales, order = self._source.stored(name), self._optional(f"{module}.weight_g_idx")
        if codes.ndim != 2 or not scales.is_floating_point():
            raise ValueError(f"it has {codes.ndim} dimensions and scales in {scales.dtype}")
        shape = tuple(scales.shape) if scales.ndim == 2 else (scales.numel(), 1)
        rows, columns = (self._covering(axis, codes.shape[axis], shape[axis]) for axis in (0, 1))
        columns = columns if order is None or (order < 0).any() else order.long()

        def spread(values: torch.Tensor) -> torch.Tensor:
            return values.float().reshape(shape)[rows][:, columns]

        return (codes.float() - (0 if zeros is None else spread(zeros))) * spread(scales)

    def _covering(self, axis: int, length: int, count: int) -> torch.Tensor:
        """Which of `count` scales covers each place along an axis."""
        if count in (1, length):
            return torch.arange(length) % count
        blocks = [self._settings.get("weight_block_size"), *(scheme.get("block_structure") for scheme in self._schemes)]
        sizes = [block[axis] for block in blocks if block] + [one.get("group_size") for one in self._schemes if axis]
        return torch.arange(length) // _the_one(
            {size for size in sizes if size and -(-length // size) == count}, "groups"
        )
