# Terms: the agent is rhumb's process on each node, and the destination service is its control
# plane. A pod is enrolled, which means in the mesh, if it or its namespace is labelled
# rhumb.dev/mesh=enabled.

# The kill switch. false takes every pod out of the mesh, and uninstalls nothing. That also ends
# mTLS, AuthorizationPolicies and the fix for overlapping addresses. Masquerade stays on.
enabled: true

# aks, eks, gke, k3s or kind. It sets the nodes' CNI folders, and whatever else that platform needs.
# Empty suits any cluster that has the usual folders. `rhumb check` prints it.
platform: ""

# Exclusions: addresses that lead out of the cluster for every enrolled pod, even where a Service
# has the same address. Enrolled pods then reach such a Service only by its name.
exclusionCIDRs: []
# Domains whose names lead out of the cluster for every enrolled pod, such as corp.example.
externalDomains: []
# The ranges from which ClusterIPs are taken. The two settings above need this if the cluster has
# no ServiceCIDR objects, which is the default before Kubernetes 1.33. `rhumb check` prints it.
serviceCIDRs: []
# Pod ranges to add to those in the Node objects. No EgressPolicy takes a call to them. Give a list, or a
# comma-separated string as in Linkerd's chart.
clusterNetworks: []

# The DNS domain of Services' names.
clusterDomain: cluster.local
# A domain of your own for locality names, which resolve to a Service's pods in one zone:
# [POD.]SERVICE.NAMESPACE.ZONE.DOMAIN. Empty means off.
localityDomain: ""
# What happens to DNS while a node's agent is down, in pods that have an external domain or an
# exclusion inside the Service range.
#   destination: the destination service answers as the agent would. A lookup fails only if that
#                is out of reach, or is for a nameserver that it does not stand in for.
#   refuse:      every lookup fails, so that no call can reach the wrong host.
#   forward:     lookups work, but a call may reach the wrong host where two share an address.
dnsWhenDown: destination

# The key of a taint that your nodes register with, such as rhumb.dev/agent-not-ready. It is lifted
# when a node's agent is ready, and put back after a reboot. Empty means off. See docs/install.md.
startupTaint: ""

# docs/identity.md explains these.
mtls:
  # "off", permissive or strict, for namespaces with no rhumb.dev/mtls label. permissive uses mTLS
  # between enrolled pods and accepts plaintext too. strict refuses plaintext TCP.
  mode: permissive
  # The domain in every identity. Choose it at install: connections fail while a change rolls out.
  trustDomain: cluster.local
  # How long a pod's certificate lasts. It is renewed halfway through.
  certificateLifetime: 24h
  # The issuer, which is the CA that signs pods' certificates: a kubernetes.io/tls Secret in this
  # namespace. If this is empty, rhumb makes an issuer when it first starts.
  issuerSecret: ""
  # A ConfigMap in this namespace, with the root certificates to trust in place of the issuer's ca.crt.
  trustBundle:
    configMap: ""
    key: ca.crt

masquerade:
  # ip-masq-agent's ConfigMaps, as NAMESPACE/NAME. rhumb then does that program's job: it gives pods'
  # traffic the node's source address, except to the ranges that they exempt. Empty means off.
  configMaps: []

# The next three apply to every policy. docs/configuration.md explains them.
# Gets calls to company hosts through where kube-proxy would refuse them. The risk: NetworkPolicy
# and other firewall rules on the node cannot match those calls by the host's real address.
cloak: false
# Company hosts inside the Service range see the pod's address instead of the node's. They then need
# a route back to the pods.
keepPodAddress: false
# Allows an exclusion that covers a whole Service range. Enrolled pods then reach Services only by name.
shadowAllServices: false

# An alias is a substitute address that rhumb puts in a DNS answer, to tell a company host from a
# Service with the same address. These are the ranges for hosts' aliases (241.0.0.0/8 by default) and
# for Services' aliases (242.0.0.0/8). Give at most one prefix for IPv4 and one for IPv6 in each.
externalAliasPrefixes: []
serviceAliasPrefixes: []

