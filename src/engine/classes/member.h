/* A class's plan, with the numbers of one of its shapes. It can move to another shape, in place. */
#pragma once

#include "engine/classes/class.h"
#include "plan/backend.h"

typedef struct Member {
    const ShapeClass *of;
    const Selector *selector;
    Point point;
    bool is_ready;   /* the rest is right for that point */
    Segment segment; /* its program is the pattern's, so only its form holds */
    Plan *plan;
    bool *has_changed; /* by kernel: it may differ from what it was at an earlier point */

    Arena *arena, *of_point;
    Tensor *registers;
    Tactic *tactics;  /* by kernel */
    bool has_tactics; /* for the kernels that have not changed */
} Member;

Member *member_create(Arena *arena, const ShapeClass *of, const Selector *selector);

/* False if the class's plan cannot serve that point. The member can then still move to another. */
bool member_move(Member *member, const Point *point);
/* After a move, one of these gives the kernels their tactics. The first move needs the first. */
void member_choose_tactics(Member *member);
Changes member_changes(Member *member);
