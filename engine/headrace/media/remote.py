"""Runs a `MediaEncoder` in a process of its own, which the option `tower_device` asks for."""

import contextlib
import os
import threading
from collections.abc import Mapping

import safetensors.torch
import torch

from headrace.base.errors import UnavailableError
from headrace.ipc.codec import Message
from headrace.ipc.rpc import ChildDiedError, RpcProcess, serve
from headrace.media.items import EncodedMedia, EncodingJob, TowerSetup
from headrace.protocol.model_info import MediaInfo


class _Load(Message):
    setup: TowerSetup
    weights_descriptor: int


class _Encode(Message):
    job: EncodingJob


class RemoteEncoder:
    """Takes one request at a time. If the process has died, another is started, and gets the request once more."""

    def __init__(self, setup: TowerSetup, tensors: Mapping[str, torch.Tensor]) -> None:
        self._setup = setup
        # The weights may have come from a trainer, so they are kept for a restart.
        self._weights = os.fdopen(os.memfd_create("headrace-tower"), "wb")
        self._weights.write(safetensors.torch.save({name: one.contiguous() for name, one in tensors.items()}))
        self._weights.flush()
        self._lock = threading.Lock()
        self._process, self.info = self._start()

    def _start(self) -> tuple[RpcProcess, MediaInfo]:
        descriptor = self._weights.fileno()
        process = RpcProcess("the towers' process", "headrace.media.remote", descriptors=[descriptor])
        return process, process.call(_Load(self._setup, descriptor), MediaInfo)

    def encode(self, job: EncodingJob) -> list[EncodedMedia]:
        with self._lock:
            with contextlib.suppress(ChildDiedError):
                return self._call(job)
            try:
                self._process, _ = self._start()
                return self._call(job)
            except ChildDiedError as error:
                raise UnavailableError(str(error)) from None

    def _call(self, job: EncodingJob) -> list[EncodedMedia]:
        items: list[EncodedMedia] = self._process.call(_Encode(job), list[EncodedMedia])
        return items


def _main() -> None:
    from headrace.media.encoder import MediaEncoder

    encoders: list[MediaEncoder] = []

    def answer(message: _Load | _Encode) -> object:
        if isinstance(message, _Encode):
            return encoders[0].encode(message.job)
        tensors = safetensors.torch.load_file(f"/proc/self/fd/{message.weights_descriptor}")
        encoders.append(MediaEncoder(message.setup, tensors))
        return encoders[0].info

    serve(_Load | _Encode, answer)


if __name__ == "__main__":
    _main()
