/* A pass is one rule, applied to each primitive as a program is copied. The driver does the rest: it drops what is
 * dead, counts uses, and hands the origins of what a rule absorbed to what the rule made. */
#pragma once

#include "plan/plan.h"
#include "primitives/build.h"
#include "primitives/evaluate.h"

typedef struct Rewriter Rewriter;

/* `prim` is in the new program, and its operands have been rewritten. Returns it, or something of its type and shape.
 * Constants are not offered. */
typedef Prim *Rule(Rewriter *r, Prim *prim);

struct Rewriter {
    Program *p; /* the new program */
    const Route *route;
    AttentionNotes *notes;
    Arena *notes_arena;
    const Prim *original; /* of the primitive that the rule is looking at */
    struct Traces *traces;
};

/* `r` needs its route and notes. */
Program *rewrite_program(Arena *arena, const Program *from, Rule *rule, Rewriter r);

/* How often a primitive of the new program will be read. One that a rule has just made counts as read once. */
int use_count(const Rewriter *r, const Prim *prim);

/* For rules that look ahead: who reads a primitive of the old program (null for an output), and its copy. */
Prims original_readers(const Rewriter *r, const Prim *original);
Prim *rewritten(Rewriter *r, const Prim *original);

/* ---- What rules ask of primitives ---- */

bool is_map(const Prim *prim, ScalarOp op);
/* A matrix product, a convolution or attention. */
bool is_contraction(const Prim *prim);
bool is_reshape(const Prim *prim);
/* A cast that keeps every value. */
bool is_exact_cast(const Prim *prim);
/* A cast between floats of 16 bits or more that need not round. */
bool is_loose_cast(const Prim *prim);
/* Whether `prim` is `x op reduction(x)`, over these axes. */
bool is_against_row(const Prim *prim, ScalarOp op, ScalarOp reduction, uint32_t axes);
/* For floats: whether it is one number throughout. */
bool is_number(Program *p, Prim *prim, double *number);
/* The values of a tensor that varies along one axis at most, as a vector. Null if it may vary along another. */
Prim *vector_along(Program *p, Prim *x, int axis);

/* The same along the last axis, for a constant, and in FP32. */
Prim *column_constant(Program *p, Prim *x);
/* For a small float constant: whether all of it is finite and above zero. */
bool is_positive(Program *p, Prim *constant);
/* The saturating cast to 8 bits in which a quantization ends. */
bool is_quantizer(const Prim *prim);

/* x as `values * scale`, looking through views, loose casts and dequantization. */
typedef struct Scaled {
    Prim *values;
    Prim *scale;    /* an FP32 constant of x's shape */
    bool are_codes; /* 8-bit integers, or floats that are the difference of two */
} Scaled;

Scaled unscaled(Program *p, Prim *x, bool numbers_only);

Rule simplify, conv_as_matmul, fuse_attention, narrow_products, fold_taps, sink_views, quantize_pieces, fold_affine,
    fold_factors, narrow_to_slices, merge_products, split_reductions;
