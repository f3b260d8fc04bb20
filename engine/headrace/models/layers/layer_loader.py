"""Loads the weights of one layer for its modules, and registers its linear layers as LoRA sites."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from headrace.models.families.spec import DecoderSpec
from headrace.models.layers import parts
from headrace.models.layers.loader import WeightLoader
from headrace.models.layers.shard import LinearSlice
from headrace.protocol.model_info import LoraSite


class LayerLoader:
    """Names are relative to the layer, and sizes are those of the whole model.

    The order in which linear layers load numbers the LoRA sites, on which adapters' digests depend. A site's `role`
    is how `adapters/tensors.py` finds it for one of TensorRT-LLM's module ids.
    """

    def __init__(
        self,
        loader: WeightLoader,
        spec: DecoderSpec,
        index: int,
        prefix: str | None = None,
        input_size: int | None = None,
    ) -> None:
        """With another `prefix`, it loads weights that lie outside the layers but run together with this one.

        `input_size` is the width of what a module reads, if that is not the hidden size.
        """
        self._input_size = input_size or spec.hidden_size
        self.model_loader = loader
        self.model_spec = spec
        self.index = index
        self.prefix = spec.names.layer.format(index) if prefix is None else prefix
        self.kernels = loader.kernels
        self.shard = loader.shard
        self.is_local = index in loader.shard.layers(spec)
        """Whether the layer belongs to this rank's pipeline stage. If not, its matrices are only checked."""

    def has(self, name: str) -> bool:
        return self.model_loader.has(self.model_spec, self.prefix + name)

    def read(self, name: str, *shape: int) -> torch.Tensor:
        return self.model_loader.read(self.model_spec, self.prefix + name, *shape)

    def norm(self, name: str | None) -> parts.Norm | None:
        return self.model_loader.norm(self.model_spec, self.prefix + name) if name else None

    def norm_scale(self, scale: torch.Tensor) -> torch.Tensor:
        return self.model_loader.norm_scale(self.model_spec, scale)

    def head_scales(self, name: str, num_heads: int, head_dim: int, factor: float = 1.0) -> torch.Tensor:
        """Loads the scales of an RMSNorm as `ops.NormRope` takes them, in float32."""
        stored = self.read(f"{name}.weight", num_heads * head_dim).float().view(num_heads, head_dim)
        return self.kernels.vector((stored + self.model_spec.norm_offset) * factor, torch.float32)

    def column_parallel(
        self,
        role: str,
        modules: Sequence[str],
        widths: Sequence[int],
        has_biases: Sequence[bool],
        max_slices: Sequence[int] | None = None,
        num_inputs: int | None = None,
    ) -> parts.Linear:
        """Fuses projections, by default of the hidden state, and keeps this rank's slice of the outputs of each.

        A projection is cut into at most its `max_slices`, so that several ranks can hold the same KV head.
        """
        site = self._site(role, modules, widths, num_inputs or self._input_size)
        outputs = tuple(map(self.shard.tp_slice, widths, max_slices or widths))
        return self._linear(site, LinearSlice(site.widths, outputs, slice(0, site.inputs)), has_biases)

    def replicated(
        self,
        role: str,
        modules: Sequence[str],
        widths: Sequence[int],
        num_inputs: int | None = None,
        has_bias: bool = False,
    ) -> parts.Linear:
        """Fuses projections that every rank keeps whole."""
        return self.column_parallel(role, modules, widths, [has_bias] * len(widths), [1] * len(widths), num_inputs)

    def row_parallel(self, role: str, module: str, num_inputs: int, has_bias: bool) -> parts.Linear:
        """Loads a projection onto the hidden state, and keeps this rank's slice of its inputs."""
        return self.fused_row_parallel(role, [module], [self.model_spec.hidden_size], num_inputs, has_bias)

    def fused_row_parallel(
        self, role: str, modules: Sequence[str], widths: Sequence[int], num_inputs: int, has_bias: bool = False
    ) -> parts.Linear:
        site = self._site(role, modules, widths, num_inputs)
        local_slice = replace(LinearSlice.whole(site.widths, num_inputs), inputs=self.shard.tp_slice(num_inputs))
        return self._linear(site, local_slice, [has_bias] * len(widths))

    def latent_projection(
        self, module: str, num_heads: int, widths: tuple[int, int], latent_dim: int
    ) -> parts.LatentProjection:
        """Loads the projection that makes each head's key and value of a latent, and keeps this rank's heads."""
        loader = self.model_loader
        width = num_heads * sum(widths)
        loader.sites.append(replace(self._site("latent kv", [module], [width], latent_dim), is_by_head=True))
        local_slice = LinearSlice((width,), (self.shard.tp_slice(width),), slice(0, latent_dim))
        loader.linear_slices.append(local_slice if self.is_local else None)
        matrices = self.read(f"{module}.weight", width, latent_dim).view(num_heads, -1, latent_dim)
        local_heads = self.shard.tp_slice(num_heads) if self.is_local else slice(0, 1)
        keys, values = matrices[local_heads].split(list(widths), dim=1)
        pack = self.kernels.pack_heads
        return parts.LatentProjection(pack(keys.mT), pack(values), widths, len(loader.sites) - 1)

    def _site(self, role: str, modules: Sequence[str], widths: Sequence[int], num_inputs: int) -> LoraSite:
        if self.model_spec.generates and not self.model_spec.causal:
            role = f"encoder {role}"
        return LoraSite(role, self.index, tuple(self.prefix + module for module in modules), tuple(widths), num_inputs)

    def _linear(self, site: LoraSite, local_slice: LinearSlice, has_biases: Sequence[bool]) -> parts.Linear:
        loader = self.model_loader
        spec = self.model_spec
        held_slice = local_slice if self.is_local else None
        stored_widths = site.widths if len(site.modules) > 1 else [sum(site.widths)]
        names = [f"{module}.weight" for module in site.modules]
        matrix = loader.matrix(spec, names, stored_widths, site.inputs, held_slice)
        biases = [
            loader.read(spec, f"{module}.bias", width) if has_bias else torch.zeros(width)
            for module, width, has_bias in zip(site.modules, stored_widths, has_biases, strict=False)
        ]
        loader.sites.append(site)
        loader.linear_slices.append(held_slice)
        if not self.is_local:
            return parts.Linear(matrix)
        (weight,), fetches = loader.offloader.place([matrix])
        bias = None
        # The ranks' results of a row-parallel layer are summed, so only the first rank adds the bias.
        if any(has_biases) and local_slice.inputs.start == 0:
            bias = self.kernels.vector(local_slice.take(biases))
        return parts.Linear(weight, bias, fetches, len(loader.sites) - 1, local_slice.local_site(site).widths)
