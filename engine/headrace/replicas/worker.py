"""The process of a replica: an engine whose only front end is the router."""

import functools
import json
import sys
from collections.abc import Callable

import msgspec

from headrace.cluster.child import end_with_parent, run_or_exit, start_vital_thread
from headrace.cluster.launch import Launch
from headrace.cluster.trust import inherited_secret
from headrace.config import ExecutorConfig
from headrace.control.ledger import Inheritance
from headrace.logs import log_to_stderr
from headrace.service.hosting import Host
from headrace.service.switchboard import Switchboard


def main(address: str, port: str, checkpoint: str, options: str, launch: str, inheritance: str) -> None:
    end_with_parent(closers := list[Callable[[], None]]())
    config = ExecutorConfig(**json.loads(options))
    start = functools.partial(
        Host, checkpoint, config, Launch.read(launch), msgspec.json.decode(inheritance, type=Inheritance)
    )
    # The router needs operations to restore a replica, and itself refuses those of clients unless they are enabled.
    switchboard = Switchboard(start, True, inherited_secret(address))
    switchboard.channel.listen(address, int(port))
    start_vital_thread(lambda: switchboard.listen(switchboard.beat))
    closers.append(switchboard.service.close)
    switchboard.service.run()


if __name__ == "__main__":
    log_to_stderr()
    run_or_exit(lambda: main(*sys.argv[1:]))
