image:
  # No image is published: build the Dockerfile, and push it to a registry of yours.
  repository: benthic
  # By default the chart's appVersion, with -cuda if there are `gpus` and -cpu if not.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

model:
  # A Hub id, a short name, or a folder in one of the volumes.
  id: HuggingFaceTB/SmolLM2-135M-Instruct
  revision: ""
  # fp8, int8 or int4 quantises while loading. A quantised checkpoint needs none.
  quantize: ""
  # The name that the API reports, in place of the id.
  servedName: ""

# More flags for the launcher, such as --max-total-tokens=8192, and more variables, as in a container.
args: []
env: []

# Each names a Secret that exists already. An empty name means no token, or no key.
hubToken:
  secretName: ""
  key: token
apiKey:
  secretName: ""
  key: key
# Several keys, one on each line. Each has a prefix cache of its own.
apiKeyFile:
  secretName: ""
  key: keys
# A Secret of type kubernetes.io/tls, with which the pods serve HTTPS. They read it, and the keys, when they start.
tls:
  secretName: ""

# Copies of the model. Autoscaling overrides it.
replicas: 1

# For each pod. The model is split over all of them. AMD's need an image of your own, with torch's ROCm build.
gpus: 0
gpuResource: nvidia.com/gpu
# The server sizes its threads and its cache from the limits, and from the whole node if there are none.
resources:
  requests: {cpu: "2", memory: 4Gi}
  limits: {memory: 4Gi}

multiHost:
  # Pods that share one copy of the model. Above 1, each replica is a StatefulSet.
  nodes: 1
  clusterDomain: cluster.local
  # What the pods prove to each other. With no name, the chart makes a Secret, and keeps it on upgrades.
  # Name one of your own if the chart is only rendered, as by Argo CD: each rendering would draw another.
  secret:
    secretName: ""
    key: secret
  networkPolicy:
    # The collectives between a replica's pods authenticate nobody. Turn this off only if something else guards them.
    enabled: true
    # Who may reach the HTTP port, as a NetworkPolicy's `from`. Empty means everyone.
    clients: []

# The model cache, at /data. With neither a claim nor a size it is an emptyDir, and each new pod downloads again.
cache:
  # A claim that all pods share.
  existingClaim: ""
  readOnly: false
  # Creates one claim for a Deployment, or one for each pod of a StatefulSet. Uninstalling keeps them.
  size: ""
  storageClass: ""
  accessMode: ReadWriteOnce

# /dev/shm, which NCCL needs. What is used of it counts towards the memory limit.
sharedMemory: 1Gi

# How long the download and the load may take.
startupSeconds: 3600
shutdown:
  # Before SIGTERM, for proxies to learn that the pod is going.
  delaySeconds: 5
  # After it, for running requests to finish.
  drainSeconds: 90

# The Deployment's. By default a new pod is ready before an old one goes, which needs room for one more.
# With a ReadWriteOnce claim of the chart's own, the default is Recreate. With an existing one, set that here.
strategy: {}

service:
  type: ClusterIP
  port: 80
  annotations: {}

podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

# Needs an adapter that serves tgi_queue_size on the custom metrics API, such as prometheus-adapter.
autoscaling:
  enabled: false
  minReplicas: 1
  maxReplicas: 4
  # Requests waiting, for each pod.
  targetQueueSize: 4
  # A pod is slow to come back.
  scaleDownSeconds: 600

# Needs the Prometheus Operator.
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

# Passed to the pods as they are.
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
