/* Lowering a model's precision. The result is another model, which says everything in Cast and Q/DQ nodes. */
#pragma once

#include "measure/check.h"
#include "precision/quantize.h"
#include "precision/recipe.h"

/* Judges a candidate. `arena` is the candidate's own, so what is made there lasts exactly as long as it does. */
typedef Status CandidateCheck(void *state, Arena *arena, const Model *candidate, Verdict *verdict, Error *err);

typedef struct PrecisionOptions {
    DType precision; /* KILN_F32, KILN_F16, KILN_BF16, KILN_E4M3 or KILN_I8 */

    /* These five are for 8-bit precisions only. */
    DType rest; /* of all that is not quantized: KILN_F32, KILN_F16 or KILN_BF16 */
    const Recipe *recipe;
    Quantization quantization;
    bool has_one_weight_scale;  /* whatever the recipe says */
    const Samples *calibration; /* for the original model */

    const EngineOptions *engine; /* the device that calibrates, and the reporter */

    /* Called once if the first candidate passes. If not, layers go back to wider types until one does. */
    CandidateCheck *check;
    void *check_state;
} PrecisionOptions;

typedef struct LoweredModel {
    Model *model;    /* the last candidate that `check` saw; it shares tensors with the original */
    Verdict verdict; /* on it. If no widening helps, this is the first candidate again, and it has not passed. */
    json_t *report;  /* "precision", "rest", "products", "quantized_products", "widened", "left_in_float" */
} LoweredModel;

/* Inputs and outputs keep their names and types. `original` is unchanged, and must outlive the result. */
Status precision_lower(Arena *arena, const Model *original, const PrecisionOptions *options, LoweredModel *lowered,
                       Error *err);
