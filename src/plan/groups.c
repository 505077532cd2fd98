/* Walks a program backwards. Each primitive hears who wants which of its elements, and either passes those demands on
 * to its operands, or is stored and starts a kernel of its own. */
#include "plan/groups.h"

#include "primitives/in_place.h"

enum { LARGEST_GROUP = 200, MOST_CUTS = 8 };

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

/* ---- Demands ---- */

static void demand(Fusion *fusion, Prim *prim, Group *group, const Access *access)
{
    Decision *decision = &fusion->decisions[prim->id];
    for (int i = (int)max_i64(0, decision->demands.count - LARGEST_GROUP); i < decision->demands.count; i++)
        if (decision->demands.items[i].group == group && access_equal(&decision->demands.items[i].access, access))
            return;
    PUSH(fusion->scratch, decision->demands, (Demand){group, *access});
    PUSH(fusion->scratch, group->demanded, prim);
}

static Group *new_group(Fusion *fusion, Group group)
{
    group.space = group.root->shape;
    group.in_root = access_dense(&group.space);
    Group *kept = arena_copy(fusion->scratch, &group, sizeof group);
    if (!group.is_operand) {
        kept->from_end = fusion->kernels.count;
        PUSH(fusion->scratch, fusion->kernels, kept);
    }
    if (!group.computes_root)
        demand(fusion, group.root, kept, &group.in_root);
    return kept;
}

/* Gives a group another shape for the same points. Splitting its axes keeps every access strided. */
static void split_space(Fusion *fusion, Group *group, const Shape *split)
{
    const Access dense = access_dense(split);
    Prims *demanded = &group->demanded;
    Table seen = {0};
    for (int i = 0; i < demanded->count; i++) {
        const int *id = &demanded->items[i]->id;
        if (table_get(&seen, id, sizeof *id))
            continue;
        table_set(fusion->scratch, &seen, id, sizeof *id, group);
        const Decision *decision = &fusion->decisions[*id];
        for (Demand *wanted = decision->demands.items; wanted < decision->demands.items + decision->demands.count;
             wanted++)
            if (wanted->group == group)
                access_compose(split, &dense, &group->space, &wanted->access, &wanted->access);
    }
    access_compose(split, &dense, &group->space, &group->in_root, &group->in_root);
    access_compose(split, &dense, &group->space, &group->place.access, &group->place.access);
    group->reduced_axes = split_axes(&group->space, group->reduced_axes, split);
    group->space = *split;
}

/* The rows of a matrix product may be split, but no other axis of a contraction. */
static bool splits_only_rows(const Prim *anchor, const Shape *split)
{
    if (anchor->kind != PRIM_MATMUL || from_last(split, 0) != from_last(&anchor->shape, 0))
        return false;
    for (int axis = 0; axis < anchor->in[1]->shape.rank - 2; axis++)
        if (split->dims[axis] != anchor->shape.dims[axis])
            return false;
    return true;
}

/* A map that cannot read through a view often can with an axis split. That is better than a copy of the view, unless a
 * product can store its results in the view's order, which spares a norm the residual sum. */
static void split_for_view(Fusion *fusion, const Prim *view)
{
    const Decision *decision = &fusion->decisions[view->id];
    const Prim *base = under_views(view);
    const bool is_enlarged = shape_count(&view->shape) > shape_count(&base->shape);
    for (const Demand *wanted = decision->demands.items; wanted < decision->demands.items + decision->demands.count;
         wanted++) {
        Group *group = wanted->group;
        Shape split;
        /* A mere copy is better left to whatever computes the value, unless that can become part of it. */
        const bool takes_base = group->computes_root && base->kind == PRIM_MAP && !fusion->decisions[base->id].anchor;
        if ((!group->size && !takes_base) || group->is_operand || group->cuts ||
            reads_through(wanted, view, &view->attr.view, 0) ||
            !split_to_compose(&group->space, &wanted->access, view, &split))
            continue;
        if (group->anchor && !splits_only_rows(group->anchor, &split))
            continue;
        const bool splits_rows = from_last(&split, 0) != from_last(&group->space, 0);
        if (!group->reduced_axes || splits_rows || is_enlarged || !fusion->decisions[base->id].anchor)
            split_space(fusion, group, &split);
    }
}

/* ---- To store or not ---- */

