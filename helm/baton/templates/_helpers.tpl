{{/*
Names, labels and replica counts.

`helm upgrade --reuse-values` renders these templates with an older chart's values, so every template must
work when a newer value is absent.
*/}}

{{- define "baton.appName" -}}
{{- .Values.nameOverride | default "baton" -}}
{{- end }}

{{/* The prefix of every object's name. It is short enough for a pool's name to follow within 63 characters. */}}
{{- define "baton.name" -}}
{{- $app := include "baton.appName" . -}}
{{- $name := ternary .Release.Name (printf "%s-%s" .Release.Name $app) (contains $app .Release.Name) -}}
{{- .Values.fullnameOverride | default $name | trunc 35 | trimSuffix "-" -}}
{{- end }}

{{/* A Deployment's selector is immutable, so a change to these labels would break upgrades. */}}
{{- define "baton.selector" -}}
app.kubernetes.io/name: {{ include "baton.appName" . | quote }}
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

{{/* An object's metadata. Takes a dict of root, and optionally suffix or name, labels and annotations. */}}
{{- define "baton.metadata" -}}
{{- $root := .root -}}
{{- $chart := dict
  "helm.sh/chart" (printf "%s-%s" $root.Chart.Name $root.Chart.Version | replace "+" "_" | trunc 63)
  "app.kubernetes.io/version" $root.Chart.AppVersion
  "app.kubernetes.io/managed-by" $root.Release.Service -}}
{{- $selector := include "baton.selector" $root | fromYaml -}}
name: {{ .name | default (print (include "baton.name" $root) (.suffix | default "")) }}
namespace: {{ $root.Release.Namespace | quote }}
labels: {{- mergeOverwrite $chart ($root.Values.commonLabels | default dict) $selector (.labels | default dict) | toYaml | nindent 2 }}
{{- with mergeOverwrite dict ($root.Values.commonAnnotations | default dict) (.annotations | default dict) }}
annotations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/*
A Deployment's `replicas` field. Takes a dict of root, name, and workload (the router's values or a pool).

Kubernetes resets a Deployment to one pod when an upgrade removes the field. So under an autoscaler the field
stays, and repeats the count that the cluster has.
*/}}
{{- define "baton.replicas" -}}
{{- $count := .workload.replicas -}}
{{- $autoscaling := .workload.autoscaling | default dict -}}
{{- if $autoscaling.enabled -}}
{{- $least := $autoscaling.minReplicas | default 2 | int -}}
{{- $most := $autoscaling.maxReplicas | default 8 | int -}}
{{- if gt $least $most -}}
{{- fail (printf "%s has minReplicas %d, which is above its maxReplicas %d" .name $least $most) -}}
{{- end -}}
{{- if not (kindIs "invalid" $count) -}}
{{- $live := lookup "apps/v1" "Deployment" .root.Release.Namespace .name -}}
{{- $count = dig "spec" "replicas" 0 $live | default (min $most (max $least $count)) -}}
{{- end -}}
{{- end -}}
{{- if not (kindIs "invalid" $count) -}}
replicas: {{ int $count }}
{{- end -}}
{{- end }}

{{/* Gives "true" if a pool autoscales and the user has not said that Prometheus already scrapes the routers. */}}
{{- define "baton.autoscalingNeedsScrape" -}}
{{- $needed := false -}}
{{- range include "baton.pools" . | fromJsonArray }}{{ $needed = or $needed .autoscaling.enabled }}{{ end -}}
{{- if and $needed (not .Values.monitoring.scrapedAlready) }}true{{ end -}}
{{- end }}

{{/*
Gives "true" if the release has a ServiceMonitor. Autoscaling turns it on, except in a cluster that is seen to
have KEDA and to lack the Prometheus operator, where the install would fail. The notes then warn.
*/}}
{{- define "baton.hasServiceMonitor" -}}
{{- $apis := .Capabilities.APIVersions -}}
{{- $lacksOperator := and ($apis.Has "keda.sh/v1alpha1") (not ($apis.Has "monitoring.coreos.com/v1")) -}}
{{- if or .Values.monitoring.serviceMonitor (and (include "baton.autoscalingNeedsScrape" .) (not $lacksOperator)) }}true{{ end -}}
{{- end }}
