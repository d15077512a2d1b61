{{- $name := include "baton.name" . }}
{{- /* The prefixes of the HTTP APIs. /metrics is not among them, because it asks for no key. */}}
{{- $apiPaths := list "/v1" "/v2" "/rerank" "/tokenize" "/detokenize" }}

{{- /* Controllers choose a backend's protocol for a whole Ingress, so each port has its own. */}}
{{- range $key, $port := dict "ingress" "http" "grpcIngress" "grpc" }}
{{- $ingress := get $.Values $key | default dict }}
{{- if $ingress.enabled }}
{{- if not $ingress.hosts }}{{ fail (printf "%s is enabled and has no hosts; set %s.hosts" $key $key) }}{{ end }}
{{- $defaultPaths := list }}
{{- range ternary $apiPaths (list "/") (eq $port "http") }}{{ $defaultPaths = append $defaultPaths (dict "path" .) }}{{ end }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {{- include "baton.metadata" (dict "root" $ "suffix" (printf "-%s" $port) "annotations" $ingress.annotations) | nindent 2 }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $ingress.tls }}
  tls: {{ toJson . }}
  {{- end }}
  rules:
    {{- range $ingress.hosts }}
    - host: {{ quote .host }}
      http:
        paths:
          {{- range .paths | default $defaultPaths }}
          - path: {{ quote .path }}
            pathType: {{ .pathType | default "Prefix" }}
            backend: {service: {name: {{ $name }}, port: {name: {{ $port }}}}}
          {{- end }}
    {{- end }}
{{- end }}
{{- end }}

{{- range $key, $kind := dict "httpRoute" "HTTPRoute" "grpcRoute" "GRPCRoute" }}
{{- $route := get $.Values $key | default dict }}
{{- if $route.enabled }}
{{- if not $route.parentRefs }}{{ fail (printf "%s is enabled and names no Gateway; set %s.parentRefs" $key $key) }}{{ end }}
{{- $isHttp := eq $kind "HTTPRoute" }}
{{- $service := $.Values.router.service }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: {{ $kind }}
metadata: {{- include "baton.metadata" (dict "root" $ "annotations" $route.annotations) | nindent 2 }}
spec:
  parentRefs: {{ toJson $route.parentRefs }}
  {{- with $route.hostnames }}
  hostnames: {{ toJson . }}
  {{- end }}
  rules:
    - backendRefs:
        - {name: {{ $name }}, port: {{ ternary $service.httpPort $service.grpcPort $isHttp }}}
      {{- if $route.matches }}
      matches: {{ toJson $route.matches }}
      {{- else if $isHttp }}
      matches:
        {{- range $apiPaths }}
        - path: {type: PathPrefix, value: {{ . }}}
        {{- end }}
      {{- end }}
      {{- with $route.filters }}
      filters: {{ toJson . }}
      {{- end }}
      {{- with $route.timeouts }}
      timeouts: {{ toJson . }}
      {{- end }}
{{- end }}
{{- end }}
