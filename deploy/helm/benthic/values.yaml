image:
  # No image is published: build the Dockerfile, and push it to a registry of yours.
  repository: benthic
  # The default is the chart's appVersion, followed by -cuda if `gpus` is set and by -cpu if not.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

model:
  # A Hub id, a short name, owner/repo:TAG for a GGUF model, or a folder or a GGUF file in one of the volumes.
  id: HuggingFaceTB/SmolLM2-135M-Instruct
  revision: ""
  # fp8, int8 or int4 quantises while loading. A quantised checkpoint needs none.
  quantize: ""
  # The name that the API reports, in place of the id.
  servedName: ""

# Extra launcher flags, such as --max-total-tokens=8192, and extra environment variables in a container's syntax.
args: []
env: []

# Each `secretName` below names an existing Secret. Leave it empty to use no Hub token, API key or certificate.
hubToken:
  secretName: ""
  key: token
apiKey:
  secretName: ""
  key: key
# A file of API keys, one on each line. Each key has a prefix cache of its own.
apiKeyFile:
  secretName: ""
  key: keys
# A Secret of type kubernetes.io/tls, with which the pods serve HTTPS. Pods read it, and the API keys, only at start-up.
tls:
  secretName: ""

# The number of copies of the model. Autoscaling overrides it.
replicas: 1

# The number of GPUs in each pod. The model is sharded over all of them.
# AMD GPUs need an image of your own, with torch's ROCm build.
gpus: 0
gpuResource: nvidia.com/gpu
# The server sizes its thread pool and its KV cache from the limits, and from the whole node if there are none.
resources:
  requests: {cpu: "2", memory: 4Gi}
  limits: {memory: 4Gi}

multiHost:
  # The number of pods that share one copy of the model. Above 1, each replica is a StatefulSet.
  nodes: 1
  clusterDomain: cluster.local
  # The shared secret with which a replica's pods authenticate each other.
  # With no name, the chart creates a Secret, and keeps it on upgrades.
  # Name one of your own if the chart is only rendered, as by Argo CD: each rendering would generate a new secret.
  secret:
    secretName: ""
    key: secret
  networkPolicy:
    # NCCL and gloo have no authentication. Turn this off only if something else guards the pods' ports.
    enabled: true
    # The peers that may reach the HTTP port, in the syntax of a NetworkPolicy's `from`. Empty means everyone.
    clients: []

# The model cache, at /data. With neither a claim nor a size it is an emptyDir, and each new pod downloads again.
cache:
  # A claim that all pods share.
  existingClaim: ""
  readOnly: false
  # A size creates one claim for a Deployment, or one for each pod of a StatefulSet. Uninstalling keeps the claims.
  size: ""
  storageClass: ""
  accessMode: ReadWriteOnce

# The prefix cache on disk, at /prefix-cache. It is off by default, because its files hold what users wrote.
prefixCache:
  enabled: false
  # The most that each pod keeps, as a Kubernetes quantity. The volume must be a little larger.
  maxSize: 10G
  # A claim that all pods share. With neither a claim nor a size the volume is an emptyDir, which only outlives a
  # restart of the container.
  existingClaim: ""
  # A size creates one claim for a Deployment, or one for each pod of a StatefulSet. Uninstalling keeps the claims.
  size: ""
  storageClass: ""
  accessMode: ReadWriteOnce

# The size of /dev/shm, which NCCL needs. The part in use counts towards the memory limit.
sharedMemory: 1Gi

# How long the download and the load may take.
startupSeconds: 3600
shutdown:
  # The wait before SIGTERM, in which proxies learn that the pod is going.
  delaySeconds: 5
  # The time after SIGTERM in which running requests may finish.
  drainSeconds: 90

# The Deployment's update strategy. By default a new pod is ready before an old one goes, so the cluster needs room for
# one more pod. If the chart creates a ReadWriteOnce claim, the default is Recreate. For an existing ReadWriteOnce claim,
# set Recreate here.
strategy: {}

service:
  type: ClusterIP
  port: 80
  annotations: {}

podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

# Autoscaling needs an adapter that serves tgi_queue_size on the custom metrics API, such as prometheus-adapter.
autoscaling:
  enabled: false
  minReplicas: 1
  maxReplicas: 4
  # The target number of waiting sequences for each pod.
  targetQueueSize: 4
  # Scaling down waits this long, because a new pod takes minutes to load the model.
  scaleDownSeconds: 600

# A ServiceMonitor needs the Prometheus Operator.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}

# These meet the `restricted` Pod Security Standard. Any user id works.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

# These are passed to the pods unchanged.
podAnnotations: {}
podLabels: {}
serviceAccountName: ""
runtimeClassName: ""
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
topologySpreadConstraints: []
volumes: []
volumeMounts: []
