// SPDX-License-Identifier: MIT OR Apache-2.0 OR GPL-2.0-only
//
// Takes the datagrams of a process's UDP sockets to the AF_XDP socket of their queue, or drops them if
// their socket has banned the source. It passes all else. Everything that it depends on is in maps, which
// src/program/udp writes.
//
// Without CAP_PERFMON, a store to the stack can cost a speculation barrier, and Linux 6.1 refuses to
// change part of a stack slot. So keys are read from the packet where it has them, and the others are
// written in whole words.
#pragma once

#include "kernel.h"

enum { AF_INET = 2 };
enum { ETHERTYPE_IPV4 = 0x0800, ETHERTYPE_IPV6 = 0x86dd, PROTO_UDP = 17 };
enum { IPV4_FRAGMENT_BITS = 0x3fff };
enum { PORTS = 65536, MAX_ADDRESSES = 32768, MAX_SUSPECTS = 131072, MAX_UDP_SOCKETS = 65536 };

// The classes of address. An address of a higher class is also in the lower one.
enum { CLASS_LOCAL = 1, CLASS_CLEARED };
// A port's rule starts with the class of address that its wildcard socket takes, for IPv4 and then for
// IPv6, or 0 if there is none. The flags say which other kinds of socket it has.
enum { IPV4_CLASS = 3, IPV6_SHIFT = 2, IPV6_CLASS = IPV4_CLASS << IPV6_SHIFT };
enum { HAS_BOUND = 1 << 4, HAS_CONNECTED = 1 << 5, HAS_SHARED = 1 << 6, HAS_BANS = 1 << 7 };
// What a socket wants is one byte: the class of address that it takes, and above that the number of its ban
// list, or 0 if it has none.
enum { CLASS_BITS = 3, BAN_LIST_SHIFT = 2, BAN_LISTS = 64 };

struct ethernet {
	__u16 destination[3], source[3];
	__be16 ether_type;
};

// An IP header with no options, and the UDP header. From `source` on, each is a `bpf_sock_tuple`.
struct ipv4_udp {
	__u8 version_and_words, tos;
	__be16 length, id, fragment;
	__u8 ttl, protocol;
	__be16 checksum;
	__be32 source, destination;
	__be16 source_port, destination_port, udp_length, udp_checksum;
};

struct ipv6_udp {
	__be32 version_and_flow;
	__be16 payload_length;
	__u8 protocol, hop_limit;
	__be32 source[4], destination[4];
	__be16 source_port, destination_port, udp_length, udp_checksum;
};

enum { IPV6_LEN = 40, IPV4_TUPLE_LEN = 12, IPV6_TUPLE_LEN = 36 };

// The process has this mapped, and changes it with plain stores.
struct udp_table {
	// The interface's MAC address, and in the top 16 bits the length of the longest IP packet to take.
	__u64 link;
	// Rises in the middle of each change of the host's settings.
	__u64 epoch;
	__u64 is_on_bond_members;
	// By the port in network order.
	__u8 rules[PORTS];
	// The ban lists of the wildcard sockets, for IPv4 and for IPv6. They count if the rule has HAS_BANS.
	__u8 ban_lists[2][PORTS];
};

// One entry for all ports, since the kernel would pad an entry for each to eight bytes.
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(map_flags, BPF_F_MMAPABLE);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, struct udp_table);
} udp_table SEC(".maps");

#define HASH_MAP(name, key_bytes, entries)                                                         \
	struct {                                                                                   \
		__uint(type, BPF_MAP_TYPE_HASH);                                                   \
		__uint(map_flags, BPF_F_NO_PREALLOC);                                              \
		__uint(max_entries, entries);                                                      \
		__uint(key_size, key_bytes);                                                       \
		__uint(value_size, 1);                                                             \
	} name SEC(".maps")

