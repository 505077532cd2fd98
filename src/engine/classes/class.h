/* A class is a box of shapes with one plan, whose numbers are formulas of the shape. docs/architecture.md says why that
 * plan is right for each of them. A class never changes, so all contexts share it. */
#pragma once

#include "engine/classes/unknowns.h"
#include "plan/selector.h"

/* An unknown that differs from shape to shape. Where a kernel would load a single number, it gets that as a step. */
typedef struct StepPlace {
    int kernel, step;
} StepPlace;

typedef struct Parameter {
    Treatment treatment;
    int buffer;
    VEC(StepPlace) steps;
} Parameter;

typedef VEC(Parameter) Parameters;

typedef struct ShapeClass {
    const Subject *subject;
    Box box;
    Formulas formulas;
    ShapeGuard guard;
    Segment segment; /* of the pattern */
    /* At the last point of the box, with no tactics. Its buffers are placed, unless they would take too much room. */
    const Plan *plan;
    bool is_placed;
    Fit fit; /* of the plan's words */
    Parameters parameters;
    bool *varies; /* by kernel */
    /* By kernel, or null: the tactics that had code at some shapes. To find that another has none, it must be written.
     */
    const Tactics *likely;
    const int64_t *rows; /* what the guard finds at each point, if that is known ahead: see findings.h */
} ShapeClass;

/* ---- words.c: a plan in one block of memory, which formulas can address whatever fields a kernel has ---- */

/* It shares names and constants with the original. */
Plan *plan_clone(Arena *arena, const Plan *plan);
/* Those of a clone, with fingerprints for constants and zeros for other pointers. */
Numbers plan_words(Arena *arena, const Plan *plan);
/* In a clone. */
void plan_set_words(Plan *plan, const Fit *fit, const int64_t *values);
/* A hash of the kernels and buffers, and of how they are connected, with none of their sizes. */
uint64_t plan_form(const Plan *plan);