/* Cheaper to compute again than to store: a widening, or a dequantization. */
static bool is_nearly_free(const Prim *prim)
{
    if (is_map(prim, SCALAR_MUL) && prim->in[1]->is_constant)
        prim = prim->in[0];
    if (is_map(prim, SCALAR_SUB) && prim->in[1]->is_constant)
        return is_exact_cast(prim->in[0]) && dtype_size(prim->in[0]->in[0]->type) == 1;
    return is_exact_cast(prim);
}

static bool is_centring(const Prim *prim)
{
    const Prim *centre = is_map(prim, SCALAR_SUB) ? prim->in[1] : NULL;
    return centre && centre->kind == PRIM_VIEW && !centre->is_constant &&
           repeating_axes(&centre->shape, &centre->attr.view);
}

/* Such as the `1 + scale` of a modulated norm: one addition for each use costs less than a launch. */
static bool is_offset_table(const Prim *prim, const Demand *wanted)
{
    return is_map(prim, SCALAR_ADD) && dtype_is_float(prim->type) && prim->in[0]->kind == PRIM_VIEW &&
           prim->in[1]->kind == PRIM_VIEW && is_single_number(prim->in[1]->in[0]) &&
           repeating_axes(&wanted->group->space, &wanted->access);
}

static bool has_room(const Demand *wanted)
{
    return !wanted->group->is_operand && uncut(wanted->group)->size < LARGEST_GROUP;
}

/* Whether a group can compute a primitive without computing any element twice. It may take on rows to do so. */
static bool takes_in(Fusion *fusion, const Prim *prim, const Demand *wanted)
{
    Group *group = wanted->group;
    const Prim *row_source = fusion->decisions[prim->id].row_source;
    const uint32_t repeats = repeating_axes(&group->space, &wanted->access);
    if (prim->kind == PRIM_REDUCE || (row_source && repeats && !group->reduced_axes))
        return take_on_rows(group, row_source, &wanted->access);
    if (repeats && repeats != group->reduced_axes)
        return false;
    /* An epilogue also runs on the padding of its tiles, which has no planes. */
    if (prim->kind == PRIM_SAMPLE)
        return !group->anchor && reads_through(wanted, prim, &prim->attr.view, 0);
    return prim->kind == PRIM_MAP || (prim->kind == PRIM_GATHER && reads_through(wanted, prim, &prim->attr.view, 0));
}

/* Where an operand's two views do not compose, one must be stored. The outer is the better if it undoes the inner's
 * transposition, since the copy and its reader then both go along rows. */
static bool is_better_stored(const Decision *decision, const Prim *view)
{
    const Prim *inner = view->in[0];
    const Demand *wanted = decision->demands.items;
    if (inner->kind != PRIM_VIEW || view->is_constant || decision->demands.count > 1 || !wanted->group->is_operand ||
        !view->shape.rank || shape_count(&view->shape) != shape_count(&inner->shape))
        return false;
    const int64_t first = view->attr.view.offset, stride = view->attr.view.strides[view->shape.rank - 1];
    const int64_t start = access_offset(&inner->attr.view, &inner->shape, first);
    return stride > 1 && access_offset(&inner->attr.view, &inner->shape, first + stride) == start + 1;
}

static bool computes_in_place(Fusion *fusion, const Prim *prim)
{
    const Decision *decision = &fusion->decisions[prim->id];
    const Demand *first = decision->demands.items;
    bool is_possible = true;
    for (const Demand *wanted = first; wanted < first + decision->demands.count; wanted++) {
        if (prim->kind == PRIM_VIEW)
            is_possible &= reads_through(wanted, prim, &prim->attr.view, shape_count(&prim->in[0]->shape));
        else
            is_possible &= has_room(wanted);
    }
    if (!is_possible)
        return false;
    if (prim->kind == PRIM_VIEW)
        return !is_better_stored(decision, prim);
    if (prim->is_constant)
        return is_single_number(prim) || is_outer_sum(prim);
    const Group *group = first->group;
    if (route_is(fusion->route, KNOB_FUSE, "off"))
        return false;
    /* An epilogue also runs on the padding of its tiles, where an index would be a false fault. */
    if (group->anchor && is_map(prim, SCALAR_CHECK_INDEX))
        return false;
    if (decision->anchor)
        return decision->demands.count == 1 &&
               (group->anchor == decision->anchor || (group->anchor && is_nearly_free(prim)));
    if (prim->kind == PRIM_MAP && is_nearly_free(prim) && !decision->row_source)
        return true;
    if (decision->demands.count == 1 && !decision->row_source && is_offset_table(prim, first))
        return true;
    /* A value less its row's mean is not worth storing, where the variance and the norm cannot be one kernel. */
    if (decision->demands.count == 2 && is_centring(prim))
        return true;
    return decision->demands.count == 1 && takes_in(fusion, prim, first);
}

