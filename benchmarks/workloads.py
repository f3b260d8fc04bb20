"""The requests that benchmarks send. Lengths are the same in every repeat, and token ids never are."""

import random
from dataclasses import dataclass

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 49152
# The special tokens of the measured models lie below this id.
_FIRST_PLAIN_ID = 1000

Requests = list[tuple[list[int], int]]
"""Each is a prompt, and the number of tokens to generate."""


@dataclass(frozen=True)
class Workload:
    requests: int
    inputs: tuple[int, int]
    outputs: tuple[int, int]
    shared: int = 0
    """The number of tokens that all prompts begin with."""
    temperature: float = 0.0

    def draw(self, vocabulary: int, seed: int) -> Requests:
        lengths = random.Random(0)
        ids = random.Random(f"{self} {seed}")
        plain_ids = range(min(_FIRST_PLAIN_ID, vocabulary // 2), vocabulary)
        prefix = ids.choices(plain_ids, k=self.shared)
        sizes = [(lengths.randint(*self.inputs), lengths.randint(*self.outputs)) for _ in range(self.requests)]
        return [(prefix + ids.choices(plain_ids, k=inputs), outputs) for inputs, outputs in sizes]


CPU_WORKLOADS = {
    "single": Workload(1, (128, 128), (128, 128)),
    "decode": Workload(1, (1, 1), (64, 64)),
    "batch": Workload(32, (64, 256), (32, 128)),
    "prefix": Workload(32, (32, 32), (32, 32), shared=512),
    "long": Workload(2, (2000, 2000), (64, 64)),
}
