# shellcheck shell=bash disable=SC2016,SC2153
# Other clusters than the main one, and what managed clusters put between rhumb and its users.

# The first case of the smaller suites. It installs by pasting the line that `check` prints.
case_install_by_check() {
  local line
  start_workloads 2 2
  k label nodes --all kubernetes.azure.com/cluster=test >/dev/null
  line=$({ tool check --exclude-cidr "10.0.121.0/24${DUAL_STACK:+,fd00::121:200/120}" || :; } | sed -n '/helm install/,/image.tag/p')
  has 'platform=aks' echo "$line"
  line=${line/deploy\/helm\/rhumb/$CHART}
  on control bash -ec "$line --set image.repository=localhost/rhumb --set image.tag=dev --timeout ${WITHIN:-180}s" >/dev/null
  k label namespace shop rhumb.dev/mesh=enabled >/dev/null
  await is '3 enrolled 0 1' shop_summary
  await exits 0 tool status
}

cells6() { who "$1" '[fd00::121:215]' '[fd00::121:215]:8080' '[fd00::121:216]' '[fd00::121:217]'; }

# who_by_family POD FLAG NAME...
who_by_family() { inside "$1" curl -sm 9 -w '\n' "${@:2}" | paste -sd' '; }

case_dual_stack() {
  local name before
  for name in foo=215 empty=217; do
    k patch service "${name%=*}" -p "spec: {ipFamilyPolicy: RequireDualStack, clusterIPs: [10.0.121.${name#*=}, 'fd00::121:${name#*=}']}" >/dev/null
  done
  k patch service web -p "spec: {ipFamilyPolicy: RequireDualStack, clusterIPs: [10.0.1.1, 'fd00::121:1001']}" >/dev/null
  k label namespace default rhumb.dev/mesh=enabled >/dev/null
  await is 'foo on-prem on-prem refused' cells6 other/plain
  await is 'on-prem on-prem on-prem refused' cells6 shop/test
  for name in -4 -6; do
    await is 'foo foo' who_by_family other/plain $name bar.onprem foo.default
    is 'on-prem foo' who_by_family shop/test $name bar.onprem foo.default
  done
  await has default identity_of default/foo
  k label namespace default rhumb.dev/mtls=strict >/dev/null
  await is refused who other/plain '[fd00::121:215]'
  before=$(metric node1 'requests_total.*default/web')
  await is "$(web_pods)" everyone shop/test '[fd00::121:1001]'
  (($(metric node1 'requests_total.*default/web') - before >= 200)) || die "web was not balanced over IPv6"
  k label namespace default rhumb.dev/mtls- >/dev/null
  await is foo who other/plain '[fd00::121:215]'
}

admitted() { k create configmap -n other probe --dry-run=server -o name; }

