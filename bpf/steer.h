// SPDX-License-Identifier: MIT OR Apache-2.0 OR GPL-2.0-only
//
// Carries out the verdict of the rules, and counts it.
#pragma once

#include "rules.h"

// Not an XDP action: the packet is for a socket, and `to_socket` is to be called.
enum { FOR_SOCKET = -1 };

// `sockets_per_queue` for each receive queue. The loader sets the size.
struct {
	__uint(type, BPF_MAP_TYPE_XSKMAP);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, __u32);
} sockets SEC(".maps");

struct hits {
	__u64 packets[MAX_VERDICTS];
};

// For each table.
struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, 2);
	__type(key, __u32);
	__type(value, struct hits);
} hits SEC(".maps");

// Packets that matched on a queue with no socket.
struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, __u64);
} unclaimed SEC(".maps");

static __always_inline int to_socket(const struct xdp_md *ctx, const struct headers *found)
{
	__u32 key = ctx->rx_queue_index, zero = 0;
	const struct settings *chosen = bpf_map_lookup_elem(&settings, &zero);

	if (chosen && chosen->sockets_per_queue > 1) {
		__u32 count = chosen->sockets_per_queue;

		key *= count;
		// A rule's slot is stored plus one, so that 0 can leave the choice to the hash.
		key += found->slot ? found->slot - 1 : (__u64)flow_hash(found) * count >> 32;
	}
	int action = bpf_redirect_map(&sockets, key, XDP_PASS);

	if (action != XDP_REDIRECT) {
		__u64 *count = bpf_map_lookup_elem(&unclaimed, &zero);

		if (count)
			*count += 1;
	}
	return action;
}

static __always_inline int reflect(const struct xdp_md *ctx)
{
	__u16 *macs = (__u16 *)(long)ctx->data;

	if ((void *)(macs + 6) > (void *)(long)ctx->data_end)
		return XDP_DROP;
#pragma unroll
	for (int at = 0; at < 3; at++) {
		__u16 destination = macs[at];

		macs[at] = macs[at + 3];
		macs[at + 3] = destination;
	}
	return XDP_TX;
}

// Gives an XDP action, or FOR_SOCKET. `found` starts as zeros, and is filled in only if the rules
// or `to_socket` need it, or if `always_parse` is set.
static __always_inline int steer(struct xdp_md *ctx, struct headers *found, int always_parse)
{
	__u32 zero = 0;
	const struct settings *chosen = bpf_map_lookup_elem(&settings, &zero);

	if (!chosen)
		return XDP_PASS;
	// Read once, so that a packet meets the old rules or the new ones and never a mix.
	__u32 generation = *(const volatile __u32 *)&chosen->generation, key = generation;
	const struct table *table = bpf_map_lookup_elem(&tables, &key);
	struct hits *counted = bpf_map_lookup_elem(&hits, &key);

	if (!table)
		return XDP_PASS;
	barrier_var(counted);
	if (!counted)
		return XDP_PASS;
	__u32 at = table->start;

	if (always_parse || at < DECIDED || chosen->sockets_per_queue > 1)
		parse(ctx, found);
	if (at < DECIDED)
		at = walk(ctx, found, generation, at);
	barrier_var(at);
	at %= MAX_VERDICTS;
	counted->packets[at] += 1;

	const struct verdict *verdict = &table->verdicts[at];

	switch (verdict->action) {
	case ACTION_SOCKET:
		found->slot = verdict->argument;
		return FOR_SOCKET;
	case ACTION_DROP:
		return XDP_DROP;
	case ACTION_REFLECT:
		return reflect(ctx);
	case ACTION_REDIRECT:
		return bpf_redirect(verdict->argument, 0);
	default:
		return XDP_PASS;
	}
}