// Each word of an address has two of the kernel's, the earlier in the top half.
struct shared_key {
	__u64 local[2], peer[2];
	// The local port in host order, and below it the peer's in network order.
	__u64 ports;
	__u64 family_and_device;
};

// The class of each local address.
HASH_MAP(udp_local_ipv4, 4, MAX_ADDRESSES);
HASH_MAP(udp_local_ipv6, 16, MAX_ADDRESSES);
// What each socket wants. An exclusive socket overlaps no other, so its key is the
// `bpf_sock_tuple` of its datagrams, with a source of zeros unless it is connected. Bound and connected
// sockets are in the same maps because even an empty map takes 16 bytes for each entry.
HASH_MAP(udp_tuples_ipv4, IPV4_TUPLE_LEN, MAX_UDP_SOCKETS);
HASH_MAP(udp_tuples_ipv6, IPV6_TUPLE_LEN, MAX_UDP_SOCKETS);
HASH_MAP(udp_shared, sizeof(struct shared_key), MAX_UDP_SOCKETS);

// IPv4 sources that are likely forged. A key is the length of a prefix, and then its address.
struct {
	__uint(type, BPF_MAP_TYPE_LPM_TRIE);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, MAX_SUSPECTS);
	__uint(key_size, 8);
	__uint(value_size, 1);
} udp_suspects SEC(".maps");

// The banned sources of all lists. A key is a `struct member` of rules.h, whose set is twice the list's
// number, plus one for IPv6. Each list has a limit of its own.
struct {
	__uint(type, BPF_MAP_TYPE_LPM_TRIE);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, 1 << 28);
	__uint(key_size, 24);
	__uint(value_size, 1);
} udp_bans SEC(".maps");

// The datagrams that each list has dropped.
struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, BAN_LISTS);
	__type(key, __u32);
	__type(value, __u64);
} udp_ban_drops SEC(".maps");

// One for each receive queue. The loader sets the size.
struct {
	__uint(type, BPF_MAP_TYPE_XSKMAP);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, __u32);
} sockets SEC(".maps");

// src/program/maps/counters.rs reads these.
struct udp_counts {
	// `unclaimed` are those of `taken` whose queue had no socket.
	__u64 taken, passed, unclaimed;
};

struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, struct udp_counts);
} udp_counts SEC(".maps");

#define READ_ONCE(place) (*(const volatile typeof(place) *)&(place))

static __always_inline __u64 join(__u32 high, __u32 low)
{
	return (__u64)high << 32 | low;
}

// The word that has `first` and then `second` in memory.
static __always_inline __u64 in_order(__u32 first, __u32 second)
{
#if __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
	return join(second, first);
#else
	return join(first, second);
#endif
}

// The end of a bound socket's tuple.
static __always_inline __u64 ports_without_source(__be16 destination_port)
{
#if __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
	return (__u64)destination_port << 16;
#else
	return (__u64)destination_port << 32;
#endif
}

// What the socket under `key` wants, or 0 if there is none. Callers get no pointer to
// test again, since Linux 6.1 would follow a null one down a mispredicted branch and refuse the program.
static __always_inline __u8 find_socket(void *map, const void *key)
{
	const __u8 *wanted = bpf_map_lookup_elem(map, key);

	return wanted ? *wanted : 0;
}

static __always_inline struct bpf_sock *look_up_socket(struct xdp_md *ctx)
{
	struct ethernet *ethernet = (void *)(long)ctx->data;
	const void *end = (const void *)(long)ctx->data_end;
	struct ipv4_udp *ipv4 = (void *)(ethernet + 1);
	struct ipv6_udp *ipv6 = (void *)(ethernet + 1);

	if ((void *)(ipv4 + 1) > end)
		return 0;
	if (ethernet->ether_type == bpf_htons(ETHERTYPE_IPV4))
		return bpf_sk_lookup_udp(ctx, (void *)&ipv4->source, IPV4_TUPLE_LEN, BPF_F_CURRENT_NETNS, 0);
	if ((void *)(ipv6 + 1) > end)
		return 0;
	return bpf_sk_lookup_udp(ctx, (void *)ipv6->source, IPV6_TUPLE_LEN, BPF_F_CURRENT_NETNS, 0);
}

