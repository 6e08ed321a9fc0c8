// A stand-in for Cilium's data plane: real cgroup and tc programs that do what rhumb has to live with.
//
// It is for IPv4, but for one Service's connects. cilium.rs compiles it with these macros:
//   SERVICES        one row {address, port, count, {endpoints}} for each Service
//   HOST_ONLY       1 if the socket balancer leaves pods alone, so that tc translates each packet
//   HOST_ROUTING    1 if packets for other hosts skip the node's stack too
//   ALLOWED_BLOCKS  rows {network, mask}: what pods may reach outside the cluster, as by a NetworkPolicy

#include <linux/bpf.h>
#include <linux/errno.h>
#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/ip.h>
#include <linux/pkt_cls.h>

#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

#define AF_INET 2
#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define MAX_ENDPOINTS 8
#define PODS 0x0ae05100 // 10.224.81.0/24
#define TRANSPORT (ETH_HLEN + sizeof(struct iphdr))
#define TCP_CHECKSUM (TRANSPORT + 16)
#define UDP_CHECKSUM (TRANSPORT + 6)

struct service {
    __u32 address, port, count, endpoints[MAX_ENDPOINTS];
};

static const struct service services[] = {SERVICES};
static const __u32 allowed_blocks[][2] = {ALLOWED_BLOCKS};

// A client, which is a socket's cookie or an address and a port, and one of the two addresses of its peer.
struct flow {
    __u64 client, peer;
};

// From a flow's ClusterIP to its endpoint, and back.
struct {
    __uint(type, BPF_MAP_TYPE_LRU_HASH);
    __uint(max_entries, 8192);
    __type(key, struct flow);
    __type(value, __be32);
} other_address SEC(".maps");

// The endpoint for a flow: its own destination if that is no Service port, and 0 if the Service has none.
static __always_inline __be32 pick(__u64 client, __be32 address, __be16 port) {
    for (unsigned i = 0; i < COUNT(services); i++) {
        const struct service *service = &services[i];
        if (bpf_htonl(service->address) != address || bpf_htons(service->port) != port) continue;
        if (service->count == 0) return 0;
        const __be32 *known = bpf_map_lookup_elem(&other_address, &(struct flow){client, address});
        if (known) return *known;
        __u32 chosen = bpf_get_prandom_u32() % service->count;
        __be32 endpoint = bpf_htonl(service->endpoints[chosen % MAX_ENDPOINTS]);
        bpf_map_update_elem(&other_address, &(struct flow){client, address}, &endpoint, BPF_ANY);
        bpf_map_update_elem(&other_address, &(struct flow){client, endpoint}, &address, BPF_ANY);
        return endpoint;
    }
    return address;
}

static __always_inline int replace_cluster_ip(struct bpf_sock_addr *call) {
    if (HOST_ONLY && bpf_get_netns_cookie(call) != bpf_get_netns_cookie(0)) return 1;
    __be32 endpoint = pick(bpf_get_socket_cookie(call), call->user_ip4, (__be16)call->user_port);
    if (endpoint == 0 && call->user_ip4 != 0) {
        bpf_set_retval(-EHOSTUNREACH);
        return 0;
    }
    call->user_ip4 = endpoint;
    return 1;
}

static __always_inline int restore_cluster_ip(struct bpf_sock_addr *call) {
    const __be32 *address = bpf_map_lookup_elem(&other_address, &(struct flow){bpf_get_socket_cookie(call), call->user_ip4});
    if (address) call->user_ip4 = *address;
    return 1;
}

SEC("cgroup/connect4") int connect4(struct bpf_sock_addr *call) { return replace_cluster_ip(call); }
SEC("cgroup/sendmsg4") int sendmsg4(struct bpf_sock_addr *call) { return replace_cluster_ip(call); }
SEC("cgroup/recvmsg4") int recvmsg4(struct bpf_sock_addr *call) { return restore_cluster_ip(call); }
SEC("cgroup/getpeername4") int getpeername4(struct bpf_sock_addr *call) { return restore_cluster_ip(call); }

