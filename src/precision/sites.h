/* The places where a model could be quantized, named as ModelOpt names its quantizers. */
#pragma once

#include "graph/graph.h"

typedef struct Site {
    const char *name;         /* such as "vit.encoder.layer.0.output.dense.weight_quantizer" */
    const char *module_class; /* such as "nn.Linear"; empty for attention */
    const char *layer;        /* the node that it belongs to; a layer's sites are widened together */
    const Node *node;
    int input;          /* of the node, or -1 for its output */
    int channel_axis;   /* of a weight: its output channels. Otherwise -1. */
    bool is_worthwhile; /* the layer would gain from it */
    bool is_probability;

    /* From the recipe, and then from calibration: */
    bool is_enabled, has_axis;
    int axis;
    Tensor largest; /* FP32 magnitudes: one, or one for each index of the axis */
} Site;

typedef VEC(Site) Sites;

/* In the main graph. Weights that are only transposed or cast are first folded into initializers. */
Sites find_sites(Model *model);

Value *site_value(const Site *site, const Node *node);
