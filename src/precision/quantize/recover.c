#include "precision/quantize/recover.h"

#include <string.h>

#include "graph/rewrite.h"
#include "ops/ops.h"
#include "precision/probe.h"
#include "precision/quantize/fit.h"

enum { MOST_BLOCKS = 128, DEEPEST = 8192, MOST_AXES = 3 };

typedef struct Layer {
    Node *node, *biased;  /* the second is the first, or the Add after it, or null */
    const Node *quantize; /* of its weights; null if they are floats */
    const Value *weight;
    const char *result;           /* the name of what it should give, in the original model */
    int64_t groups, width, depth; /* the last two are of one group */
    bool is_transposed;           /* its weights are [depth, width] */
    Moments *moments;             /* by group */
} Layer;

typedef VEC(Layer) Layers;

/* ---- Finding layers ---- */

static Node *find_bias(const UseIndex *index, Node *node, int64_t width)
{
    const Uses uses = value_uses(index, node->outputs.items[0]);
    Node *biased = !node_is(node, "MatMul")                                ? node
                   : uses.count == 1 && node_is(uses.items[0].node, "Add") ? uses.items[0].node
                                                                           : NULL;
    const Value *bias = !biased          ? NULL
                        : biased == node ? node_input(node, 2)
                                         : node_input(biased, !uses.items[0].index);
    const bool fits =
        !bias || (bias->constant && bias->constant->shape.rank == 1 && bias->constant->shape.dims[0] == width);
    return fits ? biased : NULL;
}

static bool read_layer(const UseIndex *uses, const Table *originals, Node *node, Layer *layer)
{
    if (!node_has(node, OP_LAYER) || node_is(node, "ConvTranspose") || node_int(node, "transA", 0) ||
        node_float(node, "alpha", 1) != 1 || node_float(node, "beta", 1) != 1 ||
        strncmp(node_string(node, "auto_pad", ""), "SAME", 4) == 0)
        return false;
    const Node *dequantize = node_input(node, 1)->producer;
    const Node *quantize = node_has(dequantize, OP_DEQUANTIZES) ? node_input(dequantize, 0)->producer : NULL;
    const Value *weight = node_has(quantize, OP_QUANTIZES) ? node_input(quantize, 0) : node_input(node, 1);
    const Shape *shape = weight->constant ? &weight->constant->shape : NULL;
    const bool is_conv = node_is(node, "Conv"), is_transposed = !is_conv && !node_int(node, "transB", 0);
    if (!shape || (is_conv ? shape->rank > 2 + MOST_AXES : shape->rank != 2) || !shape_count(shape) ||
        weight->type == KILN_F64 || !dtype_is_float(weight->type) ||
        (quantize && node_int(quantize, "axis", is_transposed) != is_transposed))
        return false;
    const int64_t width = shape->dims[is_transposed], groups = node_int(node, "group", 1);
    *layer = (Layer){node,           find_bias(uses, node, width), quantize,     weight, .groups = groups,
                     width / groups, shape_count(shape) / width,   is_transposed};
    const Node *original = table_get_name(originals, (layer->biased ? layer->biased : node)->name);
    layer->result = original ? original->outputs.items[0]->name : NULL;
    return original && layer->depth <= DEEPEST && (layer->biased || node_is(node, "MatMul"));
}

/* Such layers are the turns of an unrolled loop. Each would need a copy of the weights, and would learn how the loop's
 * state goes on this data alone. */
static bool shares_weights(const UseIndex *original_uses, const Table *originals, const Node *node)
{
    const Node *original = table_get_name(originals, node->name);
    return original && value_uses(original_uses, node_input(original, 1)).count > 1;
}

/* From the first quantized one on. The float layers after it can make up for some of its error too. */
static Layers find_layers(Arena *arena, Model *model, const Model *original)
{
    const UseIndex uses = model_find_uses(arena, model), original_uses = model_find_uses(arena, original);
    const Table originals = graph_nodes_by_name(arena, original->graph);
    Layers layers = {0};
    Layer layer;
    for (Node *node = model->graph->first; node; node = node->next)
        if (read_layer(&uses, &originals, node, &layer) && (layers.count || layer.quantize) &&
            !shares_weights(&original_uses, &originals, node))
            PUSH(arena, layers, layer);
    return layers;
}

/* ---- Examples ---- */

static int64_t setting(const Node *node, const char *name, int axis, int64_t fallback)
{
    const Attribute *list = node_attribute(node, name, ATTRIBUTE_INTS);
    return list && axis < list->count ? list->ints[axis] : fallback;
}

