#include <inttypes.h>

#include "engine/context_state.h"

static const StateLayout *layout_at(const Context *context, int index)
{
    return &context->engine->states.items[index];
}

void state_open(Arena *arena, Context *context)
{
    context->states = NEW_ARRAY(arena, KeptState, context->engine->states.count);
    for (KeptState *state = context->states; state < context->states + context->engine->states.count; state++)
        state->before = state->now = (StateVersion){&state->buffers[0]};
}

/* ---- Shapes ---- */

static Status check_shape(const StateLayout *layout, const Shape *shape, bool is_bounded, Error *err)
{
    const StatePair *pair = layout->pair;
    if (!declared_shape_accepts(&layout->input->declared, shape) || pair->axis >= shape->rank)
        return fail(err, KILN_BAD_DATA, "the state \"%s\" would have the shape %s, but the model takes %s", pair->input,
                    shape_text(shape).chars, declared_shape_text(&layout->input->declared).chars);
    if (is_bounded && pair->capacity && shape->dims[pair->axis] > pair->capacity)
        return fail(err, KILN_BAD_DATA,
                    "the state \"%s\" would have a length of %" PRId64 ", and its capacity is %" PRId64
                    "; reset it, cut it back, or raise --max-shapes",
                    pair->input, shape->dims[pair->axis], pair->capacity);
    return KILN_OK;
}

Status state_check_results(const Context *context, const Segment *segment, Error *err)
{
    const StateLayouts *layouts = &context->engine->states;
    for (int i = 0; i < segment->results.count; i++) {
        const SegmentResult *result = &segment->results.items[i];
        const StateLayout *layout = state_in_register(layouts, result->target);
        if (layout)
            TRY(check_shape(layout, &result->tensor.shape, !context->states[layout - layouts->items].now.is_unbounded,
                            err));
    }
    return KILN_OK;
}

static Shape shape_to_start(const Context *context, const StateLayout *layout, const Tensor *inputs)
{
    const Engine *engine = context->engine;
    const Shape *usual = engine->options.shapes.opt;
    return starting_shape(engine->model, layout->pair, usual ? &usual[layout->input_index] : &(Shape){0}, inputs);
}

/* ---- Memory ---- */

static Allocation *spare_buffer(KeptState *state)
{
    return &state->buffers[state->now.memory == &state->buffers[0]];
}

/* A dense state that grows would otherwise need new memory at every run. */
static Status reserve(Context *context, const StateLayout *layout, Allocation *buffer, const Tensor *room, Error *err)
{
    const int64_t needed = max_i64(1, (int64_t)tensor_bytes(room)), held = (int64_t)buffer->bytes;
    if (held >= needed)
        return KILN_OK;
    const int64_t ample = layout->least_room ? needed : max_i64(needed, 2 * held);
    return pool_resize(&context->pool, buffer, round_up(ample, BUFFER_ALIGNMENT), err);
}

/* Zeros, if `value` has no data. */
static Status upload(Arena *scratch, Context *context, const StateLayout *layout, Allocation *buffer,
                     const Tensor *value, Error *err)
{
    Tensor room = state_room(layout, &value->shape);
    TRY(reserve(context, layout, buffer, &room, err));
    if (!shape_count(&value->shape))
        return KILN_OK;
    room = tensor_create(scratch, room.type, &room.shape);
    if (value->data) {
        const Access in_room = access_dense(&room.shape), dense = access_dense(&value->shape);
        copy_strided(room.data, &in_room, tensor_convert(scratch, value, room.type).data, &dense, &value->shape,
                     dtype_size(room.type));
    }
    TRY(context->backend->upload(context->queue, buffer->address, room.data, tensor_bytes(&room), err));
    return context->backend->finish(context->queue, err);
}

