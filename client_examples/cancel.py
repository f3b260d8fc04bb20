"""Cancels a long answer after five pieces, which frees its place and its KV blocks. Usage: cancel.py [HOST:PORT]"""

import queue
import sys

import numpy as np
import tritonclient.grpc as triton


def main(url: str = "127.0.0.1:8001") -> None:
    prompt = triton.InferInput("text_input", [1], "BYTES").set_data_from_numpy(np.array(["Once upon a time"], object))
    pieces: queue.SimpleQueue[str] = queue.SimpleQueue()

    def receive(result: triton.InferResult, error: Exception | None) -> None:
        pieces.put(f"[{error}]" if error else result.as_numpy("text_output")[0].decode())

    with triton.InferenceServerClient(url) as client:
        client.start_stream(receive)
        client.async_stream_infer("headrace", [prompt], parameters={"stream": True, "min_tokens": 1000})
        print("".join(pieces.get(timeout=60) for _ in range(5)))
        # This cancels every request on the stream. Over HTTP, close the connection.
        client.stop_stream(cancel_requests=True)
    print("cancelled")


if __name__ == "__main__":
    main(*sys.argv[1:])
