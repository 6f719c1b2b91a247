// SPDX-License-Identifier: MIT OR Apache-2.0 OR GPL-2.0-only
//
// The program of the UDP sockets, where the driver cannot be asked about VLAN tags.

#include "udp.h"

static __always_inline int has_stripped_tag(const struct xdp_md *ctx)
{
	return 0;
}

SEC("xdp")
int xskit_udp(struct xdp_md *ctx)
{
	return steer_udp(ctx);
}

// In libxdp's chain a program outlasts a process that is killed. This one then finds no socket and
// passes everything, until another process knows it by this name and removes it.
SEC("xdp")
int xskit_chained(struct xdp_md *ctx)
{
	return steer_udp(ctx);
}
