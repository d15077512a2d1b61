{{/* Short enough for a pool's name to follow it within 63 characters. */}}
{{- define "baton.name" -}}
{{- ternary .Release.Name (printf "%s-baton" .Release.Name) (contains "baton" .Release.Name) | trunc 35 | trimSuffix "-" -}}
{{- end }}

{{- define "baton.selector" -}}
app.kubernetes.io/name: baton
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "baton.routerSelector" -}}
{{ include "baton.selector" . }}
app.kubernetes.io/component: router
{{- end }}

{{- define "baton.workerSelector" -}}
{{ include "baton.selector" . }}
app.kubernetes.io/component: worker
{{- end }}

{{/* Takes (list $ suffix). */}}
{{- define "baton.metadata" -}}
{{- $root := first . -}}
name: {{ include "baton.name" $root }}{{ last . }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "baton.selector" $root | nindent 2 }}
  app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $root.Release.Service }}
{{- end }}

{{/* The pools with their defaults filled in, as a JSON list. */}}
{{- define "baton.pools" -}}
{{- $pools := list -}}
{{- $names := list -}}
{{- range .Values.pools -}}
{{- if has .name $names }}{{ fail (printf "two pools are named %s; give each its own name" .name) }}{{ end -}}
{{- $pool := mergeOverwrite (deepCopy $.Values.poolDefaults) (deepCopy .) -}}
{{- /* A volume has one source and an adapter one base model, so a pool's replace the defaults instead of joining them. */ -}}
{{- range $key, $own := pick . "modelVolume" "cacheVolume" "kvDiskVolume" "sourceVolume" "adapters" }}{{ $_ := set $pool $key $own }}{{ end -}}
{{- $names = append $names .name -}}
{{- $pools = append $pools $pool -}}
{{- end -}}
{{- toJson $pools -}}
{{- end }}

{{/* Takes a pool, and gives the settings for its role and its tiers as YAML. Defaults are left to the worker. */}}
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

{{/* Takes a pool, and gives the settings for its adapters and its allowed sources as YAML. */}}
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

{{/* Takes a pool, and gives the settings for the images in its prompts as YAML. */}}
{{- define "baton.mediaSettings" -}}
{{- range $key, $size := dict "max-image-tokens" .maxImageTokens "image-cache-mib" .imageCacheMib }}
{{- if not (kindIs "invalid" $size) }}
{{ $key }}: {{ int64 $size }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes (list $ device). */}}
{{- define "baton.image" -}}
{{- $root := first . -}}
{{- $tag := $root.Values.image.tag | default $root.Chart.AppVersion -}}
{{- if eq (last .) "cuda" }}{{ $tag = $root.Values.image.cudaTag | default (printf "%s-cuda" $tag) }}{{ end -}}
image: {{ printf "%s:%s" $root.Values.image.repository $tag | quote }}
imagePullPolicy: {{ $root.Values.image.pullPolicy }}
securityContext:
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
{{- end }}

{{- define "baton.pod" -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with .Values.image.pullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- end }}

{{/* Takes (list router-or-pool selector). */}}
{{- define "baton.placement" -}}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- last . | nindent 8 }}
{{- range $key, $value := pick (first .) "nodeSelector" "tolerations" "affinity" "runtimeClassName" }}
{{- if $value }}
{{ $key }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes (list $ router-or-pool). */}}
{{- define "baton.env" -}}
- {name: BATON_CONFIG, value: /etc/baton/config/baton.toml}
{{- range concat (first .).Values.env (last .).env }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{/* The settings that routers and workers have alike, as YAML. */}}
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

{{/* The Secrets that routers and workers mount, as YAML from a folder under /etc/baton to a name. */}}
{{- define "baton.linkSecrets" -}}
link: {{ .Values.link.secret | default (printf "%s-link" (include "baton.name" .)) | quote }}
link-tls: {{ .Values.link.tlsSecret | quote }}
{{- end }}

{{/* Both take such a map. Whole Secrets are mounted, since a subPath would not follow a renewal. */}}
{{- define "baton.secretMounts" -}}
{{- range $folder, $secret := . }}{{ if $secret }}
- {name: {{ $folder }}, mountPath: /etc/baton/{{ $folder }}, readOnly: true}
{{- end }}{{ end }}
{{- end }}

{{- define "baton.secretVolumes" -}}
{{- range $folder, $secret := . }}{{ if $secret }}
- {name: {{ $folder }}, secret: {secretName: {{ quote $secret }}, defaultMode: 0440}}
{{- end }}{{ end }}
{{- end }}

{{/* Helm's toToml writes whole numbers as floats, which a count of tokens is not. */}}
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
