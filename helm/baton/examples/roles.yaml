# One model with prefill apart from decode. The prefill workers keep prefixes in host memory and on disk.
poolDefaults:
  device: cuda
  cacheSize: 24Gi
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

pools:
  - name: prefill
    model: Qwen/Qwen3-8B
    role: prefill
    replicas: 4
    # A token of this model takes 144 KiB, so these are 137 GiB and 1.1 TiB.
    kvHostTokens: 1000000
    kvDiskTokens: 8000000
    kvDiskVolume:
      ephemeral:
        volumeClaimTemplate:
          spec:
            accessModes: [ReadWriteOnce]
            storageClassName: local-nvme
            resources: {requests: {storage: 1250Gi}}
    resources:
      requests: {cpu: 8, memory: 176Gi}
  - name: decode
    model: Qwen/Qwen3-8B
    role: decode
    replicas: 4
    kvHostTokens: 0
    resources:
      requests: {cpu: 8, memory: 32Gi}

networkPolicy:
  enabled: true
