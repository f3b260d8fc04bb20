"""Tiny checkpoints in the layouts of AWQ, GPTQ, FP8 and NVFP4."""

import re
import zlib

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

from support.checkpoints import edit_json, write_tiny

SIZES = {"hidden_size": 96, "intermediate_size": 160}
_EXPERTS = {
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    # transformers renames this family's experts as it stacks them. With over ten, their order is not that of text.
    "phimoe": {"num_local_experts": 11},
}


def linears(model):
    return {name: module for name, module in model.named_modules() if name.endswith("_proj")}


def packed(values, bits, order=None):
    """Along the rows, from a word's low bits up."""
    nibbles = values.numpy().astype(np.uint32).reshape(len(values), -1, 32 // bits)[..., order or slice(None)]
    words = (nibbles << np.arange(0, 32, bits, dtype=np.uint32)).sum(-1, dtype=np.uint32)
    return torch.from_numpy(words.view(np.int32))


def grouped(settings, outputs, inputs, seed):
    """Matrices with the same inputs get the same `seed`, since GPTQ orders the inputs by their activations."""
    bits, groups = settings["bits"], torch.arange(inputs) // 32
    groups = (
        groups[torch.randperm(inputs, generator=torch.Generator().manual_seed(seed))]
        if settings.get("desc_act")
        else groups
    )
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


def in_fp8(settings, outputs, inputs, seed):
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


def in_nvfp4(settings, outputs, inputs, seed):
    codes = torch.randint(16, (outputs, inputs))
    scales = (torch.rand(outputs, inputs // 16) * 400).to(torch.float8_e4m3fn)
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * (1 - codes // 8 * 2)
    stored = {"weight": (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8), "weight_scale": scales}
    stored |= {"weight_scale_2": torch.tensor(2e-4), "input_scale": torch.tensor(1.0)}
    return stored, levels * scales.float().repeat_interleave(16, 1) * 2e-4


def write_quantized(folder, settings, family="llama"):
    """Returns transformers' model with the weights that the codes stand for."""
    write_tiny(folder, family, **SIZES | _EXPERTS.get(family, {}))
    plain = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors = dict(plain)
    quantize = {"fp8": in_fp8, "modelopt": in_nvfp4}.get(settings["quant_method"], grouped)
    for name in [name for name in plain if re.search(r"(_proj|\.w[123])\.weight$", name)]:
        seed = zlib.crc32(re.sub(r"\b(([qkv]|gate|up)_proj|w[13])", "", name).encode())
        stored, plain[name] = quantize(settings, *tensors.pop(name).shape, seed)
        tensors |= {name.removesuffix("weight") + part: tensor.contiguous() for part, tensor in stored.items()}
    config = AutoConfig.from_pretrained(folder, attn_implementation="eager")
    model = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].from_pretrained(None, config=config, state_dict=plain)
    save_file(tensors, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config=settings)
    return model
