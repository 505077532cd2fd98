#include "engine/classes/member.h"

#include "engine/classes/findings.h"
#include "plan/memory.h"
#include "plan/twins.h"

Member *member_create(Arena *arena, const ShapeClass *of, const Selector *selector)
{
    const int count = of->plan->kernels.count;
    Member *member = NEW(arena, Member);
    *member = (Member){of,
                       selector,
                       .segment = of->segment,
                       .plan = plan_clone(arena, of->plan),
                       .has_changed = arena_copy(arena, of->varies, count * sizeof(bool)),
                       .arena = arena,
                       .of_point = arena_create(arena),
                       .registers = of->rows ? NULL : registers_create(arena, of->subject),
                       .tactics = NEW_ARRAY(arena, Tactic, count)};
    member->segment.results.items =
        arena_copy(arena, of->segment.results.items, of->segment.results.count * sizeof(SegmentResult));
    return member;
}

/* ---- Numbers ---- */

static void take_findings(Member *member, const Findings *findings)
{
    for (int i = 0; i < member->segment.results.count; i++)
        member->segment.results.items[i].tensor = findings->results[i];
    Plan *plan = member->plan;
    for (int i = 0; i < member->of->parameters.count; i++) {
        const Parameter *parameter = &member->of->parameters.items[i];
        const Prim *constant = plan->buffers.items[parameter->buffer].constant = findings->parameters[i];
        for (const StepPlace *at = parameter->steps.items; at < parameter->steps.items + parameter->steps.count; at++)
            plan->kernels.items[at->kernel].steps.items[at->step].number =
                scalar_read(constant->value->data, constant->type);
    }
}

/* Where they lie for the largest shape, so that addresses stay as they are from shape to shape. */
static void place(Member *member, const Route *route)
{
    const Plan *largest = member->of->plan;
    Plan *plan = member->plan;
    bool fits = member->of->is_placed;
    for (int i = 0; i < plan->buffers.count; i++) {
        Buffer *buffer = &plan->buffers.items[i];
        fits &= buffer->kind != BUFFER_WORKSPACE || buffer->count <= largest->buffers.items[i].count;
        buffer->offset = largest->buffers.items[i].offset;
    }
    plan->workspace_bytes = fits ? largest->workspace_bytes : 0;
    if (!fits)
        place_buffers(member->of_point, plan, route_is(route, KNOB_REUSE_MEMORY, "on"));
}

static void set_directions(Member *member)
{
    Plan *plan = member->plan;
    bool *went_backward = NEW_ARRAY(member->of_point, bool, plan->kernels.count);
    for (int i = 0; i < plan->kernels.count; i++)
        went_backward[i] = plan->kernels.items[i].goes_backward;
    alternate_directions(plan);
    if (member->has_tactics)
        for (int i = 0; i < plan->kernels.count; i++)
            member->has_changed[i] |= went_backward[i] != plan->kernels.items[i].goes_backward;
}

/* ---- What families take for granted ---- */

static bool is_sound_access(const Plan *plan, int buffer, const Shape *shape, const Access *access)
{
    for (int axis = 0; axis < shape->rank; axis++)
        if (shape->dims[axis] < 1 || (shape->dims[axis] == 1 && access->strides[axis]))
            return false;
    const int64_t count = plan->buffers.items[buffer].count;
    return !count /* a prologue's */ || access_stays_inside(access, shape, count);
}

static bool has_sound_steps(const Plan *plan, const Kernel *kernel, const KernelPart *part)
{
    bool is_sound = true;
    const Step *steps = kernel->steps.items + part->first_step;
    Shape space = part->space;
    for (const Step *step = steps; step < steps + part->step_count; step++) {
        if (step->kind == STEP_PAIR)
            space.dims[space.rank - 1] = from_last(&part->space, 0) / 2;
        if (step->kind == STEP_LOAD || step->kind == STEP_STORE)
            is_sound &= is_sound_access(plan, step->buffer, &space, &step->access);
    }
    return is_sound;
}

static bool is_sound(const Selector *selector, const Plan *plan, const Kernel *kernel)
{
    if (!kernel->parts.count && !has_sound_steps(plan, kernel, &(KernelPart){kernel->space, 0, kernel->steps.count}))
        return false;
    for (int i = 0; i < kernel->parts.count; i++)
        if (!has_sound_steps(plan, kernel, &kernel->parts.items[i]))
            return false;
    const Problem problem = selector_problem(selector, plan, kernel);
    for (int i = 0; i < kernel->operand_count; i++) {
        const Operand *operand = &kernel->operands[i];
        if (!is_sound_access(plan, operand->buffer, &operand->shape, &operand->access) ||
            (kernel->steps.count && selector_wants_layout(selector, &problem, i, &(Access){0})))
            return false;
    }
    return selector_takes(selector, plan, kernel);
}

static bool is_new(const Member *member, int kernel)
{
    return !member->has_tactics || member->has_changed[kernel];
}

static bool has_sound_kernels(const Member *member)
{
    const Plan *plan = member->plan;
    for (int i = 0; i < plan->kernels.count; i++) {
        const Kernel *kernel = &plan->kernels.items[i];
        if (is_new(member, i) && !kernel->twin_distance && !is_sound(member->selector, plan, kernel))
            return false;
    }
    return true;
}

/* ---- Moving ---- */

bool member_move(Member *member, const Point *point)
{
    const Route *route = member->selector->route;
    const ShapeClass *of = member->of;
    member->is_ready = false;
    Arena *arena = member->of_point;
    arena_empty(arena);
    const int64_t *values = formulas_evaluate(arena, &of->formulas, point);
    Findings findings;
    if (!find_out(arena, of, point, values, member->registers, &findings))
        return false;
    plan_set_words(member->plan, &of->fit, values);
    take_findings(member, &findings);
    if (route_is(route, KNOB_ALTERNATE, "on"))
        set_directions(member);
    if (!has_sound_kernels(member))
        return false;
    place(member, route);
    member->point = *point;
    return member->is_ready = true;
}

static void choose_tactic(void *state, int kernel)
{
    Member *member = state;
    const Tactics *likely = member->of->likely ? &member->of->likely[kernel] : NULL;
    selector_choose_for(member->has_changed[kernel] ? member->of_point : member->arena, member->selector, member->plan,
                        &member->plan->kernels.items[kernel], likely, &member->tactics[kernel]);
}

void member_choose_tactics(Member *member)
{
    for (int i = 0; i < member->plan->kernels.count; i++)
        if (is_new(member, i))
            choose_tactic(member, i);
    member->has_tactics = true;
}

Changes member_changes(Member *member)
{
    return (Changes){member->has_changed, choose_tactic, member};
}
