/* If, Loop and Scan. What the shapes decide is inlined here; the engine runs the rest. */
#include "graph/rewrite.h"
#include "ops/algebra.h"
#include "ops/ops.h"

enum { MOST_UNROLLED_TURNS = 64 };

const Graph *node_body(const Node *node, const char *name)
{
    const Attribute *attribute = node_attribute(node, name, ATTRIBUTE_GRAPH);
    return attribute ? attribute->graph : NULL;
}

static DType type_from_body(const Node *node, int output)
{
    const Graph *body = node_body(node, node_is(node, "If") ? "then_branch" : "body");
    output += node_is(node, "Loop");
    return body && output < body->outputs.count ? body->outputs.items[output]->type : KILN_NO_TYPE;
}

static int64_t fixed_number(Op *op, Prim *x)
{
    if (shape_count(&x->shape) != 1)
        raise_error(KILN_BAD_MODEL, "a condition or a count has the shape %s, not one element",
                    shape_text(&x->shape).chars);
    if (!x->is_constant)
        op_interrupt(op);
    return tensor_get_integer(prim_value(op->p, x), 0);
}

static void lower_if(Op *op)
{
    Prim **results =
        op_inline(op, node_body(op->node, fixed_number(op, op->in[0]) ? "then_branch" : "else_branch"), NULL);
    for (int i = 0; i < op->node->outputs.count; i++)
        op_output(op, i, results[i]);
}

Shape empty_stack_shape(const Value *body_output)
{
    Shape shape = {body_output->declared.shape.rank + 1};
    for (int axis = 1; axis < shape.rank; axis++)
        shape.dims[axis] = max_i64(0, body_output->declared.shape.dims[axis - 1]);
    return checked_shape(shape);
}

static void lower_loop(Op *op)
{
    Program *p = op->p;
    const Graph *body = node_body(op->node, "body");
    const int carried = body->inputs.count - 2, stacked = body->outputs.count - 1 - carried;
    const int64_t most_turns = op_input(op, 0) ? fixed_number(op, op->in[0]) : INT64_MAX;
    if (most_turns > MOST_UNROLLED_TURNS)
        op_interrupt(op);
    Prim **state = NEW_ARRAY(op->arena, Prim *, body->inputs.count);
    Prim **turns = NEW_ARRAY(op->arena, Prim *, (size_t)stacked * MOST_UNROLLED_TURNS);
    state[1] = op_input(op, 1) ? op->in[1] : prim_number(p, KILN_BOOL, true);
    for (int i = 0; i < carried; i++)
        state[2 + i] = op->in[2 + i];
    int turn = 0;
    for (; turn < most_turns; turn++) {
        if (!fixed_number(op, state[1]))
            break;
        state[0] = prim_integer(p, KILN_I64, turn);
        Prim **results = op_inline(op, body, state);
        for (int i = 0; i <= carried; i++)
            state[1 + i] = results[i];
        for (int i = 0; i < stacked; i++)
            turns[i * MOST_UNROLLED_TURNS + turn] = results[1 + carried + i];
    }
    for (int i = 0; i < carried; i++)
        op_output(op, i, state[2 + i]);
    for (int i = 0; i < stacked; i++) {
        const Value *output = body->outputs.items[1 + carried + i];
        const Shape empty = empty_stack_shape(output);
        op_output(op, carried + i,
                  turn ? stack(p, turns + (size_t)i * MOST_UNROLLED_TURNS, turn, 0)
                       : prim_fill(p, output->type, &empty, 0));
    }
}

/* ---- Scan, as a Loop between two private operators that bring the scanned axis to the front and take it back ---- */

enum { TO_FRONT, FROM_FRONT };

static void lower_scan_order(Op *op)
{
    Prim *x = op_input_of_rank(op, 0, 1, MAX_MODEL_RANK);
    const int axis = normal_axis(node_int(op->node, "axis", 0), x->shape.rank);
    if (op->variant == TO_FRONT)
        x = prim_move_axis(op->p, x, axis, 0);
    if (node_int(op->node, "reverse", 0))
        x = reverse_axis(op->p, x, 0);
    if (op_input(op, 1) && op->in[1]->shape.dims[0] != x->shape.dims[0])
        raise_error(KILN_BAD_MODEL, "the scanned inputs differ in length");
    op_output(op, 0, op->variant == TO_FRONT ? x : prim_move_axis(op->p, x, 0, axis));
}

static void copy_setting(Model *model, Node *to, const char *name, const Node *scan, const char *list_name, int index)
{
    const Attribute *list = node_attribute(scan, list_name, ATTRIBUTE_INTS);
    node_set_int(model, to, name, list && index < list->count ? list->ints[index] : 0);
}

