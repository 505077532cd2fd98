/* Model.frozen_inputs in a file, where it is an entry of the model's metadata. */
#pragma once

#include "graph/graph.h"
#include "onnx/wire.h"

/* Also freezes the optional inputs that this file allows no value for. */
Status read_frozen_inputs(Model *model, const OnnxModel *message, Error *err);
void write_frozen_inputs(Arena *arena, const Model *model, OnnxModel *message);
