/* AF_PACKET with mapped rings and no qdisc, on one queue. The variants are "v2" and "v3". */
#include "peer.h"

#include <arpa/inet.h>
#include <linux/if_ether.h>
#include <linux/if_packet.h>
#include <net/if.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>

#define FRAME_SIZE 2048
#define BLOCK_SIZE (1 << 16)
#define RX_BLOCKS 64
/* A short ring stays in the cache. */
#define TX_BLOCKS 16
#define RX_FRAMES (RX_BLOCKS * BLOCK_SIZE / FRAME_SIZE)
#define TX_FRAMES (TX_BLOCKS * BLOCK_SIZE / FRAME_SIZE)

#define LOAD(status) __atomic_load_n(status, __ATOMIC_ACQUIRE)
#define STORE(status, value) __atomic_store_n(status, value, __ATOMIC_RELEASE)

static int fd;
static bool v3;
static uint8_t *rx_ring, *tx_ring;
static unsigned next_rx, next_tx, unsent;

static void set_option(int level, int name, int value)
{
	MUST(!setsockopt(fd, level, name, &value, sizeof(value)));
}

static size_t request_ring(int ring, unsigned blocks)
{
	const struct tpacket_req3 request = {
		.tp_block_size = BLOCK_SIZE,
		.tp_block_nr = blocks,
		.tp_frame_size = FRAME_SIZE,
		.tp_frame_nr = blocks * (BLOCK_SIZE / FRAME_SIZE),
		.tp_retire_blk_tov = ring == PACKET_RX_RING ? POLL_MS : 0,
	};
	MUST(!setsockopt(fd, SOL_PACKET, ring, &request, sizeof(request)));
	return (size_t)blocks * BLOCK_SIZE;
}

static uint8_t *tx_data(unsigned frame)
{
	const size_t header = v3 ? TPACKET3_HDRLEN : TPACKET2_HDRLEN;
	return tx_ring + frame * FRAME_SIZE + header - sizeof(struct sockaddr_ll);
}

static void flush(void)
{
	MUST(send(fd, NULL, 0, MSG_DONTWAIT) >= 0 || errno == EAGAIN || errno == ENOBUFS);
	unsent = 0;
}

/* With no `packet`, the frame goes out with what it holds. */
static void transmit(const uint8_t *packet, unsigned len)
{
	struct tpacket2_hdr *header2 = (void *)(tx_ring + next_tx * FRAME_SIZE);
	struct tpacket3_hdr *header3 = (void *)header2;
	uint32_t *status = v3 ? &header3->tp_status : &header2->tp_status;
	while (LOAD(status) & (TP_STATUS_SEND_REQUEST | TP_STATUS_SENDING)) {
		if (!running())
			return;
		flush();
	}
	if (packet)
		memcpy(tx_data(next_tx), packet, len);
	*(v3 ? &header3->tp_len : &header2->tp_len) = len;
	STORE(status, TP_STATUS_SEND_REQUEST);
	next_tx = (next_tx + 1) % TX_FRAMES;
	if (++unsent == job.batch)
		flush();
}

static void handle(uint8_t *packet, unsigned len, uint32_t seconds, uint32_t nanos)
{
	if (job.workload == CAPTURE) {
		capture(packet, len, seconds, nanos);
	} else if (job.workload == L2FWD) {
		swap_macs(packet);
		transmit(packet, len);
	}
}

static unsigned receive_frames(void)
{
	unsigned n = 0;
	for (; n < job.batch; n++, next_rx = (next_rx + 1) % RX_FRAMES) {
		struct tpacket2_hdr *frame = (void *)(rx_ring + next_rx * FRAME_SIZE);
		if (!(LOAD(&frame->tp_status) & TP_STATUS_USER))
			break;
		handle((uint8_t *)frame + frame->tp_mac, frame->tp_snaplen, frame->tp_sec, frame->tp_nsec);
		STORE(&frame->tp_status, TP_STATUS_KERNEL);
	}
	return n;
}

static unsigned receive_block(void)
{
	struct tpacket_block_desc *block = (void *)(rx_ring + next_rx * BLOCK_SIZE);
	if (!(LOAD(&block->hdr.bh1.block_status) & TP_STATUS_USER))
		return 0;
	const unsigned n = block->hdr.bh1.num_pkts;
	uint8_t *at = (uint8_t *)block + block->hdr.bh1.offset_to_first_pkt;
	for (unsigned i = 0; i < n; i++) {
		const struct tpacket3_hdr *frame = (void *)at;
		handle(at + frame->tp_mac, frame->tp_snaplen, frame->tp_sec, frame->tp_nsec);
		at += frame->tp_next_offset;
	}
	STORE(&block->hdr.bh1.block_status, TP_STATUS_KERNEL);
	next_rx = (next_rx + 1) % RX_BLOCKS;
	return n;
}

static void *work(void *unused)
{
	(void)unused;
	while (running()) {
		if (job.workload == TXPUSH) {
			transmit(NULL, job.len);
			continue;
		}
		unsigned n = v3 ? receive_block() : receive_frames();
		count(0, n);
		if (unsent)
			flush();
		if (!n)
			poll(&(struct pollfd){ .fd = fd, .events = POLLIN }, 1, POLL_MS);
	}
	return NULL;
}

int main(void)
{
	read_job();
	v3 = setting_is("BENCH_VARIANT", "v3");
	const bool receives = job.workload != TXPUSH;
	const bool sends = job.workload == TXPUSH || job.workload == L2FWD;
	MUST((fd = socket(AF_PACKET, SOCK_RAW, 0)) >= 0);
	set_option(SOL_PACKET, PACKET_VERSION, v3 ? TPACKET_V3 : TPACKET_V2);
	set_option(SOL_PACKET, PACKET_QDISC_BYPASS, 1);
	set_option(SOL_SOCKET, SO_SNDBUFFORCE, 8 << 20);

	const size_t rx_bytes = receives ? request_ring(PACKET_RX_RING, RX_BLOCKS) : 0;
	const size_t tx_bytes = sends ? request_ring(PACKET_TX_RING, TX_BLOCKS) : 0;
	rx_ring = mmap(NULL, rx_bytes + tx_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	MUST(rx_ring != MAP_FAILED);
	tx_ring = rx_ring + rx_bytes;
	for (unsigned frame = 0; sends && frame < TX_FRAMES; frame++)
		memcpy(tx_data(frame), job.packet, job.len);

	const struct sockaddr_ll address = {
		.sll_family = AF_PACKET,
		.sll_protocol = receives ? htons(ETH_P_ALL) : 0,
		.sll_ifindex = if_nametoindex(job.interface),
	};
	MUST(address.sll_ifindex && !bind(fd, (const void *)&address, sizeof(address)));
	if (job.workload == CAPTURE)
		capture_open();
	serve(work);
	return 0;
}
