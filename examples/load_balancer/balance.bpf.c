// SPDX-License-Identifier: MIT OR Apache-2.0 OR GPL-2.0-only
//
// The stateless balancer as an XDP program, which sends each packet back out by itself. `by_headers` hashes
// the flow, and `by_hint` asks the driver for the NIC's hash. Both leave fragments, and packets with a VLAN tag,
// IP options or extension headers, to the kernel. After a change, run scripts/update-example-bpf.

#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/ip.h>
#include <linux/ipv6.h>

#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

enum xdp_rss_hash_type { XDP_RSS_L4 = 1 << 3 };

// Weak, so that `by_headers` still loads on a kernel without it.
extern int bpf_xdp_metadata_rx_hash(const struct xdp_md *ctx, __u32 *hash,
				    enum xdp_rss_hash_type *type) __ksym __weak;

struct service {
	__u16 port, backends;
};

struct mac {
	__u16 halves[3];
};

// How both TCP and UDP begin.
struct ports {
	__be16 source, destination;
};

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, struct service);
} service SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 1024);
	__type(key, __u32);
	__type(value, struct mac);
} backends SEC(".maps");

// With no size, xskit gives it a key for each queue.
struct {
	__uint(type, BPF_MAP_TYPE_XSKMAP);
	__type(key, __u32);
	__type(value, __u32);
} sockets SEC(".maps");

// Fast and unkeyed, as in balancer.rs.
static __always_inline __u64 mix(__u64 hash, __u64 word)
{
	return ((hash << 29 | hash >> 35) ^ word) * 0x9e3779b97f4a7c15;
}

static __always_inline int send_to_backend(struct ethhdr *ethernet, __u32 hash, __u32 count)
{
	// By the high bits, since a NIC picks the queue by the low ones.
	__u32 chosen = (__u64)hash * count >> 32;
	const struct mac *backend = bpf_map_lookup_elem(&backends, &chosen);
	struct mac *destination = (void *)ethernet->h_dest, *source = (void *)ethernet->h_source;

	if (!backend)
		return XDP_PASS;
	*source = *destination;
	*destination = *backend;
	return XDP_TX;
}

// The packet's source and destination address are at `addresses`: one word for IPv4, and four for IPv6.
static __always_inline int balance_flow(struct xdp_md *ctx, struct ethhdr *ethernet, __u8 protocol,
					const __u64 *addresses, int is_ipv6, const struct ports *ports,
					int uses_hint)
{
	__u32 zero = 0;
	const struct service *wanted = bpf_map_lookup_elem(&service, &zero);

	if (protocol != IPPROTO_TCP && protocol != IPPROTO_UDP)
		return XDP_PASS;
	if (!wanted || !wanted->backends || bpf_ntohs(ports->destination) != wanted->port)
		return XDP_PASS;
	if (uses_hint) {
		enum xdp_rss_hash_type type = 0;
		__u32 hash = 0;

		// A hash without the ports would give all of a client's flows to one backend. The process hashes
		// such packets instead.
		if (bpf_xdp_metadata_rx_hash(ctx, &hash, &type) || !(type & XDP_RSS_L4))
			return bpf_redirect_map(&sockets, ctx->rx_queue_index, XDP_PASS);
		return send_to_backend(ethernet, hash, wanted->backends);
	}
	__u64 hash = mix(mix(0, *(const __u32 *)ports), addresses[0]);

	if (is_ipv6)
		hash = mix(mix(mix(hash, addresses[1]), addresses[2]), addresses[3]);
	return send_to_backend(ethernet, hash >> 32, wanted->backends);
}

static __always_inline int balance(struct xdp_md *ctx, int uses_hint)
{
	struct ethhdr *ethernet = (void *)(long)ctx->data;
	const void *end = (void *)(long)ctx->data_end;
	const struct iphdr *ipv4 = (void *)(ethernet + 1);
	const struct ipv6hdr *ipv6 = (void *)(ethernet + 1);
	const struct ports *ports = (void *)(ipv4 + 1);

	if ((void *)(ports + 1) > end)
		return XDP_PASS;
	if (ethernet->h_proto == bpf_htons(ETH_P_IP)) {
		if (ipv4->ihl != 5 || ipv4->frag_off & bpf_htons(0x3fff))
			return XDP_PASS;
		return balance_flow(ctx, ethernet, ipv4->protocol, (void *)&ipv4->saddr, 0, ports, uses_hint);
	}
	ports = (void *)(ipv6 + 1);
	if (ethernet->h_proto != bpf_htons(ETH_P_IPV6) || (void *)(ports + 1) > end)
		return XDP_PASS;
	return balance_flow(ctx, ethernet, ipv6->nexthdr, (void *)&ipv6->saddr, 1, ports, uses_hint);
}

SEC("xdp")
int by_headers(struct xdp_md *ctx)
{
	return balance(ctx, 0);
}

SEC("xdp")
int by_hint(struct xdp_md *ctx)
{
	return balance(ctx, 1);
}

// The kernel's functions are only for programs under the GPL.
char LICENSE[] SEC("license") = "Dual MIT/GPL";
