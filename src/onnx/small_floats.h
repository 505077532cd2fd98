/* Initializers in FP4 and E8M0. kiln has neither type, so it holds them in E4M3 and BF16, which have all their values.
 */
#pragma once

#include "graph/graph.h"
#include "onnx/tensors.h"

enum { FLOAT4E2M1 = 23, FLOAT8E8M0 = 24 };

bool is_small_float(int onnx_type);
Status small_floats_read(TensorStore *store, const OnnxTensor *stored, Tensor *tensor, Error *err);
/* For a tensor that holds FP4: its bytes as a file has them. */
Bytes fp4_raw(Arena *arena, const Tensor *tensor);
/* Fails if the wider type of one of these values would show: only DequantizeLinear and Cast may read them. */
Status check_small_floats(const Model *model, const Values *values, Error *err);
