{{- if .Values.autoscaling.enabled }}
{{- if include "benthic.multiHost" . }}
{{- fail "autoscaling adds single pods, so it does not work with multiHost.nodes above 1: set replicas" }}
{{- end }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ include "benthic.name" . }}
  labels: {{- include "benthic.labels" . | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "benthic.name" . }}}
  minReplicas: {{ .Values.autoscaling.minReplicas }}
  maxReplicas: {{ .Values.autoscaling.maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric: {name: tgi_queue_size}
        target: {type: AverageValue, averageValue: {{ quote .Values.autoscaling.targetQueueSize }}}
  behavior:
    scaleDown:
      stabilizationWindowSeconds: {{ .Values.autoscaling.scaleDownSeconds }}
      # An empty queue does not say how many pods are spare, so they go one at a time.
      policies:
        - {type: Pods, value: 1, periodSeconds: 300}
{{- end }}
