"""Medusa's heads, each of which guesses one later token from the model's last hidden state."""

import re
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from headrace.base.errors import StartupError, first_line
from headrace.models.families.spec import DecoderSpec
from headrace.models.heads.interface import HeadPrograms
from headrace.models.layers.network import ForwardPass
from headrace.models.layers.parts import Linear
from headrace.models.layers.recorder import ForwardContext
from headrace_kernels import ops
from headrace_kernels.batch import BatchLimits
from headrace_kernels.interface import Kernels

_NAME = re.compile(r"(?:medusa_heads?\.)?(\d+)\.(\d+)\.(linear\.weight|linear\.bias|weight)")
_OUTPUTS = ops.Rows.OUTPUTS


class MedusaHeads:
    """A `DraftHead` with a pass for each head."""

    taps: tuple[int, ...] = ()
    layer_spec: DecoderSpec | None = None
    digest = ""

    def __init__(self, path: Path, spec: DecoderSpec, kernels: Kernels) -> None:
        self._spec = spec
        self._kernels = kernels
        self._heads: list[list[Linear]] = []
        for *blocks, projection in _read_heads(path, spec):
            pairs = zip(blocks[::2], blocks[1::2], strict=True)
            linears = [Linear(kernels.pack(weight), kernels.vector(bias)) for weight, bias in pairs]
            self._heads.append([*linears, Linear(kernels.pack(projection))])

    def __len__(self) -> int:
        return len(self._heads)

    def buffer_bytes(self, limits: BatchLimits) -> int:
        return 4 * limits.outputs * (2 * self._spec.hidden_size + (1 + len(self)) * self._spec.vocab_size)

    def build(self, context: ForwardContext, forward: ForwardPass) -> HeadPrograms:
        logits = forward.logits
        assert logits is not None
        vocab_size = self._spec.vocab_size
        x = self._kernels.buffer(len(logits), self._spec.hidden_size)
        inner = self._kernels.buffer(len(logits), self._spec.hidden_size)
        own_logits = self._kernels.buffer(len(logits), vocab_size, torch.float32)
        passes = []
        for *blocks, projection in self._heads:
            calls: list[ops.Op] = [ops.Gather(forward.states, x, _OUTPUTS, context.batch.draft_sources)]
            for block in blocks:
                calls += block(x, inner, _OUTPUTS)
                calls.append(ops.Activation(inner, inner, "silu", gated=False, rows=_OUTPUTS))
                calls.append(ops.Multiply(inner[:, None], x[:, None], accumulate=True, rows=_OUTPUTS))
            calls += projection(x, own_logits, _OUTPUTS)
            # The model's logits may go on with the tokens that adapters add.
            calls.append(ops.Multiply(own_logits[:, None], logits[:, None, :vocab_size], rows=_OUTPUTS))
            calls.append(ops.Sample(logits, shift=1))
            passes.append(self._kernels.build(calls, context.batch))
        return HeadPrograms(passes)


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
            name = ".".join(map(str, key))
            if key not in named:
                raise StartupError(f"{path} has no tensor {name}")
            if named[key].shape != shape:
                raise StartupError(
                    f"{path} was made for another model: its tensor {name} has the shape {list(named[key].shape)}, "
                    f"and this model needs {list(shape)}"
                )
        heads.append([named[key] for key in wanted])
    if not heads:
        raise StartupError(f"{path} holds no Medusa heads")
    return heads
