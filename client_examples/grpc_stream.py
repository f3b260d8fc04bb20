"""Streams a chat answer over gRPC. Usage: grpc_stream.py [HOST:PORT]"""

import json
import queue
import sys

import numpy as np
import tritonclient.grpc as triton


def main(url: str = "127.0.0.1:8001") -> None:
    messages = json.dumps([{"role": "user", "content": "What is the capital of France?"}])
    inputs = [
        triton.InferInput("messages", [1], "BYTES").set_data_from_numpy(np.array([messages], object)),
        triton.InferInput("stream", [1], "BOOL").set_data_from_numpy(np.array([True])),
    ]
    responses: queue.SimpleQueue[triton.InferResult | Exception] = queue.SimpleQueue()
    with triton.InferenceServerClient(url) as client:
        client.start_stream(lambda result, error: responses.put(error or result))
        client.async_stream_infer("headrace", inputs, parameters={"max_tokens": 64, "temperature": 0})
        while True:
            response = responses.get()
            if isinstance(response, Exception):
                raise response
            print(response.as_numpy("text_output")[0].decode(), end="", flush=True)
            if response.as_numpy("finish_reason") is not None:
                break
    print()


if __name__ == "__main__":
    main(*sys.argv[1:])
