ARG TRITON_TAG=26.06-py3
FROM nvcr.io/nvidia/tritonserver:${TRITON_TAG}

# The Triton language compiles its interface to the GPU's driver when the engine first starts.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc python3-dev && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md LICENSE /src/
COPY kernels /src/kernels
COPY engine /src/engine
COPY backend /src/backend
RUN python3 -m pip install --no-cache-dir --constraint /src/constraints.txt "/src[ray,tracing,video]"

# These let a plain `tritonserver` load Headrace's repositories, and those made for NVIDIA's two backends.
COPY backend/model.py /opt/tritonserver/backends/headrace/model.py
COPY backend/model.py /opt/tritonserver/backends/tensorrtllm/model.py
COPY backend/model.py /opt/tritonserver/backends/vllm/model.py
COPY model_repository /models

EXPOSE 9000 8000 8001 8002
HEALTHCHECK --interval=10s --start-period=15m \
    CMD ["python3", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/v2/health/ready')"]
# It starts only with API keys (HEADRACE_API_KEY or --api-key-file), or with --allow-anonymous.
ENTRYPOINT ["headrace", "serve", "--host=0.0.0.0"]
CMD ["HuggingFaceTB/SmolLM2-135M-Instruct"]
