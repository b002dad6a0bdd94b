{{- if not (include "benthic.multiHost" .) }}
{{- $newClaims := include "benthic.newClaims" . | fromJsonArray }}
{{- $exclusiveClaim := false }}
{{- range $key := $newClaims }}
{{- if ne (get $.Values $key).accessMode "ReadWriteMany" }}
{{- $exclusiveClaim = true }}
{{- if or $.Values.autoscaling.enabled (gt (int $.Values.replicas) 1) }}
{{- fail (printf "Replicas share the claim that %[1]s.size creates: set %[1]s.accessMode to ReadWriteMany, or unset %[1]s.size" $key) }}
{{- end }}
{{- end }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "benthic.name" . }}
  labels: {{- include "benthic.labels" . | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ add .Values.startupSeconds 600 }}
  strategy:
    {{- if .Values.strategy }}
    {{- toYaml .Values.strategy | nindent 4 }}
    {{- else if $exclusiveClaim }}
    type: Recreate
    {{- else }}
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
    {{- end }}
  selector:
    matchLabels: {{- include "benthic.selector" . | nindent 6 }}
  template: {{- include "benthic.pod" (dict "root" .) | nindent 4 }}
{{- range $key := $newClaims }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "benthic.claimName" (dict "root" $ "key" $key) }}
  labels: {{- include "benthic.labels" $ | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
spec: {{- include "benthic.claim" (get $.Values $key) | nindent 2 }}
{{- end }}
{{- end }}
