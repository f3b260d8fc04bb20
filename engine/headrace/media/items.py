"""One image, video or audio file on its way through the processor and the tower. This module imports no torch."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace.api.media_options import MediaOptions
from headrace.protocol.media import MediaFile


@dataclass(frozen=True)
class TowerSetup:
    """All that the processor and the tower are built from, besides the tower's weights."""

    processor_folder: str
    model_config: str
    """The content of `config.json`."""
    options: MediaOptions
    device: str
    gpu_dtype: str
    runs_batches: bool
    """If this is false, each file is encoded alone, so that its embeddings depend on nothing else."""
    keeps_device_rows: bool
    has_mrope: bool
    num_deepstack_layers: int
    sees_whole_images: bool
    takes_token_ids: bool
    """Whether the decoder's layers look up the ids of embedded tokens as transformers' do."""


@dataclass(frozen=True)
class EncodingJob:
    """The files of one request."""

    files: list[MediaFile]
    are_framed: list[bool]
    """Whether each placeholder stands between the tokens of `MediaInfo.frame`, which then are replaced with it."""
    processor_options: str
    cache_salt: str | None
    num_other_tokens: int
    max_prompt_len: int


@dataclass(frozen=True)
class EncodedMedia:
    token_ids: list[int]
    """The tokens that replace the file's placeholder in a prompt."""
    embedded: np.ndarray
    """The indices of those tokens that stand for embeddings."""
    rows: np.ndarray
    """The embedding of each of those, followed by its DeepStack features."""
    positions: np.ndarray | None
    """With multimodal RoPE, the position on three axes of each token and of the one after, counted from the first."""
    device_rows: Any = None
