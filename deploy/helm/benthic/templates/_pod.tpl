{{/* The pod template of the Deployment and the StatefulSets. It takes `root`, and a StatefulSet's name as `replica`. */}}
{{- define "benthic.pod" -}}
{{- $values := .root.Values -}}
metadata:
  labels:
    {{- include "benthic.selector" .root | nindent 4 }}
    {{- with .replica }}
    benthic/replica: {{ . }}
    {{- end }}
    {{- with $values.podLabels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
  {{- with $values.podAnnotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  automountServiceAccountToken: false
  enableServiceLinks: false
  {{- /* The extra 15 seconds let the launcher stop the shards, which get a minute to write out the prefix cache. */}}
  terminationGracePeriodSeconds: {{ add $values.shutdown.delaySeconds $values.shutdown.drainSeconds 15 (ternary 60 0 $values.prefixCache.enabled) }}
  securityContext: {{- toYaml $values.podSecurityContext | nindent 4 }}
  {{- with $values.image.pullSecrets }}
  imagePullSecrets: {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- range $field := list "serviceAccountName" "runtimeClassName" "priorityClassName" "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" }}
  {{- with get $values $field }}
  {{ $field }}: {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- end }}
  containers:
    - {{ include "benthic.container" . | nindent 6 | trim }}
  volumes:
    {{- if or $values.cache.existingClaim (and $values.cache.size (not .replica)) }}
    - name: cache
      persistentVolumeClaim:
        claimName: {{ $values.cache.existingClaim | default (include "benthic.name" .root) | quote }}
        {{- /* Without this, the kubelet would attach the claim for writing, and give all its files to the fsGroup. */}}
        readOnly: {{ $values.cache.readOnly }}
    {{- else if not $values.cache.size }}
    - name: cache
      emptyDir: {}
    {{- end }}
    {{- if $values.prefixCache.enabled }}
    {{- if or $values.prefixCache.existingClaim (and $values.prefixCache.size (not .replica)) }}
    - name: prefix-cache
      persistentVolumeClaim:
        claimName: {{ $values.prefixCache.existingClaim | default (include "benthic.claimName" (dict "root" .root "key" "prefixCache")) | quote }}
    {{- else if not $values.prefixCache.size }}
    - name: prefix-cache
      emptyDir: {}
    {{- end }}
    {{- end }}
    - name: scratch
      emptyDir: {}
    - name: shared-memory
      emptyDir: {medium: Memory, sizeLimit: {{ $values.sharedMemory | quote }}}
    {{- range $name, $secret := dict "api-keys" $values.apiKeyFile "tls" $values.tls }}
    {{- with $secret.secretName }}
    - name: {{ $name }}
      secret: {secretName: {{ quote . }}}
    {{- end }}
    {{- end }}
    {{- with $values.volumes }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end }}

{{- define "benthic.container" -}}
{{- $values := .root.Values -}}
{{- $tag := $values.image.tag | default (printf "%s-%s" .root.Chart.AppVersion (ternary "cuda" "cpu" (gt (int $values.gpus) 0))) -}}
{{- $scheme := include "benthic.scheme" .root | upper -}}
{{- $resources := deepCopy $values.resources -}}
{{- if $values.gpus }}
{{- $resources = merge $resources (dict "limits" (dict $values.gpuResource $values.gpus)) }}
{{- end -}}
name: benthic
image: {{ printf "%s:%s" $values.image.repository $tag | quote }}
imagePullPolicy: {{ $values.image.pullPolicy }}
args:
  - {{ printf "--model-id=%s" $values.model.id | quote }}
  {{- range $flag, $value := dict "revision" $values.model.revision "quantize" $values.model.quantize "served-model-name" $values.model.servedName }}
  {{- with $value }}
  - {{ printf "--%s=%s" $flag . | quote }}
  {{- end }}
  {{- end }}
  {{- if $values.gpus }}
  {{- /* With this flag, a pod whose torch cannot use the GPUs fails, and does not fall back to the CPU. */}}
  - --device=cuda
  - --num-shard={{ mul $values.gpus $values.multiHost.nodes }}
  {{- end }}
  {{- with .replica }}
  - --nnodes={{ $values.multiHost.nodes }}
  {{- /* The name is fully qualified, because a pod finds its own full name in /etc/hosts before DNS has it. */}}
  - --master-addr={{ . }}-0.{{ include "benthic.name" $.root }}-nodes.{{ $.root.Release.Namespace }}.svc.{{ $values.multiHost.clusterDomain }}
  {{- end }}
  - --hostname=0.0.0.0
  - --port=8080
  {{- if $values.apiKeyFile.secretName }}
  - {{ printf "--api-key-file=/run/benthic/api-keys/%s" $values.apiKeyFile.key | quote }}
  {{- end }}
  {{- if $values.tls.secretName }}
  - --tls-cert=/run/benthic/tls/tls.crt
  - --tls-key=/run/benthic/tls/tls.key
  {{- end }}
  {{- if $values.prefixCache.enabled }}
  - --prefix-cache-dir=/prefix-cache
  - --prefix-cache-size={{ $values.prefixCache.maxSize }}
  {{- end }}
  - --graceful-termination-timeout={{ int $values.shutdown.drainSeconds }}
  {{- range $values.args }}
  - {{ quote . }}
  {{- end }}
env:
  - {name: HF_HOME, value: /data}
  {{- if and $values.gpus (not $values.cache.readOnly) }}
  - {name: TRITON_CACHE_DIR, value: /data/triton}
  {{- end }}
  {{- if .replica }}
  - name: NODE_RANK
    valueFrom:
      fieldRef:
        fieldPath: metadata.labels['apps.kubernetes.io/pod-index']
  - name: MASTER_SECRET
    valueFrom:
      secretKeyRef: {name: {{ include "benthic.hostsSecret" .root | quote }}, key: {{ quote $values.multiHost.secret.key }}}
  {{- end }}
  {{- range $name, $secret := dict "HF_TOKEN" $values.hubToken "API_KEY" $values.apiKey }}
  {{- if $secret.secretName }}
  - name: {{ $name }}
    valueFrom:
      secretKeyRef: {name: {{ quote $secret.secretName }}, key: {{ quote $secret.key }}}
  {{- end }}
  {{- end }}
  {{- with $values.env }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
ports:
  - {name: http, containerPort: 8080}
startupProbe:
  httpGet: {path: /health/live, port: http, scheme: {{ $scheme }}}
  periodSeconds: 5
  timeoutSeconds: 2
  failureThreshold: {{ div (add $values.startupSeconds 4) 5 }}
readinessProbe:
  httpGet: {path: /health/ready, port: http, scheme: {{ $scheme }}}
  periodSeconds: 2
  timeoutSeconds: 2
  failureThreshold: 2
livenessProbe:
  httpGet: {path: /health/live, port: http, scheme: {{ $scheme }}}
  periodSeconds: 10
  timeoutSeconds: 5
  {{- /* When one node stops, the others close their ports and drain too. The probe must let them finish. */}}
  failureThreshold: {{ if .replica }}{{ add 3 (div (add $values.shutdown.drainSeconds 9) 10) }}{{ else }}3{{ end }}
{{- with $values.shutdown.delaySeconds }}
lifecycle:
  preStop:
    exec:
      command: [sleep, {{ int . | quote }}]
{{- end }}
terminationMessagePolicy: FallbackToLogsOnError
resources: {{- toYaml $resources | nindent 2 }}
securityContext: {{- toYaml $values.securityContext | nindent 2 }}
volumeMounts:
  - {name: cache, mountPath: /data, readOnly: {{ $values.cache.readOnly }}}
  {{- if $values.prefixCache.enabled }}
  - {name: prefix-cache, mountPath: /prefix-cache}
  {{- end }}
  - {name: scratch, mountPath: /tmp}
  - {name: shared-memory, mountPath: /dev/shm}
  {{- range $name, $secret := dict "api-keys" $values.apiKeyFile "tls" $values.tls }}
  {{- if $secret.secretName }}
  - {name: {{ $name }}, mountPath: /run/benthic/{{ $name }}, readOnly: true}
  {{- end }}
  {{- end }}
  {{- with $values.volumeMounts }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{/* The spec of a claim. It takes the values of `cache` or of `prefixCache`. */}}
{{- define "benthic.claim" -}}
accessModes: [{{ .accessMode }}]
{{- with .storageClass }}
storageClassName: {{ quote . }}
{{- end }}
resources:
  requests: {storage: {{ quote .size }}}
{{- end }}
