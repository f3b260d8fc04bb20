"""Distills a small EAGLE-3 head from a model's own answers, on a CPU, for `decoding.py --head`."""

import argparse
import difflib
import itertools
import json
import statistics
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional
from transformers import AutoModel, AutoTokenizer, LlamaConfig
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRotaryEmbedding, apply_rotary_pos_emb

from decoding import CHATS
from headrace import Executor, ExecutorConfig
from workloads import MODEL

_OPENINGS = """How do|How does|How can I|How are|How many|How should|Why is|Why do|Why are|What is|What are|What makes
    |What happens|What did|Who|Where|When|Which|Can you|Is it|Should I|I need|I have|I want|My|Tell me|Explain|Describe
    |Write a|Write a story|Give me|Suggest|Recommend|Plan|Compare|Create|Help me|Please"""
_PROMPTS_PER_BATCH = 16
_CHATS_PER_STEP = 10
_LEARNING_RATE = 3e-3
_WEIGHT_DECAY = 0.1
_DRAFT_VOCAB_SIZE = 8192
_TEACHER_TEMPERATURE = 0.6
_FEATURE_WEIGHT = 2.0

Chat = tuple[list[int], int]
"""The tokens of a prompt and its answer, and the length of the prompt."""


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
        hidden = self.fc(taps).float()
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


def write_questions(executor: Executor, count: int) -> list[str]:
    """The model writes the user's turn too. A question that resembles one of the benchmark's own is left out."""
    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL)
    template = tokenizer.apply_chat_template([{"role": "user", "content": "@"}], tokenize=False)
    start = template.partition("@")[0]
    openings = [opening.strip() for opening in _OPENINGS.split("|")]
    questions: dict[str, None] = {}
    for seed, opening in enumerate(itertools.cycle(openings)):
        options = {"max_tokens": 20, "temperature": 1.0, "top_k": 200, "stop": ["\n", "?", "."]}
        for completion in executor.generate(
            start + opening, n=_PROMPTS_PER_BATCH, seed=100 * seed, **options
        ).completions:
            question = opening + completion.text + ("?" if completion.stop_reason == "?" else ".")
            if not difflib.get_close_matches(question, CHATS, cutoff=0.7):
                questions[question] = None
        if len(questions) >= count:
            break
    return list(questions)[:count]


def write_chats(count: int) -> list[Chat]:
    with Executor(MODEL, ExecutorConfig(device="cpu", quantization="int8", speculation="none")) as executor:
        chats = [[{"role": "user", "content": question}] for question in write_questions(executor, count)]
        results = executor.generate_many(chats, max_tokens=128, temperature=0.4, seed=0, echo=True)
        return [(result.token_ids, result.num_input_tokens) for result in results]


@torch.no_grad()
def read_states(model: Any, token_ids: list[int], taps: list[int]) -> torch.Tensor:
    """Returns the taps side by side. The last is the state before the final norm."""
    last = []
    with model.norm.register_forward_pre_hook(lambda _, inputs: last.append(inputs[0])):
        by_layer = [*model(torch.tensor([token_ids]), output_hidden_states=True).hidden_states[:-1], *last]
    return torch.cat([by_layer[tap][0] for tap in taps], dim=1).bfloat16()


def chat_loss(
    head: Head, model: Any, lm_head: torch.Tensor, chat: Chat, states: torch.Tensor, scales: torch.Tensor
) -> tuple[torch.Tensor, float]:
    """Returns the loss of both passes on an answer, and how often the first guesses the model's likeliest token."""
    token_ids, prompt_length = chat
    wanted = model.norm(states[prompt_length:, -model.config.hidden_size :])
    teacher = (wanted.to(lm_head.dtype) @ lm_head.T / _TEACHER_TEMPERATURE).float().softmax(1)
    with torch.autocast("cpu", enabled=lm_head.dtype == torch.bfloat16):
        results = head(states[:-1] * scales, model.embed_tokens.weight[token_ids[1:]])
    loss = torch.zeros(())
    for result in reversed(results):
        answer = result[prompt_length - 1 :]
        logits = (answer.to(lm_head.dtype) @ lm_head.T).float()
        distance = 1 - functional.cosine_similarity(answer, wanted).mean()
        loss += functional.cross_entropy(logits, teacher) + _FEATURE_WEIGHT * distance
    return loss, (logits.argmax(1) == teacher.argmax(1)).float().mean().item()


