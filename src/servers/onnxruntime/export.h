/* Writing some nodes of ONNX Runtime's graph as an ONNX file, for kiln or for a session of the provider's own. */
#pragma once

#include "servers/onnxruntime/host.h"

typedef struct Excerpt {
    const OrtGraph *graph; /* which gives the opsets */
    Nodes nodes;
    Values inputs, outputs; /* An initializer that is read and is not an input goes with the nodes. */
    /* For each input, whether to declare its shape; null for all. An inner value's can be stale, and yet run. */
    const bool *declares_shape;
} Excerpt;

/* The large tensors go beside it, in a file named as `path` with WEIGHTS_SUFFIX. */
OrtStatus *export_model(const Excerpt *excerpt, const char *path);

#define WEIGHTS_SUFFIX ".data"
