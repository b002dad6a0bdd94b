{{/* The name is kept short, because a StatefulSet's name plus Kubernetes' hash must fit a label's 63 characters. */}}
{{- define "benthic.name" -}}
{{- $name := ternary .Release.Name (printf "%s-benthic" .Release.Name) (contains "benthic" .Release.Name) -}}
{{- if gt (len $name) 46 -}}
{{- $name = printf "%s-%s" (trunc 39 $name) (sha256sum $name | trunc 6) -}}
{{- end -}}
{{- replace "." "-" $name -}}
{{- end }}

{{- define "benthic.selector" -}}
app.kubernetes.io/name: benthic
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "benthic.labels" -}}
{{ include "benthic.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end }}

{{- define "benthic.hostsSecret" -}}
{{ .Values.multiHost.secret.secretName | default (printf "%s-nodes" (include "benthic.name" .)) }}
{{- end }}

{{- define "benthic.scheme" -}}
{{ ternary "http" "https" (empty .Values.tls.secretName) }}
{{- end }}

{{/* This template is a condition: it gives "true" or nothing. */}}
{{- define "benthic.multiHost" -}}
{{ if gt (int .Values.multiHost.nodes) 1 }}true{{ end }}
{{- end }}

{{/* The keys of the values whose volumes need a new claim, as a JSON list. */}}
{{- define "benthic.newClaims" -}}
{{- $keys := list -}}
{{- range $key := ternary (list "cache" "prefixCache") (list "cache") .Values.prefixCache.enabled -}}
{{- $volume := get $.Values $key -}}
{{- if and $volume.size (not $volume.existingClaim) }}{{ $keys = append $keys $key }}{{ end -}}
{{- end -}}
{{ toJson $keys }}
{{- end }}

{{/* The name of a Deployment's claim. It takes `root`, and one of those keys as `key`. */}}
{{- define "benthic.claimName" -}}
{{ include "benthic.name" .root }}{{ if ne .key "cache" }}-{{ kebabcase .key }}{{ end }}
{{- end }}
