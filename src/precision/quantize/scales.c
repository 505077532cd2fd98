#include "precision/quantize/scales.h"

#include <math.h>
#include <string.h>

#include "graph/rewrite.h"
#include "ops/traits.h"
#include "precision/probe.h"

typedef struct Gauge {
    const Node *node;
    double step, lowest, highest; /* that its codes can stand for */
    double largest, clipped, count;
} Gauge;

typedef VEC(Gauge) Gauges;

static Status observe(void *state, const NamedTensors *outputs, Error *err)
{
    (void)err;
    const Gauges *gauges = state;
    for (int i = 0; i < gauges->count; i++) {
        Gauge *gauge = &gauges->items[i];
        const float *values = outputs->items[i].tensor.data;
        const int64_t count = shape_count(&outputs->items[i].tensor.shape);
        /* What a range from zero cuts off below is an absorbed ReLU. */
        const double floor = gauge->lowest < 0 ? gauge->lowest - gauge->step : -INFINITY;
        for (int64_t j = 0; j < count; j++) {
            gauge->clipped += values[j] < floor || values[j] > gauge->highest + gauge->step;
            gauge->largest = fabsf(values[j]) > gauge->largest ? fabsf(values[j]) : gauge->largest;
        }
        gauge->count += (double)count;
    }
    return KILN_OK;
}

static bool read_gauge(const Node *node, Gauge *gauge)
{
    if (!node_has(node, OP_QUANTIZES) || node_input(node, 0)->constant || !node_output(node, 0))
        return false;
    const Tensor *scale = node_input(node, 1)->constant,
                 *zero_point = node_input(node, 2) ? node_input(node, 2)->constant : NULL;
    if (!scale || shape_count(&scale->shape) != 1)
        return false;
    const DType codes = node->outputs.items[0]->type;
    const double step = tensor_get(scale, 0),
                 zero = zero_point && shape_count(&zero_point->shape) ? tensor_get(zero_point, 0) : 0;
    *gauge = (Gauge){node, step, (dtype_lowest(codes) - zero) * step, (dtype_highest(codes) - zero) * step};
    return true;
}

static void judge_gauge(const Gauge *gauge, json_t *found)
{
    const double clipped = gauge->clipped / fmax(gauge->count, 1),
                 used = gauge->largest / fmax(gauge->highest, -gauge->lowest);
    const double most_clipped = 0.01,
                 least_used = dtype_is_float(gauge->node->outputs.items[0]->type) ? 1.0 / 1024 : 1.0 / 8;
    const bool is_relu6 =
        gauge->lowest == 0 && fabs(gauge->highest - 6)<1e-4, clips = clipped> most_clipped && !is_relu6;
    if (clips || (used > 0 && used < least_used))
        json_array_append_new(found,
                              json_pack("{so so ss so so so so}", "tensor", json_name(node_input(gauge->node, 0)->name),
                                        "node", json_name(gauge->node->name), "fault", clips ? "clips" : "wastes",
                                        "clipped", json_measure(clipped), "used", json_measure(used), "lowest",
                                        json_measure(gauge->lowest), "highest", json_measure(gauge->highest)));
}

Status find_bad_scales(Arena *arena, const Model *model, const Samples *samples, const EngineOptions *options,
                       json_t **found, Error *err)
{
    enum { MOST_SAMPLES = 8 };
    *found = json_owned(arena, json_array());
    if (samples->invented)
        return KILN_OK;
    Arena *scratch = arena_create(arena);
    Probe probe;
    TRY(probe_create(scratch, model, &probe, err));
    Gauges gauges = {0};
    Gauge gauge;
    for (const Node *node = model->graph->first; node; node = node->next) {
        if (!read_gauge(node, &gauge))
            continue;
        PUSH(scratch, gauges, gauge);
        probe_output(&probe, probe_thinned(&probe, node_input(table_get_name(&probe.nodes, node->name), 0),
                                           ENOUGH_FOR_A_HISTOGRAM));
    }
    const Samples few = samples_first(samples, MOST_SAMPLES);
    TRY(probe_run(&probe, &few, options, "Checking scales", observe, &gauges, err));
    for (int i = 0; i < gauges.count; i++)
        judge_gauge(&gauges.items[i], *found);
    arena_destroy(scratch);
    return KILN_OK;
}

/* ---- Placeholders ---- */

static const char PLACEHOLDER[] = "kiln.placeholder_scale";

typedef struct BeforeAndAfter {
    Model *model;
    const Model *original;
} BeforeAndAfter;

static Status mark_if_new(void *state, Graph *graph, Node *node, Error *err)
{
    (void)graph, (void)err;
    const BeforeAndAfter *models = state;
    if (node_has(node, OP_QUANTIZES) && !node_constant(node, 0) &&
        !model_has_name(models->original, NAME_OF_NODE, node->name))
        PUSH(models->model->arena, node->metadata, (Property){PLACEHOLDER, "it comes from random inputs"});
    return KILN_OK;
}

void mark_placeholder_scales(Model *model, const Model *original)
{
    graph_visit(model->graph, mark_if_new, &(BeforeAndAfter){model, original}, &(Error){0});
}

static Status look_for_mark(void *is_marked, Graph *graph, Node *node, Error *err)
{
    (void)graph, (void)err;
    for (int i = 0; i < node->metadata.count; i++)
        *(bool *)is_marked |= !strcmp(node->metadata.items[i].key, PLACEHOLDER);
    return KILN_OK;
}

bool has_placeholder_scales(const Model *model)
{
    bool is_marked = false;
    graph_visit(model->graph, look_for_mark, &is_marked, &(Error){0});
    return is_marked;
}

/* ---- Noise ---- */

/* In noise, a pixel differs from the one below it as much as from one far away. Axis 2 is spatial in either layout. */
static bool looks_like_noise(const Tensor *image)
{
    enum { SMALLEST_SIDE = 16, MOST_READ = 1 << 20 };
    const Shape *shape = &image->shape;
    if (shape->rank != 4 || shape->dims[2] < SMALLEST_SIDE || min_i64(shape->dims[1], shape->dims[3]) > 4)
        return false;
    const int64_t row = shape->dims[3], far = shape->dims[2] / 2 * row;
    double near_squares = 0, far_squares = 0;
    for (int64_t i = 0; i < min_i64(shape_count(shape) - far, MOST_READ); i++) {
        near_squares += pow(tensor_get(image, i) - tensor_get(image, i + row), 2);
        far_squares += pow(tensor_get(image, i) - tensor_get(image, i + far), 2);
    }
    return near_squares > 0.9 * far_squares;
}

Status warn_of_noise(Arena *arena, const Samples *samples, const Reporter *reporter, Error *err)
{
    if (samples->invented)
        return KILN_OK;
    Arena *scratch = arena_create(arena);
    Sample sample;
    TRY(samples_read(scratch, samples, 0, &sample, err));
    const Values *ports = &samples->model->graph->inputs;
    for (int i = 0; i < ports->count; i++)
        if (looks_like_noise(&sample.inputs[i]))
            report(reporter, KILN_LOG_WARNING,
                   "\"%s\" in %s looks like noise; scales made from it will not suit real images",
                   ports->items[i]->name, sample.path);
    arena_destroy(scratch);
    return KILN_OK;
}
