/* A convolution in oneDNN. A product by a constant matrix is a convolution of one tap, which is the one form that has
 * packed weights on every processor. */
#pragma once

#include "cpu/task.h"

typedef struct Layer Layer;

typedef struct LayerForm {
    Shape input, output; /* dense, with their channels last */
    Operand filters;
    Convolution conv;
    bool is_int8; /* UINT8 by INT8 into INT32. Otherwise all is FP32. */
    bool has_bias, has_swish;
} LayerForm;

typedef struct LayerData {
    const void *source;
    void *sums, *scratch;
    const float *bias;
    const float *weights; /* dense; only if they have not been packed */
} LayerData;

/* For a family's `applies` and `refuses`. */
bool is_layer(const Problem *problem);
const char *layer_refusal(const Kernel *kernel);
/* Whether the library has quick code for INT8 here. */
bool layers_take_int8(void);

LayerForm layer_form(const Kernel *kernel);
/* Null if the library has no code for it. */
Layer *layer_create(const Draft *draft, const LayerForm *form);
/* For constant filters. The device's plans share what is packed. */
void layer_pack_weights(const Draft *draft, Layer *layer, const Operand *filters);
size_t layer_scratch_bytes(const Layer *layer);
/* Whether its INT8 code might add pairs of products in 16 bits. */
bool layer_may_saturate(const Layer *layer);
void layer_run(const Layer *layer, Arena *arena, const LayerData *data);
