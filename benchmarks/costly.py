"""Sends each costly input to a tiny model, beside a streaming neighbor, with every process under a memory cap.

An input goes at ten times its usual size, just under its limit and just past it. The run fails if a refusal takes 1 s,
if the neighbor's longest gap or a new request's wait reaches 0.5 s, or if the neighbor keeps less than half its rate.
"""

import argparse
import contextlib
import http.client
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import grpc
import psutil
from tritonclient.grpc import service_pb2

from crowding.inputs import CONTEXT, INPUTS, VOCABULARY, CostlyInput, HttpRequest
from crowding.neighbors import Experience, Neighbors
from server import HEADRACE, Server

_SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
_MAX_REFUSAL_SECONDS = 1.0
_MAX_STALL_SECONDS = 0.5
_MIN_RATE = 0.5
_SHORTEST_WATCH_SECONDS = 1.0
_STREAM_METHOD = "/inference.GRPCInferenceService/ModelStreamInfer"


@dataclass(frozen=True)
class Measurement:
    error: str | None
    seconds: float | None
    """None if the request was still running when its patience ran out."""
    memory_mib: float
    rate: float
    """The neighbor's tokens a second, as a share of those just before and just after."""
    experience: Experience


class MemoryWatch:
    """Samples the resident memory of all the server's processes."""

    def __init__(self, server: Server) -> None:
        self._root = psutil.Process(server.process.pid)
        self.growth = 0

    def _resident(self) -> int:
        total = 0
        for process in [self._root, *self._root.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                total += process.memory_info().rss
        return total

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        before = self._resident()
        done = threading.Event()
        self.growth = 0

        def sample() -> None:
            while not done.wait(0.1):
                self.growth = max(self.growth, self._resident() - before)

        thread = threading.Thread(target=sample)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()


def _send_http(address: str, request: HttpRequest, patience: float) -> str | None:
    with contextlib.closing(http.client.HTTPConnection(address, timeout=patience)) as connection:
        headers = {"Content-Type": "application/x-www-form-urlencoded"}  # This is what `curl -d` sends.
        with contextlib.suppress(ConnectionError):  # The refusal may come before the whole body has gone.
            connection.request("POST", "/v2/models/headrace/generate", request.body, headers)
        response = connection.getresponse()
        content = response.read()
        return None if response.status == 200 else content.decode(errors="replace")


def _send_grpc(address: str, message: bytes, patience: float) -> str | None:
    with grpc.insecure_channel(address, [("grpc.max_receive_message_length", -1)]) as channel:
        infer = channel.stream_stream(_STREAM_METHOD, None, service_pb2.ModelStreamInferResponse.FromString)
        try:
            errors = [response.error_message for response in infer(iter([message]), timeout=patience)]
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                raise TimeoutError from None
            raise
        return next(filter(None, errors), None)


def _measure(server: Server, neighbors: Neighbors, request: Any, patience: float) -> Measurement:
    def calm_rate() -> float:
        start = time.monotonic()
        time.sleep(_SHORTEST_WATCH_SECONDS)
        return neighbors.since(start).tokens_per_second

    message = request if isinstance(request, HttpRequest) else request.SerializeToString()
    memory = MemoryWatch(server)
    before = calm_rate()
    start = time.monotonic()
    error = None
    seconds = None
    with memory.watching():
        with contextlib.suppress(TimeoutError):
            if isinstance(message, HttpRequest):
                error = _send_http(server.http, message, patience)
            else:
                error = _send_grpc(server.grpc, message, patience)
            seconds = time.monotonic() - start
        time.sleep(max(start + _SHORTEST_WATCH_SECONDS - time.monotonic(), 0))
    experience = neighbors.since(start)
    time.sleep(0.5)  # A request that ran out of patience is being cancelled.
    rate = 2 * experience.tokens_per_second / (before + calm_rate())
    return Measurement(error, seconds, memory.growth / 2**20, rate, experience)


def _faults(costly: CostlyInput, size: int, measured: Measurement) -> list[str]:
    is_refused = measured.error is not None and costly.refusal in measured.error
    checks = {
        f"not refused by its limit: {measured.error}": size > costly.limit and not is_refused,
        f"refused: {measured.error}": size <= costly.limit and (is_refused or (measured.error and costly.is_served)),
        "refused slowly": size > costly.limit and (measured.seconds or _MAX_REFUSAL_SECONDS) >= _MAX_REFUSAL_SECONDS,
        "a long gap": measured.experience.longest_gap >= _MAX_STALL_SECONDS,
        "a long wait": measured.experience.longest_wait >= _MAX_STALL_SECONDS,
        "less than half the rate": measured.rate < _MIN_RATE,
    }
    return [f"{costly.name}, {size:,}: {fault}" for fault, has_happened in checks.items() if has_happened]


def _row(costly: CostlyInput, measured: list[Measurement]) -> str:
    seconds = " / ".join(f">{costly.patience:g}" if one.seconds is None else f"{one.seconds:.2f}" for one in measured)
    memory = " / ".join(f"{one.memory_mib:.0f}" for one in measured)
    gap = max(one.experience.longest_gap for one in measured)
    wait = max(one.experience.longest_wait for one in measured)
    rate = min(one.rate for one in measured)
    sizes = f"{10 * costly.usual:,} / {costly.limit:,}"
    return f"| {costly.name} | {sizes} | {seconds} | {memory} | {gap:.2f} | {wait:.2f} | {rate:.2f} |"


def main() -> None:
    from tiny import write_tiny_model  # The neighbors' process imports this module again, and needs no torch.

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", default=[""], help="Run the inputs whose names hold one of these words")
    parser.add_argument("--memory-cap", type=int, default=4096, help="MiB of private memory for each process")
    args = parser.parse_args()
    capped = "prlimit", f"--data={args.memory_cap * 2**20}", *HEADRACE
    options = "--device=cpu", "--threads=1", f"--kv-cache-tokens={3 * CONTEXT}", "--no-prefix-caching"
    faults = []
    with tempfile.TemporaryDirectory() as folder:
        write_tiny_model(folder, VOCABULARY, CONTEXT, **_SIZES)
        with Server(folder, *options, program=capped) as server, contextlib.closing(Neighbors(server.grpc)) as near:
            near.since(time.monotonic())
            print("| Input | Sizes | Seconds | MiB | Gap, s | Wait, s | Rate |\n" + "|---" * 7 + "|")
            for costly in (one for one in INPUTS if any(word in one.name for word in args.only)):
                measured = []
                for size in (10 * costly.usual, costly.limit, costly.limit + 1):
                    measured.append(_measure(server, near, costly.build(size), costly.patience))
                    faults += _faults(costly, size, measured[-1])
                print(_row(costly, measured), flush=True)
    raise SystemExit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
