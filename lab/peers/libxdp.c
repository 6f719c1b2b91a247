/*
 * AF_XDP on libxdp's rings and default program.
 *
 * The variant "defaults" changes no setting, sends its frames in rotation and spins. "tuned" has
 * what xskit has: the TX budget, a send buffer to match, hot frames first, and the same ways to
 * wait. "cold" is "tuned" with the frames in rotation.
 */
#include "peer.h"

#include <linux/if_link.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <xdp/xsk.h>

#define FRAMES 4096
#define FRAME_SIZE XSK_UMEM__DEFAULT_FRAME_SIZE
#define RING XSK_RING_PROD__DEFAULT_NUM_DESCS
#define SPIN_NANOS 50000
/* The timer's slack adds 50 us. */
#define NAP_NANOS 150000
#ifndef XDP_MAX_TX_SKB_BUDGET
#define XDP_MAX_TX_SKB_BUDGET 9
#endif

static struct queue {
	struct xsk_ring_prod fill, tx;
	struct xsk_ring_cons comp, rx;
	struct xsk_umem *umem;
	struct xsk_socket *socket;
	uint8_t *memory;
	int fd;
	unsigned in_flight, first_free, free_count;
	uint64_t free[FRAMES];
} queues[MAX_QUEUES];

static bool tuned, hot_first;
static enum { SPIN, BUSY_POLL, SLEEP, ADAPTIVE, COALESCE } waiting;

static int set_option(struct queue *q, int level, int name, int value)
{
	return setsockopt(q->fd, level, name, &value, sizeof(value));
}

static void open_queue(struct queue *q, unsigned id)
{
	const size_t bytes = (size_t)FRAMES * FRAME_SIZE;
	const bool receives = job.workload != TXPUSH;
	const bool sends = job.workload == TXPUSH || job.workload == L2FWD;
	const struct xsk_umem_config umem = {
		.fill_size = 2 * RING, .comp_size = RING, .frame_size = FRAME_SIZE
	};
	const struct xsk_socket_config config = {
		.rx_size = RING,
		.tx_size = RING,
		.xdp_flags = setting_is("BENCH_MODE", "native") ? XDP_FLAGS_DRV_MODE : XDP_FLAGS_SKB_MODE,
		.bind_flags = XDP_USE_NEED_WAKEUP | (setting_is("BENCH_MODE", "native") ? 0 : XDP_COPY),
	};
	q->memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	MUST(q->memory != MAP_FAILED);
	MUST(!(errno = -xsk_umem__create(&q->umem, q->memory, bytes, &q->fill, &q->comp, &umem)));
	MUST(!(errno = -xsk_socket__create(&q->socket, job.interface, id, q->umem,
					   receives ? &q->rx : NULL, sends ? &q->tx : NULL, &config)));
	q->fd = xsk_socket__fd(q->socket);

	if (tuned && sends) {
		/* Kernels before 6.17 lack the budget, for xskit too. */
		set_option(q, SOL_XDP, XDP_MAX_TX_SKB_BUDGET, RING);
		MUST(!set_option(q, SOL_SOCKET, SO_SNDBUFFORCE, RING * FRAME_SIZE));
	}
	if (waiting == BUSY_POLL) {
		MUST(!set_option(q, SOL_SOCKET, SO_PREFER_BUSY_POLL, 1));
		MUST(!set_option(q, SOL_SOCKET, SO_BUSY_POLL, 20));
		MUST(!set_option(q, SOL_SOCKET, SO_BUSY_POLL_BUDGET, job.batch));
	}
	if (receives) {
		const unsigned frames = hot_first ? RING + 128 : FRAMES;
		uint32_t slot = 0;
		MUST(xsk_ring_prod__reserve(&q->fill, frames, &slot) == frames);
		for (uint64_t frame = 0; frame < frames; frame++)
			*xsk_ring_prod__fill_addr(&q->fill, slot++) = frame * FRAME_SIZE;
		xsk_ring_prod__submit(&q->fill, frames);
		return;
	}
	for (uint64_t frame = 0; frame < FRAMES; frame++) {
		memcpy(q->memory + frame * FRAME_SIZE, job.packet, job.len);
		q->free[q->free_count++] = frame * FRAME_SIZE;
	}
}

static void kick_rx(struct queue *q)
{
	if (waiting == BUSY_POLL || xsk_ring_prod__needs_wakeup(&q->fill))
		recvfrom(q->fd, NULL, 0, MSG_DONTWAIT, NULL, NULL);
}

static void kick_tx(struct queue *q)
{
	if (waiting == BUSY_POLL || xsk_ring_prod__needs_wakeup(&q->tx))
		MUST(sendto(q->fd, NULL, 0, MSG_DONTWAIT, NULL, 0) >= 0 || errno == EAGAIN ||
		     errno == EBUSY || errno == ENOBUFS || errno == ENETDOWN);
}

/* The fill ring has a slot for every frame, but the kernel publishes its progress late. */
static uint32_t reserve_fill(struct queue *q, unsigned n)
{
	uint32_t slot = 0;
	while (xsk_ring_prod__reserve(&q->fill, n, &slot) != n && running())
		kick_rx(q);
	return slot;
}

/* Kicks, and gives completed frames to the free list or the fill ring. */
static void complete(struct queue *q)
{
	uint32_t from = 0;
	if (!q->in_flight)
		return;
	kick_tx(q);
	unsigned n = xsk_ring_cons__peek(&q->comp, RING, &from);
	if (!n)
		return;
	if (job.workload == TXPUSH) {
		for (unsigned i = 0; i < n; i++)
			q->free[(q->first_free + q->free_count++) % FRAMES] =
				*xsk_ring_cons__comp_addr(&q->comp, from++);
	} else {
		uint32_t to = reserve_fill(q, n);
		for (unsigned i = 0; i < n; i++)
			*xsk_ring_prod__fill_addr(&q->fill, to++) =
				*xsk_ring_cons__comp_addr(&q->comp, from++);
		xsk_ring_prod__submit(&q->fill, n);
	}
	xsk_ring_cons__release(&q->comp, n);
	q->in_flight -= n;
}

