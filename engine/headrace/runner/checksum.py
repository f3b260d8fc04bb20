"""A checksum of the weights as a device holds them, which shows whether an update has reached it."""

import dataclasses
import hashlib
from collections.abc import Iterator, Mapping
from enum import Enum

import torch

from headrace.base.errors import HeadraceError
from headrace.models.families.spec import DecoderSpec
from headrace.models.layers.network import Network
from headrace.models.layers.shard import Shard
from headrace_kernels import ops
from headrace_kernels.interface import Kernels

_WITHOUT_WEIGHTS = (Kernels, Shard, DecoderSpec, Enum, type)
"""A network refers to these too. Any tensors in them are scratch space, which changes with every step."""


def weights_checksum(network: Network) -> str:
    digest = hashlib.sha256()
    for tensor in _weights_of(network):
        digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _weights_of(network: Network) -> list[torch.Tensor]:
    """A streamed matrix counts by its copy in host memory, since other matrices share its buffer on the device."""
    leaves = list(_leaves(network))
    shared_buffers = {_address(leaf.out) for leaf in leaves if isinstance(leaf, ops.Fetch)}
    weights = []
    for leaf in leaves:
        if isinstance(leaf, ops.Fetch):
            weights.append(leaf.source)
        elif _address(leaf) not in shared_buffers:
            weights.append(leaf)
    if not weights:
        raise HeadraceError(f"no weights were found in {type(network).__name__}, so it has no checksum")
    return weights


def _leaves(value: object) -> Iterator[torch.Tensor | ops.Fetch]:
    """Yields all tensors and fetches that a value refers to, in a fixed order, whatever their attributes are called."""
    if isinstance(value, torch.Tensor | ops.Fetch):
        yield value
    elif not isinstance(value, _WITHOUT_WEIGHTS):
        for member in _members(value):
            yield from _leaves(member)


def _members(value: object) -> list[object]:
    if isinstance(value, torch.nn.Module):
        return list(value.state_dict().values())
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, Mapping):
        return list(value.values())
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    return list(vars(value).values()) if hasattr(value, "__dict__") else []


def _address(tensor: torch.Tensor) -> int:
    """Is the same for all views of one buffer."""
    return tensor.untyped_storage().data_ptr()
