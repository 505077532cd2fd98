/* Walks a program backwards. Each primitive hears who wants which of its elements, and either passes those demands on
 * to its operands, or is stored and starts a kernel of its own. */
#include "plan/groups.h"

enum { LARGEST_GROUP = 200, LONGEST_STRIDED_ROW = 256, FEW_COLUMNS = 8 };

int add_buffer(Arena *arena, Plan *plan, Buffer buffer)
{
    PUSH(arena, plan->buffers, buffer);
    return plan->buffers.count - 1;
}

/* A constant of one element, which is a number in the kernel and not a buffer. */
static bool is_single_number(const Prim *prim)
{
    return prim->is_constant && shape_count(&prim->shape) == 1;
}

/* ---- Epilogues ---- */

/* Maps form clusters from which only one value escapes. A cluster that holds a contraction is its epilogue. */
static void find_anchors(Fusion *fusion, const Program *program)
{
    const Prim **exits = NEW_ARRAY(fusion->scratch, const Prim *, program->prims.count);
    for (int i = 0; i < program->outputs.count; i++)
        exits[program->outputs.items[i]->id] = program->outputs.items[i];
    for (int id = program->prims.count - 1; id >= 0; id--) {
        const Prim *prim = program->prims.items[id];
        /* What escapes is stored, so it should not have been widened first, unless it has few columns. */
        const bool is_early = exits[id] == prim && is_exact_cast(prim) &&
                              (!prim->shape.rank || from_last(&prim->shape, 0) >= FEW_COLUMNS);
        const bool absorbs = prim->kind == PRIM_MAP && !is_early && !is_map(prim, SCALAR_CHECK_INDEX);
        for (int i = 0; exits[id] && i < prim->in_count; i++) {
            const Prim **exit = &exits[prim->in[i]->id];
            *exit = absorbs && (!*exit || *exit == exits[id]) ? exits[id] : prim->in[i];
        }
    }
    for (int id = 0; id < program->prims.count; id++) {
        const Prim *prim = program->prims.items[id];
        Fate *fate = &fusion->fates[id];
        fate->anchor = is_contraction(prim) ? prim : NULL;
        fate->row_source = prim->kind == PRIM_REDUCE ? prim : NULL;
        for (int i = 0; prim->kind == PRIM_MAP && i < prim->in_count; i++) {
            const Fate *operand = &fusion->fates[prim->in[i]->id];
            if (operand->anchor && exits[prim->in[i]->id] == exits[id] &&
                (!fate->anchor || operand->anchor->id > fate->anchor->id))
                fate->anchor = operand->anchor;
            fate->row_source = fate->row_source ? fate->row_source : operand->row_source;
        }
    }
}

/* ---- Demands ---- */

static void demand(Fusion *fusion, const Prim *prim, Group *group, const Access *access)
{
    Fate *fate = &fusion->fates[prim->id];
    for (int i = fate->demands.count - 1; i >= 0 && i >= fate->demands.count - LARGEST_GROUP; i--)
        if (fate->demands.items[i].group == group && access_equal(&fate->demands.items[i].access, access))
            return;
    PUSH(fusion->scratch, fate->demands, (Demand){group, *access});
}

static Group *new_group(Fusion *fusion, Group group)
{
    group.space = group.root->shape;
    Group *kept = arena_copy(fusion->scratch, &group, sizeof group);
    if (!group.is_operand)
        PUSH(fusion->scratch, fusion->kernels, kept);
    const Access dense = access_dense(&group.space);
    if (!group.computes_root)
        demand(fusion, group.root, kept, &dense);
    return kept;
}

static bool is_whole(const Shape *space, const Access *access, int64_t count)
{
    return access_is_dense(access, space) && shape_count(space) == count;
}

/* The axes along which an access stands still. */
static uint32_t repeating_axes(const Shape *space, const Access *access)
{
    uint32_t axes = 0;
    for (int axis = 0; axis < space->rank; axis++)
        axes |= (uint32_t)(space->dims[axis] > 1 && !access->strides[axis]) << axis;
    return axes;
}

