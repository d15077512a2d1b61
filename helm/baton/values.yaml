# docs/kubernetes.md explains these values, and examples/ has whole sets of them.

image:
  # Build it from deploy/Dockerfile, and push it where the cluster can pull it.
  repository: baton
  # Default: the chart's appVersion.
  tag: ""
  # For pools whose device is cuda. Default: the tag, followed by -cuda.
  cudaTag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

clusterDomain: cluster.local
logFormat: json
# More variables for every router and worker, such as OTEL_EXPORTER_OTLP_ENDPOINT or RUST_LOG.
env: []

router:
  replicas: 2
  service:
    type: ClusterIP
    grpcPort: 50051
    httpPort: 8000
    annotations: {}
  # Keys of `baton router`'s TOML file, such as max-queued-requests or tenants.
  settings: {}
  # The hosts that images' URLs may be fetched from, each HOST or HOST:PORT. Files and data: URLs need none.
  imageHosts: []
  # Callers dial again after this long, and so spread over new replicas. Open streams go on.
  maxConnectionAgeSeconds: 300
  # How long a stopping router still takes connections, while nodes remove it from the Service.
  preStopSeconds: 5
  # How long its streams may then go on.
  shutdownGraceSeconds: 300
  # The disruption budget.
  maxUnavailable: 1
  resources:
    requests: {cpu: 500m, memory: 512Mi}
  env: []
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

# Each pool is one Deployment of workers. It needs a name and a model, and may set any key of poolDefaults.
pools:
  - name: default
    model: HuggingFaceTB/SmolLM2-360M-Instruct

poolDefaults:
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
  # A volume for those. Default: an emptyDir, which goes with its pod.
  kvDiskVolume: {}
  # Keys of `baton worker`'s TOML file, such as revision, quantize, kv-bits or speculate.
  settings: {}
  # A volume that holds the checkpoint, such as {persistentVolumeClaim: {claimName: models}}.
  # With it nothing is downloaded, and `model` is only the name that callers use.
  modelVolume: {}
  # The checkpoint's folder or GGUF file inside that volume.
  modelPath: .
  # The LoRA adapters that each worker starts with, from a name to a hub id or a folder, such as
  # {support: /sources/support}. A pool's own replace these.
  adapters: {}
  # The folders and hub owners that `baton adapter add` and `baton update` may name, such as [/sources, my-team].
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
  # How long a worker may take to download and load its model.
  startupSeconds: 3600
  # How long a stopping worker goes on with the generations that no other takes over, as when the model
  # changes. It exits as soon as it has none.
  drainSeconds: 600
  # How long a new worker is ready before an old one stops, so that routers have found it in DNS.
  minReadySeconds: 30
  # With no spare GPU for a new worker, use {maxSurge: 0, maxUnavailable: 1}.
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  # The disruption budget.
  maxUnavailable: 1
  # Needs KEDA, and monitoring.prometheusUrl.
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 8
    # The model's queued and running requests for each worker.
    backlogPerWorker: 32
  # A CPU worker sizes its threads and its KV pool from the limits.
  resources: {}
  runtimeClassName: ""
  env: []
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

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
  # The labels by which your Prometheus selects them.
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