// The IPv6 ClusterIP of `web` always leads to its first pod: fd00::1:1 to fd00:224::81:5.
SEC("cgroup/connect6") int connect6(struct bpf_sock_addr *call) {
    if (!HOST_ONLY && call->user_ip6[0] == bpf_htonl(0xfd000000) && call->user_ip6[3] == bpf_htonl(0x00010001)) {
        call->user_ip6[0] = bpf_htonl(0xfd000224);
        call->user_ip6[3] = bpf_htonl(0x00810005);
    }
    return 1;
}

struct packet {
    struct iphdr ip;
    __be16 source_port, destination_port;
};

// Whether it is TCP or UDP over IPv4.
static __always_inline int parse(struct __sk_buff *skb, struct packet *packet) {
    return skb->protocol == bpf_htons(ETH_P_IP) && bpf_skb_load_bytes(skb, ETH_HLEN, packet, sizeof(*packet)) == 0 &&
           (packet->ip.protocol == IPPROTO_TCP || packet->ip.protocol == IPPROTO_UDP);
}

static __always_inline void rewrite(struct __sk_buff *skb, __u8 protocol, __u32 offset, __be32 from, __be32 to) {
    int is_udp = protocol == IPPROTO_UDP;
    __u64 flags = BPF_F_PSEUDO_HDR | (is_udp ? BPF_F_MARK_MANGLED_0 : 0) | sizeof(to);
    bpf_l4_csum_replace(skb, is_udp ? UDP_CHECKSUM : TCP_CHECKSUM, from, to, flags);
    bpf_l3_csum_replace(skb, ETH_HLEN + __builtin_offsetof(struct iphdr, check), from, to, sizeof(to));
    bpf_skb_store_bytes(skb, ETH_HLEN + offset, &to, sizeof(to), 0);
}

static __always_inline int is_allowed(__be32 address) {
    for (unsigned i = 0; i < COUNT(allowed_blocks); i++) {
        if ((bpf_ntohl(address) & allowed_blocks[i][1]) == allowed_blocks[i][0]) return 1;
    }
    return 0;
}

// On the node's end of a pod's link, after the pod's nftables and before the node's.
SEC("tc") int from_pod(struct __sk_buff *skb) {
    struct packet packet;
    if (!parse(skb, &packet)) return TC_ACT_OK;
    __be32 to = packet.ip.daddr;
    if (HOST_ONLY) {
        to = pick((__u64)packet.ip.saddr << 16 | packet.source_port, to, packet.destination_port);
        if (to == 0) return TC_ACT_SHOT;
        rewrite(skb, packet.ip.protocol, __builtin_offsetof(struct iphdr, daddr), packet.ip.daddr, to);
    }
    struct bpf_fib_lookup route = {.family = AF_INET, .ifindex = skb->ifindex, .ipv4_src = packet.ip.saddr, .ipv4_dst = to};
    long found = bpf_fib_lookup(skb, &route, sizeof(route), 0);
    if (found != BPF_FIB_LKUP_RET_SUCCESS && found != BPF_FIB_LKUP_RET_NO_NEIGH) return TC_ACT_OK;
    int is_for_pod = (bpf_ntohl(to) & 0xffffff00) == PODS;
    if (!is_for_pod && !is_allowed(to)) return TC_ACT_SHOT;
    return is_for_pod || HOST_ROUTING ? (int)bpf_redirect_neigh(route.ifindex, 0, 0, 0) : TC_ACT_OK;
}

SEC("tc") int to_pod(struct __sk_buff *skb) {
    struct packet packet;
    if (!HOST_ONLY || !parse(skb, &packet)) return TC_ACT_OK;
    struct flow flow = {(__u64)packet.ip.daddr << 16 | packet.destination_port, packet.ip.saddr};
    const __be32 *address = bpf_map_lookup_elem(&other_address, &flow);
    // A company host may answer from a ClusterIP, which is no endpoint.
    if (address && (bpf_ntohl(packet.ip.saddr) & 0xffffff00) == PODS) {
        rewrite(skb, packet.ip.protocol, __builtin_offsetof(struct iphdr, saddr), packet.ip.saddr, *address);
    }
    return TC_ACT_OK;
}

// The kernel offers bpf_fib_lookup only to programs whose licence is compatible with the GPL.
char licence[] SEC("license") = "Dual BSD/GPL";
