#include "cpu/families/onednn_layer.h"

#include <dnnl.h>
#include <dnnl_debug.h>
#include <omp.h>
#include <string.h>

#include "base/resources.h"
#include "cpu/families/onednn.h"
#include "cpu/operands.h"
#include "primitives/evaluate.h"

typedef struct OneDnn {
    dnnl_engine_t engine;
} OneDnn;

struct Layer {
    dnnl_engine_t engine;
    dnnl_stream_t stream;
    dnnl_primitive_t convolution;
    dnnl_memory_t source, weights, bias, sums, scratch;
    const_dnnl_primitive_desc_t description;
    dnnl_data_type_t weight_type;
    Shape weight_dims; /* as oneDNN orders them */
    Access weight_layout;
};

typedef struct ConvolutionSteps {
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

static Layout layout_of(Arena *arena, dnnl_data_type_t type, const Shape *shape, const int64_t *strides)
{
    dnnl_memory_desc_t layout;
    check(strides
              ? dnnl_memory_desc_create_with_strides(&layout, (int)shape->rank, shape->dims, type, strides)
              : dnnl_memory_desc_create_with_tag(&layout, (int)shape->rank, shape->dims, type, dnnl_format_tag_any));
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

static Layout layout_of(Arena *arena, dnnl_data_type_t type, const Shape *shape, const int64_t *strides)
{
    dnnl_memory_desc_t *layout = NEW(arena, dnnl_memory_desc_t);
    check(strides ? dnnl_memory_desc_init_by_strides(layout, (int)shape->rank, shape->dims, type, strides)
                  : dnnl_memory_desc_init_by_tag(layout, (int)shape->rank, shape->dims, type, dnnl_format_tag_any));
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

static Layout image_layout(Arena *arena, dnnl_data_type_t type, const Shape *shape)
{
    Access layout;
    const Shape dims = channels_second(shape, &layout);
    return layout_of(arena, type, &dims, layout.strides);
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

static dnnl_memory_t pack_weights(Arena *arena, Arena *scratch, const Layer *layer, const void *weights)
{
    require_spare_memory();
    const Layout plain = layout_of(scratch, layer->weight_type, &layer->weight_dims, layer->weight_layout.strides);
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

/* A matrix of the right type is packed from where it lies, in rows or in columns, with no copy in between. */
static dnnl_memory_t pack_constant(Arena *arena, Arena *scratch, const Plan *plan, Layer layer, const Operand *filters)
{
    const int64_t *dims = filters->shape.dims, *strides = filters->access.strides;
    const Tensor whole = constant_evaluate(scratch, plan->buffers.items[filters->buffer].constant);
    const void *weights = (const char *)whole.data + filters->access.offset * dtype_size(filters->type);
    const bool is_int8 = layer.weight_type == dnnl_s8;
    if ((is_int8 || filters->type == KILN_F32) && layer.weight_dims.rank == 3 && dims[1] == 1 && strides[0] == 1 &&
        strides[2] == dims[0])
        layer.weight_layout = (Access){0, {1, dims[0], dims[0] * dims[2]}};
    else if (is_int8)
        weights = in_order(scratch, whole.data, filters);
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

bool is_layer(const Problem *problem)
{
    const Kernel *kernel = problem->kernel;
    const Operand *right = &kernel->operands[1];
    return kernel->kind == KERNEL_CONV ||
           (kernel->kind == KERNEL_MATMUL && right->shape.rank == 2 && operand_is_constant(problem->plan, right));
}

const char *layer_refusal(const Kernel *kernel)
{
    return kernel->kind == KERNEL_CONV && kernel->space.rank > 5 ? "it takes images of up to three dimensions" : NULL;
}

bool layers_take_int8(void)
{
#ifdef __x86_64__
    return true;
#else
    return false;
#endif
}

LayerForm layer_form(const Kernel *kernel)
{
    const Operand *b = &kernel->operands[1];
    if (kernel->kind == KERNEL_CONV)
        return (LayerForm){kernel->operands[0].shape, kernel->space, *b, kernel->attr.conv};
    const int64_t depth = b->shape.dims[0], width = b->shape.dims[1], rows = shape_count(&kernel->space) / width;
    const Access transposed = {b->access.offset, {b->access.strides[1], 0, b->access.strides[0]}};
    return (LayerForm){SHAPE(1, rows, depth),
                       SHAPE(1, rows, width),
                       {b->buffer, b->type, SHAPE(width, 1, depth), transposed},
                       {.groups = 1, .strides = {1}, .dilations = {1}}};
}

static ConvolutionSteps steps_of(const Convolution *conv)
{
    ConvolutionSteps steps = {0};
    for (int i = 0; i < MAX_SPATIAL_RANK; i++) {
        steps.strides[i] = conv->strides[i];
        steps.gaps[i] = conv->dilations[i] - 1;
        steps.pads_before[i] = conv->pads_before[i];
        steps.pads_after[i] = conv->pads_after[i];
    }
    return steps;
}

static const_dnnl_primitive_attr_t attributes_for(Arena *arena, bool has_swish)
{
    dnnl_primitive_attr_t attr;
    dnnl_post_ops_t steps;
    check(dnnl_primitive_attr_create(&attr));
    arena_own(arena, release_primitive_attr, attr);
    check(dnnl_post_ops_create(&steps));
    arena_own(arena, release_post_ops, steps);
    if (has_swish)
        check(APPEND_SWISH(steps));
    check(dnnl_primitive_attr_set_post_ops(attr, steps));
    check(dnnl_primitive_attr_set_scratchpad_mode(attr, dnnl_scratchpad_mode_user));
    return attr;
}

Layer *layer_create(const Draft *draft, const LayerForm *form)
{
    Arena *arena = draft->arena;
    require_spare_memory();
    Layer *layer = NEW(arena, Layer);
    layer->engine = draft->onednn->engine;
    layer->weight_type = form->is_int8 ? dnnl_s8 : dnnl_f32;
    describe_weights(layer, &form->filters.shape, form->conv.groups);
    const Shape columns = SHAPE(from_last(&form->output, 0));
    const Layout layouts[] = {image_layout(arena, form->is_int8 ? dnnl_u8 : dnnl_f32, &form->input),
                              layout_of(arena, layer->weight_type, &layer->weight_dims, NULL),
                              image_layout(arena, form->is_int8 ? dnnl_s32 : dnnl_f32, &form->output),
                              form->has_bias ? layout_of(arena, dnnl_f32, &columns, (int64_t[MAX_RANK]){1}) : NULL};
    const ConvolutionSteps steps = steps_of(&form->conv);
    dnnl_primitive_desc_t description;
    const int threads_at_work = omp_get_max_threads();
    omp_set_num_threads(draft->threads); /* oneDNN divides the work for as many as there are when it is asked */
    if (describe(&description, layer->engine, layouts, &steps, attributes_for(arena, form->has_swish))) {
        omp_set_num_threads(threads_at_work);
        return NULL;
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
    return layer;
}

void layer_pack_weights(const Draft *draft, Layer *layer, const Operand *filters)
{
    layer->weights = shared_weights(draft, layer, filters);
    draft->task->packs_weights = true;
}

size_t layer_scratch_bytes(const Layer *layer)
{
    return dnnl_memory_desc_get_size(queried(layer, dnnl_query_scratchpad_md));
}

/* A processor with VNNI may still be given older code for some shapes, so this goes by the code's own name, such as
 * "brgconv:avx512_core_vnni". A name that is not known here costs only speed. */
bool layer_may_saturate(const Layer *layer)
{
    static const char *const with_vnni[] = {"vnni", "amx", "avx10", "avx512_core_bf16", "avx512_core_fp16"};
    const char *name;
    check(dnnl_primitive_desc_query(layer->description, dnnl_query_impl_info_str, 0, (void *)&name));
    for (int i = 0; i < COUNT_OF(with_vnni); i++)
        if (strstr(name, with_vnni[i]))
            return false;
    return true;
}

void layer_run(const Layer *layer, Arena *arena, const LayerData *data)
{
    dnnl_memory_t weights = layer->weights ? layer->weights : pack_weights(arena, arena, layer, data->weights);
    check(dnnl_memory_set_data_handle(layer->source, (void *)data->source));
    check(dnnl_memory_set_data_handle(layer->sums, data->sums));
    check(dnnl_memory_set_data_handle(layer->scratch, data->scratch));
    if (layer->bias)
        check(dnnl_memory_set_data_handle(layer->bias, (void *)data->bias));
    const dnnl_exec_arg_t arguments[] = {{DNNL_ARG_SRC, layer->source},
                                         {DNNL_ARG_WEIGHTS, weights},
                                         {DNNL_ARG_DST, layer->sums},
                                         {DNNL_ARG_SCRATCHPAD, layer->scratch},
                                         {DNNL_ARG_BIAS, layer->bias}};
    check(dnnl_primitive_execute(layer->convolution, layer->stream, COUNT_OF(arguments) - !layer->bias, arguments));
}
