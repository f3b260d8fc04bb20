"""Random adapters that PEFT writes, its answers with them, and the same as TensorRT-LLM's tensors."""

import json
import re

import numpy as np
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

MODULE_IDS = {"q_proj": 1, "k_proj": 2, "v_proj": 3, "o_proj": 4, "gate_proj": 5, "down_proj": 6, "up_proj": 7}


def write_adapter(
    folder, model, seed=0, kind=AutoModelForCausalLM, dtype=torch.float32, spread=0.05, vocab_size=None, **settings
):
    """With `vocab_size`, the model's embedding and head are resized before the adapter is made."""
    torch.manual_seed(seed)
    config = LoraConfig(**{"r": 8, "lora_alpha": 32, "target_modules": "all-linear"} | settings)
    adapted = get_peft_model(resized(model, kind, vocab_size), config)
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name or "lora_embedding" in name:
            parameter.data.normal_(std=spread)
        elif parameter.requires_grad and "lora_A" not in name:
            parameter.data *= 1 + 0.2 * torch.randn_like(parameter)
    adapted.save_pretrained(folder)
    path = folder / "adapter_model.safetensors"
    save_file({name: tensor.to(dtype, copy=True) for name, tensor in load_file(path).items()}, path)
    return folder


def resized(model, kind, vocab_size):
    network = kind.from_pretrained(model, dtype=torch.float32)
    if vocab_size:
        network.resize_token_embeddings(vocab_size, mean_resizing=False)
    return network


def with_adapter(model, folder, kind=AutoModelForCausalLM, vocab_size=None):
    return PeftModel.from_pretrained(resized(model, kind, vocab_size), folder).eval()


@torch.no_grad()
def adapted_logits(model, folder, prompt, answer, vocab_size=None):
    return with_adapter(model, folder, vocab_size=vocab_size)(torch.tensor([prompt + answer])).logits[
        0, len(prompt) - 1 : -1
    ]


def as_tensors(folder, module_ids=MODULE_IDS):
    settings, stored = (
        json.loads((folder / "adapter_config.json").read_text()),
        load_file(folder / "adapter_model.safetensors"),
    )
    rows, config = [], []
    for name in (name for name in stored if "lora_A" in name):
        layer, module = re.search(r"\.(\d+)\..*?(\w+)\.lora_A", name).groups()
        up = stored[name.replace("lora_A", "lora_B")].float() * settings["lora_alpha"] / settings["r"]
        up = up.roll(len(up) // 2, 0) if module == "gate_up_proj" else up
        rows.append(np.concatenate([stored[name].float().flatten(), up.flatten()]))
        config.append([module_ids[module], int(layer), settings["r"]])
    width = max(map(len, rows))
    return {"lora_weights": np.stack([np.pad(row, (0, width - len(row))) for row in rows]), "lora_config": config}
