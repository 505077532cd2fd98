/* Custom operators with what the example lacks: outputs of several types, an optional input, a shape from a value, and
 * failures. */
#include <stdio.h>

#include "kiln/plugin.h"

static kiln_dtype signs_type(const kiln_plugin_node *node, int output)
{
    (void)node;
    return (kiln_dtype[]){KILN_BOOL, KILN_I16, KILN_F32, KILN_I64}[output];
}

static kiln_status signs_shape(kiln_plugin_node *node, kiln_error *err)
{
    (void)err;
    for (int i = 0; i < 3; i++) {
        node->outputs[i].rank = 1;
        node->outputs[i].dims[0] = node->inputs[0].dims[0];
    }
    return KILN_OK;
}

/* Of a vector plus an optional one: which are negative, their whole parts, the sums, and their number plus one. */
static kiln_status signs_run(const kiln_plugin_node *node, kiln_error *err)
{
    (void)err;
    const float *x = node->inputs[0].data, *shift = node->inputs[1].data;
    for (int64_t i = 0; i < node->inputs[0].dims[0]; i++) {
        const float sum = x[i] + (shift ? shift[i] : 0);
        ((bool *)node->outputs[0].data)[i] = sum < 0;
        ((int16_t *)node->outputs[1].data)[i] = (int16_t)sum;
        ((float *)node->outputs[2].data)[i] = sum;
    }
    *(int64_t *)node->outputs[3].data = node->inputs[0].dims[0] + 1;
    return KILN_OK;
}

static kiln_status signs_launch(const kiln_plugin_node *node, kiln_plugin_launch *launch, kiln_error *err)
{
    (void)err;
    *launch = (kiln_plugin_launch){
        "__device__ void run(const float *x, const float *shift, bool *is_negative, short *whole, float *sums,\n"
        "                    long long *count, long long n)\n"
        "{\n"
        "    for (long long i = 0; i < n; i++) {\n"
        "        sums[i] = x[i] + (shift ? shift[i] : 0);\n"
        "        is_negative[i] = sums[i] < 0;\n"
        "        whole[i] = sums[i];\n"
        "    }\n"
        "    *count = n + 1;\n"
        "}\n",
        .blocks = 1, .threads = 1, .integer_count = 1, .integers = {node->inputs[0].dims[0]}};
    return KILN_OK;
}

static kiln_status head_shape(kiln_plugin_node *node, kiln_error *err)
{
    if (!node->inputs[1].data) {
        snprintf(err->message, sizeof err->message, "its count must be a constant");
        return KILN_UNSUPPORTED;
    }
    node->outputs[0].rank = 1;
    node->outputs[0].dims[0] = *(const int64_t *)node->inputs[1].data;
    return KILN_OK;
}

/* The first elements of a vector, which must not be negative. */
static kiln_status head_run(const kiln_plugin_node *node, kiln_error *err)
{
    for (int64_t i = 0; i < node->outputs[0].dims[0]; i++) {
        const float x = ((float *)node->outputs[0].data)[i] = ((const float *)node->inputs[0].data)[i];
        if (x < 0) {
            snprintf(err->message, sizeof err->message, "element %d is negative", (int)i);
            return KILN_BAD_DATA;
        }
    }
    return KILN_OK;
}

const kiln_plugin *kiln_plugin_describe(void)
{
    static const kiln_plugin_operator operators[] = {
        {"test", "Signs", 1, 2, 4, signs_type, signs_shape, signs_run, signs_launch},
        {"", "Head", 2, 2, 1, NULL, head_shape, head_run},
    };
    static const kiln_plugin plugin = {KILN_PLUGIN_VERSION, 2, operators};
    return &plugin;
}
