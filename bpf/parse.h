// SPDX-License-Identifier: MIT OR Apache-2.0 OR GPL-2.0-only
//
// Reads a packet's headers.
//
// Without CAP_PERFMON the verifier refuses a packet pointer with a variable offset. So headers are
// skipped in constant steps, and a barrier keeps the compiler from adding the steps up.
#pragma once

#include "kernel.h"

// It is `__sk_buff` in copy.bpf.c.
#ifndef PACKET_CONTEXT
#define PACKET_CONTEXT xdp_md
#endif

enum { ETHERNET_LEN = 14, TAG_LEN = 4, ARP_LEN = 28, IPV4_LEN = 20, IPV6_LEN = 40 };
// No header with ports or an ICMP type is shorter.
enum { TRANSPORT_LEN = 8 };
enum { ETHERTYPE_IPV4 = 0x0800, ETHERTYPE_IPV6 = 0x86dd };
enum { ETHERTYPE_ARP = 0x0806, ETHERTYPE_RARP = 0x8035 };
enum { PROTO_ICMP = 1, PROTO_TCP = 6, PROTO_UDP = 17, PROTO_ICMPV6 = 58, PROTO_SCTP = 132 };
enum { PROTO_HOP_BY_HOP = 0, PROTO_ROUTING = 43, PROTO_FRAGMENT = 44, PROTO_DESTINATION = 60 };
enum { IPV4_FRAGMENT_BITS = 0x3fff, IPV4_MAX_LEN = 60, IPV6_MAX_EXTENSION_BYTES = 256 };

// What was found. src/filter/step.rs has the same values.
enum {
	FOUND_TAG = 1 << 0,
	FOUND_SECOND_TAG = 1 << 1,
	FOUND_IP = 1 << 2,
	// In ARP too.
	FOUND_IPV4_ADDRESSES = 1 << 3,
	FOUND_IPV6_ADDRESSES = 1 << 4,
	FOUND_FRAGMENT = 1 << 5,
	FOUND_PORTS = 1 << 6,
	FOUND_ICMP = 1 << 7,
};

// In network order, with zeros after an address that is shorter.
union address {
	__u32 words[4];
	__u16 halves[8];
};

enum { STACK_DEPTH = 4 };

// What was not found is zero. Numbers are in host order.
struct headers {
	// The next five fields in one word, for the rules to test at once. `has_options` is its top bit.
	__u64 summary;
	// The one after the tags.
	__u16 ether_type;
	// For IPv6, the one after the extension headers.
	__u8 protocol;
	__u8 flags;
	__u16 vlan[2];
	// With FOUND_ICMP, the type and the code.
	__u16 source_port, destination_port;
	// From the start of the packet. A fragment has no l4_offset.
	__u16 l3_offset, l4_offset;
	union address source, destination, source_mac, destination_mac;
	// Something lies between the fixed IP header and what it carries, or it is a fragment.
	__u16 has_options;
	// Not of the packet: the socket that its rule names, plus one.
	__u16 slot;
	// Not of the packet: the numbers of the formula that is being worked out, the top first.
	__u32 stack[STACK_DEPTH];
};

static __always_inline __u16 read_be16(const __u8 *bytes)
{
	return bytes[0] << 8 | bytes[1];
}

// A macro, since clang unrolls a function's loop before it learns the length. `unit` is the widest
// field of `union address` that the place in the packet is aligned for.
#define COPY(to, unit, from, len)                                                                  \
	_Pragma("unroll") for (int index = 0; index < (len) / sizeof((to).unit[0]); index++)       \
		(to).unit[index] = ((const typeof((to).unit[0]) *)(from))[index]

static __always_inline void parse_transport(struct headers *found, const __u8 *at, const __u8 *end,
					    int ip_header_len, int icmp)
{
	__u8 protocol = found->protocol;

	if (at + TRANSPORT_LEN > end)
		return;
	found->l4_offset = found->l3_offset + ip_header_len;
	if (protocol == PROTO_UDP || protocol == PROTO_TCP || protocol == PROTO_SCTP) {
		found->flags |= FOUND_PORTS;
		found->source_port = read_be16(at);
		found->destination_port = read_be16(at + 2);
	} else if (protocol == icmp) {
		found->flags |= FOUND_ICMP;
		found->source_port = at[0];
		found->destination_port = at[1];
	}
}

static __always_inline void parse_ipv4(struct headers *found, const __u8 *ip, const __u8 *end)
{
	if (ip + IPV4_LEN > end)
		return;
	found->flags |= FOUND_IP | FOUND_IPV4_ADDRESSES;
	found->protocol = ip[9];
	found->has_options = (ip[0] & 0x0f) != IPV4_LEN / 4;
	COPY(found->source, words, ip + 12, 4);
	COPY(found->destination, words, ip + 16, 4);
	// Not even the first fragment shows its ports, so that all of a datagram goes one way.
	if (read_be16(ip + 6) & IPV4_FRAGMENT_BITS) {
		found->flags |= FOUND_FRAGMENT;
		// Some options are in the first fragment alone.
		found->has_options = 1;
		return;
	}
	int header_len = (ip[0] & 0x0f) * 4;
	const __u8 *at = ip + IPV4_LEN;

#pragma unroll
	for (int len = IPV4_LEN; len <= IPV4_MAX_LEN; len += 4, at += 4) {
		barrier_var(at);
		if (len == header_len)
			return parse_transport(found, at, end, len, PROTO_ICMP);
	}
}

