#include "plan/plan.h"

#include "base/file.h"
#include "base/json.h"
#include "passes/passes.h"
#include "plan/chains.h"
#include "plan/epilogues.h"
#include "plan/groups.h"
#include "plan/memory.h"
#include "plan/moments.h"
#include "plan/neighbours.h"
#include "plan/selector.h"
#include "plan/siblings.h"
#include "plan/sites.h"
#include "plan/twins.h"

typedef struct Pass {
    Knob knob; /* which names it, and whose value "off" skips it */
    Rule *rule;
} Pass;

static const Pass PASSES[] = {
    {KNOB_UNROLL_RECURRENCES, unroll_recurrences},
    {KNOB_SPLIT_SORTS, split_sorts},
    {KNOB_SIMPLIFY, simplify},
    {KNOB_CONV_AS_MATMUL, conv_as_matmul},
    {KNOB_ATTENTION, fuse_attention},
    {KNOB_SIGN_CODES, sign_codes},
    {KNOB_NARROW_PRODUCTS, narrow_products},
    {KNOB_INTERLEAVE_PHASES, interleave_phases},
    {KNOB_NARROW_TO_GATHERS, narrow_to_gathers},
    {KNOB_NARROW_TO_SLICES, narrow_to_slices},
    {KNOB_DOT_PRODUCTS, dot_products},
    {KNOB_GATHER_ROWS, gather_rows},
    {KNOB_ATTENTION, pad_keys},
    {KNOB_SINK_VIEWS, sink_views},
    {KNOB_ENLARGE_LAST, enlarge_last},
    {KNOB_CHAIN_PRODUCTS, chain_products},
    {KNOB_GATE_WEIGHTS, gate_weights},
    {KNOB_QUANTIZE_PIECES, quantize_pieces},
    {KNOB_FOLD_TAPS, fold_taps},
    {KNOB_SIMPLIFY, simplify},
    {KNOB_REGROUP_GELU, regroup_gelu},
    {KNOB_FOLD_AFFINE, fold_affine},
    {KNOB_FOLD_FACTORS, fold_factors},
    {KNOB_MERGE_BRANCHES, merge_branches},
    {KNOB_JOIN_QUANTIZERS, join_quantizers},
    {KNOB_PAIR_GATES, pair_gates},
    {KNOB_MERGE_PRODUCTS, merge_products},
    {KNOB_MERGE_PRODUCTS, merge_activated},
    {KNOB_FOLD_NORMS, fold_norms},
    {KNOB_SWAP_HALVES, swap_halves},
    {KNOB_SAMPLE_IN_PLACE, sample_in_place},
    {KNOB_SPLIT_REDUCTIONS, split_reductions},
    {KNOB_WIDEN_PIECES, widen_pieces},
    {KNOB_POOL_SUMS, pool_sums},
    {KNOB_FUSE, nest_concatenations},
    {KNOB_KEEP_PACKED, keep_packed},
};

static Status save(Arena *scratch, const PlanOptions *options, const char *name, Text text, Error *err)
{
    return file_write(scratch, arena_format(scratch, "%s/%s", options->debug_dir, name), text.chars, text.length, err);
}

static Status save_program(Arena *scratch, const Program *program, int number, const char *pass,
                           const PlanOptions *options, Error *err)
{
    if (!options->debug_dir)
        return KILN_OK;
    Text text = text_create(scratch);
    program_print(program, &text);
    return save(scratch, options, arena_format(scratch, "%d-%s.txt", number, pass), text, err);
}

static void allow_packing(Rewriter *rewriter, const Hardware *hardware, const Route *route)
{
    rewriter->packs_weights = route_is(route, KNOB_KEEP_PACKED, "everywhere") ||
                              (hardware->reads_packed && route_is(route, KNOB_KEEP_PACKED, "on"));
    rewriter->multiplies_packed_fp16 = hardware->reads_packed && !route_is(route, KNOB_TENSOR_CORES, "off");
    rewriter->multiplies_packed_bf16 = rewriter->multiplies_packed_fp16 && hardware->has_bf16;
}