case_webhook() {
  local reply='{\"apiVersion\":\"admission.k8s.io/v1beta1\",\"kind\":\"AdmissionReview\",\"response\":{\"allowed\":true}}'
  credentials hook /CN=hook DNS:hook.hooks.svc
  k create namespace hooks >/dev/null
  k label namespace hooks rhumb.dev/mesh=enabled >/dev/null
  await k get serviceaccount -n hooks default
  echo "daemon off; master_process off; user root; pid /run/n.pid; error_log stderr; events {} http { access_log off; keepalive_timeout 0;
    server { listen 9443 ssl; ssl_certificate /c/hook.crt; ssl_certificate_key /c/hook.key; default_type application/json;
      location / { return 200 \"$reply\"; } } }" >"$WORK/hook.conf"
  k create configmap -n hooks hook --from-file hook.conf --from-file pki/hook.crt --from-file pki/hook.key >/dev/null
  apply <<EOF
{apiVersion: v1, kind: Pod, metadata: {name: hook, namespace: hooks, labels: {app: hook}}, spec: {nodeName: node2, terminationGracePeriodSeconds: 0,
  volumes: [{name: c, configMap: {name: hook}}], containers: [{name: main, image: 'localhost/tools:test',
    command: [nginx, -e, stderr, -c, /c/hook.conf], volumeMounts: [{name: c, mountPath: /c}]}]}}
---
{apiVersion: v1, kind: Service, metadata: {name: hook, namespace: hooks}, spec: {selector: {app: hook}, ports: [{port: 443, targetPort: 9443}]}}
---
{apiVersion: admissionregistration.k8s.io/v1, kind: ValidatingWebhookConfiguration, metadata: {name: hook}, webhooks: [{
  name: hook.example.com, admissionReviewVersions: [v1beta1], sideEffects: None, failurePolicy: Fail,
  namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: other}},
  rules: [{apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [configmaps]}],
  clientConfig: {service: {namespace: hooks, name: hook}, caBundle: $(base64 -w0 "$WORK/pki/ca.crt")}}]}
EOF
  await is enrolled status_of hooks/hook
  await has 'ok +the API server can call its webhooks' tool check
  await is configmap/probe admitted

  k label namespace hooks rhumb.dev/mtls=strict >/dev/null
  await has 'connection refused' admitted
  exits 1 tool check
  said "FAIL the pods of Service hooks/hook refuse the API server's calls for ValidatingWebhookConfiguration hook" \
    'add 9443 to the annotation rhumb.dev/plaintext-ports'
  k annotate namespace hooks rhumb.dev/plaintext-ports=9443 >/dev/null
  await is configmap/probe admitted
  exits 0 tool check

  echo '{apiVersion: rhumb.dev/v1alpha1, kind: AuthorizationPolicy, metadata: {name: hook, namespace: hooks}, spec: {allow: {}}}' | apply
  await has 'connection refused' admitted
  exits 1 tool check
  said "in AuthorizationPolicy hooks/hook, add to allow.cidrs the range that they come from, such as $API"
  k patch authorizationpolicy -n hooks hook --type merge -p "spec: {allow: {cidrs: [$API/32]}}" >/dev/null
  await is configmap/probe admitted
  await exits 0 tool check
  k delete validatingwebhookconfiguration hook >/dev/null
  k delete -n hooks authorizationpolicy/hook pod/hook service/hook >/dev/null
}

# laptop [VARIABLE=VALUE...] COMMAND: rhumb, on the company's network
laptop() { on onprem env "${@:1:$#-1}" ./rhumb "${@: -1}"; }

# The laptop has no route to the API server. Each proxy asks for a password.
case_proxies() {
  local proxy
  cp "$ROOT/target/image/root/rhumb" "$WORK/rhumb"
  printf 'Port 3128\nBasicAuth me secret\n' >"$WORK/tinyproxy.conf"
  start router tinyproxy -d -c "$WORK/tinyproxy.conf"
  start router microsocks -p 1080 -u me -P secret
  exits 0 laptop HTTPS_PROXY=http://10.1.0.1:1 NO_PROXY='.corp.example,10.224.0.0/16,' status
  on onprem ip route add prohibit "$API"
  exits 2 laptop check
  for proxy in http://me:secret@10.1.0.1:3128 me:secret@10.1.0.1:3128 socks5://me:secret@10.1.0.1; do
    # This one reaches each agent by a port-forward.
    await exits 0 laptop "HTTPS_PROXY=$proxy" NO_PROXY=localhost, status
    exits 0 laptop "https_proxy=$proxy" check
    sed "s|{server:|{proxy-url: '$proxy', server:|" "$WORK/pki/admin.conf" >"$WORK/pki/proxied.conf"
    exits 0 laptop "KUBECONFIG=$WORK/pki/proxied.conf" HTTPS_PROXY=http://10.1.0.1:1 NO_PROXY='*' status
  done
  for proxy in http://me:wrong@10.1.0.1:3128 socks5://me:wrong@10.1.0.1:1080; do
    exits 2 laptop "HTTPS_PROXY=$proxy" check
    said "through the proxy ${proxy/me:wrong@/}"
    is 0 grep -c wrong "$WORK/said"
  done
  on onprem ip route delete prohibit "$API"
  stop router tinyproxy
  stop router microsocks
}

# rendered FILTER [HELM_FLAG...]: what jq finds in the chart, once the API server has accepted it
rendered() {
  on control helm template rhumb "$CHART" -n rhumb-system "${@:2}" |
    k apply --server-side --force-conflicts --field-manager helm --dry-run=server -f - -o json |
    jq -r "[.items[] | $1] | join(\" \")"
}

critical_pod() { pod other/critical node1 'priorityClassName: system-node-critical' | k create --dry-run=server -f - -o name; }

