# DeepSeek-V2-Lite in FP8, on one GPU of 24 GB or more for each replica, scaled on the queue's length.
model:
  id: deepseek-v2-lite
  quantize: fp8
gpus: 1
resources:
  requests: {cpu: "4", memory: 16Gi}
  limits: {memory: 16Gi}
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
cache:
  size: 50Gi
  accessMode: ReadWriteMany
autoscaling:
  enabled: true
serviceMonitor:
  enabled: true
