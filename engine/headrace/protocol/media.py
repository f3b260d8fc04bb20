"""The parts of a request that carry media: its files, and the embeddings and positions that these become."""

from dataclasses import dataclass
from typing import Any

import numpy as np

MEDIA_OPTIONS = {"image": "images", "video": "videos", "audio": "audio"}
"""For each kind of media, the request option that holds its files."""
MEDIA_LIMITS = {"image": "max_images", "video": "max_videos", "audio": "max_audios"}
"""For each kind of media, the engine's option that limits the number of its files."""


@dataclass(frozen=True, slots=True)
class MediaFile:
    kind: str
    name: str
    """What an error calls the file."""
    content: bytes


@dataclass(frozen=True, slots=True)
class Recording:
    """An audio file that Whisper transcribes, window by window."""

    content: bytes
    opening: tuple[tuple[int, ...], ...]
    """The ids that may stand for the language and for the task, which follow the request's prompt."""
    returns_timestamps: bool | None = None
    """With None, only audio that is longer than one window gets timestamps, since it needs them."""


@dataclass(frozen=True, slots=True)
class PromptEmbeddings:
    """The embeddings that the token ids from `first_id` on stand for.

    Those ids are in the request's encoder input if it has one, and otherwise in its prompt.
    """

    rows: np.ndarray
    """A row has a token's embedding, and after that any DeepStack features."""
    first_id: int
    stand_ins: np.ndarray | None = None
    """If the model's layers hash token ids, this has the id that the device gets for each row."""
    device_rows: Any = None
    """A tensor with the same rows, if a tower has left them on the GPU. The ids must then come in order."""

    def lookup(self, token_ids: list[int], on_device: bool = False) -> tuple[np.ndarray, Any]:
        """Returns the positions of the ids that stand for embeddings, and those embeddings."""
        indices = np.array(token_ids, np.int64) - self.first_id
        positions = np.flatnonzero(indices >= 0)
        if on_device and self.device_rows is not None and len(positions):
            first = int(indices[positions[0]])
            return positions, self.device_rows[first : first + len(positions)]
        return positions, self.rows[indices[positions]]

    def device_ids(self, token_ids: list[int]) -> list[int]:
        if self.stand_ins is None:
            return token_ids
        first_id = self.first_id
        stand_ins = self.stand_ins.tolist()
        return [token_id if token_id < first_id else stand_ins[token_id - first_id] for token_id in token_ids]


@dataclass(frozen=True, slots=True)
class MropePositions:
    """Where a prompt's tokens lie under multimodal RoPE. Either `axes` or `cos_sin` has a row for its first tokens."""

    delta: int
    """Each later token lies at its index plus this, on every axis."""
    axes: np.ndarray | None = None
    """The positions in time, height and width."""
    cos_sin: np.ndarray | None = None
    """The cosines and then the sines, if the client has computed them."""

    def __len__(self) -> int:
        return sum(len(rows) for rows in (self.axes, self.cos_sin) if rows is not None)
