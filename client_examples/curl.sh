#!/bin/sh
# A whole answer, and then a streamed one. Usage: curl.sh [HOST:PORT]
set -e
model="${1:-127.0.0.1:8000}/v2/models/headrace"

curl --silent --show-error --fail-with-body "$model/generate" \
    -d '{"text_input": "The capital of France is", "max_tokens": 8}'
echo

curl --silent --show-error --fail-with-body --no-buffer "$model/generate_stream" \
    -d '{"text_input": "1, 2, 3, 4,", "max_tokens": 20, "stop": ["8"], "stream": true}'
