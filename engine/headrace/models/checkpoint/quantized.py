"""Reads the quantized matrices of a safetensors checkpoint."""

from collections.abc import Mapping
from typing import Any

import torch

from headrace.base.errors import StartupError, first_line
from headrace.models.checkpoint.weights import Checkpoint
from headrace_kernels.formats import QuantizedMatrix
from headrace_kernels.formats.grouping import grouped
from headrace_kernels.formats.matrix import TABLE_DTYPES, check_finite
from headrace_kernels.formats.rows import unpack_fields
from headrace_kernels.quantization import FP8

_CODE_SUFFIXES = (".qweight", ".weight_packed")
_MXFP4_SUFFIXES = ("_blocks", "_scales")
_SCALE_SUFFIXES = (".weight_scale", ".weight_scale_inv")
# Tensors with these suffixes describe another tensor, and are no weights themselves.
_COMPANION_SUFFIXES = (
    *(*_SCALE_SUFFIXES, ".qzeros", ".scales", ".g_idx", ".weight_zero_point", ".weight_shape", ".weight_g_idx"),
    *(".weight_global_scale", ".weight_scale_2"),
    # These belong to activations and the KV cache, which Headrace does not quantize by them.
    *(".input_scale", ".input_zero_point", ".activation_scale", ".q_scale", ".k_scale", ".v_scale", ".kv_scale"),
    ".input_global_scale",
)
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # For each of a word's eight outputs, this is the nibble that holds it.
_MX_GROUP = 32
_NV_GROUP = 16

_Tables = dict[str, tuple[torch.Tensor, torch.Tensor]]
"""For each table, this has its values with a row for each output, and the entry of each input."""


def _unpack(words: torch.Tensor, bits: int) -> torch.Tensor:
    """Each int32 of a row becomes several uint8, from its low bits up."""
    if words.dtype != torch.int32 or bits not in (2, 4, 8):
        raise ValueError(f"{bits} bits in {words.dtype} are not supported")
    return unpack_fields(words.flatten().view(torch.uint8), bits).view(len(words), -1)


def _unpack_awq(words: torch.Tensor) -> torch.Tensor:
    return _unpack(words, 4).unflatten(1, (-1, 8))[..., _AWQ_ORDER].flatten(1)


def _as_scales(stored: torch.Tensor) -> torch.Tensor:
    """Returns scales in a dtype that the kernels read, and that holds them exactly. A byte is a power of two."""
    scales = stored.view(torch.float8_e8m0fnu) if stored.dtype == torch.uint8 else stored
    if not scales.is_floating_point():
        raise ValueError(f"it has scales in {scales.dtype}")
    return scales if scales.dtype in TABLE_DTYPES else scales.bfloat16()


def _with_zero_points(tables: _Tables, zero_points: torch.Tensor) -> _Tables:
    """The zero points count from the middle of the codes' range. A symmetric format needs no table of them."""
    scales, entries = tables["scales"]
    if not zero_points.float().any():
        return tables
    if zero_points.shape != scales.shape or zero_points.is_floating_point():
        raise ValueError(f"its zero points in {zero_points.dtype} of shape {list(zero_points.shape)} do not fit it")
    return tables | {"zero_points": (zero_points.to(torch.int8), entries)}


def _only_candidate(candidates: set[int], what: str) -> int:
    if len(candidates) != 1:
        raise ValueError(f"quantization_config does not tell its {what}")
    return candidates.pop()