case_chart_platforms() {
  local folders='select(.kind == "DaemonSet") | .spec.template.spec.volumes[].hostPath.path // empty' platform
  local workloads='select(.kind | test("DaemonSet|Deployment"))'
  for platform in '' aks eks kind; do
    is '/var/run/netns /opt/cni/bin /etc/cni/net.d' rendered "$folders" --set "platform=$platform"
  done
  is '/var/run/netns /home/kubernetes/bin /etc/cni/net.d' rendered "$folders" --set platform=gke
  is '/var/run/netns /var/lib/rancher/k3s/data/cni /var/lib/rancher/k3s/agent/etc/cni/net.d' rendered "$folders" --set platform=k3s
  has '^/var/run/netns /own /var/lib' rendered "$folders" --set platform=k3s --set agent.cniBinDir=/own
  has platform on control helm template "$CHART" --set platform=ask
  has 'dns=\S+=169.254.10.10' rendered '.spec.template.spec.containers[]?.args[]' --set platform=aks

  is 'a b a c' rendered "$workloads | .metadata.labels.team, .spec.template.metadata.labels.own" \
    --set commonLabels.team=a --set agent.podLabels.own=b --set destination.podLabels.own=c \
    --set 'agent.podLabels.app\.kubernetes\.io/name=ignored'
  is 'NODE_NAME A B' rendered "$workloads | .spec.template.spec.containers[].env[].name" \
    --set-json 'agent.env=[{"name": "A", "value": "1"}]' --set-json 'destination.env=[{"name": "B", "value": "2"}]'

  # This API server limits that class as GKE's does.
  has 'insufficient quota' critical_pod
  on control helm template "$CHART" -n other --set platform=gke --show-only templates/quota.yaml | apply
  await is pod/critical critical_pod
  k delete resourcequota -n other rhumb-critical-pods >/dev/null

  for platform in 'virtual: {type: virtual-kubelet}' 'fargate: {eks.amazonaws.com/compute-type: fargate}' 'usual: {}'; do
    echo "{apiVersion: v1, kind: Node, metadata: {name: ${platform%%:*}, labels: ${platform#*:}}}" | apply
    k label node "${platform%%:*}" kubernetes.io/os=linux >/dev/null
  done
  await is 3 k get daemonset -n rhumb-system rhumb-agent -o 'jsonpath={.status.desiredNumberScheduled}'
  has 'stay outside the mesh, since they run no' tool check
  k delete node virtual fargate usual >/dev/null
  k delete pod -n rhumb-system --field-selector status.phase=Pending --force &>/dev/null
  await is '2 2' k get daemonset -n rhumb-system rhumb-agent -o 'jsonpath={.status.desiredNumberScheduled} {.status.numberReady}'
}

case_ipvs_mode() {
  kube_proxy ipvs
  await is 'foo refused on-prem refused' cells other/plain
  await is 'on-prem on-prem on-prem on-prem' cells shop/test
  await is 'on-prem foo' who shop/test bar.onprem foo.default
  k label namespace default rhumb.dev/mesh=enabled rhumb.dev/mtls=strict --overwrite >/dev/null
  await is refused who other/plain 10.0.1.1
  await is "$(web_pods)" everyone shop/test web.default
  (($(metric node1 'requests_total.*default/web') >= 200)) || die "web was not balanced"
  k label namespace default rhumb.dev/mtls- >/dev/null
}

# It follows the cases that have the agents do all that they do.
case_confined() {
  local process
  is cgroup2fs stat --file-system --format %T /sys/fs/cgroup
  process=/proc/$(on node1 pgrep --newest --full 'rhumb agent')
  is 'cri-containerd.apparmor.d (enforce)' on node1 cat "$process/attr/current"
  # SYS_ADMIN, NET_RAW, NET_ADMIN, NET_BIND_SERVICE and DAC_OVERRIDE.
  is 'CapEff: 0000000000203402 Seccomp: 2' xargs < <(on node1 grep -E '^(CapEff|Seccomp):' "$process/status")
  is '[]' jq -c '[.agents[].problems[] | select(test("kernel|BPF"))]' < <(tool status -o json)
  has 'xt match|bpf' on node1 nsenter --net="$(netns_of node1 shop/test)" nft list ruleset
  is 0 grep -c 'cannot make a network namespace' < <(k logs -n rhumb-system -l app.kubernetes.io/component=agent --tail -1)
}

case_plain_uninstall() {
  on control helm uninstall rhumb -n rhumb-system --timeout "${WITHIN:-180}s" >/dev/null
  await is '' tables_on node1
  await is '' tables_on node2
  is foo who shop/test 10.0.121.215
}
