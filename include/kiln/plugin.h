/* Custom operators. A plug-in is a shared library that defines kiln_plugin_describe. It calls nothing in kiln, so it
 * needs only this header. The option "plugin" loads it, and nothing else does.
 *
 * Any function here may be called from several threads at once, and must give the same result for the same node.
 * What kiln passes to one is valid until it returns. */
#ifndef KILN_PLUGIN_H
#define KILN_PLUGIN_H

#include "kiln/types.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A later kiln still loads plug-ins of earlier versions. */
#define KILN_PLUGIN_VERSION 1

enum { KILN_PLUGIN_MAX_RANK = 12, KILN_PLUGIN_MAX_TENSORS = 8, KILN_PLUGIN_MAX_NUMBERS = 16 };

/* Dense and row-major. */
typedef struct kiln_plugin_tensor {
    kiln_dtype type; /* KILN_NO_TYPE if the node leaves this input out */
    int rank;
    int64_t dims[KILN_PLUGIN_MAX_RANK];
    void *data; /* null if it has no elements */
} kiln_plugin_tensor;

/* One of the three lists is set. A single number or string is a list of one. */
typedef struct kiln_plugin_attribute {
    const char *name;
    int count;
    const int64_t *ints;
    const float *floats;
    const char *const *strings;
} kiln_plugin_attribute;

typedef struct kiln_plugin_node {
    const kiln_plugin_attribute *attributes;
    int attribute_count, input_count, output_count;
    kiln_plugin_tensor inputs[KILN_PLUGIN_MAX_TENSORS];
    kiln_plugin_tensor outputs[KILN_PLUGIN_MAX_TENSORS];
} kiln_plugin_node;

/* One launch of a kernel, which kiln compiles with NVRTC and keeps in the engine. */
typedef struct kiln_plugin_launch {
    /* CUDA C++ that includes no header, and that lasts as long as the library. It defines `__device__ void run(...)`,
     * which every thread calls with a pointer for each of `max_inputs`, then one for each output, then the integers
     * (long long) and the floats. Pass sizes as integers, so that one compiled kernel serves every shape. */
    const char *source;
    int64_t blocks;
    int threads, shared_bytes;
    int integer_count, float_count;
    int64_t integers[KILN_PLUGIN_MAX_NUMBERS];
    float floats[KILN_PLUGIN_MAX_NUMBERS];
} kiln_plugin_launch;

/* A function that fails returns another status than KILN_OK, and writes why in `err`. */
typedef struct kiln_plugin_operator {
    const char *domain, *name;  /* as in the model's nodes */
    int min_inputs, max_inputs; /* the first `min_inputs` are never left out */
    int output_count;           /* all of them are computed, even if a node takes fewer */
    /* From the attributes and the inputs' types alone. If it is null, every output has the first input's type. */
    kiln_dtype (*output_type)(const kiln_plugin_node *node, int output);
    /* Checks the node, and sets the rank and the extents of each output. An input has data here only if it has at most
     * 1,024 elements and follows from constants and shapes. */
    kiln_status (*shape)(kiln_plugin_node *node, kiln_error *err);
    /* On the CPU. It writes every element of every output, and changes no input. */
    kiln_status (*run)(const kiln_plugin_node *node, kiln_error *err);
    /* For the GPU. It sees the node as `shape` left it. If it is null, the operator runs only on the CPU. */
    kiln_status (*launch)(const kiln_plugin_node *node, kiln_plugin_launch *launch, kiln_error *err);
} kiln_plugin_operator;

typedef struct kiln_plugin {
    int version; /* KILN_PLUGIN_VERSION */
    int operator_count;
    const kiln_plugin_operator *operators;
} kiln_plugin;

/* The plug-in defines this. What it returns lasts as long as the library, which kiln never unloads. */
KILN_API const kiln_plugin *kiln_plugin_describe(void);

#ifdef __cplusplus
}
#endif
#endif