/* Into the spare buffer, so that a failure loses nothing. */
static Status prepare_version(Context *context, int index, const Tensor *value, StateVersion *version, Error *err)
{
    KeptState *state = &context->states[index];
    *version = (StateVersion){state->now.is_set ? spare_buffer(state) : state->now.memory, value->shape, true};
    state->before = state->now;
    Arena *scratch = arena_create(context->walk.arena);
    const Status status = upload(scratch, context, layout_at(context, index), version->memory, value, err);
    arena_destroy(scratch);
    return status;
}

static Status download(Arena *scratch, const Context *context, int index, const Tensor *value, Error *err)
{
    const StateVersion *now = &context->states[index].now;
    Tensor room = state_room(layout_at(context, index), &now->shape);
    room.data = now->memory->address;
    if (!context->backend->is_host) {
        room = tensor_create(scratch, room.type, &room.shape);
        TRY(context->backend->download(context->queue, room.data, now->memory->address, tensor_bytes(&room), err));
        TRY(context->backend->finish(context->queue, err));
    }
    const Tensor stored = tensor_create(scratch, room.type, &now->shape);
    const Access in_room = access_dense(&room.shape), dense = access_dense(&now->shape);
    copy_strided(stored.data, &dense, room.data, &in_room, &now->shape, dtype_size(room.type));
    dtype_convert(value->data, value->type, stored.data, stored.type, shape_count(&now->shape), false);
    return KILN_OK;
}

/* ---- Between runs ---- */

static Status replace(Context *context, int index, const Tensor *value, bool is_bounded, Error *err)
{
    const StateLayout *layout = layout_at(context, index);
    if (value->type != layout->input->type)
        return fail(err, KILN_BAD_DATA, "the state \"%s\" is %s, but %s was given", layout->input->name,
                    dtype_name(layout->input->type), dtype_name(value->type));
    TRY(check_shape(layout, &value->shape, is_bounded, err));
    StateVersion version;
    TRY(prepare_version(context, index, value, &version, err));
    version.is_unbounded = !is_bounded;
    context->states[index].before = context->states[index].now = version;
    return KILN_OK;
}

Status state_set(Context *context, int index, const Tensor *value, Error *err)
{
    return replace(context, index, value, true, err);
}

Status state_read(Arena *arena, const Context *context, int index, const Tensor *inputs, Tensor *value, Error *err)
{
    const StateLayout *layout = layout_at(context, index);
    const StateVersion *now = &context->states[index].now;
    const Shape shape = now->is_set ? now->shape : shape_to_start(context, layout, inputs);
    *value = tensor_create(arena, layout->input->type, &shape);
    if (!now->is_set || !shape_count(&shape))
        return KILN_OK;
    Arena *scratch = arena_create(arena);
    const Status status = download(scratch, context, index, value, err);
    arena_destroy(scratch);
    return status;
}

void state_reset(Context *context)
{
    for (KeptState *state = context->states; state < context->states + context->engine->states.count; state++)
        state->before = state->now = (StateVersion){state->now.memory};
}

/* In the same room, only the length changes. */
static Status prepare_shorter(Arena *scratch, Context *context, int index, int64_t length, StateVersion *version,
                              Error *err)
{
    const StateLayout *layout = layout_at(context, index);
    *version = context->states[index].now;
    if (layout->pair->axis < 0 || !version->is_set)
        return KILN_OK;
    const Tensor before = state_room(layout, &version->shape);
    version->shape.dims[layout->pair->axis] = length;
    const Tensor after = state_room(layout, &version->shape);
    if (shape_equal(&before.shape, &after.shape))
        return KILN_OK;
    Tensor whole;
    TRY(state_read(scratch, context, index, NULL, &whole, err));
    const Tensor part = tensor_create(scratch, whole.type, &version->shape);
    const Access in_whole = access_dense(&whole.shape), dense = access_dense(&part.shape);
    if (shape_count(&part.shape))
        copy_strided(part.data, &dense, whole.data, &in_whole, &part.shape, dtype_size(part.type));
    return prepare_version(context, index, &part, version, err);
}