static bool reads_through(const Demand *wanted, const Prim *prim, const Access *inner, int64_t inner_count)
{
    Access both;
    return access_compose(&wanted->group->space, &wanted->access, &prim->shape, inner, &both) &&
           (!wanted->group->needs_whole || is_whole(&wanted->group->space, &both, inner_count));
}

/* ---- Reductions ---- */

bool reduced_access(const Group *group, const Prim *reduce, const Access *result, Access *operand)
{
    const Shape *from = &reduce->in[0]->shape;
    Shape row = *from, walked = group->space;
    Access to_row = access_dense(from), in_row = to_row, along;
    for (int axis = 0; axis < from->rank; axis++) {
        const bool is_reduced = reduce->attr.reduce.axes >> axis & 1;
        row.dims[axis] = is_reduced ? from->dims[axis] : 1;
        (is_reduced ? to_row.strides : in_row.strides)[axis] = 0;
    }
    for (int axis = 0; axis < walked.rank; axis++)
        walked.dims[axis] = group->reduced_axes >> axis & 1 ? walked.dims[axis] : 1;
    const Access dense = access_dense(&walked);
    if (shape_count(&walked) != shape_count(&row) || !access_compose(&walked, &dense, &row, &in_row, &along) ||
        !access_compose(&group->space, result, &reduce->shape, &to_row, operand))
        return false;
    for (int axis = 0; axis < walked.rank; axis++)
        operand->strides[axis] += along.strides[axis];
    return true;
}

/* A group can compute a reduction if it walks that reduction's rows: either it repeats the result along them already,
 * as a softmax does, or they are added to its space. */
static bool take_on_rows(Group *group, const Prim *reduce, const Access *access)
{
    Group trial = *group;
    trial.reduced_axes = repeating_axes(&group->space, access);
    if (group->anchor || (group->reduced_axes && group->reduced_axes != trial.reduced_axes))
        return false;
    const Shape *from = &reduce->in[0]->shape;
    bool is_strided = trial.reduced_axes != 0;
    for (int axis = 0; axis < group->space.rank; axis++)
        is_strided &= !(trial.reduced_axes >> axis & 1 && group->place.access.strides[axis] <= 1);
    if (is_strided && shape_count(from) / shape_count(&reduce->shape) > LONGEST_STRIDED_ROW)
        return false;
    for (int axis = 0, adds = !trial.reduced_axes; adds && axis < from->rank; axis++) {
        if (from->dims[axis] == reduce->shape.dims[axis])
            continue;
        if (trial.space.rank == MAX_RANK)
            return false;
        trial.reduced_axes |= 1U << trial.space.rank;
        trial.space.dims[trial.space.rank++] = from->dims[axis];
    }
    Access unused;
    if (!reduced_access(&trial, reduce, access, &unused))
        return false;
    *group = trial;
    return true;
}

/* ---- To store or not ---- */

/* Cheaper to compute again than to store: a widening, or a dequantization. */
static bool is_nearly_free(const Prim *prim)
{
    return is_exact_cast(prim) || (is_map(prim, SCALAR_MUL) && prim->in[1]->is_constant && is_exact_cast(prim->in[0]));
}

