#include "ops/expand/expansion.h"

#include <math.h>
#include <string.h>

#include "ops/ops.h"

/* ---- The expanded node ---- */

Expansion expansion_begin(Model *model, Graph *graph, Node *node)
{
    return (Expansion){
        model, graph, node, node, model->value_count, NEW_ARRAY(model->arena, Value *, node->outputs.count)};
}

void give(Expansion *e, int index, Value *result)
{
    if (index < e->node->outputs.count)
        e->results[index] = result;
}

static void replace_in(Values *values, const Value *old, Value *replacement)
{
    for (int i = 0; i < values->count; i++)
        if (values->items[i] == old)
            values->items[i] = replacement;
}

/* An Identity between two nodes would hide them from the rules that look for a bias or an activation. */
static void rename_result(Expansion *e, Value *result, Value *output)
{
    if (result->id < e->first_id || !result->producer)
        result = EMIT(e, "Identity", result);
    output->producer = result->producer;
    replace_in(&output->producer->outputs, result, output);
    for (Node *node = output->producer; node != e->node; node = node->next)
        replace_in(&node->inputs, result, output);
    replace_in(&(Values){e->results, e->node->outputs.count}, result, output);
    if (!values_contain(&e->model->graph->outputs, output) || !output->type)
        output->type = result->type;
}

void expansion_end(Expansion *e)
{
    for (int i = 0; i < e->node->outputs.count; i++)
        if (node_output(e->node, i) && e->results[i])
            rename_result(e, e->results[i], node_output(e->node, i));
    graph_remove_node(e->graph, e->node);
}

Value *operand(const Expansion *e, int index)
{
    return node_input(e->node, index);
}

Value *required_operand(const Expansion *e, int index, const char *name)
{
    if (!operand(e, index))
        raise_error(KILN_BAD_MODEL, "its input %s is missing", name);
    return operand(e, index);
}

void refuse_operand(const Expansion *e, int index, const char *name)
{
    if (operand(e, index))
        raise_error(KILN_UNSUPPORTED, "its input %s is not supported", name);
}

int64_t count_attribute(const Expansion *e, const char *name)
{
    const int64_t count = node_int(e->node, name, 0);
    if (count < 1 || count > INT32_MAX)
        raise_error(KILN_BAD_MODEL, "its attribute %s must be a count of at least 1", name);
    return count;
}

void refuse_attribute(const Expansion *e, const char *name)
{
    if (node_int(e->node, name, 0))
        raise_error(KILN_UNSUPPORTED, "its attribute %s is not supported", name);
}

int known_rank(const Value *value)
{
    while (!value->declared.has_rank && node_is_any(value->producer, " Cast Identity ") &&
           node_input(value->producer, 0))
        value = node_input(value->producer, 0);
    if (value->constant)
        return (int)value->constant->shape.rank;
    if (value->declared.has_rank)
        return (int)value->declared.shape.rank;
    const Attribute *order =
        node_is(value->producer, "Transpose") ? node_attribute(value->producer, "perm", ATTRIBUTE_INTS) : NULL;
    return order && order->count <= MAX_MODEL_RANK ? order->count : -1;
}

/* ---- New nodes ---- */

static const char *name_for(const Expansion *e, const char *part)
{
    return arena_format(e->model->arena, "%s/%s", e->node->name, part);
}

static Value *typed(Value *result)
{
    result->type = ops_output_type(result->producer, 0);
    return result;
}

Value *emit_node(Expansion *e, const char *op_type, Value *const *inputs, int count)
{
    Value *result = graph_add_operation(e->model, e->graph, e->before, op_type, name_for(e, op_type), inputs, count);
    result->producer->part_of = e->node->op_type;
    return typed(result);
}

Value *further_output(Expansion *e, const Value *first)
{
    Node *node = first->producer;
    Value *output = model_add_value(e->model, node->name, ops_output_type(node, node->outputs.count));
    node_add_output(e->model, node, output);
    return output;
}

Value *with_int(Expansion *e, Value *result, const char *name, int64_t value)
{
    node_set_int(e->model, result->producer, name, value);
    return typed(result);
}

Value *with_ints(Expansion *e, Value *result, const char *name, const int64_t *items, int count)
{
    const int64_t *ints = arena_copy(e->model->arena, items, count * sizeof *items);
    node_set_attribute(e->model, result->producer, (Attribute){name, ATTRIBUTE_INTS, count, .ints = ints});
    return result;
}

Value *with_float(Expansion *e, Value *result, const char *name, float value)
{
    const float *floats = arena_copy(e->model->arena, &value, sizeof value);
    node_set_attribute(e->model, result->producer, (Attribute){name, ATTRIBUTE_FLOAT, 1, .floats = floats});
    return result;
}

