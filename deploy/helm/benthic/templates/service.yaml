apiVersion: v1
kind: Service
metadata:
  name: {{ include "benthic.name" . }}
  labels:
    {{- include "benthic.labels" . | nindent 4 }}
    app.kubernetes.io/component: api
  {{- with .Values.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http, appProtocol: {{ include "benthic.scheme" . }}}
  selector:
    {{- include "benthic.selector" . | nindent 4 }}
    {{- if include "benthic.multiHost" . }}
    # Only node 0 has a router.
    apps.kubernetes.io/pod-index: "0"
    {{- end }}
