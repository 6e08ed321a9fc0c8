# shellcheck shell=bash disable=SC2153
# A real Kubernetes on the hosts: pods in 10.224.80.0/21, Services in 10.0.0.0/16, Nodes with no podCIDR.
# With DUAL_STACK, pods are in fd00:224::80:0/108 too, and Services in fd00::121:0/112.

NODES=(node1 node2)
API=10.224.90.4

k() { on control kubectl "$@"; }

# credentials NAME SUBJECT [ALTERNATIVE_NAMES]
credentials() {
  local at=$WORK/pki/$1
  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 2 -subj "$2" \
    -CA "$WORK/pki/ca.crt" -CAkey "$WORK/pki/ca.key" -keyout "$at.key" -out "$at.crt" \
    -addext basicConstraints=CA:FALSE -addext "subjectAltName=${3:-DNS:$1}" 2>/dev/null
  install -m 600 /dev/stdin "$at.conf" <<EOF
apiVersion: v1
kind: Config
current-context: test
contexts: [{name: test, context: {cluster: test, user: test}}]
clusters: [{name: test, cluster: {server: "https://$API:6443", certificate-authority: $WORK/pki/ca.crt}}]
users: [{name: test, user: {client-certificate: $at.crt, client-key: $at.key}}]
EOF
}

# start_api_server PROGRAM PORT ETCD_PREFIX [SERVICE_RANGE]
start_api_server() {
  local pki=$WORK/pki
  start control "$1" --secure-port "$2" --etcd-prefix "$3" --etcd-servers http://127.0.0.1:2379 \
    --advertise-address $API --service-cluster-ip-range "${4:-10.0.0.0/16${DUAL_STACK:+,fd00::121:0/112}}" --authorization-mode Node,RBAC \
    --allow-privileged --client-ca-file "$pki/ca.crt" \
    --tls-cert-file "$pki/api.crt" --tls-private-key-file "$pki/api.key" \
    --service-account-issuer https://kubernetes.default.svc \
    --service-account-key-file "$pki/tokens.key" --service-account-signing-key-file "$pki/tokens.key" \
    --kubelet-client-certificate "$pki/admin.crt" --kubelet-client-key "$pki/admin.key" \
    --kubelet-preferred-address-types InternalIP --enable-aggregator-routing \
    --admission-control-config-file "$WORK/admission.yaml"
  await k --server "https://$API:$2" get --raw /readyz
}

# Starts kube-proxy, or restarts it in another mode.
kube_proxy() {
  local node
  for node in "${NODES[@]}"; do
    if on "$node" test -e /run/kube-proxy.pid; then
      stop "$node" kube-proxy
      on "$node" sh -c 'kube-proxy --cleanup; conntrack -D -d 10.0.121.0/24; true' &>/dev/null
    fi
    # The size of the conntrack table belongs to the whole machine.
    start "$node" kube-proxy --kubeconfig "$WORK/pki/kube-proxy.conf" --proxy-mode "$1" \
      --cluster-cidr "10.224.80.0/21${DUAL_STACK:+,fd00:224::80:0/108}" --conntrack-max-per-core 0 --oom-score-adj 0
  done
  for node in "${NODES[@]}"; do await on "$node" curl -ksm 1 https://10.0.0.1/; done
}

import_image() {
  local node
  for node in "${NODES[@]}"; do on "$node" ctr -n k8s.io images import - <"$1" >/dev/null; done
}

# Makes localhost/NAME:test from busybox, some programs, and the libraries that they need.
make_image() {
  local root=$WORK/image-$1 program programs=() library
  for program in busybox "${@:2}"; do programs+=("$(command -v "$program")"); done
  mkdir -p "$root"/{bin,tmp,run,etc,var/lib/nginx}
  cp "${programs[@]}" "$root/bin"
  printf 'root:x:0:0::/:/bin/sh\n' >"$root/etc/passwd"
  printf 'root:x:0:\n' >"$root/etc/group"
  # /bin/sh brings the loader, which some Go programs need although ldd lists nothing for them.
  while read -r library; do cp --parents --dereference "$library" "$root"; done \
    < <({ ldd /bin/sh "${programs[@]}" 2>/dev/null || :; } | grep -oP '\s\K/\S+' | sort -u)
  for program in $(busybox --list); do [[ -e $root/bin/$program ]] || ln -s busybox "$root/bin/$program"; done
  printf '#!/bin/sh\nexec sleep infinity\n' | install /dev/stdin "$root/bin/idle"
  "$ROOT/deploy/image.sh" "$root" "localhost/$1:test" /bin/idle "$root.tar"
  import_image "$root.tar"
  rm -r "$root" "$root.tar"
}

