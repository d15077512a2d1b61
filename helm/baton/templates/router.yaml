{{- define "baton.routerSettings" -}}
{{ include "baton.sharedSettings" . }}
listen: 0.0.0.0:50051
http-listen: 0.0.0.0:8000
worker: ["{{ include "baton.name" . }}-workers.{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}.:50061"]
max-connection-age-seconds: {{ .Values.router.maxConnectionAgeSeconds }}
shutdown-grace-seconds: {{ .Values.router.shutdownGraceSeconds }}
{{- with .Values.router.imageHosts }}
image-host: {{ toJson . }}
{{- end }}
{{- if .Values.apiKeys.secret }}
api-keys-file: /etc/baton/api-keys/keys.toml
{{- end }}
{{- if .Values.tls.secret }}
tls-cert: /etc/baton/tls/tls.crt
tls-key: /etc/baton/tls/tls.key
{{- end }}
{{- if .Values.tls.requireClientCert }}
{{- $_ := required "tls.requireClientCert needs tls.secret; set it too" .Values.tls.secret }}
tls-client-ca: /etc/baton/tls/ca.crt
{{- end }}
{{- end }}

{{- $router := .Values.router }}
{{- $selector := include "baton.routerSelector" . }}
{{- $all := mergeOverwrite (include "baton.routerSettings" . | fromYaml) $router.settings }}
{{- $settings := include "baton.toml" $all | trim }}
{{- $secrets := merge (include "baton.linkSecrets" . | fromYaml) (dict "api-keys" .Values.apiKeys.secret "tls" .Values.tls.secret) }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "baton.metadata" (list . "-router") | nindent 2 }}
data:
  baton.toml: | {{- $settings | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "baton.metadata" (list . "-router") | nindent 2 }}
spec:
  replicas: {{ $router.replicas }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  # A router is ready once a worker is, which may take a long download.
  {{- $slowest := 0 }}
  {{- range include "baton.pools" . | fromJsonArray }}{{ $slowest = max $slowest .startupSeconds }}{{ end }}
  progressDeadlineSeconds: {{ add $slowest 600 }}
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- $selector | nindent 8 }}
      annotations: {{ merge (dict "checksum/settings" (sha256sum $settings)) $router.podAnnotations | toJson }}
    spec:
      {{- include "baton.pod" . | nindent 6 }}
      {{- include "baton.placement" (list $router $selector) | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $router.preStopSeconds (get $all "shutdown-grace-seconds") 10 }}
      containers:
        - name: router
          {{- include "baton.image" (list . "cpu") | nindent 10 }}
          args: [router]
          env: {{- include "baton.env" (list . $router) | nindent 12 }}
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
          volumeMounts:
            - {name: config, mountPath: /etc/baton/config, readOnly: true}
            {{- include "baton.secretMounts" $secrets | trim | nindent 12 }}
      volumes:
        - {name: config, configMap: {name: {{ include "baton.name" . }}-router}}
        {{- include "baton.secretVolumes" $secrets | trim | nindent 8 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "baton.metadata" (list . "-router") | nindent 2 }}
spec:
  maxUnavailable: {{ $router.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- $selector | nindent 6 }}
