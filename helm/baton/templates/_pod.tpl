{{/*
The parts that routers' and workers' pods share. Unless its comment says otherwise, each takes a dict of:
  root      the chart's context
  workload  the router's values, or a pool
  suffix    what follows the release's name in the names of the workload's objects
  selector  the labels that select its pods, as YAML
*/}}

{{/* Also takes config, the text whose change must restart the pods. */}}
{{- define "baton.podMetadata" -}}
{{- $selector := fromYaml .selector -}}
{{- $labels := mergeOverwrite dict (.root.Values.commonLabels | default dict) (.workload.podLabels | default dict) -}}
{{- range $key, $_ := $selector -}}
{{- if hasKey $labels $key }}{{ fail (printf "the chart selects pods by the label %s; remove it from commonLabels and podLabels" $key) }}{{ end -}}
{{- end -}}
labels: {{- merge $selector $labels | toYaml | nindent 2 }}
annotations: {{ merge (dict "checksum/settings" (sha256sum .config)) .workload.podAnnotations | toJson }}
{{- end }}

{{/* The workload's own service account if it has one, and else the release's, as JSON with its name filled in. */}}
{{- define "baton.serviceAccount" -}}
{{- $account := .workload.serviceAccount | default dict -}}
{{- $suffix := .suffix -}}
{{- range list $account (.root.Values.serviceAccount | default dict) -}}
{{- if and .annotations (not .create) -}}
{{- fail "a serviceAccount has annotations, which the chart can put only on an account that it makes; set create: true" -}}
{{- end -}}
{{- end -}}
{{- if not (or $account.create $account.name) -}}
{{- $automount := $account.automount -}}
{{- $account = .root.Values.serviceAccount | default dict | deepCopy -}}
{{- $_ := set $account "automount" (or $automount $account.automount) -}}
{{- $suffix = "" -}}
{{- end -}}
{{- $name := $account.name -}}
{{- if $account.create }}{{ $name = $name | default (print (include "baton.name" .root) $suffix) }}{{ end -}}
{{- set (deepCopy $account) "name" $name | toJson -}}
{{- end }}

{{/*
Merges a workload's security context over the release's, as JSON, and leaves out the fields that are null.
Takes a dict of root, workload and key, which is podSecurityContext or securityContext.
*/}}
{{- define "baton.securityContext" -}}
{{- /* These repeat values.yaml, for an upgrade that reuses values from before it had them. */ -}}
{{- $fallbacks := dict
  "podSecurityContext" (dict "runAsNonRoot" true "runAsUser" 65532 "runAsGroup" 65532 "fsGroup" 65532
    "fsGroupChangePolicy" "OnRootMismatch" "seccompProfile" (dict "type" "RuntimeDefault"))
  "securityContext" (dict "readOnlyRootFilesystem" true "allowPrivilegeEscalation" false
    "capabilities" (dict "drop" (list "ALL"))) -}}
{{- $context := get .root.Values .key | default (get $fallbacks .key) | deepCopy -}}
{{- $context = mergeOverwrite $context (get .workload .key | default dict) -}}
{{- range $field, $value := $context }}{{ if kindIs "invalid" $value }}{{ $_ := unset $context $field }}{{ end }}{{ end -}}
{{- toJson $context -}}
{{- end }}

{{/* Who a pod runs as. The pod of `helm test` has this part too. */}}
{{- define "baton.podIdentity" -}}
{{- $account := include "baton.serviceAccount" . | fromJson -}}
{{- with $account.name -}}
serviceAccountName: {{ quote . }}
{{ end -}}
automountServiceAccountToken: {{ $account.automount | default false }}
enableServiceLinks: false
securityContext: {{ include "baton.securityContext" (dict "root" .root "workload" .workload "key" "podSecurityContext") }}
{{- with .root.Values.image.pullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- end }}

