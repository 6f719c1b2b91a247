// SPDX-License-Identifier: MIT OR Apache-2.0 OR GPL-2.0-only
//
// Programs that ask the driver for hints, beside some that do not. After a change, run
// scripts/update-example-bpf.

#include <linux/bpf.h>

#include <bpf/bpf_helpers.h>

enum xdp_rss_hash_type { XDP_RSS_TYPE_NONE };

extern int bpf_xdp_metadata_rx_hash(const struct xdp_md *ctx, __u32 *hash,
				    enum xdp_rss_hash_type *type) __ksym __weak;
extern int bpf_xdp_metadata_rx_timestamp(const struct xdp_md *ctx, __u64 *timestamp) __ksym __weak;
extern int bpf_xdp_metadata_rx_vlan_tag(const struct xdp_md *ctx, __be16 *tpid,
					__u16 *tci) __ksym __weak;

// What the driver said of the latest packet.
struct answers {
	__s32 hash_status, timestamp_status, vlan_status;
	__u32 hash, tci;
};

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, struct answers);
} answers SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_XSKMAP);
	__type(key, __u32);
	__type(value, __u32);
} sockets SEC(".maps");

// Not inlined, so that the calls are not among the program's own instructions.
static __noinline int ask_driver(struct xdp_md *ctx)
{
	enum xdp_rss_hash_type type = XDP_RSS_TYPE_NONE;
	__u64 timestamp = 0;
	__u32 zero = 0, hash = 0;
	__u16 tpid = 0, tci = 0;
	struct answers *latest = bpf_map_lookup_elem(&answers, &zero);

	if (!latest)
		return XDP_PASS;
	latest->hash_status = bpf_xdp_metadata_rx_hash(ctx, &hash, &type);
	latest->timestamp_status = bpf_xdp_metadata_rx_timestamp(ctx, &timestamp);
	latest->vlan_status = bpf_xdp_metadata_rx_vlan_tag(ctx, &tpid, &tci);
	latest->hash = hash;
	latest->tci = tci;
	return bpf_redirect_map(&sockets, ctx->rx_queue_index, XDP_PASS);
}

SEC("xdp")
int asking(struct xdp_md *ctx)
{
	return ask_driver(ctx);
}

SEC("xdp.frags")
int asking_with_frags(struct xdp_md *ctx)
{
	return ask_driver(ctx);
}

// It is loaded as less than a page, and the verifier makes it longer than one by inlining the lookups.
SEC("xdp")
int growing(struct xdp_md *ctx)
{
	__u32 zero = 0;

#pragma unroll
	for (int lookup = 0; lookup < 64; lookup++)
		bpf_map_lookup_elem(&answers, &zero);
	return ask_driver(ctx);
}

SEC("xdp")
int plain(struct xdp_md *ctx)
{
	return bpf_redirect_map(&sockets, ctx->rx_queue_index, XDP_PASS);
}

SEC("xdp")
int empty(struct xdp_md *ctx)
{
	return XDP_DROP;
}

char LICENSE[] SEC("license") = "Dual MIT/GPL";
