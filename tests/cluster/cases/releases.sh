# shellcheck shell=bash
# From the last release and back to it. It starts with rhumb uninstalled, and ends so.

# What users and the release have stored. It has no ResolvedRefs condition, which this one adds.
stored() {
  k get secrets -n rhumb-system rhumb-issuer rhumb-destination -o json | jq -c '.items[] | [.metadata.uid, .data]'
  k get outboundpolicies,authorizationpolicies -A -o json |
    jq -c '.items[] | [.metadata.uid, .spec, (.status.conditions[] | select(.type != "ResolvedRefs") | .type, .status)]'
}

# The exclusion, strict mode and the policy are all in force.
is_enforced() {
  is 'on-prem foo' who shop/test 10.0.121.215 foo.default
  is refused who other/plain "$(address_of default/foo)"
  is failed who default/outsider foo.default
  is enrolled status_of shop/test
}

there_and_back() {
  local before
  before=$(stored)
  upgrade --reset-values
  is_enforced
  is "$before" stored
  agents >"$WORK/old-agents"
  on control helm rollback rhumb -n rhumb-system --wait --timeout 3m >/dev/null
  await is '' old_agents
  has ':previous' k get pods -n rhumb-system -o 'jsonpath={..image}'
  is_enforced
  is "$before" stored
}

case_previous_release() {
  local node
  mkdir "$WORK/previous"
  cp "$RHUMB_TOOLS/previous/bin/rhumb" "$WORK/previous"
  "$ROOT/deploy/image.sh" "$WORK/previous" localhost/rhumb:previous /rhumb "$WORK/previous.tar"
  import_image "$WORK/previous.tar"
  cp -r "$RHUMB_TOOLS/previous/chart" "$WORK/previous-chart"
  k delete crd {outbound,authorization}policies.rhumb.dev >/dev/null
  # That chart gives the agents a priority class for which this API server, like GKE's, wants a quota.
  on control helm template "$CHART" -n rhumb-system --set platform=gke --show-only templates/quota.yaml | apply
  # These pods were enrolled before. That release keeps the conntrack entries of connections that have ended since,
  # and a call from the port of one would skip its agent.
  for node in "${NODES[@]}"; do
    # shellcheck disable=SC2016
    on "$node" sh -ec 'for netns in /run/netns/*; do nsenter --net="$netns" conntrack -F 2>/dev/null; done'
  done
  CHART=$WORK/previous-chart helm_install --set image.tag=previous
  pod default/outsider node1 | apply
  policy on-prem '{exclude: [{cidr: 10.0.121.0/24}]}' | apply
  echo '{apiVersion: rhumb.dev/v1alpha1, kind: AuthorizationPolicy, metadata: {name: shop-only}, spec: {allow: {namespaces: [shop]}}}' | apply
  be_strict
  ready default outsider
  await is failed who default/outsider foo.default
  await has 'on-prem .*True' k get outboundpolicies
  await has 'shop-only .*True' k get authorizationpolicies
  steadily there_and_back

  k delete outboundpolicy/on-prem authorizationpolicy/shop-only pod/outsider >/dev/null
  k delete resourcequota -n rhumb-system rhumb-critical-pods >/dev/null
  k label namespace default rhumb.dev/mtls- rhumb.dev/mesh- >/dev/null
  on control helm uninstall rhumb -n rhumb-system --wait >/dev/null
}
