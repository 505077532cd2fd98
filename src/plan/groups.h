/* Fusion, in two halves. groups.c decides which primitives are stored, where, and which kernel computes each of the
 * others; kernels.c writes those decisions down as steps. epilogues.c then moves maps into the contractions that they
 * follow, and siblings.c joins independent ones. */
#pragma once

#include "plan/demands.h"
#include "plan/plan.h"

/* Who wants a primitive, and whether and where it is stored. */
typedef struct Decision {
    VEC(Demand) demands;
    VEC(int) output_buffers;
    bool is_stored; /* otherwise it is computed wherever it is demanded */
    Place place;
    const Group *host;      /* if it is stored by the first kernel that reads it, and not by one of its own */
    const Prim *anchor;     /* the contraction that it is part of the epilogue of */
    const Prim *row_source; /* a reduction of its own shape that it is a map of */
    const Prim *row_view;   /* the view that spreads a reduction over the rows that it is a map of, as in a norm */
} Decision;

typedef struct Fusion {
    Arena *arena, *scratch;
    const Route *route;
    Plan *plan;
    Decision *decisions;  /* by id */
    VEC(Group *) kernels; /* the last to run comes first */
} Fusion;

void find_anchors(Fusion *fusion, const Program *program);
void form_groups(Fusion *fusion, const Program *program);
void write_kernels(Fusion *fusion);

/* Orders and merges the axes of a kernel of steps alone, as plan.h describes. */
void arrange_axes(Arena *scratch, Kernel *kernel, uint32_t reduced);
/* After the rows of a matrix product's space have been split: does the same to its left operand. */
void match_rows(Kernel *product);
int add_buffer(Arena *arena, Plan *plan, Buffer buffer);
