# docs/kubernetes.md explains these values, and examples/ has whole sets of them.

image:
  # Required. Build the image from deploy/Dockerfile, and push it where the cluster can pull it.
  # A released chart has its release's repository here.
  repository: ""
  # Default: the chart's appVersion.
  tag: ""
  # For pools whose device is cuda. Default: the tag, followed by -cuda.
  cudaTag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Replace `baton`, and the whole prefix, in the names of objects. Set them only at install.
nameOverride: ""
fullnameOverride: ""
# Labels for every object and pod, and annotations for every object.
commonLabels: {}
commonAnnotations: {}

# The account of every pod that has none of its own. Default: the namespace's `default`.
serviceAccount:
  create: false
  # With create, the default is the release's name. Without it, this names an account that exists.
  name: ""
  annotations: {}
  # Mounts a token for the Kubernetes API, which Baton itself never calls.
  automount: false

# For every pod, and every container. Set a field to null to leave it to the cluster, as OpenShift needs for the ids.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
securityContext:
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}

clusterDomain: cluster.local
logFormat: json
# More variables for every router and worker, such as OTEL_EXPORTER_OTLP_ENDPOINT or RUST_LOG.
env: []

router:
  # With autoscaling, this is only the count to start with. null leaves the field out of the Deployment.
  replicas: 2
  service:
    type: ClusterIP
    grpcPort: 50051
    httpPort: 8000
    annotations: {}
    # For a dual-stack Service. Default: the cluster's first family.
    ipFamilyPolicy: ""
    ipFamilies: []
  # Keys of `baton router`'s TOML file, such as max-queued-requests or tenants.
  settings: {}
  # The hosts that images' URLs may be fetched from, each HOST or HOST:PORT. Files and data: URLs need none.
  imageHosts: []
  # gRPC and HTTP callers dial again after this long, and so spread over new replicas. Open streams go on.
  maxConnectionAgeSeconds: 300
  # How long a stopping router still takes connections, while nodes remove it from the Service.
  preStopSeconds: 5
  # How long a stopping router's streams may then go on.
  shutdownGraceSeconds: 300
  # How many pods a node drain may evict at once.
  maxUnavailable: 1
  resources:
    requests: {cpu: 500m, memory: 512Mi}
  # A HorizontalPodAutoscaler on the routers' CPU use. It needs the cluster's metrics server.
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 8
    targetCPUUtilizationPercentage: 70
    # More entries of the autoscaler's `metrics`, and its `behavior`.
    extraMetrics: []
    behavior: {}
  # The keys from here on mean the same as those of poolDefaults.
  serviceAccount: {}
  env: []
  envFrom: []
  podLabels: {}
  podAnnotations: {}
  podSecurityContext: {}
  securityContext: {}
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []
  extraVolumes: []
  extraVolumeMounts: []
  initContainers: []

# Each pool is one Deployment of workers. It needs a name and a model, and may set any key of poolDefaults.
# The model is a hub id, or an s3://, gs:// or az:// URL.
pools:
  - name: default
    model: HuggingFaceTB/SmolLM2-360M-Instruct

