// SPDX-License-Identifier: MIT OR Apache-2.0 OR GPL-2.0-only
//
// For `xskit top`: an iterator over all open files, which reports each AF_XDP socket that is bound. It
// only reads, and has no part in the packet path. libbpf finds each field by name in the kernel's BTF.

#include "kernel.h"

#include <bpf/bpf_core_read.h>

enum { AF_XDP = 44, XDP_PKT_CONTD = 1 };
// How many of a ring's latest descriptors stand for the lengths of all.
enum { SAMPLE = 128 };

struct xdp_desc {
	__u64 addr;
	__u32 len, options;
};

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct xdp_ring { __u32 producer, consumer; };
struct xdp_rxtx_ring { struct xdp_desc desc[1]; };
struct xsk_queue {
	__u32 nentries;
	struct xdp_ring *ring;
	__u64 invalid_descs, queue_empty_descs;
};
struct xsk_buff_pool { struct xsk_queue *fq, *cq; };
struct xdp_umem { _Bool zc; };
struct ns_common { unsigned int inum; };
struct net { struct ns_common ns; };
typedef struct { struct net *net; } possible_net_t;
struct net_device { int ifindex; possible_net_t nd_net; };
struct sock_common { unsigned short skc_family; };
struct sock { struct sock_common __sk_common; };
struct xdp_sock {
	struct xsk_queue *rx, *tx;
	struct net_device *dev;
	struct xdp_umem *umem;
	struct xsk_buff_pool *pool;
	__u16 queue_id;
	__u64 rx_dropped, rx_queue_full;
};
struct socket { struct sock *sk; };
struct inode { unsigned long i_ino; };
struct file { struct inode *f_inode; };
struct upid { int nr; };
struct pid { unsigned int level; struct upid numbers[1]; };
struct task_struct { struct task_struct *group_leader; struct pid *thread_pid; };
struct seq_file;
struct bpf_iter_meta { struct seq_file *seq; };
struct bpf_iter__task_file {
	struct bpf_iter_meta *meta;
	struct task_struct *task;
	struct file *file;
};
#pragma clang attribute pop

// src/bin/xskit/commands/top/iterator.rs reads these as a row of numbers.
struct ring_report {
	__u64 size, produced, consumed, invalid, found_empty;
};

struct lengths {
	__u64 descriptors, packets, bytes;
};

struct report {
	__u64 inode, process, namespace, ifindex, queue, zero_copy, rx_dropped, rx_ring_full;
	struct ring_report rx, tx, fill, comp;
	struct lengths rx_lengths, tx_lengths;
};

static __always_inline struct ring_report read_ring(const struct xsk_queue *queue)
{
	// A read through a null pointer gives 0. The consumer first, so that it is never ahead.
	__u32 consumed = BPF_CORE_READ(queue, ring, consumer);

	return (struct ring_report){ BPF_CORE_READ(queue, nentries), BPF_CORE_READ(queue, ring, producer),
				     consumed, BPF_CORE_READ(queue, invalid_descs),
				     BPF_CORE_READ(queue, queue_empty_descs) };
}

// A descriptor stays in its slot after it is consumed, until the ring comes round.
static __always_inline struct lengths sample(const struct xsk_queue *queue,
					     const struct ring_report *ring)
{
	const struct xdp_rxtx_ring *memory = (void *)BPF_CORE_READ(queue, ring);
	const struct xdp_desc *slots = (void *)memory + bpf_core_field_offset(memory->desc);
	struct lengths found = {};

#pragma nounroll
	for (int back = 1; back <= SAMPLE; back++) {
		struct xdp_desc desc = {};

		bpf_probe_read_kernel(&desc, sizeof(desc), &slots[(ring->produced - back) & (ring->size - 1)]);
		// Without a branch, the verifier has one path to follow.
		__u64 is_used = (desc.len + 0xffffffffull) >> 32;

		barrier_var(is_used);
		found.descriptors += is_used;
		found.packets += is_used & ~desc.options & XDP_PKT_CONTD;
		found.bytes += desc.len;
	}
	return found;
}

// As the reader's PID namespace numbers it.
static __always_inline int process_of(const struct task_struct *task)
{
	const struct task_struct *reader = (void *)bpf_get_current_task();
	const struct pid *pid = BPF_CORE_READ(task, group_leader, thread_pid);
	const struct upid *id = (void *)pid + bpf_core_field_offset(pid->numbers) +
				BPF_CORE_READ(reader, thread_pid, level) * bpf_core_type_size(struct upid);

	return BPF_CORE_READ(id, nr);
}

SEC("iter/task_file")
int xskit_top(struct bpf_iter__task_file *ctx)
{
	struct task_struct *task = ctx->task;
	struct file *file = ctx->file;

	if (!task || !file)
		return 0;
	const struct socket *socket = bpf_sock_from_file(file);

	if (!socket)
		return 0;
	const struct sock *sk = BPF_CORE_READ(socket, sk);
	const struct xdp_sock *xsk = (void *)sk;

	if (BPF_CORE_READ(sk, __sk_common.skc_family) != AF_XDP || !BPF_CORE_READ(xsk, dev))
		return 0;
	struct report report = {
		.inode = BPF_CORE_READ(file, f_inode, i_ino),
		.process = process_of(task),
		.namespace = BPF_CORE_READ(xsk, dev, nd_net.net, ns.inum),
		.ifindex = BPF_CORE_READ(xsk, dev, ifindex),
		.queue = BPF_CORE_READ(xsk, queue_id),
		.zero_copy = BPF_CORE_READ(xsk, umem, zc),
		.rx_dropped = BPF_CORE_READ(xsk, rx_dropped),
		.rx_ring_full = BPF_CORE_READ(xsk, rx_queue_full),
		.rx = read_ring(BPF_CORE_READ(xsk, rx)),
		.tx = read_ring(BPF_CORE_READ(xsk, tx)),
		.fill = read_ring(BPF_CORE_READ(xsk, pool, fq)),
		.comp = read_ring(BPF_CORE_READ(xsk, pool, cq)),
	};

	report.rx_lengths = sample(BPF_CORE_READ(xsk, rx), &report.rx);
	report.tx_lengths = sample(BPF_CORE_READ(xsk, tx), &report.tx);
	bpf_seq_write(ctx->meta->seq, &report, sizeof(report));
	return 0;
}

char LICENSE[] SEC("license") = "Dual MIT/GPL";
