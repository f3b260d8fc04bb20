"""faster-whisper in float32, greedy and without timestamps, with a worker on each core. Answers each line of paths."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor


def main(folder: str) -> None:
    sys.path.append(f"{folder}/packages")
    from faster_whisper import WhisperModel

    num_cores = len(os.sched_getaffinity(0))
    model = WhisperModel(f"{folder}/model", "cpu", compute_type="float32", cpu_threads=1, num_workers=num_cores)

    def transcribe(path: str) -> int:
        segments, _ = model.transcribe(path, language="en", beam_size=1, temperature=0, without_timestamps=True)
        return int(bool("".join(segment.text for segment in segments)))

    with ThreadPoolExecutor(num_cores) as pool:
        for line in sys.stdin:
            print(json.dumps(list(pool.map(transcribe, json.loads(line)))), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
