"""The caches of compiled kernels, when their files are damaged and when their disk takes no more."""

import errno
import os
from pathlib import Path

import pytest
from numba import types
from triton import knobs
from triton.runtime.cache import get_cache_manager

from headrace_kernels.cpu import jit
from headrace_kernels.cuda import disk_cache

DAMAGES = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[: len(content) // 2],
    "garbage": lambda content: bytes(range(256)),
    "one bit": lambda content: content[:-9] + bytes([content[-9] ^ 1]) + content[-8:],
}


def double(value):
    return 2 * value


def nothing(value):
    pass


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(jit, "_CACHE", tmp_path / "cache")
    with knobs.cache.scope():
        knobs.cache.dir = str(tmp_path / "cache")
        disk_cache.install()
        yield tmp_path / "cache"


def refuse_writes(monkeypatch, folder, code):
    """File modes do not bind root, who may run the tests."""
    write_bytes = Path.write_bytes

    def write(path, content):
        if path.is_relative_to(folder):
            raise OSError(code, os.strerror(code))
        return write_bytes(path, content)

    monkeypatch.setattr(Path, "write_bytes", write)


def count_cpu_hits():
    kernel = jit.entry(double)
    assert kernel(21) == 42
    return sum(kernel.stats.cache_hits.values()) + jit.by_address(nothing, types.int64).cache_hits


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_cpu_kernel_alone_is_compiled_again(folder, damage):
    assert count_cpu_hits() == 0
    (path,) = folder.glob("double-*")
    path.write_bytes(DAMAGES[damage](path.read_bytes()))
    assert [count_cpu_hits(), count_cpu_hits()] == [1, 2]


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_cpu_cache_that_takes_no_writes_still_gives_what_it_has(folder, monkeypatch, code):
    jit.entry(double)(1)
    refuse_writes(monkeypatch, folder, code)
    assert [count_cpu_hits(), count_cpu_hits()] == [1, 1]
    assert len(list(folder.iterdir())) == 1


def put_cuda_kernel(key):
    manager = get_cache_manager(key)
    group = {"a.cubin": manager.put(b"machine code", "a.cubin"), "a.json": manager.put('{"name": "a"}', "a.json")}
    manager.put_group("a.json", group)
    assert Path(group["a.cubin"]).read_bytes() == b"machine code"
    return group


@pytest.mark.parametrize("damage", DAMAGES)
def test_any_damaged_file_of_a_cuda_kernel_is_a_miss(folder, damage):
    group = put_cuda_kernel("aa")
    for path in list(folder.glob("*/*")):
        assert get_cache_manager("aa").get_group("a.json") == group
        path.write_bytes(DAMAGES[damage](path.read_bytes()))
        assert get_cache_manager("aa").get_group("a.json") is None
        put_cuda_kernel("aa")


def test_a_cuda_cache_that_takes_no_writes_still_gives_what_it_has(folder, monkeypatch):
    group = put_cuda_kernel("aa")
    refuse_writes(monkeypatch, folder, errno.ENOSPC)
    put_cuda_kernel("bb")
    assert get_cache_manager("aa").get_group("a.json") == group
    assert get_cache_manager("bb").get_group("a.json") is None
