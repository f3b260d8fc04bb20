"""sentence-transformers' `encode`, which sorts by length and pads batches of 32. Answers each line of texts."""

import json
import sys

from sentence_transformers import SentenceTransformer


def main(name: str) -> None:
    model = SentenceTransformer(name, device="cpu")
    for line in sys.stdin:
        print(json.dumps([len(embedding) for embedding in model.encode(json.loads(line))]), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
