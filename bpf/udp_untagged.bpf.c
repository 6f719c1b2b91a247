// SPDX-License-Identifier: MIT OR Apache-2.0 OR GPL-2.0-only
//
// The program of the UDP sockets, which also passes each packet from which the NIC has stripped a VLAN's
// tag. It is an object of its own because libbpf needs the kernel's BTF for any object that names a
// kernel function.

#include "udp.h"

extern int bpf_xdp_metadata_rx_vlan_tag(const struct xdp_md *ctx, __be16 *tpid, __u16 *tci) __ksym;

static __always_inline int has_stripped_tag(const struct xdp_md *ctx)
{
	// Each has a stack slot to itself.
	union {
		__u64 slot;
		__u16 value;
	} tpid = {}, tci = {};

	if (bpf_xdp_metadata_rx_vlan_tag(ctx, &tpid.value, &tci.value))
		return 0;
	// A tag with the id 0 only carries a priority.
	return tci.value & 0x0fff;
}

SEC("xdp")
int xskit_udp(struct xdp_md *ctx)
{
	return steer_udp(ctx);
}
