"""The engine's own process, which the supervisor starts. With replicas, it is their router."""

import functools
import json
import sys
from collections.abc import Callable
from pathlib import Path

from headrace.cluster.child import end_with_parent, run_or_exit, start_vital_thread
from headrace.cluster.launch import Launch
from headrace.config import LIBRARY_ONLY, ExecutorConfig
from headrace.logs import log_to_stderr
from headrace.replicas.router import Router
from headrace.service.hosting import Host
from headrace.service.rendezvous import Rendezvous
from headrace.service.switchboard import Switchboard


def main(rendezvous: Rendezvous, checkpoint: str, options: str) -> None:
    end_with_parent(closers := list[Callable[[], None]]())
    config = ExecutorConfig(**json.loads(options) | dict.fromkeys(LIBRARY_ONLY, 0))
    launch = Launch.of(config)
    start = (
        functools.partial(Router, checkpoint, config)
        if config.is_routed
        else functools.partial(Host, checkpoint, config, launch)
    )
    switchboard = Switchboard(start, config.enable_control)
    switchboard.channel.socket.bind(rendezvous.address)
    start_vital_thread(lambda: switchboard.listen(rendezvous.beat))
    closers.append(switchboard.service.close)
    switchboard.service.run()


if __name__ == "__main__":
    log_to_stderr()
    run_or_exit(lambda: main(Rendezvous(Path(sys.argv[1])), *sys.argv[2:]))
