/* Convolutions through oneDNN, in FP32. A product by a constant matrix is a convolution of one tap, which is the one
 * form that has packed weights on every processor. */
#include "cpu/families/onednn.h"

#include <dnnl.h>
#include <dnnl_debug.h>
#include <omp.h>

#include "base/resources.h"
#include "cpu/costs.h"
#include "cpu/families/onednn_prefix.h"
#include "cpu/float_sums.h"
#include "cpu/operands.h"
#include "cpu/steps.h"
#include "primitives/evaluate.h"

typedef struct OneDnn {
    dnnl_engine_t engine;
} OneDnn;

typedef struct Layer {
    dnnl_engine_t engine;
    dnnl_stream_t stream;
    dnnl_primitive_t convolution;
    dnnl_memory_t source, weights, bias, sums, scratch;
    Prefix prefix;
    const_dnnl_primitive_desc_t description;
    Shape weight_dims; /* as oneDNN orders them */
    Access weight_layout;
    size_t sums_at, scratch_at;
} Layer;

typedef struct ConvolutionSteps {
    int64_t groups;
    dnnl_dims_t strides, gaps, pads_before, pads_after;
} ConvolutionSteps;

static void check(dnnl_status_t status)
{
    if (status != dnnl_success)
        raise_error(status == dnnl_out_of_memory ? KILN_NO_MEMORY : KILN_INTERNAL, "oneDNN failed: %s",
                    dnnl_status2str(status));
}

#define OWNER(kind, Handle)                    \
    static void release_##kind(void *handle)   \
    {                                          \
        dnnl_##kind##_destroy((Handle)handle); \
    }

OWNER(engine, dnnl_engine_t)
OWNER(stream, dnnl_stream_t)
OWNER(memory, dnnl_memory_t)
OWNER(primitive, dnnl_primitive_t)
OWNER(primitive_desc, dnnl_primitive_desc_t)
OWNER(post_ops, dnnl_post_ops_t)
OWNER(primitive_attr, dnnl_primitive_attr_t)

OneDnn *onednn_open(Arena *arena)
{
    OneDnn *onednn = NEW(arena, OneDnn);
    require_spare_memory();
    check(dnnl_engine_create(&onednn->engine, dnnl_cpu, 0));
    arena_own(arena, release_engine, onednn->engine);
    return onednn;
}

/* ---- Where versions 2 and 3 differ. Null strides leave the layout to the library. ---- */

#if DNNL_VERSION_MAJOR >= 3
typedef const_dnnl_memory_desc_t Layout;
OWNER(memory_desc, dnnl_memory_desc_t)
#define APPEND_SWISH(steps) dnnl_post_ops_append_eltwise(steps, dnnl_eltwise_swish, 1, 0)

static Layout layout_of(Arena *arena, const Shape *shape, const int64_t *strides)
{
    dnnl_memory_desc_t layout;
    check(strides ? dnnl_memory_desc_create_with_strides(&layout, (int)shape->rank, shape->dims, dnnl_f32, strides)
                  : dnnl_memory_desc_create_with_tag(&layout, (int)shape->rank, shape->dims, dnnl_f32,
                                                     dnnl_format_tag_any));
    arena_own(arena, release_memory_desc, layout);
    return layout;
}

static dnnl_status_t describe(dnnl_primitive_desc_t *result, dnnl_engine_t engine, const Layout *layouts,
                              const ConvolutionSteps *conv, const_dnnl_primitive_attr_t attr)
{
    return dnnl_convolution_forward_primitive_desc_create(
        result, engine, dnnl_forward_inference, dnnl_convolution_direct, layouts[0], layouts[1], layouts[3], layouts[2],
        conv->strides, conv->gaps, conv->pads_before, conv->pads_after, attr);
}
#else
typedef const dnnl_memory_desc_t *Layout;
#define APPEND_SWISH(steps) dnnl_post_ops_append_eltwise(steps, 1, dnnl_eltwise_swish, 1, 0)

static Layout layout_of(Arena *arena, const Shape *shape, const int64_t *strides)
{
    dnnl_memory_desc_t *layout = NEW(arena, dnnl_memory_desc_t);
    check(strides ? dnnl_memory_desc_init_by_strides(layout, (int)shape->rank, shape->dims, dnnl_f32, strides)
                  : dnnl_memory_desc_init_by_tag(layout, (int)shape->rank, shape->dims, dnnl_f32, dnnl_format_tag_any));
    return layout;
}

