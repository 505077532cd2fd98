#include "ops/expand/sequences.h"

#include <inttypes.h>

#include "ops/ops.h"

enum { MOST_LISTED_PIECES = 1024 };

const Container *container_of(const Containers *containers, const Value *value)
{
    return value ? table_get(containers, &value->id, sizeof value->id) : NULL;
}

void container_bind(Expansion *e, Containers *containers, const Value *value, Container container)
{
    Arena *arena = e->model->arena;
    if (value)
        table_set(arena, containers, &value->id, sizeof value->id, arena_copy(arena, &container, sizeof container));
}

/* ---- Lists of extents ---- */

static Value *as_list(Expansion *e, Value *number)
{
    return EMIT(e, "Reshape", emit_cast(e, number, KILN_I64), INTS(e, -1));
}

static Value *before(Expansion *e, Value *x, Value *end)
{
    return emit_slice(e, x, 0, INTS(e, 0), end);
}

static Value *from(Expansion *e, Value *x, Value *start)
{
    return emit_slice(e, x, 0, start, INTS(e, INT64_MAX));
}

static Value *from_the_front(Expansion *e, Value *position, Value *count)
{
    return EMIT(e, "Where", emit_with_number(e, "Less", position, 0), emit_add(e, position, count), position);
}

static Value *over_elements(Expansion *e, const char *reduction, Value *shapes)
{
    return with_int(e, EMIT(e, reduction, shapes, INTS(e, 0)), "keepdims", 0);
}

/* Keeps the start of every axis. */
static Value *cropped(Expansion *e, Value *x, Value *shape)
{
    return EMIT(e, "Slice", x, emit_scaled(e, shape, 0), shape);
}

static Value *padded(Expansion *e, Value *x, Value *shape)
{
    Value *own = EMIT(e, "Shape", x), *none = emit_scaled(e, own, 0);
    return EMIT(e, "Pad", x, CONCAT(e, 0, none, EMIT(e, "Sub", shape, own)));
}

/* From the axes [first..., second..., rest...] to [second..., first..., rest...], at any rank. */
static Value *swapped_axes(Expansion *e, Value *x, Value *first, Value *second, Value *rest)
{
    Value *counts[] = {EMIT(e, "ReduceProd", first), EMIT(e, "ReduceProd", second), EMIT(e, "ReduceProd", rest)};
    Value *blocks = emit_reshape(e, x, CONCAT(e, 0, counts[0], counts[1], counts[2]));
    blocks = TRANSPOSE(e, blocks, 1, 0, 2);
    return emit_reshape(e, blocks, CONCAT(e, 0, second, first, rest));
}

/* ---- Sequences ---- */

/* Where a position is among `count` listed elements; -1 if data decides. Inserting may go `beyond` by one. */
static int listed_position(const Container *sequence, const Value *position, int beyond)
{
    const int count = sequence->items.count;
    if (sequence->tensor || (position && (!position->constant || shape_count(&position->constant->shape) != 1)))
        return -1;
    const int64_t index = position ? tensor_get_integer(position->constant, 0) : count + beyond - 1;
    if (index < -count || index >= count + beyond)
        raise_error(KILN_BAD_MODEL, "position %" PRId64 " is outside a sequence of %d", index, count);
    return (int)(index < 0 ? index + count : index);
}

static Value *inserted(Expansion *e, Value *rows, Value *row, Value *position)
{
    if (!position)
        return CONCAT(e, 0, rows, row);
    Value *head = before(e, rows, position);
    return CONCAT(e, 0, head, row, from(e, rows, position));
}

static Container insert_in_stack(Expansion *e, Container sequence, Value *item, Value *position)
{
    /* An empty sequence learns its rank here. */
    Value *row = EMIT(e, "Unsqueeze", item, INTS(e, 0)), *count = emit_extent(e, sequence.tensor, 0);
    Value *held = padded(e, EMIT(e, "Shape", sequence.tensor), emit_rank(e, row));
    Value *shape = EMIT(e, "Shape", item), *room = EMIT(e, "Max", from(e, held, INTS(e, 1)), shape);
    Value *stack = emit_reshape(e, sequence.tensor, held);
    Value *shapes = emit_reshape(e, sequence.shapes, CONCAT(e, 0, count, emit_rank(e, item)));
    stack = padded(e, stack, CONCAT(e, 0, count, room));
    row = padded(e, row, CONCAT(e, 0, INTS(e, 1), room));
    position = position ? as_list(e, position) : NULL;
    sequence.tensor = inserted(e, stack, row, position);
    sequence.shapes = inserted(e, shapes, EMIT(e, "Unsqueeze", shape, INTS(e, 0)), position);
    return sequence;
}

