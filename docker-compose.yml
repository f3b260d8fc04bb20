# HEADRACE_API_KEY=KEY docker compose --profile cpu up, or gpu, or openai. Add --profile monitoring for dashboards.
# MODEL picks another model.
name: headrace

x-server: &server
  build: .
  ports:
    - 127.0.0.1:9000:9000
    - 127.0.0.1:8000:8000
    - 127.0.0.1:8001:8001
    - 127.0.0.1:8002:8002
  environment:
    - HF_TOKEN
    - HEADRACE_API_KEY # other containers can reach the server, so it does not start without a key
  volumes:
    - cache:/root/.cache # checkpoints and compiled kernels
  shm_size: 1gb # every tensor passes through shared memory, and Docker's default is 64 MB
  networks:
    default:
      aliases: [headrace] # whichever profile runs, Prometheus finds it by this name
  init: true
  stop_grace_period: 40s # Triton gives open requests 30 s

services:
  cpu:
    <<: *server
    profiles: [cpu]
    command: ["${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}", --device=cpu]

  gpu:
    <<: *server
    profiles: [gpu]
    command: ["${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}", --device=cuda]
    deploy: &gpu
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: 1, capabilities: [gpu] }

  # The same as `gpu`, but it publishes only the OpenAI API.
  openai:
    <<: *server
    profiles: [openai]
    command: ["${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"]
    deploy: *gpu
    ports: ["127.0.0.1:9000:9000"]

  prometheus:
    image: prom/prometheus:v3.5.0
    profiles: [monitoring]
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./monitoring/prometheus.yml:/etc/prometheus/prometheus.yml:ro

  grafana:
    image: grafana/grafana:12.1.0
    profiles: [monitoring]
    ports: ["127.0.0.1:3000:3000"]
    environment:
      - GF_AUTH_ANONYMOUS_ENABLED=true
    volumes:
      - ./monitoring/grafana/datasource.yml:/etc/grafana/provisioning/datasources/headrace.yml:ro
      - ./monitoring/grafana/dashboards.yml:/etc/grafana/provisioning/dashboards/headrace.yml:ro
      - ./monitoring/grafana/headrace.json:/dashboards/headrace.json:ro

volumes:
  cache:
