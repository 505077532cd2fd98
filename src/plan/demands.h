/* Groups, and the geometry of how they read primitives. */
#pragma once

#include "passes/patterns.h"

typedef struct Place {
    int buffer;
    Access access;
    bool is_overwritten; /* by a scatter, so nothing else may read a value here */
} Place;

/* The points of a space at which something reads primitives: a kernel to be, or one operand of one. */
typedef struct Group Group;
struct Group {
    Shape space;
    Prim *root;     /* what it stores, or the operand that it reads */
    Access in_root; /* which of the root's elements each point is */
    Place place;
    uint32_t reduced_axes;
    const Prim *anchor; /* the contraction whose epilogue this may become */
    int size;           /* how many primitives it computes */
    Prims demanded;     /* all that it has asked for */
    int from_end;       /* the place of its kernel, counting back from the last to run */
    int read_from_end;  /* the same for the first kernel to read what it writes, or -1 */

    /* A group that reads a concatenation may be cut along it. Each cut then reads one piece where that is computed. */
    Group *cuts, *cut_from;
    int cut_count;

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

/* Whether an access reads all of `count` elements, in order. */
bool is_whole(const Shape *space, const Access *access, int64_t count);
/* The axes along which an access stands still. */
uint32_t repeating_axes(const Shape *space, const Access *access);
/* Whether a demand can be met from the `inner_count` elements that `prim` lies in, through `inner`. */
bool reads_through(const Demand *wanted, const Prim *prim, const Access *inner, int64_t inner_count);
/* Whether a group reads each of a primitive's elements once, not counting the axes along which it stands still. */
bool reads_each_once(const Demand *wanted, const Prim *prim);
/* If a group does nothing but copy each of a primitive's elements once, finds where they go. */
bool destination_of(const Demand *copy, const Prim *prim, Access *destination);

/* How a group reads a reduction's operand, given how it reads the result. */
bool reduced_access(const Group *group, const Prim *reduce, const Access *result, Access *operand);
/* Makes a group walk a reduction's rows, if it can. */
bool take_on_rows(Group *group, const Prim *reduce, const Access *access);

/* Cuts a group along the concatenation that it reads, if it can, and gives each cut's demand on its piece. */
bool cut_along(Arena *arena, const Demand *wanted, const Prim *concat, Demand *on_pieces);
/* The group that it was cut from in the first place, or itself. */
Group *uncut(Group *group);
