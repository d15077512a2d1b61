{{- $metadata := include "baton.metadata" (dict "root" . "labels" .Values.monitoring.labels) }}
{{- if include "baton.hasServiceMonitor" . }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- $metadata | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "baton.selector" . | nindent 6 }}
  endpoints:
    - {port: http, path: /metrics, interval: 15s}
{{- end }}
{{- if .Values.monitoring.alertRules }}
{{- $ours := printf `namespace=%q, service=~"%s(-workers)?"` .Release.Namespace (include "baton.name" .) }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- $metadata | nindent 2 }}
spec: {{- .Files.Get "files/alerts.yaml" | replace `namespace=~".*"` $ours | fromYaml | toYaml | nindent 2 }}
{{- end }}
