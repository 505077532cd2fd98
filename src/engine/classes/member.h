/* A class's plan, with the numbers of one of its shapes. It can move to another shape, in place. */
#pragma once

#include "engine/classes/class.h"

typedef struct Member {
    const ShapeClass *of;
    Point point;
    bool is_ready;   /* the rest is right for that point */
    Segment segment; /* its program is the pattern's, so only its form holds */
    Plan *plan;
    bool *has_changed; /* by kernel: it may differ from what it was at any earlier point */

    Arena *arena, *of_point;
    Tensor *registers;
    Tactic *tactics; /* by kernel */
    bool has_tactics;
} Member;

Member *member_create(Arena *arena, const ShapeClass *of);

/* False if the class's plan cannot serve that point. The member can then still move to another. */
bool member_move(Member *member, const Selector *selector, const Point *point);
