#include "cuda/emit/text.h"

#include "cuda/emit/steps.h"

/* With room to run a tile past the end. */
static bool needs_wide_indices(const Plan *plan, const Kernel *kernel)
{
    int64_t largest = shape_count(&kernel->space);
    if (!kernel->steps.count)
        largest = max_i64(largest, plan->buffers.items[kernel->result.buffer].count);
    for (int i = 0; i < kernel->operand_count; i++)
        largest = max_i64(largest, plan->buffers.items[kernel->operands[i].buffer].count);
    for (int i = 0; i < kernel->steps.count; i++)
        if (step_touches_memory(&kernel->steps.items[i]))
            largest = max_i64(largest, plan->buffers.items[kernel->steps.items[i].buffer].count);
    return largest > INT32_MAX - (1 << 20);
}

static Draft write_draft(Arena *arena, const Problem *problem, const Tactic *tactic, bool is_sketch)
{
    Draft draft = draft_create(arena, problem, needs_wide_indices(problem->plan, problem->kernel), is_sketch);
    tactic->family->write(&draft, tactic);
    return draft;
}

Draft draft_kernel(Arena *arena, const Problem *problem, const Tactic *tactic)
{
    return write_draft(arena, problem, tactic, false);
}

Draft sketch_kernel(Arena *arena, const Problem *problem, const Tactic *tactic)
{
    return write_draft(arena, problem, tactic, true);
}

/* Any other map is bound by memory, so it may as well be exact. */
static bool has_costly_activation(const Kernel *kernel)
{
    for (const Step *step = kernel->steps.items; step <= kernel_store(kernel); step++)
        if (step->kind == STEP_SCALAR && (step->op == SCALAR_SIGMOID || step->op == SCALAR_ERF))
            return true;
    return false;
}

/* An output is widened as it is stored. */
static bool is_narrow(const Step *steps, const Step *value)
{
    const bool is_cast = value->kind == STEP_SCALAR && scalar_changes_type(value->op);
    return dtype_size(value->type) <= 2 ||
           (is_cast && dtype_is_float(value->type) && dtype_size(steps[value->in[0]].type) <= 2);
}

/* Each result must be a narrow float, or be quantized, and nothing else may jump where a value crosses a threshold. */
static bool may_approximate(const Draft *draft)
{
    const Kernel *kernel = draft->kernel;
    if (!kernel->steps.count || route_is(draft->route, KNOB_APPROXIMATE, "off") ||
        (kernel->kind == KERNEL_MAP && !has_costly_activation(kernel)))
        return false;
    const Step *steps = kernel->steps.items;
    bool *is_needed = NEW_ARRAY(draft->arena, bool, kernel->steps.count), is_smooth = true;
    bool *is_stored_code = NEW_ARRAY(draft->arena, bool, kernel->steps.count);
    for (int i = kernel->steps.count - 1; i >= 0; i--) {
        const Step *step = &steps[i];
        if (step->kind == STEP_STORE && quantized_by(kernel, step) >= 0) {
            is_needed[quantized_by(kernel, step)] = is_stored_code[step->in[0]] = true;
            continue;
        }
        if (step->kind != STEP_STORE && (!is_needed[i] || is_stored_code[i]))
            continue;
        for (int j = 0; j < step->in_count; j++)
            is_needed[step->in[j]] = true;
        const bool is_from_float = step->in_count && dtype_is_float(steps[step->in[0]].type);
        const bool jumps =
            step->op == SCALAR_FLOOR || step->op == SCALAR_CEIL || step->op == SCALAR_ROUND || step->op == SCALAR_REM;
        is_smooth &= step->kind != STEP_STORE || is_narrow(steps, &steps[step->in[0]]);
        is_smooth &= !is_from_float || (dtype_is_float(step->type) && !jumps);
    }
    return is_smooth;
}

static bool stores_only_int8(const Kernel *kernel)
{
    for (const Step *step = kernel->steps.items; step < kernel->steps.items + kernel->steps.count; step++)
        if (step->kind == STEP_STORE && quantized_by(kernel, step) < 0)
            return false;
    return kernel->steps.count;
}

const char *draft_text(const Draft *draft)
{
    return spell(
        draft,
        "using Index = %s;\nconstexpr bool APPROXIMATE = %d, STORES_INT8 = %d;\n#include \"scalar.cuh\"\n\n%s\nstruct "
        "Arguments {\n%s};\n\n%s\n#include \"%s\"\n",
        draft->has_wide_indices ? "long long" : "int", may_approximate(draft), stores_only_int8(draft->kernel),
        draft->constants.chars, draft->members.chars, draft->functions.chars, draft->template);
}
