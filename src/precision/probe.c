#include "precision/probe.h"

#include <math.h>
#include <string.h>

#include "graph/rewrite.h"
#include "onnx/onnx.h"
#include "precision/floats/floats.h"

Status probe_create(Arena *arena, const Model *model, Probe *probe, Error *err)
{
    enum { AXES_AS_INPUT = 18 };
    probe->model = model_clone(arena, model);
    TRY(onnx_upgrade(probe->model, AXES_AS_INPUT, err));
    probe->nodes = graph_nodes_by_name(arena, probe->model->graph);
    probe->last_own = probe->model->graph->last;
    probe->graph = probe->model->graph;
    probe->before = NULL;
    probe->model->graph->outputs = (Values){0};
    probe->model->states.count = 0; /* samples bring it */
    return KILN_OK;
}

Value *probe_add(Probe *probe, const char *op_type, Value *a, Value *b)
{
    const char *name = arena_format(probe->model->arena, "probe%d", probe->model->value_count);
    return graph_add_operation(probe->model, probe->graph, probe->before, op_type, name, (Value *[]){a, b}, 2);
}

Value *probe_cast(Probe *probe, Value *x, DType type)
{
    Value *cast = probe_add(probe, "Cast", x, NULL);
    node_set_int(probe->model, cast->producer, "to", type);
    return cast;
}

Value *probe_constant(Probe *probe, const Tensor *tensor)
{
    const Tensor own = tensor_convert(probe->model->arena, tensor, tensor->type);
    const char *name = arena_format(probe->model->arena, "probe%d", probe->model->value_count);
    return graph_add_initializer(probe->model, probe->model->graph, name, &own);
}

Value *probe_list(Probe *probe, Shape items)
{
    return probe_constant(probe, &(Tensor){KILN_I64, SHAPE(items.rank), items.dims});
}

void probe_output(Probe *probe, Value *x)
{
    PUSH(probe->model->arena, probe->model->graph->outputs, x);
}

/* The step is odd, so that it visits every channel and column of the usual sizes. */
Value *probe_thinned(Probe *probe, Value *x, int64_t most)
{
    Value *halves = probe_add(probe, "Div", probe_add(probe, "Size", x, NULL), probe_list(probe, SHAPE(2 * most)));
    Value *step = probe_add(probe, "Add", probe_add(probe, "Add", halves, halves), probe_list(probe, SHAPE(1)));
    Value *zero = probe_list(probe, SHAPE(0));
    Value *thinned = probe_add(probe, "Slice", probe_add(probe, "Reshape", x, probe_list(probe, SHAPE(-1))), zero);
    node_set_input(probe->model, thinned->producer, 2, probe_list(probe, SHAPE(INT64_MAX)));
    node_set_input(probe->model, thinned->producer, 3, zero);
    node_set_input(probe->model, thinned->producer, 4, step);
    return probe_cast(probe, thinned, KILN_F32);
}

void probe_graph_output(Probe *probe, Graph *branch, Value *x)
{
    const char *name = arena_format(probe->model->arena, "probe%d", probe->model->value_count);
    Value *output = graph_add_operation(probe->model, branch, NULL, "Cast", name, &x, 1);
    node_set_int(probe->model, output->producer, "to", KILN_F32);
    PUSH(probe->model->arena, branch->outputs, output);
}

Value *probe_owner_output(Probe *probe, Node *owner, const Graph *inner)
{
    const int conditions = node_is(owner, "Loop");
    while (owner->outputs.count < inner->outputs.count - conditions - 1)
        PUSH(probe->model->arena, owner->outputs, NULL);
    const char *name = arena_format(probe->model->arena, "probe%d", probe->model->value_count);
    Value *outer = model_add_value(probe->model, name, KILN_F32);
    node_add_output(probe->model, owner, outer);
    return outer;
}

Value *probe_is_finite(Probe *probe, Value *x)
{
    return probe_add(probe, "Less", probe_add(probe, "Abs", x, NULL),
                     probe_constant(probe, &(Tensor){KILN_F32, .data = &(float){INFINITY}}));
}

Value *probe_finite_or(Probe *probe, Value *x, float otherwise)
{
    Value *finite = probe_add(probe, "Where", probe_is_finite(probe, x), x);
    node_set_input(probe->model, finite->producer, 2, probe_constant(probe, &(Tensor){KILN_F32, .data = &otherwise}));
    return finite;
}

