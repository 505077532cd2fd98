/* What lowerings read from a node, and the checks that they share. */
#include "ops/op.h"

#include <string.h>

/* ---- Type rules ---- */

DType input_type(const Node *node, int index)
{
    const Value *input = node_input(node, index);
    return input ? input->type : KILN_NO_TYPE;
}

DType type_is_bool(const Node *node, int output)
{
    (void)node, (void)output;
    return KILN_BOOL;
}

DType type_is_int64(const Node *node, int output)
{
    (void)node, (void)output;
    return KILN_I64;
}

DType type_of_second_input(const Node *node, int output)
{
    (void)output;
    return input_type(node, 1);
}

DType type_then_indices(const Node *node, int output)
{
    return output == 0 ? input_type(node, 0) : KILN_I64;
}

DType type_attribute(const Node *node, const char *name, DType fallback)
{
    const int64_t number = node_int(node, name, fallback);
    return number >= 0 && number <= UINT8_MAX ? (DType)number : KILN_NO_TYPE;
}

/* ---- Inputs and outputs ---- */

Prim *op_input(const Op *op, int index)
{
    return index < op->in_count ? op->in[index] : NULL;
}

static Prim *required_input(const Op *op, int index)
{
    Prim *input = op_input(op, index);
    if (!input)
        raise_error(KILN_BAD_MODEL, "input %d is left out, but it is needed", index);
    return input;
}

Prim *op_input_of_rank(const Op *op, int index, int lowest, int highest)
{
    Prim *input = required_input(op, index);
    if (input->shape.rank >= lowest && input->shape.rank <= highest)
        return input;
    const bool is_short = input->shape.rank < lowest;
    const char *bound = is_short ? " or more" : " or less";
    raise_error(KILN_BAD_MODEL, "input \"%s\" has the shape %s, but must have rank %d%s",
                node_input(op->node, index)->name, shape_text(&input->shape).chars, is_short ? lowest : highest,
                lowest == highest ? "" : bound);
}

bool op_wants_output(const Op *op, int index)
{
    return node_output(op->node, index) != NULL;
}

/* ---- Values that decide shapes ---- */

Ints op_ints(Op *op, int index)
{
    enum { MOST_NUMBERS = 1 << 24 };
    Prim *input = op_input(op, index);
    if (!input)
        return (Ints){0};
    const int64_t count = shape_count(&input->shape);
    if (count > MOST_NUMBERS)
        raise_error(KILN_BAD_MODEL, "input \"%s\" should be a short list, but has the shape %s",
                    node_input(op->node, index)->name, shape_text(&input->shape).chars);
    const Tensor *value = op_value(op, input);
    int64_t *items = NEW_ARRAY(op->arena, int64_t, count);
    for (int i = 0; i < count; i++)
        items[i] = tensor_get_integer(value, i);
    return (Ints){items, (int)count};
}

Prim *op_scalar(const Op *op, int index)
{
    Prim *input = op_input(op, index);
    if (input && shape_count(&input->shape) != 1)
        raise_error(KILN_BAD_MODEL, "input \"%s\" must have one element, but has the shape %s",
                    node_input(op->node, index)->name, shape_text(&input->shape).chars);
    return input ? reshape_to(op->p, input, (Shape){0}) : NULL;
}

int64_t op_int(Op *op, int index, int64_t fallback)
{
    return op_scalar(op, index) ? tensor_get_integer(op_value(op, op->in[index]), 0) : fallback;
}

double op_number(Op *op, int index, double fallback)
{
    return op_scalar(op, index) ? tensor_get(op_value(op, op->in[index]), 0) : fallback;
}

Shape op_shape(Op *op, int index)
{
    required_input(op, index);
    return checked_shape(shape_from_ints(op_ints(op, index)));
}

Prim *true_positions(Op *op, Prim *mask)
{
    Program *p = op->p;
    const Shape all = SHAPE(shape_count(&mask->shape));
    if (!all.dims[0])
        return prim_fill(p, KILN_I64, &all, 0);
    Prim *flat = prim_reshape(p, mask, &all);
    Prim *running = prim_scan(p, SCALAR_ADD, prim_cast(p, flat, KILN_I64));
    Prim *places = prim_select(p, flat, with_integer(p, SCALAR_SUB, running, 1), prim_integer(p, KILN_I64, -1));
    places = op_carry(op, places);
    const int64_t count = tensor_get_integer(op_value(op, prim_slice(p, running, 0, all.dims[0] - 1, 1, 1)), 0);
    if (!count)
        return prim_fill(p, KILN_I64, &SHAPE(0), 0);
    return prim_scatter(p, SCALAR_CAST, prim_fill(p, KILN_I64, &SHAPE(count), 0), places, prim_iota(p, &all, 0));
}

/* ---- Attributes ---- */

Ints op_attribute_ints(const Op *op, const char *name)
{
    const Attribute *attribute = node_attribute(op->node, name, ATTRIBUTE_INTS);
    return attribute ? (Ints){attribute->ints, attribute->count} : (Ints){0};
}

int64_t op_required_int(const Op *op, const char *name)
{
    if (!node_attribute(op->node, name, ATTRIBUTE_INT))
        raise_error(KILN_BAD_MODEL, "the integer attribute \"%s\" is missing", name);
    return node_int(op->node, name, 0);
}

int op_choice(const Op *op, const char *name, const char *const *choices)
{
    const char *chosen = node_string(op->node, name, choices[0]);
    for (int i = 0; choices[i]; i++)
        if (!strcmp(chosen, choices[i]))
            return i;
    Text known = text_create(op->arena);
    for (int i = 0; choices[i]; i++)
        text_format(&known, "%s%s", i ? ", " : "", choices[i]);
    raise_error(KILN_UNSUPPORTED, "the attribute %s is \"%s\"; use one of: %s", name, chosen, known.chars);
}