static dnnl_status_t describe(dnnl_primitive_desc_t *result, dnnl_engine_t engine, const Layout *layouts,
                              const ConvolutionSteps *conv, const_dnnl_primitive_attr_t attr)
{
    dnnl_convolution_desc_t operation;
    const dnnl_status_t status = dnnl_dilated_convolution_forward_desc_init(
        &operation, dnnl_forward_inference, dnnl_convolution_direct, layouts[0], layouts[1], layouts[3], layouts[2],
        conv->strides, conv->gaps, conv->pads_before, conv->pads_after);
    return status ? status : dnnl_primitive_desc_create(result, &operation, attr, engine, NULL);
}
#endif

/* ---- Layouts ---- */

/* From a shape with its channels last to oneDNN's order of axes, and strides. */
static Shape channels_second(const Shape *shape, Access *layout)
{
    Shape dims = *shape;
    for (int axis = 0, last = (int)shape->rank - 1; axis <= last; axis++) {
        const int at = axis == last ? 1 : axis + (axis > 0);
        dims.dims[at] = shape->dims[axis];
        layout->strides[at] = shape_span(shape, axis + 1, shape->rank);
    }
    return dims;
}

static Layout image_layout(Arena *arena, const Shape *shape)
{
    Access layout;
    const Shape dims = channels_second(shape, &layout);
    return layout_of(arena, &dims, layout.strides);
}

static void describe_weights(Layer *layer, const Shape *shape, int64_t groups)
{
    Shape *dims = &layer->weight_dims;
    int64_t *strides = layer->weight_layout.strides;
    *dims = channels_second(shape, &layer->weight_layout);
    if (groups == 1)
        return;
    for (int64_t axis = dims->rank++; axis > 0; axis--) {
        dims->dims[axis] = dims->dims[axis - 1];
        strides[axis] = strides[axis - 1];
    }
    dims->dims[0] = groups;
    strides[0] *= dims->dims[1] /= groups;
}

static Layout queried(const Layer *layer, dnnl_query_t what)
{
    return dnnl_primitive_desc_query_md(layer->description, what, 0);
}

static dnnl_memory_t memory_for(Arena *arena, const Layer *layer, Layout layout, const void *data)
{
    dnnl_memory_t memory;
    check(dnnl_memory_create(&memory, layout, layer->engine, (void *)data));
    arena_own(arena, release_memory, memory);
    return memory;
}

static dnnl_primitive_t instantiate(Arena *arena, const_dnnl_primitive_desc_t description)
{
    dnnl_primitive_t made;
    check(dnnl_primitive_create(&made, description));
    arena_own(arena, release_primitive, made);
    return made;
}

static dnnl_memory_t pack_weights(Arena *arena, Arena *scratch, const Layer *layer, const float *weights)
{
    require_spare_memory();
    const Layout plain = layout_of(scratch, &layer->weight_dims, layer->weight_layout.strides);
    const Layout wanted = queried(layer, dnnl_query_weights_md);
    dnnl_memory_t packed = memory_for(arena, layer, wanted, arena_alloc(arena, dnnl_memory_desc_get_size(wanted), 1));
    dnnl_primitive_desc_t reorder;
    require_spare_memory();
    check(dnnl_reorder_primitive_desc_create(&reorder, plain, layer->engine, wanted, layer->engine, NULL));
    arena_own(scratch, release_primitive_desc, reorder);
    const dnnl_exec_arg_t arguments[] = {{DNNL_ARG_FROM, memory_for(scratch, layer, plain, weights)},
                                         {DNNL_ARG_TO, packed}};
    check(dnnl_primitive_execute(instantiate(scratch, reorder), layer->stream, COUNT_OF(arguments), arguments));
    return packed;
}

/* A matrix in FP32 is packed from where it lies, in rows or in columns, with no copy in between. */
static dnnl_memory_t pack_constant(Arena *arena, Arena *scratch, const Plan *plan, Layer layer, const Operand *filters)
{
    const int64_t *dims = filters->shape.dims, *strides = filters->access.strides;
    const Tensor whole = constant_evaluate(scratch, plan->buffers.items[filters->buffer].constant);
    const float *weights = (const float *)whole.data + filters->access.offset;
    if (filters->type == KILN_F32 && layer.weight_dims.rank == 3 && dims[1] == 1 && strides[0] == 1 &&
        strides[2] == dims[0])
        layer.weight_layout = (Access){0, {1, dims[0], dims[0] * dims[2]}};
    else
        weights = as_floats(whole.data, filters, arena_alloc(scratch, operand_room(filters), 1));
    dnnl_memory_t packed = pack_weights(arena, scratch, &layer, weights);
    tensor_drop_pages(&whole);
    return packed;
}