static __always_inline void parse_ipv6(struct headers *found, const __u8 *ip, const __u8 *end)
{
	if (ip + IPV6_LEN > end)
		return;
	found->flags |= FOUND_IP | FOUND_IPV6_ADDRESSES;
	found->protocol = ip[6];
	COPY(found->source, words, ip + 8, 16);
	COPY(found->destination, words, ip + 24, 16);
	const __u8 *at = ip + IPV6_LEN;
	// Volatile, so that the verifier sees no relation between the steps and merges their paths.
	volatile __u16 *header_at = &found->l4_offset;
	volatile __u8 *next = &found->protocol;

#pragma unroll
	for (int skipped = 0; skipped <= IPV6_MAX_EXTENSION_BYTES; skipped += 8, at += 8) {
		barrier_var(at);
		if (*header_at != skipped)
			continue;
		__u8 kind = *next;

		*header_at = 0;
		if (kind != PROTO_HOP_BY_HOP && kind != PROTO_ROUTING && kind != PROTO_DESTINATION &&
		    kind != PROTO_FRAGMENT)
			return parse_transport(found, at, end, IPV6_LEN + skipped, PROTO_ICMPV6);
		found->has_options = 1;
		if (at + 8 > end)
			return;
		if (kind == PROTO_FRAGMENT) {
			found->flags |= FOUND_FRAGMENT;
			*next = at[0];
			return;
		}
		int following = skipped + 8 + at[1] * 8;

		if (following > IPV6_MAX_EXTENSION_BYTES)
			return;
		*next = at[0];
		*header_at = following;
	}
}

static __always_inline int is_tag(__u16 ether_type)
{
	return ether_type == 0x8100 || ether_type == 0x88a8 || ether_type == 0x9100;
}

static __always_inline void parse_ethernet(struct headers *found, const __u8 *at, const __u8 *end)
{
	if (at + ETHERNET_LEN > end)
		return;
	COPY(found->destination_mac, halves, at, 6);
	COPY(found->source_mac, halves, at + 6, 6);
	__u16 ether_type = read_be16(at + 12), offset = ETHERNET_LEN;

	at += ETHERNET_LEN;
#pragma unroll
	for (int tag = 0; tag < 2; tag++) {
		barrier_var(at);
		if (!is_tag(ether_type) || at + TAG_LEN > end)
			break;
		found->flags |= FOUND_TAG << tag;
		found->vlan[tag] = read_be16(at) & 0x0fff;
		ether_type = read_be16(at + 2);
		at += TAG_LEN;
		offset += TAG_LEN;
	}
	barrier_var(at);
	found->ether_type = ether_type;
	found->l3_offset = offset;
	if (ether_type == ETHERTYPE_IPV4) {
		parse_ipv4(found, at, end);
	} else if (ether_type == ETHERTYPE_IPV6) {
		parse_ipv6(found, at, end);
	} else if ((ether_type == ETHERTYPE_ARP || ether_type == ETHERTYPE_RARP) && at + ARP_LEN <= end) {
		found->flags |= FOUND_IPV4_ADDRESSES;
		COPY(found->source, halves, at + 14, 4);
		COPY(found->destination, halves, at + 24, 4);
	}
}

static __always_inline void summarise(struct headers *found)
{
	found->summary = found->ether_type | (__u64)found->protocol << 16 | (__u64)found->flags << 24 |
			 (__u64)found->vlan[0] << 32 | (__u64)found->vlan[1] << 48 |
			 (__u64)found->has_options << 63;
}

// `found` starts as zeros. A function that is not static is verified once, apart from its callers.
__noinline int parse(struct PACKET_CONTEXT *ctx, struct headers *found)
{
	if (!found)
		return 0;
	parse_ethernet(found, (const __u8 *)(long)ctx->data, (const __u8 *)(long)ctx->data_end);
	summarise(found);
	return 0;
}

// The same for both directions of a flow, and for all fragments of a datagram.
static __always_inline __u32 flow_hash(const struct headers *found)
{
	__u32 sum = 0;

	if (!(found->flags & FOUND_IP))
		return 0;
#pragma unroll
	for (int at = 0; at < 8; at++)
		sum += found->source.halves[at] + found->destination.halves[at];
	if (found->flags & FOUND_PORTS)
		sum += found->source_port + found->destination_port;
	// Multiplying by the golden ratio spreads neighbouring sums over the high bits.
	return sum * 0x9e3779b1;
}
