/* The segments that an engine has planned. They never change, so all its contexts share them. It keeps those that were
 * asked for last, and each lives for as long as it or any context holds it. No lock is held while planning. */
#pragma once

#include "ops/lower.h"
#include "plan/plan.h"

typedef struct PlannedSegment {
    Arena *arena;
    _Atomic int holders;
    const Schedule *schedule;
    const Graph *graph;
    const Node *first;
    uint64_t signature; /* of what the lowering saw */
    Segment segment;
    Plan *plan; /* null if there is nothing to compute */
} PlannedSegment;

enum { MOST_KEPT_PLANS = 128 };

typedef struct PlanCache {
    pthread_mutex_t lock;
    PlannedSegment *kept[MOST_KEPT_PLANS]; /* the last used comes first */
    int count;
    Arena *arena;
    Table schedules;
} PlanCache;

void plan_cache_open(Arena *arena, PlanCache *cache);
void plan_cache_clear(PlanCache *cache);

/* These two give a segment that lasts as long as `holder`. The first gives null if it keeps none for that start. */
const PlannedSegment *plan_cache_find(Arena *holder, PlanCache *cache, const SegmentStart *start);
PlannedSegment *planned_segment_create(Arena *holder, const SegmentStart *start);
/* Once its segment and plan are filled in. */
void plan_cache_add(PlanCache *cache, PlannedSegment *planned, const SegmentStart *start);

bool planned_segment_suits(const PlannedSegment *planned, const SegmentStart *start);

/* For a set of optional inputs. Each set has one, since plans are told apart by their schedule. */
Status plan_cache_schedule(PlanCache *cache, const Model *model, const Values *given, const Schedule **schedule,
                           Error *err);
