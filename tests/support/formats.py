"""Tiny checkpoints in the layouts of AWQ, GPTQ and FP8."""

import copy

import numpy as np
import torch
from safetensors.torch import save_file

from support.checkpoints import edit_json, reference_of, write_tiny

SIZES = {"hidden_size": 96, "intermediate_size": 160}


def linears(model):
    return {name: module for name, module in model.named_modules() if name.endswith("_proj")}


def packed(values, bits, order=None):
    """Along the rows, from a word's low bits up."""
    nibbles = values.numpy().astype(np.uint32).reshape(len(values), -1, 32 // bits)[..., order or slice(None)]
    words = (nibbles << np.arange(0, 32, bits, dtype=np.uint32)).sum(-1, dtype=np.uint32)
    return torch.from_numpy(words.view(np.int32))


def grouped(settings, outputs, inputs):
    bits, groups = settings["bits"], torch.arange(inputs) // 32
    groups = groups[torch.randperm(inputs)] if settings.get("desc_act") else groups
    codes, zeros = torch.randint(2**bits, (inputs, outputs)), torch.randint(1, 2**bits, (inputs // 32, outputs))
    scales = (torch.rand(inputs // 32, outputs) * 0.5 / 2**bits).half()
    if settings["quant_method"] == "awq":
        stored = {
            name: packed(one, 4, [0, 2, 4, 6, 1, 3, 5, 7]) for name, one in (("qweight", codes), ("qzeros", zeros))
        }
    else:
        lowered = zeros - int("checkpoint_format" not in settings)
        stored = {"qweight": packed(codes.T, bits).T, "qzeros": packed(lowered, bits), "g_idx": groups.int()}
    return stored | {"scales": scales}, ((codes - zeros[groups]) * scales[groups].float()).T


def in_fp8(settings, outputs, inputs):
    codes = torch.randn(outputs, inputs).to(torch.float8_e4m3fn)
    if "weight_block_size" not in settings:
        return {
            "weight": codes,
            "weight_scale": torch.tensor(0.2),
            "input_scale": torch.tensor(1.0),
        }, codes.float() * 0.2
    scales = torch.rand(-(-outputs // 64), -(-inputs // 128)) / 3
    return {"weight": codes, "weight_scale_inv": scales}, codes.float() * scales.kron(torch.ones(64, 128))[
        :outputs, :inputs
    ]


def write_quantized(folder, settings, family="llama"):
    model = copy.deepcopy(reference_of(write_tiny(folder, family, **SIZES)))
    tensors, quantize = model.state_dict(), in_fp8 if settings["quant_method"] == "fp8" else grouped
    for name, module in linears(model).items():
        stored, module.weight.data = quantize(settings, *tensors.pop(f"{name}.weight").shape)
        tensors |= {f"{name}.{part}": tensor.contiguous() for part, tensor in stored.items()}
    save_file(tensors, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config=settings)
    return model
