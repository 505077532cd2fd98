#include "api/call.h"

#include "base/json.h"
#include "cuda/cuda.h"

Status public_call(Status (*work)(void *state, Error *err), void *state, Error *err)
{
    Error unheard;
    const Status status = guarded(work, state, err ? err : &unheard);
    json_take_starvation();
    cuda_restore_context();
    return status;
}

void public_destroy(Arena *arena)
{
    arena_destroy(arena);
    cuda_restore_context();
}