/* Other input shapes may want other layouts, so the same weights can be packed in a few ways. */
static dnnl_memory_t shared_weights(const Draft *draft, const Layer *layer, const Operand *filters)
{
    for (uint64_t key = operand_key(draft->plan, filters);; key++) {
        Shared *shared = share(draft->arena, draft->sharing, key);
        Arena *scratch = begin_filling(draft->arena, shared);
        if (scratch) {
            shared->contents = pack_constant(shared->arena, scratch, draft->plan, *layer, filters);
            arena_destroy(scratch);
        }
        Layout layout;
        check(dnnl_memory_get_memory_desc(shared->contents, &layout));
        if (dnnl_memory_desc_equal(layout, queried(layer, dnnl_query_weights_md)))
            return shared->contents;
    }
}

/* ---- Preparing and running ---- */

static Status run_convolution(const Task *task, const Run *run, Error *err)
{
    (void)err;
    const Layer *layer = task->state;
    const Operand *filters = &task->kernel->operands[1];
    dnnl_memory_t weights = layer->weights;
    if (!weights)
        weights = pack_weights(run->arena, run->arena, layer,
                               operand_floats(run, filters, arena_alloc(run->arena, operand_room(filters), 1)));
    float *sums = steps_can_be_in_place(task->kernel) ? steps_in_place(task->steps, run)
                                                      : (float *)(run->scratch + layer->sums_at);
    check(dnnl_memory_set_data_handle(layer->source,
                                      (void *)operand_floats(run, &task->kernel->operands[0], (float *)run->scratch)));
    check(dnnl_memory_set_data_handle(layer->sums, sums));
    check(dnnl_memory_set_data_handle(layer->scratch, run->scratch + layer->scratch_at));
    const dnnl_exec_arg_t arguments[] = {{DNNL_ARG_SRC, layer->source},
                                         {DNNL_ARG_WEIGHTS, weights},
                                         {DNNL_ARG_DST, layer->sums},
                                         {DNNL_ARG_SCRATCHPAD, layer->scratch},
                                         {DNNL_ARG_BIAS, layer->bias}};
    const Step *bias = layer->prefix.bias;
    if (bias)
        check(dnnl_memory_set_data_handle(layer->bias, (float *)run->addresses[bias->buffer] + bias->access.offset));
    check(dnnl_primitive_execute(layer->convolution, layer->stream, COUNT_OF(arguments) - !bias, arguments));
    if (!layer->prefix.is_all || !steps_can_be_in_place(task->kernel))
        steps_run(task->steps, run, sums);
    return KILN_OK;
}

typedef struct AsConvolution {
    Shape input, output;
    Operand filters;
    ConvolutionSteps conv;
} AsConvolution;

static void express_as_convolution(const Kernel *kernel, AsConvolution *shapes)
{
    const Operand *b = &kernel->operands[1];
    *shapes = (AsConvolution){kernel->operands[0].shape, kernel->space, *b, {kernel->attr.conv.groups}};
    for (int i = 0; i < MAX_SPATIAL_RANK; i++) {
        shapes->conv.strides[i] = kernel->attr.conv.strides[i];
        shapes->conv.gaps[i] = kernel->attr.conv.dilations[i] - 1;
        shapes->conv.pads_before[i] = kernel->attr.conv.pads_before[i];
        shapes->conv.pads_after[i] = kernel->attr.conv.pads_after[i];
    }
    if (kernel->kind == KERNEL_CONV)
        return;
    const int64_t depth = b->shape.dims[0], width = b->shape.dims[1], rows = shape_count(&kernel->space) / width;
    *shapes = (AsConvolution){SHAPE(1, rows, depth),
                              SHAPE(1, rows, width),
                              {b->buffer,
                               b->type,
                               SHAPE(width, 1, depth),
                               {b->access.offset, {b->access.strides[1], 0, b->access.strides[0]}}},
                              {.groups = 1, .strides = {1}}};
}

