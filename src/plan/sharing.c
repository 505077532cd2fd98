#include "plan/sharing.h"

static void let_go(void *resource)
{
    Shared *shared = resource;
    if (--shared->holders)
        return;
    Shared **link = shared->chain;
    while (*link != shared)
        link = &(*link)->next;
    *link = shared->next;
    arena_destroy(shared->arena);
}

Shared *share(Arena *holder, Sharing *sharing, uint64_t key)
{
    Shared **chain = &sharing->chains[key % SHARING_CHAINS], *shared = *chain;
    while (shared && shared->key != key)
        shared = shared->next;
    if (!shared) {
        Arena *own = arena_create(sharing->arena);
        shared = *chain = arena_copy(own, &(Shared){own, .key = key, .chain = chain, .next = *chain}, sizeof *shared);
    }
    shared->holders++;
    arena_own(holder, let_go, shared);
    return shared;
}

uint64_t operand_key(const Plan *plan, const Operand *operand)
{
    const uint64_t contents = plan->buffers.items[operand->buffer].constant->fingerprint;
    return hash_bytes(&operand->access, sizeof operand->access, shape_hash(&operand->shape, contents));
}

bool operand_is_constant(const Plan *plan, const Operand *operand)
{
    return plan->buffers.items[operand->buffer].kind == BUFFER_CONSTANT;
}
