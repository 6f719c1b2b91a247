// rxdrop, txpush and l2fwd on libxdp's inline ring functions, with the kernel played in memory, as in
// lab/benches/rings/workloads.rs. It prints the application's nanoseconds.
//
// Usage: memory WORKLOAD ROUNDS STRIDE FRAMES 1 TWO_CORES

#include <net/ethernet.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <time.h>
#include <xdp/xsk.h>

enum { BATCH = 64, ROUND = 2048, LEN = 60, HEADROOM = 256, FRAME_SIZE = 4096 };

struct application {
	struct xsk_ring_prod fill, tx;
	struct xsk_ring_cons rx, comp;
	char *umem;
	__u32 stride, frames, next_frame, outstanding;
	int fd;
};

static struct {
	_Alignas(128) struct xsk_ring_cons fill, tx;
	struct xsk_ring_prod rx, comp;
	__u64 offset, rounds_left, resumed, nanoseconds;
	bool is_elsewhere;
	atomic_bool stop;
} kernel;

static void *map(size_t bytes)
{
	void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE,
			    MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);

	if (memory == MAP_FAILED) {
		perror("mmap");
		exit(1);
	}
	return memory;
}

static void make_ring(struct xsk_ring_prod *producer, struct xsk_ring_cons *consumer, __u32 size,
		      size_t slot)
{
	__u32 *words = map(320 + size * slot);

	*producer = (struct xsk_ring_prod){ .cached_cons = size, .mask = size - 1, .size = size,
		.producer = words, .consumer = words + 32, .flags = words + 64, .ring = words + 80 };
	*consumer = (struct xsk_ring_cons){ .mask = size - 1, .size = size,
		.producer = words, .consumer = words + 32, .flags = words + 64, .ring = words + 80 };
}

static __u32 smaller(__u32 one, __u32 other)
{
	return one < other ? one : other;
}

static void kernel_work(__u32 packets)
{
	__u32 from = 0, to = 0, room = xsk_prod_nb_free(&kernel.comp, ROUND);
	__u32 count = xsk_ring_cons__peek(&kernel.tx, room, &from);

	if (count) {
		xsk_ring_prod__reserve(&kernel.comp, count, &to);
		for (__u32 i = 0; i < count; i++)
			*xsk_ring_prod__fill_addr(&kernel.comp, to + i) =
				xsk_ring_cons__rx_desc(&kernel.tx, from + i)->addr;
		xsk_ring_prod__submit(&kernel.comp, count);
		xsk_ring_cons__release(&kernel.tx, count);
	}

	// libxdp looks at the producer's index again only when it has run dry.
	kernel.fill.cached_prod = __atomic_load_n(kernel.fill.producer, __ATOMIC_ACQUIRE);
	room = smaller(packets, xsk_prod_nb_free(&kernel.rx, packets));
	count = xsk_ring_cons__peek(&kernel.fill, room, &from);
	if (!count)
		return;
	xsk_ring_prod__reserve(&kernel.rx, count, &to);
	for (__u32 i = 0; i < count; i++) {
		__u64 addr = *xsk_ring_cons__comp_addr(&kernel.fill, from + i);

		// Only in aligned mode does the kernel round a fill address down.
		if (kernel.offset == HEADROOM)
			addr &= ~(__u64)(FRAME_SIZE - 1);
		*xsk_ring_prod__tx_desc(&kernel.rx, to + i) =
			(struct xdp_desc){ .addr = xsk_umem__extract_addr(addr) + kernel.offset, .len = LEN };
	}
	xsk_ring_prod__submit(&kernel.rx, count);
	xsk_ring_cons__release(&kernel.fill, count);
}

static void *kernel_thread(void *unused)
{
	while (!atomic_load_explicit(&kernel.stop, memory_order_relaxed))
		kernel_work(BATCH);
	return unused;
}

static __u64 now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * 1000000000ull + time.tv_nsec;
}

// Whether there is another round. Instruction counts leave this function out, by its name.
__attribute__((noinline, noclone)) static bool kernel_turn(void)
{
	if (kernel.resumed)
		kernel.nanoseconds += now() - kernel.resumed;
	if (!kernel.rounds_left--)
		return false;
	if (!kernel.is_elsewhere)
		kernel_work(ROUND);
	kernel.resumed = now();
	return true;
}

static void kick(struct application *app)
{
	if (xsk_ring_prod__needs_wakeup(&app->tx))
		sendto(app->fd, NULL, 0, MSG_DONTWAIT, NULL, 0);
}

static __u32 rxdrop(struct application *app)
{
	__u32 from, to, count = xsk_ring_cons__peek(&app->rx, BATCH, &from);

	if (!count)
		return 0;
	while (xsk_ring_prod__reserve(&app->fill, count, &to) != count)
		;
	for (__u32 i = 0; i < count; i++) {
		__u64 addr = xsk_ring_cons__rx_desc(&app->rx, from++)->addr;

		*xsk_ring_prod__fill_addr(&app->fill, to++) = xsk_umem__extract_addr(addr);
	}
	xsk_ring_prod__submit(&app->fill, count);
	xsk_ring_cons__release(&app->rx, count);
	return count;
}

