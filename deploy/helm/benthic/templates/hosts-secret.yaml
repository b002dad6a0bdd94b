{{- if and (include "benthic.multiHost" .) (not .Values.multiHost.secret.secretName) }}
{{- $name := include "benthic.hostsSecret" . }}
{{- $key := .Values.multiHost.secret.key }}
{{- /* A pod that restarts after an upgrade must still be known to those that did not. */}}
{{- $kept := dig "data" $key "" (lookup "v1" "Secret" .Release.Namespace $name) }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "benthic.labels" . | nindent 4 }}
data:
  {{ quote $key }}: {{ $kept | default (randAlphaNum 48 | b64enc) | quote }}
{{- end }}
