/* Fusion, in two halves. groups.c decides which primitives are stored, where, and which kernel computes each of the
 * others; kernels.c writes those decisions down as steps. */
#pragma once

#include "passes/patterns.h"
#include "plan/plan.h"

typedef struct Place {
    int buffer;
    Access access;
    bool is_overwritten; /* by a scatter, so nothing else may read a value here */
} Place;

/* The points of a space at which something reads primitives: a kernel to be, or one operand of one. */
typedef struct Group Group;
struct Group {
    Shape space;
    Prim *root; /* what it stores, or the operand that it reads */
    Place place;
    uint32_t reduced_axes;
    const Prim *anchor; /* the contraction whose epilogue this may become */
    int size;           /* how many primitives it computes */

    bool computes_root; /* otherwise it copies what views and maps make of it */
    bool is_operand;    /* it can read through views, but not compute */
    bool needs_whole;   /* an operand that must be a whole buffer, in order */
    bool is_dropped;    /* its root is computed straight into its place */
};

/* A group reads a primitive's elements, numbered in row-major order, through an access. */
typedef struct Demand {
    Group *group;
    Access access;
} Demand;

typedef struct Fate {
    VEC(Demand) demands;
    VEC(int) output_buffers;
    bool is_stored; /* otherwise it is computed wherever it is demanded */
    Place place;
    const Prim *anchor;     /* the contraction that it is part of the epilogue of */
    const Prim *row_source; /* a reduction of its own shape that it is a map of */
} Fate;

typedef struct Fusion {
    Arena *arena, *scratch;
    const Route *route;
    Plan *plan;
    Fate *fates;          /* by id */
    VEC(Group *) kernels; /* the last to run comes first */
} Fusion;

void form_groups(Fusion *fusion, const Program *program);
void write_kernels(Fusion *fusion);

/* How a group reads a reduction's operand, given how it reads the result. */
bool reduced_access(const Group *group, const Prim *reduce, const Access *result, Access *operand);
/* Orders and merges the axes of a kernel of steps alone, as plan.h describes. */
void arrange_axes(Arena *scratch, Kernel *kernel, uint32_t reduced);
int add_buffer(Arena *arena, Plan *plan, Buffer buffer);
