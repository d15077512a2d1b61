# One pool answers questions about images, and the other embeds text.
router:
  # Callers may give URLs on these hosts. Files and data: URLs need no setting.
  imageHosts: [images.example.com, "minio.storage.svc:9000"]
  # Files count here while their streams run.
  settings: {caller-memory-mib: 1024}
  resources:
    requests: {cpu: 1, memory: 2Gi}

pools:
  - name: vision
    model: Qwen/Qwen3-VL-8B-Instruct
    device: cuda
    cacheSize: 24Gi
    maxImageTokens: 2048
    imageCacheMib: 4096
    resources:
      requests: {cpu: 4, memory: 48Gi}
    tolerations:
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  - name: embeddings
    model: sentence-transformers/all-MiniLM-L6-v2
    generates: false
    resources:
      limits: {cpu: 4, memory: 2Gi}
