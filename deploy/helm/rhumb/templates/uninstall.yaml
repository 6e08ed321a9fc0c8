{{- /* Exists only during an uninstall, which it makes wait until every agent has cleaned its node. */ -}}
{{- define "rhumb.uninstall.clusterRules" -}}
- {apiGroups: [""], resources: [pods], verbs: [list, patch]}
- {apiGroups: [""], resources: [nodes], verbs: [list]}
{{- end }}
{{- define "rhumb.uninstall.rules" -}}
- {apiGroups: [apps], resources: [daemonsets], resourceNames: [rhumb-agent], verbs: [get, delete]}
- {apiGroups: [""], resources: [pods/portforward], verbs: [get, create]}
{{- end }}
{{- $hook := dict "helm.sh/hook" "pre-delete" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" -}}
{{ include "rhumb.rbac" (list $ "uninstall" "rhumb.uninstall.clusterRules" "rhumb.uninstall.rules" $hook) }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "rhumb.namespaced" (list $ "uninstall") | nindent 2 }}
  annotations: {{- merge (dict "helm.sh/hook-weight" "1" "helm.sh/hook-output-log-policy" "hook-succeeded,hook-failed") $hook | toYaml | nindent 4 }}
spec:
  # A second attempt would find nothing left to report.
  backoffLimit: 0
  template:
    {{- include "rhumb.pod" (list $ "uninstall" .Values.destination) | nindent 4 }}
      restartPolicy: Never
      containers:
        - name: uninstall
          {{- include "rhumb.image" . | nindent 10 }}
          args: [cleanup, --daemon-set={{ .Release.Namespace }}/rhumb-agent]
          resources: {{- toYaml .Values.destination.resources | nindent 12 }}
          {{- include "rhumb.unprivileged" . | nindent 10 }}
