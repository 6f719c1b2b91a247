// SPDX-License-Identifier: MIT OR Apache-2.0 OR GPL-2.0-only
//
// The tc program on the way out of the tap through which a port gives packets back to the kernel.
// src/program/tc/give_back.rs says how they get here.

#include "kernel.h"

// The index of the port's interface.
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, __u32);
} target SEC(".maps");

SEC("tc")
int xskit_give_back(struct __sk_buff *skb)
{
	__u32 zero = 0;
	const __u32 *interface = bpf_map_lookup_elem(&target, &zero);

	// What the host itself sends on the tap is not the port's.
	if (!interface || skb->ingress_ifindex != skb->ifindex)
		return TC_ACT_SHOT;
	return bpf_redirect(*interface, BPF_F_INGRESS);
}

char LICENSE[] SEC("license") = "Dual MIT/GPL";