/* Where each tap of one pixel of the result reads within a plane of x, or -1 for padding. */
static void find_taps(const Layer *layer, const Shape *x, const Shape *y, int64_t pixel, int64_t *places)
{
    const Shape *w = &layer->weight->constant->shape;
    int64_t count = 1;
    places[0] = 0;
    for (int axis = 2; axis < w->rank; count *= w->dims[axis++]) {
        const int64_t at = pixel / shape_span(y, axis + 1, y->rank) % y->dims[axis], taps = w->dims[axis];
        const int64_t start =
                          at * setting(layer->node, "strides", axis - 2, 1) - setting(layer->node, "pads", axis - 2, 0),
                      gap = setting(layer->node, "dilations", axis - 2, 1);
        for (int64_t i = count * taps - 1; i >= 0; i--) {
            const int64_t source = start + i % taps * gap, outer = places[i / taps];
            places[i] = outer < 0 || source < 0 || source >= x->dims[axis] ? -1 : outer * x->dims[axis] + source;
        }
    }
}

/* Rows are taken a fixed odd step apart, from a start that changes with the batch. */
static void add_examples(Arena *arena, const Layer *layer, const Tensor *x, const Tensor *y, int64_t most, int batch)
{
    const bool is_conv = node_is(layer->node, "Conv");
    const int64_t pixels = is_conv ? shape_span(&y->shape, 2, y->shape.rank) : 1,
                  plane = is_conv ? shape_span(&x->shape, 2, x->shape.rank) : 1;
    const int64_t channels = is_conv ? x->shape.dims[1] / layer->groups : layer->depth, taps = layer->depth / channels;
    const int64_t all = shape_count(&y->shape) / (layer->groups * layer->width), step = all / most | 1,
                  count = all / step;
    float *rows = NEW_ARRAY(arena, float, count * layer->depth),
          *wanted = NEW_ARRAY(arena, float, count * layer->width);
    int64_t *places = NEW_ARRAY(arena, int64_t, count * taps);
    if (!count)
        return;
    if (is_conv)
        for (int64_t i = 0; i < count; i++)
            find_taps(layer, &x->shape, &y->shape, (i * step + batch % step) % pixels, places + i * taps);
    for (int64_t group = 0; group < layer->groups; group++) {
        for (int64_t i = 0; i < count; i++) {
            const int64_t row = i * step + batch % step, slab = row / pixels * layer->groups + group;
            const float *from = (const float *)x->data + slab * channels * plane;
            for (int64_t channel = 0, k = i * layer->depth; channel < channels; channel++)
                for (const int64_t *place = places + i * taps; place < places + (i + 1) * taps; place++)
                    rows[k++] = *place < 0 ? 0 : from[channel * plane + *place];
            for (int64_t j = 0; j < layer->width; j++)
                wanted[i * layer->width + j] =
                    ((const float *)y->data)[(slab * layer->width + j) * pixels + row % pixels];
        }
        moments_add(&layer->moments[group], rows, wanted, count);
    }
}

typedef struct LayerGroup {
    Layer *layers;
    int count, batches;
    Runner student, teacher;
} LayerGroup;

static Status study_sample(void *state, Arena *arena, const Sample *sample, Error *err)
{
    enum { ROWS_FOR_EACH_WEIGHT = 64, FEWEST_ROWS = 1 << 15, MOST_FLOATS = 1 << 25 };
    const LayerGroup *block = state;
    NamedTensors inputs = {0}, results = {0};
    TRY(runner_run(arena, &block->student, sample, &inputs, err));
    TRY(runner_run(arena, &block->teacher, sample, &results, err));
    for (int i = 0; i < block->count; i++) {
        const Layer *layer = &block->layers[i];
        const int64_t rows = ceil_div(max_i64(FEWEST_ROWS, ROWS_FOR_EACH_WEIGHT * layer->depth), block->batches);
        Arena *scratch = arena_create(arena);
        add_examples(scratch, layer, &inputs.items[i].tensor, &results.items[i].tensor,
                     min_i64(rows, MOST_FLOATS / max_i64(layer->depth, layer->width)), sample->index);
        arena_destroy(scratch);
    }
    return KILN_OK;
}

static Status study_block(Arena *arena, LayerGroup *block, const Model *model, const Model *original,
                          const Samples *samples, const EngineOptions *options, Error *err)
{
    Probe student, teacher;
    TRY(probe_create(arena, model, &student, err));
    TRY(probe_create(arena, original, &teacher, err));
    const Table results = probe_floats_by_name(&teacher);
    for (Layer *layer = block->layers; layer < block->layers + block->count; layer++) {
        const Node *node = table_get_name(&student.nodes, layer->node->name);
        probe_output(&student, probe_cast(&student, node_input(node, 0), KILN_F32));
        probe_output(&teacher, probe_cast(&teacher, table_get_name(&results, layer->result), KILN_F32));
        layer->moments = NEW_ARRAY(arena, Moments, layer->groups);
        for (int64_t group = 0; group < layer->groups; group++)
            layer->moments[group] = moments_create(arena, layer->depth, layer->width, layer->biased);
    }
    TRY(probe_start(arena, &student, samples, options, &block->student, err));
    TRY(probe_start(arena, &teacher, samples, options, &block->teacher, err));
    return samples_visit(arena, samples, NULL, "", study_sample, block, err);
}

