# shellcheck shell=bash disable=SC2016
# Nodes that are full, new or rebooted.

STARTUP_TAINT=rhumb.dev/agent-not-ready

taints_of() { k get node "$1" -o 'jsonpath={.spec.taints[*].key}'; }

phase_of() { k get pod -n "${1%/*}" "${1#*/}" -o 'jsonpath={.status.phase}'; }

# A user's pod takes all the room that node2 has left, so its new agent has to wait.
case_full_node() {
  local free
  free=$(k get node/node2 -o json | jq '.status.allocatable.cpu | tonumber * 1000')
  free=$((free - $(k describe node node2 | grep -oP '^  cpu +\K\d+(?=m )')))
  echo "{apiVersion: v1, kind: Pod, metadata: {namespace: other, name: filler}, spec: {nodeName: node2, terminationGracePeriodSeconds: 0,
    containers: [$(server '' "${free}m")]}}" | apply
  ready other filler
  agents >"$WORK/old-agents"
  k rollout restart -n rhumb-system daemonset rhumb-agent >/dev/null
  await has 'FailedScheduling.*rhumb-agent.*preemptionPolicy=Never' k get events -n rhumb-system
  is Running phase_of other/filler
  k delete pod -n other filler >/dev/null
  await is '' old_agents
}

# As a crash and a boot would leave it: no container runs, the kernel has no rules, and the network has written
# its configuration anew. The agent then cannot sync until the table `late` is deleted.
reboot_node2() {
  stop node2 kubelet
  on node2 sh -ec 'for task in $(ctr -n k8s.io tasks list -q); do ctr -n k8s.io tasks kill -s KILL "$task" || :; done
    while nft list tables | grep -q rhumb_agent; do sleep 0.1; done
    nft delete table inet rhumb_node
    nft "table inet late { chain c { type filter hook output priority 0; tcp dport 8443 reject; }; }"
    cp node2/10-test.conflist /etc/cni/net.d
    cat /proc/sys/kernel/random/uuid >/run/boot_id
    mount --bind /run/boot_id /proc/sys/kernel/random/boot_id' 2>/dev/null
  start_kubelet node2
}

restarts_of() { k get pod -n "${1%/*}" "${1#*/}" -o 'jsonpath={.status.containerStatuses[0].restartCount}'; }

case_startup_taint() {
  on control helm uninstall rhumb -n rhumb-system --ignore-not-found --wait >/dev/null
  k delete outboundpolicies --all >/dev/null
  k label namespace shop rhumb.dev/mesh=enabled --overwrite >/dev/null
  # The reboot takes foo down, and kube-proxy refuses calls to the address of a Service that has no endpoint.
  pod default/spare node1 | apply
  ready default spare
  k label pod -n default spare app=foo --overwrite >/dev/null
  k taint nodes --all "$STARTUP_TAINT:NoSchedule" >/dev/null
  # It says whom its first call has reached, at each start.
  echo '{apiVersion: v1, kind: Pod, metadata: {namespace: shop, name: eager}, spec: {nodeSelector: {kubernetes.io/hostname: node2},
    containers: [{name: main, image: "localhost/tools:test", command: [sh, -c, "curl -sm 9 10.0.121.215; echo; exec idle"]}]}}' | apply
  pod other/bystander node2 | apply
  await has 'FailedScheduling.*eager.*untolerated taint' k get events -n shop
  helm_install --set 'exclusionCIDRs={10.0.121.0/24}' --set "startupTaint=$STARTUP_TAINT"
  await is on-prem k logs -n shop eager
  await is '' taints_of node1
  is '' taints_of node2

  reboot_node2
  await has "$STARTUP_TAINT" taints_of node2
  await is 1 restarts_of other/bystander
  await has 'eager.*rhumb holds the pod back' k get events -n shop
  is 0 restarts_of shop/eager
  on node2 nft delete table inet late
  await is 1 restarts_of shop/eager
  await is on-prem k logs -n shop eager
  await is '' taints_of node2

  on control helm uninstall rhumb -n rhumb-system >/dev/null
  is 10-test.conflist on node2 ls /etc/cni/net.d
}
