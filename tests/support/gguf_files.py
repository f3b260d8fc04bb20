"""Tiny GGUF files, written with the gguf package."""

import copy
import json

import gguf
import numpy as np
import torch

from support.checkpoints import reference_of, write_chatting, write_tiny

TYPES = gguf.GGMLQuantizationType
# These are the bytes of each type's block at which its float16 factors lie.
_FACTORS = {
    "Q2_K": [80, 82],
    "Q3_K": [108],
    "Q6_K": [208],
    **{name: [0, 2] for name in ("Q4_1", "Q5_1", "Q4_K", "Q5_K")},
}
_LAYER = {"attn_q": "Q4_K", "attn_k": "Q4_K", "attn_v": "Q6_K", "attn_output": "Q5_0", "ffn_gate": "Q4_0"}
MIXED = _LAYER | {"ffn_up": "Q4_0", "ffn_down": "Q3_K", "token_embd": "Q8_0", "output": "Q6_K"}


def random_blocks(kind, outputs, inputs, seed=0):
    """The gguf package cannot quantize to the K-quants, so these are random codes under small factors."""
    random = np.random.default_rng(seed)
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(256, size=(outputs, inputs // block_size, block_bytes), dtype=np.uint8)
    if kind == TYPES.MXFP4:
        blocks[..., 0] = random.integers(118, 123, blocks.shape[:2])
        return blocks.reshape(outputs, -1)
    size = {"Q6_K": 1e-4, "Q4_K": 3e-4}.get(kind.name, 2e-3)
    for start in _FACTORS.get(kind.name, [0]):
        blocks[..., start : start + 2] = random.uniform(-size, size, (*blocks.shape[:2], 1)).astype("f2").view("u1")
    return blocks.reshape(outputs, -1)


def write_gguf(path, types=MIXED, keys=(), tensors=(), max_tensors=0):
    """Writes a Llama with a tokenizer as llama.cpp would, and returns transformers' model with the same weights."""
    source = write_chatting(path.parent / "source")
    vocabulary = json.loads((source / "tokenizer.json").read_text())["model"]["vocab"]
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 8, "initializer_range": 0.05}
    model = copy.deepcopy(reference_of(write_tiny(source, vocab_size=258, **sizes)))
    writer = gguf.GGUFWriter(path, "llama", split_max_tensors=max_tensors)
    writer.add_block_count(2)
    writer.add_context_length(512)
    writer.add_embedding_length(256)
    writer.add_feed_forward_length(512)
    writer.add_head_count(8)
    writer.add_head_count_kv(2)
    writer.add_layer_norm_rms_eps(model.config.rms_norm_eps)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([*sorted(vocabulary, key=vocabulary.get)[:-1], "12", "<|im_start|>", "<|im_end|>"])
    writer.add_token_types([1] * 256 + [3, 3])
    writer.add_token_merges(["1 2"])
    writer.add_eos_token_id(256)
    writer.add_chat_template((source / "chat_template.jinja").read_text())
    for key, value in dict(keys).items():
        writer.kv_data[0][key] = gguf.GGUFValue(value, gguf.GGUFValueType.get_type(value))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    for seed, (name, parameter) in enumerate(model.named_parameters()):
        stored_name = names.get_name(name, try_suffixes=[".weight"])
        kind = TYPES[types.get(stored_name.split(".")[-2], "F32")]
        is_random = kind.name.endswith("_K") or kind.name.startswith("IQ")
        values = parameter.detach().numpy()
        stored = random_blocks(kind, *values.shape, seed) if is_random else gguf.quantize(values, kind)
        parameter.data = torch.from_numpy(gguf.dequantize(stored, kind).copy())
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            stored = stored.reshape(-1, 2, 16, stored.shape[1]).swapaxes(1, 2).reshape(stored.shape)
        writer.add_tensor(stored_name, stored, raw_dtype=kind)
    for name, values in dict(tensors).items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return model
