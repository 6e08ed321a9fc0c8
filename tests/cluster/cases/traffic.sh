# shellcheck shell=bash disable=SC2016
# Who calls whom, in a store: on-prem -> Traefik -> front -> api -> PostgreSQL <- a CronJob.
# Each caller in the namespace `store` adds a line to store/failures when one of its calls fails.

# store_pod NAME NODE SCRIPT [MORE_OF_CONTAINER] [MORE_SPEC]: a pod template that has this machine's PostgreSQL
store_pod() {
  echo "{metadata: {labels: {app: $1}}, spec: {nodeName: $2, serviceAccountName: $1, terminationGracePeriodSeconds: 4, ${5:-}
    volumes: [{name: usr, hostPath: {path: /usr}}, {name: users, hostPath: {path: /etc/passwd}}, {name: data, emptyDir: {}},
      {name: store, hostPath: {path: $WORK/store}}],
    containers: [{name: main, image: 'localhost/tools:test', command: [sh, /store/$3], resources: {requests: {cpu: 20m}}, ${4:-}
      env: [{name: PATH, value: '/bin:$(dirname "$(compgen -G '/usr/lib/postgresql/*/bin/initdb' | tail -n 1)")'}],
      volumeMounts: [{name: usr, mountPath: /usr, readOnly: true}, {name: users, mountPath: /etc/passwd, readOnly: true},
        {name: data, mountPath: /data}, {name: store, mountPath: /store}]}]}}"
}

# store_workload KIND NAME REPLICAS PORT TEMPLATE: with its Service
store_workload() {
  echo "---
{apiVersion: apps/v1, kind: $1, metadata: {name: $2, namespace: store},
  spec: {replicas: $3, selector: {matchLabels: {app: $2}}, template: $5}}
---
{apiVersion: v1, kind: Service, metadata: {name: $2, namespace: store}, spec: {selector: {app: $2}, ports: [{port: $4}]}}"
}

write_store_scripts() {
  install -d -m 777 "$WORK/store"
  install -m 666 /dev/null "$WORK/store/failures"
  cat >"$WORK/store/db" <<'END'
initdb -D /data/db --no-sync --no-locale -U shop
echo host all all all trust >/data/db/pg_hba.conf
exec postgres -D /data/db -F -h '*' --unix_socket_directories=
END
  # The API's pool is one connection, which is never opened again.
  cat >"$WORK/store/api" <<END
echo "$(nginx_config api)" >/n
until psql -Xq postgresql://shop@db/postgres -c select; do sleep 0.2; done
{ while echo 'select 1;'; do sleep 0.2; done | psql -XAtq -v ON_ERROR_STOP=1 postgresql://shop@db/postgres >/data/rows
  echo 'the pool broke' >>/store/failures; } &
until [ -s /data/rows ]; do sleep 0.1; done
exec nginx -e stderr -c /n
END
  cat >"$WORK/store/front" <<'END'
echo 'daemon off; master_process off; user root; pid /run/nginx.pid; error_log stderr; events {} http { access_log off; server { listen 80;
  location /checkout { if (-f /data/broken) { return 503; } proxy_pass http://api; } location / { proxy_pass http://api; } } }' >/n
exec nginx -e stderr -c /n
END
  echo 'psql -Xq postgresql://shop@db/postgres -c select || echo "the report failed" >>/store/failures' >"$WORK/store/report"
}

store_is_rolled_out() {
  local workload
  for workload in $(k get -n store sts,deploy -o name); do k rollout status -n store --timeout 2m "$workload" >/dev/null; done
  await is '' k get pods -n store -o 'jsonpath={.items[?(@.metadata.deletionTimestamp)].metadata.name}'
}

# Has the CronJob's own controller run it now, by telling it that it is overdue.
run_report() {
  k delete jobs -n store --all --cascade=foreground >/dev/null
  k patch -n store cronjob report --subresource status --type merge \
    -p "status: {lastScheduleTime: '$(date -u -d '-90 seconds' +%FT%TZ)'}" >/dev/null
  k patch -n store cronjob report -p 'spec: {suspend: false}' >/dev/null
  await has Complete k get jobs -n store
  k patch -n store cronjob report -p 'spec: {suspend: true}' >/dev/null
}

# shoppers PATH: the statuses that on-prem gets
shoppers() { on onprem curl -sm 20 -o /dev/null -w '%{http_code}\n' -H 'Host: store.test' "http://10.224.90.69/$1" | grep -oE '[0-9]{3}$' | sort -u | paste -sd' '; }

open_store() {
  local name serving='readinessProbe: {tcpSocket: {port: 80}, periodSeconds: 1}, lifecycle: {preStop: {exec: {command: [sleep, "3"]}}},'
  write_store_scripts
  k create namespace store >/dev/null
  for name in db api front report; do k create serviceaccount -n store $name >/dev/null; done
  prepare_traefik store
  {
    store_workload StatefulSet db 1 5432 "$(store_pod db node2 db '' 'securityContext: {runAsUser: 65534},')"
    store_workload Deployment api 2 80 "$(store_pod api node1 api "$serving")"
    store_workload Deployment front 2 80 "$(store_pod front node2 front "$serving")"
    echo "---
{apiVersion: batch/v1, kind: CronJob, metadata: {name: report, namespace: store}, spec: {schedule: '* * * * *', suspend: true,
  jobTemplate: {spec: {template: $(store_pod report node1 report '' 'restartPolicy: Never,')}}}}"
  } | apply
  store_is_rolled_out

  # The pools are open by now, so they are older than the mesh.
  k label namespace store rhumb.dev/mesh=enabled >/dev/null
  for name in $(k get pods -n store -o 'jsonpath={.items[*].metadata.name}'); do await has . identity_of "store/$name"; done
  k create ingress -n store front --rule 'store.test/*=front:80' >/dev/null
  store_workload Deployment traefik 1 8000 "{metadata: {labels: {app: traefik}}, spec: {nodeName: node2, serviceAccountName: traefik,
    terminationGracePeriodSeconds: 4, containers: [{name: main, image: 'localhost/traefik:test', resources: {requests: {cpu: 20m}},
      command: [traefik, --providers.kubernetesingress.namespaces=store, '--entrypoints.web.address=:8000',
        --global.checknewversion=false, --global.sendanonymoususage=false],
      lifecycle: {preStop: {exec: {command: [sleep, '3']}}},
      readinessProbe: {httpGet: {port: 8000, httpHeaders: [{name: Host, value: store.test}]}, periodSeconds: 1}}]}}" | apply
  k patch -n store service traefik --type merge -p 'spec: {externalIPs: [10.224.90.69], ports: [{port: 80, targetPort: 8000}]}' >/dev/null
  on router ip route add 10.224.90.69 via 10.224.90.11
  store_is_rolled_out
  await is 200 shoppers '[1-10]'
}

# queries POD: how many its pool has had answered
queries() { inside "$1" wc -l /data/rows | cut -d' ' -f1; }

has_more_queries() { (($(queries "$1") > $2 + 10)); }

# Keeps what a command prints, for the docs, if TRANSCRIPTS names a folder.
transcript() { [[ -z ${TRANSCRIPTS:-} ]] || tool "${@:2}" >"$TRANSCRIPTS/$1" 2>&1; }

case_incident() {
  local broken shopping api
  open_store
  broken=$(k get pods -n store -l app=front -o 'jsonpath={.items[1].metadata.name}')
  inside "store/$broken" touch /data/broken
  is '200 503' shoppers 'checkout?card=[1-150]'
  await has 'failed' tool stat -n store
  exits 0 tool stat -n store
  said "from store/deploy/traefik to store/deploy/front:80, Service store/front route GET /checkout pod store/$broken with 503"
  is '' grep -E '.{81}' "$WORK/said"
  transcript stat stat -n store
  inside "store/$broken" rm /data/broken
  exits 0 tool explain db:5432 --from deploy/api -n store
  said 'SERVICE'

  run_report
  await has 'store/cronjob/report +mTLS as store/report' tool edges --to sts/db -n store
  await has 'store/deploy/api -> store/sts/db:5432: 2 connections from before mTLS' tool edges -n store
  transcript edges edges -n store
  transcript policy edges -n store -o policy

  rm -f "$WORK/enough"
  for _ in $(seq 3000); do [[ -e $WORK/enough ]] && break; shoppers '{,checkout}'; sleep 0.1; done >"$WORK/store/statuses" &
  shopping=$!
  tool edges -n store -o policy >"$WORK/policies.yaml"
  is '' grep audit "$WORK/policies.yaml"
  apply <"$WORK/policies.yaml"
  api=store/$(k get pods -n store -l app=api -o 'jsonpath={.items[0].metadata.name}')
  await has 'refused|failed' who shop/test "$(address_of "$api"):8080"
  await has_more_queries "$api" "$(queries "$api")"

  # What it says to do before strict mode, and then the policies as it writes them afterwards.
  sed -n 's/^#     kubectl/kubectl/p' "$WORK/policies.yaml" | on control sh -e >/dev/null
  store_is_rolled_out
  await has 'Strict mode would cut none' tool edges -n store -o policy
  tool edges -n store -o policy | tee "$WORK/policies.yaml" | apply
  is '' grep -E 'audit|still open' "$WORK/policies.yaml"
  k label namespace store rhumb.dev/mtls=strict >/dev/null
  api=store/$(k get pods -n store -l app=api -o 'jsonpath={.items[0].metadata.name}')
  await has strict tool explain "$(address_of "$api"):80" --from other/plain
  run_report
  await has_more_queries "$api" "$(queries "$api")"
  has '^((refused|failed) ?){2}$' who other/plain "$(address_of "$api")" front.store
  has '^((refused|failed) ?){2}$' who shop/test "$(address_of "$api")" "$(address_of store/db-0):5432"
  has 'shop/default on port 5432: .* store/sts-db-5432' k logs -n rhumb-system -l app.kubernetes.io/component=agent --tail -1
  touch "$WORK/enough"
  wait $shopping
  is 200 sort -u "$WORK/store/statuses"
  is '' cat "$WORK/store/failures"
  echo "$(($(wc -l <"$WORK/store/statuses") * 2)) requests" >>"$WORK/figures"

  policy_mistakes_are_named
  k delete namespace store --wait=false >/dev/null
  await is '' k get pods -n store -o name
}

resolved_refs() { k get -n store authorizationpolicy slip -o "jsonpath={range .status.conditions[?(@.type=='ResolvedRefs')]}{.status} {.reason} {.message}{end}"; }

slip() { echo "{apiVersion: rhumb.dev/v1alpha1, kind: AuthorizationPolicy, metadata: {name: slip, namespace: store}, spec: {mode: audit, $1}}" | apply; }

policy_mistakes_are_named() {
  slip 'podSelector: {matchLabels: {app: db}}, allow: {serviceAccounts: [reprot]}'
  await has '^False ServiceAccountNotFound .*did you mean store/report' resolved_refs
  await has 'AuthorizationPolicy store/slip' tool status
  has 'AuthorizationPolicy store/slip' tool check
  k create serviceaccount -n store reprot >/dev/null
  await has '^True' resolved_refs
  slip 'podSelector: {matchLabels: {app: frnot}}, allow: {}'
  await has '^False NoPods .*did you mean app=front' resolved_refs
  slip 'podSelector: {matchLabels: {app: traefik}}, ports: [80], allow: {}'
  await has '^False ServicePort .*did you mean 8000' resolved_refs
}