Value *with_string(Expansion *e, Value *result, const char *name, const char *text)
{
    const char *const *strings = arena_copy(e->model->arena, &text, sizeof text);
    node_set_attribute(e->model, result->producer, (Attribute){name, ATTRIBUTE_STRING, 1, .strings = strings});
    return result;
}

Value *with_attributes(Expansion *e, Value *result, const char *names)
{
    for (int i = 0; i < e->node->attributes.count; i++) {
        const Attribute *attribute = &e->node->attributes.items[i];
        if (strstr(names, arena_format(e->model->arena, " %s ", attribute->name)))
            node_set_attribute(e->model, result->producer, *attribute);
    }
    return result;
}

Value *emit_tensor(Expansion *e, const Tensor *tensor)
{
    return graph_add_initializer(e->model, e->graph, name_for(e, "constant"), tensor);
}

Value *emit_number(Expansion *e, DType type, double number)
{
    if (!dtype_is_supported(type))
        raise_error(KILN_UNSUPPORTED, "an input is not a tensor of a type that kiln has");
    Tensor tensor = tensor_create(e->model->arena, type, &(Shape){0});
    tensor_set(&tensor, 0, isfinite(number) ? fmin(fmax(number, dtype_lowest(type)), dtype_highest(type)) : number);
    return emit_tensor(e, &tensor);
}

Value *emit_ints(Expansion *e, const int64_t *items, int count)
{
    return emit_tensor(e, &(Tensor){KILN_I64, SHAPE(count), arena_copy(e->model->arena, items, count * sizeof *items)});
}

/* ---- Common compositions ---- */

Value *emit_cast(Expansion *e, Value *x, DType type)
{
    return x->type == type ? x : with_int(e, EMIT(e, "Cast", x), "to", type);
}

Value *emit_with_number(Expansion *e, const char *op_type, Value *x, double number)
{
    return EMIT(e, op_type, x, emit_number(e, x->type, number));
}

Value *emit_add(Expansion *e, Value *x, Value *term)
{
    return term ? EMIT(e, "Add", x, term) : x;
}

Value *emit_scaled(Expansion *e, Value *x, double factor)
{
    return factor == 1 ? x : emit_with_number(e, "Mul", x, factor);
}

/* Weights are transposed at once, since only a product by stored weights is quantized. */
Value *emit_transpose(Expansion *e, Value *x, const int64_t *order, int rank)
{
    const Tensor *stored = x->constant;
    if (!stored || stored->shape.rank != rank || !dtype_is_float(stored->type))
        return with_ints(e, EMIT(e, "Transpose", x), "perm", order, rank);
    const Access dense = access_dense(&stored->shape);
    Shape shape = {rank};
    Access from = {0};
    for (int axis = 0; axis < rank; axis++) {
        shape.dims[axis] = stored->shape.dims[order[axis]];
        from.strides[axis] = dense.strides[order[axis]];
    }
    const Tensor turned = tensor_create(e->model->arena, stored->type, &shape);
    const Access to = access_dense(&shape);
    copy_strided(turned.data, &to, stored->data, &from, &shape, dtype_size(stored->type));
    return graph_add_initializer(e->model, e->graph, x->name, &turned);
}

Value *emit_reshape(Expansion *e, Value *x, Value *shape)
{
    return with_int(e, EMIT(e, "Reshape", x, shape), "allowzero", 1);
}

Value *emit_slice(Expansion *e, Value *x, int64_t axis, Value *start, Value *end)
{
    return EMIT(e, "Slice", x, start, end, INTS(e, axis));
}

Value *emit_pick(Expansion *e, Value *x, int64_t axis, int64_t index)
{
    return with_int(e, EMIT(e, "Gather", x, emit_number(e, KILN_I64, (double)index)), "axis", axis);
}

void emit_split(Expansion *e, Value *x, int64_t axis, int count, Value **parts)
{
    parts[0] = with_int(e, with_int(e, EMIT(e, "Split", x), "axis", axis), "num_outputs", count);
    for (int i = 1; i < count; i++)
        parts[i] = further_output(e, parts[0]);
}

Value *emit_extent(Expansion *e, Value *x, int64_t axis)
{
    return EMIT(e, "Gather", EMIT(e, "Shape", x), INTS(e, axis));
}

Value *emit_rank(Expansion *e, Value *x)
{
    return EMIT(e, "Shape", EMIT(e, "Shape", x));
}

Value *emit_range(Expansion *e, Value *count)
{
    return EMIT(e, "Range", emit_number(e, KILN_I64, 0), EMIT(e, "Squeeze", count), emit_number(e, KILN_I64, 1));
}
