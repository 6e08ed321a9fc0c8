# shellcheck shell=bash
# Where connections go.

# Who answers at the on-prem host's addresses: foo's port, another port, unallocated, no endpoints.
cells() { who "$1" 10.0.121.215 10.0.121.215:8080 10.0.121.216 10.0.121.217; }

policy() { echo "{apiVersion: rhumb.dev/v1alpha1, kind: OutboundPolicy, metadata: {name: $1}, spec: $2}"; }

condition() { k get outboundpolicy "$1" -o "jsonpath={range .status.conditions[?(@.type=='$2')]}{.status} {.message}{end}"; }

case_overlap() {
  is 'on-prem on-prem on-prem refused' cells shop/test
  is 'foo refused' who shop/test 242.0.121.215 242.0.121.215:8080
  is 'foo on-prem on-prem refused' cells other/plain
  is 'refused refused' who other/plain 241.0.121.215 242.0.121.215
  policy cloak '{cloak: true, exclude: [{cidr: 10.0.121.217}]}' | apply
  await is 'on-prem on-prem on-prem on-prem' cells shop/test
  k delete outboundpolicy cloak >/dev/null
}

# Follows the upgrade, which turns the cloak on.
case_nftables_mode() {
  kube_proxy nftables
  await is 'foo refused dropped refused' cells other/plain
  await is 'on-prem on-prem on-prem on-prem' cells shop/test
  is foo who shop/test 242.0.121.215
  is "$(web_pods)" everyone shop/test web.default
}

web_pods() { k get pods -l app=web -o 'jsonpath={.items[*].metadata.name}'; }

case_policies() {
  has 'spec.exclude\[0\].cidr' k apply -f - < <(policy bad '{exclude: [{cidr: 10.0.5.0/33}]}')
  has 'unknown field' k apply -f - < <(policy bad '{excludes: []}')
  service shadowed 10.0.5.5 foo | apply
  await is foo who shop/test 10.0.5.5
  policy five '{podSelector: {matchLabels: {app: test}}, exclude: [{cidr: 10.0.5.0/24}]}' | apply
  # Nothing on-prem has that address.
  await has 'refused|dropped' who shop/test 10.0.5.5
  is foo who shop/old-2 10.0.5.5
  await is 'True default/shadowed' condition five Shadowing
  has 'five +10.0.5.0/24 +True +1 ' k get outboundpolicies
  await has 'Warning +Shadowed .*OutboundPolicy/five excludes 10.0.5.5' k describe service shadowed
  is 1 sh -c 'wc -l' < <(k get events --field-selector involvedObject.name=shadowed -o name)

  policy five '{exclude: [{cidr: 10.0.0.0/8}]}' | apply
  await has 'False .*whole Service range.*stays in force' condition five Accepted
  restart_destinations
  has 'refused|dropped' who shop/test 10.0.5.5
  is "$(web_pods)" everyone shop/test 10.0.1.1
  policy five '{exclude: [{cidr: 10.0.5.0/24, except: [10.0.6.0/28]}]}' | apply
  await has 'False .*not a smaller range' condition five Accepted
  k delete outboundpolicy five >/dev/null
  await is foo who shop/test 10.0.5.5
}

