#include "plan/sharing.h"

/* The link that leads to it, or the null one that ends its chain. */
static Shared **find_link(Sharing *sharing, uint64_t key)
{
    Shared **link = &sharing->chains[key % SHARING_CHAINS];
    while (*link && (*link)->key != key)
        link = &(*link)->next;
    return link;
}

static void let_go(void *resource)
{
    Shared *shared = resource;
    Sharing *sharing = shared->sharing;
    pthread_mutex_lock(&sharing->lock);
    const bool is_last = !--shared->holders;
    if (is_last)
        *find_link(sharing, shared->key) = shared->next;
    pthread_mutex_unlock(&sharing->lock);
    if (is_last)
        arena_destroy(shared->arena);
}

typedef struct Taking {
    Sharing *sharing;
    uint64_t key;
    Arena *new_arena;
    Shared *shared;
} Taking;

static Status take(void *state, Error *err)
{
    (void)err;
    Taking *taking = state;
    Shared **link = find_link(taking->sharing, taking->key);
    if (!*link) {
        Arena *own = taking->new_arena = arena_create(NULL);
        *link = arena_copy(own, &(Shared){own, NULL, PTHREAD_MUTEX_INITIALIZER, taking->sharing, taking->key},
                           sizeof(Shared));
    }
    taking->shared = *link;
    taking->shared->holders++;
    return KILN_OK;
}

Shared *share(Arena *holder, Sharing *sharing, uint64_t key)
{
    Taking taking = {sharing, key};
    Error err;
    const Status status = guarded_under(&sharing->lock, take, &taking, &err);
    if (status != KILN_OK) {
        arena_destroy(taking.new_arena);
        raise_error(status, "%s", err.message);
    }
    arena_own(holder, let_go, taking.shared);
    return taking.shared;
}

static void end_filling(void *shared)
{
    pthread_mutex_unlock(&((Shared *)shared)->filling);
}

Arena *begin_filling(Arena *holder, Shared *shared)
{
    if (shared->contents)
        return NULL;
    Arena *scratch = arena_create(holder);
    pthread_mutex_lock(&shared->filling);
    arena_own(scratch, end_filling, shared);
    if (!shared->contents)
        return scratch;
    arena_destroy(scratch);
    return NULL;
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
