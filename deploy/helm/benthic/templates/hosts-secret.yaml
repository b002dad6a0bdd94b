{{- if and (include "benthic.multiHost" .) (not .Values.multiHost.secret.secretName) }}
{{- $name := include "benthic.hostsSecret" . }}
{{- $key := .Values.multiHost.secret.key }}
{{- /* An upgrade keeps the secret, so that a pod that restarts can still join the pods that did not. */}}
{{- $kept := dig "data" $key "" (lookup "v1" "Secret" .Release.Namespace $name) }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "benthic.labels" . | nindent 4 }}
data:
  {{ quote $key }}: {{ $kept | default (randAlphaNum 48 | b64enc) | quote }}
{{- end }}
