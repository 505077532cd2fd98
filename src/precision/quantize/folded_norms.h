/* FP8 layers that read a LayerNorm's input in place of its result. The product before the norm can then store their
 * operand itself, so the norm needs no trip through memory. */
#pragma once

#include "base/json.h"
#include "measure/samples.h"
#include "precision/quantize/sites.h"

typedef struct FoldedNorm {
    const char *name;
    float scale; /* of its input */
} FoldedNorm;

typedef VEC(FoldedNorm) FoldedNorms;

/* The norms whose input, on these samples, loses little more to FP8 than their result would. A refit gives `earlier`,
 * whose keys name the norms to take on any data. Otherwise it is null. */
Status find_norms_to_fold(Model *model, const Sites *sites, const Samples *samples, const EngineOptions *options,
                          const json_t *earlier, FoldedNorms *norms, Error *err);
/* `model` is a clone of the one that they were found in. A norm is folded if `chosen` names all its layers. Those are
 * then quantized, and leave `chosen`. */
void fold_norms_into_layers(Model *model, const FoldedNorms *norms, Table *chosen);
