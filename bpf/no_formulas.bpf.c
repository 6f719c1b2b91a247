// SPDX-License-Identifier: MIT OR Apache-2.0 OR GPL-2.0-only
//
// The general programs for a kernel before Linux 5.18, which lacks the two helpers that formulas
// call. Such a kernel has no hints from the driver either, so one program with hints is enough.
//
// The compiler has to leave the calls out. A `const volatile` that the loader sets would not do:
// without CAP_PERFMON the verifier also follows a branch that is never taken, to guard against
// Spectre, and refuses the unknown helper that it finds there.

#define HAS_FORMULAS 0

#include "hints.h"
#include "xskit.bpf.c"

HINTS_PROGRAM(0)
