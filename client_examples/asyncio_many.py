"""Sends many requests down one gRPC stream, and prints each answer when it ends. Usage: asyncio_many.py [HOST:PORT]"""

import asyncio
import sys
from collections.abc import AsyncIterator
from typing import Any

import numpy as np
import tritonclient.grpc.aio as triton

PROMPTS = [f"{start}, {start + 1}, {start + 2}," for start in range(1, 33)]


async def requests() -> AsyncIterator[dict[str, Any]]:
    for index, prompt in enumerate(PROMPTS):
        text = triton.InferInput("text_input", [1], "BYTES").set_data_from_numpy(np.array([prompt], object))
        yield {"model_name": "headrace", "inputs": [text], "request_id": str(index), "parameters": {"max_tokens": 12}}


async def main(url: str = "127.0.0.1:8001") -> None:
    async with triton.InferenceServerClient(url) as client:
        async for result, error in client.stream_infer(requests()):
            if error:
                raise error
            # Answers come in any order, and carry their request's id.
            prompt = PROMPTS[int(result.get_response().id)]
            print(repr(prompt + result.as_numpy("text_output")[0].decode()))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
