# A small model on single GPUs, and a large one on four GPUs a worker.
hub:
  tokenSecret: hugging-face

poolDefaults:
  device: cuda
  cacheVolume:
    # ReadWriteMany, so that each model is downloaded once. These two need a claim of 160Gi or more.
    persistentVolumeClaim: {claimName: model-cache}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

pools:
  - name: qwen-8b
    model: Qwen/Qwen3-8B
    replicas: 2
    resources:
      requests: {cpu: 4, memory: 32Gi}
  - name: llama-70b
    model: meta-llama/Llama-3.3-70B-Instruct
    replicas: 2
    tensorParallel: 4
    sharedMemory: 4Gi
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
    resources:
      requests: {cpu: 12, memory: 192Gi}
