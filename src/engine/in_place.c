/* The program is copied. An input that is state becomes a corner of its room. A result that is state becomes the whole
 * room: the same one, written in place, if the result only adds to the input or scatters into it, and else a new one.
 */
#include "engine/in_place.h"

#include "passes/patterns.h"
#include "primitives/in_place.h"

typedef struct Copying {
    Arena *scratch;
    const StateLayouts *layouts;
    const SegmentStart *start;
    const Segment *segment; /* with the old program */
    Program *p;
    /* By old id: */
    int *reader_counts;
    const StateLayout **updates; /* the state that it is an update of, if that is made in place */
    Prim **images;
    Prim **rooms; /* that it is the corner of; may be null */
} Copying;

static const StateLayout *laid_out(const Copying *copying, int number)
{
    const StateLayout *layout = state_in_register(copying->layouts, number);
    return layout && layout->is_laid_out ? layout : NULL;
}

/* ---- What can be done in place ---- */

static int *count_readers(Arena *arena, const Segment *segment)
{
    const Program *program = segment->program;
    int *counts = NEW_ARRAY(arena, int, program->prims.count);
    for (const SegmentResult *result = segment->results.items; result < segment->results.items + segment->results.count;
         result++)
        if (result->kind != RESULT_FIXED)
            counts[(result->kind == RESULT_PASSED ? program->inputs : program->outputs).items[result->port]->id]++;
    for (int id = program->prims.count - 1; id >= 0; id--)
        if (counts[id])
            for (int i = 0; i < program->prims.items[id]->in_count; i++)
                counts[program->prims.items[id]->in[i]->id]++;
    return counts;
}

/* Null if the segment does not read it. */
static const Prim *old_input(const Copying *copying, const StateLayout *layout)
{
    const Segment *segment = copying->segment;
    for (int port = 0; port < segment->inputs.count; port++)
        if (segment->inputs.items[port] == layout->input->id)
            return segment->program->inputs.items[port];
    return NULL;
}

/* A result, before it was widened for its port. */
static const Prim *as_stored(const StateLayout *layout, const Prim *prim)
{
    return is_exact_cast(prim) && prim->in[0]->type == layout->stored_type ? prim->in[0] : prim;
}

static bool casts_to(const Prim *prim, DType type)
{
    return (is_map(prim, SCALAR_CAST) || is_map(prim, SCALAR_CAST_STRICT)) && prim->type == type;
}

static bool is_stored_input(const StateLayout *layout, const Prim *input, const Prim *prim)
{
    if (layout->stored_type == input->type)
        return prim == input;
    return casts_to(prim, layout->stored_type) && prim->in[0] == input;
}

static bool is_appending(const StateLayout *layout, const Prim *input, const Prim *prim)
{
    return layout->least_room && prim->kind == PRIM_CONCAT && prim->attr.axis == layout->pair->axis &&
           is_stored_input(layout, input, prim->in[0]);
}

static bool is_read_in_later_segment(const Copying *copying, const Value *value)
{
    const Schedule *schedule = copying->start->schedule;
    if (copying->segment->ending == ENDS_GRAPH)
        return false;
    const ScheduledNode *stop = table_get(&schedule->nodes, &copying->segment->stop, sizeof(Node *));
    return schedule->last_use[value->id] >= stop->place;
}

/* A scatter overwrites, so nothing else may read what was there. It may follow padding. */
static bool is_scattering(const Copying *copying, const StateLayout *layout, const Prim *input, const Prim *prim)
{
    if (prim->kind != PRIM_SCATTER || prim->attr.op != SCALAR_CAST || is_read_in_later_segment(copying, layout->input))
        return false;
    const Prim *data = prim->in[0];
    const bool is_padded = is_appending(layout, input, data) && data->in_count == 2 && data->in[1]->is_constant;
    if (!is_padded && !is_stored_input(layout, input, data))
        return false;
    for (; data != input; data = data->in[0])
        if (copying->reader_counts[data->id] > 1)
            return false;
    return copying->reader_counts[input->id] == 1;
}

static bool stays_in_room(const StateLayout *layout, const Prim *input, const Prim *result)
{
    const Tensor before = state_room(layout, &input->shape), after = state_room(layout, &result->shape);
    return shape_equal(&before.shape, &after.shape) && shape_count(&result->shape);
}

