/* The longest batch is tiled along the axes that the model sums over, and its values are measured before and after. */
#include "precision/growth.h"

#include <math.h>
#include <string.h>

#include "ops/traits.h"
#include "precision/floats/magnitudes.h"

typedef struct Tiling {
    Arena *arena;
    const Model *model;
    const EngineOptions *options;
    Engine *engine; /* only for its outlines */
    Sample sample;
    bool is_summed[2]; /* the first axis of the inputs, and their others */
} Tiling;

/* ---- Shapes ---- */

/* The sample's shapes, with the summed axes at their largest, halved so many times. */
static Shape *tiled_shapes(const Tiling *tiling, int halvings)
{
    const Values *ports = &tiling->model->graph->inputs;
    Shape *shapes = NEW_ARRAY(tiling->arena, Shape, ports->count);
    for (int i = 0; i < ports->count; i++) {
        const Shape *own = &tiling->sample.inputs[i].shape, *largest = &tiling->options->shapes.max[i];
        shapes[i] = *own;
        for (int axis = 0; axis < min_i64(own->rank, largest->rank); axis++)
            if (tiling->is_summed[axis > 0] && own->dims[axis] < largest->dims[axis])
                shapes[i].dims[axis] = ceil_div(largest->dims[axis], 1LL << halvings);
    }
    return shapes;
}

static bool is_about_shapes(Status status)
{
    return status == KILN_BAD_MODEL || status == KILN_BAD_DATA || status == KILN_UNSUPPORTED;
}

static double size_ratio(const Outline *small, const Outline *large, const Value *value)
{
    if (!value || !dtype_is_float(value->type) || !small->shapes[value->id] || !large->shapes[value->id])
        return 0;
    return (double)shape_count(large->shapes[value->id]) / fmax(1, (double)shape_count(small->shapes[value->id]));
}

/* A node gathers an axis up if its result grows less than what it reads. A nested graph or a running sum may, unseen.
 */
static bool gathers_up(const Outline *small, const Outline *large, const Node *node)
{
    double read = 0;
    for (int i = 0; i < node->inputs.count; i++)
        read = fmax(read, size_ratio(small, large, node->inputs.items[i]));
    if (node_has(node, OP_BRANCHES | OP_LOOPS) || (read > 1 && node_has(node, OP_ACCUMULATES)))
        return true;
    const double written = size_ratio(small, large, node_output(node, 0));
    return read > 1 && written > 0 && written < pow(read, 0.75);
}

/* Inputs whose extents depend on each other cannot grow apart, so an axis that cannot grow alone counts as summed. */
static Status find_summed_axes(Tiling *tiling, const Shape *own, Error *err)
{
    const size_t size = tiling->model->graph->inputs.count * sizeof(Shape);
    Outline small = {0}, large;
    bool is_summed[2] = {false, false};
    for (int which = 0; which < 2; which++) {
        tiling->is_summed[which] = true;
        tiling->is_summed[!which] = false;
        const Shape *grown = tiled_shapes(tiling, 0);
        if (!memcmp(grown, own, size))
            continue;
        if (!small.shapes)
            TRY(engine_outline(tiling->arena, tiling->engine, own, &small, err));
        const Status status = engine_outline(tiling->arena, tiling->engine, grown, &large, err);
        if (is_about_shapes(status)) {
            is_summed[which] = true;
            continue;
        }
        TRY(status);
        for (const Node *node = tiling->model->graph->first; node; node = node->next)
            is_summed[which] |= gathers_up(&small, &large, node);
    }
    memcpy(tiling->is_summed, is_summed, sizeof is_summed);
    return KILN_OK;
}

/* How often the largest shapes must be halved for a run of a few seconds on a CPU. */
static Status count_halvings(const Tiling *tiling, int *halvings, Error *err)
{
    enum { MOST_HALVINGS = 24 };
    const double most_flops = 1e11, most_bytes = 512 << 20;
    for (*halvings = 0; *halvings < MOST_HALVINGS; ++*halvings) {
        Outline outline;
        TRY(engine_outline(tiling->arena, tiling->engine, tiled_shapes(tiling, *halvings), &outline, err));
        double flops = 0;
        for (int i = 0; i < outline.plans.count; i++)
            for (int k = 0; k < outline.plans.items[i]->kernels.count; k++)
                flops += kernel_flops(&outline.plans.items[i]->kernels.items[k]);
        const Memory memory = outline_memory(&outline);
        const bool is_too_large = flops > most_flops || (double)(memory.ports + memory.workspace) > most_bytes;
        const size_t size = tiling->model->graph->inputs.count * sizeof(Shape);
        if (!is_too_large || !memcmp(tiled_shapes(tiling, *halvings + 1), tiled_shapes(tiling, *halvings + 2), size))
            break;
    }
    return KILN_OK;
}

/* ---- Data ---- */

