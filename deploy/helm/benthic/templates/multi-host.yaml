{{- if include "benthic.multiHost" . }}
{{- $name := include "benthic.name" . }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-nodes
  labels: {{- include "benthic.labels" . | nindent 4 }}
spec:
  clusterIP: None
  # The pods must find each other to become ready.
  publishNotReadyAddresses: true
  selector: {{- include "benthic.selector" . | nindent 4 }}
{{- range $index := until (int .Values.replicas) }}
{{- $replica := printf "%s-%d" $name $index }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $replica }}
  labels: {{- include "benthic.labels" $ | nindent 4 }}
spec:
  serviceName: {{ $name }}-nodes
  replicas: {{ $.Values.multiHost.nodes }}
  podManagementPolicy: Parallel
  # A new pod refuses to join old ones, so replacing one at a time would stall. Delete a replica's pods together.
  updateStrategy: {type: OnDelete}
  selector:
    matchLabels:
      {{- include "benthic.selector" $ | nindent 6 }}
      benthic/replica: {{ $replica }}
  template: {{- include "benthic.pod" (dict "root" $ "replica" $replica) | nindent 4 }}
  {{- with include "benthic.newClaims" $ | fromJsonArray }}
  volumeClaimTemplates:
    {{- range $key := . }}
    - metadata: {name: {{ kebabcase $key }}}
      spec: {{- include "benthic.claim" (get $.Values $key) | nindent 8 }}
    {{- end }}
  {{- end }}
{{- if $.Values.multiHost.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $replica }}
  labels: {{- include "benthic.labels" $ | nindent 4 }}
spec:
  podSelector:
    matchLabels: {benthic/replica: {{ $replica }}}
  policyTypes: [Ingress]
  ingress:
    # A replica's own pods may reach every port, because gloo and NCCL choose their own.
    - from:
        - podSelector:
            matchLabels: {benthic/replica: {{ $replica }}}
    - ports:
        - port: http
      {{- with $.Values.multiHost.networkPolicy.clients }}
      from: {{- toYaml . | nindent 8 }}
      {{- end }}
{{- end }}
{{- end }}
{{- end }}
