/* A pass is one rule, applied to each primitive as a program is copied. The driver does the rest: it drops what is
 * dead, counts uses, and hands the origins of what a rule absorbed to what the rule made. */
#pragma once

#include "passes/notes.h"
#include "passes/patterns.h"

typedef struct Rewriter Rewriter;

/* `prim` is in the new program, and its operands have been rewritten. Returns it, or something of its type and shape.
 * Constants are not offered. */
typedef Prim *Rule(Rewriter *r, Prim *prim);

struct Rewriter {
    Program *p;                   /* the new program */
    bool rounds_every_step;       /* so narrow arithmetic must not be regrouped */
    bool decomposes_attention;    /* it is noted, but left as it is */
    bool pairs_columns;           /* as in Hardware, if the route lets it */
    bool widens_fp16;             /* as in Hardware */
    bool has_clusters;            /* the same */
    int64_t most_recurrent_bytes; /* the same */
    bool has_phases;              /* likewise */
    int64_t shared_bytes;         /* the same */
    bool splits_sorts;
    bool pools_sums;    /* some family takes a convolution with a pool */
    bool assumes_large; /* as in PlanOptions */
    AttentionNotes *notes;
    Arena *notes_arena;
    /* keep-packed will run, so quantized weights must stay as it can find them. */
    bool packs_weights;
    bool multiplies_packed_fp16, multiplies_packed_bf16; /* some family takes such a PRIM_PACKED_MATMUL */
    const Prim *original;                                /* of the primitive that the rule is looking at */
    const struct SitedRule *sited;                       /* the planner's, for a rule that may be off in places */
    struct Traces *traces;
};

/* `r` needs its flags and its notes. */
Program *rewrite_program(Arena *arena, const Program *from, Rule *rule, Rewriter r);
/* Most passes find nothing to do in most models, and asking costs far less than copying. If the answer is no, the
 * notes have been taken. */
bool rule_changes_program(Program *program, Rule *rule, Rewriter r);

/* How often a primitive of the new program will be read. One that a rule has just made counts as read once. */
int use_count(const Rewriter *r, const Prim *prim);

/* For a rule that makes several contractions: `made`, which it returns, takes the origins of `old` if that dies. */
Prim *in_place_of(Rewriter *r, const Prim *old, Prim *made);

/* What a rule has noted under a key, for the length of one pass. It starts as null. */
void **rule_memo(Rewriter *r, uint64_t key);

/* For rules that look ahead: who reads a primitive of the old program (null for an output), and its copy. */
Prims original_readers(const Rewriter *r, const Prim *original);
Prim *rewritten(Rewriter *r, const Prim *original);
bool is_read_by_maps_alone(const Rewriter *r, const Prim *original);
/* Null unless exactly one primitive reads it. */
const Prim *sole_reader(const Rewriter *r, const Prim *original);
/* Its sole reader, if that is `op` in FP32 with a constant for each column, such as a scale or a bias. Otherwise null.
 */
const Prim *column_step_after(Rewriter *r, const Prim *original, ScalarOp op);
