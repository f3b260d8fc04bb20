"""Network namespaces, for programs that listen on every address, and to stand for machines."""

import contextlib
import ctypes
import os
import shutil
import subprocess

import psutil
import pytest

from support.serving import eventually

_CLONE_NEWNET = 0x40000000


def _join(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "setns")


class Machine:
    """Has only loopback until it is cabled to another."""

    def __init__(self):
        if not shutil.which("ip") or subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
            pytest.skip("needs iproute2, and the right to make network namespaces")
        self._holder = subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE)
        eventually(lambda: _namespace_of(self._holder.pid) != _namespace_of(os.getpid()))
        self._namespace = _namespace_of(self._holder.pid)
        self.ip("link set lo up")

    @contextlib.contextmanager
    def entered(self):
        """For this thread's sockets and children. gRPC's own threads stay outside."""
        with open("/proc/thread-self/ns/net") as own, open(f"/proc/{self._holder.pid}/ns/net") as other:
            _join(other)
            try:
                yield
            finally:
                _join(own)

    def ip(self, command):
        with self.entered():
            subprocess.run(["ip", *command.split()], check=True)

    def cable(self, other, addresses):
        self.ip(f"link add cable type veth peer name cable netns {other._holder.pid}")
        for machine, address in zip((self, other), addresses, strict=True):
            machine.ip(f"address add {address}/24 dev cable")
            machine.ip("link set cable up")

    def processes(self):
        """All were started inside it, so by this test."""
        others = (one for one in psutil.process_iter() if one.pid not in (os.getpid(), self._holder.pid))
        return [one for one in others if _namespace_of(one.pid) == self._namespace]

    def switch_off(self):
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.switch_off()
        self._holder.communicate()


def _namespace_of(pid):
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/{pid}/ns/net")
    return None
