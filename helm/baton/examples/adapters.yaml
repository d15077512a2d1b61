# One pool serves many fine-tunes of a model. The other serves a trainer, which gives it new weights as it goes.
poolDefaults:
  device: cuda
  cacheSize: 40Gi
  sourceVolume:
    # ReadWriteMany, so that trainers can write to it while workers read.
    persistentVolumeClaim: {claimName: weights}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

pools:
  - name: tuned
    model: Qwen/Qwen3-8B
    adapters:
      support: /sources/adapters/support
      sql: my-team/qwen3-8b-sql
    allowSources: [/sources/adapters, my-team]
    # LoRA rank 16 on every linear layer of this model takes 83 MiB, so host memory holds about 190 such adapters.
    adapterSlots: 16
    adapterMib: 96
    adapterHostMib: 16384
    resources:
      requests: {cpu: 4, memory: 48Gi}
  - name: rollouts
    model: Qwen/Qwen3-1.7B
    allowSources: [/sources/runs]
    resources:
      requests: {cpu: 4, memory: 16Gi}

# Only an admin key may add adapters or update weights.
apiKeys: {secret: baton-keys}
