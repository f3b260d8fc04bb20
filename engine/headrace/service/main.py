"""The engine's own process, which the supervisor starts. With replicas, it runs their router."""

import fcntl
import functools
import json
import os
import sys
from collections.abc import Callable

import zmq

from headrace.api.config import LIBRARY_ONLY, ExecutorConfig
from headrace.base.logs import log_to_stderr
from headrace.control.operation_log import OperationLog
from headrace.ipc.launch import Launch
from headrace.ipc.processes import end_with_parent, run_or_exit, start_vital_thread
from headrace.service.engine_server import EngineServer
from headrace.service.engine_service import SingleEngineService
from headrace.service.rendezvous import engine_address
from headrace.service.replicas.router import Router


def main(checkpoint: str, options: str, listener: int, manifest: int, spool: int, heartbeat: int) -> None:
    """The four numbers are descriptors that the supervisor has passed on."""
    closers: list[Callable[[], None]] = []
    end_with_parent(closers)
    # The engine of a supervisor that was killed may still be stopping, and may still record an operation.
    fcntl.lockf(manifest, fcntl.LOCK_EX)
    config = ExecutorConfig(**json.loads(options) | dict.fromkeys(LIBRARY_ONLY, 0))
    launch = Launch.of(config.parallel_config)
    operation_log = OperationLog(checkpoint, config, manifest, spool)
    start = (
        functools.partial(Router, checkpoint, config, operation_log)
        if config.is_routed
        else functools.partial(SingleEngineService, checkpoint, config, launch, operation_log)
    )
    server = EngineServer(start, config.enable_control)

    def listen() -> None:
        if isinstance(server.service, SingleEngineService):
            server.service.restore()
        socket = server.channel.socket
        socket.setsockopt(zmq.USE_FD, listener)
        socket.setsockopt(zmq.IPC_FILTER_UID, os.geteuid())
        socket.bind(engine_address(listener))
        server.listen(lambda: os.eventfd_write(heartbeat, 1))

    start_vital_thread(listen)
    closers.append(server.service.close)
    server.service.run()


if __name__ == "__main__":
    log_to_stderr()
    run_or_exit(lambda: main(sys.argv[1], sys.argv[2], *map(int, sys.argv[3:])))
