"""A real Valkey or Redis server, on loopback."""

import contextlib
import shutil
import subprocess

import valkey

from support.launcher import free_ports
from support.serving import eventually


class RemoteServer:
    def __init__(self, *arguments):
        program = shutil.which("valkey-server") or shutil.which("redis-server")
        assert program, "this test needs valkey-server or redis-server; Debian's package redis-server has one"
        (port,) = free_ports(1)
        self.url = f"valkey://127.0.0.1:{port}"
        self.client = valkey.Valkey.from_url(self.url)
        self._command = [program, "--bind", "127.0.0.1", "--port", str(port), "--save", "", *arguments]

    def __enter__(self):
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        eventually(self._answers)
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def _answers(self):
        with contextlib.suppress(valkey.ConnectionError):
            with contextlib.suppress(valkey.AuthenticationError):
                self.client.ping()
            return True
        return False
