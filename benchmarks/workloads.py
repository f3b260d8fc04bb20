"""The requests that benchmarks send. Lengths are the same in every repeat, and token ids never are."""

import random
from dataclasses import dataclass

MODEL, VOCABULARY = "HuggingFaceTB/SmolLM2-135M-Instruct", 49152
_FIRST_PLAIN_ID = 1000  # above the special tokens of the models measured

Requests = list[tuple[list[int], int]]
"""Each is a prompt, and the number of tokens to generate."""


@dataclass(frozen=True)
class Workload:
    requests: int
    inputs: tuple[int, int]
    outputs: tuple[int, int]
    shared: int = 0
    """Tokens that precede every prompt."""
    temperature: float = 0.0

    def draw(self, vocabulary: int, seed: int) -> Requests:
        lengths, ids = random.Random(0), random.Random(f"{self} {seed}")
        plain_ids = range(min(_FIRST_PLAIN_ID, vocabulary // 2), vocabulary)
        prefix = ids.choices(plain_ids, k=self.shared)
        sizes = [(lengths.randint(*self.inputs), lengths.randint(*self.outputs)) for _ in range(self.requests)]
        return [(prefix + ids.choices(plain_ids, k=inputs), outputs) for inputs, outputs in sizes]


CPU_WORKLOADS = {
    "single": Workload(1, (128, 128), (128, 128)),
    "batch": Workload(32, (64, 256), (32, 128)),
    "prefix": Workload(32, (32, 32), (32, 32), shared=512),
    "long": Workload(2, (2000, 2000), (64, 64)),
}
