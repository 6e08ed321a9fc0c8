# shellcheck shell=bash disable=SC2016
# The README's steps, as a new user takes them. With SHOW=1 each command's output is printed.

# Runs rhumb as the user would, on a machine that has only a kubeconfig.
as_user() {
  local status=0 output
  output=$(on control env KUBECONFIG="$WORK/pki/${USER_NAME:-admin}.conf" "$WORK/user/rhumb" "$@" 2>&1) || status=$?
  [[ -z ${SHOW:-} ]] || printf '$ rhumb %s\n%s\n' "$*" "$output" >>"$WORK/transcript"
  echo "$output"
  return $status
}

# Undoes what earlier cases have installed and labelled.
before_rhumb() {
  on control helm uninstall rhumb -n rhumb-system --ignore-not-found --wait >/dev/null
  k delete crd {outbound,authorization}policies.rhumb.dev --ignore-not-found >/dev/null
  k label namespace --all rhumb.dev/mesh- rhumb.dev/mtls- &>/dev/null
  await is foo who shop/test bar.onprem
  mkdir -p "$WORK/user"
  cp "$ROOT/target/image/root/rhumb" "$WORK/user"
  echo bar.onprem:80 >"$WORK/onprem.txt"
}

case_journey() {
  before_rhumb

  has 'FAIL +bar.onprem:80 reaches Service default/foo' as_user check --hosts onprem.txt
  await has 'no rhumb agent is running in this cluster' as_user status

  helm_install
  k label namespace shop rhumb.dev/mesh=observe >/dev/null
  await is observed status_of shop/test
  is foo who shop/test bar.onprem
  await has 'observed +shop/test: bar.onprem resolves to 10.0.121.215' as_user status

  on control sh -c 'user/rhumb check --hosts onprem.txt -o policy | kubectl apply -f -' >/dev/null
  await has 'would be told 241.0.121.215' as_user explain bar.onprem:80 --from shop/test
  is foo who shop/test bar.onprem
  await has 'bar.onprem:80/tcp \(10.0.121.215\) goes to Service' as_user status
  pod shop/new node1 | apply
  ready shop new
  await is observed status_of shop/new

  k label namespace shop rhumb.dev/mesh=enabled --overwrite >/dev/null
  await is enrolled status_of shop/test
  is 'on-prem foo' who shop/test bar.onprem foo.default
  has 'source +agent on node node1, synced [0-9]+ s ago' as_user explain bar.onprem:80 --from shop/test
  await has '^ok +2 agents answered' as_user check --hosts onprem.txt
  has '^0 failures' as_user check --hosts onprem.txt

  names_as_the_pod_has_them
  refused_without_the_rights
  watched_through_an_upgrade
  scraped_as_the_pod_monitor_says

  on control helm uninstall rhumb -n rhumb-system >/dev/null
  is 'foo foo' who shop/test bar.onprem foo.default
  is '' tables_on node1
  [[ -z ${SHOW:-} ]] || cat "$WORK/transcript"
}

# explained POD TARGET FILTER
explained() { as_user explain "$2" --from "$1" -o json | jq -r "$3"; }

names_as_the_pod_has_them() {
  k create service externalname db -n shop --external-name bar.onprem >/dev/null
  await is 'db.shop.svc.cluster.local bar.onprem 241.0.121.215 10.0.0.10:53' \
    explained shop/test db:80 '.resolution.names + [.dns, .resolution.nameserver] | join(" ")'
  pod shop/own node2 'dnsPolicy: None, dnsConfig: {nameservers: [10.1.0.2], searches: [onprem]},
    hostAliases: [{ip: 10.0.121.215, hostnames: [pinned.onprem]}]' | apply
  ready shop own
  is 'on-prem foo' who shop/own bar pinned.onprem
  is 'external 10.1.0.2:53 node2' explained shop/own bar:80 '"\(.class) \(.resolution.nameserver) \(.source.node)"'
  is default/foo explained shop/own pinned.onprem:80 .service
  has 'there is no pod shop/absent' as_user explain db:80 --from shop/absent
}

# The commands that the refusal prints are the ones that grant the rights.
refused_without_the_rights() {
  local command
  credentials visitor /CN=visitor
  USER_NAME=visitor has 'you may not reach rhumb.s agents' as_user status
  k create clusterrolebinding visitor --clusterrole view --user visitor >/dev/null
  for command in status tap top 'explain bar.onprem:80 --from shop/test'; do
    # shellcheck disable=SC2086
    USER_NAME=visitor await has 'pods/portforward, in the namespace rhumb-system' as_user $command
  done
  { USER_NAME=visitor as_user status || :; } | grep '^  ' | on control sh -e >/dev/null
  k create rolebinding -n rhumb-system visitor --role ask-agents --user visitor >/dev/null
  USER_NAME=visitor await has '^node2 +ready' as_user status
}

