// SPDX-License-Identifier: MIT OR Apache-2.0 OR GPL-2.0-only
//
// The dispatcher by version 2 of libxdp's protocol.

#define VERSION 2
#include "dispatcher.h"
