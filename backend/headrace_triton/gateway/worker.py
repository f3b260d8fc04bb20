"""One worker process of the gateway. Its arguments are its settings, a listening socket and a link to the store."""

import asyncio
import gc
import logging
import math
import socket
import sys
from multiprocessing.connection import Connection

import msgspec
import uvicorn
import uvloop

from headrace.base.logs import log_to_stderr
from headrace_triton.api_keys import ApiKeys
from headrace_triton.gateway.app import build_app
from headrace_triton.gateway.calls import Services
from headrace_triton.gateway.catalog import Catalog
from headrace_triton.gateway.connections import BoundedProtocol
from headrace_triton.gateway.settings import GatewaySettings
from headrace_triton.gateway.store import StoreClient
from headrace_triton.gateway.triton import TritonClient

# Clients and load balancers keep idle connections for up to a minute, and must be the first to close them.
_KEEP_ALIVE_SECONDS = 75
_AFTER_DRAINING_SECONDS = 2
# The event loop takes the GIL several times for each token, and would wait 5 ms each time for a busy thread.
_SWITCH_SECONDS = 0.0002


async def _serve(settings: GatewaySettings, listener: socket.socket, store: StoreClient) -> None:
    triton = TritonClient(settings.triton)
    services = Services(settings, ApiKeys.from_environment(), triton, Catalog(triton, settings.triton_models), store)
    config = uvicorn.Config(
        build_app(services),
        http=BoundedProtocol,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=math.ceil(settings.drain_timeout) + _AFTER_DRAINING_SECONDS,
    )
    server = uvicorn.Server(config)
    loop = asyncio.get_running_loop()

    def stop() -> None:
        loop.remove_reader(sys.stdin)
        server.should_exit = True

    loop.add_reader(sys.stdin, stop)
    gc.freeze()  # A full collection stops all streams, and need not walk the libraries.
    store.report_ready()
    await server.serve([listener])
    await triton.close()


def main(settings: str, listener: str, store: str) -> None:
    log_to_stderr(libraries=["uvicorn", "asyncio"])
    logging.getLogger("uvicorn").setLevel(logging.ERROR)  # Any client could fill the log with its warnings.
    sys.setswitchinterval(_SWITCH_SECONDS)
    decoded = msgspec.json.decode(settings, type=GatewaySettings)
    uvloop.run(_serve(decoded, socket.socket(fileno=int(listener)), StoreClient(Connection(int(store)))))


if __name__ == "__main__":
    main(*sys.argv[1:])