static Status check_length(const Context *context, int64_t length, Error *err)
{
    bool does_any_grow = false;
    for (int i = 0; i < context->engine->states.count; i++) {
        const StatePair *pair = layout_at(context, i)->pair;
        if (pair->axis < 0)
            continue;
        does_any_grow = true;
        const StateVersion *now = &context->states[i].now;
        const int64_t held = now->is_set ? now->shape.dims[pair->axis] : 0;
        if (length < 0 || length > held)
            return fail(err, KILN_BAD_USAGE,
                        "the state \"%s\" has a length of %" PRId64 ", so it cannot be cut back to %" PRId64,
                        pair->input, held, length);
    }
    if (!does_any_grow)
        return fail(err, KILN_BAD_USAGE,
                    "no state of this engine grows, so none has a length; with a cache of a fixed size, "
                    "give the next call an earlier position");
    return KILN_OK;
}

static Status truncate_all(Arena *scratch, Context *context, int64_t length, Error *err)
{
    const int count = context->engine->states.count;
    StateVersion *versions = NEW_ARRAY(scratch, StateVersion, count);
    for (int i = 0; i < count; i++) {
        Arena *own = arena_create(scratch);
        TRY(prepare_shorter(own, context, i, length, &versions[i], err));
        arena_destroy(own);
    }
    for (int i = 0; i < count; i++)
        context->states[i].before = context->states[i].now = versions[i];
    return KILN_OK;
}

Status state_truncate(Context *context, int64_t length, Error *err)
{
    TRY(check_length(context, length, err));
    Arena *scratch = arena_create(context->walk.arena);
    const Status status = truncate_all(scratch, context, length, err);
    arena_destroy(scratch);
    return status;
}

/* ---- Runs ---- */

Status state_take(Context *context, const Tensor *inputs, Error *err)
{
    for (int i = 0; i < context->engine->states.count; i++) {
        const StateLayout *layout = layout_at(context, i);
        KeptState *state = &context->states[i];
        if (inputs[layout->input_index].type)
            TRY(replace(context, i, &inputs[layout->input_index], false, err));
        if (!state->now.is_set) {
            const Tensor zeros = {layout->input->type, shape_to_start(context, layout, inputs)};
            StateVersion version;
            TRY(prepare_version(context, i, &zeros, &version, err));
            state->now.shape = version.shape;
        }
        state->before = state->now;
        TRY(walk_set_input(&context->walk, layout->input, &state->now.shape, err));
        context->held[layout->input->id] = state->now.memory;
    }
    return KILN_OK;
}

/* A result that was not made in place goes to the spare buffer. */
static Status keep_result(Context *context, int index, Error *err)
{
    const StateLayout *layout = layout_at(context, index);
    KeptState *state = &context->states[index];
    const Tensor result = held_tensor(context, layout->output->id), room = state_room(layout, &result.shape);
    TRY(check_shape(layout, &result.shape, !state->now.is_unbounded, err));
    if (context->held[layout->output->id] == state->now.memory)
        return KILN_OK;
    TRY(reserve(context, layout, spare_buffer(state), &room, err));
    if (!shape_count(&result.shape))
        return KILN_OK;
    return context->backend->copy(context->queue, spare_buffer(state)->address, result.data, tensor_bytes(&room), err);
}

Status state_commit(Context *context, Error *err)
{
    for (int i = 0; i < context->engine->states.count; i++)
        TRY(keep_result(context, i, err));
    for (int i = 0; i < context->engine->states.count; i++) {
        KeptState *state = &context->states[i];
        const int output = layout_at(context, i)->output->id;
        Allocation *memory = context->held[output] == state->now.memory ? state->now.memory : spare_buffer(state);
        state->now = (StateVersion){memory, context->walk.registers[output].shape, true};
    }
    return KILN_OK;
}

void state_undo(Context *context)
{
    for (KeptState *state = context->states; state < context->states + context->engine->states.count; state++)
        state->now = state->before;
}
