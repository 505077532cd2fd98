/* A custom operator, from the source that its plug-in gives. */
#include "primitives/custom.h"

#include "cuda/emit/costs.h"
#include "cuda/emit/draft.h"

static bool applies(const Problem *problem)
{
    return problem->kernel->kind == KERNEL_CUSTOM;
}

static void offer(const Problem *problem, Tactics *tactics)
{
    add_tactic(tactics, 0, LAUNCH_MICROSECONDS + memory_microseconds(problem), "plug-in");
}

static bool is_within(int64_t number, int64_t lowest, int64_t highest)
{
    return number >= lowest && number <= highest;
}

static Status ask_for_launch(const CustomCall *call, kiln_plugin_launch *launch, Error *err)
{
    enum { MOST_THREADS = 1024 };
    if (!call->definition->launch)
        return fail(err, KILN_UNSUPPORTED, "its plug-in has no kernel for the GPU; use --device cpu");
    TRY(custom_outcome(call->definition->launch(&call->node, launch, err), err));
    if (!launch->source || launch->blocks < 1 || !is_within(launch->threads, 1, MOST_THREADS) ||
        launch->shared_bytes < 0 || !is_within(launch->integer_count, 0, KILN_PLUGIN_MAX_NUMBERS) ||
        !is_within(launch->float_count, 0, KILN_PLUGIN_MAX_NUMBERS))
        return fail(
            err, KILN_BAD_USAGE,
            "its plug-in's launch needs a source, a block or more, from 1 to %d threads, and up to %d numbers of "
            "each kind",
            MOST_THREADS, KILN_PLUGIN_MAX_NUMBERS);
    return KILN_OK;
}

/* One that is empty or left out gets a null pointer. */
static const char *add_tensor(Draft *draft, const Operand *place, int64_t byte_offset)
{
    if (!place)
        return add_number(draft, NULL, KILN_U64, (Scalar){.integer = 0});
    byte_offset += place->access.offset * dtype_size(place->type);
    return add_address(draft, NULL, place->buffer, KILN_U8, byte_offset);
}

static void write_kernel(Draft *draft, const Tactic *tactic)
{
    (void)tactic;
    const Kernel *kernel = draft->kernel;
    const CustomCall *call = kernel->attr.custom.call;
    kiln_plugin_launch launch = {0};
    Error err = {0};
    const Status status = ask_for_launch(call, &launch, &err);
    if (status != KILN_OK)
        raise_error(status, "node \"%s\" (%s): %s", call->name, call->definition->name, err.message);
    draft->template = "custom.cu";
    draft->blocks = launch.blocks;
    draft->shared_bytes = launch.shared_bytes;
    define(draft, "THREADS", draft->threads = launch.threads);

    Text list = text_create(draft->arena);
    for (int i = 0; i < call->node.input_count; i++)
        text_format(&list, ", Pointer(%s)",
                    add_tensor(draft, call->operands[i] < 0 ? NULL : &kernel->operands[call->operands[i]], 0));
    for (int i = call->node.input_count; i < call->definition->max_inputs; i++)
        text_format(&list, ", nullptr");
    for (int i = 0; i < call->node.output_count; i++)
        text_format(&list, ", Pointer(%s)",
                    add_tensor(draft, call->offsets[i] < 0 ? NULL : &kernel->result, call->offsets[i]));
    for (int i = 0; i < launch.integer_count; i++)
        text_format(&list, ", %s", add_number(draft, NULL, KILN_I64, (Scalar){.integer = launch.integers[i]}));
    for (int i = 0; i < launch.float_count; i++)
        text_format(&list, ", %s", add_number(draft, NULL, KILN_F32, (Scalar){.real = launch.floats[i]}));
    EMIT(draft, "namespace plugin {\n%s\n}\n#define PLUGIN_ARGUMENTS %s\n", launch.source, list.chars + 2);
}

const Family custom_family = {"custom", applies, .offer = offer, .write = write_kernel};
