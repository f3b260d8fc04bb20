"""Chooses an engine's device and kernels, and checks them."""

import dataclasses
import logging
import os
import shutil
import sysconfig
from collections.abc import Collection, Sequence
from pathlib import Path

import torch

from headrace.api.config import ExecutorConfig
from headrace.api.layer_configs import STORED_FORMATS
from headrace.base.errors import StartupError
from headrace.base.host import Core, usable_cores
from headrace.models.families.embedding_modules import NgramSpec
from headrace.models.families.gathered_modules import GatheredAttentionSpec, LatentAttentionSpec
from headrace.models.families.modules import AttentionSpec
from headrace.models.families.spec import DecoderSpec
from headrace.models.layers.shard import Shard
from headrace.models.loading import Model
from headrace.runner.model_loader import keeps_fp8
from headrace.startup.adapters import count_lora_slots
from headrace.startup.checks import check_options, check_precision
from headrace_kernels.backends import open_kernels
from headrace_kernels.checks.formats import SAMPLE_FORMATS, checks_of
from headrace_kernels.interface import Kernels
from headrace_kernels.trial import Sizes, StoredAs
from headrace_kernels.verify import mismatch, mismatches

logger = logging.getLogger(__name__)


def resolve_config(config: ExecutorConfig, model: Model, position: int = 0) -> ExecutorConfig:
    """Checks the options against the model, and settles the device and the number of threads.

    `position` says which of the deployment's GPUs this process takes.
    """
    if config.quantization in STORED_FORMATS:
        config = dataclasses.replace(config, quantization="none")
    check_options(config, model)
    if not model.spec.causal:  # Each token attends to the whole input, so no part can be computed apart.
        config = dataclasses.replace(config, chunked_prefill=False, prefix_caching=False, host_cache_bytes=0)
    threads = config.threads or max(usable_cores() // config.local_processes, 1)
    return dataclasses.replace(config, device=_choose_device(config, position), device_ids=(), threads=threads)


def open_device(model: Model, config: ExecutorConfig, cores: Sequence[Core] = ()) -> Kernels:
    """Opens the kernels for a config that `resolve_config` has returned. A GPU's are checked against the reference."""
    device = torch.device(config.device)
    dtype = _choose_dtype(config, model, device)
    backend = _choose_backend(config, device)
    _warn_of_gpu_options(config, device, backend)
    kernels = open_kernels(
        backend, device, dtype, config.threads or 1, config.deterministic, [core.cpus for core in cores]
    )
    try:
        check_precision(config, kernels)
        if device.type == "cuda" and backend == "cuda":
            _check_gpu_kernels(model, config, kernels)
    except BaseException:
        kernels.close()
        raise
    return kernels


def kernel_sizes(spec: DecoderSpec) -> list[Sizes]:
    """Returns the sizes to check the kernels at, one for each shape of heads that the model has."""

    def sizes_of(attention: AttentionSpec) -> Sizes:
        num_heads = attention.num_heads
        if isinstance(attention, LatentAttentionSpec):
            return Sizes(
                spec.hidden_size, num_heads, num_heads, attention.rope_dim, spec.vocab_size, attention.latent_dim
            )
        return Sizes(spec.hidden_size, num_heads, attention.num_kv_heads, attention.head_dim, spec.vocab_size)

    return list(dict.fromkeys(map(sizes_of, spec.attentions)))


def check_kernels(
    kernels: Kernels,
    spec: DecoderSpec,
    trees: bool = False,
    schemes: Collection[str] = (),
    adapters: bool = False,
    formats: Collection[StoredAs] = (),
    has_head: bool = False,
) -> None:
    """Raises if a kernel that the model needs disagrees with the reference, at the model's sizes."""
    logger.info("checking the kernels against the reference")
    attentions = spec.attentions
    ropes = [attention.rope for attention in attentions if attention.rope]
    moe = spec.moe
    gathered = [attention for attention in attentions if isinstance(attention, GatheredAttentionSpec)]
    # Each key is a word in the names of the cases that only some models need.
    is_needed = {
        "adapters": adapters,
        "drafts": has_head,
        "experts": moe,
        "groups": moe and (moe.routing.uses_sigmoid or moe.routing.num_groups > 1),
        "factors": moe and (moe.routing.ranks_groups_by_best or moe.layouts[0].expert_factors),
        "heads": gathered or any(one.normalizes_values for one in attentions),
        "latent": any(isinstance(one, LatentAttentionSpec) for one in gathered),
        "indexed": any(one.indexer for one in gathered),
        "pooled": any(one.indexer and one.indexer.entry_tokens > 1 for one in gathered),
        "streams": has_head or spec.streams or spec.towers or spec.needs_token_ids or spec.layers[0][-1].residual_scale,
        "n-grams": any(isinstance(module, NgramSpec) for module in spec.modules()),
        "clamped": moe and moe.activation == "clamped_swiglu",
        "weighted": moe and moe.weighs_inputs,
        "partial": any(rope.may_be_partial for rope in ropes) or any(one.query_scaling for one in attentions),
        "chunks": any(rope.is_interleaved for rope in ropes) or any(one.is_chunked for one in attentions),
        "joint": any(one.qk_norm and one.qk_norm.kind == "joint" for one in attentions),
        "learned": any(one.sink_logits for one in attentions),
        "recurrent": spec.has_state and not spec.own_cache,
        "gates": any(one.gated_queries or one.head_gate for one in attentions) or (moe and moe.shared_gate),
        "cap": any(one.cap for one in attentions) or spec.logit_cap or spec.num_labels,
        "biases": spec.relative_buckets,
        "all": spec.encoder or not spec.causal,
        "radius": any(one.radius is not None for one in attentions),
        "lookahead": any(one.sees_whole_images for one in attentions),
        "pooling": not spec.causal,
        "types": not spec.causal,
    }
    skipped = [word for word, needed in is_needed.items() if not needed]
    found = [one for sizes in kernel_sizes(spec) for one in mismatches(kernels, sizes, trees, schemes, skipped)]
    for stored_as in formats:
        for name, calls in checks_of(str(stored_as.format), stored_as).items():
            if moe or not name.startswith("experts"):
                found += filter(None, [mismatch(kernels, kernel_sizes(spec)[0], name, calls=calls)])
    if found:
        raise StartupError(f"refusing to serve, since kernels disagree with the reference: {'; '.join(found)}")


def _check_gpu_kernels(model: Model, config: ExecutorConfig, kernels: Kernels) -> None:
    schemes: set[str] = {config.quantization, config.kv_cache_dtype}
    stays_in_fp8 = keeps_fp8(model, config.load_config, kernels)
    if stays_in_fp8:
        schemes.add("fp8")
    local_spec = Shard(tp_size=config.tensor_parallel).local_spec(model.spec)
    has_adapters = count_lora_slots(config, kernels) > 0
    formats = set(model.sampled_formats) if config.quantization in ("none", "int4") and not stays_in_fp8 else set()
    if config.quantization == "int4":
        formats.add(SAMPLE_FORMATS["int4"])
    with torch.cuda.device(kernels.device):
        trees = config.speculative_config.drafts_trees
        has_head = config.speculation in ("mtp", "eagle3", "medusa")
        check_kernels(kernels, local_spec, trees, schemes, has_adapters, formats, has_head)


def _warn_of_gpu_options(config: ExecutorConfig, device: torch.device, backend: str) -> None:
    if device.type == "cpu":
        for name in config.changed().keys() & {"gpu_memory_utilization", "free_gpu_memory_fraction"}:
            logger.warning("%s has no effect on a CPU; kv_cache_tokens sizes the pool there", name)
    if backend == "cpu" and config.gpu_weights_percent < 1:
        logger.warning("gpu_weights_percent has no effect on a CPU, where all weights are in host memory")


def _choose_device(config: ExecutorConfig, position: int) -> str:
    if not _wants_gpu(config):
        return "cpu"
    if config.device_ids:
        index = config.device_ids[position]
        asked = f"device_ids has {index}"
    else:
        first_index = int(config.device.partition(":")[2] or 0)
        index = first_index + position
        asked = f"a rank needs GPU {index}" if position else f"device is {config.device}"
    if index >= torch.cuda.device_count():
        raise StartupError(f"{asked}, but torch {torch.__version__} sees {torch.cuda.device_count()} GPUs")
    if torch.cuda.get_device_capability(index) < (8, 0):
        raise StartupError(f"{torch.cuda.get_device_name(index)} is below compute capability 8.0; set device to cpu")
    return f"cuda:{index}"


def _wants_gpu(config: ExecutorConfig) -> bool:
    if config.device_ids:
        return True
    if config.device == "auto":
        return torch.cuda.is_available() and config.kernels != "cpu"
    return config.device != "cpu"


def _choose_dtype(config: ExecutorConfig, model: Model, device: torch.device) -> torch.dtype:
    if config.dtype != "auto":
        return getattr(torch, config.dtype)
    # T5 overflows float16 activations. A CPU's are float32 anyway.
    is_t5 = model.raw_config.get("model_type") in ("t5", "mt5", "umt5")
    overflows = model.dtype == torch.float16 and is_t5 and device.type == "cuda"
    return torch.float32 if overflows else model.dtype


def _choose_backend(config: ExecutorConfig, device: torch.device) -> str:
    backend = device.type if config.kernels == "auto" else config.kernels
    if backend == "cpu" and device.type != "cpu":
        raise StartupError(f"kernels is cpu, but device is {config.device}")
    if config.deterministic and backend == "reference":
        raise StartupError("the reference kernels cannot be deterministic; set kernels to auto")
    if config.deterministic and backend == "cuda" and (cause := config.speculative_config.cause_of_trees):
        raise StartupError(f"deterministic cannot go with {cause} on a GPU; ngram and draft can, and a head's chain")
    if backend == "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        if device.type == "cpu":
            raise StartupError("kernels is cuda, which needs a GPU, or TRITON_INTERPRET=1 to run slowly on the CPU")
        _check_c_compiler()
    return backend


def _check_c_compiler() -> None:
    """The Triton language builds its interface to the driver from C when it first runs."""
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        raise StartupError("the CUDA kernels need a C compiler at run time; install gcc, or name one in CC")
    # Debian's Python has its headers under the prefix of the system, and not where its own scheme says.
    header_folders = (sysconfig.get_path("include"), sysconfig.get_path("include", "posix_prefix"))
    if not any(Path(folder, "Python.h").exists() for folder in header_folders):
        raise StartupError("the CUDA kernels need Python.h at run time; install Python's headers, such as python3-dev")
