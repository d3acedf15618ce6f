# Builds an engine on this machine's first GPU, writes a model repository, and serves it with Triton:
#   MODEL=HuggingFaceTB/SmolLM2-135M-Instruct QUANTIZE=fp8 docker compose -f docker/compose.yaml up
name: trtquant

# One image for all three steps, so that Triton has the same TensorRT that built the plan.
x-step: &step
  image: trtquant-datacenter
  pull_policy: never
  volumes:
    - cache:/cache
    - work:/work
  deploy:
    resources:
      reservations:
        devices:
          - { driver: nvidia, device_ids: ["${GPU:-0}"], capabilities: [gpu] }

services:
  engine:
    <<: *step
    pull_policy: build
    build:
      context: ..
      dockerfile: docker/datacenter.Dockerfile
    environment:
      - HF_TOKEN
    command:
      - trtquant
      - build
      - ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      - --quantize=${QUANTIZE:-fp8}
      - -o
      - /work/engine

  repository:
    <<: *step
    depends_on:
      engine: { condition: service_completed_successfully }
    command: [trtquant, triton, /work/engine, -o, /work/models, --name, model]

  triton:
    <<: *step
    depends_on:
      repository: { condition: service_completed_successfully }
    command: [tritonserver, --model-repository=/work/models]
    # HTTP, gRPC and metrics. Triton asks for no password, so they are open to this machine alone.
    ports:
      - 127.0.0.1:8000:8000
      - 127.0.0.1:8001:8001
      - 127.0.0.1:8002:8002

volumes:
  cache:
  work:
