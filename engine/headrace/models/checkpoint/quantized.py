"""Reads quantized checkpoints as the plain matrices that they stand for."""

from collections.abc import Mapping
from typing import Any

import torch

from headrace.base.errors import StartupError, first_line
from headrace.models.checkpoint.weights import Checkpoint
from headrace_kernels.quantization import FP8

_CODE_SUFFIXES = (".qweight", ".weight_packed")
_MXFP4_SUFFIXES = ("_blocks", "_scales")
_SCALE_SUFFIXES = (".weight_scale", ".weight_scale_inv")
# Tensors with these suffixes describe another tensor, and are no weights themselves.
_COMPANION_SUFFIXES = (
    *(*_SCALE_SUFFIXES, ".qzeros", ".scales", ".g_idx", ".weight_zero_point", ".weight_shape", ".weight_g_idx"),
    # These belong to activations and the KV cache, which Headrace does not quantize by them.
    *(".input_scale", ".input_zero_point", ".activation_scale", ".q_scale", ".k_scale", ".v_scale", ".kv_scale"),
)
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # For each of a word's eight outputs, this is the nibble that holds it.


def _unpack(words: torch.Tensor, bits: int) -> torch.Tensor:
    """Each int32 of a row becomes several values, from its low bits up."""
    if words.dtype != torch.int32 or 32 % bits:
        raise ValueError(f"{bits} bits in {words.dtype} are not supported")
    shifts = torch.arange(0, 32, bits, dtype=torch.int32)
    return ((words[..., None] >> shifts) & (2**bits - 1)).flatten(1)


def _unpack_awq(words: torch.Tensor) -> torch.Tensor:
    return _unpack(words, 4).unflatten(1, (-1, 8))[..., _AWQ_ORDER].flatten(1)


def _dequantize_mxfp4(blocks: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Returns stacked experts as [experts, inputs, outputs] in bfloat16, which holds every MXFP4 value exactly."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors  # This is slow to import.

    if blocks.dtype != torch.uint8 or scales.dtype != torch.uint8 or blocks.shape != (*scales.shape, 16):
        raise ValueError("MXFP4 needs 16 bytes of codes for each byte of scales")
    return convert_moe_packed_tensors(blocks, scales, dtype=torch.bfloat16)


def _only_candidate(candidates: set[int], what: str) -> int:
    if len(candidates) != 1:
        raise ValueError(f"quantization_config does not tell its {what}")
    return candidates.pop()


class DequantizedWeights(Checkpoint):
    """Presents each quantized matrix in floating point, under the name that it would have unquantized."""

    def __init__(self, source: Checkpoint, settings: Mapping[str, Any]) -> None:
        super().__init__()
        self.method = settings["quant_method"]
        self._source = source
        self._settings = settings
        self._schemes = [group.get("weights") or {} for group in (settings.get("config_groups") or {}).values()]
        for name in source:
            if name.endswith((".act.scales", "_global_scale")):
                raise StartupError(f"the checkpoint is quantized in a way that is not supported: it has {name}")
            if self.method == "mxfp4" and name.endswith(_MXFP4_SUFFIXES):
                stacked = name.rpartition("_")[0]
                self._entries[stacked] = f"{stacked}_blocks"
            elif name.endswith(_CODE_SUFFIXES):
                module = name.rpartition(".")[0]
                self._entries[f"{module}.weight"] = name
            elif not name.endswith(_COMPANION_SUFFIXES):
                self._entries[name] = name

    def close(self) -> None:
        super().close()
        self._source.close()

    @property
    def has_fp8_codes(self) -> bool:
        return any(self.fp8_codes(name) for name in self if name.endswith(".weight"))

    def fp8_codes(self, name: str) -> tuple[torch.Tensor, torch.Tensor] | None:
        """Returns the codes and a scale for each output, if the matrix is stored as the FP8 kernels take it."""
        module = name.removesuffix(".weight")
        if f"{module}.weight_scale" not in self._source or f"{module}.weight_zero_point" in self._source:
            return None
        codes = self._source.stored(self._entries[name])
        scales = self._source.stored(f"{module}.weight_scale")
        if codes.dtype != FP8 or tuple(scales.shape) not in ((), (1,), (1, 1), (len(codes), 1)):
            return None
        return codes, scales.flatten().float().expand(len(codes))

    def _load(self, name: str) -> torch.Tensor:
        stored = self._entries[name]
        module = name.removesuffix(".weight")
        codes = self._source.stored(stored)
        try:
            if stored.endswith(".qweight"):
                matrix = (
                    self._dequantize_awq(module, codes)
                    if self.method == "awq"
                    else self._dequantize_gptq(module, codes)
                )
                return matrix.T
            if stored == f"{name}_blocks":
                return _dequantize_mxfp4(codes, self._source.stored(f"{name}_scales"))
            if stored.endswith(".weight_packed"):
                return self._dequantize_packed(module, codes)
            if codes.dtype in (FP8, torch.int8):
                return self._apply_scales(module, codes, self._optional(f"{module}.weight_zero_point"))
        except (ValueError, RuntimeError, IndexError, KeyError, TypeError) as error:
            raise StartupError(f"cannot read the quantized tensor {stored}: {first_line(error)}") from None
        if any(module + suffix in self._source for suffix in _SCALE_SUFFIXES):
            raise StartupError(f"the tensor {name} has scales, but is stored as {codes.dtype}, which is not supported")
        return codes

    def _optional(self, name: str) -> torch.Tensor | None:
        return self._source.stored(name) if name in self._source else None

    def _dequantize_groups(self, module: str, codes: torch.Tensor, zeros: torch.Tensor) -> torch.Tensor:
        """Dequantizes codes whose inputs share scales in groups. Codes and result have the shape [inputs, outputs]."""
        size = self._settings.get("group_size", 128)
        scales = self._source.stored(f"{module}.scales").float()
        groups = self._optional(f"{module}.g_idx")
        if groups is None:
            groups = torch.arange(len(codes)) // (size if size > 0 else len(codes))
        groups = groups.long()
        if scales.shape != zeros.shape or len(scales) != groups.max() + 1:
            raise ValueError(f"its scales of shape {list(scales.shape)} do not fit group_size {size}")
        return (codes - zeros[groups]) * scales[groups]

    def _dequantize_awq(self, module: str, words: torch.Tensor) -> torch.Tensor:
        codes = _unpack_awq(words)
        zeros = _unpack_awq(self._source.stored(f"{module}.qzeros"))
        return self._dequantize_groups(module, codes, zeros)

    def _dequantize_gptq(self, module: str, words: torch.Tensor) -> torch.Tensor:
        bits = self._settings["bits"]
        version = self._settings.get("checkpoint_format") or self._settings.get("format")
        # The first version stores each zero point less one.
        offset = 0 if str(version).lower() == "gptq_v2" else 1
        zeros = (_unpack(self._source.stored(f"{module}.qzeros"), bits) + offset) % 2**bits
        return self._dequantize_groups(module, _unpack(words.T, bits).T, zeros)

    def _dequantize_packed(self, module: str, words: torch.Tensor) -> torch.Tensor:
        outputs, inputs = self._source.stored(f"{module}.weight_shape").tolist()
        widths = {scheme["num_bits"] for scheme in self._schemes if scheme.get("type") == "int"}
        bits = _only_candidate({bits for bits in widths if -(-inputs * bits // 32) == words.shape[1]}, "number of bits")
        zeros = self._optional(f"{module}.weight_zero_point")
        if zeros is not None and zeros.dtype == torch.int32:
            zeros = _unpack(zeros.T, bits).T[:outputs] - 2 ** (bits - 1)
        return self._apply_scales(module, _unpack(words, bits)[:, :inputs] - 2 ** (bits - 1), zeros)

    def _apply_scales(self, module: str, codes: torch.Tensor, zeros: torch.Tensor | None) -> torch.Tensor:
        """A scale covers the matrix, an output, a group of its inputs, or a block."""
        names = [module + suffix for suffix in _SCALE_SUFFIXES]
        scales = self._source.stored(next((name for name in names if name in self._source), names[0]))
        order = self._optional(f"{module}.weight_g_idx")
        if codes.ndim != 2 or not scales.is_floating_point():
            raise ValueError(f"it has {codes.ndim} dimensions and scales in {scales.dtype}")
        shape = tuple(scales.shape) if scales.ndim == 2 else (scales.numel(), 1)
        rows = self._scale_indices(0, codes.shape[0], shape[0])
        columns = self._scale_indices(1, codes.shape[1], shape[1])
        if order is not None and not (order < 0).any():
            columns = order.long()

        def spread(values: torch.Tensor) -> torch.Tensor:
            return values.float().reshape(shape)[rows][:, columns]

        return (codes.float() - (0 if zeros is None else spread(zeros))) * spread(scales)

    def _scale_indices(self, axis: int, length: int, count: int) -> torch.Tensor:
        """Returns for each index along an axis which of the `count` scales covers it."""
        if count in (1, length):
            return torch.arange(length) % count
        blocks = [self._settings.get("weight_block_size"), *(scheme.get("block_structure") for scheme in self._schemes)]
        sizes = [block[axis] for block in blocks if block]
        if axis == 1:
            sizes += [scheme.get("group_size") for scheme in self._schemes]
        fitting = {size for size in sizes if size and -(-length // size) == count}
        return torch.arange(length) // _only_candidate(fitting, "groups")
