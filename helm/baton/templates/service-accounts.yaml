{{- $pods := list (dict "root" . "workload" dict) (dict "root" . "workload" .Values.router "suffix" "-router") }}
{{- range include "baton.pools" . | fromJsonArray }}
{{- $pods = append $pods (dict "root" $ "workload" . "suffix" (printf "-worker-%s" .name)) }}
{{- end }}
{{- /* Several workloads may share an account, which is made once. */}}
{{- $accounts := dict }}
{{- range $pods }}
{{- $account := include "baton.serviceAccount" . | fromJson }}
{{- if $account.create }}
{{- $annotations := $account.annotations | default dict }}
{{- if and (hasKey $accounts $account.name) (not (deepEqual $annotations (get $accounts $account.name))) }}
{{- fail (printf "two service accounts are named %s and have different annotations; give each its own name" $account.name) }}
{{- end }}
{{- $_ := set $accounts $account.name $annotations }}
{{- end }}
{{- end }}
{{- range $name, $annotations := $accounts }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "baton.metadata" (dict "root" $ "name" $name "annotations" $annotations) | nindent 2 }}
automountServiceAccountToken: false
{{- end }}
