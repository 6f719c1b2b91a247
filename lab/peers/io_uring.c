/*
 * A UDP socket under io_uring: one multishot receive into a ring of provided buffers, a registered
 * socket and ring, and task work that runs only when it is asked for. It needs Linux 6.1.
 */
#include "udp_socket.h"

#include <liburing.h>

/* Answers use their buffers for one batch, and the receive goes on in the others meanwhile. */
#define BUFFERS (4 * MAX_BATCH)
#define SOCKET_INDEX 0
#define BUFFER_GROUP 0

enum request { RECEIVE, SEND };

static int fd;
static bool is_connected;
static struct io_uring ring;
static struct io_uring_buf_ring *free_buffers;
static _Alignas(4096) uint8_t buffers[BUFFERS][BUFFER_SIZE];
/* Tells a multishot recvmsg how to lay out each buffer. */
static struct msghdr layout = { .msg_namelen = sizeof(struct sockaddr_in) };

static void provide(const uint16_t *ids, unsigned n)
{
	for (unsigned i = 0; i < n; i++)
		io_uring_buf_ring_add(free_buffers, buffers[ids[i]], BUFFER_SIZE, ids[i], BUFFERS - 1, i);
	io_uring_buf_ring_advance(free_buffers, n);
}

/* The thread that submits must be the one that makes the ring. */
static void open_ring(void)
{
	struct io_uring_params params = {
		.flags = IORING_SETUP_SINGLE_ISSUER | IORING_SETUP_DEFER_TASKRUN | IORING_SETUP_CQSIZE |
			 IORING_SETUP_SUBMIT_ALL,
		.cq_entries = 2 * BUFFERS,
	};
	MUST(!(errno = -io_uring_queue_init_params(2 * MAX_BATCH, &ring, &params)));
	MUST(io_uring_register_ring_fd(&ring) == 1);
	MUST(!(errno = -io_uring_register_files(&ring, &fd, 1)));

	MUST(free_buffers = aligned_alloc(4096, BUFFERS * sizeof(struct io_uring_buf)));
	io_uring_buf_ring_init(free_buffers);
	struct io_uring_buf_reg group = {
		.ring_addr = (uintptr_t)free_buffers, .ring_entries = BUFFERS, .bgid = BUFFER_GROUP
	};
	MUST(!(errno = -io_uring_register_buf_ring(&ring, &group, 0)));
	for (uint16_t id = 0; id < BUFFERS; id++)
		provide(&id, 1);
}

static void start_receiving(void)
{
	struct io_uring_sqe *sqe = io_uring_get_sqe(&ring);
	if (is_connected)
		io_uring_prep_recv_multishot(sqe, SOCKET_INDEX, NULL, 0, 0);
	else
		io_uring_prep_recvmsg_multishot(sqe, SOCKET_INDEX, &layout, 0);
	sqe->flags |= IOSQE_FIXED_FILE | IOSQE_BUFFER_SELECT;
	sqe->buf_group = BUFFER_GROUP;
	io_uring_sqe_set_data64(sqe, RECEIVE);
}

/* With MSG_DONTWAIT the send is over once it is submitted, so it needs no completion. */
static void answer(unsigned slot, uint8_t *buffer, int len)
{
	static struct iovec vectors[MAX_BATCH];
	static struct msghdr messages[MAX_BATCH];
	struct io_uring_sqe *sqe = io_uring_get_sqe(&ring);
	if (is_connected) {
		io_uring_prep_send(sqe, SOCKET_INDEX, buffer, len, MSG_DONTWAIT);
	} else {
		struct io_uring_recvmsg_out *query = io_uring_recvmsg_validate(buffer, len, &layout);
		MUST(query);
		vectors[slot] = (struct iovec){ io_uring_recvmsg_payload(query, &layout), query->payloadlen };
		messages[slot] = (struct msghdr){
			.msg_name = io_uring_recvmsg_name(query),
			.msg_namelen = query->namelen,
			.msg_iov = &vectors[slot],
			.msg_iovlen = 1,
		};
		io_uring_prep_sendmsg(sqe, SOCKET_INDEX, &messages[slot], MSG_DONTWAIT);
	}
	sqe->flags |= IOSQE_FIXED_FILE | IOSQE_CQE_SKIP_SUCCESS;
	io_uring_sqe_set_data64(sqe, SEND);
}

/* Handles up to a batch of completions, and gives the number of datagrams among them. */
static unsigned handle_batch(void)
{
	struct io_uring_cqe *cqe;
	uint16_t used[MAX_BATCH];
	unsigned head, seen = 0, n = 0;
	bool has_ended = false;
	io_uring_for_each_cqe(&ring, head, cqe) {
		if (seen == job.batch)
			break;
		seen++;
		if (cqe->res < 0) {
			errno = -cqe->res;
			MUST(errno == ENOBUFS || errno == EAGAIN);
		}
		if (cqe->user_data == RECEIVE && !(cqe->flags & IORING_CQE_F_MORE))
			has_ended = true;
		if (!(cqe->flags & IORING_CQE_F_BUFFER))
			continue;
		used[n] = cqe->flags >> IORING_CQE_BUFFER_SHIFT;
		if (job.workload == L2FWD)
			answer(n, buffers[used[n]], cqe->res);
		n++;
	}
	io_uring_cq_advance(&ring, seen);
	if (has_ended)
		start_receiving();
	/* One call sends the answers and fetches what has come meanwhile. */
	if (seen)
		MUST(io_uring_submit_and_get_events(&ring) >= 0);
	provide(used, n);
	return n;
}

static void *work(void *unused)
{
	struct __kernel_timespec timeout = { .tv_nsec = POLL_MS * 1000000 };
	struct io_uring_cqe *first;
	(void)unused;
	open_ring();
	start_receiving();
	while (running()) {
		const int status = io_uring_submit_and_wait_timeout(&ring, &first, 1, &timeout, NULL);
		MUST(status >= 0 || (errno = -status) == ETIME || errno == EINTR);
		unsigned since_empty = 0;
		while (io_uring_cq_ready(&ring) && running()) {
			const unsigned n = handle_batch();
			count(0, n);
			since_empty += n;
		}
		nap_if_busy(since_empty);
	}
	return NULL;
}

int main(void)
{
	read_job();
	MUST(job.workload == RXDROP || job.workload == L2FWD);
	is_connected = !setting_is("BENCH_VARIANT", "any-client");
	fd = open_udp_socket();
	serve(work);
	return 0;
}