static const_dnnl_primitive_attr_t attributes_for(Arena *arena, const Prefix *prefix)
{
    dnnl_primitive_attr_t attr;
    dnnl_post_ops_t steps;
    check(dnnl_primitive_attr_create(&attr));
    arena_own(arena, release_primitive_attr, attr);
    check(dnnl_post_ops_create(&steps));
    arena_own(arena, release_post_ops, steps);
    if (prefix->has_swish)
        check(APPEND_SWISH(steps));
    check(dnnl_primitive_attr_set_post_ops(attr, steps));
    check(dnnl_primitive_attr_set_scratchpad_mode(attr, dnnl_scratchpad_mode_user));
    return attr;
}

/* For the results, if they cannot go where they will be stored. */
static size_t sums_room(const Kernel *kernel)
{
    return steps_can_be_in_place(kernel) ? 0 : round_up(shape_count(&kernel->space), BUFFER_ALIGNMENT) * sizeof(float);
}

static bool applies(const Problem *problem)
{
    const Kernel *kernel = problem->kernel;
    const Operand *right = &kernel->operands[1];
    return kernel->kind == KERNEL_CONV ||
           (kernel->kind == KERNEL_MATMUL && right->shape.rank == 2 && operand_is_constant(problem->plan, right));
}

static const char *refuses(const Problem *problem)
{
    if (problem->kernel->kind == KERNEL_CONV && problem->kernel->space.rank > 5)
        return "it takes images of up to three dimensions";
    return float_sums_refusal(problem);
}

static void offer(const Problem *problem, Tactics *tactics)
{
    const Kernel *kernel = problem->kernel;
    const bool has_groups = kernel->kind == KERNEL_CONV && kernel->attr.conv.groups > 1;
    add_tactic(tactics, 0, cpu_microseconds(problem, has_groups ? 0.2 : 0.7), "%s", float_sums_name(kernel));
}

/* It leaves the task without `run` if the library has no code for it after all. */
static void write_task(Draft *draft, const Tactic *tactic)
{
    (void)tactic;
    Arena *arena = draft->arena;
    Task *task = draft->task;
    task->kernel = with_float_sums(arena, task->kernel);
    AsConvolution shapes;
    express_as_convolution(task->kernel, &shapes);
    require_spare_memory();
    Layer *layer = task->state = NEW(arena, Layer);
    layer->engine = draft->onednn->engine;
    layer->prefix = take_prefix(arena, task->kernel);
    describe_weights(layer, &shapes.filters.shape, shapes.conv.groups);
    const Layout layouts[] = {
        image_layout(arena, &shapes.input), layout_of(arena, &layer->weight_dims, NULL),
        image_layout(arena, &shapes.output),
        layer->prefix.bias ? layout_of(arena, &SHAPE(from_last(&shapes.output, 0)), (int64_t[MAX_RANK]){1}) : NULL};
    dnnl_primitive_desc_t description;
    const int threads_at_work = omp_get_max_threads();
    omp_set_num_threads(draft->threads); /* oneDNN divides the work for as many as there are when it is asked */
    if (describe(&description, layer->engine, layouts, &shapes.conv, attributes_for(arena, &layer->prefix))) {
        omp_set_num_threads(threads_at_work);
        return;
    }
    arena_own(arena, release_primitive_desc, description);
    layer->description = description;
    check(dnnl_stream_create(&layer->stream, layer->engine, dnnl_stream_default_flags));
    arena_own(arena, release_stream, layer->stream);
    layer->convolution = instantiate(arena, description);
    omp_set_num_threads(threads_at_work);
    layer->source = memory_for(arena, layer, layouts[0], NULL);
    layer->sums = memory_for(arena, layer, layouts[2], NULL);
    layer->scratch = memory_for(arena, layer, queried(layer, dnnl_query_scratchpad_md), NULL);
    layer->bias = layouts[3] ? memory_for(arena, layer, layouts[3], NULL) : NULL;
    task->steps = steps_prepare(arena, &layer->prefix.rest);
    task->packs_weights = operand_is_constant(draft->plan, &shapes.filters);
    if (task->packs_weights)
        layer->weights = shared_weights(draft, layer, &shapes.filters);
    layer->sums_at = operand_room(&task->kernel->operands[0]);
    layer->scratch_at = layer->sums_at + sums_room(task->kernel);
    task->scratch_bytes = layer->scratch_at + dnnl_memory_desc_get_size(queried(layer, dnnl_query_scratchpad_md));
    task->run = run_convolution;
}

const Family cpu_onednn_family = {"onednn", applies, refuses, .offer = offer, .write = write_task};
