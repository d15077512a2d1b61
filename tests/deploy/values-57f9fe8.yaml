# The defaults of release 57f9fe8, which `helm upgrade --reuse-values` puts in place of today's.
image:
  repository: baton
  tag: ""
  cudaTag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

clusterDomain: cluster.local
logFormat: json
env: []

router:
  replicas: 2
  service:
    type: ClusterIP
    grpcPort: 50051
    httpPort: 8000
    annotations: {}
  settings: {}
  maxConnectionAgeSeconds: 300
  preStopSeconds: 5
  shutdownGraceSeconds: 300
  maxUnavailable: 1
  resources:
    requests: {cpu: 500m, memory: 512Mi}
  env: []
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

pools:
  - name: default
    model: HuggingFaceTB/SmolLM2-360M-Instruct

poolDefaults:
  replicas: 2
  device: cpu
  tensorParallel: 1
  gpuResource: nvidia.com/gpu
  sharedMemory: 1Gi
  settings: {}
  modelVolume: {}
  modelPath: .
  cacheVolume: {}
  startupSeconds: 3600
  drainSeconds: 25
  minReadySeconds: 30
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  maxUnavailable: 1
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 8
    backlogPerWorker: 32
  resources: {}
  runtimeClassName: ""
  env: []
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

hub:
  tokenSecret: ""

apiKeys:
  secret: ""

tls:
  secret: ""
  requireClientCert: false

link:
  secret: ""
  tlsSecret: ""
  tlsServerName: baton-worker

monitoring:
  serviceMonitor: false
  alertRules: false
  labels: {}
  prometheusUrl: ""

networkPolicy:
  enabled: false
  callers: []
  scrapers: []

test:
  apiKeySecret: ""
  tlsSecret: ""
