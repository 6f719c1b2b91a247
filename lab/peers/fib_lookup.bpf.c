// What asking the kernel's own tables from XDP takes, for lab/benches/route.rs.

#include <linux/bpf.h>

#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

#define AF_INET 2
#define NETWORKS 1000000
// The first interface after `lo`.
#define IFINDEX 2

// The destination is in one of the first NETWORKS /24 networks from 16.0.0.0 on.
SEC("xdp")
int look_up(struct xdp_md *context)
{
	struct bpf_fib_lookup flow = { .family = AF_INET, .ifindex = IFINDEX };

	flow.ipv4_dst = bpf_htonl((16 << 24) + (bpf_get_prandom_u32() % NETWORKS << 8) + 1);
	if (bpf_fib_lookup(context, &flow, sizeof(flow), BPF_FIB_LOOKUP_OUTPUT))
		return XDP_DROP;
	return XDP_PASS;
}

char LICENSE[] SEC("license") = "Dual MIT/GPL";