image:
  repository: localhost/rhumb
  tag: dev
  pullPolicy: IfNotPresent
imagePullSecrets: []
# Labels for every object of the chart but its CRDs, and for its pods.
commonLabels: {}

log:
  format: text
  level: info

agent:
  # Threads that carry traffic. 0 means one for each CPU, up to 4.
  workers: 0
  # How long the connections that cannot move to another agent get to finish when an agent stops.
  # After that they are reset.
  drainSeconds: 10
  # How many nodes are upgraded at a time, as a number or a percentage. Each needs room for two
  # agents during its upgrade, and keeps its old agent until it has.
  maxSurge: 10%
  # The limit applies to each direction separately. Connections beyond it are reset.
  maxConnectionsPerPod: 100000
  # When a pod leaves the mesh, its aliases work until this long after it was last given one.
  aliasGraceSeconds: 300
  # Service ports that stay in the proxy even if they are plain TCP, such as [5432, 8000-8100].
  # [1-65535] turns the kernel path off.
  proxiedPorts: []
  # Logs one line when each proxied connection ends.
  logConnections: false
  # Where the agent serves /metrics, on the node's network. Prometheus needs 0.0.0.0. Any pod can
  # then read the metrics, which include the names of Services and pods.
  adminAddress: 127.0.0.1
  adminPort: 9440
  # Folders on the node. An empty one is the platform's: usually /opt/cni/bin and /etc/cni/net.d.
  netnsDir: /var/run/netns
  cniBinDir: ""
  cniConfDir: ""
  # There is no memory limit, because killing the agent would cut every proxied connection on its node.
  # The requests suit up to 500 nodes. See "Sizing" in docs/install.md.
  resources:
    requests: {cpu: 100m, memory: 96Mi}
  # The chart makes the class rhumb-agent, which never pre-empts a pod. With system-node-critical the
  # kubelet never evicts the agent, but each upgrade pre-empts a pod on every node that is full.
  priorityClassName: rhumb-agent
  nodeSelector: {kubernetes.io/os: linux}
  # This leaves out virtual nodes and Fargate, which run no DaemonSet.
  affinity: &real-nodes
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
          - matchExpressions:
              - {key: type, operator: NotIn, values: [virtual-kubelet]}
              - {key: eks.amazonaws.com/compute-type, operator: NotIn, values: [fargate]}
  tolerations: [{operator: Exists}]
  podAnnotations: {}
  podLabels: {}
  # More environment variables, as in a container's `env`.
  env: []

destination:
  replicas: 2
  # The addresses of any nameservers other than the cluster's that enrolled pods ask, such as those in
  # a pod's dnsConfig. The service stands in for these too while an agent is down.
  nameservers: []
  # The requests suit up to 500 nodes, and the limit 5,000. See "Sizing" in docs/install.md.
  resources:
    requests: {cpu: 100m, memory: 192Mi}
    limits: {memory: 2Gi}
  priorityClassName: system-cluster-critical
  nodeSelector: {kubernetes.io/os: linux}
  affinity: *real-nodes
  tolerations: [{key: CriticalAddonsOnly, operator: Exists}]
  podAnnotations: {}
  podLabels: {}
  env: []

tracing:
  # A collector that takes OTLP by gRPC, such as http://jaeger.tracing:4317. With one, each request that carries a
  # sampled traceparent gets a span. docs/traffic.md has the details.
  otlpEndpoint: ""

# docs/tools.md explains these. The first two need the Prometheus Operator's CRDs.
monitoring:
  # Needs agent.adminAddress to be 0.0.0.0 or "[::]".
  podMonitor: false
  alerts: false
  # Creates a ConfigMap that holds the dashboard, labelled for Grafana's sidecar to load.
  dashboard: false
  # Labels to add to all three, such as the one by which your Prometheus selects them.
  labels: {}
