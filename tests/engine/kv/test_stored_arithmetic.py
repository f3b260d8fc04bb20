"""Stored blocks are shared only between processors that round alike, and those of release 0.1.0 are still found."""

import pytest
import torch

from headrace_kernels.cpu import backend
from headrace_kernels.cpu.backend import CpuKernels
from support.checkpoints import random_ids
from support.library import open_executor

PROMPT = random_ids(70, seed=0)
RELEASED_INTEL_LAYOUT = "cpu, 16 lanes, VNNI"


def pretend(monkeypatch, lanes=16, pairs=False, vnni=True, amx=False):
    """Changes what the backend says of its processor. The compiled kernels stay this machine's."""
    for name, value in {"LANES": lanes, "MULTIPLIES_PAIRS": pairs, "HAS_VNNI": vnni, "HAS_AMX": amx}.items():
        monkeypatch.setattr(backend, name, value)


def cached_tokens(model, store, dtype="bfloat16"):
    with open_executor(model, kernels="cpu", dtype=dtype, storage=store, storage_prefetch_policy="wait") as executor:
        return executor.generate(PROMPT, max_tokens=1).num_cached_tokens


@pytest.mark.parametrize(("dtype", "across"), [("bfloat16", 0), ("float32", 64)])
def test_hosts_with_and_without_amx_share_blocks_only_where_amx_is_not_used(tiny, tmp_path, monkeypatch, dtype, across):
    found = []
    for amx in (True, True, False, False):
        pretend(monkeypatch, amx=amx)
        found.append(cached_tokens(tiny, tmp_path, dtype))
    assert found == [0, 64, across, 64]


@pytest.mark.parametrize("amx", [False, True])
def test_the_releases_blocks_are_found_and_none_is_added_to_them(tiny, tmp_path, monkeypatch, amx):
    def as_released(store):
        with monkeypatch.context() as patch:
            patch.setattr(backend, "_kv_layouts", lambda dtype: (RELEASED_INTEL_LAYOUT, None))
            return cached_tokens(tiny, store)

    pretend(monkeypatch, amx=amx)
    assert [as_released(tmp_path / "old"), cached_tokens(tiny, tmp_path / "old")] == [0, 64]
    assert [cached_tokens(tiny, tmp_path / "new"), as_released(tmp_path / "new")] == [0, 0]


@pytest.mark.parametrize(
    ("processor", "dtype", "released"),
    [
        ({"amx": True}, torch.float16, RELEASED_INTEL_LAYOUT),
        ({"pairs": True}, torch.bfloat16, "cpu, 16 lanes, pairs, VNNI"),
        ({"vnni": False}, torch.bfloat16, "cpu, 16 lanes"),
        ({"lanes": 8}, torch.bfloat16, "cpu, 8 lanes, VNNI"),
    ],
)
def test_a_layout_that_was_never_ambiguous_is_the_releases(monkeypatch, processor, dtype, released):
    pretend(monkeypatch, **processor)
    kernels = CpuKernels(dtype, threads=1)
    kernels.close()
    assert (kernels.kv_layout, kernels.earlier_kv_layout) == (released, None)
