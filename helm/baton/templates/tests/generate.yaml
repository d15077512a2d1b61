{{- $tls := dict "tls" .Values.test.tlsSecret }}
{{- $host := printf "%s.%s.svc" (include "baton.name" .) .Release.Namespace }}
{{- $pod := dict "root" . "workload" dict }}
{{- $hook := dict "helm.sh/hook" "test" "helm.sh/hook-delete-policy" "before-hook-creation" }}
apiVersion: v1
kind: Pod
metadata: {{- include "baton.metadata" (dict "root" . "suffix" "-test" "annotations" $hook) | nindent 2 }}
spec:
  {{- include "baton.podIdentity" $pod | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: generate
      {{- include "baton.container" $pod | nindent 6 }}
      command:
        - sh
        - -ec
        - 'for model; do baton generate --model "$model" --max-tokens 8 --raw Hello; done'
        - sh
        {{- range include "baton.pools" . | fromJsonArray }}
        {{- if .generates }}
        - {{ include "baton.modelName" . | quote }}
        {{- end }}
        {{- end }}
      env:
        - name: BATON_ROUTER
          value: {{ ternary "https" "http" (ne .Values.tls.secret "") }}://{{ $host }}:{{ .Values.router.service.grpcPort }}
        {{- with .Values.test.apiKeySecret }}
        - {name: BATON_API_KEY, valueFrom: {secretKeyRef: {name: {{ quote . }}, key: key}}}
        {{- end }}
        {{- if .Values.test.tlsSecret }}
        - {name: BATON_TLS_CA, value: /etc/baton/tls/ca.crt}
        {{- if .Values.tls.requireClientCert }}
        - {name: BATON_TLS_CLIENT_CERT, value: /etc/baton/tls/tls.crt}
        - {name: BATON_TLS_CLIENT_KEY, value: /etc/baton/tls/tls.key}
        {{- end }}
      volumeMounts: {{- include "baton.secretMounts" $tls | trim | nindent 8 }}
  volumes: {{- include "baton.secretVolumes" $tls | trim | nindent 4 }}
        {{- end }}
