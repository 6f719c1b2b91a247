// SPDX-License-Identifier: MIT OR Apache-2.0 OR GPL-2.0-only
//
// The tc programs of a port that gets copies. src/program/tc/copy.rs has the whole path.
//
// A packet in tc is not quite what is on the wire: it may be many merged into one, lack its checksum,
// or have its VLAN tag beside it. So the filter has the last word at the veth's far end, and here it
// only spares the host the copies that are sure not to match.

#define PACKET_CONTEXT __sk_buff
#define HAS_FORMULAS 0

#include "rules.h"

// Tells a copy from a packet that the host sends on the veth.
enum { COPY_MARK = 0x78736b63 };
enum { USUAL_HEADERS = 128, PROTO_ESP = 50, UDP_LEN = 8 };

struct veth {
	__u32 index, queues;
};

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, struct veth);
} veth SEC(".maps");

// Packets whose copies the veth did not take.
struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, __u64);
} not_copied SEC(".maps");

// Makes `found` what it would be if the tag were in the packet.
static __always_inline void add_outer_tag(struct headers *found, __u32 tci)
{
	if (found->flags & FOUND_TAG)
		found->flags |= FOUND_SECOND_TAG;
	found->flags |= FOUND_TAG;
	found->vlan[1] = found->vlan[0];
	found->vlan[0] = tci & 0x0fff;
	summarise(found);
}

// Gives 0 if `found` may differ from what the far end will find.
__noinline int parse_as_on_wire(struct __sk_buff *skb, struct headers *found)
{
	if (!found)
		return 0;
	parse(skb, found);
	if (skb->vlan_present) {
		if (found->flags & FOUND_SECOND_TAG)
			return 0;
		add_outer_tag(found, skb->vlan_tci);
	}
	// The parser sees only the first piece of a packet, so a header that it misses may be in the second.
	if (found->ether_type == ETHERTYPE_IPV4 || found->ether_type == ETHERTYPE_IPV6)
		return found->l4_offset || found->flags & FOUND_FRAGMENT;
	if (found->ether_type == ETHERTYPE_ARP || found->ether_type == ETHERTYPE_RARP)
		return found->flags & FOUND_IPV4_ADDRESSES;
	return !is_tag(found->ether_type);
}

static __always_inline int may_match(struct __sk_buff *skb, struct headers *found)
{
	__u32 zero = 0;
	const struct settings *chosen = bpf_map_lookup_elem(&settings, &zero);

	if (!chosen)
		return 0;
	__u32 generation = *(const volatile __u32 *)&chosen->generation, key = generation;
	const struct table *table = bpf_map_lookup_elem(&tables, &key);

	if (!table)
		return 0;
	int is_certain = parse_as_on_wire(skb, found);

	// Some drivers leave all but the Ethernet header in later pieces. The stack would fetch them too.
	if (!is_certain && !bpf_skb_pull_data(skb, skb->len < USUAL_HEADERS ? skb->len : USUAL_HEADERS)) {
		*found = (struct headers){};
		is_certain = parse_as_on_wire(skb, found);
	}
	__u32 at = table->start;

	if (at < DECIDED) {
		if (!is_certain)
			return 1;
		at = walk(skb, found, generation, at);
		if (found->stack[0] == FORMULA_SKIPPED)
			return 1;
	}
	barrier_var(at);
	at %= MAX_VERDICTS;
	__u32 action = table->verdicts[at].action;

	return action == ACTION_SOCKET;
}

// With ESP offload, the kernel encrypts a packet only as it leaves an interface. A clone shares that state, so
// sending it would use up the sequence numbers of the host's own packets.
static __always_inline int awaits_encryption(struct __sk_buff *skb, const struct headers *found)
{
	struct bpf_xfrm_state state = {};
	__be32 spi = 0;

	if (bpf_skb_get_xfrm_state(skb, 0, &state, sizeof(state), 0))
		return 0;
	if (found->protocol != PROTO_UDP)
		return found->protocol == PROTO_ESP;
	// A packet that a gateway has decrypted has such a state too, but not its number.
	bpf_skb_load_bytes(skb, found->l4_offset + UDP_LEN, &spi, sizeof(spi));
	return spi == state.spi;
}

// Gives 0 if the veth has taken the clone.
static __always_inline long clone_to_veth(struct __sk_buff *skb, const struct headers *found)
{
	__u32 zero = 0;
	const struct veth *to = bpf_map_lookup_elem(&veth, &zero);

	if (!to)
		return 1;
	__u32 saved[2] = { skb->cb[0], skb->cb[1] };

	// The clone inherits these. The hash's top bits are left for choosing among the sockets of a queue.
	skb->cb[0] = COPY_MARK;
	skb->cb[1] = (flow_hash(found) >> 8 & 0xffff) * to->queues >> 16;
	long failure = bpf_clone_redirect(skb, to->index, 0);

	skb->cb[0] = saved[0];
	skb->cb[1] = saved[1];
	return failure;
}

static __always_inline int copy(struct __sk_buff *skb, int has_ipsec)
{
	struct headers found = {};
	__u32 zero = 0;

	if (!may_match(skb, &found))
		return TCX_NEXT;
	if ((has_ipsec && awaits_encryption(skb, &found)) || clone_to_veth(skb, &found)) {
		__u64 *count = bpf_map_lookup_elem(&not_copied, &zero);

		if (count)
			*count += skb->gso_segs ?: 1;
	}
	return TCX_NEXT;
}

// On the host's interface, in both directions. It leaves the packet as it is.
SEC("tc")
int xskit_copy(struct __sk_buff *skb)
{
	return copy(skb, 1);
}

// The same for a kernel without IPsec, which lacks the helper that asks about it.
SEC("tc")
int xskit_copy_all(struct __sk_buff *skb)
{
	return copy(skb, 0);
}

// On the way out of the veth's near end.
SEC("tc")
int xskit_admit(struct __sk_buff *skb)
{
	if (skb->cb[0] != COPY_MARK)
		return TC_ACT_SHOT;
	// The kernel reads this as the queue that the packet came in on, plus one, and sends it on that queue.
	skb->queue_mapping = skb->cb[1] + 1;
	return TCX_NEXT;
}

// At the far end, for copies that did not match after all. The stack there might answer them.
SEC("tc")
int xskit_discard(struct __sk_buff *skb)
{
	return TC_ACT_SHOT;
}

char LICENSE[] SEC("license") = "Dual MIT/GPL";
