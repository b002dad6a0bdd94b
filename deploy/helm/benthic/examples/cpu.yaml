# DeepSeek-V2-Lite in FP8 on CPUs. docs/launcher.md has its download size, and docs/performance.md its memory.
model:
  id: deepseek-v2-lite
  quantize: fp8
resources:
  requests: {cpu: "16", memory: 32Gi}
  limits: {cpu: "16", memory: 32Gi}
cache:
  size: 50Gi
