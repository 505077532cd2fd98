#include "precision/probe.h"

#include <math.h>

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
    probe->model->graph->outputs = (Values){0};
    return KILN_OK;
}

Value *probe_add(Probe *probe, const char *op_type, Value *a, Value *b)
{
    const char *name = arena_format(probe->model->arena, "probe%d", probe->model->value_count);
    return graph_add_operation(probe->model, probe->model->graph, NULL, op_type, name, (Value *[]){a, b}, 2);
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

/* Rows first and then the rest, so that all of the device has work. */
Value *probe_largest(Probe *probe, Value *x)
{
    Value *magnitudes = probe_add(
        probe, "Abs", probe_cast(probe, probe_add(probe, "Unsqueeze", x, probe_list(probe, SHAPE(0))), KILN_F32), NULL);
    Value *is_finite =
        probe_add(probe, "Less", magnitudes, probe_constant(probe, &(Tensor){KILN_F32, .data = &(float){INFINITY}}));
    Value *finite = probe_add(probe, "Where", is_finite, magnitudes);
    node_set_input(probe->model, finite->producer, 2, probe_constant(probe, &(Tensor){KILN_F32, .data = &(float){0}}));
    return probe_add(probe, "ReduceMax", probe_add(probe, "ReduceMax", finite, probe_list(probe, SHAPE(-1))), NULL);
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
