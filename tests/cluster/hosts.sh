# shellcheck shell=bash
# Sealed hosts. Each has namespaces of every kind, and none has a link to this machine's network.
#
#   control .4, node1 .11, node2 .12 on 10.224.90.0/26 ── router ── onprem 10.1.0.2, 10.0.121.215-217
#
# With DUAL_STACK, each address has an IPv6 twin: 10.224.90.11 has fd00:224::90:11.

HOSTS=(router onprem control node1 node2)

# Runs a command in a host.
on() {
  nsenter --all --target "$(<"$WORK/$1/pid")" --wdns="$WORK" \
    env -i PATH="$PATH" HOME="$WORK" KUBECONFIG="$WORK/pki/admin.conf" "${@:2}"
}

# Starts a program in a host, and notes its pid there.
start() (
  enter_cgroups "$1"
  # shellcheck disable=SC2016
  on "$1" setsid --fork sh -c 'echo $$ >"/run/${0##*/}.pid"; exec "$0" "$@"' "${@:2}" \
    </dev/null &>>"$WORK/log/$1-${2##*/}.log"
)

# Stops a program that `start` started.
stop() {
  # shellcheck disable=SC2016
  on "$1" sh -c 'pid=$(cat "/run/$0.pid"); kill -9 "$pid"; while [ -d "/proc/$pid" ]; do sleep 0.1; done' "$2"
}

# The mount point and our own path in each cgroup hierarchy.
hierarchies() {
  local point type options key
  while read -r point type options; do
    key=
    [[ $type == cgroup2 ]] || key=$(tr , '\n' <<<"$options" | grep -vxE 'r[wo]|no.*|.*atime|xattr|.*_.*=.*' | paste -sd,)
    echo "$point $(awk -F: -v key="$key" '$2 == key { sub("/$", "", $3); print $3 "/" }' /proc/self/cgroup) $type $key"
  done < <(findmnt --noheadings --raw --types cgroup,cgroup2 --output TARGET,FSTYPE,FS-OPTIONS)
}

enter_cgroups() {
  local folder
  while read -r folder; do
    folder+=/$1
    [[ ! -d $folder/init ]] || folder+=/init
    echo "$BASHPID" >"$folder/cgroup.procs"
  done <"$WORK/cgroups"
}

has_only_cgroup_v2() { [[ $(cut -d' ' -f3 "$WORK/hierarchies") == cgroup2 ]]; }

# Gives a cgroup's controllers to its children. Cgroup v2 allows that only in one that has no process itself.
delegate() {
  local pid
  mkdir "$1/init"
  while read -r pid <"$1/cgroup.procs"; do echo "$pid" >"$1/init/cgroup.procs" || :; done
  sed -E 's/\S+/+&/g' "$1/cgroup.controllers" >"$1/cgroup.subtree_control"
}

make_cgroups() {
  local point path folder child
  hierarchies >"$WORK/hierarchies"
  while read -r point path _; do
    # There, our own cgroup has no controller to give, since it has processes.
    ! has_only_cgroup_v2 || path=/
    folder=$point${path}rhumb-test-$$
    echo "$folder" >>"$WORK/cgroups"
    for child in "$folder" "${HOSTS[@]/#/$folder/}"; do
      mkdir "$child"
      has_only_cgroup_v2 || [[ ! -e $child/cpuset.cpus ]] || cp "$child"/../cpuset.{cpus,mems} "$child"
    done
    ! has_only_cgroup_v2 || delegate "$folder"
  done <"$WORK/hierarchies"
}