/* A concatenation that only one map reads need not exist, as in a rotary embedding: the map is cut along it. That
 * gains nothing if products write all the pieces, since those go straight to their places. */
static bool cuts_its_reader(Fusion *fusion, const Prim *concat)
{
    const Decision *decision = &fusion->decisions[concat->id];
    const Demand *wanted = decision->demands.items;
    if (concat->kind != PRIM_CONCAT || concat->is_constant || concat->in_count > MOST_CUTS ||
        decision->demands.count > 1 || !has_room(wanted) || !uncut(wanted->group)->size ||
        route_is(fusion->route, KNOB_FUSE, "off"))
        return false;
    const Group *parent = wanted->group->cut_from;
    bool saves_a_copy = false;
    for (int i = 0; i < concat->in_count; i++)
        saves_a_copy |= !fusion->decisions[concat->in[i]->id].anchor && concat->in[i]->kind != PRIM_CONCAT;
    Demand on_pieces[MOST_CUTS];
    /* Each cut repeats the steps of the whole, so two levels are enough. */
    if (!saves_a_copy || (parent && parent->cut_from) || !cut_along(fusion->scratch, wanted, concat, on_pieces))
        return false;
    for (int i = 0; i < concat->in_count; i++)
        demand(fusion, concat->in[i], on_pieces[i].group, &on_pieces[i].access);
    return true;
}

static void demand_operands(Fusion *fusion, const Prim *prim, Group *group, const Access *access)
{
    Access inner;
    uncut(group)->size += prim->kind != PRIM_VIEW;
    if (prim->kind == PRIM_VIEW) {
        access_compose(&group->space, access, &prim->shape, &prim->attr.view, &inner);
        demand(fusion, prim->in[0], group, &inner);
    } else if (prim->kind == PRIM_REDUCE) {
        reduced_access(group, prim, access, &inner);
        demand(fusion, prim->in[0], group, &inner);
    } else {
        for (int i = 0; i < prim->in_count; i++) {
            if (prim->kind == PRIM_MAP || ((prim->kind == PRIM_GATHER || prim->kind == PRIM_SAMPLE) && i > 0))
                demand(fusion, prim->in[i], group, access);
            else if (prim->kind != PRIM_SCATTER || i > 0)
                new_group(fusion, (Group){.root = prim->in[i],
                                          .from_end = group->from_end,
                                          .is_operand = true,
                                          .needs_whole = !is_contraction(prim)});
        }
    }
}

/* ---- Where to store ---- */

static bool suits(const Fusion *fusion, const Prim *prim, const Demand *copy, const Access *destination)
{
    const Decision *decision = &fusion->decisions[prim->id];
    const int64_t room = fusion->plan->buffers.items[copy->group->place.buffer].count, last = prim->shape.rank - 1;
    const bool has_steps = prim->kind != PRIM_SCAN && prim->kind != PRIM_SCATTER && prim->kind != PRIM_ARGSORT &&
                           prim->kind != PRIM_SUPPRESS && prim->kind != PRIM_SURVEY && prim->kind != PRIM_CUSTOM &&
                           prim->kind != PRIM_RECUR && prim->kind != PRIM_UNPACK;
    const bool fits =
        has_steps ? last < 0 || destination->strides[last] <= 1 : is_whole(&prim->shape, destination, room);
    if (!fits || (copy->group->place.is_overwritten && decision->demands.count > 1))
        return false;
    for (const Demand *other = decision->demands.items; other < decision->demands.items + decision->demands.count;
         other++)
        if (other != copy && !reads_through(other, prim, destination, room))
            return false;
    return true;
}

