"""Medusa: extra heads guess several tokens ahead from the last hidden state, and a tree holds their best guesses."""

import re
from collections import abc
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch.nn import functional

from headrace.base.errors import StartupError, first_line
from headrace.models.families.spec import DecoderSpec
from headrace.scheduling.state import Sequence
from headrace.speculation.proposer import Branches, Proposer

_NAME = re.compile(r"(?:medusa_heads?\.)?(\d+)\.(\d+)\.(linear\.weight|linear\.bias|weight)")
_DEFAULT_CHOICES = [[0], [0, 0], [1], [0, 1], [0, 0, 0], [2], [1, 0], [0, 2], [0, 0, 1], [3], [0, 1, 0]]


class MedusaProposer(Proposer):
    reads_hidden_states = True

    def __init__(
        self,
        path: Path,
        choices: abc.Sequence[abc.Sequence[int]],
        spec: DecoderSpec,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        """Each choice is a path through the heads. It says which of each head's guesses to take, counting from 0."""
        self._device = device
        self._dtype = dtype
        heads = _read_heads(path, spec)
        choices = choices or [choice for choice in _DEFAULT_CHOICES if len(choice) <= len(heads)]
        depth = max(map(len, choices))
        self._width = max(map(max, choices)) + 1
        if depth > len(heads) or self._width > spec.vocab_size:
            raise StartupError(
                f"medusa_choices is {depth} deep and {self._width} wide, but {path} has {len(heads)} heads"
            )
        # The longest path of best guesses comes first, since it is the likeliest branch.
        self._choices = sorted(choices, key=lambda choice: (any(choice), 0 if any(choice) else -len(choice)))
        self._heads = [[tensor.to(device, dtype) for tensor in head] for head in heads[:depth]]

    @torch.no_grad()
    def propose(self, sequence: Sequence, max_tokens: int) -> Branches:
        if sequence.draft_result is None or sequence.draft_result.hidden_state is None:
            return []
        on_gpu = self._device.type == "cuda"
        state = torch.from_numpy(sequence.draft_result.hidden_state)
        state = (state.pin_memory() if on_gpu else state).to(self._device, non_blocking=True).to(self._dtype)
        guesses = []
        for *blocks, projection in self._heads:
            x = state
            for weight, bias in zip(blocks[::2], blocks[1::2], strict=True):
                x = x + functional.silu(functional.linear(x, weight, bias))
            guesses.append(functional.linear(x, projection).topk(self._width).indices)
        on_host = torch.stack(guesses).to("cpu", non_blocking=True)
        if on_gpu:
            torch.cuda.current_stream(self._device).record_event().synchronize()
        best = on_host.tolist()
        return [[best[head][rank] for head, rank in enumerate(choice)] for choice in self._choices]


def _read_heads(path: Path, spec: DecoderSpec) -> list[list[torch.Tensor]]:
    """Returns each head as the weights and biases of its residual blocks, followed by its projection."""
    try:
        stored = load_file(path)
    except (SafetensorError, OSError) as error:
        raise StartupError(f"cannot read {path}: {first_line(error)}") from None
    named = {}
    for name, tensor in stored.items():
        if match := _NAME.fullmatch(name):
            named[int(match[1]), int(match[2]), match[3]] = tensor
    heads: list[list[torch.Tensor]] = []
    for head in sorted({head for head, _, _ in named}):
        blocks = max(block for owner, block, _ in named if owner == head)
        shapes = {"linear.weight": (spec.hidden_size, spec.hidden_size), "linear.bias": (spec.hidden_size,)}
        wanted = {(head, block, part): shape for block in range(blocks) for part, shape in shapes.items()}
        wanted[head, blocks, "weight"] = spec.vocab_size, spec.hidden_size
        for key, shape in wanted.items():
            if key not in named or named[key].shape != shape:
                raise StartupError(f"{path} has no tensor {'.'.join(map(str, key))} of the shape {list(shape)}")
        heads.append([named[key] for key in wanted])
    if not heads:
        raise StartupError(f"{path} holds no Medusa heads")
    return heads
