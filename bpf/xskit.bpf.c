// SPDX-License-Identifier: MIT OR Apache-2.0 OR GPL-2.0-only
//
// The general program, which steers packets by a table of rules. It serves a filter that cannot have
// a program of its own from src/filter/compile, and the two must do the same.
// After a change in this folder, run scripts/update-bpf to refresh the shipped objects.

#include "steer.h"

static __always_inline int general(struct xdp_md *ctx)
{
	struct headers found = {};
	int action = steer(ctx, &found, 0);

	return action == FOR_SOCKET ? to_socket(ctx, &found) : action;
}

SEC("xdp")
int xskit(struct xdp_md *ctx)
{
	return general(ctx);
}

// In libxdp's chain a program is pinned, and outlasts a process that is killed. Its sockets do not, so
// it acts only on a queue that has one.
SEC("xdp")
int xskit_chained(struct xdp_md *ctx)
{
	__u32 zero = 0;
	const struct settings *chosen = bpf_map_lookup_elem(&settings, &zero);

	if (!chosen)
		return XDP_PASS;
	__u32 first = ctx->rx_queue_index * chosen->sockets_per_queue;

	if (!bpf_map_lookup_elem(&sockets, &first))
		return XDP_PASS;
	return general(ctx);
}

char LICENSE[] SEC("license") = "Dual MIT/GPL";