// An IPv6 socket has its addresses in the IPv6 fields even when it serves IPv4.
static __always_inline void describe(const struct bpf_sock *socket, struct shared_key *key)
{
	__u32 family = READ_ONCE(socket->family);
	__u16 peer_port = READ_ONCE(socket->dst_port);
	__u64 local[2] = {}, peer[2] = {};

	if (family == AF_INET) {
		local[0] = join(READ_ONCE(socket->src_ip4), 0);
		peer[0] = join(READ_ONCE(socket->dst_ip4), 0);
		// Or the compiler would choose between the fields, by pointer arithmetic.
		barrier_var(local[0]);
		barrier_var(peer[0]);
	} else {
		local[0] = join(READ_ONCE(socket->src_ip6[0]), READ_ONCE(socket->src_ip6[1]));
		local[1] = join(READ_ONCE(socket->src_ip6[2]), READ_ONCE(socket->src_ip6[3]));
		peer[0] = join(READ_ONCE(socket->dst_ip6[0]), READ_ONCE(socket->dst_ip6[1]));
		peer[1] = join(READ_ONCE(socket->dst_ip6[2]), READ_ONCE(socket->dst_ip6[3]));
	}
	key->local[0] = local[0];
	key->local[1] = local[1];
	// An IPv6 socket keeps its peer's address after it is disconnected.
	key->peer[0] = peer_port ? peer[0] : 0;
	key->peer[1] = peer_port ? peer[1] : 0;
	key->ports = join(READ_ONCE(socket->src_port), peer_port);
	key->family_and_device = join(family, READ_ONCE(socket->bound_dev_if));
}

// As `find_socket`, for the socket that the kernel would give the datagram to.
// It finds the headers anew and is not inlined, so that the usual path keeps its values in registers.
static __noinline __u8 ask_kernel(struct xdp_md *ctx, const struct udp_table *table)
{
	struct bpf_sock *socket = look_up_socket(ctx);
	struct shared_key key;

	if (!socket)
		return 0;
	describe(socket, &key);
	bpf_sk_release(socket);

	// On a bond's member, the lookup finds sockets that are bound to the member, which the stack would
	// not. It also misses those that are bound to the bond, which may outrank any that is not connected.
	if (table->is_on_bond_members) {
		__u32 peer_port = key.ports, device = key.family_and_device;

		if (!peer_port || device)
			return 0;
	}
	return find_socket(&udp_shared, &key);
}

static __always_inline __u8 find_bound_ipv4(const struct ipv4_udp *ip)
{
	__u64 tuple[2];

	tuple[0] = in_order(0, ip->destination);
	tuple[1] = ports_without_source(ip->destination_port);
	return find_socket(&udp_tuples_ipv4, tuple);
}

static __always_inline __u8 find_bound_ipv6(const struct ipv6_udp *ip)
{
	__u64 tuple[5];

	tuple[0] = 0;
	tuple[1] = 0;
	tuple[2] = in_order(ip->destination[0], ip->destination[1]);
	tuple[3] = in_order(ip->destination[2], ip->destination[3]);
	tuple[4] = ports_without_source(ip->destination_port);
	return find_socket(&udp_tuples_ipv6, tuple);
}

// What a port's wildcard socket wants, if it takes addresses of this `class`.
static __always_inline __u8 wildcard_wants(const __u8 *ban_lists, __be16 port, __u8 rule, __u8 class)
{
	if (!class || !(rule & HAS_BANS))
		return class;
	return class | READ_ONCE(ban_lists[port]) << BAN_LIST_SHIFT;
}

