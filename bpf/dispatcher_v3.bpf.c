// SPDX-License-Identifier: MIT OR Apache-2.0 OR GPL-2.0-only
//
// The dispatcher by version 3 of libxdp's protocol.

#define VERSION 3
#include "dispatcher.h"
