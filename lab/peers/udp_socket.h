/*
 * What the peers on a kernel UDP socket share: the socket, and when to nap. Their l2fwd is an echo.
 *
 * Variants: "gso" gives the kernel 64 datagrams in each message, to cut apart just before the driver.
 * "gro" also takes them from the kernel that way. "any-client" leaves the socket unconnected.
 */
#include "peer.h"

#include <arpa/inet.h>
#include <netinet/udp.h>
#include <sys/prctl.h>
#include <sys/socket.h>

#define HEADERS (14 + 20 + 8)
#define SEGMENTS 64
#define BUFFER_SIZE 2048

static uint64_t nap_nanos;

static inline int open_udp_socket(void)
{
	const int buffer = 4 << 20, on = 1, size = job.len - HEADERS;
	const uint16_t port = atoi(setting("BENCH_PORT"));
	struct sockaddr_in address = { .sin_family = AF_INET, .sin_port = htons(port) };
	const int fd = socket(AF_INET, SOCK_DGRAM, 0);
	MUST(fd >= 0);
	MUST(!setsockopt(fd, SOL_SOCKET, SO_RCVBUFFORCE, &buffer, sizeof(buffer)));
	MUST(!setsockopt(fd, SOL_SOCKET, SO_SNDBUFFORCE, &buffer, sizeof(buffer)));
	if (setting_is("BENCH_VARIANT", "gso") || setting_is("BENCH_VARIANT", "gro")) {
		MUST(size * SEGMENTS <= BUFFER_SIZE);
		MUST(!setsockopt(fd, SOL_UDP, UDP_SEGMENT, &size, sizeof(size)));
	}
	if (setting_is("BENCH_VARIANT", "gro"))
		MUST(!setsockopt(fd, SOL_UDP, UDP_GRO, &on, sizeof(on)));
	MUST(!bind(fd, (const void *)&address, sizeof(address)));
	if (!setting_is("BENCH_VARIANT", "any-client")) {
		MUST(inet_pton(AF_INET, setting("BENCH_STRANGER_IP"), &address.sin_addr) == 1);
		MUST(!connect(fd, (const void *)&address, sizeof(address)));
	}
	nap_nanos = 1000 * atol(setting("BENCH_NAP_MICROS"));
	/* The default slack would make each nap longer than xskit's. */
	MUST(!prctl(PR_SET_TIMERSLACK, 1));
	return fd;
}

/*
 * Call it when the socket is empty, with the datagrams taken since the last call. As xskit does, it
 * naps if at their rate a nap would gather at least two.
 */
static inline void nap_if_busy(unsigned datagrams)
{
	static uint64_t last_call;
	struct timespec time;
	clock_gettime(CLOCK_MONOTONIC, &time);
	const uint64_t now = time.tv_sec * 1000000000ull + time.tv_nsec;
	const bool is_busy = datagrams * nap_nanos >= 2 * (now - last_call);
	last_call = now;
	if (is_busy)
		nanosleep(&(struct timespec){ .tv_nsec = nap_nanos }, NULL);
}