// What the datagram's socket wants, or 0 if it is for none of ours.
static __always_inline __u8 wanted_ipv4(struct xdp_md *ctx, const struct udp_table *table,
					const struct ipv4_udp *ip, __u8 rule)
{
	__u8 wanted = 0;

	if ((rule & (IPV4_CLASS | HAS_BANS)) == CLASS_LOCAL)
		return CLASS_LOCAL;
	if (rule & HAS_CONNECTED)
		wanted = find_socket(&udp_tuples_ipv4, &ip->source);
	if (!wanted && rule & HAS_BOUND)
		wanted = find_bound_ipv4(ip);
	if (!wanted && rule & HAS_SHARED)
		wanted = ask_kernel(ctx, table);
	if (wanted)
		return wanted;
	return wildcard_wants(table->ban_lists[0], ip->destination_port, rule, rule & IPV4_CLASS);
}

static __always_inline __u8 wanted_ipv6(struct xdp_md *ctx, const struct udp_table *table,
					const struct ipv6_udp *ip, __u8 rule)
{
	__u8 wanted = 0;

	if ((rule & (IPV6_CLASS | HAS_BANS)) == CLASS_LOCAL << IPV6_SHIFT)
		return CLASS_LOCAL;
	if (rule & HAS_CONNECTED)
		wanted = find_socket(&udp_tuples_ipv6, ip->source);
	if (!wanted && rule & HAS_BOUND)
		wanted = find_bound_ipv6(ip);
	if (!wanted && rule & HAS_SHARED)
		wanted = ask_kernel(ctx, table);
	if (wanted)
		return wanted;
	return wildcard_wants(table->ban_lists[1], ip->destination_port, rule,
			      (rule & IPV6_CLASS) >> IPV6_SHIFT);
}

static __always_inline int fits_link(const struct udp_table *table, const struct ethernet *ethernet,
				     __u32 ip_length)
{
	const __u16 *halves = ethernet->destination;
	__u64 link = READ_ONCE(table->link);
	__u64 mac = halves[0] | (__u64)halves[1] << 16 | (__u64)halves[2] << 32;
	__u32 longest = link >> 48;

	return longest && ip_length <= longest && mac == (link & 0xffffffffffff);
}

// What the datagram's socket wants, or 0 if the packet is to be passed.
static __always_inline int takes_ipv4(struct xdp_md *ctx, const struct udp_table *table,
				      const struct ethernet *ethernet, const void *end)
{
	const struct ipv4_udp *ip = (const void *)(ethernet + 1);

	if ((const void *)(ip + 1) > end || ip->protocol != PROTO_UDP)
		return 0;
	__u8 rule = READ_ONCE(table->rules[ip->destination_port]) & ~IPV6_CLASS;

	if (!rule)
		return 0;
	if ((ip->version_and_words & 0x0f) != 5 || ip->fragment & bpf_htons(IPV4_FRAGMENT_BITS))
		return 0;
	if (!fits_link(table, ethernet, bpf_ntohs(ip->length)))
		return 0;
	__u8 wanted = wanted_ipv4(ctx, table, ip, rule);

	if (!wanted)
		return 0;
	const __u8 *class = bpf_map_lookup_elem(&udp_local_ipv4, &ip->destination);

	if (!class || *class < (wanted & CLASS_BITS))
		return 0;
	__u64 source = in_order(32, ip->source);

	// A pointer may only be branched on, not turned into a number.
	if (bpf_map_lookup_elem(&udp_suspects, &source))
		return 0;
	barrier();
	return wanted;
}

static __always_inline int takes_ipv6(struct xdp_md *ctx, const struct udp_table *table,
				      const struct ethernet *ethernet, const void *end)
{
	const struct ipv6_udp *ip = (const void *)(ethernet + 1);

	if ((const void *)(ip + 1) > end || ip->protocol != PROTO_UDP)
		return 0;
	__u8 rule = READ_ONCE(table->rules[ip->destination_port]) & ~IPV4_CLASS;

	if (!rule)
		return 0;
	if (!fits_link(table, ethernet, IPV6_LEN + bpf_ntohs(ip->payload_length)))
		return 0;
	__u8 wanted = wanted_ipv6(ctx, table, ip, rule);

	if (!wanted)
		return 0;
	const __u8 *class = bpf_map_lookup_elem(&udp_local_ipv6, ip->destination);

	if (!class || *class < (wanted & CLASS_BITS))
		return 0;
	return wanted;
}