class QuantizedWeights(Checkpoint):
    """Presents each quantized matrix as codes or in floating point, under the name that it would have unquantized."""

    def __init__(self, source: Checkpoint, settings: Mapping[str, Any]) -> None:
        super().__init__()
        self.method = settings["quant_method"]
        self._source = source
        self._settings = settings
        self._schemes = [group.get("weights") or {} for group in (settings.get("config_groups") or {}).values()]
        for name in source:
            if name.endswith((".act.scales", ".pre_quant_scale")):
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
        matrix = self.quantized(name)
        stored = self._source.stored(self._entries[name])
        if matrix is None:
            return stored
        if self._entries[name] == f"{name}_blocks":
            # bfloat16 holds every MXFP4 value exactly.
            return matrix.dequantize().bfloat16().unflatten(0, (len(stored), -1)).mT.contiguous()
        return matrix.dequantize()

    def quantized(self, name: str) -> QuantizedMatrix | None:
        stored = self._entries[name]
        module = name.removesuffix(".weight")
        codes = self._source.stored(stored)
        has_scales = any(module + suffix in self._source for suffix in _SCALE_SUFFIXES)
        try:
            if stored.endswith(".qweight"):
                matrix = self._read_awq(module, codes) if self.method == "awq" else self._read_gptq(module, codes)
            elif stored == f"{name}_blocks":
                matrix = self._read_mxfp4_stack(name, codes)
            elif codes.dtype == torch.uint8 and (has_scales or stored != name):
                matrix = self._read_fp4(module, codes)
            elif stored.endswith(".weight_packed"):
                matrix = self._read_packed(module, codes)
            elif codes.dtype in (FP8, torch.int8):
                matrix = self._read_bytes(module, codes)
            elif has_scales:
                raise ValueError(f"it has scales, but is stored as {codes.dtype}, which is not supported")
            else:
                return None
            check_finite(matrix)
        except (ValueError, RuntimeError, IndexError, KeyError, TypeError) as error:
            raise StartupError(f"cannot read the quantized tensor {stored}: {first_line(error)}") from None
        return matrix

    def _optional(self, name: str) -> torch.Tensor | None:
        return self._source.stored(name) if name in self._source else None

    def _read_groups(self, module: str, codes: torch.Tensor, bits: int, zeros: torch.Tensor) -> QuantizedMatrix:
        """Takes codes of the shape [outputs, inputs], and zero points of the shape [groups, outputs]."""
        size = self._settings.get("group_size", 128)
        num_inputs = codes.shape[1]
        scales = _as_scales(self._source.stored(f"{module}.scales"))
        groups = self._optional(f"{module}.g_idx")
        groups = torch.arange(num_inputs) // (size if size > 0 else num_inputs) if groups is None else groups.long()
        if groups.shape != (num_inputs,) or groups.min() < 0:
            raise ValueError(f"its g_idx does not give a group to each of its {num_inputs} inputs")
        if not scales.shape == zeros.shape == (groups.max() + 1, len(codes)):
            raise ValueError(f"its scales of shape {list(scales.shape)} do not fit group_size {size}")
        middle = 2 ** (bits - 1)
        return grouped(codes, bits, _with_zero_points({"scales": (scales.T, groups)}, zeros.T.int() - middle), middle)

    def _read_awq(self, module: str, words: torch.Tensor) -> QuantizedMatrix:
        zeros = _unpack_awq(self._source.stored(f"{module}.qzeros"))
        return self._read_groups(module, _unpack_awq(words).T.contiguous(), 4, zeros)

    def _read_gptq(self, module: str, words: torch.Tensor) -> QuantizedMatrix:
        bits = self._settings["bits"]
        version = self._settings.get("checkpoint_format") or self._settings.get("format")
        # The first version stores each zero point less one.
        offset = 0 if str(version).lower() == "gptq_v2" else 1
        zeros = (_unpack(self._source.stored(f"{module}.qzeros"), bits).int() + offset) % 2**bits
        return self._read_groups(module, _unpack(words.T, bits), bits, zeros)

    def _read_mxfp4_stack(self, name: str, blocks: torch.Tensor) -> QuantizedMatrix:
        scales = self._source.stored(f"{name}_scales")
        if blocks.dtype != torch.uint8 or scales.dtype != torch.uint8 or blocks.shape != (*scales.shape, 16):
            raise ValueError("MXFP4 needs 16 bytes of codes for each byte of scales")
        codes = unpack_fields(blocks, 4).flatten(0, 1).flatten(1)
        table = _as_scales(scales).flatten(0, 1), torch.arange(codes.shape[1]) // _MX_GROUP
        return grouped(codes, 4, {"scales": table}, kind="fp4")

    def _read_fp4(self, module: str, pairs: torch.Tensor) -> QuantizedMatrix:
        """NVFP4 has FP8 scales, and a factor for the matrix. compressed-tensors stores that factor's reciprocal."""
        codes = unpack_fields(pairs, 4).flatten(1)
        scales = self._source.stored(f"{module}.weight_scale")
        is_mx = scales.dtype in (torch.uint8, torch.float8_e8m0fnu)
        group = _MX_GROUP if is_mx else _NV_GROUP
        inputs = torch.arange(codes.shape[1])
        if scales.shape != (len(codes), -(-len(inputs) // group)):
            raise ValueError(f"its scales of shape {list(scales.shape)} do not fit groups of {group}")
        tables = {"scales": (_as_scales(scales), inputs // group)}
        if not is_mx:
            factor = self._optional(f"{module}.weight_scale_2")
            factor = 1 / self._source.stored(f"{module}.weight_global_scale") if factor is None else factor
            tables["block_scales"] = factor.float().reshape(1, 1).expand(len(codes), 1), inputs * 0
        return grouped(codes, 4, tables, kind="fp4")

    def _read_packed(self, module: str, words: torch.Tensor) -> QuantizedMatrix:
        outputs, inputs = self._source.stored(f"{module}.weight_shape").tolist()
        widths = {scheme["num_bits"] for scheme in self._schemes if scheme.get("type") == "int"}
        bits = _only_candidate({bits for bits in widths if -(-inputs * bits // 32) == words.shape[1]}, "number of bits")
        middle = 2 ** (bits - 1)
        zeros = self._optional(f"{module}.weight_zero_point")
        if zeros is not None and zeros.dtype == torch.int32:
            zeros = _unpack(zeros.T, bits).T[:outputs].int() - middle
        codes = _unpack(words, bits)[:, :inputs]
        return grouped(codes, bits, self._tables(module, codes, zeros), middle)

    def _read_bytes(self, module: str, codes: torch.Tensor) -> QuantizedMatrix:
        tables = self._tables(module, codes, self._optional(f"{module}.weight_zero_point"))
        if codes.dtype == FP8:
            return grouped(codes.view(torch.uint8), 8, tables, kind="fp8")
        return grouped(codes.view(torch.uint8) ^ 128, 8, tables, 128)

    def _tables(self, module: str, codes: torch.Tensor, zeros: torch.Tensor | None) -> _Tables:
        """A scale covers the matrix, an output, a group of its inputs, or a block."""
        names = [module + suffix for suffix in _SCALE_SUFFIXES]
        scales = _as_scales(self._source.stored(next((name for name in names if name in self._source), names[0])))
        order = self._optional(f"{module}.weight_g_idx")
        if codes.ndim != 2:
            raise ValueError(f"it has {codes.ndim} dimensions")
        shape = tuple(scales.shape) if scales.ndim == 2 else (scales.numel(), 1)
        rows = self._scale_indices(0, codes.shape[0], shape[0])
        columns = self._scale_indices(1, codes.shape[1], shape[1])
        if order is not None and not (order < 0).any():
            columns = order.long().view(codes.shape[1])
        tables = {"scales": (scales.reshape(shape)[rows], columns)}
        return tables if zeros is None else _with_zero_points(tables, zeros.reshape(shape)[rows])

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