static Status run_passes(Arena *arena, Arena *scratch, const Program **program, const PlanOptions *options, Plan *plan,
                         Error *err)
{
    TRY(add_context(err, program_verify(*program, err), "after the pass lower"));
    TRY(save_program(scratch, *program, 0, "lower", options, err));
    Rewriter rewriter = {
        .assumes_large = options->assumes_large,
        .rounds_every_step = route_is(&options->route, KNOB_ROUNDING, "every"),
        .decomposes_attention = route_is(&options->route, KNOB_ATTENTION, "decomposed"),
        .has_clusters = options->selector->hardware.has_wgmma,
        .widens_fp16 = options->selector->hardware.widens_fp16,
        .has_phases = options->selector->hardware.has_phases,
        .most_recurrent_bytes = route_is(&options->route, KNOB_UNROLL_RECURRENCES, "always")
                                    ? 1
                                    : options->selector->hardware.most_recurrent_bytes,
        .pairs_columns = options->selector->hardware.pairs_columns && route_is(&options->route, KNOB_FUSE, "on") &&
                         !route_is(&options->route, KNOB_TENSOR_CORES, "off"),
        .shared_bytes = options->selector->hardware.shared_bytes,
        .splits_sorts =
            options->selector->hardware.shared_bytes > 0 || route_is(&options->route, KNOB_SPLIT_SORTS, "always"),
        .pools_sums = options->selector->hardware.has_wgmma && route_is(&options->route, KNOB_TENSOR_CORES, "on"),
        .notes = &plan->attention,
        .notes_arena = arena};
    allow_packing(&rewriter, &options->selector->hardware, &options->route);
    Program *copy = NULL; /* the caller's program must stay as it is */
    for (int i = 0; i < COUNT_OF(PASSES); i++) {
        if (is_off_everywhere(&options->route, PASSES[i].knob))
            continue;
        const char *name = knob_info(PASSES[i].knob)->name;
        const SitedRule sited = {PASSES[i].rule, PASSES[i].knob, &options->route, plan};
        Rule *rule = knob_info(sited.knob)->has_sites ? apply_at_sites : sited.rule;
        rewriter.sited = &sited;
        if (!copy || rule_changes_program(copy, rule, rewriter)) {
            Arena *previous = copy ? copy->arena : NULL;
            *program = copy = rewrite_program(arena_create(arena), *program, rule, rewriter);
            arena_destroy(previous);
            TRY(add_context(err, program_verify(copy, err), "after the pass %s", name));
        }
        TRY(save_program(scratch, copy, i + 1, name, options, err));
    }
    return KILN_OK;
}

/* Makes a kernel that copies an operand into the layout that the back end asks for. */
static Kernel copy_operand(Arena *arena, Plan *plan, const Kernel *reader, Operand *operand, const Access *layout)
{
    Kernel copy = {KERNEL_MAP, operand->shape, .nodes = reader->nodes};
    int64_t count = 1;
    for (int axis = 0; axis < copy.space.rank; axis++) {
        count = max_i64(count, layout->strides[axis] * copy.space.dims[axis]);
        copy.space.dims[axis] = layout->strides[axis] ? copy.space.dims[axis] : 1;
    }
    PUSH(arena, copy.steps, (Step){STEP_LOAD, operand->type, .buffer = operand->buffer, .access = operand->access});
    operand->buffer = add_buffer(arena, plan, (Buffer){BUFFER_WORKSPACE, operand->type, count});
    operand->access = *layout;
    PUSH(arena, copy.steps,
         (Step){STEP_STORE, operand->type, .in_count = 1, .buffer = operand->buffer, .access = *layout});
    arrange_axes(arena, &copy, 0);
    return copy;
}

static void add_wanted_copies(Arena *arena, Plan *plan, const PlanOptions *options)
{
    const Kernel *kernels = plan->kernels.items;
    const int count = plan->kernels.count;
    plan->kernels = (Kernels){0};
    for (int k = 0; k < count; k++) {
        Kernel kernel = kernels[k];
        const int strided = kernel.steps.count ? kernel.operand_count : 0; /* the operands of other kernels are dense */
        for (int i = 0; i < strided; i++) {
            Access layout = {0};
            const Problem problem = selector_problem(options->selector, plan, &kernel);
            if (selector_wants_layout(options->selector, &problem, i, &layout)) {
                const Kernel copy = copy_operand(arena, plan, &kernel, &kernel.operands[i], &layout);
                PUSH(arena, plan->kernels, copy);
            }
        }
        PUSH(arena, plan->kernels, kernel);
    }
}