/* ---- New weights ---- */

static Value *add_constant(Model *model, const Layer *layer, const char *role, const Tensor *values, DType type)
{
    const Tensor tensor = tensor_convert(model->arena, values, type);
    return graph_add_initializer(model, model->graph, arena_format(model->arena, "%s/%s", layer->node->name, role),
                                 &tensor);
}

/* Layers may have shared their Q and DQ, so each gets a pair of its own. */
static Value *quantized_like(Model *model, const Layer *layer, Value *weight, const Tensor *scales)
{
    const Value *old = node_input(layer->quantize, 1);
    Value *inputs[] = {
        weight, add_constant(model, layer, "scale", &(Tensor){KILN_F32, old->constant->shape, scales->data}, old->type),
        node_input(layer->quantize, 2)};
    for (int i = 0; i < 2; i++) {
        const char *op_type = i ? "DequantizeLinear" : "QuantizeLinear";
        inputs[0] = graph_add_operation(model, model->graph, layer->node, op_type,
                                        arena_format(model->arena, "%s/%s", weight->name, op_type), inputs, 3);
        if (old->constant->shape.rank)
            node_set_int(model, inputs[0]->producer, "axis", layer->is_transposed);
    }
    return inputs[0];
}

static Tensor transposed(Arena *arena, const Tensor *matrix)
{
    const int64_t *dims = matrix->shape.dims;
    const Tensor result = tensor_create(arena, KILN_F32, &SHAPE(dims[1], dims[0]));
    copy_strided(result.data, &(Access){0, {1, dims[0]}}, matrix->data, &(Access){0, {dims[1], 1}}, &matrix->shape,
                 sizeof(float));
    return result;
}

static void refit(Arena *arena, Model *model, const Layer *layer, int64_t sample_count)
{
    const int64_t width = layer->groups * layer->width;
    const int bias_at = layer->biased == layer->node ? 2 : layer->biased && node_constant(layer->biased, 1);
    const Tensor *old_scales = layer->quantize ? node_constant(layer->quantize, 1) : NULL,
                 *old_bias = layer->biased ? node_constant(layer->biased, bias_at) : NULL;
    Tensor weights = tensor_convert(arena, layer->weight->constant, KILN_F32),
           scales = tensor_create(arena, KILN_F32, &SHAPE(width)),
           biases = tensor_create(arena, KILN_F32, &SHAPE(width));
    weights = layer->is_transposed ? transposed(arena, &weights) : weights;
    for (int64_t i = 0; i < width; i++) {
        tensor_set(&scales, i, old_scales ? tensor_get(old_scales, i % shape_count(&old_scales->shape)) : 1);
        tensor_set(&biases, i, old_bias ? tensor_get(old_bias, i) : 0);
    }
    for (int64_t group = 0, first = 0; group < layer->groups; group++, first += layer->width)
        fit_layer(arena, &layer->moments[group],
                  &(Fit){(float *)weights.data + first * layer->depth, (float *)biases.data + first,
                         old_scales ? node_output(layer->quantize, 0)->type : KILN_NO_TYPE,
                         (float *)scales.data + first, old_scales ? old_scales->type : KILN_F32,
                         old_scales && !old_scales->shape.rank, sample_count});
    weights = layer->is_transposed ? transposed(arena, &weights) : weights;
    Value *weight = add_constant(model, layer, "recovered", &weights, layer->weight->type);
    layer->node->inputs.items[1] = old_scales ? quantized_like(model, layer, weight, &scales) : weight;
    if (layer->biased)
        node_set_input(model, layer->biased, bias_at,
                       add_constant(model, layer, "bias", &biases, old_bias ? old_bias->type : weight->type));
}

Status recover(Model *model, const Model *original, const DataSplit *split, const EngineOptions *options, Error *err)
{
    const Samples *samples = &split->calibration;
    const Layers layers = find_layers(model->arena, model, original);
    const int together = (int)ceil_div(layers.count, MOST_BLOCKS);
    for (int first = 0; first < layers.count; first += together) {
        TRY(report_progress(&options->device.reporter, "Recovering", first, layers.count, err));
        Arena *scratch = arena_create(model->arena);
        LayerGroup block = {layers.items + first, (int)min_i64(together, layers.count - first), samples_count(samples)};
        TRY(study_block(scratch, &block, model, original, samples, options, err));
        for (int i = 0; i < block.count; i++)
            refit(scratch, model, &block.layers[i], split->calibration_count);
        arena_destroy(scratch);
    }
    model_remove_dead(model);
    return ops_infer_types(model, err);
}
