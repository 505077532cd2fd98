/* A custom operator for the CPU and the GPU. example.Limiter scales down each row whose peak is above `limit`, and
 * gives the peaks too.
 *
 *     cc -shared -fPIC -O2 $(pkg-config --cflags kiln) limiter.c -o liblimiter.so -lm
 *     kiln run model.onnx --plugin liblimiter.so --data samples -o results
 */
#include <kiln/plugin.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

static float limit_of(const kiln_plugin_node *node)
{
    for (int i = 0; i < node->attribute_count; i++) {
        const kiln_plugin_attribute *attribute = &node->attributes[i];
        if (!strcmp(attribute->name, "limit") && attribute->floats && attribute->count == 1)
            return attribute->floats[0];
    }
    return 1;
}

static kiln_status shape(kiln_plugin_node *node, kiln_error *err)
{
    const kiln_plugin_tensor *x = &node->inputs[0];
    if (x->type != KILN_F32 || x->rank != 2) {
        snprintf(err->message, sizeof err->message, "it takes a matrix of FP32");
        return KILN_UNSUPPORTED;
    }
    kiln_plugin_tensor *y = &node->outputs[0], *peaks = &node->outputs[1];
    y->rank = 2;
    y->dims[0] = x->dims[0];
    y->dims[1] = x->dims[1];
    peaks->rank = 1;
    peaks->dims[0] = x->dims[0];
    return KILN_OK;
}

static kiln_status run(const kiln_plugin_node *node, kiln_error *err)
{
    (void)err;
    const float *x = node->inputs[0].data, limit = limit_of(node);
    float *y = node->outputs[0].data, *peaks = node->outputs[1].data;
    const int64_t rows = node->inputs[0].dims[0], length = node->inputs[0].dims[1];
    for (int64_t row = 0; row < rows; row++) {
        float peak = 0;
        for (int64_t i = row * length; i < (row + 1) * length; i++)
            peak = fmaxf(peak, fabsf(x[i]));
        for (int64_t i = row * length; i < (row + 1) * length; i++)
            y[i] = peak > limit ? x[i] * (limit / peak) : x[i];
        peaks[row] = peak;
    }
    return KILN_OK;
}

/* A warp takes each row. */
static const char KERNEL[] =
    "__device__ void run(const float *x, float *y, float *peaks, long long length, float limit)\n"
    "{\n"
    "    const long long first = blockIdx.x * length;\n"
    "    float peak = 0;\n"
    "    for (long long i = first + threadIdx.x; i < first + length; i += 32)\n"
    "        peak = fmaxf(peak, fabsf(x[i]));\n"
    "    for (int lanes = 16; lanes; lanes /= 2)\n"
    "        peak = fmaxf(peak, __shfl_xor_sync(0xffffffff, peak, lanes));\n"
    "    for (long long i = first + threadIdx.x; i < first + length; i += 32)\n"
    "        y[i] = peak > limit ? x[i] * (limit / peak) : x[i];\n"
    "    if (threadIdx.x == 0)\n"
    "        peaks[blockIdx.x] = peak;\n"
    "}\n";

static kiln_status launch(const kiln_plugin_node *node, kiln_plugin_launch *result, kiln_error *err)
{
    (void)err;
    *result = (kiln_plugin_launch){.source = KERNEL,
                                   .blocks = node->inputs[0].dims[0],
                                   .threads = 32,
                                   .integer_count = 1,
                                   .integers = {node->inputs[0].dims[1]},
                                   .float_count = 1,
                                   .floats = {limit_of(node)}};
    return KILN_OK;
}

const kiln_plugin *kiln_plugin_describe(void)
{
    static const kiln_plugin_operator limiter = {.domain = "example",
                                                 .name = "Limiter",
                                                 .min_inputs = 1,
                                                 .max_inputs = 1,
                                                 .output_count = 2,
                                                 .shape = shape,
                                                 .run = run,
                                                 .launch = launch};
    static const kiln_plugin plugin = {KILN_PLUGIN_VERSION, 1, &limiter};
    return &plugin;
}
