/* What may be done to a context's state between its runs. Each first waits for the work that is queued. */
#include "engine/context_state.h"

Status context_set_state(Context *context, int index, const Tensor *value, Error *err)
{
    TRY(context_wait(context, err));
    return state_set(context, index, value, err);
}

Status context_read_state(Arena *arena, Context *context, int index, const Tensor *inputs, Tensor *value, Error *err)
{
    TRY(context_wait(context, err));
    return state_read(arena, context, index, inputs, value, err);
}

/* A scatter overwrites, so the state is saved. One that is not set starts afresh anyway. */
Status context_rehearse(Arena *arena, Context *context, const Tensor *inputs, Error *err)
{
    const int count = context->engine->states.count;
    Tensor *saved = NEW_ARRAY(arena, Tensor, count);
    for (int i = 0; i < count; i++)
        if (context->states[i].now.is_set)
            TRY(context_read_state(arena, context, i, NULL, &saved[i], err));
    TRY(context_set_inputs(context, inputs, err));
    const Status status = context_launch(context, LAUNCH_GRAPH, err);
    for (int i = 0; i < count; i++)
        if (saved[i].type)
            TRY(state_set(context, i, &saved[i], err));
    TRY(status);
    return context_wait(context, err);
}

Status context_reset_state(Context *context, Error *err)
{
    const Status status = context_wait(context, err);
    state_reset(context);
    return status;
}

Status context_truncate_state(Context *context, int64_t length, Error *err)
{
    TRY(context_wait(context, err));
    return state_truncate(context, length, err);
}
