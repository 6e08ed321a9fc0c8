# shellcheck shell=bash
# The operator's tools: check, reserve, and what `make dist` packs.

# tool ARGUMENT...: rhumb, as from a laptop with $CONFIG or the admin's kubeconfig
tool() {
  [[ -e $WORK/rhumb ]] || cp "$ROOT/target/image/root/rhumb" "$WORK"
  on control env KUBECONFIG="${CONFIG:-$WORK/pki/admin.conf}" ./rhumb "$@"
}

# exits CODE COMMAND...: leaves what it printed, unfolded, for `said`
exits() {
  local code=0
  "${@:2}" >"$WORK/said" 2>&1 || code=$?
  ((code == $1)) || { echo "${*:2}: exit code $code, not $1"; cat "$WORK/said"; return 1; } >&2
}

said() {
  local pattern
  for pattern; do has "$pattern" tr -s ' \n' ' ' <"$WORK/said"; done
}

case_check() {
  local flags=(--hosts hosts.csv --kube-proxy-mode iptables)
  printf 'Host;IP address;Port\r\nbar.onprem;10.0.121.215;80\r\n;10.0.121.217;80\r\n' >"$WORK/hosts.csv"
  await exits 0 tool check 10.0.121.215:80
  said 'ok Kubernetes 1.34' 'range 10.0.0.0/16, from ServiceCIDR' 'reach 1 host by the flags or chart values' \
    'shadow 2 Services' 'ready on 2 of 2 nodes' '2 of 2 replicas' 'certificate is valid' 'in place in 20 pods'

  # What it says is refused is refused, and what it prints puts that right.
  await is refused who shop/test 10.0.121.217
  exits 1 tool check "${flags[@]}"
  said 'FAIL 10.0.121.217:80 is refused for Service default/empty'
  { tool check "${flags[@]}" -o policy || :; } | apply
  await is on-prem who shop/test 10.0.121.217
  await has '1 policy in force' tool check "${flags[@]}"
  exits 0 tool check "${flags[@]}"

  # The dump that the help asks for gives the same collisions.
  k get svc,endpointslices,po,no,ns,netpol,ds,deploy,cm,outboundpolicies -A -o json >"$WORK/dump"
  is "$(tool check "${flags[@]}" -o json | jq -c .collisions)" \
    jq -c .collisions < <(tool check "${flags[@]}" -o json --manifests dump --service-cidr 10.0.0.0/16)
  k delete outboundpolicy on-prem >/dev/null

  credentials viewer /CN=viewer
  CONFIG=$WORK/pki/viewer.conf exits 1 tool check 10.0.121.215
  said 'FAIL no Service could be read \(forbidden\)'
  k create clusterrole viewer --verb list --resource services >/dev/null
  k create clusterrolebinding viewer --clusterrole viewer --user viewer >/dev/null
  CONFIG=$WORK/pki/viewer.conf await has 'reaches Service default/foo' tool check 10.0.121.215
  CONFIG=$WORK/pki/viewer.conf exits 1 tool check 10.0.121.215
  said 'Service range is not known' 'nodes \(forbidden\): no kernel is checked'
}

# An API server of its own, with only the addresses 10.0.0.1 to 10.0.0.14 to give out.
# spare_server TOOLS_FOLDER
spare_server() {
  ln -sf "$RHUMB_TOOLS/$1/bin/kube-apiserver" "$WORK/spare-apiserver"
  start_api_server "$WORK/spare-apiserver" 8443 "/spare-$1" 10.0.0.0/28
  CONFIG=$WORK/pki/spare.conf
  sed s/6443/8443/ "$WORK/pki/admin.conf" >"$CONFIG"
}

spare() { on control kubectl --kubeconfig "$CONFIG" "$@"; }

# Reserves all but three addresses, restarts the server, and asks it for more Services than that.
only_unreserved_addresses_are_given() {
  local i
  tool reserve 10.0.0.2-10.0.0.11 2>/dev/null | spare apply -f - >/dev/null
  stop control spare-apiserver
  spare_server "$1"
  await has 'already allocated' spare create service clusterip chosen --clusterip 10.0.0.5 --tcp 80
  for i in {1..3}; do await spare create service clusterip "new-$i" --tcp 80; done
  has 'range is full' spare create service clusterip new-4 --tcp 80
  is '10.0.0.12 10.0.0.13 10.0.0.14' xargs < <(spare get services -l app -o json | jq -r '.items[].spec.clusterIP' | sort)
  has '10 hosts with a reserved address' tool check 10.0.0.{2..11}
}

case_reserve() {
  spare_server current
  # The repair loop is seen to run: it takes the one that claims to be the allocator's own.
  tool reserve 10.0.0.12 2>/dev/null | sed 's/managed-by: .*/managed-by: ipallocator.k8s.io/' | spare apply -f - >/dev/null
  await has NotFound spare get ipaddress 10.0.0.12
  only_unreserved_addresses_are_given current
  spare delete ipaddresses -l rhumb.dev/reserved >/dev/null
  await spare create service clusterip freed --tcp 80
  stop control spare-apiserver
}

case_reserve_on_oldest() {
  spare_server oldest
  await spare get service kubernetes
  exits 1 tool check 10.0.0.1:443 10.0.0.5
  said 'ok Kubernetes 1.29' 'range 10.0.0.0/28, from a dry run' 'reaches Service default/kubernetes' \
    '1 more host could collide' 'rhumb is not installed'
  is service/kubernetes spare get services -A -o name
  exits 2 tool reserve 10.0.0.5 --as ip-addresses
  only_unreserved_addresses_are_given oldest
  stop control spare-apiserver

  # kube-proxy ignores a placeholder. The Service after it shows that kube-proxy has seen both.
  CONFIG='' tool reserve 10.0.121.216 --as services 2>/dev/null | apply
  service after-placeholder 10.0.3.3 foo | apply
  await is foo who other/plain 10.0.3.3
  is 'on-prem on-prem' echo "$(who other/plain 10.0.121.216) $(who shop/test 10.0.121.216)"
  is 10.0.3.3 sort -u < <(on node1 iptables-save | grep -oF -e 10.0.121.216 -e 10.0.3.3)
  k delete -n rhumb-reserved services --all >/dev/null
  k delete service after-placeholder >/dev/null
}

case_dist() {
  local dist=$WORK/dist
  cp -r "$ROOT/target/dist" "$dist"
  (cd "$dist" && sha256sum --check --quiet SHA256SUMS)
  mkdir "$WORK/unpacked"
  tar -C "$WORK/unpacked" --strip-components 1 -xf "$dist"/rhumb-*-linux-*.tar.gz
  has 'statically linked|not a dynamic' ldd "$WORK/unpacked/rhumb"
  bash -n "$WORK/unpacked/completions/rhumb.bash"
  exits 0 on control env PATH="$PATH:$WORK/unpacked" kubectl rhumb check 10.0.121.215:80
  said 'ok Kubernetes 1.34'
  has 'Usage: kubectl rhumb' on control env PATH="$PATH:$WORK/unpacked" kubectl rhumb --help
  exits 0 on control unpacked/rhumb demo
  is "$(on control helm template "$CHART")" on control helm template "$dist"/rhumb-*.tgz
  import_image "$dist"/rhumb-image-*.tar
  import_image "$dist"/rhumb-oci-*.tar
  has 'localhost/rhumb:[0-9.]+ +application/vnd.oci.image.index' on node1 ctr -n k8s.io images list
}
