{{- $router := .Values.router }}
{{- $selector := include "baton.routerSelector" . }}
{{- $pod := dict "root" . "workload" $router "suffix" "-router" "selector" $selector }}
{{- $name := printf "%s-router" (include "baton.name" .) }}
{{- $all := mergeOverwrite (include "baton.routerSettings" . | fromYaml) $router.settings }}
{{- $settings := include "baton.toml" $all | trim }}
{{- $secrets := merge (include "baton.linkSecrets" . | fromYaml) (dict "api-keys" .Values.apiKeys.secret "tls" .Values.tls.secret) }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "baton.metadata" (dict "root" . "suffix" "-router") | nindent 2 }}
data:
  baton.toml: | {{- $settings | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "baton.metadata" (dict "root" . "suffix" "-router") | nindent 2 }}
spec:
  {{- include "baton.replicas" (dict "root" . "name" $name "workload" $router) | nindent 2 }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  # A router is ready once a worker is, which may take a long download.
  {{- $slowest := 0 }}
  {{- range include "baton.pools" . | fromJsonArray }}{{ $slowest = max $slowest .startupSeconds }}{{ end }}
  progressDeadlineSeconds: {{ add $slowest 600 }}
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  template:
    metadata: {{- include "baton.podMetadata" (set $pod "config" $settings) | nindent 6 }}
    spec:
      {{- include "baton.podIdentity" $pod | nindent 6 }}
      {{- include "baton.placement" $pod | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $router.preStopSeconds (get $all "shutdown-grace-seconds") 10 }}
      {{- with include "baton.initContainers" $pod }}{{ nindent 6 . }}{{ end }}
      containers:
        - name: router
          {{- include "baton.container" $pod | nindent 10 }}
          args: [router]
          {{- include "baton.environment" $pod | nindent 10 }}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: http, containerPort: 8000}
          startupProbe:
            grpc: {port: 50051, service: liveness}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 30
          readinessProbe:
            grpc: {port: 50051}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            grpc: {port: 50051, service: liveness}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:
              exec: {command: [sleep, {{ quote $router.preStopSeconds }}]}
          resources: {{ toJson $router.resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: config, mountPath: /etc/baton/config, readOnly: true}
            {{- include "baton.secretMounts" $secrets | trim | nindent 12 }}
            {{- range $router.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - {name: config, configMap: {name: {{ $name }}}}
        {{- include "baton.secretVolumes" $secrets | trim | nindent 8 }}
        {{- range $router.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "baton.metadata" (dict "root" . "suffix" "-router") | nindent 2 }}
spec:
  maxUnavailable: {{ $router.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- $selector | nindent 6 }}
{{- with $router.autoscaling }}
{{- if .enabled }}
{{- if not (or (dig "requests" "cpu" "" $router.resources) (dig "limits" "cpu" "" $router.resources)) }}
{{- fail "router.autoscaling measures CPU use against the routers' request; set router.resources.requests.cpu" }}
{{- end }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "baton.metadata" (dict "root" $ "suffix" "-router") | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $name }}}
  minReplicas: {{ .minReplicas | default 2 }}
  maxReplicas: {{ .maxReplicas | default 8 }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ .targetCPUUtilizationPercentage | default 70 }}}
    {{- range .extraMetrics }}
    - {{ toJson . }}
    {{- end }}
  {{- with .behavior }}
  behavior: {{ toJson . }}
  {{- end }}
{{- end }}
{{- end }}
