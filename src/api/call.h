/* The boundary between the library and its callers. */
#pragma once

#include "base/arena.h"
#include "base/error.h"

/* Every public call goes through this: it guards `work`, and lets `err` be null. */
Status public_call(Status (*work)(void *state, Error *err), void *state, Error *err);
/* And whatever may hold a device is destroyed by this. */
void public_destroy(Arena *arena);