/* Rows first and then the rest, so that all of the device has work. */
Value *probe_largest(Probe *probe, Value *x)
{
    Value *wide = probe_cast(probe, probe_add(probe, "Unsqueeze", x, probe_list(probe, SHAPE(0))), KILN_F32);
    Value *finite = probe_finite_or(probe, probe_add(probe, "Abs", wide, NULL), 0);
    return probe_add(probe, "ReduceMax", probe_add(probe, "ReduceMax", finite, probe_list(probe, SHAPE(-1))), NULL);
}

/* `parts` are vectors. Null if there are none. */
static Value *joined(Probe *probe, const Values *parts)
{
    if (!parts->count)
        return NULL;
    Value *all = probe_add(probe, "Concat", parts->items[0], NULL);
    for (int i = 1; i < parts->count; i++)
        node_set_input(probe->model, all->producer, i, parts->items[i]);
    node_set_int(probe->model, all->producer, "axis", 0);
    return all;
}

static void measure_floats(Probe *probe, const Values *values, Values *parts, Values *measured)
{
    for (int i = 0; i < values->count; i++) {
        Value *value = values->items[i];
        if (!value || !is_convertible(value->type))
            continue;
        PUSH(probe->model->arena, *measured, value);
        Value *largest = probe_add(probe, "Reshape", probe_largest(probe, value), probe_list(probe, SHAPE(1)));
        PUSH(probe->model->arena, *parts, largest);
    }
}

/* Each value is measured as soon as it is made, so that it need not stay in memory. */
static Value *largest_in_graph(const Probe *outer, Graph *graph, Values *measured)
{
    Probe probe = *outer;
    probe.graph = graph;
    probe.before = graph->first;
    Values parts = {0};
    measure_floats(&probe, &graph->inputs, &parts, measured);
    while (probe.before) {
        Node *node = probe.before;
        probe.before = node->next;
        measure_floats(&probe, &node->outputs, &parts, measured);
        Value *within = probe_largest_within(&probe, node, measured);
        if (within)
            PUSH(probe.model->arena, parts, within);
    }
    return joined(&probe, &parts);
}

static Value *largest_in_branches(Probe *probe, Node *owner, Values *measured)
{
    Graph *branches[] = {node_attribute(owner, "then_branch", ATTRIBUTE_GRAPH)->graph,
                         node_attribute(owner, "else_branch", ATTRIBUTE_GRAPH)->graph};
    Value *inner[2];
    int counts[2];
    for (int i = 0; i < 2; i++) {
        const int known = measured->count;
        inner[i] = largest_in_graph(probe, branches[i], measured);
        counts[i] = measured->count - known;
    }
    Values parts = {0};
    for (int i = 0; i < 2; i++) {
        if (!inner[i])
            continue;
        const Tensor zeros = tensor_create(probe->model->arena, KILN_F32, &SHAPE(counts[i]));
        probe_graph_output(probe, branches[i], inner[i]);
        probe_graph_output(probe, branches[!i], probe_constant(probe, &zeros));
        Value *outer = probe_owner_output(probe, owner, branches[i]);
        PUSH(probe->model->arena, parts, outer);
    }
    return joined(probe, &parts);
}

/* A Scan's list has an entry for each stacked output, if it is given at all. */
static void extend_list(Probe *probe, Node *scan, const char *name)
{
    const Attribute *list = node_attribute(scan, name, ATTRIBUTE_INTS);
    if (!list)
        return;
    int64_t *longer = NEW_ARRAY(probe->model->arena, int64_t, list->count + 1);
    memcpy(longer, list->ints, list->count * sizeof *longer);
    node_set_attribute(probe->model, scan, (Attribute){name, ATTRIBUTE_INTS, list->count + 1, .ints = longer});
}

