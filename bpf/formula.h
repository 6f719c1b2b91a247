// SPDX-License-Identifier: MIT OR Apache-2.0 OR GPL-2.0-only
//
// Arithmetic on a packet's bytes and length. src/filter/formula.rs says what each operation does.
#pragma once

#include "parse.h"

// It is 0 in no_formulas.bpf.c and copy.bpf.c.
#ifndef HAS_FORMULAS
#define HAS_FORMULAS 1
#endif

enum {
	ADD, SUBTRACT, MULTIPLY, DIVIDE, REMAINDER, AND, OR, XOR, SHIFT_LEFT, SHIFT_RIGHT,
	EQUAL, UNEQUAL, BELOW, AT_MOST, ABOVE, AT_LEAST,
};
enum { NUMBER, LENGTH, READ, READ_FURTHER, WITH, COMBINE };
enum { ETHERNET, NETWORK, TRANSPORT };

struct operation {
	__u32 kind;
	// The layer of a read, or an operator.
	__u32 which;
	// The offset of a read, or a constant.
	__u32 number;
	__u32 bytes;
};

static __always_inline int read_bytes(struct xdp_md *ctx, struct headers *found,
				      const struct operation *read)
{
	__u32 network = found->l3_offset, transport = found->l4_offset;
	__u32 *top = found->stack, further = *top;
	__u64 bytes = read->bytes;

	// Or the compiler would choose between the two places, by pointer arithmetic.
	barrier_var(network);
	barrier_var(transport);
	if (further > 0xffff || (read->which == TRANSPORT && !transport))
		return 0;
	__u32 start = read->which == TRANSPORT ? transport : read->which == NETWORK ? network : 0;

	// From 1 to 4, in a way that the verifier can follow.
	bytes = (bytes - 1) % sizeof(*top);
	barrier_var(bytes);
	bytes += 1;
	if (bpf_xdp_load_bytes(ctx, start + further + read->number, top, bytes))
		return 0;
	*top = bpf_ntohl(*top) >> (32 - 8 * bytes);
	return 1;
}

static __always_inline int apply(__u32 operator, __u32 *top, __u32 right)
{
	__u32 left = *top;

	switch (operator) {
	case ADD:
		*top = left + right;
		return 1;
	case SUBTRACT:
		*top = left - right;
		return 1;
	case MULTIPLY:
		*top = left * right;
		return 1;
	case DIVIDE:
	case REMAINDER:
		if (!right)
			return 0;
		*top = operator == DIVIDE ? left / right : left % right;
		return 1;
	case AND:
		*top = left & right;
		return 1;
	case OR:
		*top = left | right;
		return 1;
	case XOR:
		*top = left ^ right;
		return 1;
	case SHIFT_LEFT:
		*top = right < 32 ? left << right : 0;
		return 1;
	case SHIFT_RIGHT:
		*top = right < 32 ? left >> right : 0;
		return 1;
	case EQUAL:
		return left == right;
	case UNEQUAL:
		return left != right;
	case BELOW:
		return left < right;
	case AT_MOST:
		return left <= right;
	case ABOVE:
		return left > right;
	default:
		return left >= right;
	}
}

// Gives 0 if the formula is thereby false. The verifier takes no variable index, so the numbers move.
static __always_inline int operate(struct xdp_md *ctx, struct headers *found,
				   const struct operation *operation)
{
	__u32 *stack = found->stack, kind = operation->kind, right = operation->number;

	if (kind <= READ) {
#pragma unroll
		for (int at = STACK_DEPTH - 1; at > 0; at--)
			stack[at] = stack[at - 1];
		stack[0] = kind == NUMBER ? right : 0;
	} else if (kind == COMBINE) {
		right = stack[0];
#pragma unroll
		for (int at = 1; at < STACK_DEPTH; at++)
			stack[at - 1] = stack[at];
	}
	if (kind == LENGTH)
		stack[0] = bpf_xdp_get_buff_len(ctx);
	if (kind >= WITH)
		return apply(operation->which, stack, right);
	return kind < READ || read_bytes(ctx, found, operation);
}
