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

{{/* The next two templates are conditions: each gives "true" or nothing. */}}
{{- define "benthic.multiHost" -}}
{{ if gt (int .Values.multiHost.nodes) 1 }}true{{ end }}
{{- end }}

{{- define "benthic.createsClaims" -}}
{{ if and .Values.cache.size (not .Values.cache.existingClaim) }}true{{ end }}
{{- end }}