/* Repeats or cuts `from` along each axis from `axis` on. */
static void tile(const Tensor *to, int64_t to_at, const Tensor *from, int64_t from_at, int axis)
{
    if (axis == to->shape.rank) {
        const size_t size = dtype_size(to->type);
        memcpy((char *)to->data + to_at * size, (const char *)from->data + from_at * size, size);
        return;
    }
    const int64_t extent = to->shape.dims[axis], period = from->shape.dims[axis];
    for (int64_t i = 0; i < extent; i++)
        tile(to, to_at * extent + i, from, from_at * period + i % period, axis + 1);
}

static Status measure_at(const Tiling *tiling, const Shape *shapes, Magnitude **found, Error *err)
{
    *found = NEW_ARRAY(tiling->arena, Magnitude, tiling->model->value_count);
    Arena *scratch = arena_create(tiling->arena);
    const int count = tiling->model->graph->inputs.count;
    Tensor *inputs = NEW_ARRAY(scratch, Tensor, count);
    for (int i = 0; i < count; i++) {
        const Tensor *own = &tiling->sample.inputs[i];
        inputs[i] = tensor_create(scratch, own->type, &shapes[i]);
        if (shape_count(&own->shape))
            tile(&inputs[i], 0, own, 0, 0);
    }
    const Samples tiled = {tiling->model, .invented = inputs};
    const Status status = add_magnitudes(scratch, tiling->model, &tiled, tiling->options, *found, err);
    arena_destroy(scratch);
    return status;
}

typedef struct Longest {
    const Samples *samples;
    int index;
    int64_t elements;
} Longest;

static Status note_length(void *state, Arena *arena, const Sample *sample, Error *err)
{
    (void)arena, (void)err;
    Longest *longest = state;
    int64_t elements = 0;
    for (int i = 0; i < longest->samples->model->graph->inputs.count; i++)
        elements += shape_count(&sample->inputs[i].shape);
    if (elements > longest->elements)
        *longest = (Longest){longest->samples, sample->index, elements};
    return KILN_OK;
}

/* ---- Growth ---- */

/* Seams between the tiles can raise a value once. Only a sum rises again each time that the extents double. */
static double growth_of(double own, double half, double full, int halvings)
{
    const double per_doubling = half > 0 ? full / half : 1, least_rise = 1.3;
    if (own == 0 || per_doubling < least_rise)
        return 1;
    return fmax(1, full / own * pow(per_doubling, halvings));
}

static Status measure_growth(Tiling *tiling, const Samples *samples, double *growth, Error *err)
{
    if (!tiling->is_summed[0] && sample_rows(samples, &tiling->sample) > 2 &&
        sample_can_be_cut(samples, &tiling->sample)) {
        const Sample whole = tiling->sample;
        tiling->sample = sample_cut(tiling->arena, samples, &whole, (const int64_t[]){0, 1}, 2);
    }
    int halvings;
    Magnitude *own, *half, *full;
    TRY(count_halvings(tiling, &halvings, err));
    TRY(measure_at(tiling, sample_shapes(tiling->arena, samples, &tiling->sample), &own, err));
    TRY(measure_at(tiling, tiled_shapes(tiling, halvings), &full, err));
    const Status status = measure_at(tiling, tiled_shapes(tiling, halvings + 1), &half, err);
    if (is_about_shapes(status) && !halvings)
        half = own;
    else
        TRY(status);
    for (int id = 0; id < tiling->model->value_count; id++)
        growth[id] = growth_of(own[id].largest, half[id].largest, full[id].largest, halvings);
    return KILN_OK;
}

Status find_growth(Arena *arena, const Model *model, const Samples *samples, const EngineOptions *options,
                   const double **growth, Error *err)
{
    *growth = NULL;
    Arena *scratch = arena_create(arena);
    Tiling tiling = {scratch, model, options};
    Longest longest = {samples};
    TRY(samples_visit(scratch, samples, NULL, "", note_length, &longest, err));
    TRY(samples_read(scratch, samples, longest.index, &tiling.sample, err));
    EngineOptions exposed = *options; /* as it is when its values are measured */
    TRY(route_parse(&exposed.device.route, "-attention=decomposed", err));
    TRY(engine_create(scratch, model, &exposed, &tiling.engine, err));
    TRY(find_summed_axes(&tiling, sample_shapes(scratch, samples, &tiling.sample), err));
    if (tiling.is_summed[0] || tiling.is_summed[1]) {
        double *found = NEW_ARRAY(arena, double, model->value_count);
        const Status status = measure_growth(&tiling, samples, found, err);
        if (is_about_shapes(status)) {
            report(&options->device.reporter, KILN_LOG_WARNING,
                   "the largest shapes are not checked, so give some data that has them; on tiled data, %s",
                   err->message);
        } else {
            TRY(status);
            *growth = found;
        }
    }
    arena_destroy(scratch);
    return KILN_OK;
}