static bool computes_in_place(Fusion *fusion, const Prim *prim)
{
    const Fate *fate = &fusion->fates[prim->id];
    const Demand *first = fate->demands.items;
    bool is_possible = true;
    for (const Demand *wanted = first; wanted < first + fate->demands.count; wanted++) {
        if (prim->kind == PRIM_VIEW)
            is_possible &= reads_through(wanted, prim, &prim->attr.view, shape_count(&prim->in[0]->shape));
        else
            is_possible &= !wanted->group->is_operand && wanted->group->size < LARGEST_GROUP;
    }
    if (prim->kind == PRIM_VIEW || !is_possible)
        return is_possible;
    if (prim->is_constant)
        return is_single_number(prim);
    Group *group = first->group;
    if (route_is(fusion->route, KNOB_FUSE, "off"))
        return false;
    /* An epilogue also runs on the padding of its tiles, where an index would be a false fault. */
    if (group->anchor && is_map(prim, SCALAR_CHECK_INDEX))
        return false;
    if (fate->anchor)
        return fate->demands.count == 1 && (group->anchor == fate->anchor || (group->anchor && is_nearly_free(prim)));
    if (prim->kind == PRIM_MAP && is_nearly_free(prim) && !fate->row_source)
        return true;
    if (fate->demands.count > 1)
        return false;
    const uint32_t repeats = repeating_axes(&group->space, &first->access);
    if (prim->kind == PRIM_REDUCE || (fate->row_source && repeats && !group->reduced_axes))
        return take_on_rows(group, fate->row_source, &first->access);
    if (repeats && repeats != group->reduced_axes)
        return false;
    return prim->kind == PRIM_MAP || (prim->kind == PRIM_GATHER && reads_through(first, prim, &prim->attr.view, 0));
}

static void demand_operands(Fusion *fusion, const Prim *prim, Group *group, const Access *access)
{
    Access inner;
    group->size += prim->kind != PRIM_VIEW;
    if (prim->kind == PRIM_VIEW) {
        access_compose(&group->space, access, &prim->shape, &prim->attr.view, &inner);
        demand(fusion, prim->in[0], group, &inner);
    } else if (prim->kind == PRIM_REDUCE) {
        reduced_access(group, prim, access, &inner);
        demand(fusion, prim->in[0], group, &inner);
    } else {
        for (int i = 0; i < prim->in_count; i++) {
            if (prim->kind == PRIM_MAP || (prim->kind == PRIM_GATHER && i == 1))
                demand(fusion, prim->in[i], group, access);
            else if (prim->kind != PRIM_SCATTER || i > 0)
                new_group(fusion,
                          (Group){.root = prim->in[i], .is_operand = true, .needs_whole = !is_contraction(prim)});
        }
    }
}

/* ---- Where to store ---- */

/* If a group copies each of a primitive's elements once, finds where they go. */
static bool destination_of(const Demand *copy, const Prim *prim, Access *destination)
{
    const Group *group = copy->group;
    if (group->is_operand || group->size || copy->access.offset ||
        shape_count(&group->space) != shape_count(&prim->shape))
        return false;
    Shape sorted = {0};
    Access write = {group->place.access.offset};
    for (int64_t stride = shape_count(&prim->shape); stride > 1;) {
        int axis = 0;
        while (axis < group->space.rank &&
               (group->space.dims[axis] == 1 || copy->access.strides[axis] * group->space.dims[axis] != stride))
            axis++;
        if (axis == group->space.rank)
            return false;
        write.strides[sorted.rank] = group->place.access.strides[axis];
        sorted.dims[sorted.rank++] = group->space.dims[axis];
        stride = copy->access.strides[axis];
    }
    const Access dense = access_dense(&prim->shape);
    return access_compose(&prim->shape, &dense, &sorted, &write, destination);
}

static bool suits(const Fusion *fusion, const Prim *prim, const Demand *copy, const Access *destination)
{
    const Fate *fate = &fusion->fates[prim->id];
    const int64_t room = fusion->plan->buffers.items[copy->group->place.buffer].count, last = prim->shape.rank - 1;
    const bool has_steps = prim->kind != PRIM_SCAN && prim->kind != PRIM_SCATTER && prim->kind != PRIM_ARGSORT &&
                           prim->kind != PRIM_SUPPRESS && prim->kind != PRIM_CUSTOM;
    bool fits = has_steps ? last < 0 || destination->strides[last] <= 1 : is_whole(&prim->shape, destination, room);
    fits &= !copy->group->place.is_overwritten || fate->demands.count == 1;
    for (int i = 0; fits && i < fate->demands.count; i++)
        fits = &fate->demands.items[i] == copy || reads_through(&fate->demands.items[i], prim, destination, room);
    return fits;
}

