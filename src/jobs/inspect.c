/* What is in a model, and what will run. */
#include <inttypes.h>
#include <string.h>

#include "cpu/cpu.h"
#include "cuda/cuda.h"
#include "graph/rewrite.h"
#include "jobs/job.h"
#include "jobs/slow_paths.h"
#include "jobs/state.h"

static json_t *describe_ports(const Values *ports)
{
    json_t *list = json_array();
    for (int i = 0; i < ports->count; i++) {
        const DeclaredShape *declared = &ports->items[i]->declared;
        json_t *shape = declared->has_rank ? json_shape(&declared->shape) : json_null();
        for (int axis = 0; axis < declared->shape.rank; axis++)
            if (declared->shape.dims[axis] < 0)
                json_array_set_new(shape, axis, json_name(declared->symbols[axis] ? declared->symbols[axis] : "?"));
        json_array_append_new(list, json_pack("{so ss so}", "name", json_name(ports->items[i]->name), "type",
                                              dtype_name(ports->items[i]->type), "shape", shape));
    }
    return list;
}

typedef struct Census {
    json_t *operators;
    json_int_t parameters, bytes;
} Census;

static void count_weights(Census *census, const Graph *graph)
{
    for (int i = 0; i < graph->initializers.count; i++) {
        const Tensor *tensor = graph->initializers.items[i]->constant;
        census->parameters += tensor->type == KILN_I64 ? 0 : shape_count(&tensor->shape); /* those are shapes */
        census->bytes += (json_int_t)tensor_bytes(tensor);
    }
}

static Status count_node(void *state, Graph *graph, Node *node, Error *err)
{
    (void)graph, (void)err;
    Census *census = state;
    json_object_set_new(census->operators, node->op_type,
                        json_integer(json_integer_value(json_object_get(census->operators, node->op_type)) + 1));
    for (int i = 0; i < node->attributes.count; i++)
        if (node->attributes.items[i].graph)
            count_weights(census, node->attributes.items[i].graph);
    return KILN_OK;
}

json_t *describe_memory(const Outline *outline)
{
    const Memory memory = outline_memory(outline);
    return json_pack("{sI sI sI sI}", "weights", (json_int_t)memory.weights, "inputs_and_outputs",
                     (json_int_t)memory.ports, "workspace", (json_int_t)memory.workspace, "total",
                     (json_int_t)memory.weights + memory.ports + memory.workspace);
}

static Status describe_plans(Job *job, Error *err)
{
    EngineOptions options = job->source.options;
    const char *built_for =
        job->settings.device == ANY_DEVICE ? json_string_value(json_object_get(job->source.record, "target")) : NULL;
    const char *target = job->settings.target ? job->settings.target : built_for;
    if (target) {
        options.backend = strcmp(target, "cpu") != 0 ? &cuda_backend : &cpu_backend;
        options.device.target = target;
    }
    Engine *engine;
    Outline outline;
    TRY(engine_create(job->arena, job->source.model, &options, &engine, err));
    source_restore_kernels(&job->source, engine);
    TRY(engine_outline(job->arena, engine, options.shapes.opt, &outline, err));
    warn_of_slow_layers(job->arena, engine);
    json_t *kernels = json_array(), *attention = json_array();
    double flops = 0;
    for (int i = 0; i < outline.plans.count; i++) {
        const Plan *plan = outline.plans.items[i];
        json_t *described = plan_describe(job->arena, plan, false);
        json_array_extend(kernels, json_object_get(described, "kernels"));
        json_array_extend(attention, json_object_get(described, "attention"));
        for (int k = 0; k < plan->kernels.count; k++) {
            const Kernel *kernel = &plan->kernels.items[k];
            flops += kernel_flops(kernel);
            if (options.backend->describe_launch)
                json_object_set_new(json_array_get(json_object_get(described, "kernels"), k), "launch",
                                    options.backend->describe_launch(job->arena, engine_device(engine), plan, kernel));
        }
    }
    json_object_set_new(job->report, "plan_id", json_sprintf("%016" PRIx64, outline_id(job->arena, engine, &outline)));
    json_object_update_new(job->report,
                           json_pack("{ss so sb sf sI so so}", "target", options.backend->target(engine_device(engine)),
                                     "planned_shapes", describe_shapes(job->source.model, options.shapes.opt),
                                     "depends_on_data", outline.depends_on_data, "flops", flops, "workspace_bytes",
                                     (json_int_t)outline_memory(&outline).workspace, "attention", attention, "kernels",
                                     kernels));
    json_object_set_new(job->report, "memory", json_pack("{so}", "optimal", describe_memory(&outline)));
    if (memcmp(options.shapes.opt, options.shapes.max, job->source.model->graph->inputs.count * sizeof(Shape)) != 0)
        TRY(engine_outline(job->arena, engine, options.shapes.max, &outline, err));
    json_object_set_new(json_object_get(job->report, "memory"), "largest", describe_memory(&outline));
    return KILN_OK;
}

Status inspect_job(Job *job, Error *err)
{
    const Model *model = job->source.model;
    Census census = {json_object()};
    count_weights(&census, model->graph);
    graph_visit(model->graph, count_node, &census, err);
    json_object_update_new(job->report,
                           json_pack("{ss si so so so sI sI}", "format", job->source.record ? "engine" : "onnx",
                                     "opset", model->opset, "inputs", describe_ports(&model->graph->inputs), "outputs",
                                     describe_ports(&model->graph->outputs), "operators", census.operators,
                                     "parameters", census.parameters, "weight_bytes", census.bytes));
    json_object_set_new(job->report, "optional_inputs", describe_ports(&model->graph->optional_inputs));
    json_object_update(job->report, job->source.record);
    json_object_set_new(job->report, "state", describe_state(model));
    if (job->settings.checks_tensorrt)
        return conclude_on_tensorrt(job, model, "kiln repair mends most of that", err);
    const Status status = describe_plans(job, err);
    if (status != KILN_BAD_MODEL || !job->source.has_open_shapes)
        return status;
    report(&job->settings.reporter, KILN_LOG_WARNING,
           "give --shapes to see the kernels; with every dynamic extent taken as 1, %s", err->message);
    return KILN_OK;
}
