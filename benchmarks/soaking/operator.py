"""The soak's operator, who changes weights and adapters, runs other operations, and kills the engine."""

import json
import random
import secrets
from pathlib import Path
from typing import Any

import psutil
import safetensors.torch
import torch

from headrace.base.errors import HeadraceError
from headrace_triton.commands.client import HttpClient
from soaking.clients import ADAPTER

_RANK = 4


class Operator:
    def __init__(self, address: str, api_key: str, checkpoints: list[Path], hidden_size: int) -> None:
        self._address = address
        self._api_key = api_key
        self._checkpoints = checkpoints
        self._draw = random.Random(1)
        generator = torch.Generator().manual_seed(0)
        module = "base_model.model.model.layers.0.self_attn.o_proj"
        self._adapter = safetensors.torch.save(
            {
                f"{module}.lora_A.weight": torch.randn(_RANK, hidden_size, generator=generator),
                f"{module}.lora_B.weight": torch.randn(hidden_size, _RANK, generator=generator),
            }
        )
        self.weights = 0
        """The index of the checkpoint whose weights were set last."""
        self.version = "0"
        self.num_operations = 0

    def operate(self, op: str, tensors: bytes | None = None, **arguments: Any) -> Any:
        self.num_operations += 1
        request = {"op": op, **arguments}
        return json.loads(HttpClient(self._address, self._api_key).send_operation("headrace_control", request, tensors))

    def load_adapter(self, name: str = ADAPTER) -> None:
        config = {"peft_type": "LORA", "r": _RANK, "lora_alpha": _RANK, "target_modules": ["layers.0.self_attn.o_proj"]}
        self.operate("load_adapter", self._adapter, name=name, config=config)

    def set_weights(self, index: int, from_disk: bool) -> None:
        folder = self._checkpoints[index]
        manner: dict[str, Any] = {"weight_version": secrets.token_hex(4), "running": "retract"}
        if from_disk:
            self.operate("update_weights_from_disk", path=str(folder), **manner)
        else:
            self.operate("update_weights_from_tensors", (folder / "model.safetensors").read_bytes(), **manner)
        self.weights = index
        self.version = manner["weight_version"]

    def meddle(self) -> None:
        """Runs operations that must change no answer."""
        match self._draw.randrange(6):
            case 0:
                self.operate("flush_cache")
            case 1:
                self.operate("pause", mode=self._draw.choice(("retract", "in_place")))
                self.operate("resume")
            case 2:
                self.load_adapter("passing")
                self.operate("unload_adapter", name="passing")
            case 3:
                self.set_weights(self.weights, from_disk=self._draw.random() < 0.5)
            case 4:
                self.operate("health")
            case 5:
                self.operate("checksum_weights")

    def kill_engine(self) -> None:
        psutil.Process(self.operate("loads")["engine_pid"]).kill()

    def served_version(self) -> str | None:
        """None while the engine is restarting."""
        try:
            self.operate("health")
            return str(self.operate("get_state")["weight_version"])
        except HeadraceError:
            return None