static Place choose_place(Fusion *fusion, const Prim *prim)
{
    const Fate *fate = &fusion->fates[prim->id];
    Buffer buffer = {BUFFER_WORKSPACE, prim->type, shape_count(&prim->shape)};
    if (prim->kind == PRIM_INPUT)
        return (Place){prim->attr.input, access_dense(&prim->shape)};
    if (prim->is_constant)
        buffer = (Buffer){BUFFER_CONSTANT, buffer.type, buffer.count, .constant = prim};
    for (const Demand *copy = fate->demands.items;
         !prim->is_constant && copy < fate->demands.items + fate->demands.count; copy++) {
        Access destination;
        if (destination_of(copy, prim, &destination) && suits(fusion, prim, copy, &destination)) {
            copy->group->is_dropped = true;
            return (Place){copy->group->place.buffer, destination, copy->group->place.is_overwritten};
        }
    }
    return (Place){add_buffer(fusion->arena, fusion->plan, buffer), access_dense(&prim->shape)};
}

static void copy_pieces(Fusion *fusion, const Prim *concat, Place place)
{
    const int axis = concat->attr.axis;
    for (int i = 0; i < concat->in_count; i++) {
        Group *copy = new_group(fusion, (Group){.root = concat->in[i], .place = place});
        if (copy->space.dims[axis] == 1)
            copy->place.access.strides[axis] = 0;
        place.access.offset += copy->space.dims[axis] * place.access.strides[axis];
    }
}

static void store(Fusion *fusion, Prim *prim)
{
    Fate *fate = &fusion->fates[prim->id];
    fate->is_stored = true;
    fate->place = choose_place(fusion, prim);
    if (prim->kind == PRIM_INPUT || prim->is_constant)
        return;
    if (prim->kind == PRIM_CONCAT) {
        copy_pieces(fusion, prim, fate->place);
        return;
    }
    Group *group =
        new_group(fusion, (Group){.root = prim, .place = fate->place, .anchor = fate->anchor, .computes_root = true});
    const Access dense = access_dense(&prim->shape);
    if (prim->kind == PRIM_REDUCE && !take_on_rows(group, prim, &dense))
        raise_error(KILN_UNSUPPORTED, "a reduction of %s has too many axes", shape_text(&prim->in[0]->shape).chars);
    demand_operands(fusion, prim, group, &dense);
    if (prim->kind == PRIM_SCATTER)
        new_group(fusion, (Group){.root = prim->in[0], .place = {fate->place.buffer, fate->place.access, true}});
}

void form_groups(Fusion *fusion, const Program *program)
{
    fusion->fates = NEW_ARRAY(fusion->scratch, Fate, program->prims.count);
    find_anchors(fusion, program);
    for (int i = 0; i < program->inputs.count; i++) {
        const Prim *input = program->inputs.items[i];
        add_buffer(fusion->arena, fusion->plan, (Buffer){BUFFER_INPUT, input->type, shape_count(&input->shape), i});
    }
    for (int i = 0; i < program->outputs.count; i++) {
        const Prim *output = program->outputs.items[i];
        const int buffer = add_buffer(fusion->arena, fusion->plan,
                                      (Buffer){BUFFER_OUTPUT, output->type, shape_count(&output->shape), i});
        if (shape_count(&output->shape))
            PUSH(fusion->scratch, fusion->fates[output->id].output_buffers, buffer);
    }
    for (int id = program->prims.count - 1; id >= 0; id--) {
        Prim *prim = program->prims.items[id];
        const Fate *fate = &fusion->fates[id];
        /* An output is written here and not at the end, so that what it comes from need not stay in memory. */
        for (int i = 0; i < fate->output_buffers.count; i++)
            new_group(fusion,
                      (Group){.root = prim, .place = {fate->output_buffers.items[i], access_dense(&prim->shape)}});
        if (fate->demands.count && !computes_in_place(fusion, prim))
            store(fusion, prim);
        for (int i = 0; !fate->is_stored && i < fate->demands.count; i++) {
            const Demand *wanted = &fate->demands.items[i];
            if (prim->kind == PRIM_VIEW || !prim->is_constant)
                demand_operands(fusion, prim, wanted->group, &wanted->access);
        }
    }
}
