# shellcheck shell=bash disable=SC2016
# Upgrades, labels and crashes under steady load. The backends are enrolled too, so it all has mTLS.

# load NODE POD ARGUMENT...: runs load.py in a pod's network
load() { on "$1" nsenter --net="$(netns_of "$1" "$2")" /usr/bin/python3 load.py "${@:3}"; }

# in_foo PROGRAM ARGUMENT...: starts a server in the network of default/foo
in_foo() { start node2 nsenter --net="$(netns_of node2 default/foo)" "$@"; }

case_steady_setup() {
  local port ports=(grpc:50051 bodies:8000 postgres:5432 redis:6379 socket:8765 bulk:9000) listed='' postgres
  cp "$HERE"/*.py "$WORK"
  for port in "${ports[@]}"; do listed+="{name: ${port%:*}, port: ${port#*:}}, "; done
  echo "{apiVersion: v1, kind: Service, metadata: {name: echo},
    spec: {clusterIP: 10.0.1.9, selector: {app: foo}, ports: [$listed]}}" | apply
  in_foo /usr/bin/python3 load.py serve
  in_foo /usr/bin/python3 long.py serve
  in_foo redis-server --protected-mode no --save ''
  postgres=$(dirname "$(compgen -G '/usr/lib/postgresql/*/bin/initdb' | tail -n 1)")
  on node2 install -d -o nobody /run/postgres
  in_foo setpriv --reuid=nobody sh -ec "cd /run/postgres; $postgres/initdb -D . --no-sync --no-locale -U shop
    echo host all all all trust >pg_hba.conf; exec $postgres/postgres -D . -F -h '*' --unix_socket_directories="
  k label namespace default rhumb.dev/mesh=enabled >/dev/null
  await is enrolled status_of default/foo
  for port in "${ports[@]}"; do await has ":${port#*:}" inside default/foo netstat -ltn; done
  await on node1 nsenter --net="$(netns_of node1 shop/test)" psql postgresql://shop@10.0.1.9/postgres -c select
}

# Runs a command while shop/test calls and looks up, and fails if any of that does.
steadily() {
  local calls
  rm -f "$WORK/enough"
  load node1 shop/test call 10.0.1.1 10.0.1.9 10.0.0.10 enough >>"$WORK/figures" &
  calls=$!
  await echo_is_proxied
  "$@"
  touch "$WORK/enough"
  wait $calls
}

# Runs a command while shop/test has a transaction, a WebSocket, a subscription and a download open, and fails if
# any of them notices.
with_long_connections() {
  local held
  rm -f "$WORK/opened" "$WORK/let-go"
  on node1 nsenter --net="$(netns_of node1 shop/test)" /usr/bin/python3 long.py hold 10.0.1.9 opened let-go >>"$WORK/figures" &
  held=$!
  await test -e "$WORK/opened"
  "$@"
  touch "$WORK/let-go"
  wait $held
}

echo_is_proxied() { (($(metric node1 'open_connections.*default/echo') > 0)); }

agents() { k get pods -n rhumb-system -l app.kubernetes.io/component=agent -o name; }

# upgrade HELM_FLAG...: and waits until the old agents have gone
upgrade() {
  agents >"$WORK/old-agents"
  helm_install --force-conflicts "$@"
  await is '' old_agents
  await is ready on node1 curl -s 127.0.0.1:9440/ready
}

old_agents() { agents | grep -Fxf "$WORK/old-agents"; }

# Strict receivers would refuse any call that fell back to plaintext.
be_strict() {
  k label namespace default rhumb.dev/mesh=enabled rhumb.dev/mtls=strict --overwrite >/dev/null
  await is refused who other/plain "$(address_of default/foo)"
  await is foo who shop/test "$(address_of default/foo)"
  await is 'web web web' callable_webs
}

callable_webs() {
  # shellcheck disable=SC2046
  who shop/test $(k get pods -l app=web -o 'jsonpath={.items[*].status.podIP}') | sed 's/-[^ ]*//g'
}

replace_agents() {
  local size
  for size in 1 2 3; do upgrade --reuse-values --set "agent.maxConnectionsPerPod=${size}00001"; done
  agents >"$WORK/old-agents"
  k delete pod -n rhumb-system -l app.kubernetes.io/component=agent --wait=false >/dev/null
  await is '' old_agents
  (($(metric node1 adopted_connections) >= 5 && $(metric node2 adopted_connections) >= 5)) ||
    die "the connections did not go through both agents"
}