// As is usual in C, it sends its frames in a circle and only counts completions. That is right only
// while they come in order, or while no packet changes.
static __u32 txpush(struct application *app)
{
	__u32 at, done = xsk_ring_cons__peek(&app->comp, BATCH, &at);

	if (done) {
		xsk_ring_cons__release(&app->comp, done);
		app->outstanding -= done;
	}
	if (app->outstanding + BATCH > app->frames || xsk_ring_prod__reserve(&app->tx, BATCH, &at) != BATCH)
		return 0;
	for (__u32 i = 0; i < BATCH; i++) {
		struct xdp_desc *desc = xsk_ring_prod__tx_desc(&app->tx, at + i);

		desc->addr = (__u64)(app->next_frame + i) * app->stride;
		desc->len = LEN;
	}
	xsk_ring_prod__submit(&app->tx, BATCH);
	app->outstanding += BATCH;
	app->next_frame = (app->next_frame + BATCH) % app->frames;
	kick(app);
	return BATCH;
}

static void refill_from_completions(struct application *app)
{
	__u32 from, to, count = xsk_ring_cons__peek(&app->comp, BATCH, &from);

	if (!count)
		return;
	while (xsk_ring_prod__reserve(&app->fill, count, &to) != count)
		;
	for (__u32 i = 0; i < count; i++)
		*xsk_ring_prod__fill_addr(&app->fill, to++) = *xsk_ring_cons__comp_addr(&app->comp, from++);
	xsk_ring_prod__submit(&app->fill, count);
	xsk_ring_cons__release(&app->comp, count);
}

static __u32 l2fwd(struct application *app)
{
	__u32 from, to;

	refill_from_completions(app);
	__u32 count = xsk_ring_cons__peek(&app->rx, BATCH, &from);

	if (!count)
		return 0;
	while (xsk_ring_prod__reserve(&app->tx, count, &to) != count)
		refill_from_completions(app);
	for (__u32 i = 0; i < count; i++) {
		const struct xdp_desc *in = xsk_ring_cons__rx_desc(&app->rx, from++);
		struct xdp_desc *out = xsk_ring_prod__tx_desc(&app->tx, to++);
		__u64 addr = in->addr;
		__u32 len = in->len;
		struct ether_addr *macs = xsk_umem__get_data(app->umem, xsk_umem__add_offset_to_addr(addr));
		struct ether_addr destination = macs[0];

		macs[0] = macs[1];
		macs[1] = destination;
		out->addr = addr;
		out->len = len;
	}
	xsk_ring_prod__submit(&app->tx, count);
	xsk_ring_cons__release(&app->rx, count);
	kick(app);
	return count;
}

#define DRIVE(step)                                                                                \
	while (kernel_turn())                                                                      \
		for (__u32 handled = 0; handled < ROUND;)                                          \
			handled += step(&app)

int main(int count, char **arguments)
{
	if (count != 7) {
		fputs("usage: memory WORKLOAD ROUNDS STRIDE FRAMES 1 TWO_CORES\n", stderr);
		return 2;
	}
	struct application app = { .stride = atoi(arguments[3]), .frames = atoi(arguments[4]), .fd = -1 };
	__u32 at = 0, for_receiving = app.frames / 2;
	pthread_t thread;

	kernel.rounds_left = atoll(arguments[2]);
	kernel.is_elsewhere = atoi(arguments[6]);
	kernel.offset = (__u64)HEADROOM << (app.stride == FRAME_SIZE ? 0 : XSK_UNALIGNED_BUF_OFFSET_SHIFT);
	app.umem = map((size_t)app.frames * app.stride);
	make_ring(&app.fill, &kernel.fill, app.frames, sizeof(__u64));
	make_ring(&kernel.rx, &app.rx, ROUND, sizeof(struct xdp_desc));
	make_ring(&app.tx, &kernel.tx, ROUND, sizeof(struct xdp_desc));
	make_ring(&kernel.comp, &app.comp, ROUND, sizeof(__u64));
	xsk_ring_prod__reserve(&app.fill, for_receiving, &at);
	for (__u32 i = 0; i < for_receiving; i++)
		*xsk_ring_prod__fill_addr(&app.fill, at + i) = (__u64)i * app.stride;
	xsk_ring_prod__submit(&app.fill, for_receiving);

	if (kernel.is_elsewhere && pthread_create(&thread, NULL, kernel_thread, NULL))
		return 1;
	if (!strcmp(arguments[1], "rxdrop")) {
		DRIVE(rxdrop);
	} else if (!strcmp(arguments[1], "txpush")) {
		DRIVE(txpush);
	} else {
		DRIVE(l2fwd);
	}
	kernel.stop = true;
	if (kernel.is_elsewhere)
		pthread_join(thread, NULL);
	printf("%llu\n", kernel.nanoseconds);
	return 0;
}
