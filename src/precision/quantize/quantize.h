/* Finding the scales of sites, and writing them into a model as QuantizeLinear and DequantizeLinear. */
#pragma once

#include "measure/samples.h"
#include "precision/quantize/histogram.h"
#include "precision/quantize/sites.h"

/* How an activation is fitted to one scale. */
typedef struct Fitting {
    Calibrator calibrator;
    double smoothing; /* how much of the difference between its channels moves into the weights, from 0 to 1 */
} Fitting;

typedef struct Quantization {
    DType type;        /* KILN_E4M3 or KILN_I8 */
    bool stores_codes; /* weights in 8 bits behind DQ; otherwise in floats behind Q and DQ */

    /* For INT8: */
    Fitting fitting, linear_fitting; /* the second is for the inputs of MatMul and Gemm layers */
    double percentile;
    bool validates_smoothing; /* so a layer may get less of it than its fitting says */
    bool keeps_biases;
    bool ties_shortcuts;
    bool is_asymmetric; /* activations are UINT8, with zero points */
} Quantization;

enum { FEWEST_TO_VALIDATE_SMOOTHING = 4 }; /* samples */

const Fitting *fitting_for(const Quantization *how, const Site *site);
/* For INT8: gives the enabled sites that have one scale their `range`. */
Status find_ranges(Model *model, Sites *sites, const Quantization *how, const Samples *samples,
                   const EngineOptions *options, Error *err);
/* Fills in `largest` for the other enabled activations. */
Status calibrate(Model *model, Sites *sites, const Samples *samples, const EngineOptions *options, Error *err);
Status refuse_not_finite(const Site *site, Error *err);

/* `model` is a clone of the one that the sites were found in. Only the layers that `chosen` names are quantized. */
void insert_quantizers(Model *model, const Sites *sites, const Table *chosen, const Quantization *how);
/* Puts the codes of each weight in the place of its floats and its Q. */
void store_weights_as_codes(Model *model);
