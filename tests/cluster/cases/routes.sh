# shellcheck shell=bash
# HTTPRoutes and GRPCRoutes: a canary under load, their status, and their definitions coming and going.

# stand_in_definition KIND VERSION: one with no schema
stand_in_definition() {
  echo "---
{apiVersion: apiextensions.k8s.io/v1, kind: CustomResourceDefinition,
  metadata: {name: ${1,,}s.gateway.networking.k8s.io, annotations: {api-approved.kubernetes.io: 'unapproved, a stand-in'}},
  spec: {group: gateway.networking.k8s.io, scope: Namespaced, names: {kind: $1, plural: ${1,,}s},
    versions: [{name: $2, served: true, storage: true, subresources: {status: {}},
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}}]}}"
}

# Gateway API's own definitions if GATEWAY_API names a folder of them. Otherwise stand-ins.
route_definitions() {
  local kind
  if [[ -n ${GATEWAY_API:-} ]]; then
    for kind in http grpc; do echo ---; cat "$GATEWAY_API"/*_"$kind"routes.yaml; done
    return
  fi
  for kind in HTTPRoute GRPCRoute; do stand_in_definition $kind v1; done
}

# route KIND NAME PARENTS RULES [VERSION]
route() {
  echo "---
{apiVersion: gateway.networking.k8s.io/${5:-v1}, kind: $1, metadata: {name: $2}, spec: {parentRefs: [$3], rules: [$4]}}"
}

# canary PERCENT: that share of web's requests goes to foo, over HTTP/1 on port 80 and over HTTP/2 on 81
canary() {
  local kind port=80
  for kind in HTTPRoute GRPCRoute; do
    route $kind canary "{group: '', kind: Service, name: web, port: $port}" \
      "{backendRefs: [{name: web, port: $port, weight: $((100 - $1))}, {name: foo, port: $port, weight: $1}]}"
    port=81
  done | apply
  for port in 80 81; do await has "default/foo:$port, $1% of" tool explain "http://10.0.1.1:$port/" --from shop/test; done
}

# The requests that node1 has sent to foo, and to either Service.
canary_counts() {
  on node1 curl -s 127.0.0.1:9440/metrics |
    awk '/^rhumb_requests_total.*default\/(foo|web)"/ { all += $NF; if (/foo/) foo += $NF } END { print foo + 0, all + 0 }'
}

move_canary() {
  local percent foo_before all_before foo all share answers
  for percent in 0 10 50 100; do
    canary $percent
    read -r foo_before all_before < <(canary_counts)
    answers=$(inside shop/test curl -sfm 100 -w '\n' 'http://10.0.1.1/[1-1000]')
    read -r foo all < <(canary_counts)
    share=$((1000 * (foo - foo_before) / (all - all_before)))
    ((share >= 10 * percent - 20 && share <= 10 * percent + 20)) || die "foo got $share per mille, not $percent%"
    echo "$percent%: $((share / 10)).$((share % 10))% of $((all - all_before))" >>"$WORK/figures"
    # One client's part of the load is a sample, so it is held to six standard deviations.
    is 1000 grep -cE '^(foo|web-.*)$' <<<"$answers"
    foo=$(grep -c foo <<<"$answers") || :
    (((foo - 10 * percent) ** 2 <= 36 * percent * (100 - percent) / 10)) || die "foo answered $foo of 1,000 at $percent%"
  done
}

# route_status KIND NAME: each entry's controller and conditions
route_status() {
  k get "$1" "$2" -o json | jq -r '[.status.parents[]? | [.controllerName, (.conditions[] | "\(.status):\(.reason)")]] | flatten | join(" ")'
}

# Routes at the versions before v1. kubectl refuses them until it has found their definitions.
older_routes() {
  k api-resources >/dev/null
  {
    route HTTPRoute older '{group: "", kind: Service, name: web, port: 80}' '{backendRefs: [{name: late, port: 80}]}' v1beta1
    route GRPCRoute older '{group: "", kind: Service, name: web, port: 81}' '{}' v1alpha2
  } | apply
}

case_routes() {
  local web='{group: "", kind: Service, name: web, port: 80}' version other
  route_definitions | k create -f - >/dev/null
  await k get httproutes,grpcroutes
  LOADED='default/(web|foo)' under_load move_canary
  await is 'rhumb.dev/mesh True:Accepted True:ResolvedRefs' route_status grpcroute canary

  other='{controllerName: example.com/gateway, parentRef: {name: edge}, conditions: [{type: Accepted, status: "True", reason: Theirs,
    message: "", lastTransitionTime: "2020-01-01T00:00:00Z"}]}'
  k patch httproute canary --subresource status --type merge -p "status: {parents: [$other]}" >/dev/null
  route HTTPRoute canary "{name: edge}, $web" '{backendRefs: [{name: late, port: 80}]}, {matches: [{path: {type: RegularExpression, value: "("}}]}' | apply
  other='example.com/gateway True:Theirs'
  await is "$other rhumb.dev/mesh True:Accepted False:BackendNotFound True:UnsupportedValue" route_status httproute canary
  await has 'the backend default/late does not exist' who shop/test 10.0.1.1
  has 'canary: the backend default/late' tool check --all
  service late 10.0.2.9 foo | apply
  await is foo who shop/test 10.0.1.1
  await is "$other rhumb.dev/mesh True:Accepted True:ResolvedRefs True:UnsupportedValue" route_status httproute canary
  # shellcheck disable=SC2016
  is true jq '.metadata.generation as $now | all(.status.parents[1].conditions[]; .observedGeneration == $now)' < <(k get httproute canary -o json)
  # Both replicas write the status, and must agree on it.
  version=$(k get httproute canary -o 'jsonpath={.metadata.resourceVersion}')
  sleep 3
  is "$version" k get httproute canary -o 'jsonpath={.metadata.resourceVersion}'
  route HTTPRoute canary '{name: edge}' '{}' | apply
  await is "$other" route_status httproute canary

  route HTTPRoute canary "$web" '{backendRefs: [{name: late, port: 80}]}' | apply
  await is foo who shop/test 10.0.1.1
  k delete crd {http,grpc}routes.gateway.networking.k8s.io >/dev/null
  await is "$(web_pods)" everyone shop/test 10.0.1.1

  { stand_in_definition HTTPRoute v1beta1; stand_in_definition GRPCRoute v1alpha2; } | k create -f - >/dev/null
  await older_routes
  await is foo who shop/test 10.0.1.1
  await is 'rhumb.dev/mesh True:Accepted True:ResolvedRefs' route_status grpcroute.v1alpha2.gateway.networking.k8s.io older
  k delete crd {http,grpc}routes.gateway.networking.k8s.io >/dev/null
  await is "$(web_pods)" everyone shop/test 10.0.1.1
  k delete service late >/dev/null
}
