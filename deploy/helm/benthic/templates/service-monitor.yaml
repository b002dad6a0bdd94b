{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "benthic.name" . }}
  labels:
    {{- include "benthic.labels" . | nindent 4 }}
    {{- with .Values.serviceMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "benthic.selector" . | nindent 6 }}
      app.kubernetes.io/component: api
  endpoints:
    - port: http
      path: /metrics
      interval: {{ .Values.serviceMonitor.interval }}
      {{- if .Values.tls.secretName }}
      scheme: https
      # A pod is scraped at its address, which no certificate names. The scrape sends no secret.
      tlsConfig: {insecureSkipVerify: true}
      {{- end }}
{{- end }}
