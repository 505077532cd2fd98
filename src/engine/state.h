/* The state that a context keeps between runs. A run writes beside it: past its end, or into a second buffer. So the
 * run counts only once it is committed, and the last one can be undone. Only a scatter overwrites. */
#pragma once

#include "engine/pool.h"
#include "ops/lower.h"

typedef struct Context Context;

typedef struct StateVersion {
    Allocation *memory; /* one of the two buffers */
    Shape shape;
    bool is_set;       /* otherwise each run starts from zeros, in a shape that suits its inputs */
    bool is_unbounded; /* it came as an input, so the next run may take it past its capacity */
} StateVersion;

typedef struct KeptState {
    Allocation buffers[2];
    StateVersion now, before; /* the second is from before the last run */
} KeptState;

void state_open(Arena *arena, Context *context);
/* Puts each state in its register. `inputs` are the run's; one that is state replaces it, unless it has no type. */
Status state_take(Context *context, const Tensor *inputs, Error *err);
/* Fails if a segment would give some state a shape that it cannot have. */
Status state_check_results(const Context *context, const Segment *segment, Error *err);
/* After a walk: the outputs become the state, all or none. */
Status state_commit(Context *context, Error *err);
void state_undo(Context *context);
/* These are for when nothing is queued. A state that is not set reads as a run on `inputs` would start it. */
Status state_set(Context *context, int index, const Tensor *value, Error *err);
Status state_read(Arena *arena, const Context *context, int index, const Tensor *inputs, Tensor *value, Error *err);
void state_reset(Context *context);
Status state_truncate(Context *context, int64_t length, Error *err);
