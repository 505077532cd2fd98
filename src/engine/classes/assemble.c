#include "engine/classes/assemble.h"

#include "plan/memory.h"
#include "plan/twins.h"
#include "primitives/evaluate.h"

/* Where a kernel loads a constant of one element, it now has the number. */
static void replace_loads(Arena *arena, Plan *plan, Parameter *parameter)
{
    const Prim *constant = plan->buffers.items[parameter->buffer].constant;
    if (shape_count(&constant->shape) != 1)
        return;
    const Scalar number = scalar_read(constant_evaluate(arena, constant).data, constant->type);
    for (int k = 0; k < plan->kernels.count; k++) {
        const Kernel *kernel = &plan->kernels.items[k];
        for (int i = 0; i < kernel->steps.count; i++) {
            Step *step = &kernel->steps.items[i];
            if (step->kind != STEP_LOAD || step->buffer != parameter->buffer)
                continue;
            step->kind = STEP_NUMBER;
            step->buffer = 0;
            step->number = number;
            PUSH(arena, parameter->steps, (StepPlace){k, i});
        }
    }
}

/* No pass is left to look at them, so the unknowns become constants again. Gives those that vary. */
static Parameters reveal_unknowns(Arena *arena, const SampledPlan *sampled)
{
    Plan *plan = sampled->plan;
    Parameters parameters = {0};
    plan->input_count -= sampled->unknowns.count;
    for (int i = 0; i < plan->buffers.count; i++) {
        Buffer *buffer = &plan->buffers.items[i];
        if (buffer->kind != BUFFER_INPUT || buffer->port < plan->input_count)
            continue;
        const Unknown *unknown = &sampled->unknowns.items[buffer->port - plan->input_count];
        *buffer = (Buffer){BUFFER_CONSTANT, buffer->type, buffer->count, .constant = unknown->constant};
        Parameter parameter = {unknown->treatment, i};
        replace_loads(arena, plan, &parameter);
        if (unknown->treatment.role == ROLE_GIVEN || unknown->treatment.role == ROLE_COUNTED)
            PUSH(arena, parameters, parameter);
    }
    return parameters;
}

static bool have_same_unknowns(const Unknowns *a, const Unknowns *b)
{
    if (a->count != b->count)
        return false;
    for (int i = 0; i < a->count; i++) {
        const Treatment *ours = &a->items[i].treatment, *theirs = &b->items[i].treatment;
        const bool may_differ = ours->role == ROLE_GIVEN || ours->role == ROLE_COUNTED;
        if (ours->role != theirs->role || ours->number != theirs->number ||
            (!may_differ && a->items[i].constant->fingerprint != b->items[i].constant->fingerprint))
            return false;
    }
    return true;
}

/* Kernels that are twins at every point have the same formulas. */
static void compare_kernels(Arena *scratch, const SampledPlan *plans, bool finds_twins, ShapeClass *class, Plan *plan)
{
    const int count = class->formulas.points.count;
    uint64_t *keys = NEW_ARRAY(scratch, uint64_t, count);
    Text room = text_create(scratch);
    Table firsts = {0};
    for (int k = 0; k < plan->kernels.count; k++) {
        Kernel *kernel = &plan->kernels.items[k];
        for (int i = 0; i < count; i++) {
            keys[i] = twin_key(plans[i].plan, &plans[i].plan->kernels.items[k], &room);
            class->varies[k] |= keys[i] != keys[0];
        }
        for (int i = 0; i < class->parameters.count; i++)
            class->varies[k] |= kernel_uses_buffer(kernel, class->parameters.items[i].buffer);
        const Kernel *first = table_get(&firsts, keys, count * sizeof *keys);
        if (first)
            kernel->twin_distance = (int)(kernel - first);
        else if (finds_twins)
            table_set(scratch, &firsts, keys, count * sizeof *keys, kernel);
    }
}

bool assemble_class(Arena *arena, Arena *scratch, const Selector *selector, const SampledPlan *plans, ShapeClass *class)
{
    const int count = class->formulas.points.count;
    const SampledPlan *pattern = &plans[count - 1];
    Numbers *lists = NEW_ARRAY(scratch, Numbers, count);
    for (int i = 0; i < count; i++) {
        if (!have_same_unknowns(&plans[i].unknowns, &pattern->unknowns))
            return false;
        lists[i] = plan_words(scratch, plans[i].plan);
    }
    if (!fit_lists(&class->formulas, lists, 0, &class->fit))
        return false;
    class->fit.usual = (Numbers){0}; /* the plan has them */
    for (int i = 0; i < count - 1; i++)
        reveal_unknowns(scratch, &plans[i]);
    class->parameters = reveal_unknowns(arena, pattern);

    Plan *plan = plan_clone(arena, pattern->plan);
    class->plan = plan;
    class->varies = NEW_ARRAY(arena, bool, plan->kernels.count);
    compare_kernels(scratch, plans, selector->has_twins, class, plan);
    const Point *last = &class->formulas.points.items[class->formulas.grid_size - 1];
    plan_set_words(plan, &class->fit, formulas_evaluate(scratch, &class->formulas, last));
    place_buffers(scratch, plan, route_is(selector->route, KNOB_REUSE_MEMORY, "on"));
    return true;
}
