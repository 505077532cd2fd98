/* The places where a model could be quantized, named as ModelOpt names its quantizers. */
#pragma once

#include "engine/engine.h"
#include "ops/traits.h"

/* What calibration for INT8 found out about an activation. All the sites that read it share one. */
typedef struct Range {
    const struct Site *site; /* the first of them */
    int64_t channels;        /* 1 unless they are all inputs of layers, which agree on the channels */
    float *factors;          /* by channel, to multiply by before quantizing; null for none */
    float *means;            /* by channel, after that */
    float *drifts;           /* by channel: how far quantizing moves the mean */
    float noise;             /* the relative error of quantizing it */
    float lowest, highest;   /* what the scale must cover, after that */
} Range;

typedef struct Site {
    const char *name;         /* such as "vit.encoder.layer.0.output.dense.weight_quantizer" */
    const char *module_class; /* such as "nn.Linear"; empty for attention */
    const char *layer;        /* the node that it belongs to; a layer's sites are widened together */
    const Node *node;
    const Graph *branch;  /* of an If, or the body of a loop, if that is where the node is */
    int input;            /* of the node, or -1 for its output */
    int channel_axis;     /* of a weight: its output channels. Otherwise -1. */
    const Node *biased;   /* of a layer: the Add of its bias, or else its own node */
    const char *drawback; /* why the default recipe leaves it in float; null if it does not */
    bool is_probability, is_in_loop;
    bool is_shortcut; /* an output that waits in memory for a residual Add with a later convolution's */
    enum { SMOOTHED_IF_IT_HELPS, NEVER_SMOOTHED, ALWAYS_SMOOTHED } smoothing; /* a refit cannot choose */

    /* From the recipe, and then from calibration: */
    bool is_enabled, has_axis;
    int axis;
    int block_size; /* of a weight that is quantized alone: how many inputs share a scale; 0 for all */
    Tensor largest; /* FP32 magnitudes: one, or one for each index of the axis */
    Range *range;   /* instead, for INT8; a weight has that of its layer's input */
    Tensor scales;  /* of a weight, if another layer's have a say in them */
} Site;

typedef VEC(Site) Sites;

/* In the main graph, and in branches and loops. Weights that are only transposed or cast are first folded into
 * initializers. */
Status find_sites(Model *model, DType quantized, const EngineOptions *options, Sites *sites, Error *err);

/* After calibration: whether it is an activation in a branch, and no sample gave it a scale. */
bool site_is_unreached(const Site *site);
Value *site_value(const Site *site, const Node *node);
