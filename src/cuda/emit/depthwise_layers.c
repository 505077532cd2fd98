#include "cuda/emit/depthwise_layers.h"

#include <string.h>

#include "cuda/emit/operands.h"
#include "primitives/evaluate.h"

/* For one value. A simple operation averages under one, since a bias is free and a clamp takes two values at once. */
static double instructions_for(ScalarOp op)
{
    const bool is_simple =
        op == SCALAR_ADD || op == SCALAR_SUB || op == SCALAR_MUL || op == SCALAR_MIN || op == SCALAR_MAX;
    return scalar_changes_type(op) ? 0 : is_simple ? 0.6 : 5.8;
}

static Layer layer_of(const Kernel *chain, int part)
{
    const Kernel alone = chain_layer(chain, part);
    const Step *first = chain->steps.items + chain->parts.items[part].first_step;
    Layer layer = {&chain->operands[1 + part], part};
    for (const Step *step = first; step < first + chain->parts.items[part].step_count - 1; step++) {
        const bool is_scalar = step->kind == STEP_SCALAR;
        if (step_is_column_vector(&alone, step) && layer.tables < MOST_TABLES)
            layer.tables++;
        else
            layer.depends_on_place |= step_touches_memory(step) || (is_scalar && step->op == SCALAR_CHECK_INDEX);
        layer.instructions += is_scalar ? instructions_for(step->op) : 0;
    }
    return layer;
}

Chain read_chain(const Kernel *kernel)
{
    Chain chain = {.expands = kernel->operands[1].shape.rank == 2};
    const int middle = chain.expands;
    const Kernel depthwise = chain_layer(kernel, middle);
    const int64_t *dims = kernel->operands[0].shape.dims;
    chain.projects = middle + 1 < kernel->parts.count;
    chain.expansion = chain.expands ? layer_of(kernel, 0) : (Layer){0};
    chain.depthwise = layer_of(kernel, middle);
    chain.projection = chain.projects ? layer_of(kernel, middle + 1) : (Layer){0};
    chain.across = window_along(&depthwise, 0);
    chain.down = window_along(&depthwise, 1);
    chain.images = dims[0];
    chain.width = dims[2];
    chain.inputs = dims[3];
    chain.hidden = from_last(&depthwise.space, 0);
    chain.outputs = from_last(&kernel->space, 0);
    chain.slices = ceil_div(chain.hidden, SLICE);
    chain.steps = ceil_div(chain.inputs, SLICE);
    chain.output_run = chain.outputs <= 16 ? 4 : 8;
    chain.padded_outputs = chain.projects ? round_up(chain.outputs, (int64_t)LANES * chain.output_run) : 0;
    return chain;
}

/* ---- Weights, in one block: the expansion's, the taps, the projection's ---- */

static Shape expansion_shape(const Chain *chain)
{
    return SHAPE(SLICE * chain->slices, chain->expands ? SLICE * chain->steps : 0);
}

static Shape taps_shape(const Chain *chain)
{
    return SHAPE(chain->down.taps * chain->across.taps, SLICE * chain->slices);
}

static Shape projection_shape(const Chain *chain)
{
    return SHAPE(chain->padded_outputs, SLICE * chain->slices);
}

/* A layer's weights, each at `place` in a matrix of zeros. */
static Tensor padded_weights(Arena *arena, const Plan *plan, const Layer *layer, Shape shape, Access place)
{
    const Operand *weights = layer->weights;
    const Tensor whole = constant_evaluate(arena, plan->buffers.items[weights->buffer].constant);
    const Tensor padded = tensor_create(arena, weights->type, &shape);
    copy_strided(padded.data, &place, whole.data, &weights->access, &weights->shape, dtype_size(weights->type));
    return padded;
}

/* Writes the words of a matrix in the order that `from` walks them, and returns their end. */
static char *append_words(char *to, const Tensor *matrix, Shape order, Access from)
{
    const Access dense = access_dense(&order);
    copy_strided(to, &dense, matrix->data, &from, &order, 4);
    return to + tensor_bytes(matrix);
}

static Tensor pack(Arena *arena, const Draft *draft)
{
    const Chain chain = read_chain(draft->kernel);
    const Shape first = expansion_shape(&chain), middle = taps_shape(&chain), last = projection_shape(&chain);
    const int64_t hidden = middle.dims[1], count = shape_count(&first) + shape_count(&middle) + shape_count(&last);
    const Tensor packed = tensor_create(arena, draft->kernel->operands[0].type, &SHAPE(count));
    char *next = packed.data;
    if (chain.expands) {
        /* Left fragments by slice, step and lane. A lane's two rows are neighbouring channels. */
        const Tensor rows =
            padded_weights(arena, draft->plan, &chain.expansion, first, (Access){0, {1, first.dims[1]}});
        const int64_t pitch = first.dims[1] / 2;
        next = append_words(next, &rows, SHAPE(chain.slices, chain.steps, 8, 4, 2, 2),
                            (Access){0, {SLICE * pitch, 8, 2 * pitch, 1, 4, pitch}});
    }
    const Tensor taps = padded_weights(arena, draft->plan, &chain.depthwise, middle,
                                       (Access){0, {1, chain.across.taps * hidden, hidden}});
    next = mempcpy(next, taps.data, tensor_bytes(&taps));
    if (chain.projects) {
        /* Pairs of right fragments by span, slice, pair and lane. A lane's sums are then a run of columns. */
        const Tensor rows = padded_weights(arena, draft->plan, &chain.projection, last, (Access){0, {1, hidden}});
        const int64_t pitch = hidden / 2, run = chain.output_run;
        append_words(next, &rows, SHAPE(last.dims[0] / LANES / run, chain.slices, run / 4, 4, 2, 4, 2, 2),
                     (Access){0, {LANES * run * pitch, 8, 4 * pitch, run * pitch, pitch, 1, 2 * pitch, 4}});
    }
    return packed;
}

void add_chain_weights(Draft *draft, const Chain *chain)
{
    const DType type = draft->kernel->operands[0].type;
    const Shape first = expansion_shape(chain), middle = taps_shape(chain);
    draft->packing = PACKED_BY_FAMILY;
    draft->pack = pack;
    add_address(draft, "expansion_weights", PACKED_WEIGHTS, type, 0);
    add_address(draft, "taps", PACKED_WEIGHTS, type, shape_count(&first));
    add_address(draft, "projection_weights", PACKED_WEIGHTS, type, shape_count(&first) + shape_count(&middle));
}
