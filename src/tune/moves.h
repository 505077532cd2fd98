/* What a search of sites tries, in order. Each move changes one knob, at one site or for the whole model. */
#pragma once

#include "engine/engine.h"
#include "tune/routes.h"

typedef struct Move {
    Pin pin;
    const char *node; /* one of the site's; null for the whole model */
    double share;     /* of the plan's estimated time, that the site takes */
} Move;

typedef VEC(Move) Moves;

/* The sites that take enough of the time to matter, the costliest first, and then the expression's values. */
Moves list_moves(Arena *arena, Engine *engine, const Outline *outline, const Expression *expression);

/* A new array, of {"setting", "node", "share"} for each move at a site. */
json_t *describe_sites(Arena *arena, const Moves *moves);
