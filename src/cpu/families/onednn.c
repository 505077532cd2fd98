/* Convolutions, and products by weights, through oneDNN in FP32. */
#include "cpu/costs.h"
#include "cpu/families/onednn_layer.h"
#include "cpu/families/onednn_prefix.h"
#include "cpu/float_sums.h"
#include "cpu/operands.h"
#include "cpu/steps.h"

typedef struct FloatLayer {
    Layer *layer;
    Prefix prefix;
    size_t sums_at, scratch_at;
} FloatLayer;

static Status run_convolution(const Task *task, const Run *run, Error *err)
{
    (void)err;
    const FloatLayer *state = task->state;
    const Operand *filters = &task->kernel->operands[1];
    const Step *bias = state->prefix.bias;
    const bool is_in_place = steps_can_be_in_place(task->kernel);
    LayerData data = {operand_floats(run, &task->kernel->operands[0], (float *)run->scratch),
                      is_in_place ? steps_in_place(task->steps, run) : (float *)(run->scratch + state->sums_at),
                      run->scratch + state->scratch_at};
    if (bias)
        data.bias = (const float *)run->addresses[bias->buffer] + bias->access.offset;
    if (!task->packs_weights)
        data.weights = operand_floats(run, filters, arena_alloc(run->arena, operand_room(filters), 1));
    layer_run(state->layer, run->arena, &data);
    if (!state->prefix.is_all || !is_in_place)
        steps_run(task->steps, run, data.sums);
    return KILN_OK;
}

/* For the results, if they cannot go where they will be stored. */
static size_t sums_room(const Kernel *kernel)
{
    return steps_can_be_in_place(kernel) ? 0 : round_up(shape_count(&kernel->space), BUFFER_ALIGNMENT) * sizeof(float);
}

static const char *refuses(const Problem *problem)
{
    const char *reason = layer_refusal(problem->kernel);
    return reason ? reason : float_sums_refusal(problem);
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
    FloatLayer *state = task->state = NEW(arena, FloatLayer);
    state->prefix = take_prefix(arena, task->kernel);
    LayerForm form = layer_form(task->kernel);
    form.has_bias = state->prefix.bias;
    form.has_swish = state->prefix.has_swish;
    state->layer = layer_create(draft, &form);
    if (!state->layer)
        return;
    task->steps = steps_prepare(arena, &state->prefix.rest);
    if (operand_is_constant(draft->plan, &form.filters))
        layer_pack_weights(draft, state->layer, &form.filters);
    state->sums_at = operand_room(&task->kernel->operands[0]);
    state->scratch_at = state->sums_at + sums_room(task->kernel);
    task->scratch_bytes = state->scratch_at + layer_scratch_bytes(state->layer);
    task->run = run_convolution;
}

const Family cpu_onednn_family = {"onednn", is_layer, refuses, .offer = offer, .write = write_task};
