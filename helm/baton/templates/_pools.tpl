{{/* The pools with their defaults filled in, as a JSON list. */}}
{{- define "baton.pools" -}}
{{- $pools := list -}}
{{- $names := list -}}
{{- range .Values.pools -}}
{{- if has .name $names }}{{ fail (printf "two pools are named %s; give each its own name" .name) }}{{ end -}}
{{- $pool := mergeOverwrite (dict "generates" true) (deepCopy $.Values.poolDefaults) (deepCopy .) -}}
{{- /* A volume has one source and an adapter one base model, so a pool's own replace the defaults whole. */ -}}
{{- range $key, $own := pick . "modelVolume" "cacheVolume" "kvDiskVolume" "sourceVolume" "adapters" "replicas" }}{{ $_ := set $pool $key $own }}{{ end -}}
{{- $names = append $names .name -}}
{{- $pools = append $pools $pool -}}
{{- end -}}
{{- toJson $pools -}}
{{- end }}

{{/* The name by which callers know a pool's model. Takes the pool. */}}
{{- define "baton.modelName" -}}
{{- $name := .model -}}
{{- if and (regexMatch "^(/|[a-z0-9]+://)" .model) (not .modelVolume) -}}
{{- $name = base .model | trimSuffix ".gguf" -}}
{{- end -}}
{{- get .settings "model-name" | default $name -}}
{{- end }}

{{/*
A worker's resources, as JSON. Takes the pool.

The default requests are not in values.yaml, where Helm would merge them with a pool's limits. A request could
then exceed its limit, or no longer equal it.
*/}}
{{- define "baton.workerResources" -}}
{{- $requests := dig "requests" dict .resources | default dict | deepCopy -}}
{{- $limits := dig "limits" dict .resources | default dict | deepCopy -}}
{{- $defaults := dict "cpu" 1 "memory" "2Gi" -}}
{{- if eq .device "cuda" -}}
{{- $defaults = dict "cpu" (mul 2 .tensorParallel) "memory" (printf "%dGi" (mul 8 .tensorParallel)) -}}
{{- $_ := set $limits .gpuResource .tensorParallel -}}
{{- end -}}
{{- if and .cacheSize (not .cacheVolume) }}{{ $_ := set $defaults "ephemeral-storage" .cacheSize }}{{ end -}}
{{- range $resource, $amount := $defaults -}}
{{- if not (or (hasKey $requests $resource) (hasKey $limits $resource)) }}{{ $_ := set $requests $resource $amount }}{{ end -}}
{{- end -}}
{{- $resources := omit .resources "requests" "limits" -}}
{{- with $requests }}{{ $_ := set $resources "requests" . }}{{ end -}}
{{- with $limits }}{{ $_ := set $resources "limits" . }}{{ end -}}
{{- toJson $resources -}}
{{- end }}
