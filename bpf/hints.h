// SPDX-License-Identifier: MIT OR Apache-2.0 OR GPL-2.0-only
//
// Steers a packet, and puts hints before it if it goes to a socket.
#pragma once

#include "steer.h"
#include "xskit_metadata.h"

// src/umem/metadata/hints.rs has the same values, and the same struct.
enum { HASH = 1, TIMESTAMP = 2, VLAN = 4, HEADERS = 8, PROTOCOL = 16, ARRIVAL = 32 };

struct xskit_hints {
	__u64 timestamp;
	__u32 hash;
	__u16 vlan_tpid, vlan_tci;
	__u16 ether_type, network_offset, transport_offset;
	__u8 protocol;
	__u8 present;
};
XSKIT_MARKED_METADATA(xskit_hints, 0x5ac30000u)

enum xdp_rss_hash_type { XDP_RSS_TYPE_NONE };

// Weak, so that a kernel without one still loads the programs that do not call it.
extern int bpf_xdp_metadata_rx_hash(const struct xdp_md *ctx, __u32 *hash,
				    enum xdp_rss_hash_type *type) __ksym __weak;
extern int bpf_xdp_metadata_rx_timestamp(const struct xdp_md *ctx, __u64 *timestamp) __ksym __weak;
extern int bpf_xdp_metadata_rx_vlan_tag(const struct xdp_md *ctx, __be16 *tpid,
					__u16 *tci) __ksym __weak;

static __always_inline void write_hints(struct xdp_md *ctx, const struct headers *found, int wanted,
					__u32 own)
{
	struct xskit_hints hints = {};
	enum xdp_rss_hash_type hash_type = XDP_RSS_TYPE_NONE;
	__u64 timestamp = 0;
	__u32 hash = 0;
	__be16 tpid = 0;
	__u16 tci = 0;

	if (wanted & HASH && !bpf_xdp_metadata_rx_hash(ctx, &hash, &hash_type)) {
		hints.hash = hash;
		hints.present |= HASH;
	}
	// Some drivers, veth among them, report success and 0 for a packet that has no timestamp.
	if (wanted & TIMESTAMP && !bpf_xdp_metadata_rx_timestamp(ctx, &timestamp) && timestamp) {
		hints.timestamp = timestamp;
		hints.present |= TIMESTAMP;
	} else if (own & ARRIVAL) {
		hints.timestamp = bpf_ktime_get_ns();
		hints.present |= ARRIVAL;
	}
	if (wanted & VLAN && !bpf_xdp_metadata_rx_vlan_tag(ctx, &tpid, &tci)) {
		hints.vlan_tpid = read_be16((const __u8 *)&tpid);
		hints.vlan_tci = tci;
		hints.present |= VLAN;
	}
	if (own & HEADERS && found->l3_offset) {
		hints.ether_type = found->ether_type;
		hints.network_offset = found->l3_offset;
		hints.transport_offset = found->l4_offset;
		hints.protocol = found->protocol;
		hints.present |= found->flags & FOUND_IP ? HEADERS | PROTOCOL : HEADERS;
	}
	xskit_push_xskit_hints(ctx, &hints);
}

static __always_inline int steer_with_hints(struct xdp_md *ctx, int wanted)
{
	__u32 zero = 0;
	const struct settings *chosen = bpf_map_lookup_elem(&settings, &zero);

	if (!chosen)
		return XDP_PASS;
	struct headers found = {};
	__u32 own = chosen->hints;
	int action = steer(ctx, &found, own & HEADERS);

	if (action != FOR_SOCKET)
		return action;
	action = to_socket(ctx, &found);
	if (action == XDP_REDIRECT)
		write_hints(ctx, &found, wanted, own);
	return action;
}

// Defines the program that asks the driver for the hints whose bits are in `wanted`.
#define HINTS_PROGRAM(wanted)                                                                      \
	SEC("xdp") int xskit_hints_##wanted(struct xdp_md *ctx)                                    \
	{                                                                                          \
		return steer_with_hints(ctx, wanted);                                              \
	}
