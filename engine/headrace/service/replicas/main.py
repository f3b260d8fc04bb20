"""The process of a replica: an engine whose only front end is the router."""

import functools
import json
import sys
from collections.abc import Callable

import msgspec

from headrace.api.config import ExecutorConfig
from headrace.base.logs import log_to_stderr
from headrace.control.ledger import Inheritance
from headrace.ipc.auth import inherited_secret
from headrace.ipc.launch import Launch
from headrace.ipc.processes import end_with_parent, run_or_exit, start_vital_thread
from headrace.service.engine_server import EngineServer
from headrace.service.hosting import EngineService


def main(address: str, port: str, checkpoint: str, options: str, launch: str, inheritance: str) -> None:
    end_with_parent(closers := list[Callable[[], None]]())
    config = ExecutorConfig(**json.loads(options))
    start = functools.partial(
        EngineService, checkpoint, config, Launch.read(launch), msgspec.json.decode(inheritance, type=Inheritance)
    )
    # The router needs operations to restore a replica, and itself refuses those of clients unless they are enabled.
    switchboard = EngineServer(start, True, inherited_secret(address))
    switchboard.channel.listen(address, int(port))
    start_vital_thread(lambda: switchboard.listen(switchboard.beat))
    closers.append(switchboard.service.close)
    switchboard.service.run()


if __name__ == "__main__":
    log_to_stderr()
    run_or_exit(lambda: main(*sys.argv[1:]))
