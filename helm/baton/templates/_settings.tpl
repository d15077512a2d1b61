{{/*
The keys of the routers' and the workers' TOML files, each part as YAML. A key that is left out gets Baton's own
default. A listener on [::] takes IPv4 too, and falls back to IPv4 alone on a node without IPv6.
*/}}

{{/* The settings that routers and workers have alike. */}}
{{- define "baton.sharedSettings" -}}
log-format: {{ .Values.logFormat }}
link-secret-file: /etc/baton/link/secret
{{- if .Values.link.tlsSecret }}
link-tls-cert: /etc/baton/link-tls/tls.crt
link-tls-key: /etc/baton/link-tls/tls.key
link-tls-ca: /etc/baton/link-tls/ca.crt
link-tls-server-name: {{ .Values.link.tlsServerName | quote }}
{{- end }}
{{- end }}

{{- define "baton.routerSettings" -}}
{{ include "baton.sharedSettings" . }}
listen: "[::]:50051"
http-listen: "[::]:8000"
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

{{/* The model, the device and the ports. Takes a pool. */}}
{{- define "baton.workerSettings" -}}
listen: "[::]:50061"
http-listen: "[::]:9091"
device: {{ .device }}
tensor-parallel: {{ int64 .tensorParallel }}
drain-seconds: {{ int64 .drainSeconds }}
model: {{ ternary .model (printf "/model/%s" .modelPath | clean) (empty .modelVolume) | quote }}
{{- if or .modelVolume (contains "://" .model) }}
model-name: {{ include "baton.modelName" . | quote }}
{{- end }}
{{- if .chatTemplate }}
{{- if hasKey .settings "chat-template" }}
{{- fail (printf "pool %s sets both chatTemplate and settings.chat-template; remove one" .name) }}
{{- end }}
chat-template: /etc/baton/config/chat-template.jinja
{{- end }}
{{- end }}

{{/* The role and the cache tiers. Takes a pool. */}}
{{- define "baton.cacheSettings" -}}
{{- if and .kvHostTokens (not (dig "requests" "memory" "" .resources)) (not (dig "limits" "memory" "" .resources)) }}
{{- fail (printf "pool %s sets kvHostTokens and asks for no memory; set resources.requests.memory to cover it" .name) }}
{{- end }}
{{- if and .kvDiskVolume (not .kvDiskTokens) }}
{{- fail (printf "pool %s has a kvDiskVolume and no kvDiskTokens; set that too" .name) }}
{{- end }}
{{- if ne (.role | default "both") "both" }}
role: {{ .role }}
{{- end }}
{{- if not (kindIs "invalid" .kvHostTokens) }}
kv-host-tokens: {{ int64 .kvHostTokens }}
{{- end }}
{{- if .kvDiskTokens }}
kv-disk: /var/cache/baton-kv/pages
kv-disk-tokens: {{ int64 .kvDiskTokens }}
{{- end }}
{{- end }}

{{/* The adapters and the allowed sources. Takes a pool. */}}
{{- define "baton.adapterSettings" -}}
{{- range concat (values (.adapters | default dict)) (.allowSources | default list) }}
{{- if and (regexMatch "^/sources(/|$)" .) (not $.sourceVolume) }}
{{- fail (printf "pool %s names %s and has no sourceVolume; set that too" $.name .) }}
{{- end }}
{{- end }}
{{- with .adapters }}
adapter:
  {{- range $name, $source := . }}
  - {{ printf "%s=%s" $name $source | quote }}
  {{- end }}
{{- end }}
{{- with .allowSources }}
allow-source: {{ toJson . }}
{{- end }}
{{- range $key, $size := dict "adapter-slots" .adapterSlots "adapter-mib" .adapterMib "adapter-host-mib" .adapterHostMib }}
{{- if not (kindIs "invalid" $size) }}
{{ $key }}: {{ int64 $size }}
{{- end }}
{{- end }}
{{- end }}

{{/* The sizes for images in prompts. Takes a pool. */}}
{{- define "baton.mediaSettings" -}}
{{- range $key, $size := dict "max-image-tokens" .maxImageTokens "image-cache-mib" .imageCacheMib }}
{{- if not (kindIs "invalid" $size) }}
{{ $key }}: {{ int64 $size }}
{{- end }}
{{- end }}
{{- end }}

{{/* Writes a map as TOML. Helm's toToml would write whole numbers as floats, which Baton refuses for a count. */}}
{{- define "baton.toml" -}}
{{- range $key, $value := . }}
{{ quote $key }} = {{ include "baton.tomlValue" $value }}
{{- end }}
{{- end }}

{{- define "baton.tomlValue" -}}
{{- if kindIs "map" . -}}
{{- $pairs := list -}}
{{- range $key, $value := . }}{{ $pairs = append $pairs (printf "%q = %s" $key (include "baton.tomlValue" $value)) }}{{ end -}}
{ {{ join ", " $pairs }} }
{{- else -}}
{{ toJson . }}
{{- end -}}
{{- end }}
