/* The test that each shape must pass before it gets its class's plan. The model is lowered again for that shape, by
 * the operators' ordinary code, and must come out as the class's formulas predict. So whatever a model or a lowering
 * does with an extent, such as to compare it with 100, is done again. Only the first of each set of nodes that must
 * lower alike is lowered, which leaves about one layer. */
#pragma once

#include "engine/classes/lowered.h"

/* A constant that the plan takes to have one value throughout, such as a mask that hides nothing. */
typedef struct Uniform {
    int id;
    Scalar value;
} Uniform;

typedef struct ShapeGuard {
    Abridgement abridgement;
    Segment pattern;
    VEC(int) root_values; /* by Value.id: the outputs of its nodes, unless they are constant */
    Prims roots;
    bool *varies; /* by id: a constant that differs from shape to shape */
    Fit fit;
    VEC(Uniform) uniforms;
    const Images *samples; /* at each point of the formulas, while the class is being made */
} ShapeGuard;

/* There is a lowering for each point of the formulas. False if their numbers fit none. */
bool guard_create(Arena *arena, Arena *scratch, const Subject *subject, const Lowerings *lowerings, Tensor *registers,
                  Formulas *formulas, ShapeGuard *guard);

/* For a constant of the whole pattern, the id of one that the guard lowers and that is equal at every point; or -1. */
int guarded_constant(const ShapeGuard *guard, const Lowerings *lowerings, const Prim *constant);

/* What the guard has lowered for one shape. Its results have their true shapes and values. */
typedef struct Abridged {
    Segment segment;
    Images images;
} Abridged;

/* `values` are those of the formulas for these shapes. */
bool guard_admits(Arena *arena, const Subject *subject, const ShapeGuard *guard, const Shape *shapes, Tensor *registers,
                  const int64_t *values, Abridged *abridged);