static void scan_to_loop(Model *model, Graph *graph, Node *scan, Graph *body, int states)
{
    const Values inputs = scan->inputs, body_inputs = body->inputs, body_outputs = body->outputs;
    Value *turn = model_add_value(model, "turn", KILN_I64), *go_on = model_add_value(model, "go_on", KILN_BOOL);
    scan->inputs = body->inputs = body->outputs = (Values){0};
    node_set_input(model, scan, 1, NULL);
    PUSH(model->arena, body->inputs, turn);
    PUSH(model->arena, body->inputs, go_on);
    PUSH(model->arena, body->outputs, go_on);
    for (int i = 0; i < body_outputs.count; i++)
        PUSH(model->arena, body->outputs, body_outputs.items[i]);
    for (int i = 0; i < states; i++) {
        node_add_input(model, scan, inputs.items[i]);
        PUSH(model->arena, body->inputs, body_inputs.items[i]);
    }
    Value *sequence = NULL;
    for (int i = states; i < inputs.count; i++) {
        sequence =
            graph_add_operation(model, graph, scan, "ScanInput", scan->name, (Value *[]){inputs.items[i], sequence}, 2);
        sequence->producer->domain = "kiln";
        copy_setting(model, sequence->producer, "axis", scan, "scan_input_axes", i - states);
        copy_setting(model, sequence->producer, "reverse", scan, "scan_input_directions", i - states);
        Node *pick_one = graph_add_node(model, body, body->first, "Gather", scan->name);
        node_add_input(model, pick_one, sequence);
        node_add_input(model, pick_one, turn);
        node_add_output(model, pick_one, body_inputs.items[i]);
    }
    scan->inputs.items[0] = graph_add_operation(model, graph, scan, "Shape", scan->name, &sequence, 1);
    node_set_int(model, scan->inputs.items[0]->producer, "end", 1);
    for (int i = states; i < scan->outputs.count; i++) {
        Value *output = scan->outputs.items[i];
        if (!output)
            continue;
        Node *order = graph_add_node(model, graph, scan->next, "ScanOutput", scan->name);
        order->domain = "kiln";
        node_add_input(model, order, value_detach(model, output, output->name, output->type));
        node_add_output(model, order, output);
        copy_setting(model, order, "axis", scan, "scan_output_axes", i - states);
        copy_setting(model, order, "reverse", scan, "scan_output_directions", i - states);
    }
    scan->op_type = "Loop";
}

static Status check_body(const Node *node, const char *name, int inputs, int outputs, Error *err)
{
    const Graph *body = node_body(node, name);
    if (!body || body->inputs.count != inputs || body->outputs.count < outputs)
        return fail(err, KILN_BAD_MODEL, "its %s must be a graph with %d inputs and %d outputs", name, inputs, outputs);
    const int first_required = node_is(node, "Loop") ? 2 : 0;
    for (int i = first_required; i < node->inputs.count; i++)
        if (!node->inputs.items[i])
            return fail(err, KILN_BAD_MODEL, "input %d is missing", i);
    return KILN_OK;
}

static Status prepare_node(void *model, Graph *graph, Node *node, Error *err)
{
    const int inputs = node->inputs.count, outputs = node->outputs.count;
    if (node_is(node, "If")) {
        TRY(check_body(node, "then_branch", 0, outputs, err));
        return check_body(node, "else_branch", 0, outputs, err);
    }
    if (node_is(node, "Loop"))
        return check_body(node, "body", (int)max_i64(inputs, 2), (int)max_i64(inputs - 2, outputs) + 1, err);
    if (!node_is(node, "Scan"))
        return KILN_OK;
    const int64_t scanned = node_int(node, "num_scan_inputs", 0);
    if (scanned < 1 || scanned > inputs)
        return fail(err, KILN_BAD_MODEL, "num_scan_inputs must be from 1 to its %d inputs", inputs);
    TRY(check_body(node, "body", inputs, (int)max_i64(inputs - scanned, outputs), err));
    scan_to_loop(model, graph, node, node_attribute(node, "body", ATTRIBUTE_GRAPH)->graph, inputs - (int)scanned);
    return KILN_OK;
}

Status ops_prepare_control(Model *model, Error *err)
{
    return graph_visit(model->graph, prepare_node, model, err);
}

static const Operator operators[] = {
    {"If", 1, 1, MANY, lower_if, type_from_body, .traits = OP_BRANCHES | OP_FIXED_TYPES},
    {"Loop", 0, MANY, MANY, lower_loop, type_from_body, .traits = OP_LOOPS | OP_FIXED_TYPES,
     .note = "Up to `--max-turns` turns."},
    {"Scan", 1, MANY, MANY, NULL, type_from_body, .traits = OP_LOOPS | OP_FIXED_TYPES,
     .note = "In opset 8, without sequence_lens."},
    {"ScanInput", 1, 2, 1, lower_scan_order, .variant = TO_FRONT, .domain = "kiln"},
    {"ScanOutput", 1, 1, 1, lower_scan_order, .variant = FROM_FRONT, .domain = "kiln"},
};

const OperatorFamily control_family = {"Control flow", operators, COUNT_OF(operators)};
