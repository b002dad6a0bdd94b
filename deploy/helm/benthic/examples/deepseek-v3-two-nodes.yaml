# DeepSeek-V3, as published in FP8, on two nodes of eight 80 GB GPUs. Each pod downloads about 690 GB.
model:
  id: deepseek-ai/DeepSeek-V3
args:
  - --expert-parallel
  - --max-total-tokens=32768
  - --max-batch-prefill-tokens=4096
hubToken:
  secretName: hub-token
multiHost:
  nodes: 2
gpus: 8
# Add your cluster's RDMA resource to the limits, and its NCCL_* variables to `env`. Without them NCCL uses TCP.
resources:
  requests: {cpu: "32", memory: 256Gi}
  limits: {memory: 256Gi}
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
cache:
  size: 800Gi
sharedMemory: 16Gi
startupSeconds: 14400
