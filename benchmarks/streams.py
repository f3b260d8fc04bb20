"""Measures what Triton and the backend deliver to many gRPC streams, from an engine as fast as a GPU's.

The engine is the real one, on a model so small that it costs next to nothing. One more request runs beside the
streams, with a logits processor that makes each step last as long as a GPU's. All share this machine's cores.
"""

import argparse
import tempfile
from pathlib import Path

from server import Server
from tiny import write_tiny_model
from traces import ensemble_request, median_and_tail, native_request, run_traced, throughput
from workloads import Workload

_VOCABULARY = 320
_SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=3000, help="Of each answer")
    parser.add_argument("--pace", type=float, default=32_000, help="The engine's tokens a second")
    args = parser.parse_args()
    requests = Workload(args.streams, (8, 8), (args.tokens, args.tokens)).draw(_VOCABULARY, seed=0)
    options = "--device=cpu", "--threads=1", f"--max-batch-size={args.streams + 1}", "--max-attention-window=32"
    environment = {"PYTHONPATH": str(Path(__file__).parent), "STEP_SECONDS": str(args.streams / args.pace)}
    pacer = native_request([1], args.tokens, stream=False)
    pacer.parameters["logits_processors"].string_param = "pace"
    with tempfile.TemporaryDirectory() as folder:
        write_tiny_model(folder, _VOCABULARY, **_SIZES)
        with Server(folder, *options, "--logits-processors=pace=pacing:pace", environment=environment) as server:
            print("| Model | Tokens a second | Tokens in a response | Median gap, ms | 99th percentile |")
            print("|---" * 5 + "|")
            for name, make_request in (("headrace", native_request), ("ensemble", ensemble_request)):
                sent = [pacer, *(make_request(*one) for one in requests)]
                _, *traces = run_traced(server.grpc, sent, [0] * len(sent))
                merged = args.streams * args.tokens / sum(len(trace.arrivals) for trace in traces)
                median, tail = median_and_tail([gap for trace in traces for gap in trace.gaps])
                print(f"| `{name}` | {throughput(requests, traces):,.0f} | {merged:.0f} | {median:.0f} | {tail:.0f} |")


if __name__ == "__main__":
    main()