static unsigned txpush(struct queue *q)
{
	uint32_t to = 0;
	if (q->free_count >= job.batch && xsk_ring_prod__reserve(&q->tx, job.batch, &to)) {
		for (unsigned i = 0; i < job.batch; i++) {
			q->free_count--;
			unsigned next = hot_first ? q->first_free + q->free_count : q->first_free++;
			*xsk_ring_prod__tx_desc(&q->tx, to++) =
				(struct xdp_desc){ .addr = q->free[next % FRAMES], .len = job.len };
		}
		xsk_ring_prod__submit(&q->tx, job.batch);
		q->in_flight += job.batch;
	}
	complete(q);
	return job.batch;
}

static unsigned l2fwd(struct queue *q)
{
	uint32_t from = 0, to = 0;
	unsigned n = xsk_ring_cons__peek(&q->rx, job.batch, &from);
	if (n) {
		while (xsk_ring_prod__reserve(&q->tx, n, &to) != n) {
			if (!running())
				return 0;
			complete(q);
		}
		for (unsigned i = 0; i < n; i++) {
			const struct xdp_desc *desc = xsk_ring_cons__rx_desc(&q->rx, from++);
			swap_macs(xsk_umem__get_data(q->memory, desc->addr));
			*xsk_ring_prod__tx_desc(&q->tx, to++) = *desc;
		}
		xsk_ring_prod__submit(&q->tx, n);
		xsk_ring_cons__release(&q->rx, n);
		q->in_flight += n;
	}
	complete(q);
	return n;
}

static unsigned receive(struct queue *q)
{
	uint32_t from = 0;
	unsigned n = xsk_ring_cons__peek(&q->rx, job.batch, &from);
	if (!n)
		return 0;
	if (job.workload == CAPTURE) {
		struct timespec now;
		clock_gettime(CLOCK_REALTIME, &now);
		for (unsigned i = 0; i < n; i++) {
			const struct xdp_desc *desc = xsk_ring_cons__rx_desc(&q->rx, from + i);
			capture(q->memory + desc->addr, desc->len, now.tv_sec, now.tv_nsec);
		}
	}
	uint32_t to = reserve_fill(q, n);
	for (unsigned i = 0; i < n; i++)
		*xsk_ring_prod__fill_addr(&q->fill, to++) = xsk_ring_cons__rx_desc(&q->rx, from++)->addr;
	xsk_ring_prod__submit(&q->fill, n);
	xsk_ring_cons__release(&q->rx, n);
	return n;
}

static bool has_spun_enough(uint64_t *idle_since)
{
	struct timespec time;
	clock_gettime(CLOCK_MONOTONIC, &time);
	uint64_t now = time.tv_sec * 1000000000ull + time.tv_nsec;
	if (!*idle_since)
		*idle_since = now;
	return now - *idle_since >= SPIN_NANOS;
}

static void *work(void *argument)
{
	const unsigned worker = (uintptr_t)argument;
	struct pollfd fds[MAX_QUEUES];
	unsigned sockets = 0, since_sleep = 0;
	uint64_t idle_since = 0;
	for (unsigned id = worker; id < job.queues; id += job.workers)
		fds[sockets++] = (struct pollfd){ .fd = queues[id].fd, .events = POLLIN };

	while (running()) {
		unsigned packets = 0;
		for (unsigned id = worker; id < job.queues; id += job.workers) {
			struct queue *q = &queues[id];
			unsigned n = job.workload == TXPUSH  ? txpush(q)
				     : job.workload == L2FWD ? l2fwd(q)
							     : receive(q);
			if (!n)
				kick_rx(q);
			packets += n;
		}
		if (packets) {
			count(worker, job.workload == TXPUSH ? 0 : packets);
			idle_since = 0;
			since_sleep += packets;
		} else if (waiting == COALESCE && since_sleep > 1) {
			since_sleep = 0;
			nanosleep(&(struct timespec){ .tv_nsec = NAP_NANOS }, NULL);
		} else if (waiting == SLEEP || waiting == COALESCE ||
			   (waiting == ADAPTIVE && has_spun_enough(&idle_since))) {
			since_sleep = 0;
			poll(fds, sockets, POLL_MS);
		} else {
#ifdef __x86_64__
			__builtin_ia32_pause();
#endif
		}
	}
	return NULL;
}

int main(void)
{
	read_job();
	tuned = !setting_is("BENCH_VARIANT", "defaults");
	hot_first = tuned && !setting_is("BENCH_VARIANT", "cold");
	waiting = !tuned || setting_is("BENCH_WAIT", "Spin") ? SPIN
		  : setting_is("BENCH_WAIT", "BusyPoll")     ? BUSY_POLL
		  : setting_is("BENCH_WAIT", "Adaptive")     ? ADAPTIVE
		  : setting_is("BENCH_WAIT", "Coalesce")     ? COALESCE
							     : SLEEP;
	if (job.workload == CAPTURE)
		capture_open();
	for (unsigned id = 0; id < job.queues; id++)
		open_queue(&queues[id], id);
	serve(work);
	for (unsigned id = 0; id < job.queues; id++) {
		xsk_socket__delete(queues[id].socket);
		xsk_umem__delete(queues[id].umem);
	}
	return 0;
}