Container sequence_stacked(Expansion *e, Container sequence)
{
    if (sequence.tensor)
        return sequence;
    if (!dtype_is_supported(sequence.type))
        raise_error(KILN_UNSUPPORTED, "a sequence has elements of the type %s", dtype_name(sequence.type));
    const Tensor nothing = tensor_create(e->model->arena, sequence.type, &SHAPE(0));
    const Tensor no_shapes = tensor_create(e->model->arena, KILN_I64, &SHAPE(0, 0));
    Container stack = {true, sequence.type, sequence.is_present, emit_tensor(e, &nothing), emit_tensor(e, &no_shapes)};
    for (int i = 0; i < sequence.items.count; i++)
        stack = insert_in_stack(e, stack, sequence.items.items[i], NULL);
    return stack;
}

Value *sequence_length(Expansion *e, const Container *sequence)
{
    if (!sequence->tensor)
        return emit_number(e, KILN_I64, sequence->items.count);
    return emit_pick(e, EMIT(e, "Shape", sequence->tensor), 0, 0);
}

Value *sequence_at(Expansion *e, const Container *sequence, Value *position)
{
    const int index = listed_position(sequence, position, 0);
    if (index >= 0)
        return sequence->items.items[index];
    const Container stack = sequence_stacked(e, *sequence);
    Value *place = as_list(e, position);
    Value *shape = EMIT(e, "Squeeze", EMIT(e, "Gather", stack.shapes, place), INTS(e, 0));
    Value *row = cropped(e, EMIT(e, "Gather", stack.tensor, place), CONCAT(e, 0, INTS(e, 1), shape));
    return EMIT(e, "Squeeze", row, INTS(e, 0));
}

Container sequence_insert(Expansion *e, Container sequence, Value *item, Value *position)
{
    const int index = listed_position(&sequence, position, 1);
    if (index < 0)
        return insert_in_stack(e, sequence_stacked(e, sequence), item, position);
    Container longer = {true, item->type};
    for (int i = 0; i <= sequence.items.count; i++)
        PUSH(e->model->arena, longer.items, i == index ? item : sequence.items.items[i - (i > index)]);
    return longer;
}

static Container sequence_erase(Expansion *e, Container sequence, Value *position)
{
    const int index = listed_position(&sequence, position, 0);
    Container shorter = {true, sequence.type};
    if (index >= 0) {
        for (int i = 0; i < sequence.items.count; i++)
            if (i != index)
                PUSH(e->model->arena, shorter.items, sequence.items.items[i]);
        return shorter;
    }
    sequence = sequence_stacked(e, sequence);
    position = position ? as_list(e, position) : INTS(e, -1);
    position = from_the_front(e, position, emit_extent(e, sequence.tensor, 0));
    Value *next = emit_with_number(e, "Add", position, 1);
    Value *head = before(e, sequence.tensor, position), *head_shapes = before(e, sequence.shapes, position);
    shorter.tensor = CONCAT(e, 0, head, from(e, sequence.tensor, next));
    shorter.shapes = CONCAT(e, 0, head_shapes, from(e, sequence.shapes, next));
    return shorter;
}

static Value *concat_listed(Expansion *e, const Values *items, int64_t axis, bool stacks)
{
    Value **pieces = NEW_ARRAY(e->model->arena, Value *, items->count), *axes = INTS(e, axis);
    for (int i = 0; i < items->count; i++)
        pieces[i] = stacks ? EMIT(e, "Unsqueeze", items->items[i], axes) : items->items[i];
    return with_int(e, emit_node(e, "Concat", pieces, items->count), "axis", axis);
}

