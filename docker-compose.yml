# docker compose --profile cpu up, or --profile gpu. MODEL picks another model.
name: headrace

x-server: &server
  build: .
  ports:
    - 127.0.0.1:8000:8000
    - 127.0.0.1:8001:8001
    - 127.0.0.1:8002:8002
  environment:
    - HF_TOKEN
  volumes:
    - cache:/root/.cache # checkpoints and compiled kernels
  shm_size: 1gb # every tensor passes through shared memory, and Docker's default is 64 MB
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
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: 1, capabilities: [gpu] }

volumes:
  cache:
