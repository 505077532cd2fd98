#include "precision/floats/floats.h"

#include <math.h>

#include "graph/rewrite.h"
#include "onnx/onnx.h"
#include "ops/ops.h"

const char KEEPS_ITS_TYPE[] = "it computes from shapes, indices and constants alone";

typedef struct Conversion {
    Model *model;
    const Floats *how;
    DType *types; /* by Value.id: what each was */
} Conversion;

static bool keeps_its_types(const Node *node)
{
    return is_plug_in(node) || node_has(node, OP_FIXED_TYPES);
}

/* In an engine, which no other runtime reads, a product is worth a type that ONNX has not given it. */
static bool lacks_type(const Conversion *conversion, const Node *node)
{
    if (node_has(node, OP_ONLY_FP32))
        return conversion->how->type;
    return first_opset_with(node, conversion->how->type) == NOT_YET &&
           !(conversion->how->is_for_engine && node_has(node, OP_PRODUCT));
}

/* ---- Rewriting ---- */

static const char *typed_name(Model *model, const Value *value, DType type)
{
    return arena_format(model->arena, "%s/%s", value->name, dtype_name(type));
}

/* A mask of the lowest float must stay finite. No weight is that large, so large tensors are not searched. */
static void keep_finite(Tensor *converted, const Tensor *original)
{
    enum { LARGEST_MASK = 1 << 16 };
    const int64_t count = shape_count(&original->shape);
    if (count > LARGEST_MASK)
        return;
    for (int64_t i = 0; i < count; i++) {
        const double was = tensor_get(original, i), highest = dtype_highest(converted->type);
        if (isfinite(was) && fabs(was) > highest)
            tensor_set(converted, i, copysign(highest, was));
    }
}

static Value *converted_constant(Model *model, Graph *graph, const Value *value, DType type)
{
    const Tensor *from = value->constant;
    Tensor tensor = tensor_convert(model->arena, from, type);
    keep_finite(&tensor, from);
    tensor_drop_pages(from);
    return graph_add_initializer(model, graph, typed_name(model, value, type), &tensor);
}

/* `copies` holds the conversions that this graph has made so far. */
static Value *as_type(const Conversion *conversion, Graph *graph, Table *copies, Node *before, Value *value, DType type)
{
    Model *model = conversion->model;
    if (value->type == type)
        return value;
    const int key[] = {value->id, (int)type};
    Value *copy = table_get(copies, key, sizeof key);
    if (copy)
        return copy;
    const int64_t most = conversion->how->largest_weight;
    if (value->constant && (!most || (int64_t)tensor_bytes(value->constant) <= most)) {
        copy = converted_constant(model, graph, value, type);
    } else {
        copy = graph_add_operation(model, graph, before, "Cast", typed_name(model, value, type), &value, 1);
        node_set_int(model, copy->producer, "to", copy->type = type);
    }
    table_set(model->arena, copies, key, sizeof key, copy);
    return copy;
}

/* An output keeps its name and type, so the node gets another and a Cast. */
static void restore_output(const Conversion *conversion, Graph *graph, Table *copies, Value *output)
{
    Model *model = conversion->model;
    const DType computed = output->type, declared = conversion->types[output->id];
    Node *cast = graph_add_node(model, graph, output->producer->next, "Cast", typed_name(model, output, declared));
    Value *inner = value_detach(model, output, typed_name(model, output, computed), computed);
    node_add_input(model, cast, inner);
    node_add_output(model, cast, output);
    node_set_int(model, cast, "to", output->type = declared);
    table_set(model->arena, copies, (int[]){output->id, (int)computed}, 2 * sizeof(int), inner);
}

static void convert_graph(const Conversion *conversion, Graph *graph);

/* The lowest FP32 would become an infinity, and a row that is all masked then NaN. */
static Value *clipped_mask(Model *model, Graph *graph, Node *attention, Value *mask, DType type)
{
    Tensor lowest = tensor_create(model->arena, mask->type, &(Shape){0});
    tensor_set(&lowest, 0, dtype_lowest(type));
    Value *inputs[] = {mask, graph_add_initializer(model, graph, "lowest", &lowest)};
    Value *clipped = graph_add_operation(model, graph, attention, "Max", typed_name(model, mask, type), inputs, 2);
    clipped->type = mask->type;
    return clipped;
}

/* KILN_NO_TYPE if it keeps the types that it has. `reason` is why it stays wide, and may be null. */
static DType type_for(const Conversion *conversion, const Node *node, const char *reason)
{
    if (reason == KEEPS_ITS_TYPE || keeps_its_types(node))
        return KILN_NO_TYPE;
    return reason || lacks_type(conversion, node) ? KILN_F32 : conversion->how->type;
}

