// SPDX-License-Identifier: MIT OR Apache-2.0 OR GPL-2.0-only
//
// Steers packets to AF_XDP sockets, and passes the rest to the kernel.
// After a change, run scripts/update-bpf to refresh the shipped object.

// The few kernel definitions are spelled out, so that no system header is needed.
typedef unsigned char __u8;
typedef unsigned short __u16;
typedef unsigned int __u32;
typedef unsigned long long __u64;
typedef int __s32;
typedef long long __s64;
typedef __u16 __be16;
typedef __u32 __be32;
typedef __u32 __wsum;

enum { BPF_MAP_TYPE_ARRAY = 2, BPF_MAP_TYPE_PERCPU_ARRAY = 6, BPF_MAP_TYPE_XSKMAP = 17 };
enum { XDP_PASS = 2, XDP_REDIRECT = 4 };

struct xdp_md {
	__u32 data;
	__u32 data_end;
	__u32 data_meta;
	__u32 ingress_ifindex;
	__u32 rx_queue_index;
};

#include <bpf/bpf_helpers.h>

enum { ETHERNET_LEN = 14, IPV4_LEN = 20, IPV6_LEN = 40, UDP_LEN = 8 };
enum { ETHERTYPE_IPV4 = 0x0800, ETHERTYPE_IPV6 = 0x86dd };
enum { PROTO_HOP_BY_HOP = 0, PROTO_UDP = 17, PROTO_ROUTING = 43, PROTO_DESTINATION = 60 };
enum { IPV4_FRAGMENT_BITS = 0x3fff, MAX_IPV6_EXTENSIONS = 4 };

// One socket for each receive queue. The loader sets the size.
struct {
	__uint(type, BPF_MAP_TYPE_XSKMAP);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, __u32);
} sockets SEC(".maps");

// Packets that matched on a queue with no socket.
struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, __u64);
} unclaimed SEC(".maps");

struct port_set {
	__u8 bits[65536 / 8];
};

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, struct port_set);
} udp_ports SEC(".maps");

static __always_inline __u16 read_be16(const __u8 *bytes)
{
	return bytes[0] << 8 | bytes[1];
}

static __always_inline int to_socket(const struct xdp_md *ctx)
{
	int action = bpf_redirect_map(&sockets, ctx->rx_queue_index, XDP_PASS);

	if (action != XDP_REDIRECT) {
		__u32 zero = 0;
		__u64 *count = bpf_map_lookup_elem(&unclaimed, &zero);

		if (count)
			*count += 1;
	}
	return action;
}

// Every fragment stays with the kernel, which can put the datagram together.
static __always_inline const __u8 *udp_in_ipv4(const __u8 *ip, const __u8 *end)
{
	if (ip + IPV4_LEN > end || ip[9] != PROTO_UDP || read_be16(ip + 6) & IPV4_FRAGMENT_BITS)
		return 0;
	__u32 header_len = (ip[0] & 0x0f) * 4;

	return header_len < IPV4_LEN ? 0 : ip + header_len;
}

static __always_inline const __u8 *udp_in_ipv6(const __u8 *ip, const __u8 *end)
{
	if (ip + IPV6_LEN > end)
		return 0;
	__u8 next = ip[6];
	const __u8 *header = ip + IPV6_LEN;

#pragma unroll
	for (int i = 0; i < MAX_IPV6_EXTENSIONS; i++) {
		if (next != PROTO_HOP_BY_HOP && next != PROTO_ROUTING && next != PROTO_DESTINATION)
			break;
		if (header + 2 > end)
			return 0;
		next = header[0];
		header += (header[1] + 1) * 8;
	}
	return next == PROTO_UDP ? header : 0;
}

SEC("xdp")
int xskit_all(struct xdp_md *ctx)
{
	return to_socket(ctx);
}

SEC("xdp")
int xskit_udp(struct xdp_md *ctx)
{
	const __u8 *packet = (const __u8 *)(long)ctx->data;
	const __u8 *end = (const __u8 *)(long)ctx->data_end;
	const __u8 *udp = 0;

	if (packet + ETHERNET_LEN > end)
		return XDP_PASS;
	__u16 ethertype = read_be16(packet + 12);

	if (ethertype == ETHERTYPE_IPV4)
		udp = udp_in_ipv4(packet + ETHERNET_LEN, end);
	else if (ethertype == ETHERTYPE_IPV6)
		udp = udp_in_ipv6(packet + ETHERNET_LEN, end);
	if (!udp || udp + UDP_LEN > end)
		return XDP_PASS;

	__u32 zero = 0;
	__u16 port = read_be16(udp + 2);
	const struct port_set *ports = bpf_map_lookup_elem(&udp_ports, &zero);

	if (!ports || !(ports->bits[port / 8] >> port % 8 & 1))
		return XDP_PASS;
	return to_socket(ctx);
}

char LICENSE[] SEC("license") = "Dual MIT/GPL";
