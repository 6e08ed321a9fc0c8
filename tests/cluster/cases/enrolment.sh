# shellcheck shell=bash
# Joining and leaving the mesh.

# A pod whose init container dials the contested address and a Service, once, at once.
eager_pod() {
  pod "$1" node1 "initContainers: [{name: first, image: 'localhost/tools:test',
    command: [sh, -c, 'curl -s 10.0.121.215; echo; curl -s 242.0.121.215; true']}]" "${2:-}"
}

first_words() { k logs -n "${1%/*}" "${1#*/}" -c first | paste -sd' '; }

case_new_pods() {
  local name
  {
    for name in shop/new-{1..3}; do eager_pod "$name"; done
    eager_pod other/joiner 'rhumb.dev/mesh: enabled'
    eager_pod shop/loner 'rhumb.dev/mesh: disabled'
    pod shop/host node2 'hostNetwork: true, readinessGates: [{conditionType: example.com/never}]'
  } | apply
  for name in shop/new-{1..3} other/joiner; do
    await is 'on-prem foo' first_words "$name"
    await is enrolled status_of "$name"
  done
  await is foo first_words shop/loner
  is '' status_of shop/loner
  await is "skipped: it uses the node's network" status_of shop/host
  k delete pod -n shop new-{1..3} loner host --wait=false >/dev/null
}

case_opting_out() {
  local netns
  netns=$(netns_of node1 shop/old-2)
  k label pod -n shop old-2 rhumb.dev/mesh=disabled >/dev/null
  await is '' on node1 nsenter --net="$netns" nft list ruleset
  is foo who shop/old-2 10.0.121.215
  await is '' status_of shop/old-2

  k label namespace shop rhumb.dev/mesh- >/dev/null
  await is '20 null 0 1' shop_summary
  await is 'rhumb_agent rhumb_node rhumb_ready' tables_on node2
  is 'foo on-prem on-prem refused' cells shop/test
  k label namespace shop rhumb.dev/mesh=enabled >/dev/null
  await is enrolled status_of shop/test
  is on-prem who shop/test 10.0.121.215
  # The rest only cost time from here on.
  k delete pod -n shop old-{3..19} --wait=false >/dev/null
}

plugins() { on node1 jq -r '[.plugins[].type] | join(" ")' /etc/cni/net.d/10-test.conflist; }

case_cni_rewritten() {
  local write
  for write in 'cp node1/10-test.conflist 10-test.conflist' 'cp node1/10-test.conflist new; mv new 10-test.conflist'; do
    on node1 sh -c "cd /etc/cni/net.d; ${write//node1/$WORK/node1}"
    WITHIN=3 await is 'ptp rhumb' plugins
    is "$(jq -c '.plugins[0]' "$WORK/node1/10-test.conflist")" on node1 jq -c '.plugins[0]' /etc/cni/net.d/10-test.conflist
  done
}

case_rules_flushed() {
  on node1 nft delete table inet rhumb_node
  on node1 nsenter --net="$(netns_of node1 shop/test)" nft flush ruleset
  WITHIN=10 await is on-prem who shop/test 10.0.121.215
  has 'they are restored' k logs -n rhumb-system -l app.kubernetes.io/component=agent --tail 20
}

while_the_agent_is_down() {
  local sandbox
  is on-prem who shop/test 10.0.121.215
  has '^web-' who shop/test 10.0.1.1
  has '^web-' who shop/test web.default
  { pod other/free node1; eager_pod shop/held; } | apply
  ready other free
  await has 'rhumb holds the pod' k get events -n shop --field-selector involvedObject.name=held
  # As after a reboot: the pod keeps its UID, and gets a new namespace.
  sandbox=$(on node1 ctr -n k8s.io containers list -q 'labels."io.kubernetes.pod.name"==joiner,labels."io.cri-containerd.kind"==sandbox')
  on node1 ctr -n k8s.io tasks kill -s KILL "$sandbox"
  await has 'rhumb holds the pod' k get events -n other --field-selector involvedObject.name=joiner
}

case_agent_down() {
  local before
  before=$(netns_of node1 other/joiner)
  without_agent while_the_agent_is_down
  await is 'on-prem foo' first_words shop/held
  await is on-prem who other/joiner 10.0.121.215
  [[ $(netns_of node1 other/joiner) != "$before" ]] || die "the namespace was not made anew"
  await is enrolled status_of other/joiner
}
