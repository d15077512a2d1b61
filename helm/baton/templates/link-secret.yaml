{{- if not .Values.link.secret }}
{{- $existing := lookup "v1" "Secret" .Release.Namespace (printf "%s-link" (include "baton.name" .)) }}
apiVersion: v1
kind: Secret
metadata: {{- include "baton.metadata" (dict "root" . "suffix" "-link") | nindent 2 }}
data:
  secret: {{ dig "data" "secret" (randAlphaNum 48 | b64enc) $existing | quote }}
{{- end }}
