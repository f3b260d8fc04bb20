"""Reads the integers by which a model hashes n-grams. They are no weights, so they join the model's description."""

from dataclasses import replace

import torch

from headrace.base.errors import StartupError
from headrace.models.checkpoint.weights import Checkpoint
from headrace.models.families.embedding_modules import NgramHashes, NgramSpec
from headrace.models.families.modules import Block
from headrace.models.families.spec import DecoderSpec
from headrace.models.layers.loader import stored_name


def with_ngram_hashes(spec: DecoderSpec, weights: Checkpoint) -> DecoderSpec:
    def read(name: str, length: int, lowest: int) -> tuple[int, ...]:
        tensor = weights.stored(stored_name(weights, spec, name))
        if tensor.dtype != torch.int64 or tensor.shape != (length,) or tensor.min() < lowest:
            raise StartupError(f"the tensor {name} must have {length} int64 values of at least {lowest}")
        return tuple(tensor.tolist())

    def with_hashes(block: Block, layer: int) -> Block:
        ngrams = block.module
        if not isinstance(ngrams, NgramSpec):
            return block
        module = f"{spec.names.layer.format(layer)}{ngrams.name}.ple_embedding"
        hashes = NgramHashes(
            read(f"{module}.layer_multipliers", ngrams.max_length, lowest=0),
            read(f"{module}.ngram_heads_vocab_sizes", ngrams.num_heads, lowest=1),
            read(f"{module}.ngram_heads_offsets", ngrams.num_heads, lowest=0),
        )
        return replace(block, module=replace(ngrams, hashes=hashes))

    layers = (tuple(with_hashes(block, index) for block in layer) for index, layer in enumerate(spec.layers))
    return replace(spec, layers=tuple(layers))
