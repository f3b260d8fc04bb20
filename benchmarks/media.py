"""Measures Whisper under load, and what encoding images costs other streams, served through Triton on this CPU.

It needs `espeak-ng`, which speaks the audio.
"""

import io
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import numpy as np
from PIL import Image

from contenders import peer, transcribing
from models import compare, run_cases, spread
from server import Server
from text import python_reference
from traces import native_request, raw_request, run_traced, throughput
from workloads import VOCABULARY, Workload

_WHISPER = "openai/whisper-base"
_SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
_FASTER_WHISPER = Path(__file__).parents[1] / "build" / "faster_whisper"
_NUM_CLIPS = 16
_STREAMS = Workload(8, (32, 32), (900, 900))


def _speak(folder: Path, seed: int) -> list[str]:
    """Writes clips of 10 to 55 words, which last up to about 25 s. Each seed gives other words."""
    words = [word for word in python_reference().split() if word.rstrip(".,").isalpha()]
    lengths = random.Random(0)
    paths = []
    for number, start in enumerate(random.Random(seed).choices(range(len(words) - 60), k=_NUM_CLIPS)):
        paths.append(str(folder / f"{seed}-{number}.wav"))
        text = " ".join(words[start : start + lengths.randint(10, 55)])
        subprocess.run(["espeak-ng", "-v", "en-us", "-s", "170", "-w", paths[-1], text], check=True)
    return paths


def whisper(repeats: int) -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(_WHISPER, "--device=cpu") as server,
        transcribing(server) as ours,
        peer(Path(sys.executable), "run_whisper.py", _WHISPER) as transformers,
        peer(Path(sys.executable), "run_faster_whisper.py", _FASTER_WHISPER) as faster_whisper,
    ):
        clips = [_speak(Path(folder), seed) for seed in range(repeats + 1)]
        contenders = {"Headrace": ours, "transformers": transformers, "faster-whisper": faster_whisper}
        compare("whisper-base", contenders, clips.__getitem__, repeats)


def _as_string(content: bytes) -> tuple[str, list[int], bytes]:
    return "BYTES", [1], np.uint32(len(content)).tobytes() + content


def _describe_image(server: Server) -> float:
    """Asks for one token about a new picture, and returns the seconds that took."""
    file = io.BytesIO()
    Image.fromarray(np.random.default_rng().integers(0, 256, (480, 640, 3), np.uint8)).save(file, "JPEG")
    request = raw_request("headrace", text_input=_as_string(b"<image>What is it?"), images=_as_string(file.getvalue()))
    request.parameters["max_tokens"].int64_param = 1
    (trace,) = run_traced(server.grpc, [request], [0])
    return trace.arrivals[-1] - trace.sent_at


def images(repeats: int) -> None:
    def stream_seconds(seed: int) -> float:
        requests = _STREAMS.draw(VOCABULARY, seed)
        traces = run_traced(server.grpc, [native_request(*one) for one in requests], [0] * len(requests))
        return sum(count for _, count in requests) / throughput(requests, traces)

    def keep_sending(is_over: Event) -> list[float]:
        return [_describe_image(server) for _ in iter(is_over.is_set, True)]

    with Server(_SMOLVLM, "--device=cpu") as server, ThreadPoolExecutor(1) as pool:
        _describe_image(server)
        idle_image = _describe_image(server)
        alone = []
        beside = []
        image_seconds = []
        for repeat in range(repeats):
            alone.append(stream_seconds(2 * repeat))
            is_over = Event()
            sending = pool.submit(keep_sending, is_over)
            time.sleep(0.5)
            beside.append(stream_seconds(2 * repeat + 1))
            is_over.set()
            image_seconds += sending.result()
    ratios = [without / with_images for without, with_images in zip(alone, beside, strict=True)]
    print(f"| Streams beside images | {np.median(beside):.2f} | Alone: {np.median(alone):.2f} | {spread(ratios)} |")
    print(f"An image takes {idle_image:.1f} s alone, and up to {max(image_seconds):.1f} s beside the streams.")


if __name__ == "__main__":
    run_cases(__doc__, whisper, images)
