// SPDX-License-Identifier: MIT OR Apache-2.0 OR GPL-2.0-only
//
// The few kernel definitions that the programs use, so that no system header is needed.
#pragma once

typedef unsigned char __u8;
typedef unsigned short __u16;
typedef unsigned int __u32;
typedef unsigned long long __u64;
typedef int __s32;
typedef long long __s64;
typedef __u16 __be16;
typedef __u32 __be32;
typedef __u32 __wsum;

enum {
	BPF_MAP_TYPE_HASH = 1,
	BPF_MAP_TYPE_ARRAY = 2,
	BPF_MAP_TYPE_PERCPU_ARRAY = 6,
	BPF_MAP_TYPE_LPM_TRIE = 11,
	BPF_MAP_TYPE_XSKMAP = 17,
};
enum { BPF_F_NO_PREALLOC = 1, BPF_F_MMAPABLE = 1 << 10 };
enum { BPF_F_CURRENT_NETNS = -1, BPF_F_INGRESS = 1 };
enum { TCX_NEXT = -1, TC_ACT_SHOT = 2 };
enum { XDP_DROP = 1, XDP_PASS, XDP_TX, XDP_REDIRECT };

struct xdp_md {
	__u32 data;
	__u32 data_end;
	__u32 data_meta;
	__u32 ingress_ifindex;
	__u32 rx_queue_index;
};

struct __sk_buff {
	__u32 len, pkt_type, mark, queue_mapping, protocol, vlan_present, vlan_tci, vlan_proto, priority;
	__u32 ingress_ifindex, ifindex, tc_index, cb[5], hash, tc_classid, data, data_end;
	// From `napi_id` to `wire_len`.
	__u32 unused[20];
	__u32 gso_segs;
};

struct bpf_xfrm_state {
	__u32 reqid;
	__be32 spi;
	__u16 family, ext;
	__be32 remote[4];
};

struct bpf_sock {
	__u32 bound_dev_if, family, type, protocol, mark, priority;
	__be32 src_ip4, src_ip6[4];
	// In host order.
	__u32 src_port;
	__be16 dst_port;
	__be32 dst_ip4, dst_ip6[4];
};

#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>
