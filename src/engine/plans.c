#include "engine/plans.h"

#include <string.h>

/* ---- One segment ---- */

static uint64_t tensor_signature(const Tensor *tensor, uint64_t seed)
{
    seed = shape_hash(&tensor->shape, hash_number(tensor->type << 1 | !tensor->data, seed));
    return tensor->data ? hash_bytes(tensor->data, tensor_bytes(tensor), seed) : seed;
}

static uint64_t signature_of(const Segment *segment, const SegmentStart *start)
{
    uint64_t signature = start->carry_count;
    for (int i = 0; i < start->answer_count; i++)
        signature = tensor_signature(&start->answers[i], signature);
    for (int i = 0; i < segment->consulted.count; i++)
        signature = tensor_signature(&start->registers[segment->consulted.items[i]], signature);
    return signature;
}

bool planned_segment_suits(const PlannedSegment *planned, const SegmentStart *start)
{
    return planned->schedule == start->schedule && planned->graph == start->graph && planned->first == start->first &&
           planned->signature == signature_of(&planned->segment, start);
}

static void let_go(void *resource)
{
    PlannedSegment *planned = resource;
    if (!--planned->holders)
        arena_destroy(planned->arena);
}

static Status allocate_planned(void *state, Error *err)
{
    (void)err;
    PlannedSegment **planned = state;
    *planned = arena_copy((*planned)->arena, *planned, sizeof **planned);
    return KILN_OK;
}

/* Its arena has no parent, since any thread may be the last to let go. */
PlannedSegment *planned_segment_create(Arena *holder, const SegmentStart *start)
{
    PlannedSegment *planned = &(PlannedSegment){arena_create(NULL), 1, start->schedule, start->graph, start->first};
    Error err;
    const Status status = guarded(allocate_planned, (void *)&planned, &err);
    if (status != KILN_OK) {
        arena_destroy(planned->arena);
        raise_error(status, "%s", err.message);
    }
    arena_own(holder, let_go, planned);
    return planned;
}

/* ---- The cache ---- */

static void let_all_go(void *state)
{
    PlanCache *cache = state;
    while (cache->count)
        let_go(cache->kept[--cache->count]);
}

void plan_cache_open(Arena *arena, PlanCache *cache)
{
    *cache = (PlanCache){PTHREAD_MUTEX_INITIALIZER, .arena = arena_create(arena)};
    arena_own(arena, let_all_go, cache);
}

void plan_cache_clear(PlanCache *cache)
{
    pthread_mutex_lock(&cache->lock);
    let_all_go(cache);
    pthread_mutex_unlock(&cache->lock);
}

/* Those before `index` move back, over the one that is there. */
static void put_first(PlanCache *cache, PlannedSegment *planned, int index)
{
    memmove((void *)(cache->kept + 1), (void *)cache->kept, index * sizeof(PlannedSegment *));
    cache->kept[0] = planned;
}

const PlannedSegment *plan_cache_find(Arena *holder, PlanCache *cache, const SegmentStart *start)
{
    PlannedSegment *found = NULL;
    pthread_mutex_lock(&cache->lock);
    for (int i = 0; i < cache->count; i++) {
        if (planned_segment_suits(cache->kept[i], start)) {
            found = cache->kept[i];
            found->holders++;
            put_first(cache, found, i);
            break;
        }
    }
    pthread_mutex_unlock(&cache->lock);
    if (found)
        arena_own(holder, let_go, found);
    return found;
}

void plan_cache_add(PlanCache *cache, PlannedSegment *planned, const SegmentStart *start)
{
    planned->signature = signature_of(&planned->segment, start);
    planned->holders++;
    pthread_mutex_lock(&cache->lock);
    PlannedSegment *oldest = cache->count == MOST_KEPT_PLANS ? cache->kept[--cache->count] : NULL;
    put_first(cache, planned, cache->count++);
    pthread_mutex_unlock(&cache->lock);
    if (oldest)
        let_go(oldest);
}

/* ---- Schedules ---- */

typedef struct Scheduling {
    PlanCache *cache;
    const Model *model;
    const Values *given;
    const Schedule **schedule;
} Scheduling;

static Status find_schedule(void *state, Error *err)
{
    (void)err;
    const Scheduling *job = state;
    PlanCache *cache = job->cache;
    const size_t key_bytes = job->given->count * sizeof(Value *);
    *job->schedule = table_get(&cache->schedules, job->given->items, key_bytes);
    if (*job->schedule)
        return KILN_OK;
    *job->schedule = schedule_create(cache->arena, job->model, job->given);
    table_set(cache->arena, &cache->schedules, job->given->items, key_bytes, (void *)*job->schedule);
    return KILN_OK;
}

Status plan_cache_schedule(PlanCache *cache, const Model *model, const Values *given, const Schedule **schedule,
                           Error *err)
{
    return guarded_under(&cache->lock, find_schedule, &(Scheduling){cache, model, given, schedule}, err);
}
