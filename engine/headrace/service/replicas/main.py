"""The process of a replica: an engine whose only frontend is the router."""

import functools
import json
import sys
from collections.abc import Callable

import msgspec

from headrace.api.config import ExecutorConfig
from headrace.base.logs import log_to_stderr
from headrace.control.saved_state import RestartInfo
from headrace.ipc.auth import inherited_secret
from headrace.ipc.launch import Launch
from headrace.ipc.processes import end_with_parent, run_or_exit, start_vital_thread
from headrace.service.engine_server import EngineServer
from headrace.service.engine_service import EngineService


def main(address: str, port: str, checkpoint: str, options: str, launch: str, restart_info: str) -> None:
    closers: list[Callable[[], None]] = []
    end_with_parent(closers)
    config = ExecutorConfig(**json.loads(options))
    start = functools.partial(
        EngineService, checkpoint, config, Launch.from_json(launch), msgspec.json.decode(restart_info, type=RestartInfo)
    )
    # The router needs operations to restore a replica, and itself refuses those of clients unless they are enabled.
    server = EngineServer(start, takes_operations=True, secret=inherited_secret(address))
    server.channel.listen(address, int(port))
    start_vital_thread(lambda: server.listen(server.broadcast_heartbeat))
    closers.append(server.service.close)
    server.service.run()


if __name__ == "__main__":
    log_to_stderr()
    run_or_exit(lambda: main(*sys.argv[1:]))
