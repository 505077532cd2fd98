/* Lowering a model's precision. The result is another model, which says everything in Cast and Q/DQ nodes. */
#pragma once

#include "measure/check.h"
#include "precision/floats/fp32_rules.h"
#include "precision/holdout.h"
#include "precision/quantize/quantize.h"
#include "precision/quantize/recipe.h"
#include "precision/search/candidate.h"

/* What a result is judged against, as judge_create takes it. */
typedef struct ReferenceModel {
    const Model *model;
    EngineOptions options;
    const char *saved_outputs;
} ReferenceModel;

typedef struct PrecisionOptions {
    DType precision; /* KILN_F32, KILN_F16, KILN_BF16, KILN_E4M3 or KILN_I8; KILN_NO_TYPE to choose the fastest mix */
    DType rest;      /* of all that 8-bit precisions do not quantize: KILN_F32, KILN_F16 or KILN_BF16 */
    DType weights;   /* KILN_I4 or KILN_I8 if weights alone are quantized. Then `precision` is that too. */
    const char *recipe;
    Quantization quantization;
    bool has_int8_options, has_one_weight_scale, recovers;
    Controls controls;
    bool converts_ports;
    int64_t largest_weight; /* as in Floats */
    int opset;              /* the lowest wanted */
    bool may_use_tf32;      /* in a mix */
    double time_limit;      /* of the search for a mix, in seconds; zero for none */
    double held_out_share;
    bool has_own_limit;       /* the user has said how much error to accept, or that any will do */
    bool has_declared_shapes; /* so the largest of them count, as well as the data's */
    bool is_unjudged;         /* only make the model, which needs a predecessor's choices */

    const Samples *data; /* for the original model */
    const Inventory *inventory;
    const Limits *limits;
    ReferenceModel reference;
    Destination destination;
    const EngineOptions *engine; /* the device that calibrates, and the reporter */
} PrecisionOptions;

typedef struct LoweredModel {
    Model *model; /* the last candidate; it shares tensors with the original */
    Engine *engine;
    Verdict verdict;        /* on it. If no widening helps, this is the first candidate again, and it has not passed. */
    Judge *judge;           /* that gave the verdict */
    const char *dependence; /* why the judge's samples also shaped the model; null if they did not */
    int64_t calibration_count, held_out_count; /* of samples */
    json_t *report;                            /* docs/precision.md lists its keys */
    json_t *recipe, *mixes;                    /* after a search: its choice, and all that it timed. Otherwise null. */
    json_t *choices;                           /* for a refit to repeat */
} LoweredModel;

/* Inputs and outputs keep their names. `original` is unchanged. It, the data and the limits must outlive the result. */
Status precision_lower(Arena *arena, const Model *original, const PrecisionOptions *options, LoweredModel *lowered,
                       Error *err);
