{{- if not (include "benthic.multiHost" .) }}
{{- $exclusiveClaim := and (include "benthic.createsClaims" .) (ne .Values.cache.accessMode "ReadWriteMany") }}
{{- if and $exclusiveClaim (or .Values.autoscaling.enabled (gt (int .Values.replicas) 1)) }}
{{- fail "Replicas share the claim that cache.size creates: set cache.accessMode to ReadWriteMany, or unset cache.size" }}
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
{{- if include "benthic.createsClaims" . }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "benthic.name" . }}
  labels: {{- include "benthic.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
spec: {{- include "benthic.claim" . | nindent 2 }}
{{- end }}
{{- end }}
