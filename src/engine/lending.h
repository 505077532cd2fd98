/* The memory that a caller lends for a call's inputs and outputs. */
#pragma once

#include "engine/context_state.h"

/* Whether kernels can work at that address, with no copy. */
bool is_usable_in_place(const Context *context, const void *address);
/* Where a plan's output goes: straight to the caller if it is one of the model's, or else into the pool. */
Status place_plan_output(Context *context, const Stage *stage, int port, Allocation **allocation, Error *err);
/* Copies the outputs that were not written where the caller wants them. */
Status deliver_outputs(Context *context, Error *err);
