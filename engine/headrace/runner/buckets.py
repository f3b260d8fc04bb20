"""The few shapes that steps are padded to, so that each can be replayed from a CUDA graph."""

import bisect
import itertools

from headrace_kernels.batch import BatchLimits, StepShape

_DECODE_SIZES = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, 1025, 64))
# From 128 tokens on, these follow the height of a product's tile, within which padding costs little.
_MIXED_SIZES = (8, 16, 32, *range(64, 512, 64), *range(512, 4096, 128), *range(4096, 8193, 256))


class Buckets:
    """The shapes for which graphs are captured. Without limits, there are none, and no step is padded.

    The layers and the LM head have graphs of their own, so tokens and outputs are padded apart.
    """

    def __init__(self, limits: BatchLimits | None = None) -> None:
        self._decode_sizes: list[int] = []
        self._token_sizes: list[int] = []
        self._output_sizes: list[int] = []
        if limits is not None:
            # The batch's last row is kept for padding.
            self._decode_sizes = _sizes_up_to(_DECODE_SIZES, min(limits.rows - 1, limits.tokens))
            self._token_sizes = _sizes_up_to(_MIXED_SIZES, limits.tokens)
            self._output_sizes = [0, *_sizes_up_to(_DECODE_SIZES, min(limits.outputs, limits.tokens))]

    def captured_shapes(self) -> list[StepShape]:
        """Returns shapes that cover every size. The largest come first, so that the rest fit in their memory."""
        smallest = self._token_sizes[0] if self._token_sizes else 0
        sizes = itertools.zip_longest(reversed(self._token_sizes), reversed(self._output_sizes))
        mixed = [mixed_shape(tokens or smallest, outputs or 0) for tokens, outputs in sizes]
        return mixed + [StepShape(size, size, size) for size in reversed(self._decode_sizes)]

    def decode_size(self, num_sequences: int) -> int:
        """Returns the batch size that a step of plain decodes is padded to."""
        return _round_up(num_sequences, self._decode_sizes)

    def mixed_shape(self, tokens: int, outputs: int) -> StepShape | None:
        """Returns the smallest shape that holds a step with a prefill or a draft, or None if there are no graphs."""
        if not self._token_sizes:
            return None
        return mixed_shape(_round_up(tokens, self._token_sizes), _round_up(outputs, self._output_sizes))


def _round_up(count: int, sizes: list[int]) -> int:
    """A count above all sizes stays as it is."""
    index = bisect.bisect_left(sizes, count)
    return sizes[index] if index < len(sizes) else count


def mixed_shape(tokens: int, outputs: int) -> StepShape:
    """Returns a shape with fewer spans than tokens, by which kernels know a prefill. A single token is a decode."""
    return StepShape(tokens, max(tokens - 1, 1), outputs)


def warm_up_shapes(limits: BatchLimits) -> list[StepShape]:
    """Kernels change their tiles only at powers of two, so these shapes compile all that any step can need."""
    powers = tuple(2**power for power in range(limits.tokens.bit_length() + 1))
    return [mixed_shape(tokens, min(tokens, limits.outputs)) for tokens in _sizes_up_to(powers, limits.tokens)]


def _sizes_up_to(sizes: tuple[int, ...], largest: int) -> list[int]:
    return [size for size in sizes if size < largest] + [min(largest, sizes[-1])]