# Each is checked against what kube-proxy does for a pod outside the mesh, on the same node.
case_service_semantics() {
  local name wanted
  {
    pod default/spot-1 node1
    pod default/spot-2 node2
    pod default/host-2 node2 'hostNetwork: true'
    pod default/unready node2 'readinessGates: [{conditionType: example.com/never}]'
    service local 10.0.2.1 spot 'internalTrafficPolicy: Local'
    service remote 10.0.2.2 foo 'internalTrafficPolicy: Local'
    service close 10.0.2.3 spot 'trafficDistribution: PreferClose'
    service sticky 10.0.2.4 spot 'sessionAffinity: ClientIP'
    service eager 10.0.2.5 unready 'publishNotReadyAddresses: true'
    service unready 10.0.2.6
    service host 10.0.2.7
    service foreign 10.0.2.8 foo '' 'service.kubernetes.io/service-proxy-name: other'
    service headless None foo
    echo '---
{apiVersion: v1, kind: Service, metadata: {name: by-name}, spec: {type: ExternalName, externalName: headless.default.svc.cluster.local}}
---
{apiVersion: v1, kind: Service, metadata: {name: manual}, spec: {ports: [{port: 80}]}}
---
{apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, metadata: {name: manual, labels: {kubernetes.io/service-name: manual}},
  addressType: IPv4, ports: [{port: 8080}], endpoints: [{addresses: [10.1.0.2]}]}
---
{apiVersion: v1, kind: Service, metadata: {name: self, namespace: shop}, spec: {selector: {app: test}, ports: [{port: 80}]}}'
  } | apply
  for name in spot-1 spot-2 host-2; do ready default $name; done
  for wanted in local=spot-1 close=spot-1 eager=unready host=node2 manual=on-prem; do
    name=${wanted%=*}
    await is "${wanted#*=}" who other/plain "$name.default"
    await is "${wanted#*=}" everyone shop/test "$name.default"
    (($(metric node1 "requests_total.*default/$name\"") >= 200)) || die "$name was not balanced"
  done
  for name in remote unready foreign headless by-name; do
    is "$(who other/plain $name.default)" who shop/test $name.default
    is 0 metric node1 "[{]service=\"default/$name\""
  done
  is 'dropped refused foo foo' who shop/test {remote,unready,headless,by-name}.default
  has '^spot-[12]$' everyone shop/test sticky.default
  has '^(spot-[12])( \1){9}$' who shop/test sticky.default{,,,,,,,,,}
  is test everyone shop/test self.shop
  is unready who shop/test "$(address_of default/unready)"
  k delete pod spot-1 spot-2 host-2 unready --wait=false >/dev/null
}

# prepare_traefik NAMESPACE: its image, and a ServiceAccount there with its rights
prepare_traefik() {
  if ! k get clusterrole traefik &>/dev/null; then
    make_image traefik traefik
    k create clusterrole traefik --verb get,list,watch \
      --resource services,secrets,nodes,namespaces,configmaps,endpointslices,ingresses,ingressclasses >/dev/null
  fi
  k create serviceaccount -n "$1" traefik >/dev/null
  k create clusterrolebinding "traefik-$1" --clusterrole traefik --serviceaccount "$1:traefik" >/dev/null
}

# Traefik picks pods itself, and here keeps a client on one by a cookie.
case_traefik() {
  local first
  prepare_traefik shop
  k annotate service web traefik.ingress.kubernetes.io/service.sticky.cookie=true >/dev/null
  k create ingress web --rule 'app.test/*=web:80' >/dev/null
  apply <<EOF
{apiVersion: v1, kind: Pod, metadata: {name: traefik, namespace: shop, labels: {app: traefik}},
  spec: {nodeName: node1, serviceAccountName: traefik, terminationGracePeriodSeconds: 0,
    containers: [{name: main, image: 'localhost/traefik:test', command: [traefik, --providers.kubernetesingress,
      '--entrypoints.web.address=:8000', --global.checknewversion=false, --global.sendanonymoususage=false]}]}}
---
{apiVersion: v1, kind: Service, metadata: {name: traefik, namespace: shop},
  spec: {selector: {app: traefik}, externalIPs: [10.224.90.68], ports: [{port: 80, targetPort: 8000}]}}
EOF
  on router ip route add 10.224.90.68 via 10.224.90.11
  ingress() { on onprem curl -sfm 5 -w '\n' -H 'Host: app.test' "${@:2}" "http://10.224.90.68/$1" | sort -u | paste -sd' '; }
  await is "$(web_pods)" ingress '[1-30]'
  await is enrolled status_of shop/traefik
  for _ in 1 2 3; do
    first=$(ingress '' --cookie-jar "$WORK/cookies")
    is "$first" ingress '[1-100]' --cookie "$WORK/cookies"
  done
  k delete pod -n shop traefik --wait=false >/dev/null
}
