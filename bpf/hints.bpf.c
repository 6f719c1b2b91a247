// SPDX-License-Identifier: MIT OR Apache-2.0 OR GPL-2.0-only
//
// Steers as xskit.bpf.c does, and puts hints before each packet that goes to a socket. It is an object
// of its own because libbpf needs the kernel's BTF for any object that names a kernel function.

#include "hints.h"

// A program for each set of the driver's hints, since a kernel refuses a call to a function it lacks.
HINTS_PROGRAM(0)
HINTS_PROGRAM(1)
HINTS_PROGRAM(2)
HINTS_PROGRAM(3)
HINTS_PROGRAM(4)
HINTS_PROGRAM(5)
HINTS_PROGRAM(6)
HINTS_PROGRAM(7)

char LICENSE[] SEC("license") = "Dual MIT/GPL";
