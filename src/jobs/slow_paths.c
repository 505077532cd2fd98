#include "jobs/slow_paths.h"

#include "ops/traits.h"

static bool is_quantized_layer(const Node *node)
{
    if (node_has(node, OP_ON_CODES))
        return true;
    /* Weights that are quantized alone are meant to be multiplied in floats. */
    return node_has(node, OP_PRODUCT) && node->inputs.count > 1 &&
           node_has(node->inputs.items[0]->producer, OP_DEQUANTIZES) &&
           node_has(node->inputs.items[1]->producer, OP_DEQUANTIZES);
}

/* A kernel also covers the layer before it, if it reads that through a view. */
static bool covers_any(const Kernel *kernel, const Table *nodes)
{
    for (int i = 0; i < kernel->nodes.count; i++)
        if (table_get_name(nodes, kernel->nodes.items[i]))
            return true;
    return false;
}

void warn_of_slow_layers(Arena *arena, Engine *engine)
{
    const EngineOptions *options = engine_options(engine);
    Arena *scratch = arena_create(arena);
    Table quantized = {0}, unquantized = {0};
    for (Node *node = engine_model(engine)->graph->first; node; node = node->next)
        if (is_quantized_layer(node) || node_has(node, OP_PRODUCT))
            table_set_name(scratch, is_quantized_layer(node) ? &quantized : &unquantized, node->name, node);
    Outline outline = {0};
    if (quantized.count && !route_is(&options->device.route, KNOB_NARROW_PRODUCTS, "off"))
        (void)engine_outline(scratch, engine, options->shapes.opt, &outline, &(Error){0});
    const char *first = NULL, *type = NULL;
    int count = 0;
    for (int i = 0; i < outline.plans.count; i++) {
        const Kernels *kernels = &outline.plans.items[i]->kernels;
        for (const Kernel *kernel = kernels->items; kernel < kernels->items + kernels->count; kernel++) {
            const bool is_wide = (kernel->kind == KERNEL_MATMUL || kernel->kind == KERNEL_CONV) &&
                                 dtype_size(kernel->operands[0].type) > 1;
            if (!is_wide || covers_any(kernel, &unquantized))
                continue;
            for (int j = 0; j < kernel->nodes.count; j++) {
                if (table_get_name(&quantized, kernel->nodes.items[j]) && !count++) {
                    first = kernel->nodes.items[j];
                    type = kernel_precision(kernel);
                }
            }
        }
    }
    if (count)
        report(&options->device.reporter, KILN_LOG_WARNING,
               "%d quantized layer(s) fit no 8-bit kernel, which needs one scale for the activation and "
               "at most one for each output; \"%s\", for one, runs more slowly in %s. kiln repair --data mends that",
               count, first, type);
    arena_destroy(scratch);
}

double warn_of_fallbacks(Arena *arena, Engine *engine)
{
    const double worth_saying = 0.1;
    Arena *scratch = arena_create(arena);
    Outline outline = {0};
    (void)engine_typical_outline(scratch, engine, &outline, &(Error){0});
    const Kernel *slowest = NULL;
    double all = 0, plain = 0;
    for (int i = 0; i < outline.plans.count; i++) {
        const Kernels *kernels = &outline.plans.items[i]->kernels;
        for (const Kernel *kernel = kernels->items; kernel < kernels->items + kernels->count; kernel++) {
            all += kernel->tactic->microseconds;
            if (!family_is_fallback(kernel->tactic->family))
                continue;
            plain += kernel->tactic->microseconds;
            if (!slowest || kernel->tactic->microseconds > slowest->tactic->microseconds)
                slowest = kernel;
        }
    }
    const double share = slowest ? plain / all : 0;
    if (share > worth_saying)
        report(&engine_options(engine)->device.reporter, KILN_LOG_WARNING,
               "plain kernels, which are slow, take about %.0f%% of the time. The slowest is the %s of \"%s\": %s. "
               "kiln inspect lists them all",
               100 * share, kernel_kind_name(slowest->kind), slowest->nodes.count ? slowest->nodes.items[0] : "",
               slowest->refusal.reason ? slowest->refusal.reason : "no faster family is made for it");
    arena_destroy(scratch);
    return share;
}