# The first process of a host. Its end is the end of everything in the host.
host_init() {
  local outer_pid point type key folder setting
  cd "$WORK/$1" || exit
  read -r outer_pid _ </proc/self/stat
  mount -t proc proc /proc
  mount -n -t tmpfs tmpfs /run
  umount --recursive --lazy /sys
  mount -t sysfs -o ro sysfs /sys
  [[ -z $APPARMOR ]] || mount -t securityfs securityfs /sys/kernel/security
  mount -t tmpfs tmpfs /sys/fs/cgroup
  while read -r point _ type key; do
    mkdir -p "$point"
    mount -t "$type" -o "rw,${key/#name=/none,name=}" "$type" "$point"
  done <"$WORK/hierarchies"
  mkdir -p etc etc.work var/lib var/log opt/cni/bin settings
  mount -t overlay -o lowerdir=/etc,upperdir=etc,workdir=etc.work overlay /etc
  for folder in var/lib var/log opt; do mount --bind "$folder" "/$folder"; done
  rm -rf /etc/resolv.conf /etc/machine-id /etc/cni
  echo nameserver 10.1.0.2 >/etc/resolv.conf
  tr -d - </proc/sys/kernel/random/uuid >/etc/machine-id
  hostname "$1"
  # These belong to the whole machine, and kubelet writes them. It gets copies.
  for setting in vm/{overcommit_memory,panic_on_oom} kernel/{panic,panic_on_oops,keys/root_max{keys,bytes}}; do
    cat "/proc/sys/$setting" >"settings/${setting##*/}"
    mount --bind "settings/${setting##*/}" "/proc/sys/$setting"
  done
  mount --make-rshared /
  ip link set lo up
  echo "$outer_pid" >pid
  # Waiting is what reaps the host's orphans.
  while :; do sleep 3600 & wait; done
}

make_hosts() {
  local host address
  make_cgroups
  for host in "${HOSTS[@]}"; do
    mkdir "$WORK/$host"
    (
      enter_cgroups "$host"
      exec env -i PATH="$PATH" WORK="$WORK" APPARMOR="$APPARMOR" unshare --net --mount --pid --uts --ipc --cgroup --kill-child \
        bash -ec "$(declare -f host_init); host_init $host"
    ) </dev/null &>"$WORK/log/$host.log" &
    echo $! >>"$WORK/roots"
    disown
    await test -s "$WORK/$host/pid"
    ! has_only_cgroup_v2 || delegate "$(<"$WORK/cgroups")/$host"
  done
  on router sh -ec '
    sysctl -qw net.ipv4.ip_forward=1 net.ipv4.conf.all.send_redirects=0 net.ipv4.conf.default.send_redirects=0
    ip link add lan up type bridge
    sysctl -qew net.bridge.bridge-nf-call-iptables=0
    ip address add 10.224.90.1/26 dev lan'
  for address in onprem=10.1.0.2/24 control=10.224.90.4/26 node{1=10.224.90.11,2=10.224.90.12}/26; do
    host=${address%=*} address=${address#*=}
    nsenter --net --target "$(<"$WORK/router/pid")" ip link add "$host" up type veth peer name eth0 netns "$(<"$WORK/$host/pid")"
    on "$host" sh -ec "ip address add $address dev eth0; ip link set eth0 up; ip route add default via ${address%.*}.1"
    [[ $host == onprem ]] || on router ip link set "$host" master lan
  done
  on router sh -ec 'ip address add 10.1.0.1/24 dev onprem
    ip route add 10.0.121.0/24 via 10.1.0.2
    ip route add 10.224.81.0/24 via 10.224.90.11
    ip route add 10.224.82.0/24 via 10.224.90.12'
  for address in 10.0.121.{215..217}; do on onprem ip address add "$address" dev lo; done
  [[ -z $DUAL_STACK ]] || add_ipv6
}

add_ipv6() {
  local host address
  for host in "${HOSTS[@]}"; do
    on "$host" sysctl -qw net.ipv6.conf.{all,default}.accept_dad=0 net.ipv6.conf.all.forwarding=1 net.ipv6.icmp.ratelimit=0
  done
  for address in onprem=fd00:1::2 control=fd00:224::90:4 node{1=fd00:224::90:11,2=fd00:224::90:12}; do
    host=${address%=*} address=${address#*=}
    on "$host" sh -ec "ip address add $address/112 dev eth0 nodad; ip route add default via ${address%:*}:1"
  done
  on router sh -ec 'ip address add fd00:224::90:1/112 dev lan nodad
    ip address add fd00:1::1/112 dev onprem nodad
    ip route add fd00::121:0/112 via fd00:1::2
    ip route add fd00:224::81:0/112 via fd00:224::90:11
    ip route add fd00:224::82:0/112 via fd00:224::90:12'
  for address in fd00::121:{215..217}; do on onprem ip address add "$address" dev lo; done
}

destroy_hosts() {
  local pid folder
  [[ ! -e $WORK/roots ]] || while read -r pid; do kill -9 "$pid" 2>/dev/null || :; done <"$WORK/roots"
  [[ ! -e $WORK/cgroups ]] || while read -r folder; do
    [[ ! -d $folder ]] || await find "$folder" -depth -type d -delete
  done <"$WORK/cgroups"
}