/* It crops to the largest extents and reshapes to the smallest, so elements that do not fit together are an error. */
static Value *concat_from_sequence(Expansion *e, const Container *sequence)
{
    const int64_t axis = node_int(e->node, "axis", 0);
    const bool stacks = node_int(e->node, "new_axis", 0);
    if (!sequence->tensor && !sequence->items.count)
        raise_error(KILN_BAD_MODEL, "its sequence is empty");
    if (!sequence->tensor)
        return concat_listed(e, &sequence->items, axis, stacks);
    Value *count = emit_extent(e, sequence->tensor, 0), *shapes = sequence->shapes;
    Value *largest = over_elements(e, "ReduceMax", shapes), *smallest = over_elements(e, "ReduceMin", shapes);
    Value *stack = cropped(e, sequence->tensor, CONCAT(e, 0, count, largest));
    Value *place = from_the_front(e, INTS(e, axis), emit_with_number(e, "Add", emit_extent(e, shapes, 1), stacks));
    Value *outer = before(e, smallest, place);
    if (stacks)
        return swapped_axes(e, stack, count, outer, from(e, smallest, place));

    Value *widest = EMIT(e, "Gather", largest, place), *inner = from(e, smallest, emit_with_number(e, "Add", place, 1));
    stack = swapped_axes(e, stack, count, outer, CONCAT(e, 0, widest, inner));
    stack = emit_reshape(e, stack, CONCAT(e, 0, outer, EMIT(e, "Mul", count, widest), inner));
    Value *widths = with_int(e, EMIT(e, "Gather", shapes, place), "axis", 1);
    Value *is_real = EMIT(e, "Reshape", EMIT(e, "Less", emit_range(e, widest), widths), INTS(e, -1));
    return with_int(e, EMIT(e, "Compress", stack, is_real), "axis", axis);
}

/* The extent of each piece, from a list of them, or from one number that all but the last have. */
static Value *piece_extents(Expansion *e, Value *split, Value *whole)
{
    Value *given = as_list(e, split), *each = EMIT(e, "Max", before(e, given, INTS(e, 1)), INTS(e, 1));
    Value *count = EMIT(e, "Div", emit_with_number(e, "Sub", emit_add(e, whole, each), 1), each);
    Value *is_number = emit_with_number(e, "Equal", emit_rank(e, split), 0);
    return EMIT(e, "Tile", given, EMIT(e, "Where", is_number, count, INTS(e, 1)));
}

static Container split_to_sequence(Expansion *e)
{
    Value *x = required_operand(e, 0, "input"), *split = operand(e, 1);
    const int64_t axis = node_int(e->node, "axis", 0);
    Container pieces = {true, x->type};
    const int64_t listed = split && split->constant && known_rank(split) == 1 ? split->constant->shape.dims[0] : 0;
    if (listed && listed <= MOST_LISTED_PIECES) {
        Value *first = with_int(e, EMIT(e, "Split", x, emit_cast(e, split, KILN_I64)), "axis", axis);
        for (int i = 0; i < listed; i++)
            PUSH(e->model->arena, pieces.items, i ? further_output(e, first) : first);
        return pieces;
    }
    Value *outer = with_int(e, EMIT(e, "Shape", x), "end", axis), *whole = emit_extent(e, x, axis);
    Value *inner = from(e, with_int(e, EMIT(e, "Shape", x), "start", axis), INTS(e, 1));
    if (!split) {
        Value *rest = node_int(e->node, "keepdims", 1) ? CONCAT(e, 0, INTS(e, 1), inner) : inner;
        Value *shape = CONCAT(e, 0, outer, rest);
        pieces.tensor = swapped_axes(e, x, outer, whole, rest);
        pieces.shapes = EMIT(e, "Expand", shape, CONCAT(e, 0, whole, INTS(e, 1)));
        return pieces;
    }
    Value *extents = piece_extents(e, split, whole), *count = EMIT(e, "Shape", extents), *column = INTS(e, 1);
    Value *starts = with_int(e, EMIT(e, "CumSum", extents, emit_number(e, KILN_I64, 0)), "exclusive", 1);
    extents = EMIT(e, "Min", extents, EMIT(e, "Sub", whole, starts));
    Value *widest = EMIT(e, "ReduceMax", extents);
    Value *places = emit_add(e, EMIT(e, "Unsqueeze", starts, column), emit_range(e, widest));
    places = EMIT(e, "Min", places, emit_with_number(e, "Sub", whole, 1));
    Value *gathered = with_int(e, EMIT(e, "Gather", x, places), "axis", axis);
    pieces.tensor = swapped_axes(e, gathered, outer, count, CONCAT(e, 0, widest, inner));
    Value *rows = CONCAT(e, 0, count, column), *outer_rows = EMIT(e, "Expand", outer, rows);
    Value *inner_rows = EMIT(e, "Expand", inner, rows);
    pieces.shapes = CONCAT(e, 1, outer_rows, EMIT(e, "Unsqueeze", extents, column), inner_rows);
    return pieces;
}

