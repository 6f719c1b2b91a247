/* What the C peers share: the protocol of lab/benches/compare/contestant.rs, and a pcap writer. */
#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define MAX_QUEUES 16
#define MAX_BATCH 256
#define POLL_MS 10
#define CAPTURE_LIMIT (64 << 20)
#define PCAP_HEADER 24

enum workload { RXDROP, TXPUSH, L2FWD, CAPTURE };

static struct {
	enum workload workload;
	const char *interface;
	unsigned queues, batch, workers, cores[MAX_QUEUES], len;
	uint8_t packet[2048];
} job;

static struct {
	_Alignas(128) atomic_ulong packets;
} tallies[MAX_QUEUES];

static atomic_bool stopping;

#define MUST(condition) \
	do { \
		if (!(condition)) { \
			perror(#condition); \
			exit(1); \
		} \
	} while (0)

static inline const char *setting(const char *name)
{
	const char *value = getenv(name);
	if (!value) {
		fprintf(stderr, "%s is not set; run this through scripts/bench\n", name);
		exit(1);
	}
	return value;
}

static inline bool setting_is(const char *name, const char *value)
{
	return !strcmp(setting(name), value);
}

static inline void read_job(void)
{
	job.workload = setting_is("BENCH_WORKLOAD", "rxdrop")	? RXDROP
		       : setting_is("BENCH_WORKLOAD", "txpush") ? TXPUSH
		       : setting_is("BENCH_WORKLOAD", "l2fwd")	? L2FWD
								: CAPTURE;
	job.interface = setting("BENCH_INTERFACE");
	job.queues = atoi(setting("BENCH_QUEUES"));
	job.batch = atoi(setting("BENCH_BATCH"));
	MUST(job.queues <= MAX_QUEUES && job.batch <= MAX_BATCH);
	for (char *cores = (char *)setting("BENCH_CORES"); *cores && job.workers < job.queues;)
		job.cores[job.workers++] = strtoul(cores, &cores, 10);
	FILE *file = fopen(setting("BENCH_PACKET"), "r");
	MUST(file);
	job.len = fread(job.packet, 1, sizeof(job.packet), file);
	fclose(file);
}

static inline bool running(void)
{
	return !atomic_load_explicit(&stopping, memory_order_relaxed);
}

/* Each worker has its own tally, so this needs no locked instruction. */
static inline void count(unsigned worker, unsigned packets)
{
	atomic_ulong *tally = &tallies[worker].packets;
	unsigned long before = atomic_load_explicit(tally, memory_order_relaxed);
	atomic_store_explicit(tally, before + packets, memory_order_relaxed);
}

static inline void pin(pthread_t thread, unsigned core)
{
	cpu_set_t cores;
	CPU_ZERO(&cores);
	CPU_SET(core, &cores);
	MUST(!(errno = pthread_setaffinity_np(thread, sizeof(cores), &cores)));
}

/* Runs `work` on each core with its worker's number, and answers the harness until it hangs up. */
static inline void serve(void *(*work)(void *))
{
	pthread_t threads[MAX_QUEUES];
	for (uintptr_t worker = 0; worker < job.workers; worker++) {
		MUST(!(errno = pthread_create(&threads[worker], NULL, work, (void *)worker)));
		pin(threads[worker], job.cores[worker]);
	}
	pin(pthread_self(), atoi(setting("BENCH_SPARE_CORE")));
	for (char line[64]; fgets(line, sizeof(line), stdin);) {
		unsigned long packets = 0;
		for (unsigned worker = 0; worker < job.workers; worker++)
			packets += tallies[worker].packets;
		printf("RX-packets: %lu\n", packets);
		fflush(stdout);
	}
	stopping = true;
	for (unsigned worker = 0; worker < job.workers; worker++)
		pthread_join(threads[worker], NULL);
}

static inline void swap_macs(uint8_t *packet)
{
	uint8_t destination[6];
	memcpy(destination, packet, 6);
	memcpy(packet, packet + 6, 6);
	memcpy(packet + 6, destination, 6);
}

static FILE *capture_file;
static size_t capture_bytes;

static inline void capture_open(void)
{
	static char buffer[1 << 20];
	/* Nanosecond timestamps, version 2.4, Ethernet. */
	const struct {
		uint32_t magic;
		uint16_t version[2];
		uint32_t unused[2], snap_len, link_type;
	} header = { 0xa1b23c4d, { 2, 4 }, { 0 }, 65535, 1 };
	MUST(capture_file = fopen(setting("BENCH_CAPTURE"), "w"));
	setvbuf(capture_file, buffer, _IOFBF, sizeof(buffer));
	MUST(fwrite(&header, PCAP_HEADER, 1, capture_file));
}

/* The file starts again at its limit. */
static inline void capture(const void *packet, uint32_t len, uint32_t seconds, uint32_t nanos)
{
	const uint32_t record[4] = { seconds, nanos, len, len };
	if ((capture_bytes += sizeof(record) + len) > CAPTURE_LIMIT) {
		MUST(!fseek(capture_file, PCAP_HEADER, SEEK_SET));
		MUST(!ftruncate(fileno(capture_file), PCAP_HEADER));
		capture_bytes = sizeof(record) + len;
	}
	MUST(fwrite_unlocked(record, sizeof(record), 1, capture_file));
	MUST(fwrite_unlocked(packet, len, 1, capture_file));
}
