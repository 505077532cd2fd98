/* A mix gives each part of a model its type. A lowerer makes the candidate for a mix, and has it judged. */
#pragma once

#include "precision/precision.h"
#include "precision/quantize/folded_norms.h"

typedef struct Mix {
    DType floats;
    bool has_tf32;
    bool *is_widened; /* by Lowerer.nodes */
    DType *layers;    /* by Lowerer.layers: KILN_I8, KILN_E4M3, or KILN_NO_TYPE for float */
} Mix;

/* The sites of one 8-bit type, calibrated. */
typedef struct Quantizers {
    Quantization how;
    Sites sites;
    Table layers; /* the names of those with an enabled site */
    Table codes;  /* of weights that are quantized alone, by layer */
    FoldedNorms norms;
} Quantizers;

typedef struct Lowerer {
    Arena *arena;
    const PrecisionOptions *options;
    Model *base;
    Names nodes;  /* of the main graph, that compute floats and may be widened */
    Names layers; /* that some 8-bit type can take, in the graph's order */
    VEC(Quantizers) quantizers;
    Table rules[2]; /* the wide nodes of FP16 and of BF16 */
    double deadline;

    DataSplit split;
    bool is_dealt;          /* so the split is known */
    Judge *judge;           /* of candidates */
    Judge *judge_of_scales; /* if set, it takes over for those that have 8 bits */
    Judge *trial_judge;     /* on the split's trial samples; null if there are none */

    const char *first_miss; /* the summary of the verdict that started the widening; null if none did */

    Arena *candidate_arena;
    LoweredModel *result;
} Lowerer;

/* Every layer that `type` can take has it. That may be a float type. */
Mix uniform_mix(const Lowerer *lowerer, DType floats, DType type);
Mix copy_mix(const Lowerer *lowerer, const Mix *mix);
bool mix_is_quantized(const Lowerer *lowerer, const Mix *mix);
/* From the names of the mix's FP32 nodes to the reasons. */
Table wide_nodes(Arena *arena, const Lowerer *lowerer, const Mix *mix);

Status create_judge_on(Lowerer *lowerer, const Samples *samples, const Limits *limits, Judge **judge, Error *err);

/* Leaves the model in the lowerer's result. */
Status make_candidate(Lowerer *lowerer, const Mix *mix, bool recovers, Error *err);
/* These leave the candidate and its verdict in the lowerer's result. A final one is recovered, if that is wanted. */
Status try_mix(Lowerer *lowerer, const Mix *mix, NodeTimes *timing, Error *err);
Status settle_on_mix(Lowerer *lowerer, const Mix *mix, Error *err);
/* The last candidate's time over that of `rival`. It needs can_race. */
Status race_mix(const Lowerer *lowerer, const Mix *rival, double *ratio, Error *err);
/* Of the limit, what a widened mix may use. */
#define MOST_SHARE_OF_LIMIT 0.85
/* Whether the last candidate met its limits with enough to spare for other data. */
bool passed_with_margin(const Lowerer *lowerer);
bool is_out_of_time(const Lowerer *lowerer);

/* Takes back the parts of a mix that cost the most error, until it passes. If nothing helps, it is left as it was. */
Status widen_mix(Lowerer *lowerer, Mix *mix, bool *has_helped, Error *err);
/* The fastest mix that passes. `tried` gets an object for each that was timed. */
Status search_mixes(Lowerer *lowerer, Mix *best, json_t *tried, Error *err);

/* Splits the data, and makes the judges that choose. Whatever is fitted to the data must come after it. */
Status deal_data(Lowerer *lowerer, Error *err);
/* Widens the mix as far as it must, unless it is fixed, and leaves the final verdict in the lowerer's result. */
Status choose_mix(Lowerer *lowerer, Mix *mix, bool is_fixed, Error *err);

/* A mix as a recipe, which docs/precision.md specifies. The result of the first belongs to the lowerer's arena. */
json_t *mix_to_json(const Lowerer *lowerer, const Mix *mix);
Status mix_from_json(const Lowerer *lowerer, const json_t *recipe, Mix *mix, Error *err);