/* ---- Optionals ---- */

static Container make_optional(Expansion *e, const Container *held)
{
    Container optional;
    const Attribute *type = node_attribute(e->node, "type", ATTRIBUTE_INTS);
    if (held) {
        optional = *held;
    } else if (operand(e, 0)) {
        optional = (Container){false, operand(e, 0)->type, .tensor = operand(e, 0)};
    } else if (type && type->count == 2 && dtype_is_supported((int)type->ints[0])) {
        optional = (Container){type->ints[1], (DType)type->ints[0]};
        const Tensor nothing = tensor_create(e->model->arena, optional.type, &SHAPE(0));
        optional.tensor = optional.is_sequence ? NULL : emit_tensor(e, &nothing);
    } else {
        raise_error(KILN_UNSUPPORTED, "it needs an input, or the type of a tensor or of a sequence of tensors");
    }
    optional.is_present = emit_number(e, KILN_BOOL, operand(e, 0) != NULL);
    return optional;
}

static void get_element(Expansion *e, Containers *containers, const Container *optional)
{
    if (!optional || !optional->is_sequence) {
        give(e, 0, optional ? optional->tensor : required_operand(e, 0, "input"));
        return;
    }
    Container sequence = *optional;
    sequence.is_present = NULL;
    container_bind(e, containers, node_output(e->node, 0), sequence);
}

/* ---- The operators ---- */

bool is_container_operator(const Node *node)
{
    return node_is_any(node, " ConcatFromSequence Optional OptionalGetElement OptionalHasElement SequenceAt "
                             "SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength "
                             "SplitToSequence ");
}

static void read_sequence(Expansion *e, Containers *containers, const Container *sequence)
{
    const Node *node = e->node;
    if (!sequence || !sequence->is_sequence)
        raise_error(KILN_UNSUPPORTED, "its first input must be a sequence, and that cannot be an input of the model");
    if (node_is(node, "ConcatFromSequence"))
        give(e, 0, concat_from_sequence(e, sequence));
    else if (node_is(node, "SequenceAt"))
        give(e, 0, sequence_at(e, sequence, required_operand(e, 1, "position")));
    else if (node_is(node, "SequenceLength"))
        give(e, 0, sequence_length(e, sequence));
    else if (node_is(node, "SequenceErase"))
        container_bind(e, containers, node_output(node, 0), sequence_erase(e, *sequence, operand(e, 1)));
    else
        container_bind(e, containers, node_output(node, 0),
                       sequence_insert(e, *sequence, required_operand(e, 1, "tensor"), operand(e, 2)));
}

static Container construct_sequence(Expansion *e)
{
    Container sequence = {true, type_attribute(e->node, "dtype", KILN_F32)};
    for (int i = 0; i < e->node->inputs.count; i++) {
        PUSH(e->model->arena, sequence.items, required_operand(e, i, "tensor"));
        sequence.type = operand(e, i)->type;
    }
    return sequence;
}

void expand_container_operator(Expansion *e, Containers *containers)
{
    const Node *node = e->node;
    const Container *input = container_of(containers, operand(e, 0));
    const Value *output = node_output(node, 0);
    if (node_is_any(node, " SequenceConstruct SequenceEmpty "))
        container_bind(e, containers, output, construct_sequence(e));
    else if (node_is(node, "SplitToSequence"))
        container_bind(e, containers, output, split_to_sequence(e));
    else if (node_is(node, "Optional"))
        container_bind(e, containers, output, make_optional(e, input));
    else if (node_is(node, "OptionalHasElement"))
        give(e, 0, input && input->is_present ? input->is_present : emit_number(e, KILN_BOOL, operand(e, 0) != NULL));
    else if (node_is(node, "OptionalGetElement"))
        get_element(e, containers, input);
    else
        read_sequence(e, containers, input);
    expansion_end(e);
}