# Both agents are upgraded three times, and then their pods are deleted.
case_steady_upgrade() {
  be_strict
  with_long_connections steadily replace_agents
  (($(metric node1 dns_queries_total) > 0 && $(metric node1 'requests_total.*default/echo') > 0)) ||
    die "the load did not go through the new agent"
  k label namespace default rhumb.dev/mtls- >/dev/null
  await is foo who other/plain "$(address_of default/foo)"
}

relabel() {
  local pod
  for pod in default/foo shop/test; do
    k label namespace "${pod%/*}" rhumb.dev/mesh- >/dev/null
    await is '' status_of $pod
    sleep 3
    k label namespace "${pod%/*}" rhumb.dev/mesh=enabled >/dev/null
    await is enrolled status_of $pod
    sleep 2
  done
}

case_steady_labels() {
  helm_install --force-conflicts --reuse-values --set-json 'exclusionCIDRs=[]'
  await is foo who shop/test 10.0.121.215
  steadily relabel
  helm_install --force-conflicts --reuse-values --set 'exclusionCIDRs={10.0.121.0/24}'
  await is on-prem who shop/test 10.0.121.215
}

web_is_proxied() { (($(metric node1 'open_connections.*default/web') > 0)); }

case_agent_killed() {
  local calls
  rm -f "$WORK/enough"
  await is 0 metric node1 'open_connections.*default/web'
  load node1 shop/test gap 10.0.1.1 10.0.121.215 enough >"$WORK/gap" &
  calls=$!
  await web_is_proxied
  on node1 sh -c 'kill -9 "$(ss -Htlnp sport = 9440 | grep -oP "pid=\K\d+")"'
  await is ready on node1 curl -s 127.0.0.1:9440/ready
  touch "$WORK/enough"
  wait $calls
  echo "longest gap $(<"$WORK/gap") ms" >>"$WORK/figures"
  (($(<"$WORK/gap") < 1000)) || die "Services were silent for $(<"$WORK/gap") ms"
}

# recovers FAULT TIMES MILLISECONDS
recovers() {
  local times
  times=$(on node1 /usr/bin/python3 crash.py "$(netns_of node1 shop/test)" "$1" "$2")
  echo "$1: lookups ${times% *} ms and agent ${times#* } ms" >>"$WORK/figures"
  ((${times% *} < $3 && ${times#* } < 10000)) || die "slow to recover: $(<"$WORK/figures")"
}

case_agent_supervised() {
  recovers kill 10 1000
  recovers freeze 1 10000
  recovers freeze-worker 1 10000
  is '0 0' k get pods -n rhumb-system -l app.kubernetes.io/component=agent -o 'jsonpath={..restartCount}'
}

both_owners_for_a_minute() {
  local until=$((SECONDS + 60)) count=0
  while ((SECONDS < until)); do
    is 'on-prem foo' who shop/test bar.onprem foo.default
    count=$((count + 1))
    sleep 1
  done
  has '^242.0.121.215$' on node1 nsenter --net="$(netns_of node1 shop/test)" dig +short +tcp @10.0.0.10 foo.default.svc.cluster.local
  has '^rhumb_base (rhumb_delivery )?rhumb_inbound rhumb_node$' tables_on node1
  # An uninstall would leave those.
  cp "$ROOT/target/image/root/rhumb" "$WORK/rhumb"
  has 'no agent is running on node1' on control ./rhumb cleanup --daemon-set rhumb-system/rhumb-agent
  echo "$count rounds" >>"$WORK/figures"
}

case_agent_gone() { without_agent both_owners_for_a_minute; }

case_kill_switch() {
  helm_install --force-conflicts --reuse-values --set enabled=false
  await is foo who shop/test 10.0.121.215
  await is '' status_of shop/test
  await is 0 metric node2 '^rhumb_pods_enrolled'
  pod shop/unmeshed node1 | apply
  ready shop unmeshed
  is foo who shop/unmeshed 10.0.121.215
  helm_install --force-conflicts --reuse-values --set enabled=true
  await is on-prem who shop/unmeshed 10.0.121.215
  k label namespace default rhumb.dev/mesh- >/dev/null
}
