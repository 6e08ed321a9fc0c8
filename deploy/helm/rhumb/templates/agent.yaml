{{- define "rhumb.agent.clusterRules" -}}
- {apiGroups: [rhumb.dev], resources: [destinations], verbs: [get, watch, update]}
{{- end }}
{{- define "rhumb.agent.rules" -}}
- {apiGroups: [apps], resources: [daemonsets], resourceNames: [rhumb-agent], verbs: [get]}
{{- end }}
{{- $agent := .Values.agent -}}
{{- range $ports := $agent.proxiedPorts }}
{{- $ends := splitList "-" (toString $ports) }}
{{- if not (and (ge (atoi (first $ends)) 1) (le (atoi (first $ends)) (atoi (last $ends))) (le (atoi (last $ends)) 65535)) }}
{{- fail (printf "agent.proxiedPorts: %v is neither a port from 1 to 65535 nor a rising range of them" $ports) }}
{{- end }}
{{- end -}}
{{- $platform := .Values.platform | default "" -}}
{{- $cniBinDirs := dict "gke" "/home/kubernetes/bin" "k3s" "/var/lib/rancher/k3s/data/cni" -}}
{{- $cniConfDirs := dict "k3s" "/var/lib/rancher/k3s/agent/etc/cni/net.d" -}}
{{ include "rhumb.rbac" (list $ "agent" "rhumb.agent.clusterRules" "rhumb.agent.rules" dict) }}
{{- if eq $agent.priorityClassName "rhumb-agent" }}
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata: {{- include "rhumb.metadata" (list $ "agent") | nindent 2 }}
description: The highest priority that a class of one's own can have. An upgrade waits for room on a full node.
value: 1000000000
preemptionPolicy: Never
{{- end }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "rhumb.namespaced" (list $ "agent") | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "rhumb.selector" "agent" | nindent 6 }}
  updateStrategy:
    type: RollingUpdate
    # The new agent starts beside the old one, and takes its connections over. With a surge,
    # Kubernetes also replaces a deleted pod while that is still running.
    rollingUpdate: {maxUnavailable: 0, maxSurge: {{ $agent.maxSurge }}}
  template:
    {{- include "rhumb.pod" (list $ "agent" $agent) | nindent 4 }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      # Room for the longest wait, which is an uninstall's for the other nodes. The agent exits when it is done.
      terminationGracePeriodSeconds: {{ add $agent.drainSeconds 180 }}
      containers:
        - name: agent
          {{- include "rhumb.image" . | nindent 10 }}
          args:
            - agent
            - --supervise
            - --node-name=$(NODE_NAME)
            - --destination=https://rhumb-destination.{{ .Release.Namespace }}.svc:8443
            - --destination-ca=/rhumb.d/ca.crt
            - --token-file=/rhumb.d/token
            - --daemon-set={{ .Release.Namespace }}/rhumb-agent
            - --netns-dir=/host/netns
            - --cni-bin-dir=/host/cni/bin
            - --cni-conf-dir=/host/cni/net.d
            - --admin={{ $agent.adminAddress }}:{{ $agent.adminPort }}
            - --admin-socket=/rhumb.run/admin
            - --max-connections-per-pod={{ int $agent.maxConnectionsPerPod }}
            - --drain-seconds={{ $agent.drainSeconds }}
            - --dns-when-down={{ .Values.dnsWhenDown }}
            - --alias-grace-seconds={{ $agent.aliasGraceSeconds }}
            - --log-format={{ .Values.log.format }}
            - --log-level={{ .Values.log.level }}
            {{- with $agent.proxiedPorts }}
            - --proxied-ports={{ join "," . }}
            {{- end }}
            {{- with $agent.workers }}
            - --workers={{ . }}
            {{- end }}
            {{- if .Values.startupTaint }}
            - --lift-startup-taint
            {{- end }}
            {{- with (.Values.tracing).otlpEndpoint }}
            - {{ printf "--otlp-endpoint=%s" . | quote }}
            {{- end }}
            {{- if $agent.logConnections }}
            - --log-connections
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            {{- with $agent.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          # No port is declared, or the scheduler would not put two agents on a node. Nor could a
          # probe of the port tell which of them had answered.
          readinessProbe:
            exec: {command: [/rhumb, probe, /rhumb.run/admin, ready]}
            periodSeconds: 3
            timeoutSeconds: 5
          livenessProbe:
            exec: {command: [/rhumb, probe, /rhumb.run/admin, live]}
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{- toYaml $agent.resources | nindent 12 }}
          securityContext:
            runAsUser: 0
            privileged: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [NET_ADMIN, NET_BIND_SERVICE, NET_RAW, SYS_ADMIN, DAC_OVERRIDE]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: link, mountPath: /rhumb.d, readOnly: true}
            - {name: run, mountPath: /rhumb.run}
            - {name: netns, mountPath: /host/netns, mountPropagation: HostToContainer, readOnly: true}
            - {name: cni-bin, mountPath: /host/cni/bin}
            - {name: cni-conf, mountPath: /host/cni/net.d}
      volumes:
        - name: link
          projected:
            sources:
              # Made by the destination service when it first starts.
              - configMap: {name: rhumb-destination}
              - serviceAccountToken: {path: token, audience: rhumb.dev, expirationSeconds: 3600}
        - name: run
          emptyDir: {}
        - name: netns
          hostPath: {path: {{ $agent.netnsDir | quote }}, type: DirectoryOrCreate}
        - name: cni-bin
          hostPath: {path: {{ coalesce $agent.cniBinDir (get $cniBinDirs $platform) "/opt/cni/bin" | quote }}, type: Directory}
        - name: cni-conf
          hostPath: {path: {{ coalesce $agent.cniConfDir (get $cniConfDirs $platform) "/etc/cni/net.d" | quote }}, type: Directory}
