"""Distills a small EAGLE-3 head from a model's own answers, on a CPU, for `decoding.py --head`."""

import argparse
import itertools
import json
import random
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional
from transformers import AutoModel, LlamaConfig
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRotaryEmbedding, apply_rotary_pos_emb

from headrace import Executor, ExecutorConfig
from workloads import MODEL

# None of these questions or topics is among those that `decoding.py` asks.
_QUESTIONS = """Explain {} to a child.|What should I know about {}?|Tell me a story involving {}.|Give me advice on {}.
    |Why do people care about {}?|Describe {} in detail.|How can I get better at understanding {}?|Write a poem on {}.
    |List the pros and cons of {}.|Write an email to a friend about {}.|What causes problems with {}?|Define {}.
    |What is the history of {}?|How does one get started with {}?|Could you summarize {}?|Is {} important, and why?"""
_TOPICS = """gravity volcanoes democracy jazz chess gardening vaccines bridges sleep taxes poetry whales cycling cooking
    friendship deserts computers recycling photography earthquakes yoga museums trains exercise insurance painting bees
    weather robots cities languages meditation farming fashion soccer pianos forests electricity banking pollution
    philosophy travel cameras dinosaurs marketing parenting coffee castles glaciers nutrition journalism airplanes
    memory astronomy libraries hiking cheese dogs statistics theater rivers leadership chemistry anxiety movies
    architecture passwords kindness evolution sailing knitting investing elections medicine algebra cats homework"""
_DRAFT_VOCAB_SIZE = 8192
_TEACHER_TEMPERATURE = 0.6
_FEATURE_WEIGHT = 2.0


class Head(nn.Module):
    """Its modules have the names of the published layout."""

    def __init__(self, config: Any, num_taps: int) -> None:
        super().__init__()
        size = config.hidden_size
        self.config = config
        self.fc = nn.Linear(num_taps * size, size, bias=False)
        self.norm = nn.RMSNorm(size, config.rms_norm_eps)
        norms = ("hidden_norm", "input_layernorm", "post_attention_layernorm")
        self.attention = {f"{name}_proj": nn.Linear(size * (1 + (name != "o")), size, bias=False) for name in "qkvo"}
        self.parts: dict[str, nn.Module] = {name: nn.RMSNorm(size, config.rms_norm_eps) for name in norms}
        self.parts |= {"self_attn": nn.ModuleDict(self.attention), "mlp": LlamaMLP(config)}
        self.midlayer = nn.ModuleDict(self.parts)
        self.rope = LlamaRotaryEmbedding(config)
        # It starts from the last tap, and with attention to its own position, which is how it learns of its token.
        self.fc.weight.data = functional.pad(torch.eye(size), ((num_taps - 1) * size, 0))
        self.attention["q_proj"].weight.data.normal_(std=(2 * size) ** -0.5)
        self.attention["k_proj"].weight.data.copy_(self.attention["q_proj"].weight.data)

    def forward(self, taps: torch.Tensor, embeddings: torch.Tensor) -> list[torch.Tensor]:
        """Returns the final states of two passes. The second starts from the first's, as in a draft."""
        length = len(taps)
        rotation = self.rope(taps, torch.arange(length)[None])
        earlier = torch.ones(length, length, dtype=torch.bool).tril(-1)
        own = torch.eye(length, dtype=torch.bool)
        hidden = self.fc(taps)
        keys: list[torch.Tensor] = []
        values: list[torch.Tensor] = []
        results = []
        for mask in (earlier | own, torch.cat([earlier, own], dim=1)):
            residual = self.parts["hidden_norm"](hidden)
            x = torch.cat([self.parts["input_layernorm"](embeddings), residual], dim=1)
            heads = (self.attention[f"{name}_proj"](x).view(1, length, -1, self.config.head_dim) for name in "qkv")
            query, key, value = (one.transpose(1, 2) for one in heads)
            query, key = apply_rotary_pos_emb(query, key, *rotation)
            keys.append(key)
            values.append(value)
            attended = functional.scaled_dot_product_attention(query, torch.cat(keys, 2), torch.cat(values, 2), mask)
            residual = residual + self.attention["o_proj"](attended[0].transpose(0, 1).flatten(1))
            residual = residual + self.parts["mlp"](self.parts["post_attention_layernorm"](residual))
            results.append(self.norm(residual))
            hidden = residual.roll(1, 0)
        return results


def write_answers(num_prompts: int) -> list[tuple[list[int], int]]:
    """Returns the tokens of each chat, and the length of its prompt."""
    questions = [one.strip().format(topic) for one, topic in itertools.product(_QUESTIONS.split("|"), _TOPICS.split())]
    chats = [[{"role": "user", "content": one}] for one in random.Random(0).sample(questions, num_prompts)]
    with Executor(MODEL, ExecutorConfig(device="cpu", quantization="int8", speculation="none")) as executor:
        results = executor.generate_many(chats, max_tokens=160, temperature=0.4, seed=0, echo=True)
        return [(result.token_ids, result.num_input_tokens) for result in results]


@torch.no_grad()
def read_states(model: Any, token_ids: list[int], taps: list[int]) -> torch.Tensor:
    """Returns the taps side by side. The last is the state before the final norm."""
    last = []
    with model.norm.register_forward_pre_hook(lambda _, inputs: last.append(inputs[0])):
        by_layer = [*model(torch.tensor([token_ids]), output_hidden_states=True).hidden_states[:-1], *last]
    return torch.cat([by_layer[tap][0] for tap in taps], dim=1).bfloat16()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="Where the head is written")
    parser.add_argument("--prompts", type=int, default=1000)
    parser.add_argument("--epochs", type=int, default=4)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    chats = write_answers(arguments.prompts)
    model: Any = AutoModel.from_pretrained(MODEL, dtype=torch.float32).requires_grad_(False)
    size = model.config.hidden_size
    taps = [2, model.config.num_hidden_layers // 2, model.config.num_hidden_layers]
    print(f"Reading the states of {sum(len(token_ids) for token_ids, _ in chats)} tokens.", flush=True)
    states = [read_states(model, token_ids, taps) for token_ids, _ in chats]
    tap_scales = states[0][1:].float().unflatten(1, (-1, size)).square().mean(2).median(0).values.rsqrt()
    scales = tap_scales.repeat_interleave(size)

    # The commonest tokens are drafted. Among those that never occurred, a lower id is likely to be commoner.
    counts = torch.bincount(torch.tensor([one for ids, _ in chats for one in ids]), minlength=model.config.vocab_size)
    draft_ids = counts.argsort(descending=True, stable=True)[:_DRAFT_VOCAB_SIZE].sort().values
    lm_head = model.embed_tokens.weight[draft_ids]
    layer = {"num_hidden_layers": 1, "num_key_value_heads": model.config.num_attention_heads}
    config = LlamaConfig(**model.config.to_dict() | layer)
    head = Head(config, len(taps))
    head.norm.weight.data.copy_(model.norm.weight)
    optimizer = torch.optim.AdamW(head.parameters(), betas=(0.9, 0.95), weight_decay=0.05, fused=True)
    order = [index for _ in range(arguments.epochs) for index in torch.randperm(len(chats)).tolist()]
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, len(order), pct_start=0.05, cycle_momentum=False)
    agreements = []
    for step, index in enumerate(order, 1):
        token_ids, prompt_length = chats[index]
        own_states = states[index].float()
        wanted = model.norm(own_states[prompt_length:, -size:])
        teacher = (wanted @ lm_head.T / _TEACHER_TEMPERATURE).softmax(1)
        loss = torch.zeros(())
        for result in reversed(head(own_states[:-1] * scales, model.embed_tokens.weight[token_ids[1:]])):
            answer = result[prompt_length - 1 :]
            logits = answer @ lm_head.T
            distance = 1 - functional.cosine_similarity(answer, wanted).mean()
            loss += functional.cross_entropy(logits, teacher) + _FEATURE_WEIGHT * distance
        agreements.append((logits.argmax(1) == teacher.argmax(1)).float().mean())
        torch.autograd.backward(loss)
        nn.utils.clip_grad_norm_(head.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % 250 == 0:
            print(f"Step {step} of {len(order)}: {torch.stack(agreements[-250:]).mean():.1%} agree.", flush=True)

    weights = head.state_dict() | {"fc.weight": head.fc.weight.data * scales, "lm_head.weight": lm_head}
    weights = {name: weight.bfloat16() for name, weight in weights.items()}
    arguments.folder.mkdir(parents=True, exist_ok=True)
    save_file(weights | {"d2t": draft_ids - torch.arange(len(draft_ids))}, arguments.folder / "model.safetensors")
    described = {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": len(draft_ids)}
    described |= {"eagle_aux_hidden_state_layer_ids": taps, "norm_before_residual": True}
    (arguments.folder / "config.json").write_text(json.dumps(config.to_dict() | described, default=str))


if __name__ == "__main__":
    main()
