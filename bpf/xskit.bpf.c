// SPDX-License-Identifier: MIT OR Apache-2.0 OR GPL-2.0-only
//
// The general program, which steers packets by a table of rules. It serves a filter that cannot have
// a program of its own from src/filter/compile, and the two must do the same.
// After a change in this folder, run scripts/update-bpf to refresh the shipped objects.

#include "steer.h"

SEC("xdp")
int xskit(struct xdp_md *ctx)
{
	struct headers found = {};
	int action = steer(ctx, &found, 0);

	return action == FOR_SOCKET ? to_socket(ctx, &found) : action;
}

char LICENSE[] SEC("license") = "Dual MIT/GPL";
