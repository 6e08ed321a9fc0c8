# shellcheck shell=bash disable=SC2016
# Names and source addresses. These run with no exclusion in the chart's values.

# Serves HTTPS as NAME, from the folder /tls.
tls_config() {
  echo "daemon off; master_process off; user root; pid /run/tls.pid; error_log stderr; events {} http { access_log off;" \
    "server { listen 443 ssl; ssl_certificate $2.crt; ssl_certificate_key $2.key; location / { return 200 $1; } } }"
}

case_names_setup() {
  credentials bar /CN=bar DNS:bar.onprem
  credentials foo /CN=foo DNS:foo.default
  tls_config on-prem "$WORK/pki/bar" >"$WORK/bar.conf"
  start onprem nginx -e stderr -c "$WORK/bar.conf"
  inside default/foo tar -xC /tmp < <(tar -cC "$WORK/pki" foo.crt foo.key)
  inside default/foo sh -c "echo '$(tls_config foo /tmp/foo)' >/tmp/tls.conf; nginx -e stderr -c /tmp/tls.conf >/tmp/tls.log 2>&1 &"
  inside shop/test tar -xC /tmp < <(tar -cC "$WORK/pki" ca.crt)
  k patch service foo -p 'spec: {ports: [{name: https, port: 443}]}' >/dev/null
  k create service externalname bar --external-name bar.onprem >/dev/null
  k create configmap -n kube-system ip-masq --from-literal 'ip-masq-agent=nonMasqueradeCIDRs: [10.0.0.0/8]' >/dev/null
  helm_install --force-conflicts --reset-values --set cloak=true --set localityDomain=mesh.example \
    --set 'masquerade.configMaps={kube-system/ip-masq,kube-system/absent}' --set 'externalDomains={other.example}'
  k rollout status -n rhumb-system daemonset rhumb-agent >/dev/null

  await is foo who shop/test bar.onprem
  await has 'Collision .*bar.onprem resolves to 10.0.121.215.*externalDomains: \[onprem\]' k describe service foo
  is 1 metric node1 dns_collisions_total
}

refuse_events() {
  echo '{apiVersion: admissionregistration.k8s.io/v1, kind: ValidatingAdmissionPolicy, metadata: {name: no-events}, spec: {
    matchConstraints: {resourceRules: [{apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [events]}]},
    validations: [{expression: "object.metadata.namespace != \"default\"", message: no events here}]}}
---
{apiVersion: admissionregistration.k8s.io/v1, kind: ValidatingAdmissionPolicyBinding, metadata: {name: no-events},
  spec: {policyName: no-events, validationActions: [Deny]}}'
}

post_event() {
  echo '{apiVersion: v1, kind: Event, metadata: {generateName: probe}, involvedObject: {namespace: default}}' |
    k create --dry-run=server -f - 2>&1 || :
}

case_refused_events() {
  refuse_events | apply
  await has 'no events here' post_event
  is foo who shop/test twin.onprem
  await is 2 metric node1 dns_collisions_total
  pod shop/late node1 | apply
  await is enrolled status_of shop/late
  refuse_events | k delete -f - >/dev/null
  k delete pod -n shop late --wait=false >/dev/null
}

# One pod fetches both owners at once, 1,000 times each, and checks their certificates.
fetch_both() {
  inside shop/test sh -c 'for name in bar.onprem foo.default; do
      for i in $(seq 100); do
        curl -sS -m 60 --cacert /tmp/ca.crt -H "Connection: close" -w " $name\n" "https://$name/[1-10]" 2>&1
      done >"/tmp/$name" &
    done; wait; cat /tmp/bar.onprem /tmp/foo.default' | sort | uniq -c | xargs
}

case_both_names() {
  local rule
  for rule in '{externalDomains: [onprem]}' '{exclude: [{cidr: 10.0.121.0/24}]}'; do
    policy both "$rule" | apply
    await is "$([[ $rule == *exclude* ]] && echo on-prem || echo foo)" who shop/test 10.0.121.215
    await is 'on-prem foo on-prem' who shop/test bar.onprem foo.default bar.default
    is '1000 foo foo.default 1000 on-prem bar.onprem' fetch_both
  done
  k delete outboundpolicy both >/dev/null
  await is foo who shop/test bar.onprem
}

case_both_names_in_iptables_mode() {
  kube_proxy iptables
  await is 'foo on-prem on-prem refused' cells other/plain
  case_both_names
}

case_locality_names() {
  is 'foo foo failed' who shop/test foo.default.{any,zone2,zone1}.mesh.example
  is foo who shop/test foo.foo.default.zone2.mesh.example
}

case_masquerade() {
  on onprem ip route add blackhole 10.224.80.0/21
  is dropped who other/plain 10.1.0.2
  k patch configmap -n kube-system ip-masq -p 'data: {ip-masq-agent: "nonMasqueradeCIDRs: [10.224.0.0/16]"}' >/dev/null
  WITHIN=10 await is on-prem who other/plain 10.1.0.2
  is on-prem who shop/test 10.1.0.2
  on onprem ip route delete blackhole 10.224.80.0/21
}
