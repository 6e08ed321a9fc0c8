{{- /* Outside kube-system, GKE admits a pod of these classes only if a quota covers it. */ -}}
{{- if eq (.Values.platform | default "") "gke" }}
apiVersion: v1
kind: ResourceQuota
metadata: {{- include "rhumb.namespaced" (list $ "critical-pods") | nindent 2 }}
spec:
  # It is not meant as a limit: there is room for two agents on each node of the largest cluster.
  hard: {pods: "150000"}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [system-node-critical, system-cluster-critical]}
{{- end }}