start_runtime() {
  local ranges="[{\"subnet\": \"10.224.8${1#node}.0/24\"}]" routes='{"dst": "0.0.0.0/0"}'
  [[ -z $DUAL_STACK ]] || ranges+=", [{\"subnet\": \"fd00:224::8${1#node}:0/112\"}]" routes+=', {"dst": "::/0"}'
  cp "$RHUMB_TOOLS"/current/lib/cni/{ptp,host-local,loopback} "$WORK/$1/opt/cni/bin"
  cat >"$WORK/$1/10-test.conflist" <<EOF
{"cniVersion": "1.0.0", "name": "test", "plugins": [{"type": "ptp",
  "ipam": {"type": "host-local", "ranges": [$ranges], "routes": [$routes]}}]}
EOF
  on "$1" install -D -m 644 "$1/10-test.conflist" /etc/cni/net.d/10-test.conflist
  on "$1" sysctl -qw net.ipv4.ip_forward=1 net.ipv4.icmp_ratelimit=0
  cat >"$WORK/containerd.toml" <<EOF
version = 2
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "localhost/tools:test"
  restrict_oom_score_adj = true
EOF
  start "$1" containerd --config "$WORK/containerd.toml"
  await on "$1" ctr version
}

start_kubelet() {
  start "$1" kubelet --config "$WORK/kubelet.yaml" --kubeconfig "$WORK/pki/$1.conf" \
    --node-ip "10.224.90.1${1#node}${DUAL_STACK:+,fd00:224::90:1${1#node}}" --node-labels "topology.kubernetes.io/zone=zone${1#node}"
}

start_kubernetes() {
  local pki=$WORK/pki name
  mkdir "$pki"
  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 2 -subj /CN=test \
    -keyout "$pki/ca.key" -out "$pki/ca.crt" 2>/dev/null
  openssl ecparam -name prime256v1 -genkey -noout -out "$pki/tokens.key"
  credentials api /CN=api "IP:$API,IP:10.0.0.1,DNS:kubernetes.default.svc"
  credentials admin /O=system:masters/CN=admin
  for name in kube-{controller-manager,scheduler,proxy}; do credentials "$name" "/CN=system:$name"; done
  for name in "${NODES[@]}"; do
    credentials "$name" "/O=system:nodes/CN=system:node:$name"
    start_runtime "$name"
  done

  # As on GKE, a pod of this class needs a quota.
  cat >"$WORK/admission.yaml" <<EOF
apiVersion: apiserver.config.k8s.io/v1
kind: AdmissionConfiguration
plugins: [{name: ResourceQuota, configuration: {apiVersion: apiserver.config.k8s.io/v1, kind: ResourceQuotaConfiguration,
  limitedResources: [{resource: pods, matchScopes: [{scopeName: PriorityClass, operator: In, values: [system-node-critical]}]}]}}]
EOF
  start control etcd --data-dir /run/etcd --logger zap \
    --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379
  start_api_server kube-apiserver 6443 /registry
  start control kube-controller-manager --kubeconfig "$pki/kube-controller-manager.conf" --leader-elect=false \
    --secure-port 0 --use-service-account-credentials --service-account-private-key-file "$pki/tokens.key" \
    --root-ca-file "$pki/ca.crt" --flex-volume-plugin-dir /var/lib/flexvolume --kube-api-qps 200 --kube-api-burst 200
  start control kube-scheduler --kubeconfig "$pki/kube-scheduler.conf" --leader-elect=false --secure-port 0
  make_image tools curl nginx h2load coredns
  cat >"$WORK/kubelet.yaml" <<EOF
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {x509: {clientCAFile: $pki/ca.crt}}
clusterDNS: [10.0.0.10]
clusterDomain: cluster.local
oomScoreAdj: 0
volumePluginDir: /var/lib/flexvolume
evictionHard: {memory.available: 10Mi}
imageGCHighThresholdPercent: 100
EOF
  for name in "${NODES[@]}"; do start_kubelet "$name"; done
  await k get serviceaccount default
  await k wait --for condition=Ready --timeout 5s "${NODES[@]/#/node/}"
  kube_proxy iptables
  printf '. {\n hosts /dev/null {\n 10.0.121.215 bar.onprem twin.onprem\n %s\n }\n}\n' "${DUAL_STACK:+fd00::121:215 bar.onprem}" >"$WORK/Corefile"
  start onprem coredns -conf "$WORK/Corefile"
  k apply -f - <"$HERE/dns.yaml" >/dev/null
  await on node1 busybox timeout 1 busybox nslookup -type=a kubernetes.default.svc.cluster.local 10.0.0.10
}