static bool has_narrow_products(const Plan *plan)
{
    for (const Kernel *kernel = plan->kernels.items; kernel < plan->kernels.items + plan->kernels.count; kernel++)
        if (kernel_flops(kernel) > 0 && dtype_size(kernel->operands[0].type) <= 2)
            return true;
    return false;
}

/* A cache keeps the end of what the last large kernel wrote, so the next one starts there. */
void alternate_directions(Plan *plan)
{
    const double large = 8 << 20; /* in bytes */
    bool is_backward = true;
    for (Kernel *kernel = plan->kernels.items; kernel < plan->kernels.items + plan->kernels.count; kernel++) {
        const Kernel *twin = first_twin(kernel);
        kernel->goes_backward = twin && twin->goes_backward;
        if (!twin && kernel_bytes(kernel) >= large)
            kernel->goes_backward = is_backward = !is_backward;
    }
}

Status plan_rewrite(Arena *arena, const Program **program, const PlanOptions *options, Plan **plan, Error *err)
{
    Arena *scratch = arena_create(arena);
    *plan = NEW(arena, Plan);
    **plan = (Plan){.assumes_large = options->assumes_large, .arena = arena};
    const Status status = run_passes(arena, scratch, program, options, *plan, err);
    arena_destroy(scratch);
    return status;
}

void plan_fuse(Plan *plan, const Program *program, const PlanOptions *options)
{
    Arena *arena = plan->arena, *scratch = arena_create(arena);
    plan->input_count = program->inputs.count;
    plan->output_count = program->outputs.count;
    Fusion fusion = {arena, scratch, &options->route, plan};
    form_groups(&fusion, program);
    write_kernels(&fusion);
    plan->has_narrow_products = has_narrow_products(plan);
    add_wanted_copies(arena, plan, options);
    if (route_is(&options->route, KNOB_FUSE, "on")) {
        join_pairs(arena, plan, options->selector);
        join_prologues(arena, plan, options->selector);
        extend_epilogues(arena, scratch, plan);
        join_reductions(arena, plan);
        spread_moments(arena, scratch, plan, options->selector);
        hoist_tiny_maps(scratch, plan);
        if (!is_off_everywhere(&options->route, KNOB_JOIN_DEPTHWISE))
            join_depthwise(arena, plan, options->selector);
        if (!is_off_everywhere(&options->route, KNOB_JOIN_PRODUCTS))
            join_products(arena, plan, options->selector);
        join_siblings(arena, plan);
        if (!options->assumes_large)
            join_small_reductions(arena, plan, options->selector);
        if (options->selector->hardware.has_dependent_launch && route_is(&options->route, KNOB_DEPENDENT_LAUNCH, "on"))
            mark_early_parts(arena, plan);
    }
    arena_destroy(scratch);
}

static Status finish_plan(Arena *arena, Arena *scratch, const PlanOptions *options, Plan *plan, Error *err)
{
    if (route_is(&options->route, KNOB_ALTERNATE, "on"))
        alternate_directions(plan);
    place_buffers(scratch, plan, route_is(&options->route, KNOB_REUSE_MEMORY, "on"));
    if (options->selector && options->selector->has_twins)
        find_twins(scratch, plan);
    selector_choose(arena, options->selector, plan);
    if (!options->debug_dir)
        return KILN_OK;
    Text text = text_create(scratch);
    text_format(&text, "%s\n", json_text(scratch, plan_describe(scratch, plan, true), JSON_INDENT(1)));
    return save(scratch, options, "plan.json", text, err);
}

Status plan_create(Arena *arena, const Program *program, const PlanOptions *options, Plan **plan, Error *err)
{
    TRY(plan_rewrite(arena, &program, options, plan, err));
    plan_fuse(*plan, program, options);
    Arena *scratch = arena_create(arena);
    const Status status = finish_plan(arena, scratch, options, *plan, err);
    arena_destroy(scratch);
    return status;
}
