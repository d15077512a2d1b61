{{- with .Values.networkPolicy }}
{{- if .enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "baton.metadata" (dict "root" $ "suffix" "-workers") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "baton.workerSelector" $ | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: link}]
      from:
        - podSelector:
            matchLabels: {{- include "baton.routerSelector" $ | nindent 14 }}
        # Workers fetch KV pages from each other.
        - podSelector:
            matchLabels: {{- include "baton.workerSelector" $ | nindent 14 }}
    - ports: [{port: http}]
      from: {{ toJson .scrapers }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "baton.metadata" (dict "root" $ "suffix" "-router") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "baton.routerSelector" $ | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: grpc}, {port: http}]
      from: {{ toJson .callers }}
    # For `helm test`.
    - ports: [{port: grpc}]
      from:
        - podSelector:
            matchLabels: {{- include "baton.selector" $ | nindent 14 }}
    {{- with .scrapers }}
    - ports: [{port: http}]
      from: {{ toJson . }}
    {{- end }}
{{- end }}
{{- end }}
