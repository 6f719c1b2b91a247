/*
 * A connected UDP socket with sendmmsg and recvmmsg. Its l2fwd is an echo. The variant "gso" gives
 * the kernel 64 datagrams in each message, to cut apart just before the driver.
 */
#include "peer.h"

#include <arpa/inet.h>
#include <netinet/udp.h>
#include <sys/socket.h>

#define HEADERS (14 + 20 + 8)
#define DISCARD_PORT 9
#define SEGMENTS 64

static int fd;
static unsigned segments = 1;

static void *work(void *unused)
{
	static uint8_t payloads[MAX_BATCH][2048];
	static struct iovec vectors[MAX_BATCH];
	static struct mmsghdr messages[MAX_BATCH];
	(void)unused;
	/* Every datagram of a run has the same length. */
	for (unsigned i = 0; i < job.batch; i++) {
		vectors[i] = (struct iovec){ payloads[i], segments * (job.len - HEADERS) };
		messages[i].msg_hdr = (struct msghdr){ .msg_iov = &vectors[i], .msg_iovlen = 1 };
	}
	while (running()) {
		int n = job.batch;
		if (job.workload != TXPUSH) {
			if ((n = recvmmsg(fd, messages, job.batch, MSG_WAITFORONE, NULL)) < 0) {
				MUST(errno == EAGAIN);
				continue;
			}
			count(0, n);
		}
		if (job.workload != RXDROP)
			MUST(sendmmsg(fd, messages, n, 0) >= 0 || errno == ENOBUFS);
	}
	return NULL;
}

int main(void)
{
	const int buffer = 4 << 20;
	const struct timeval timeout = { .tv_usec = POLL_MS * 1000 };
	struct sockaddr_in address = { .sin_family = AF_INET, .sin_port = htons(DISCARD_PORT) };
	read_job();
	MUST((fd = socket(AF_INET, SOCK_DGRAM, 0)) >= 0);
	MUST(!setsockopt(fd, SOL_SOCKET, SO_RCVBUFFORCE, &buffer, sizeof(buffer)));
	MUST(!setsockopt(fd, SOL_SOCKET, SO_SNDBUFFORCE, &buffer, sizeof(buffer)));
	MUST(!setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof(timeout)));
	if (setting_is("BENCH_VARIANT", "gso")) {
		const int size = job.len - HEADERS;
		segments = SEGMENTS;
		job.batch /= SEGMENTS;
		MUST(job.batch && size * SEGMENTS <= 2048);
		MUST(!setsockopt(fd, SOL_UDP, UDP_SEGMENT, &size, sizeof(size)));
	}
	MUST(!bind(fd, (const void *)&address, sizeof(address)));
	MUST(inet_pton(AF_INET, setting("BENCH_STRANGER_IP"), &address.sin_addr) == 1);
	MUST(!connect(fd, (const void *)&address, sizeof(address)));
	serve(work);
	return 0;
}