static Place choose_place(Fusion *fusion, const Prim *prim)
{
    const Decision *decision = &fusion->decisions[prim->id];
    const Access dense = access_dense(&prim->shape);
    Buffer buffer = {BUFFER_WORKSPACE, prim->type, shape_count(&prim->shape)};
    if (prim->kind == PRIM_INPUT)
        return (Place){prim->attr.input, dense};
    if (prim->is_constant || prim->kind == PRIM_RESIDENT) {
        buffer.kind = BUFFER_CONSTANT;
        buffer.constant = prim->is_constant ? prim : prim->in[0];
        return (Place){add_buffer(fusion->arena, fusion->plan, buffer), dense};
    }
    for (const Demand *copy = decision->demands.items; copy < decision->demands.items + decision->demands.count;
         copy++) {
        Access destination;
        if (destination_of(copy, prim, &destination) && suits(fusion, prim, copy, &destination)) {
            copy->group->is_dropped = true;
            return (Place){copy->group->place.buffer, destination, copy->group->place.is_overwritten};
        }
    }
    return (Place){add_buffer(fusion->arena, fusion->plan, buffer), dense};
}

/* ---- Who stores ---- */

/* Which kernel needs the value, counting back from the last. For a dropped copy, that is whatever reads its place. */
static int needed_by(const Demand *wanted)
{
    return wanted->group->is_dropped ? wanted->group->read_from_end : wanted->group->from_end;
}

/* The demand whose kernel runs first. `is_alone` says whether that kernel has no other on the primitive. */
static const Demand *first_reader(const Decision *decision, bool *is_alone)
{
    const Demand *first = decision->demands.items;
    *is_alone = true;
    for (const Demand *wanted = first + 1; wanted < decision->demands.items + decision->demands.count; wanted++) {
        if (needed_by(wanted) < needed_by(first))
            continue;
        *is_alone = needed_by(wanted) > needed_by(first);
        first = wanted;
    }
    return first;
}

/* Whether a norm would stay one kernel inside a group: only if the group walks the same rows, or none yet. */
static bool keeps_rows(const Demand *wanted, const Prim *row_view)
{
    const Group *group = wanted->group;
    Access spread;
    if (group->cuts || group->cut_from ||
        !access_compose(&group->space, &wanted->access, &row_view->shape, &row_view->attr.view, &spread))
        return false;
    return !group->reduced_axes || repeating_axes(&group->space, &spread) == group->reduced_axes;
}

/* The first kernel to read a value may as well compute it, and store it for the others: a norm stores its residual
 * sum. That saves a launch and a read. An epilogue stays with its product, which saves more. */
static const Demand *find_host(Fusion *fusion, const Prim *prim)
{
    const Decision *decision = &fusion->decisions[prim->id];
    bool is_alone;
    const Demand *first = first_reader(decision, &is_alone);
    if (!is_alone || decision->demands.count == 1 || decision->anchor || route_is(fusion->route, KNOB_FUSE, "off"))
        return NULL;
    const Group *group = first->group;
    if (group->is_dropped || group->anchor || group->cut_from || !has_room(first) || !reads_each_once(first, prim))
        return NULL;
    /* A transposition would have more tensors to walk against their grain. */
    const bool has_rows = group->reduced_axes || repeating_axes(&group->space, &first->access);
    if (!has_rows && !access_is_dense(&first->access, &group->space))
        return NULL;
    if (decision->row_view && !keeps_rows(first, decision->row_view))
        return NULL;
    return takes_in(fusion, prim, first) ? first : NULL;
}

static void copy_pieces(Fusion *fusion, const Prim *concat, Place place, int reader)
{
    const int axis = concat->attr.axis;
    for (int i = 0; i < concat->in_count; i++) {
        Group *copy = new_group(fusion, (Group){.root = concat->in[i], .place = place, .read_from_end = reader});
        if (copy->space.dims[axis] == 1)
            copy->place.access.strides[axis] = 0;
        place.access.offset += copy->space.dims[axis] * place.access.strides[axis];
    }
}