{{/* Where a pod runs. A spread constraint without a labelSelector counts the workload's own pods. */}}
{{- define "baton.placement" -}}
{{- $overNodes := dict "maxSkew" 1 "topologyKey" "kubernetes.io/hostname" "whenUnsatisfiable" "ScheduleAnyway" -}}
{{- $ownPods := dict "matchLabels" (fromYaml .selector) -}}
topologySpreadConstraints:
{{- range .workload.topologySpreadConstraints | default (list $overNodes) }}
  - {{ set (deepCopy .) "labelSelector" (.labelSelector | default $ownPods) | toJson }}
{{- end }}
{{- range $key, $value := pick .workload "nodeSelector" "tolerations" "affinity" "runtimeClassName" "priorityClassName" }}
{{- if $value }}
{{ $key }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes the chart's context. */}}
{{- define "baton.repository" -}}
{{- $repository := .Values.image.repository -}}
{{- if not $repository -}}
{{- /* An older chart defaulted to `baton`. A release that runs that image, loaded onto its nodes, keeps it. */ -}}
{{- $live := lookup "apps/v1" "Deployment" .Release.Namespace (printf "%s-router" (include "baton.name" .)) -}}
{{- range dig "spec" "template" "spec" "containers" list $live -}}
{{- if hasPrefix "baton:" .image }}{{ $repository = "baton" }}{{ end -}}
{{- end -}}
{{- end -}}
{{- required "image.repository is not set; build deploy/Dockerfile, push the image where the cluster can pull it, and name it there" $repository -}}
{{- end }}

{{/* The image and the security context of a container. */}}
{{- define "baton.container" -}}
{{- $image := .root.Values.image -}}
{{- $tag := $image.tag | default .root.Chart.AppVersion -}}
{{- if eq (.workload.device | default "cpu") "cuda" }}{{ $tag = $image.cudaTag | default (printf "%s-cuda" $tag) }}{{ end -}}
image: {{ printf "%s:%s" (include "baton.repository" .root) $tag | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
securityContext: {{ include "baton.securityContext" (dict "root" .root "workload" .workload "key" "securityContext") }}
{{- end }}

{{/* An init container takes the main container's image and security context, unless it has its own. */}}
{{- define "baton.initContainers" -}}
{{- $main := include "baton.container" . | fromYaml -}}
{{- with .workload.initContainers -}}
initContainers:
{{- range . }}
{{- $container := deepCopy . }}
{{- $inherited := ternary $main (pick $main "securityContext") (empty .image) }}
{{- range $key, $value := $inherited }}{{ if not (hasKey $container $key) }}{{ $_ := set $container $key $value }}{{ end }}{{ end }}
  - {{ toJson $container }}
{{- end }}
{{- end -}}
{{- end }}

{{/* Ends with the list `env`, so that a caller can add to it. */}}
{{- define "baton.environment" -}}
{{- with .workload.envFrom -}}
envFrom: {{ toJson . }}
{{ end -}}
env:
  - {name: BATON_CONFIG, value: /etc/baton/config/baton.toml}
{{- range concat .root.Values.env .workload.env }}
  - {{ toJson . }}
{{- end }}
{{- end }}

{{/* The Secrets that routers and workers mount, as YAML from a folder under /etc/baton to a Secret's name. Takes the chart's context. */}}
{{- define "baton.linkSecrets" -}}
link: {{ .Values.link.secret | default (printf "%s-link" (include "baton.name" .)) | quote }}
link-tls: {{ .Values.link.tlsSecret | quote }}
{{- end }}

{{/* Takes a map like that of baton.linkSecrets. Whole Secrets are mounted, since a subPath would not follow a renewal. */}}
{{- define "baton.secretMounts" -}}
{{- range $folder, $secret := . }}{{ if $secret }}
- {name: {{ $folder }}, mountPath: /etc/baton/{{ $folder }}, readOnly: true}
{{- end }}{{ end }}
{{- end }}

{{/* Takes a map like that of baton.linkSecrets. */}}
{{- define "baton.secretVolumes" -}}
{{- range $folder, $secret := . }}{{ if $secret }}
- {name: {{ $folder }}, secret: {secretName: {{ quote $secret }}, defaultMode: 0440}}
{{- end }}{{ end }}
{{- end }}
