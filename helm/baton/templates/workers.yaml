{{- range $pool := include "baton.pools" . | fromJsonArray }}
{{- $suffix := printf "-worker-%s" .name }}
{{- $name := printf "%s%s" (include "baton.name" $) $suffix }}
{{- $selector := printf "%s\nbaton/pool: %q" (include "baton.workerSelector" $) .name }}
{{- $secrets := include "baton.linkSecrets" $ | fromYaml }}
{{- $pod := dict "root" $ "workload" $pool "suffix" $suffix "selector" $selector }}
{{- $all := include "baton.sharedSettings" $ | fromYaml }}
{{- range list "baton.workerSettings" "baton.cacheSettings" "baton.adapterSettings" "baton.mediaSettings" }}
{{- $all = mergeOverwrite $all (include . $pool | fromYaml) }}
{{- end }}
{{- $all = mergeOverwrite $all .settings }}
{{- $settings := include "baton.toml" $all | trim }}
{{- $drainSeconds := get $all "drain-seconds" }}
{{- $emptyCache := dict "emptyDir" (ternary dict (dict "sizeLimit" .cacheSize) (empty .cacheSize)) }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "baton.metadata" (dict "root" $ "suffix" $suffix) | nindent 2 }}
data:
  baton.toml: | {{- $settings | nindent 4 }}
  {{- with .chatTemplate }}
  chat-template.jinja: {{ toJson . }}
  {{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "baton.metadata" (dict "root" $ "suffix" $suffix) | nindent 2 }}
spec:
  {{- include "baton.replicas" (dict "root" $ "name" $name "workload" $pool) | nindent 2 }}
  strategy:
    rollingUpdate: {{ toJson .rollingUpdate }}
  minReadySeconds: {{ .minReadySeconds }}
  progressDeadlineSeconds: {{ add .startupSeconds .minReadySeconds $drainSeconds 600 }}
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  template:
    metadata: {{- include "baton.podMetadata" (set $pod "config" (print $settings (.chatTemplate | default ""))) | nindent 6 }}
    spec:
      {{- include "baton.podIdentity" $pod | nindent 6 }}
      {{- include "baton.placement" $pod | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $drainSeconds 10 }}
      {{- with include "baton.initContainers" $pod }}{{ nindent 6 . }}{{ end }}
      containers:
        - name: worker
          {{- include "baton.container" $pod | nindent 10 }}
          args: [worker]
          {{- include "baton.environment" $pod | nindent 10 }}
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
          resources: {{ include "baton.workerResources" . }}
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
            {{- range .extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - {name: config, configMap: {name: {{ $name }}}}
        - {{ merge (dict "name" "cache") (.cacheVolume | default $emptyCache) | toJson }}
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
        {{- range .extraVolumes }}
        - {{ toJson . }}
        {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "baton.metadata" (dict "root" $ "suffix" $suffix) | nindent 2 }}
spec:
  maxUnavailable: {{ .maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- $selector | nindent 6 }}
{{- if .autoscaling.enabled }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {{- include "baton.metadata" (dict "root" $ "suffix" (printf "-%s" .name)) | nindent 2 }}
spec:
  scaleTargetRef: {name: {{ $name }}}
  minReplicaCount: {{ .autoscaling.minReplicas }}
  maxReplicaCount: {{ .autoscaling.maxReplicas }}
  triggers:
    - type: prometheus
      metadata:
        serverAddress: {{ required "autoscaling needs monitoring.prometheusUrl; set it too" $.Values.monitoring.prometheusUrl | quote }}
        {{- /* The maximum counts a router once, even if two jobs scrape it. */}}
        query: {{ printf "sum(max by (instance) (baton_router_backlog_requests{namespace=%q, service=%q, model=%q}))" $.Release.Namespace (include "baton.name" $) (include "baton.modelName" .) | quote }}
        threshold: {{ quote .autoscaling.backlogPerWorker }}
{{- end }}
{{- end }}
