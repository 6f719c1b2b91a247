// SPDX-License-Identifier: MIT OR Apache-2.0 OR GPL-2.0-only
//
// A dispatcher by version VERSION of libxdp's protocol, which fixes the names, the layout of the settings
// and the numbers here. Each member of the chain replaces one of the functions progN.
#pragma once

#include "kernel.h"

enum { PLACES = 10, EMPTY_PLACE = 31 };

// src/program/attach/dispatcher.rs writes it.
static const volatile struct {
	__u8 magic, version, members, has_frags;
	// For each member, a bit for each of its answers after which the next one runs.
	__u32 goes_on[PLACES];
	__u32 priorities[PLACES], flags[PLACES];
#if VERSION >= 3
	__u8 is_device_bound;
#endif
} chain = {};

#define FOR_EACH_PLACE(step)                                                                       \
	step(0) step(1) step(2) step(3) step(4) step(5) step(6) step(7) step(8) step(9)

// The barriers keep the compiler from dropping the argument, and from foreseeing the answer.
#define DEFINE(place)                                                                              \
	__noinline int prog##place(struct xdp_md *ctx)                                             \
	{                                                                                          \
		int answer = EMPTY_PLACE;                                                          \
                                                                                                   \
		barrier_var(ctx);                                                                  \
		barrier_var(answer);                                                               \
		return answer;                                                                     \
	}
FOR_EACH_PLACE(DEFINE)

#define CALL(place)                                                                                \
	if (place < chain.members) {                                                               \
		int answer = prog##place(ctx);                                                     \
                                                                                                   \
		if (!(chain.goes_on[place] >> (answer & 31) & 1))                                  \
			return answer;                                                             \
	}

SEC("xdp")
int xdp_dispatcher(struct xdp_md *ctx)
{
	FOR_EACH_PLACE(CALL)
	return XDP_PASS;
}

__uint(dispatcher_version, VERSION) SEC("xdp_metadata");
char LICENSE[] SEC("license") = "Dual MIT/GPL";
