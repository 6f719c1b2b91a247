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
enum { PROTO_TCP = 6, PROTO_UDP = 17 };
enum { PROTO_HOP_BY_HOP = 0, PROTO_ROUTING = 43, PROTO_DESTINATION = 60 };
enum { IPV4_FRAGMENT_BITS = 0x3fff, IPV4_MAX_LEN = 60, IPV6_MAX_EXTENSION_BYTES = 64 };
enum { NO_PORT = -1 };

// A map and not a global: libbpf probes once for globals, and if descriptors are short just then, it
// goes without them for the rest of the process.
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, __u32);
} sockets_per_queue SEC(".maps");

// That many sockets for each receive queue. The loader sets the size.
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

static __always_inline __u32 sum_words(const __u8 *bytes, int len)
{
	__u32 sum = 0;

#pragma unroll
	for (int at = 0; at < len; at += 2)
		sum += read_be16(bytes + at);
	return sum;
}

// The same for both directions of a flow. Ports count only right after a plain IP header, and never
// in fragments, so the fragments of a datagram stay together.
static __always_inline __u32 flow_hash(const struct xdp_md *ctx)
{
	const __u8 *packet = (const __u8 *)(long)ctx->data;
	const __u8 *end = (const __u8 *)(long)ctx->data_end;
	const __u8 *ip = packet + ETHERNET_LEN;
	__u32 sum = 0;

	if (ip + IPV4_LEN + 4 > end)
		return 0;
	if (read_be16(packet + 12) == ETHERTYPE_IPV4) {
		sum = sum_words(ip + 12, 8);
		if (ip[0] == 0x45 && (ip[9] == PROTO_UDP || ip[9] == PROTO_TCP) &&
		    !(read_be16(ip + 6) & IPV4_FRAGMENT_BITS))
			sum += sum_words(ip + IPV4_LEN, 4);
	} else if (read_be16(packet + 12) == ETHERTYPE_IPV6 && ip + IPV6_LEN + 4 <= end) {
		sum = sum_words(ip + 8, 32);
		if (ip[6] == PROTO_UDP || ip[6] == PROTO_TCP)
			sum += sum_words(ip + IPV6_LEN, 4);
	}
	// Multiplying by the golden ratio spreads neighbouring sums over the high bits.
	return sum * 0x9e3779b1;
}

static __always_inline int to_socket(const struct xdp_md *ctx, int spread)
{
	__u32 slot = ctx->rx_queue_index, key = 0;
	const __u32 *count = spread ? bpf_map_lookup_elem(&sockets_per_queue, &key) : 0;

	if (count)
		slot = slot * *count + ((__u64)flow_hash(ctx) * *count >> 32);
	int action = bpf_redirect_map(&sockets, slot, XDP_PASS);

	if (action != XDP_REDIRECT) {
		__u32 zero = 0;
		__u64 *count = bpf_map_lookup_elem(&unclaimed, &zero);

		if (count)
			*count += 1;
	}
	return action;
}

static __always_inline int destination_port(const __u8 *udp, const __u8 *end)
{
	return udp + UDP_LEN > end ? NO_PORT : read_be16(udp + 2);
}

// Without CAP_PERFMON the verifier refuses a packet pointer with a variable offset. So headers are
// skipped in constant steps, and a barrier keeps the compiler from adding the steps up.

static __always_inline int udp_port_in_ipv4(const __u8 *ip, const __u8 *end)
{
	// Every fragment stays with the kernel, which can put the datagram together.
	if (ip + IPV4_LEN > end || ip[9] != PROTO_UDP || read_be16(ip + 6) & IPV4_FRAGMENT_BITS)
		return NO_PORT;
	int header_len = (ip[0] & 0x0f) * 4;
	const __u8 *udp = ip + IPV4_LEN;

#pragma unroll
	for (int len = IPV4_LEN; len <= IPV4_MAX_LEN; len += 4, udp += 4) {
		barrier_var(udp);
		if (len == header_len)
			return destination_port(udp, end);
	}
	return NO_PORT;
}

static __always_inline int udp_port_in_ipv6(const __u8 *ip, const __u8 *end)
{
	if (ip + IPV6_LEN > end)
		return NO_PORT;
	__u32 next = ip[6], steps_to_next = 0;
	const __u8 *at = ip + IPV6_LEN;

#pragma unroll
	for (int skipped = 0; skipped <= IPV6_MAX_EXTENSION_BYTES; skipped += 8, at += 8) {
		barrier_var(at);
		if (steps_to_next) {
			steps_to_next--;
			continue;
		}
		if (next == PROTO_UDP)
			return destination_port(at, end);
		if (next != PROTO_HOP_BY_HOP && next != PROTO_ROUTING && next != PROTO_DESTINATION)
			return NO_PORT;
		if (at + 2 > end)
			return NO_PORT;
		next = at[0];
		steps_to_next = at[1];
	}
	return NO_PORT;
}

static __always_inline int steer_udp(const struct xdp_md *ctx, int spread)
{
	const __u8 *packet = (const __u8 *)(long)ctx->data;
	const __u8 *end = (const __u8 *)(long)ctx->data_end;
	int port = NO_PORT;

	if (packet + ETHERNET_LEN > end)
		return XDP_PASS;
	__u16 ethertype = read_be16(packet + 12);

	if (ethertype == ETHERTYPE_IPV4)
		port = udp_port_in_ipv4(packet + ETHERNET_LEN, end);
	else if (ethertype == ETHERTYPE_IPV6)
		port = udp_port_in_ipv6(packet + ETHERNET_LEN, end);
	if (port == NO_PORT)
		return XDP_PASS;

	// Linux 6.1 loses the port's range on the way here, and must see it masked again.
	barrier_var(port);
	__u32 zero = 0;
	const struct port_set *ports = bpf_map_lookup_elem(&udp_ports, &zero);

	if (!ports || !(ports->bits[(__u16)port / 8] >> (port & 7) & 1))
		return XDP_PASS;
	return to_socket(ctx, spread);
}

SEC("xdp")
int xskit_all(struct xdp_md *ctx)
{
	return to_socket(ctx, 0);
}

SEC("xdp")
int xskit_all_flows(struct xdp_md *ctx)
{
	return to_socket(ctx, 1);
}

SEC("xdp")
int xskit_udp(struct xdp_md *ctx)
{
	return steer_udp(ctx, 0);
}

SEC("xdp")
int xskit_udp_flows(struct xdp_md *ctx)
{
	return steer_udp(ctx, 1);
}

char LICENSE[] SEC("license") = "Dual MIT/GPL";