static __always_inline int takes(struct xdp_md *ctx, const struct udp_table *table)
{
	const struct ethernet *ethernet = (const void *)(long)ctx->data;
	const void *end = (const void *)(long)ctx->data_end;
	__u64 epoch = READ_ONCE(table->epoch);
	int wanted = 0;

	if ((const void *)(ethernet + 1) > end)
		return 0;
	if (ethernet->ether_type == bpf_htons(ETHERTYPE_IPV4))
		wanted = takes_ipv4(ctx, table, ethernet, end);
	else if (ethernet->ether_type == bpf_htons(ETHERTYPE_IPV6))
		wanted = takes_ipv6(ctx, table, ethernet, end);
	// In another epoch, one check may have met the old settings and a later one the new.
	return epoch == READ_ONCE(table->epoch) ? wanted : 0;
}

// Whether the datagram's source is on the ban list with this number. If so, it is counted.
// Like `ask_kernel`, it finds the headers anew and is not inlined.
static __noinline int is_banned(struct xdp_md *ctx, __u32 list)
{
	const struct ethernet *ethernet = (const void *)(long)ctx->data;
	const void *end = (const void *)(long)ctx->data_end;
	const struct ipv4_udp *ipv4 = (const void *)(ethernet + 1);
	const struct ipv6_udp *ipv6 = (const void *)(ethernet + 1);
	__u64 member[3];

	if ((const void *)(ipv4 + 1) > end)
		return 0;
	if (ethernet->ether_type == bpf_htons(ETHERTYPE_IPV4)) {
		member[0] = in_order(32 + 32, 2 * list);
		member[1] = in_order(ipv4->source, 0);
		member[2] = 0;
	} else {
		if ((const void *)(ipv6 + 1) > end)
			return 0;
		member[0] = in_order(32 + 128, 2 * list + 1);
		member[1] = in_order(ipv6->source[0], ipv6->source[1]);
		member[2] = in_order(ipv6->source[2], ipv6->source[3]);
	}
	if (!bpf_map_lookup_elem(&udp_bans, member))
		return 0;
	__u64 key = in_order(list, 0);
	__u64 *drops = bpf_map_lookup_elem(&udp_ban_drops, &key);

	if (drops)
		*drops += 1;
	return 1;
}

// The file that includes this one defines it.
static __always_inline int has_stripped_tag(const struct xdp_md *ctx);

static __always_inline int steer_udp(struct xdp_md *ctx)
{
	__u64 zero = 0;
	const struct udp_table *table = bpf_map_lookup_elem(&udp_table, &zero);

	if (!table)
		return XDP_PASS;
	__u32 wanted = takes(ctx, table);

	if (wanted && has_stripped_tag(ctx))
		wanted = 0;
	if (wanted >> BAN_LIST_SHIFT && is_banned(ctx, wanted >> BAN_LIST_SHIFT))
		return XDP_DROP;
	struct udp_counts *counts = bpf_map_lookup_elem(&udp_counts, &zero);

	if (!counts)
		return XDP_PASS;
	if (!wanted) {
		counts->passed += 1;
		// Or the compiler would choose between the counters, by pointer arithmetic.
		barrier();
		return XDP_PASS;
	}
	counts->taken += 1;
	int action = bpf_redirect_map(&sockets, ctx->rx_queue_index, XDP_PASS);

	if (action != XDP_REDIRECT)
		counts->unclaimed += 1;
	return action;
}

char LICENSE[] SEC("license") = "Dual MIT/GPL";
