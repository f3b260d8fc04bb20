"""The published sizes of the models that are measured, and small stand-ins for a run without a GPU."""

from typing import Any

from headrace.models.loading import describe_decoder
from headrace.startup.device import kernel_sizes
from headrace_kernels.trial import Sizes
from workloads import Workload


def _decoder(
    family: str, layers: int, hidden: int, intermediate: int, sizes: tuple[int, int, int, int]
) -> dict[str, Any]:
    names = "num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size"
    return {
        "model_type": family,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "max_position_embeddings": 4096,
        "tie_word_embeddings": hidden < 4096,
        **dict(zip(names, sizes, strict=True)),
    }


TINY = "tiny"
"""The model that takes the place of all others on a simulated GPU."""

CONFIGS = {
    "Llama-3.1-8B": _decoder("llama", 32, 4096, 14336, (32, 8, 128, 128256)),
    "Qwen3-0.6B": _decoder("qwen3", 28, 1024, 3072, (16, 8, 128, 151936)),
    "Qwen2.5-7B": _decoder("qwen2", 28, 3584, 18944, (28, 4, 128, 152064)),
    "SmolLM2-135M": _decoder("llama", 30, 576, 1536, (9, 3, 64, 49152)),
    "Gemma-2-9B": _decoder("gemma2", 42, 3584, 14336, (16, 8, 256, 256000)),
    "Gemma-4-31B": _decoder("gemma4_text", 60, 5376, 21504, (32, 16, 256, 262144))
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 4, "hidden_size_per_layer_input": 0},
    "DeepSeek-V3.2": {"model_type": "deepseek_v32"},
    "MiniLM": {"model_type": "bert", "hidden_size": 384, "num_attention_heads": 12},
    "gpt2": {"model_type": "gpt2"},
    TINY: _decoder("qwen3", 2, 64, 96, (4, 2, 16, 300)),
}

WORKLOADS = {
    "Llama-3.1-8B": {
        "latency": Workload(1, (16, 16), (512, 512)),
        "throughput": Workload(1024, (128, 128), (128, 128)),
    },
    "Qwen3-0.6B": {"small": Workload(256, (100, 1024), (100, 1024), temperature=0.6)},
    TINY: {"dry run": Workload(2, (5, 12), (2, 4), temperature=0.6)},
}


def sizes_of(model: str) -> Sizes:
    """Returns the sizes to check kernels at. Of several shapes of heads it takes the last, Gemma 4's largest."""
    return kernel_sizes(describe_decoder(CONFIGS[model]))[-1]
