{{/* A node has room for one agent, so names are fixed. Takes (list $ component). */}}
{{- define "rhumb.metadata" -}}
name: rhumb-{{ index . 1 }}
labels:
  {{- include "rhumb.selector" (index . 1) | nindent 2 }}
  app.kubernetes.io/instance: {{ (index . 0).Release.Name | quote }}
  app.kubernetes.io/version: {{ (index . 0).Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ (index . 0).Release.Service }}
  {{- with omit ((index . 0).Values.commonLabels | default dict) "app.kubernetes.io/name" "app.kubernetes.io/component" "app.kubernetes.io/instance" "app.kubernetes.io/version" "app.kubernetes.io/managed-by" }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{- define "rhumb.namespaced" -}}
{{ include "rhumb.metadata" . }}
namespace: {{ (index . 0).Release.Namespace | quote }}
{{- end }}

{{- define "rhumb.selector" -}}
app.kubernetes.io/name: rhumb
app.kubernetes.io/component: {{ . }}
{{- end }}

{{/* The start of a pod template. Takes (list $ component values). */}}
{{- define "rhumb.pod" -}}
{{- $values := index . 2 -}}
metadata:
  {{- $own := set (include "rhumb.selector" (index . 1) | fromYaml) "rhumb.dev/mesh" "disabled" }}
  labels: {{- merge $own ($values.podLabels | default dict) ((index . 0).Values.commonLabels | default dict) | toYaml | nindent 4 }}
  {{- with $values.podAnnotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  serviceAccountName: rhumb-{{ index . 1 }}
  enableServiceLinks: false
  priorityClassName: {{ $values.priorityClassName | quote }}
  nodeSelector: {{- toYaml $values.nodeSelector | nindent 4 }}
  {{- with $values.affinity }}
  affinity: {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- $tolerations := $values.tolerations | default list }}
  {{- with (index . 0).Values.startupTaint }}
  {{- $tolerations = append $tolerations (dict "key" . "operator" "Exists") }}
  {{- end }}
  tolerations: {{- toYaml $tolerations | nindent 4 }}
  {{- with (index . 0).Values.imagePullSecrets }}
  imagePullSecrets: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}

{{- define "rhumb.image" -}}
{{- $tag := .Values.image.tag -}}
image: {{ printf "%s:%v" .Values.image.repository (kindIs "string" $tag | ternary $tag (int64 $tag)) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{- define "rhumb.unprivileged" -}}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* A component's account, its two roles and their bindings. Takes (list $ component clusterRules rules annotations). */}}
{{- define "rhumb.rbac" -}}
{{- $ := index . 0 }}{{ $who := list $ (index . 1) }}{{ $annotations := index . 4 -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "rhumb.namespaced" $who | nindent 2 }}
  {{- with $annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- range $kind, $rules := dict "ClusterRole" (index . 2) "Role" (index . 3) }}
{{- $metadata := include (eq $kind "Role" | ternary "rhumb.namespaced" "rhumb.metadata") $who }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  {{- $metadata | nindent 2 }}
  {{- with $annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
rules: {{- include $rules $ | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  {{- $metadata | nindent 2 }}
  {{- with $annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: rhumb-{{ index $who 1 }}}
subjects:
  - {kind: ServiceAccount, name: rhumb-{{ index $who 1 }}, namespace: {{ $.Release.Namespace | quote }}}
{{- end }}
{{- end }}
