#include "plan/sharing.h"

static void let_go(void *resource)
{
    Shared *shared = resource;
    if (--shared->holders)
        return;
    arena_destroy(shared->arena);
    *shared = (Shared){0};
}

Shared *share(Arena *holder, Sharing *sharing, uint64_t key)
{
    Shared *shared = table_get(&sharing->by_key, &key, sizeof key);
    if (!shared)
        table_set(sharing->arena, &sharing->by_key, &key, sizeof key, shared = NEW(sharing->arena, Shared));
    if (!shared->arena)
        shared->arena = arena_create(NULL);
    arena_own(holder, let_go, shared);
    shared->holders++;
    return shared;
}

uint64_t operand_key(const Plan *plan, const Operand *operand)
{
    const uint64_t contents = plan->buffers.items[operand->buffer].constant->fingerprint;
    return hash_bytes(&operand->access, sizeof operand->access,
                      hash_bytes(&operand->shape, sizeof operand->shape, contents));
}

bool operand_is_constant(const Plan *plan, const Operand *operand)
{
    return plan->buffers.items[operand->buffer].kind == BUFFER_CONSTANT;
}