static void store(Fusion *fusion, Prim *prim)
{
    Decision *decision = &fusion->decisions[prim->id];
    decision->is_stored = true;
    decision->place = choose_place(fusion, prim);
    if (prim->kind == PRIM_INPUT || prim->kind == PRIM_RESIDENT || prim->is_constant)
        return;
    const int reader = needed_by(first_reader(decision, &(bool){false}));
    if (prim->kind == PRIM_CONCAT) {
        copy_pieces(fusion, prim, decision->place, reader);
        return;
    }
    const Demand *host = find_host(fusion, prim);
    if (host) {
        decision->host = host->group;
        demand_operands(fusion, prim, host->group, &host->access);
        return;
    }
    Group *group = new_group(fusion, (Group){.root = prim,
                                             .place = decision->place,
                                             .anchor = decision->anchor,
                                             .read_from_end = reader,
                                             .computes_root = true});
    const Access dense = access_dense(&prim->shape);
    if (prim->kind == PRIM_REDUCE && !take_on_rows(group, prim, &dense))
        raise_error(KILN_UNSUPPORTED, "a reduction of %s has too many axes", shape_text(&prim->in[0]->shape).chars);
    demand_operands(fusion, prim, group, &dense);
    if (prim->kind == PRIM_SCATTER)
        new_group(fusion, (Group){.root = prim->in[0],
                                  .place = {decision->place.buffer, decision->place.access, true},
                                  .read_from_end = group->from_end});
}

/* It lies in its input's buffer, so only what is new is written, whether or not a kernel reads it. */
static void store_in_place(Fusion *fusion, Prim *prim)
{
    Decision *decision = &fusion->decisions[prim->id];
    Place place = {written_input(prim)->attr.input, access_dense(&prim->shape)};
    decision->is_stored = true;
    decision->place = place;
    Group group = {.root = prim, .place = place, .read_from_end = fusion->kernels.count};
    if (prim->kind == PRIM_SCATTER) {
        group.computes_root = true;
        demand_operands(fusion, prim, new_group(fusion, group), &place.access);
        return;
    }
    group.root = prim->in[1];
    group.place.access.offset =
        prim->attr.write.start * shape_span(&prim->shape, prim->attr.write.axis + 1, prim->shape.rank);
    if (group.root->shape.dims[prim->attr.write.axis] == 1)
        group.place.access.strides[prim->attr.write.axis] = 0;
    new_group(fusion, group);
}

static void decide(Fusion *fusion, Prim *prim)
{
    if (is_in_place(prim)) {
        store_in_place(fusion, prim);
        return;
    }
    const Decision *decision = &fusion->decisions[prim->id];
    /* An output is written here and not at the end, so that what it comes from need not stay in memory. */
    for (int i = 0; i < decision->output_buffers.count; i++) {
        const Place output = {decision->output_buffers.items[i], access_dense(&prim->shape)};
        new_group(fusion, (Group){.root = prim, .place = output, .read_from_end = -1});
    }
    /* A view of a constant can be stored for nothing, unless it repeats the constant. */
    if (prim->kind == PRIM_VIEW && (!prim->is_constant || repeating_axes(&prim->shape, &prim->attr.view)) &&
        route_is(fusion->route, KNOB_FUSE, "on"))
        split_for_view(fusion, prim);
    if (!decision->demands.count || cuts_its_reader(fusion, prim))
        return;
    if (!computes_in_place(fusion, prim)) {
        store(fusion, prim);
    } else if (prim->kind == PRIM_VIEW || !prim->is_constant || is_outer_sum(prim)) {
        for (int i = 0; i < decision->demands.count; i++)
            demand_operands(fusion, prim, decision->demands.items[i].group, &decision->demands.items[i].access);
    }
}

void form_groups(Fusion *fusion, const Program *program)
{
    fusion->decisions = NEW_ARRAY(fusion->scratch, Decision, program->prims.count);
    find_anchors(fusion, program);
    for (int i = 0; i < program->inputs.count; i++) {
        const Prim *input = program->inputs.items[i];
        add_buffer(fusion->arena, fusion->plan, (Buffer){BUFFER_INPUT, input->type, shape_count(&input->shape), i});
    }
    for (int i = 0; i < program->outputs.count; i++) {
        const Prim *output = program->outputs.items[i];
        const int64_t count = is_in_place(output) ? 0 : shape_count(&output->shape);
        const int buffer = add_buffer(fusion->arena, fusion->plan, (Buffer){BUFFER_OUTPUT, output->type, count, i});
        if (count)
            PUSH(fusion->scratch, fusion->decisions[output->id].output_buffers, buffer);
    }
    for (int id = program->prims.count - 1; id >= 0; id--)
        decide(fusion, program->prims.items[id]);
}
