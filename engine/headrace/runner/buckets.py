"""The few shapes that steps are padded to, so that each can be replayed from a CUDA graph."""

import bisect

from headrace.models.families.spec import DecoderSpec
from headrace_kernels.batch import BatchLimits, StepShape

_DECODE_SIZES = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, 1025, 64))
_MIXED_SIZES = (8, 16, 32, *range(64, 512, 64), *range(512, 1024, 128), *range(1024, 4097, 256))
# Each mixed size also has a graph with only this many outputs, which saves most of the work of the head.
_FEW_OUTPUTS = 32
# Once a layer has this many multiplications in a step, an H100 computes them for longer than the host takes to launch
# them. Such a step gains nothing from a graph, and would only pay for its padding.
_GPU_BOUND_MULTIPLICATIONS = 1e11
_ALWAYS_CAPTURED_TOKENS = 512


class Buckets:
    """The shapes for which graphs are captured. Without arguments, there are none, and no step is padded."""

    def __init__(self, limits: BatchLimits | None = None, spec: DecoderSpec | None = None) -> None:
        self.decodes: list[StepShape] = []
        """The shapes of steps in which each sequence decodes one token, in rising order."""
        self.mixed: list[StepShape] = []
        """The shapes of steps with prefill chunks or drafts, in rising order."""
        if limits is None or spec is None:
            return
        # The batch's last row is kept for padding.
        for size in _sizes_up_to(_DECODE_SIZES, min(limits.rows - 1, limits.tokens)):
            self.decodes.append(StepShape(size, size, size))
        gpu_bound_tokens = max(
            _GPU_BOUND_MULTIPLICATIONS * spec.num_layers / spec.num_parameters, _ALWAYS_CAPTURED_TOKENS
        )
        sizes = tuple(size for size in _MIXED_SIZES if size <= gpu_bound_tokens)
        for tokens in _sizes_up_to(sizes, limits.tokens):
            max_outputs = min(tokens, limits.outputs)
            for outputs in sorted({min(_FEW_OUTPUTS, max_outputs), max_outputs}):
                self.mixed.append(mixed_shape(tokens, outputs))

    def decode_size(self, num_sequences: int) -> int:
        """Returns the batch size that a step of plain decodes is padded to."""
        index = bisect.bisect_left(self.decodes, (num_sequences,))
        return self.decodes[index].tokens if index < len(self.decodes) else num_sequences

    def mixed_shape(self, tokens: int, outputs: int) -> StepShape | None:
        """Returns the smallest shape that holds a step with a prefill or a draft, or None if no graph is as large."""
        return next((shape for shape in self.mixed if tokens <= shape.tokens and outputs <= shape.outputs), None)


def mixed_shape(tokens: int, outputs: int) -> StepShape:
    """Returns a shape with fewer spans than tokens, by which kernels know a prefill. A single token is a decode."""
    return StepShape(tokens, max(tokens - 1, 1), outputs)


def warm_up_shapes(limits: BatchLimits) -> list[StepShape]:
    """Kernels change their tiles only at powers of two, so these shapes compile all that any step can need."""
    powers = tuple(2**power for power in range(limits.tokens.bit_length() + 1))
    return [mixed_shape(tokens, min(tokens, limits.outputs)) for tokens in _sizes_up_to(powers, limits.tokens)]


def _sizes_up_to(sizes: tuple[int, ...], largest: int) -> list[int]:
    return [size for size in sizes if size < largest] + [min(largest, sizes[-1])]
