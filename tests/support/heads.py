"""Tiny random draft heads, and what plain PyTorch says that they guess."""

import copy
import json

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.nn import functional
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, apply_rotary_pos_emb

from support.shrinking import scramble

_QWEN_NAMES = ("mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm")
_DEEPSEEK_NAMES = ("eh_proj", "enorm", "hnorm", "shared_head.norm")


def _load(folder, kind=transformers.AutoModelForCausalLM):
    return kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


class Mtp:
    """Adds an MTP head to a checkpoint whose last layer attends. Its layer is transformers' own, with new weights."""

    @torch.no_grad()
    def __init__(self, folder):
        self.model = model = _load(folder)
        inner = model.model
        size = model.config.hidden_size
        last = len(inner.layers) - 1
        self.layer = scramble(copy.deepcopy(inner.layers[last]), seed=5)
        self.norms = [scramble(copy.deepcopy(inner.norm), seed) for seed in range(3)]
        self.projection = 0.15 * torch.randn(size, 2 * size)

        # transformers stores experts in another layout than it holds them in, so it saves the layer.
        twin = copy.deepcopy(model)
        twin.model.layers[last] = self.layer
        twin.save_pretrained(folder / "twin")
        is_qwen = model.config.model_type.startswith("qwen")
        prefix = "mtp.layers.0." if is_qwen else f"model.layers.{last + 1}."
        stored = load_file(folder / "twin/model.safetensors")
        head = {
            prefix + name.partition(f"layers.{last}.")[2]: one
            for name, one in stored.items()
            if f"layers.{last}." in name
        }
        names = _QWEN_NAMES if is_qwen else [prefix + name for name in _DEEPSEEK_NAMES]
        weights = [self.projection, *(norm.weight.data for norm in self.norms)]
        head |= {f"{name}.weight": weight for name, weight in zip(names, weights, strict=True)}
        save_file(load_file(folder / "model.safetensors") | head, folder / "model.safetensors", {"format": "pt"})

    def states(self, token_ids):
        return self.model.model(torch.tensor([token_ids])).last_hidden_state[0]

    def step(self, states, next_ids):
        """Returns the logits and the next hidden state at the last position."""
        inner = self.model.model
        embedding_norm, hidden_norm, final_norm = self.norms
        joined = torch.cat([embedding_norm(inner.embed_tokens(torch.tensor(next_ids))), hidden_norm(states)], dim=1)
        x = functional.linear(joined, self.projection)[None]
        positions = torch.arange(len(next_ids))[None]
        has_axes = "qwen3_5" in self.model.config.model_type
        rotation = inner.rotary_emb(x, positions.expand(3, 1, -1) if has_axes else positions)
        mask = torch.full((len(next_ids), len(next_ids)), -torch.inf).triu(1)[None, None]
        out = self.layer(x, attention_mask=mask, position_embeddings=rotation, position_ids=positions)
        state = final_norm((out[0] if isinstance(out, tuple) else out)[0, -1])
        return self.model.lm_head(state), state


