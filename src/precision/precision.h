/* Lowering a model's precision. The result is another model, which says everything in Cast and Q/DQ nodes. */
#pragma once

#include "measure/comparison.h"
#include "measure/timing.h"
#include "precision/floats/wide.h"
#include "precision/quantize/quantize.h"
#include "precision/quantize/recipe.h"

typedef struct Candidate {
    const Model *model;
    bool has_tf32;
    bool is_final;     /* so it must be judged exactly as it would ship */
    NodeTimes *timing; /* if set, gets the candidate's time */
} Candidate;

/* Judges a candidate. `arena` is the candidate's own, so what is made there lasts exactly as long as it does. */
typedef Status CandidateCheck(void *state, Arena *arena, const Candidate *candidate, Verdict *verdict, Error *err);
/* The time of the candidate that was judged last, over that of `rival`, with the two run in turn. */
typedef Status CandidateRace(void *state, Arena *arena, const Candidate *rival, double *ratio, Error *err);

typedef struct PrecisionOptions {
    DType precision; /* KILN_F32, KILN_F16, KILN_BF16, KILN_E4M3 or KILN_I8; KILN_NO_TYPE to choose the fastest mix */
    DType rest;      /* of all that 8-bit precisions do not quantize: KILN_F32, KILN_F16 or KILN_BF16 */
    const char *recipe;
    Quantization quantization;
    bool has_int8_options, has_one_weight_scale, recovers;
    Controls controls;
    bool converts_ports;
    int64_t largest_weight; /* as in Floats */
    bool is_for_engine;
    int opset;         /* the lowest wanted */
    bool may_use_tf32; /* in a mix */
    double time_limit; /* of the search for a mix, in seconds; zero for none */

    const Samples *calibration;  /* for the original model */
    const EngineOptions *engine; /* the device that calibrates, and the reporter */
    /* Called once if the first candidate passes. If not, layers go back to wider types until one does. */
    CandidateCheck *check;
    CandidateRace *race; /* null where times are estimates, or are the CPU's */
    void *check_state;
} PrecisionOptions;

typedef struct LoweredModel {
    Model *model;           /* the last candidate that `check` saw; it shares tensors with the original */
    Verdict verdict;        /* on it. If no widening helps, this is the first candidate again, and it has not passed. */
    json_t *report;         /* docs/precision.md lists its keys */
    json_t *recipe, *mixes; /* after a search: its choice, and all that it timed. Otherwise null. */
} LoweredModel;

/* Inputs and outputs keep their names. `original` is unchanged, and must outlive the result. */
Status precision_lower(Arena *arena, const Model *original, const PrecisionOptions *options, LoweredModel *lowered,
                       Error *err);
