/* A UDP socket with sendmmsg and recvmmsg. */
#include "udp_socket.h"

static int fd;
static uint8_t payloads[MAX_BATCH][BUFFER_SIZE];
static struct iovec vectors[MAX_BATCH];
static struct mmsghdr messages[MAX_BATCH];
static struct sockaddr_in clients[MAX_BATCH];

static void send_messages(unsigned n)
{
	MUST(sendmmsg(fd, messages, n, 0) >= 0 || errno == ENOBUFS);
}

static void txpush(void)
{
	const unsigned segments = setting_is("BENCH_VARIANT", "gso") ? SEGMENTS : 1;
	MUST(job.batch >= segments);
	for (unsigned i = 0; i < job.batch; i++)
		vectors[i].iov_len = segments * (job.len - HEADERS);
	while (running())
		send_messages(job.batch / segments);
}

static void receive(void)
{
	const bool has_gro = setting_is("BENCH_VARIANT", "gro");
	unsigned since_empty = 0;
	while (running()) {
		const int n = recvmmsg(fd, messages, job.batch, MSG_WAITFORONE, NULL);
		if (n < 0) {
			MUST(errno == EAGAIN);
			continue;
		}
		unsigned bytes = 0;
		for (int i = 0; i < n; i++) {
			vectors[i].iov_len = messages[i].msg_len;
			bytes += messages[i].msg_len;
		}
		if (job.workload == L2FWD)
			send_messages(n);
		for (int i = 0; i < n; i++)
			vectors[i].iov_len = BUFFER_SIZE;
		/* With GRO a message holds many datagrams. All those of a run have the same length. */
		const unsigned datagrams = has_gro ? bytes / (job.len - HEADERS) : (unsigned)n;
		count(0, datagrams);
		since_empty += datagrams;
		if ((unsigned)n < job.batch) {
			nap_if_busy(since_empty);
			since_empty = 0;
		}
	}
}

static void *work(void *unused)
{
	(void)unused;
	for (unsigned i = 0; i < job.batch; i++) {
		vectors[i] = (struct iovec){ payloads[i], BUFFER_SIZE };
		messages[i].msg_hdr = (struct msghdr){ .msg_iov = &vectors[i], .msg_iovlen = 1 };
		if (setting_is("BENCH_VARIANT", "any-client")) {
			messages[i].msg_hdr.msg_name = &clients[i];
			messages[i].msg_hdr.msg_namelen = sizeof(clients[i]);
		}
	}
	if (job.workload == TXPUSH)
		txpush();
	else
		receive();
	return NULL;
}

int main(void)
{
	const struct timeval timeout = { .tv_usec = POLL_MS * 1000 };
	read_job();
	fd = open_udp_socket();
	MUST(!setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof(timeout)));
	serve(work);
	return 0;
}