class Eagle3:
    """Writes an EAGLE-3 head for a model, which drafts only some of its tokens, with other heads than the model's."""

    @torch.no_grad()
    def __init__(
        self, target, folder, layout="authors", token_ids=None, kind=transformers.AutoModelForCausalLM, **changes
    ):
        self.model = _load(target, kind)
        own = self.model.config.get_text_config()
        size = own.hidden_size
        num_layers = own.num_hidden_layers
        layer = {"model_type": "llama", "hidden_size": size, "intermediate_size": 40, "vocab_size": own.vocab_size}
        layer |= {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 16}
        layer |= {"rope_theta": 50.0, "rms_norm_eps": 1e-5, "max_position_embeddings": 32}
        self.config = transformers.LlamaConfig(**layer)
        self.token_ids = torch.tensor(token_ids or range(3, min(own.vocab_size, 400), 2))
        self.norms_residual = layout == "speculators"
        self.taps = (2, num_layers // 2, max(num_layers - 3, 0)) if layout == "authors" else (0, 1, num_layers)
        shapes = {
            "self_attn.q_proj": (64, 2 * size),
            "self_attn.k_proj": (16, 2 * size),
            "self_attn.v_proj": (16, 2 * size),
        }
        shapes |= {"self_attn.o_proj": (size, 64), "mlp.gate_proj": (40, size), "mlp.up_proj": (40, size)}
        shapes |= {"mlp.down_proj": (size, 40)}
        shapes |= dict.fromkeys(("hidden_norm", "input_layernorm", "post_attention_layernorm"), (size,))
        outside = {"fc": (size, 3 * size), "norm": (size,), "lm_head": (len(self.token_ids), size)}
        if layout == "speculators":
            outside["embed_tokens"] = own.vocab_size, size
        torch.manual_seed(3)
        self.weights = {
            name: (len(shape) == 1) + 0.15 * torch.randn(shape) for name, shape in (shapes | outside).items()
        }
        prefix = "layers.0." if layout == "speculators" else "midlayer."
        stored = {f"{prefix * (name in shapes)}{name}.weight": weight for name, weight in self.weights.items()}
        stored["d2t"] = self.token_ids - torch.arange(len(self.token_ids))
        described = {
            "authors": layer | {"architectures": ["LlamaForCausalLM"]},
            "specforge": layer | {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 0, num_layers - 1]}},
            "speculators": {"speculators_model_type": "eagle3", "transformer_layer_config": layer}
            | {"eagle_aux_hidden_state_layer_ids": self.taps},
        }[layout]
        if layout == "specforge":
            self.taps = (1, 1, num_layers)
        folder.mkdir(exist_ok=True)
        save_file(stored, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(described | {"draft_vocab_size": len(self.token_ids)} | changes))

    def states(self, token_ids):
        inner = self.model.model
        last = []
        with inner.norm.register_forward_pre_hook(lambda _, inputs: last.append(inputs[0])):
            by_layer = [*inner(torch.tensor([token_ids]), output_hidden_states=True).hidden_states[:-1], last[0]]
        return functional.linear(torch.cat([by_layer[tap][0] for tap in self.taps], dim=1), self.weights["fc"])

    def step(self, states, next_ids):
        weights = self.weights

        def norm(name, x):
            return functional.rms_norm(x, x.shape[-1:], weights[name], 1e-5)

        def linear(name, x):
            return functional.linear(x, weights[name])

        table = weights.get("embed_tokens", self.model.model.embed_tokens.weight)
        normed = norm("hidden_norm", states)
        x = torch.cat([norm("input_layernorm", table[next_ids]), normed], dim=1)
        queries, keys, values = (
            linear(f"self_attn.{one}_proj", x).view(1, len(x), -1, 16).transpose(1, 2) for one in "qkv"
        )
        queries, keys = apply_rotary_pos_emb(
            queries, keys, *LlamaRotaryEmbedding(self.config)(x, torch.arange(len(x))[None])
        )
        attended = functional.scaled_dot_product_attention(queries, keys, values, is_causal=True, enable_gqa=True)
        state = (normed if self.norms_residual else states)[-1] + linear(
            "self_attn.o_proj", attended[0, :, -1].flatten()
        )
        x = norm("post_attention_layernorm", state)
        state = state + linear("mlp.down_proj", functional.silu(linear("mlp.gate_proj", x)) * linear("mlp.up_proj", x))
        logits = torch.full((self.config.vocab_size,), -torch.inf)
        logits[self.token_ids] = linear("lm_head", norm("norm", state))
        return logits, state


@torch.no_grad()
def logits_after(head, token_ids, path):
    """Returns the head's logits for what follows a sequence and these guesses."""
    states = head.states(token_ids[:-1])
    for depth in range(len(path) + 1):
        logits, state = head.step(states, [*token_ids[1:], *path[:depth]])
        states = torch.cat([states, state[None]])
    return logits
