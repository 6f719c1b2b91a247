// XDP programs as one would write them by hand, one for each case of lab/benches/program.rs.
//
// They leave tagged packets, fragments and IPv6 extension headers to the kernel. With COUNT they
// count each rule's packets, as xskit's programs do.

#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/ip.h>
#include <linux/ipv6.h>
#include <linux/udp.h>

#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

struct {
	__uint(type, BPF_MAP_TYPE_XSKMAP);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, __u32);
} sockets SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, 101);
	__type(key, __u32);
	__type(value, __u64);
} hits SEC(".maps");

struct prefix {
	__u32 bits;
	__be32 address;
};

struct {
	__uint(type, BPF_MAP_TYPE_LPM_TRIE);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, 100000);
	__type(key, struct prefix);
	__type(value, __u8);
} listed SEC(".maps");

// Rules count from 1, and 0 is a miss.
static __always_inline int decide(struct xdp_md *ctx, __u32 rule)
{
#ifdef COUNT
	__u32 key = rule;
	__u64 *count = bpf_map_lookup_elem(&hits, &key);

	if (count)
		*count += 1;
#endif
	return rule ? bpf_redirect_map(&sockets, ctx->rx_queue_index, XDP_PASS) : XDP_PASS;
}

static __always_inline struct iphdr *ipv4(struct xdp_md *ctx)
{
	struct ethhdr *ethernet = (void *)(long)ctx->data;
	struct iphdr *ip = (void *)(ethernet + 1);

	if ((void *)(ip + 1) > (void *)(long)ctx->data_end)
		return 0;
	return ethernet->h_proto == bpf_htons(ETH_P_IP) ? ip : 0;
}

static __always_inline struct udphdr *udp_in(struct xdp_md *ctx, struct iphdr *ip)
{
	struct udphdr *udp = (void *)ip + ip->ihl * 4;

	// Or clang computes the pointer twice, and the verifier knows the bounds of only one.
	barrier_var(udp);
	if (ip->protocol != IPPROTO_UDP || ip->frag_off & bpf_htons(0x3fff))
		return 0;
	return (void *)(udp + 1) > (void *)(long)ctx->data_end ? 0 : udp;
}

SEC("xdp") int empty(struct xdp_md *ctx __attribute__((unused)))
{
	return XDP_PASS;
}

SEC("xdp") int all(struct xdp_md *ctx)
{
	return decide(ctx, 1);
}

SEC("xdp") int one_port(struct xdp_md *ctx)
{
	struct ethhdr *ethernet = (void *)(long)ctx->data;
	struct iphdr *ip = (void *)(ethernet + 1);
	struct ipv6hdr *ip6 = (void *)ip;
	struct udphdr *udp = (void *)(ip6 + 1);
	void *end = (void *)(long)ctx->data_end;

	if ((void *)(ip + 1) > end)
		return decide(ctx, 0);
	if (ethernet->h_proto == bpf_htons(ETH_P_IP))
		udp = udp_in(ctx, ip);
	else if (ethernet->h_proto != bpf_htons(ETH_P_IPV6) || (void *)(udp + 1) > end ||
		 ip6->nexthdr != IPPROTO_UDP)
		return decide(ctx, 0);
	if (!udp || udp->dest != bpf_htons(7777))
		return decide(ctx, 0);
	return decide(ctx, 1);
}

// Rule n takes UDP to 198.18.0.n and port 7770 + 7n. The compiler is free to search them by halves.
#define RULE(n)                                                                                    \
	case 7770 + 7 * (n):                                                                       \
		return decide(ctx, ip->daddr == bpf_htonl(0xc6120000 + (n)) ? (n) : 0);
#define TEN_RULES(n)                                                                               \
	RULE(n + 1) RULE(n + 2) RULE(n + 3) RULE(n + 4) RULE(n + 5)                                \
	RULE(n + 6) RULE(n + 7) RULE(n + 8) RULE(n + 9) RULE(n + 10)
#define PROGRAM(name, rules)                                                                       \
	SEC("xdp") int name(struct xdp_md *ctx)                                                    \
	{                                                                                          \
		struct iphdr *ip = ipv4(ctx);                                                      \
		struct udphdr *udp = ip ? udp_in(ctx, ip) : 0;                                     \
                                                                                                   \
		if (udp)                                                                           \
			switch (bpf_ntohs(udp->dest)) { rules }                                    \
		return decide(ctx, 0);                                                             \
	}

PROGRAM(rules_1, RULE(1))
PROGRAM(rules_10, TEN_RULES(0))
PROGRAM(rules_100, TEN_RULES(0) TEN_RULES(10) TEN_RULES(20) TEN_RULES(30) TEN_RULES(40)
		   TEN_RULES(50) TEN_RULES(60) TEN_RULES(70) TEN_RULES(80) TEN_RULES(90))

SEC("xdp") int prefixes(struct xdp_md *ctx)
{
	struct iphdr *ip = ipv4(ctx);

	if (!ip)
		return decide(ctx, 0);
	struct prefix key = { 32, ip->saddr };

	if (!bpf_map_lookup_elem(&listed, &key))
		return decide(ctx, 0);
	return decide(ctx, 1);
}

char LICENSE[] SEC("license") = "Dual MIT/GPL";
