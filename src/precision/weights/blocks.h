/* Quantizing weights alone, in blocks, which docs/weights.md specifies. */
#pragma once

#include "measure/samples.h"
#include "precision/quantize/recipe.h"

typedef struct WeightOptions {
    DType codes;      /* KILN_I4 or KILN_I8 */
    DType scale_type; /* the narrowest that a layer may compute in */
    const Recipe *recipe;
    const Table *pinned; /* the names of nodes to leave alone */
} WeightOptions;

/* Lists the weights, with those enabled that are to be quantized. The sites lie in a copy of the model. */
Status find_weight_sites(Arena *arena, const Model *model, const WeightOptions *how, const EngineOptions *options,
                         Sites *sites, Error *err);
/* Fills `by_layer`, from the name of each enabled site's layer to its codes. With no samples, it rounds plainly. */
Status choose_codes(Arena *arena, const Model *model, const Sites *sites, const WeightOptions *how,
                    const Samples *samples, const EngineOptions *options, Table *by_layer, Error *err);
/* Gives the layers that `chosen` names their codes, behind a DequantizeLinear. */
void insert_codes(Model *model, const Table *by_layer, const Table *chosen);
