// rxdrop, txpush, l2fwd and a load balancer on libxdp's inline ring functions, with the kernel played in memory, as in
// lab/benches/rings/workloads.rs. It prints the application's nanoseconds.
//
// Usage: memory WORKLOAD ROUNDS STRIDE FRAMES 1 KERNEL_CORE SHUFFLED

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

enum { BATCH = 64, ROUND = 2048, LEN = 60, HEADROOM = 256, FRAME_SIZE = 4096, BACKEND_SLOTS = 4096 };
enum kernel_core { SAME, OTHER, OTHER_WRITING };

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
	enum kernel_core core;
	char *umem;
	atomic_bool stop, has_turn;
} kernel;

// UDP over IPv4, with a right header checksum.
static const __u8 PACKET[LEN] = { [12] = 0x08, 0x00, 0x45, 0, 0, 46, 0, 0, 0, 0, 64, 17, 0xee, 0x97,
				  198, 18, 0, 1, 198, 18, 0, 2, 0, 9, 0, 9, 0, 26 };
static struct ether_addr backends[BACKEND_SLOTS];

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
	for (__u32 i = 0; kernel.core == OTHER_WRITING && i < count; i++) {
		__u64 addr = xsk_ring_prod__tx_desc(&kernel.rx, to + i)->addr;

		memcpy(kernel.umem + xsk_umem__add_offset_to_addr(addr), PACKET, LEN);
	}
	xsk_ring_prod__submit(&kernel.rx, count);
	xsk_ring_cons__release(&kernel.fill, count);
}

static void *kernel_thread(void *unused)
{
	while (!atomic_load_explicit(&kernel.stop, memory_order_relaxed)) {
		if (kernel.core == OTHER) {
			kernel_work(BATCH);
		} else if (kernel.has_turn) {
			kernel_work(ROUND);
			kernel.has_turn = false;
		}
	}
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
	if (kernel.core == SAME)
		kernel_work(ROUND);
	if (kernel.core == OTHER_WRITING) {
		kernel.has_turn = true;
		while (kernel.has_turn)
			;
	}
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

static void swap_macs(__u8 *packet, __attribute__((unused)) __u32 len)
{
	struct ether_addr *macs = (struct ether_addr *)packet;
	struct ether_addr destination = macs[0];

	macs[0] = macs[1];
	macs[1] = destination;
}

static void address_to_backend(__u8 *packet, __u32 len)
{
	__u32 words[5], hash = 0x811c9dc5;
	__u64 sum = 0;

	if (len < 42 || memcmp(packet + 12, "\x08\x00\x45", 3))
		abort();
	memcpy(words, packet + 14, sizeof(words));
	for (int i = 0; i < 5; i++)
		sum += words[i];
	sum = (sum & 0xffffffff) + (sum >> 32);
	sum = (sum & 0xffff) + (sum >> 16);
	sum = (sum & 0xffff) + (sum >> 16);
	if (sum != 0xffff)
		abort();
	for (int i = 26; i < 38; i++)
		hash = (hash ^ packet[i]) * 0x01000193;
	memcpy(packet, &backends[hash % BACKEND_SLOTS], ETH_ALEN);
}

__attribute__((always_inline)) static inline __u32 forward(struct application *app,
							   void (*edit)(__u8 *, __u32))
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

		edit(xsk_umem__get_data(app->umem, xsk_umem__add_offset_to_addr(addr)), len);
		out->addr = addr;
		out->len = len;
	}
	xsk_ring_prod__submit(&app->tx, count);
	xsk_ring_cons__release(&app->rx, count);
	kick(app);
	return count;
}

static __u32 l2fwd(struct application *app)
{
	return forward(app, swap_macs);
}

static __u32 balance(struct application *app)
{
	return forward(app, address_to_backend);
}

#define DRIVE(step)                                                                                \
	while (kernel_turn())                                                                      \
		for (__u32 handled = 0; handled < ROUND;)                                          \
			handled += step(&app)

int main(int count, char **arguments)
{
	if (count != 8) {
		fputs("usage: memory WORKLOAD ROUNDS STRIDE FRAMES 1 KERNEL_CORE SHUFFLED\n", stderr);
		return 2;
	}
	struct application app = { .stride = atoi(arguments[3]), .frames = atoi(arguments[4]), .fd = -1 };
	__u32 at = 0, fill_slots = 1, for_receiving = app.frames / 2;
	pthread_t thread;

	kernel.rounds_left = atoll(arguments[2]);
	kernel.core = atoi(arguments[6]);
	kernel.offset = (__u64)HEADROOM << (app.stride == FRAME_SIZE ? 0 : XSK_UNALIGNED_BUF_OFFSET_SHIFT);
	app.umem = map((size_t)app.frames * app.stride);
	kernel.umem = app.umem;
	for (__u32 i = 0; i < app.frames; i++)
		memcpy(app.umem + (size_t)i * app.stride + HEADROOM, PACKET, LEN);
	for (__u32 i = 0; i < BACKEND_SLOTS; i++)
		backends[i] = (struct ether_addr){ { 2, 0, 0, 0, 0, i % 61 } };
	while (fill_slots < app.frames)
		fill_slots *= 2;
	make_ring(&app.fill, &kernel.fill, fill_slots, sizeof(__u64));
	make_ring(&kernel.rx, &app.rx, ROUND, sizeof(struct xdp_desc));
	make_ring(&app.tx, &kernel.tx, ROUND, sizeof(struct xdp_desc));
	make_ring(&kernel.comp, &app.comp, ROUND, sizeof(__u64));
	xsk_ring_prod__reserve(&app.fill, for_receiving, &at);
	for (__u32 i = 0; i < for_receiving; i++)
		*xsk_ring_prod__fill_addr(&app.fill, at + i) = (__u64)i * app.stride;
	for (__u32 i = for_receiving - 1; atoi(arguments[7]) && i > 0; i--) {
		__u64 *one = xsk_ring_prod__fill_addr(&app.fill, at + i);
		__u64 *other = xsk_ring_prod__fill_addr(&app.fill, at + rand() % (i + 1));
		__u64 addr = *one;

		*one = *other;
		*other = addr;
	}
	xsk_ring_prod__submit(&app.fill, for_receiving);

	if (kernel.core != SAME && pthread_create(&thread, NULL, kernel_thread, NULL))
		return 1;
	if (!strcmp(arguments[1], "rxdrop")) {
		DRIVE(rxdrop);
	} else if (!strcmp(arguments[1], "txpush")) {
		DRIVE(txpush);
	} else if (!strcmp(arguments[1], "balance")) {
		DRIVE(balance);
	} else {
		DRIVE(l2fwd);
	}
	kernel.stop = true;
	if (kernel.core != SAME)
		pthread_join(thread, NULL);
	printf("%llu\n", kernel.nanoseconds);
	return 0;
}
