# Weights from a bucket, with each way to give a pool its credentials. Workers download into their cache.
poolDefaults:
  device: cuda
  cacheSize: 40Gi
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

pools:
  # On EKS, an IAM role that trusts the account RELEASE-worker-eks.
  - name: eks
    model: s3://weights/qwen3-8b
    adapters: {support: s3://weights/adapters/support}
    allowSources: [s3://weights/adapters]
    serviceAccount:
      create: true
      annotations: {eks.amazonaws.com/role-arn: "arn:aws:iam::111122223333:role/read-weights"}
  # On GKE, Workload Identity.
  - name: gke
    model: gs://weights/qwen3-4b
    serviceAccount:
      create: true
      annotations: {iam.gke.io/gcp-service-account: read-weights@my-project.iam.gserviceaccount.com}
  # On AKS, Workload ID, which also needs the label.
  - name: aks
    model: az://weights/qwen3-1.7b
    env:
      - {name: AZURE_STORAGE_ACCOUNT_NAME, value: myaccount}
    podLabels: {azure.workload.identity/use: "true"}
    serviceAccount:
      create: true
      annotations: {azure.workload.identity/client-id: 00000000-0000-0000-0000-000000000000}
  # Any S3 server. The Secret holds AWS_ENDPOINT_URL, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
  - name: keys
    model: s3://weights/runs/step-100
    # Without this, callers would know the model as step-100.
    settings: {model-name: assistant}
    envFrom:
      - secretRef: {name: bucket-keys}

# Only an admin key may add adapters.
apiKeys: {secret: baton-keys}
