/* Masks, ranges, rotary tables and slices of weights are constants that depend on the shape. Passes read the values of
 * constants, and must not rely on these. So a class is planned from a copy of the program in which what they are made
 * from are further inputs, the unknowns. The device then computes them at each run. */
#pragma once

#include "engine/classes/guard.h"

typedef enum Role {
    ROLE_UNUSED,
    ROLE_COPIED,
    ROLE_UNIFORM,  /* it becomes a number, and the guard checks that */
    ROLE_COMPUTED, /* from an operand that is unknown */
    ROLE_RANGE,    /* the start of one long enough for the whole class */
    ROLE_GIVEN,    /* a stored constant, whose contents the guard finds */
    ROLE_COUNTED,  /* an integer that kiln's own rewrites have added, and that has a formula */
} Role;

/* What becomes of one primitive of the pattern. */
typedef struct Treatment {
    Role role;
    int number;   /* the id in the guard, or the formula */
    Scalar value; /* that is uniform; or the length of the range */
} Treatment;

/* By id. It adds to the formulas, and to the guard, which is null after the passes. Null if some constant's contents
 * could not be found for a new shape. */
const Treatment *choose_treatments(Arena *arena, const Lowerings *lowerings, ShapeGuard *guard, Formulas *formulas);

typedef struct Unknown {
    Treatment treatment;
    const Prim *constant; /* what it is at this shape */
} Unknown;

typedef VEC(Unknown) Unknowns;

/* The unknowns follow the program's own inputs, and are added to the list. */
Program *with_unknowns(Arena *arena, const Program *pattern, const Treatment *treatments, const Lowered *lowered,
                       Unknowns *unknowns);
