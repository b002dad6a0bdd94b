# DeepSeek-V2-Lite in FP8 on CPUs: a 31 GB download, and 17 GB of memory before the cache.
model:
  id: deepseek-v2-lite
  quantize: fp8
resources:
  requests: {cpu: "16", memory: 32Gi}
  limits: {cpu: "16", memory: 32Gi}
cache:
  size: 50Gi