static void convert_inputs(const Conversion *conversion, Graph *graph, Table *copies, Node *node, DType type)
{
    enum { MASK = 3 };
    for (int i = 0; i < node->inputs.count; i++) {
        Value *input = node->inputs.items[i];
        if (!input || !is_convertible(input->type))
            continue;
        const bool has_own_type = input_has_own_type(node, i);
        if (has_own_type && input_is_coordinates(node, i)) /* as wide as they were computed */
            continue;
        if (conversion->how->is_for_engine && input->constant && input->type == KILN_F32 &&
            input_is_applied_in_fp32(node, i))
            continue; /* rounding it would cost accuracy, and save nothing */
        const DType wanted = !type || has_own_type ? conversion->types[input->id] : type;
        if (node_is(node, "Attention") && i == MASK && !input->constant && input->type == KILN_F32 &&
            wanted != KILN_F32)
            input = clipped_mask(conversion->model, graph, node, input, wanted);
        node->inputs.items[i] = as_type(conversion, graph, copies, node, input, wanted);
    }
}

static void convert_node(const Conversion *conversion, Graph *graph, Table *copies, Node *node)
{
    const Floats *how = conversion->how;
    const char *reason = how->wide ? table_get_name(how->wide, node->name) : NULL;
    const DType type = type_for(conversion, node, reason);
    const bool is_cast = node_is(node, "Cast");
    if (!is_cast && !node_has(node, OP_READS_SHAPE))
        convert_inputs(conversion, graph, copies, node, type);
    if (reason && type && is_cast && is_convertible((DType)node_int(node, "to", 0)))
        node_set_int(conversion->model, node, "to", KILN_F32);
    for (int i = 0; i < node->attributes.count; i++)
        if (node->attributes.items[i].graph)
            convert_graph(conversion, node->attributes.items[i].graph);
    if (keeps_its_types(node))
        return;
    for (int i = 0; i < node->outputs.count; i++) {
        Value *output = node->outputs.items[i];
        if (output && (output->type = ops_output_type(node, i)) != conversion->types[output->id] &&
            values_contain(&graph->outputs, output))
            restore_output(conversion, graph, copies, output);
    }
}

static void convert_graph(const Conversion *conversion, Graph *graph)
{
    Table copies = {0};
    for (Node *node = graph->first, *next; node; node = next) {
        next = node->next;
        convert_node(conversion, graph, &copies, node);
    }
    for (Value **output = graph->outputs.items; output < graph->outputs.items + graph->outputs.count; output++)
        *output = as_type(conversion, graph, &copies, NULL, *output, conversion->types[(*output)->id]);
}

static void note_types(DType *types, const Values *values)
{
    for (int i = 0; i < values->count; i++)
        if (values->items[i])
            types[values->items[i]->id] = values->items[i]->type;
}

static Status note_node_types(void *types, Graph *graph, Node *node, Error *err)
{
    (void)graph, (void)err;
    note_types(types, &node->inputs);
    note_types(types, &node->outputs);
    for (int i = 0; i < node->attributes.count; i++)
        if (node->attributes.items[i].graph)
            note_types(types, &node->attributes.items[i].graph->outputs);
    return KILN_OK;
}

typedef struct OpsetNeed {
    DType type;
    int opset;
} OpsetNeed;

static Status raise_need(void *state, Graph *graph, Node *node, Error *err)
{
    (void)graph, (void)err;
    OpsetNeed *need = state;
    need->opset = (int)max_i64(need->opset, first_opset_with(node, need->type));
    return KILN_OK;
}

/* Each node still gets the type that it wants, so this only moves the Casts. */
static void convert_ports(Model *model, DType type)
{
    Graph *graph = model->graph;
    const UseIndex uses = model_find_uses(model->arena, model);
    for (int i = 0; i < graph->inputs.count; i++) {
        Value *input = graph->inputs.items[i];
        if (!is_convertible(input->type) || input->type == type)
            continue;
        Value *cast =
            graph_add_operation(model, graph, graph->first, "Cast", typed_name(model, input, input->type), &input, 1);
        node_set_int(model, cast->producer, "to", cast->type = input->type);
        value_replace_uses(&uses, input, cast);
        input->type = type;
    }
    for (int i = 0; i < graph->outputs.count; i++) {
        Value *output = graph->outputs.items[i];
        if (!is_convertible(output->type) || output->type == type || !output->producer)
            continue;
        Node *cast = graph_add_node(model, graph, output->producer->next, "Cast", typed_name(model, output, type));
        const UseIndex readers = model_find_uses(model->arena, model);
        Value *inner = value_detach(model, output, typed_name(model, output, output->type), output->type);
        value_replace_uses(&readers, output, inner);
        node_add_input(model, cast, inner);
        node_add_output(model, cast, output);
        node_set_int(model, cast, "to", output->type = type);
    }
}

Status convert_floats(Model *model, const Floats *how, Error *err)
{
    TRY(onnx_upgrade(model, floats_opset(model, how->type), err));
    TRY(ops_infer_types(model, err));
    const Conversion conversion = {model, how, NEW_ARRAY(model->arena, DType, model->value_count)};
    note_types(conversion.types, &model->graph->outputs);
    TRY(graph_visit(model->graph, note_node_types, conversion.types, err));
    convert_graph(&conversion, model->graph);
    if (how->converts_ports)
        convert_ports(model, how->type);
    remove_wasted_casts(model);
    return model_verify(model, err);
}

int floats_opset(const Model *model, DType type)
{
    OpsetNeed need = {type, type == KILN_BF16 ? 16 : 13};
    graph_visit(model->graph, raise_need, &need, &(Error){0});
    return need.opset;
}
