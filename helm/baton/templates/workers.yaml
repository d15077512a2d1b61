{{- range $pool := include "baton.pools" . | fromJsonArray }}
{{- $suffix := printf "-worker-%s" .name }}
{{- $name := printf "%s%s" (include "baton.name" $) $suffix }}
{{- $selector := printf "%s\nbaton/pool: %q" (include "baton.workerSelector" $) .name }}
{{- $secrets := include "baton.linkSecrets" $ | fromYaml }}
{{- $own := dict "listen" "0.0.0.0:50061" "http-listen" "0.0.0.0:9091" "model" .model "device" .device "tensor-parallel" .tensorParallel "drain-seconds" .drainSeconds }}
{{- if .modelVolume }}
{{- $own = mergeOverwrite $own (dict "model" (printf "/model/%s" .modelPath | clean) "model-name" .model) }}
{{- end }}
{{- $all := mergeOverwrite (include "baton.sharedSettings" $ | fromYaml) $own (include "baton.cacheSettings" . | fromYaml) (include "baton.adapterSettings" . | fromYaml) (include "baton.mediaSettings" . | fromYaml) .settings }}
{{- $settings := include "baton.toml" $all | trim }}
{{- $drainSeconds := get $all "drain-seconds" }}
{{- $resources := deepCopy .resources }}
{{- if eq .device "cuda" }}
{{- $resources = mergeOverwrite $resources (dict "limits" (dict .gpuResource .tensorParallel)) }}
{{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "baton.metadata" (list $ $suffix) | nindent 2 }}
data:
  baton.toml: | {{- $settings | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "baton.metadata" (list $ $suffix) | nindent 2 }}
spec:
  {{- if not .autoscaling.enabled }}
  replicas: {{ .replicas }}
  {{- end }}
  strategy:
    rollingUpdate: {{ toJson .rollingUpdate }}
  minReadySeconds: {{ .minReadySeconds }}
  progressDeadlineSeconds: {{ add .startupSeconds .minReadySeconds $drainSeconds 600 }}
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- $selector | nindent 8 }}
      annotations: {{ merge (dict "checksum/settings" (sha256sum $settings)) .podAnnotations | toJson }}
    spec:
      {{- include "baton.pod" $ | nindent 6 }}
      {{- include "baton.placement" (list $pool $selector) | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $drainSeconds 10 }}
      containers:
        - name: worker
          {{- include "baton.image" (list $ .device) | nindent 10 }}
          args: [worker]
          env:
            {{- include "baton.env" (list $ $pool) | nindent 12 }}
            {{- with $.Values.hub.tokenSecret }}
            - {name: HF_TOKEN, valueFrom: {secretKeyRef: {name: {{ quote . }}, key: token}}}
            {{- end }}
          ports:
            - {name: link, containerPort: 50061}
            - {name: http, containerPort: 9091}
          startupProbe:
            grpc: {port: 50061}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: {{ div (add1 .startupSeconds) 2 }}
          readinessProbe:
            grpc: {port: 50061}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            grpc: {port: 50061, service: liveness}
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{ toJson $resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: config, mountPath: /etc/baton/config, readOnly: true}
            - {name: cache, mountPath: /var/cache/baton}
            {{- if eq .device "cuda" }}
            - {name: shm, mountPath: /dev/shm}
            {{- end }}
            {{- if .kvDiskTokens }}
            - {name: kv-disk, mountPath: /var/cache/baton-kv}
            {{- end }}
            {{- if .modelVolume }}
            - {name: model, mountPath: /model, readOnly: true}
            {{- end }}
            {{- if .sourceVolume }}
            - {name: sources, mountPath: /sources, readOnly: true}
            {{- end }}
            {{- include "baton.secretMounts" $secrets | trim | nindent 12 }}
      volumes:
        - {name: config, configMap: {name: {{ $name }}}}
        - {{ merge (dict "name" "cache") (.cacheVolume | default (dict "emptyDir" dict)) | toJson }}
        {{- if eq .device "cuda" }}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ .sharedMemory }}}}
        {{- end }}
        {{- if .kvDiskTokens }}
        - {{ merge (dict "name" "kv-disk") (.kvDiskVolume | default (dict "emptyDir" dict)) | toJson }}
        {{- end }}
        {{- with .modelVolume }}
        - {{ merge (dict "name" "model") . | toJson }}
        {{- end }}
        {{- with .sourceVolume }}
        - {{ merge (dict "name" "sources") . | toJson }}
        {{- end }}
        {{- include "baton.secretVolumes" $secrets | trim | nindent 8 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "baton.metadata" (list $ $suffix) | nindent 2 }}
spec:
  maxUnavailable: {{ .maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- $selector | nindent 6 }}
{{- if .autoscaling.enabled }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {{- include "baton.metadata" (list $ (printf "-%s" .name)) | nindent 2 }}
spec:
  scaleTargetRef: {name: {{ $name }}}
  minReplicaCount: {{ .autoscaling.minReplicas }}
  maxReplicaCount: {{ .autoscaling.maxReplicas }}
  triggers:
    - type: prometheus
      metadata:
        serverAddress: {{ required "autoscaling needs monitoring.prometheusUrl; set it too" $.Values.monitoring.prometheusUrl | quote }}
        query: {{ printf "sum(baton_router_backlog_requests{namespace=%q, service=%q, model=%q})" $.Release.Namespace (include "baton.name" $) (get $all "model-name" | default .model) | quote }}
        threshold: {{ quote .autoscaling.backlogPerWorker }}
{{- end }}
{{- end }}
