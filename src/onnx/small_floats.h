/* Initializers in FP4 and E8M0. kiln has neither type, so it holds them in E4M3 and BF16, which have all their values.
 */
#pragma once

#include "graph/graph.h"
#include "onnx/tensors.h"

bool is_small_float(int onnx_type);
Status small_floats_read(TensorStore *store, const OnnxTensor *stored, Tensor *tensor, Error *err);
/* Fails if the wider type of one of these values would show: only DequantizeLinear and Cast may read them. */
Status check_small_floats(const Model *model, const Values *values, Error *err);