static Value *largest_in_body(Probe *probe, Node *owner, Values *measured)
{
    Graph *body = node_attribute(owner, "body", ATTRIBUTE_GRAPH)->graph;
    const int known = measured->count;
    Value *inner = largest_in_graph(probe, body, measured);
    if (!inner)
        return NULL;
    probe_graph_output(probe, body, inner);
    extend_list(probe, owner, "scan_output_axes");
    extend_list(probe, owner, "scan_output_directions");
    const int count = measured->count - known;
    const Tensor zeros = tensor_create(probe->model->arena, KILN_F32, &SHAPE(count)); /* for a loop of no turns */
    Value *turns = probe_add(probe, "Reshape", probe_owner_output(probe, owner, body), probe_list(probe, SHAPE(-1)));
    Value *all = joined(probe, &(Values){.items = (Value *[]){turns, probe_constant(probe, &zeros)}, .count = 2});
    Value *by_turn = probe_add(probe, "Reshape", all, probe_list(probe, SHAPE(-1, count)));
    Value *largest = probe_add(probe, "ReduceMax", by_turn, probe_list(probe, SHAPE(0)));
    node_set_int(probe->model, largest->producer, "keepdims", 0);
    return largest;
}

Value *probe_largest_within(Probe *probe, Node *owner, Values *measured)
{
    if (node_has(owner, OP_BRANCHES))
        return largest_in_branches(probe, owner, measured);
    return node_has(owner, OP_LOOPS) ? largest_in_body(probe, owner, measured) : NULL;
}

Values probe_floats(const Probe *probe)
{
    const Graph *graph = probe->model->graph;
    Values floats = {0};
    for (int i = 0; i < graph->inputs.count; i++)
        if (is_convertible(graph->inputs.items[i]->type))
            PUSH(probe->model->arena, floats, graph->inputs.items[i]);
    for (const Node *node = graph->first; node; node = node->next)
        for (int i = 0; i < node->outputs.count; i++)
            if (node->outputs.items[i] && is_convertible(node->outputs.items[i]->type))
                PUSH(probe->model->arena, floats, node->outputs.items[i]);
    return floats;
}

Table probe_floats_by_name(const Probe *probe)
{
    const Values floats = probe_floats(probe);
    Table by_name = {0};
    for (int i = 0; i < floats.count; i++)
        table_set_name(probe->model->arena, &by_name, floats.items[i]->name, floats.items[i]);
    return by_name;
}

/* Left at the end, the added nodes would keep every tensor that they measure in memory until then. */
static void measure_at_once(Arena *arena, const Probe *probe)
{
    Graph *graph = probe->model->graph;
    const Node *first_added = probe->last_own ? probe->last_own->next : graph->first;
    int *ready_after = NEW_ARRAY(arena, int, probe->model->value_count); /* so many of the model's own nodes */
    VEC(Node *) own = {0};
    bool is_added = false;
    for (Node *node = graph->first, *next; node; node = next) {
        next = node->next;
        is_added |= node == first_added;
        if (!is_added)
            PUSH(arena, own, node);
        int place = is_added ? 0 : own.count;
        for (int i = 0; i < node->inputs.count; i++)
            place = node->inputs.items[i] ? (int)max_i64(place, ready_after[node->inputs.items[i]->id]) : place;
        for (int i = 0; i < node->outputs.count; i++)
            if (node->outputs.items[i])
                ready_after[node->outputs.items[i]->id] = place;
        if (place < own.count) {
            graph_remove_node(graph, node);
            graph_insert_node(graph, own.items[place], node);
        }
    }
}

Status probe_start(Arena *arena, const Probe *probe, const Samples *samples, const EngineOptions *options,
                   Runner *runner, Error *err)
{
    Engine *engine;
    measure_at_once(arena, probe);
    TRY(engine_create(arena, probe->model, options, &engine, err));
    return runner_create(arena, engine, samples, runner, err);
}

typedef struct Watch {
    Runner runner;
    Observer *observe;
    void *state;
} Watch;

static Status watch_sample(void *state, Arena *arena, const Sample *sample, Error *err)
{
    Watch *watch = state;
    NamedTensors outputs = {0};
    TRY(runner_run(arena, &watch->runner, sample, &outputs, err));
    return watch->observe(watch->state, &outputs, err);
}

Status probe_run(Probe *probe, const Samples *samples, const EngineOptions *options, const char *task,
                 Observer *observe, void *state, Error *err)
{
    if (!probe->model->graph->outputs.count)
        return KILN_OK;
    Arena *scratch = arena_create(probe->model->arena);
    Watch watch = {.observe = observe, .state = state};
    TRY(probe_start(scratch, probe, samples, options, &watch.runner, err));
    TRY(samples_visit(scratch, samples, &options->device.reporter, task, watch_sample, &watch, err));
    arena_destroy(scratch);
    return KILN_OK;
}
