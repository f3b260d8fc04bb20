# No image is published. Build the repository's Dockerfile, and push it to a registry of your own.
image:
  repository: headrace
  tag: "" # The default is the chart's appVersion.
imagePullSecrets: []

model: HuggingFaceTB/SmolLM2-135M-Instruct
# Any flags of `headrace serve`, by their names.
config:
  log-format: json
  drain-timeout: 30

# The server needs API keys. Name a Secret that has them under `api-key`, or give them here, separated by commas.
apiKey:
  existingSecret: ""
  value: ""
# More environment variables, such as HF_TOKEN, in the form that a container takes.
env: []

resources:
  limits:
    nvidia.com/gpu: 1
nodeSelector: {}
tolerations: []

# Every tensor passes through shared memory.
sharedMemory: 2Gi
# A download and the loading of the weights must fit into this time.
startupSeconds: 1800

# Checkpoints and compiled kernels. Without a claim, each new pod downloads them again.
cache:
  existingClaim: ""
  create: false
  size: 100Gi
  storageClassName: ""
  accessMode: ReadWriteMany # Pods on several nodes share it.

replicas: 1 # Autoscaling takes its place.
# The cluster must serve these metrics through the custom metrics API, as prometheus-adapter does.
autoscaling:
  enabled: false
  minReplicas: 1
  maxReplicas: 4
  # The average for each pod above which pods are added.
  targets:
    headrace_requests_waiting: 4
    headrace_requests_running: 128
  scaleDownSeconds: 600