def train(model: Any, lm_head: torch.Tensor, chats: list[Chat], states: list[torch.Tensor], num_epochs: int) -> Head:
    size = model.config.hidden_size
    layer = {"num_hidden_layers": 1, "num_key_value_heads": model.config.num_attention_heads}
    head = Head(LlamaConfig(**model.config.to_dict() | layer), states[0].shape[1] // size)
    head.norm.weight.data.copy_(model.norm.weight)
    # The taps differ in size by orders of magnitude. These scales even that out, and end up in the first matrix.
    tap_scales = states[0][1:].float().unflatten(1, (-1, size)).square().mean(2).median(0).values.rsqrt()
    scales = tap_scales.repeat_interleave(size)
    matrices = [weight for weight in head.parameters() if weight.ndim == 2]
    optimizers = [
        torch.optim.Muon(matrices, _LEARNING_RATE, _WEIGHT_DECAY, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.Adam([weight for weight in head.parameters() if weight.ndim == 1], _LEARNING_RATE),
    ]
    steps = torch.cat([torch.randperm(len(chats)) for _ in range(num_epochs)]).split(_CHATS_PER_STEP)
    agreements = []
    for step, members in enumerate(steps, 1):
        for index in members.tolist():
            loss, agreement = chat_loss(head, model, lm_head, chats[index], states[index].float(), scales)
            torch.autograd.backward(loss)
            agreements.append(agreement)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = _LEARNING_RATE * min(step / 10, 1 - step / len(steps))
            optimizer.step()
            optimizer.zero_grad()
        if step % 100 == 0:
            print(f"Step {step} of {len(steps)}: {statistics.mean(agreements[-300:]):.1%} agree.", flush=True)
    head.fc.weight.data *= scales
    return head


def commonest_tokens(chats: list[Chat], vocab_size: int) -> torch.Tensor:
    """Among the tokens that never occurred, a lower id is likely to be commoner."""
    counts = torch.bincount(torch.tensor([one for token_ids, _ in chats for one in token_ids]), minlength=vocab_size)
    return counts.argsort(descending=True, stable=True)[:_DRAFT_VOCAB_SIZE].sort().values


def save(folder: Path, head: Head, lm_head: torch.Tensor, draft_ids: torch.Tensor, taps: list[int]) -> None:
    weights = {name: weight.bfloat16() for name, weight in (head.state_dict() | {"lm_head.weight": lm_head}).items()}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights | {"d2t": draft_ids - torch.arange(len(draft_ids))}, folder / "model.safetensors")
    described = {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": len(draft_ids)}
    described |= {"eagle_aux_hidden_state_layer_ids": taps, "norm_before_residual": True}
    (folder / "config.json").write_text(json.dumps(head.config.to_dict() | described, default=str))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="Where the head is written")
    parser.add_argument("--prompts", type=int, default=6000)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--bfloat16", action="store_true", help="Multiply in bfloat16, for a CPU that is fast at it")
    arguments = parser.parse_args()
    chats = write_chats(arguments.prompts)
    dtype = torch.bfloat16 if arguments.bfloat16 else torch.float32
    model: Any = AutoModel.from_pretrained(MODEL, dtype=dtype).requires_grad_(False)
    taps = [2, model.config.num_hidden_layers // 2, model.config.num_hidden_layers]
    print(f"Reading the states of {sum(len(token_ids) for token_ids, _ in chats)} tokens.", flush=True)
    states = [read_states(model, token_ids, taps) for token_ids, _ in chats]
    draft_ids = commonest_tokens(chats, model.config.vocab_size)
    lm_head = model.embed_tokens.weight[draft_ids]
    torch.manual_seed(0)
    head = train(model.float(), lm_head, chats, states, arguments.epochs)
    save(arguments.folder, head, lm_head, draft_ids, taps)


if __name__ == "__main__":
    main()
