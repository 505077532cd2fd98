/* Finding the scales of sites, and writing them into a model as QuantizeLinear and DequantizeLinear. */
#pragma once

#include "measure/samples.h"
#include "precision/sites.h"

enum { FP8_OPSET = 19 };

/* Fills in `largest` for the enabled sites of `model`. Only those few numbers leave the device. */
Status calibrate(Model *model, Sites *sites, const Samples *samples, const EngineOptions *options, Error *err);

/* `model` is a clone of the one that the sites were found in. Layers that `pinned` names are left alone. With
 * `stores_codes` weights are kept in 8 bits behind DQ, and otherwise in floats behind Q and DQ. */
void insert_quantizers(Model *model, const Sites *sites, const Table *pinned, bool stores_codes);