static void find_updates(Copying *copying)
{
    const Segment *segment = copying->segment;
    for (const SegmentResult *result = segment->results.items; result < segment->results.items + segment->results.count;
         result++) {
        const StateLayout *layout = laid_out(copying, result->target);
        if (!layout || result->kind != RESULT_COMPUTED)
            continue;
        const Prim *input = old_input(copying, layout);
        const Prim *prim = as_stored(layout, segment->program->outputs.items[result->port]);
        if (!input || !stays_in_room(layout, input, prim))
            continue;
        if (is_scattering(copying, layout, input, prim)) {
            copying->updates[prim->id] = layout;
            prim = prim->in[0];
        }
        if (is_appending(layout, input, prim))
            copying->updates[prim->id] = layout;
    }
}

/* ---- Updates ---- */

static Prim *corner_of(Program *p, Prim *room, const Shape *shape)
{
    const Access access = access_dense(&room->shape);
    return prim_view(p, room, shape, &access);
}

static Prim *append_pieces(const Copying *copying, const Prim *concat, Prim *room)
{
    const int axis = concat->attr.axis;
    int64_t length = concat->in[0]->shape.dims[axis];
    for (int i = 1; i < concat->in_count; i++) {
        room = prim_write(copying->p, room, copying->images[concat->in[i]->id], axis, length);
        prim_add_origins(copying->p, room, &concat->origins);
        length += concat->in[i]->shape.dims[axis];
    }
    return room;
}

/* An index out of range is clamped, and the run fails later. By then the state must not have changed, so one such index
 * sends all the offsets outside. */
static Prim *unless_out_of_range(const Copying *copying, const Prim *old_offsets, Prim *offsets)
{
    Program *p = copying->p;
    Prims pending = {0};
    bool *is_seen = NEW_ARRAY(copying->scratch, bool, old_offsets->id + 1);
    PUSH(copying->scratch, pending, (Prim *)old_offsets);
    while (pending.count) {
        const Prim *prim = pending.items[--pending.count];
        if (is_seen[prim->id] || prim->is_constant)
            continue;
        is_seen[prim->id] = true;
        for (int i = 0; i < prim->in_count; i++)
            PUSH(copying->scratch, pending, prim->in[i]);
        if (!is_map(prim, SCALAR_CHECK_INDEX))
            continue;
        Prim *indices = copying->images[prim->in[0]->id], *extent = copying->images[prim->in[1]->id];
        Prim *is_outside = prim_binary(p, SCALAR_OR, prim_with_number(p, SCALAR_LESS, indices, 0),
                                       prim_binary(p, SCALAR_LESS_EQUAL, extent, indices));
        Prim *flags = prim_reshape(p, prim_cast(p, is_outside, KILN_I32), &SHAPE(shape_count(&indices->shape)));
        Prim *is_any = prim_cast(p, prim_reshape(p, prim_reduce(p, SCALAR_MAX, flags, 1), &(Shape){0}), KILN_BOOL);
        offsets = prim_select(p, is_any, prim_integer(p, KILN_I64, -1), offsets);
    }
    return offsets;
}

static Prim *scatter_into(const Copying *copying, const StateLayout *layout, const Prim *scatter, Prim *room)
{
    Program *p = copying->p;
    Prim *offsets = copying->images[scatter->in[1]->id];
    if (!shape_equal(&scatter->shape, &room->shape)) {
        const int64_t used = shape_span(&scatter->shape, layout->pair->axis, scatter->shape.rank);
        const int64_t spare = shape_span(&room->shape, layout->pair->axis, room->shape.rank) - used;
        Prim *rows = prim_binary(p, SCALAR_DIV, offsets, prim_integer(p, KILN_I64, used));
        offsets =
            prim_binary(p, SCALAR_ADD, offsets, prim_binary(p, SCALAR_MUL, rows, prim_integer(p, KILN_I64, spare)));
    }
    offsets = unless_out_of_range(copying, scatter->in[1], offsets);
    room = prim_scatter_in_place(p, room, offsets, copying->images[scatter->in[2]->id]);
    prim_add_origins(p, room, &scatter->origins);
    return room;
}

/* ---- Copying ---- */

static void copy_input(Copying *copying, const Prim *input)
{
    Program *p = copying->p;
    const StateLayout *layout = laid_out(copying, copying->segment->inputs.items[input->attr.input]);
    if (!layout) {
        copying->images[input->id] = prim_input(p, input->type, &input->shape);
        return;
    }
    const Tensor room = state_room(layout, &input->shape);
    copying->rooms[input->id] = prim_input(p, room.type, &room.shape);
    copying->images[input->id] = prim_cast(p, corner_of(p, copying->rooms[input->id], &input->shape), input->type);
}

