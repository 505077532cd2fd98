/* Route expressions, and the routes that each kind of search tries. They follow TensorRT's, as docs/tuning.md says. */
#pragma once

#include "plan/knobs.h"

/* A knob, and the values that it may take: one if it is pinned. */
typedef struct Term {
    Knob knob;
    bool varies;
    int count;
    uint8_t values[MOST_VALUES];
} Term;

typedef VEC(Term) Expression;
typedef VEC(Route) Routes;
typedef enum SearchKind { FAST_SEARCH, FULL_SEARCH, MIXED_SEARCH, SITE_SEARCH } SearchKind;

/* Reads "-knob=value -knob=[a|b] ...". Fails with KILN_BAD_USAGE. */
Status expression_parse(Arena *arena, const char *text, Expression *expression, Error *err);
const char *expression_text(Arena *arena, const Expression *expression);
/* The expression's knobs alone, in its order, and then the route's pins. */
const char *expression_route_text(Arena *arena, const Expression *expression, const Route *route);

/* `base` with the pinned values, and each varying knob at its default. */
Route default_route(const Expression *expression, Route base);
/* The default route, and then each other value alone, from the last knob to the first. */
Routes one_at_a_time(Arena *arena, const Expression *expression, Route base);
/* Every combination of the terms that are chosen, or of all if that is null. The last changes fastest. */
Status all_combinations(Arena *arena, const Expression *expression, const bool *is_chosen, Route base, Routes *routes,
                        Error *err);