tapped() { who shop/test bar.onprem web.default >/dev/null && cat "$WORK/tap"; }

watched_through_an_upgrade() {
  local load
  start control sh -c 'exec user/rhumb tap --from shop/test --seconds 600 >tap 2>&1'
  await has 'EXTERNAL shop/test -> bar.onprem:80 \(241.0.121.215\); sent past kube-proxy' tapped
  await has 'SERVICE +shop/test -> web.default.svc.cluster.local:80 \(10.0.1.1\); balanced' tapped
  everyone shop/test web.default >/dev/null
  inside shop/test h2load --h1 -c2 -D8 --rps 100 http://web.default/ >/dev/null &
  load=$!
  await has '^default/web:80 +[1-9][0-9.]* +0.0%' as_user top
  wait $load

  helm_install --force-conflicts --set agent.adminAddress=0.0.0.0
  k rollout status -n rhumb-system daemonset rhumb-agent >/dev/null
  await is 2 grep -c '^tapping 1 pod' "$WORK/tap"
  await has EXTERNAL after_the_upgrade
  stop control sh
  [[ -z ${SHOW:-} ]] || head -n 5 "$WORK/tap" >>"$WORK/transcript"
  has 'served only on the node' inside shop/test curl -sm 5 10.224.90.11:9440/status
}

after_the_upgrade() { tapped | sed '1,/^lost the agent/d'; }

# With no Prometheus Operator here, the PodMonitor's own rules go to Prometheus as it would pass them.
scraped_as_the_pod_monitor_says() {
  has '9000-80 is neither a port' on control helm template "$CHART" --set 'agent.proxiedPorts={80,9000-80}'
  has 'proxied-ports=80,6000-7000$' on control helm template "$CHART" --set 'agent.proxiedPorts={80,6000-7000}'
  has 'set agent.adminAddress' on control helm template "$CHART" --set monitoring.podMonitor=true
  on control helm template "$CHART" -s templates/monitoring.yaml --set agent.adminAddress=0.0.0.0 \
    --set monitoring.podMonitor=true,monitoring.alerts=true,monitoring.dashboard=true,monitoring.labels.release=kps |
    k label --local -f - checked=yes -o json >"$WORK/monitoring.json"
  is 'kps kps kps kps' jq -rs 'map(.metadata.labels.release) | join(" ")' "$WORK/monitoring.json"
  is rhumb jq -r '.data["rhumb.json"] // empty | fromjson | .uid' "$WORK/monitoring.json"
  jq 'select(.kind == "PrometheusRule").spec' "$WORK/monitoring.json" >"$WORK/rules.yml"
  jq -s '{global: {scrape_interval: "1s"}, rule_files: ["rules.yml"], scrape_configs: map(select(.kind == "PodMonitor") | {
    job_name: .metadata.name,
    kubernetes_sd_configs: [{role: "pod", kubeconfig_file: "pki/admin.conf",
      selectors: [{role: "pod", label: (.spec.selector.matchLabels | to_entries | map("\(.key)=\(.value)") | join(","))}]}],
    relabel_configs: (.spec.podMetricsEndpoints[0] |
      [{action: "keep", source_labels: ["__meta_kubernetes_pod_container_port_name"], regex: (.port // ".*")}] +
      (.relabelings | map(with_entries(.key |= (sub("Labels$"; "_labels") | sub("Label$"; "_label"))))))})}' \
    "$WORK/monitoring.json" >"$WORK/prometheus.yml"
  start control "$RHUMB_TOOLS/monitoring/bin/prometheus" --config.file prometheus.yml \
    --storage.tsdb.path /var/lib/metrics --web.listen-address 127.0.0.1:9090
  await is 'node1 node2' series 'rhumb_pods_enrolled{job="rhumb-agent"} > 0' node
  await is 'rhumb-destination rhumb-destination' series rhumb_subscribers job
  stop control prometheus
}

# series QUERY LABEL
series() {
  on control curl -sG 127.0.0.1:9090/api/v1/query --data-urlencode "query=$1" | jq -r "[.data.result[].metric.$2] | sort | join(\" \")"
}