static void copy_prim(Copying *copying, const Prim *prim)
{
    const StateLayout *layout = copying->updates[prim->id];
    Prim *room = prim->in_count ? copying->rooms[prim->in[0]->id] : NULL;
    if (layout)
        room =
            prim->kind == PRIM_CONCAT ? append_pieces(copying, prim, room) : scatter_into(copying, layout, prim, room);
    const bool undoes_widening = room && casts_to(prim, room->type);
    if (layout || undoes_widening) {
        copying->rooms[prim->id] = room;
        copying->images[prim->id] = corner_of(copying->p, room, &prim->shape);
        return;
    }
    Prim **in = NEW_ARRAY(copying->scratch, Prim *, prim->in_count);
    for (int i = 0; i < prim->in_count; i++)
        in[i] = copying->images[prim->in[i]->id];
    copying->images[prim->id] = prim_rebuild(copying->p, prim, in);
}

/* A state's room with all of `value` in it. An empty state has nothing to lose, so its own room serves. */
static Prim *fill_room(const Copying *copying, const StateLayout *layout, Prim *value)
{
    Program *p = copying->p;
    value = prim_cast(p, value, layout->stored_type);
    const Prim *input = old_input(copying, layout);
    if (layout->least_room && input && !shape_count(&input->shape) && stays_in_room(layout, input, value))
        return prim_write(p, copying->rooms[input->id], value, layout->pair->axis, 0);
    Shape rest = state_room(layout, &value->shape).shape;
    if (shape_equal(&rest, &value->shape))
        return value;
    rest.dims[layout->pair->axis] -= value->shape.dims[layout->pair->axis];
    return prim_concat(p, (Prim *[]){value, prim_fill(p, value->type, &rest, 0)}, 2, layout->pair->axis);
}

/* What the result's register must hold. */
static Prim *new_result(const Copying *copying, const SegmentResult *result)
{
    const Program *old = copying->segment->program;
    const StateLayout *layout = laid_out(copying, result->target);
    if (result->kind == RESULT_FIXED)
        return fill_room(copying, layout, prim_constant(copying->p, &result->tensor));
    const Prim *prim = (result->kind == RESULT_PASSED ? old->inputs : old->outputs).items[result->port];
    if (!layout)
        return copying->images[prim->id];
    prim = as_stored(layout, prim);
    Prim *room = copying->rooms[prim->id];
    if (room && laid_out(copying, copying->segment->inputs.items[written_input(room)->attr.input]) == layout)
        return room;
    return fill_room(copying, layout, copying->images[prim->id]);
}

static void mend_result(const Copying *copying, SegmentResult *result)
{
    if (result->kind == RESULT_FIXED && (!laid_out(copying, result->target) || !shape_count(&result->tensor.shape)))
        return;
    Program *p = copying->p;
    Prim *prim = new_result(copying, result);
    result->tensor.data = NULL;
    /* Another register must not share a room, since that may be written later. */
    const bool is_passed = prim->kind == PRIM_INPUT;
    const StateLayout *owner = is_passed ? laid_out(copying, copying->segment->inputs.items[prim->attr.input]) : NULL;
    if (is_passed && (!owner || owner == laid_out(copying, result->target))) {
        result->kind = RESULT_PASSED;
        result->port = prim->attr.input;
        return;
    }
    result->kind = RESULT_COMPUTED;
    result->port = 0;
    while (result->port < p->outputs.count && p->outputs.items[result->port] != prim)
        result->port++;
    if (result->port == p->outputs.count)
        PUSH(p->arena, p->outputs, prim);
}

void update_state_in_place(Arena *arena, const StateLayouts *layouts, const SegmentStart *start, Segment *segment)
{
    const Program *old = segment->program;
    const int count = old->prims.count;
    Arena *scratch = arena_create(arena);
    Copying copying = {scratch,
                       layouts,
                       start,
                       segment,
                       program_create(arena),
                       count_readers(scratch, segment),
                       NEW_ARRAY(scratch, const StateLayout *, count),
                       NEW_ARRAY(scratch, Prim *, count),
                       NEW_ARRAY(scratch, Prim *, count)};
    copying.p->bounds = old->bounds;
    copying.p->keeps_iotas = old->keeps_iotas;
    find_updates(&copying);
    for (int i = 0; i < old->inputs.count; i++)
        copy_input(&copying, old->inputs.items[i]);
    for (int id = 0; id < count; id++)
        if (copying.reader_counts[id] && !copying.images[id])
            copy_prim(&copying, old->prims.items[id]);
    for (int i = 0; i < segment->results.count; i++)
        mend_result(&copying, &segment->results.items[i]);
    segment->program = copying.p;
    arena_destroy(scratch);
}
