// SPDX-License-Identifier: MIT OR Apache-2.0 OR GPL-2.0-only
//
// Finds the first rule that a packet matches. src/filter/table.rs writes the tables.
//
// The rules are one list of tests, each of which names the next for when it holds and for when it
// does not. They only jump forward, so the walk ends.
#pragma once

#include "formula.h"

enum { MAX_STEPS = 1024, MAX_VERDICTS = 1024 };
// A position from this one on is no step, but this plus the number of a verdict.
enum { DECIDED = MAX_STEPS };
enum { NOTHING, SOURCE, DESTINATION, SOURCE_MAC, DESTINATION_MAC, SOURCE_PORT, DESTINATION_PORT };
enum { OPERATION = DESTINATION_PORT + 1 };

enum { ACTION_PASS, ACTION_SOCKET, ACTION_DROP, ACTION_REFLECT, ACTION_REDIRECT };
// What a program without formulas leaves in `stack[0]` when it meets one.
enum { FORMULA_SKIPPED = 1 };

struct settings {
	// Which of the two tables is in use.
	__u32 generation;
	__u32 sockets_per_queue;
	// 0 and 1. A compiled program points its lookups here, and so needs no key on its stack.
	__u32 keys[2];
	// Those of hints.bpf.c that need no driver, if they are to be written.
	__u32 hints;
};

// A map and not globals: libbpf probes once for globals, and if descriptors are short just then, it
// goes without them for the rest of the process.
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, struct settings);
} settings SEC(".maps");

// One cache line.
struct step {
	__u64 summary_mask, summary;
	__u16 source_port_first, source_port_span, destination_port_first, destination_port_span;
	__u16 if_true, if_false;
	__u16 subject;
	// If so, the subject is looked up in the set `value.words[0]`, or for IPv6 in the one after.
	__u16 in_set;
	union address mask;
	union {
		union address value;
		struct operation operation;
	};
};

struct verdict {
	__u32 action;
	// The interface of a redirect, or the slot of a socket plus one.
	__u32 argument;
};

struct table {
	struct step steps[MAX_STEPS];
	struct verdict verdicts[MAX_VERDICTS];
	__u32 start;
	// For `RunningFilter`, which reads the maps from another process.
	__u32 verdicts_used;
};

// One is in use while the other is written.
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 2);
	__type(key, __u32);
	__type(value, struct table);
} tables SEC(".maps");

struct member {
	__u32 bits, set;
	union address address;
};

// The sets of both tables. It takes memory only for what is in it. The loader sets the size.
struct {
	__uint(type, BPF_MAP_TYPE_LPM_TRIE);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, 1);
	__type(key, struct member);
	__type(value, __u8);
} sets SEC(".maps");

// `position` is the table's number times MAX_STEPS, plus the step's.
__noinline int subject_holds(struct PACKET_CONTEXT *ctx, struct headers *found, __u32 position)
{
	__u32 generation = position / MAX_STEPS;
	const struct table *table = bpf_map_lookup_elem(&tables, &generation);

	if (!found || !table)
		return 0;
	const struct step *step = &table->steps[position % MAX_STEPS];
	__u32 words[4] = {};
	// Read in each branch, since pointers into `found` must not be merged.
#define TAKE(field)                                                                                \
	_Pragma("unroll") for (int at = 0; at < 4; at++) {                                         \
		words[at] = found->field.words[at];                                                \
		barrier_var(words[at]);                                                            \
	}
	if (step->subject == SOURCE) {
		TAKE(source)
	} else if (step->subject == DESTINATION) {
		TAKE(destination)
	} else if (step->subject == SOURCE_MAC) {
		TAKE(source_mac)
	} else if (step->subject == DESTINATION_MAC) {
		TAKE(destination_mac)
	} else if (step->subject == OPERATION) {
#if HAS_FORMULAS
		return operate(ctx, found, &step->operation);
#else
		// The verifier checks every argument, and callers would not pass one that is unused.
		barrier_var(ctx);
		found->stack[0] = FORMULA_SKIPPED;
		return 0;
#endif
	}
#undef TAKE
	if (!step->in_set) {
		__u32 differing = 0;

#pragma unroll
		for (int at = 0; at < 4; at++)
			differing |= (words[at] & step->mask.words[at]) ^ step->value.words[at];
		return !differing;
	}
	__u32 set = step->value.words[0];

	if (step->subject >= SOURCE_PORT) {
		__u32 from = found->source_port, to = found->destination_port;

		// Or the compiler would choose between the two places, by pointer arithmetic.
		barrier_var(from);
		barrier_var(to);
		words[0] = bpf_htonl((step->subject == SOURCE_PORT ? from : to) << 16);
	} else if (found->flags & FOUND_IPV6_ADDRESSES) {
		set += 1;
	}
	// Written just once: without CAP_PERFMON, Linux 6.1 refuses to change part of a stack slot.
	struct member key = { 8 * (sizeof(set) + sizeof(words)), set,
			      { .words = { words[0], words[1], words[2], words[3] } } };

	// A pointer may only be branched on, not turned into a number.
	if (!bpf_map_lookup_elem(&sets, &key))
		return 0;
	barrier();
	return 1;
}

static __always_inline __u32 take_step(struct PACKET_CONTEXT *ctx, struct headers *found,
				       const struct table *table, __u32 generation, __u32 at)
{
	// Old kernels lose the range of `at`, and must see it masked.
	barrier_var(at);
	at %= MAX_STEPS;
	const struct step *step = &table->steps[at];
	__u16 past_destination = found->destination_port - step->destination_port_first;
	__u16 past_source = found->source_port - step->source_port_first;

	if ((found->summary & step->summary_mask) != step->summary ||
	    past_destination > step->destination_port_span || past_source > step->source_port_span)
		return step->if_false;
	if (step->subject != NOTHING && !subject_holds(ctx, found, generation * MAX_STEPS + at))
		return step->if_false;
	return step->if_true;
}

// Without CAP_PERFMON the verifier takes no loop. Repeating in three levels keeps the program small.
#define ADVANCE(next)                                                                              \
	at = next;                                                                                 \
	if (at >= DECIDED)                                                                         \
		return at;
#define ADVANCE_8_TIMES(next)                                                                      \
	ADVANCE(next) ADVANCE(next) ADVANCE(next) ADVANCE(next)                                    \
	ADVANCE(next) ADVANCE(next) ADVANCE(next) ADVANCE(next)

__noinline int take_8_steps(struct PACKET_CONTEXT *ctx, struct headers *found, __u32 generation, __u32 at)
{
	__u32 key = generation;
	const struct table *table = bpf_map_lookup_elem(&tables, &key);

	if (!found || !table)
		return DECIDED;
	ADVANCE_8_TIMES(take_step(ctx, found, table, generation, at))
	return at;
}

__noinline int take_128_steps(struct PACKET_CONTEXT *ctx, struct headers *found, __u32 generation, __u32 at)
{
	ADVANCE_8_TIMES(take_8_steps(ctx, found, generation, at))
	ADVANCE_8_TIMES(take_8_steps(ctx, found, generation, at))
	return at;
}

static __always_inline __u32 walk(struct PACKET_CONTEXT *ctx, struct headers *found, __u32 generation, __u32 at)
{
	// Most filters are done after these.
	ADVANCE(take_8_steps(ctx, found, generation, at))
	ADVANCE_8_TIMES(take_128_steps(ctx, found, generation, at))
	return at;
}