poolDefaults:
  # With autoscaling, this is only the count to start with. null leaves the field out of the Deployment.
  replicas: 2
  # cpu or cuda.
  device: cpu
  # False for a model that embeds or reranks, so that `helm test` does not ask it to generate.
  generates: true
  # With cuda, each worker asks for this many GPUs.
  tensorParallel: 1
  gpuResource: nvidia.com/gpu
  # The size of /dev/shm, which NCCL uses between GPUs.
  sharedMemory: 1Gi
  # both, prefill or decode. A prefill pool hands its generations to the other pools of its model.
  role: both
  # The tokens of evicted KV that each worker keeps in host memory, which its memory request has to cover.
  # Default: the worker's own, which is none on a CPU.
  kvHostTokens: null
  # The tokens of KV that each worker keeps on disk.
  kvDiskTokens: 0
  # A volume for the KV on disk. Default: an emptyDir, which goes with its pod.
  kvDiskVolume: {}
  # Keys of `baton worker`'s TOML file, such as revision, quantize, kv-bits or speculate.
  settings: {}
  # Jinja text that replaces the model's chat template. --set-file reads it from a file.
  chatTemplate: ""
  # A volume that holds the checkpoint, such as {persistentVolumeClaim: {claimName: models}}.
  # With it nothing is downloaded, and `model` is only the name that callers use.
  modelVolume: {}
  # The checkpoint's folder or GGUF file inside that volume.
  modelPath: .
  # The LoRA adapters that each worker starts with, from a name to a hub id, a folder or a URL, such as
  # {support: /sources/support}. A pool's own replace these.
  adapters: {}
  # The folders, hub owners and buckets that `baton adapter add` and `baton update` may name, such as
  # [/sources, my-team, s3://weights/tuned].
  allowSources: []
  # A volume that holds adapters and new checkpoints. Workers see it read-only, at /sources.
  sourceVolume: {}
  # How many adapters a worker's device holds at once, and the MiB of each such slot on each GPU.
  # Default: the worker's own, which is 8 slots if adapters or allowSources is set, each for LoRA rank 64.
  adapterSlots: null
  adapterMib: null
  # The MiB of all adapters in a worker's host memory. Default: an eighth of its memory.
  adapterHostMib: null
  # The most tokens of an image, in a model that scales images freely. With 0 the pool serves only text.
  # Default: the model's.
  maxImageTokens: null
  # The MiB of encoded images in a worker's host memory. Default: a sixteenth of its memory, within 2048.
  imageCacheMib: null
  # A volume for downloads and compiled kernels. Default: an emptyDir, which goes with its pod.
  cacheVolume: {}
  # The size of that emptyDir, such as 160Gi. The pod also requests it, and so gets a node with that much disk.
  cacheSize: ""
  # How long a worker may take to download and load its model.
  startupSeconds: 3600
  # How long a stopping worker goes on with the generations that no other takes over, as when the model
  # changes. It exits as soon as it has none.
  drainSeconds: 600
  # How long a new worker is ready before an old one stops, so that routers have found it in DNS.
  minReadySeconds: 30
  # With no spare GPU for a new worker, use {maxSurge: 0, maxUnavailable: 1}.
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  # How many pods a node drain may evict at once.
  maxUnavailable: 1
  # Needs KEDA and monitoring.prometheusUrl. It also turns the ServiceMonitor on.
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 8
    # The model's queued and running requests for each worker.
    backlogPerWorker: 32
  # A CPU worker sizes its threads and its KV pool from the limits. Where neither a request nor a limit is set,
  # a CPU worker requests 1 core and 2Gi, and a GPU worker 2 cores and 8Gi for each GPU.
  resources: {}
  runtimeClassName: ""
  # An account for these pods alone, with the keys of the top-level serviceAccount. Default: that account.
  serviceAccount: {}
  env: []
  # Whole Secrets or ConfigMaps as variables, such as [{secretRef: {name: bucket-keys}}].
  envFrom: []
  podLabels: {}
  podAnnotations: {}
  # These two are merged over the top-level ones.
  podSecurityContext: {}
  securityContext: {}
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}
  # Default: over nodes, where possible. A constraint without a labelSelector counts the pool's own pods.
  topologySpreadConstraints: []
  extraVolumes: []
  extraVolumeMounts: []
  # An init container takes the main container's image and security context, unless it has its own.
  initContainers: []

# An Ingress for the HTTP APIs.
ingress:
  enabled: false
  className: ""
  annotations: {}
  # Each is {host: NAME}, and may have paths: [{path: /, pathType: Prefix}]. Default: the APIs, without /metrics.
  hosts: []
  tls: []

# An Ingress for gRPC, whose default path is /. Most controllers need an annotation to speak gRPC to a backend.
grpcIngress:
  enabled: false
  className: ""
  annotations: {}
  hosts: []
  tls: []

# A Gateway API route for the HTTP APIs.
httpRoute:
  enabled: false
  annotations: {}
  parentRefs: []
  hostnames: []
  # Default: the APIs, without /metrics.
  matches: []
  filters: []
  # 0s turns the gateway's own timeout off, which would cut long streams.
  timeouts: {request: 0s}

# A Gateway API route for gRPC.
grpcRoute:
  enabled: false
  annotations: {}
  parentRefs: []
  hostnames: []
  # Default: every method.
  matches: []
  filters: []

hub:
  # A Secret whose key `token` is a Hugging Face token, for gated and private models.
  tokenSecret: ""

apiKeys:
  # A Secret whose key `keys.toml` lists the API keys. Without it, anyone who reaches a router may use it.
  secret: ""

tls:
  # A Secret with tls.crt and tls.key, for both of the routers' ports.
  secret: ""
  # Takes only callers whose certificate that Secret's ca.crt has signed.
  requireClientCert: false

link:
  # A Secret whose key `secret` is the link secret. Default: the chart makes one, and keeps it across upgrades.
  secret: ""
  # A Secret with tls.crt, tls.key and ca.crt, for mutual TLS between routers and workers, and among workers.
  tlsSecret: ""
  # A DNS name in that certificate.
  tlsServerName: baton-worker

monitoring:
  # These two need the Prometheus operator.
  serviceMonitor: false
  alertRules: false
  # Says that your Prometheus scrapes the routers already, so that autoscaling adds no ServiceMonitor.
  scrapedAlready: false
  # The labels by which your Prometheus selects the ServiceMonitor and the rules.
  labels: {}
  # Where KEDA reads the backlog, such as http://prometheus-operated.monitoring:9090.
  prometheusUrl: ""

networkPolicy:
  # Lets only this release's routers and workers reach the workers' link.
  enabled: false
  # The peers that may reach the routers. Empty means any.
  callers: []
  # The peers that may read the metrics. Empty means any for workers, and the callers for routers.
  scrapers: []

# What `helm test` needs once keys or TLS are on.
test:
  # A Secret whose key `key` is an API key.
  apiKeySecret: ""
  # A Secret with ca.crt, and with tls.crt and tls.key if callers need a certificate.
  tlsSecret: ""

# More manifests to install with the release, each a map or a string. They may use template expressions.
extraObjects: []
