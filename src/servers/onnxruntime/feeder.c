#include "servers/onnxruntime/feeder.h"

#include <errno.h>
#include <inttypes.h>
#include <sys/stat.h>

#include "servers/onnxruntime/export.h"

static const char *const DATA_OPTIONS[] = {"data", "validate"};
static const char *const RANGE_OPTIONS[RANGE_POINTS] = {"min-shapes", "opt-shapes", "max-shapes"};

static bool has_setting(const Settings *settings, bool (*is_wanted)(const char *name))
{
    for (size_t i = 0; i < settings->count; i++)
        if (is_wanted(settings->items[i].name))
            return true;
    return false;
}

/* ---- Describing ---- */

/* The inputs that a run must give, but for those that kiln's data cannot hold, such as strings. */
static OrtStatus *find_inputs(Scratch *scratch, const OrtGraph *graph, Values *inputs)
{
    Values all;
    READ_LIST(scratch, all, graph, Graph_GetNumInputs, Graph_GetInputs);
    *inputs = (Values){all.items};
    for (size_t i = 0; i < all.count; i++) {
        const OrtTensorTypeAndShapeInfo *type = value_tensor_type(all.items[i]);
        ONNXTensorElementDataType element = ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING;
        if (type)
            TRY(ort->GetTensorElementType(type, &element));
        if (element != ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING && !is_constant(all.items[i]) && !is_default(all.items[i]))
            inputs->items[inputs->count++] = all.items[i];
    }
    return NULL;
}

/* Its outputs are all that any part reads from outside, and its nodes are those that lead there. */
static OrtStatus *cut_at_parts(Scratch *scratch, const Partition *partition, Excerpt *excerpt)
{
    const size_t count = partition->nodes.count;
    size_t read_count = 0;
    bool *is_needed;
    for (size_t i = 0; i < count; i++)
        read_count += partition->placements[i].reads.count;
    ALLOCATE(scratch, excerpt->outputs.items, read_count);
    ALLOCATE(scratch, excerpt->nodes.items, count);
    ALLOCATE(scratch, is_needed, count);
    for (size_t i = count; i-- > 0;) {
        const Placement *node = &partition->placements[i];
        for (size_t j = 0; j < node->reads.count; j++) {
            const Placement *producer =
                node->producers[j] == NO_NODE ? NULL : &partition->placements[node->producers[j]];
            const bool is_inner = producer && producer->is_taken && producer->part == node->part;
            const bool enters_part = node->is_taken && !is_inner && !is_constant(node->reads.items[j]);
            if (enters_part)
                excerpt->outputs.items[excerpt->outputs.count++] = node->reads.items[j];
            if (producer && (enters_part || is_needed[i]))
                is_needed[node->producers[j]] = true;
        }
    }
    for (size_t i = 0; i < count; i++)
        if (is_needed[i])
            excerpt->nodes.items[excerpt->nodes.count++] = partition->nodes.items[i];
    values_make_unique(&excerpt->outputs);
    return NULL;
}

OrtStatus *feeder_describe(Feeder *feeder, const Partition *partition)
{
    Scratch *scratch = feeder->scratch;
    Excerpt excerpt = {partition->graph};
    TRY(find_inputs(scratch, partition->graph, &excerpt.inputs));
    TRY(cut_at_parts(scratch, partition, &excerpt));
    TRY(copy_names(scratch, &excerpt.inputs, &feeder->inputs));
    TRY(copy_names(scratch, &excerpt.outputs, &feeder->outputs));
    feeder->is_direct = partition->part_count == 1 && feeder->outputs.count == feeder->inputs.count;
    for (size_t i = 0; i < feeder->outputs.count; i++)
        feeder->is_direct &= names_contain(&feeder->inputs, feeder->outputs.items[i]);
    feeder->is_whole = feeder->is_direct && partition->taken_count == partition->nodes.count;
    if (!has_setting(feeder->settings, names_data) && !has_setting(feeder->settings, names_shapes))
        return NULL;
    OBTAIN(feeder->inputs_path, scratch_format(scratch, "%s/inputs.onnx", feeder->folder));
    TRY(export_model(&(Excerpt){partition->graph, {0}, excerpt.inputs, excerpt.inputs}, feeder->inputs_path));
    if (feeder->is_direct)
        return NULL;
    OBTAIN(feeder->path, scratch_format(scratch, "%s/feeder.onnx", feeder->folder));
    return export_model(&excerpt, feeder->path);
}

/* ---- Reading the user's data ---- */

static OrtStatus *options_for_inputs(const Feeder *feeder, kiln_options **options)
{
    TRY(settings_apply(feeder->settings, options));
    TRY_KILN(kiln_options_set, *options, "device", "cpu");
    kiln_options_set_reporter(*options, NULL);
    return settings_add(feeder->settings, names_shapes, *options);
}

static OrtStatus *read_batches(const Feeder *feeder, const char *path, kiln_batch_visitor *visit, void *user,
                               kiln_options **options)
{
    TRY(options_for_inputs(feeder, options));
    TRY_KILN(kiln_options_set, *options, "data", path);
    TRY_KILN(kiln_data_read, feeder->inputs_path, *options, visit, user);
    return NULL;
}

OrtStatus *feeder_read(const Feeder *feeder, const char *option, kiln_batch_visitor *visit, void *user)
{
    const char *path = setting(feeder->settings, option);
    if (!path)
        return NULL;
    kiln_options *options = NULL;
    OrtStatus *status = read_batches(feeder, path, visit, user, &options);
    kiln_options_destroy(options);
    return status;
}

/* ---- Running ---- */

typedef struct Feeding {
    Feeder *feeder;
    Scratch scratch;
    OrtEnv *environment;
    OrtSessionOptions *session_options;
    OrtSession *session;
    OrtMemoryInfo *host;
    kiln_options *options;
    kiln_engine *ranges;
    OrtValue **values; /* of the last run: the inputs, and then the outputs */
    kiln_tensor *outputs;
    int64_t (*dims)[MOST_AXES];
    const char *folder;
    int batch_count;
    OrtStatus *status;
} Feeding;

static OrtStatus *open_session(Feeding *feeding)
{
    const Feeder *feeder = feeding->feeder;
    ALLOCATE(&feeding->scratch, feeding->values, feeder->inputs.count + feeder->outputs.count);
    ALLOCATE(&feeding->scratch, feeding->outputs, feeder->outputs.count);
    ALLOCATE(&feeding->scratch, feeding->dims, feeder->outputs.count);
    TRY(ort->CreateCpuMemoryInfo(OrtDeviceAllocator, OrtMemTypeDefault, &feeding->host));
    TRY(ort->CreateEnv(ORT_LOGGING_LEVEL_WARNING, "kiln", &feeding->environment)); /* the process has only one */
    TRY(ort->CloneSessionOptions(feeder->session_options, &feeding->session_options));
    TRY(ort->AddSessionConfigEntry(feeding->session_options, feeder->settings->idle_key, "1"));
    TRY(ort->SetOptimizedModelFilePath(feeding->session_options, ""));
    TRY(ort->DisableProfiling(feeding->session_options));
    return ort->CreateSession(feeding->environment, feeder->path, feeding->session_options, &feeding->session);
}

static void release_values(Feeding *feeding)
{
    for (size_t i = 0; i < feeding->feeder->inputs.count + feeding->feeder->outputs.count; i++) {
        ort->ReleaseValue(feeding->values[i]);
        feeding->values[i] = NULL;
    }
}

static OrtStatus *run_batch(Feeding *feeding, const kiln_tensor *inputs)
{
    const Names *names = &feeding->feeder->inputs, *wanted = &feeding->feeder->outputs;
    OrtValue **results = feeding->values + names->count;
    release_values(feeding);
    for (size_t i = 0; i < names->count; i++)
        TRY(ort->CreateTensorWithDataAsOrtValue(feeding->host, (void *)inputs[i].data, kiln_tensor_bytes(&inputs[i]),
                                                inputs[i].dims, inputs[i].rank,
                                                (ONNXTensorElementDataType)inputs[i].type, &feeding->values[i]));
    TRY(ort->Run(feeding->session, NULL, names->items, (const OrtValue *const *)feeding->values, names->count,
                 wanted->items, wanted->count, results));
    for (size_t i = 0; i < wanted->count; i++)
        TRY(view_tensor(results[i], feeding->dims[i], &feeding->outputs[i]));
    return NULL;
}

/* One file serves every part, since each takes only the arrays that it has inputs for. */
static OrtStatus *save_batch(Feeding *feeding, const kiln_tensor *inputs)
{
    const Names *names = &feeding->feeder->outputs;
    const char *path;
    TRY(run_batch(feeding, inputs));
    OBTAIN(path, scratch_format(&feeding->scratch, "%s/%08d.npz", feeding->folder, feeding->batch_count++));
    TRY_KILN(kiln_data_write, path, names->items, feeding->outputs, (int)names->count);
    return NULL;
}

static bool visit_batch(void *user, const kiln_tensor *inputs, int input_count)
{
    (void)input_count;
    Feeding *feeding = user;
    feeding->status = save_batch(feeding, inputs);
    return !feeding->status;
}

static OrtStatus *convert_data(Feeding *feeding, const char *option)
{
    OBTAIN(feeding->folder, scratch_format(&feeding->scratch, "%s/%s", feeding->feeder->folder, option));
    if (mkdir(feeding->folder, S_IRWXU))
        return failure(ORT_FAIL, "cannot create %s: %s", feeding->folder, strerror(errno));
    OrtStatus *status = feeder_read(feeding->feeder, option, visit_batch, feeding);
    if (!feeding->status)
        return status;
    discard(status); /* which only says that the visitor stopped */
    return feeding->status;
}

/* Runs zeros at one point of the model's range. */
static OrtStatus *find_extents(Feeding *feeding, int point)
{
    const Feeder *feeder = feeding->feeder;
    kiln_tensor *inputs;
    ALLOCATE(&feeding->scratch, inputs, feeder->inputs.count);
    for (size_t i = 0; i < feeder->inputs.count; i++) {
        const kiln_port *port = kiln_engine_input(feeding->ranges, (int)i);
        const int64_t *const range[RANGE_POINTS] = {port->min_dims, port->opt_dims, port->max_dims};
        inputs[i] = (kiln_tensor){port->type, range[point] ? port->rank : 0, range[point]};
        OBTAIN(inputs[i].data, scratch_allocate(&feeding->scratch, kiln_tensor_bytes(&inputs[i]), 1));
    }
    TRY(run_batch(feeding, inputs));
    for (size_t i = 0; i < feeder->outputs.count; i++) {
        feeder->extents[i].rank = feeding->outputs[i].rank;
        memcpy(feeder->extents[i].dims[point], feeding->dims[i], sizeof feeding->dims[i]);
    }
    return NULL;
}

static OrtStatus *convert_shapes(Feeding *feeding)
{
    Feeder *feeder = feeding->feeder;
    ALLOCATE(feeder->scratch, feeder->extents, feeder->outputs.count);
    TRY(options_for_inputs(feeder, &feeding->options));
    TRY_KILN(kiln_engine_load, feeder->inputs_path, feeding->options, &feeding->ranges);
    for (int point = 0; point < RANGE_POINTS; point++)
        TRY(find_extents(feeding, point));
    /* An inner extent need not grow with the model's. */
    for (Extents *extents = feeder->extents; extents < feeder->extents + feeder->outputs.count; extents++) {
        for (int axis = 0; axis < extents->rank; axis++) {
            const int64_t usual = extents->dims[USUAL][axis];
            if (extents->dims[SMALLEST][axis] > usual)
                extents->dims[SMALLEST][axis] = usual;
            if (extents->dims[LARGEST][axis] < usual)
                extents->dims[LARGEST][axis] = usual;
        }
    }
    return NULL;
}

static OrtStatus *feed(Feeding *feeding)
{
    const Settings *settings = feeding->feeder->settings;
    TRY(open_session(feeding));
    for (size_t i = 0; i < sizeof DATA_OPTIONS / sizeof *DATA_OPTIONS; i++)
        if (setting(settings, DATA_OPTIONS[i]))
            TRY(convert_data(feeding, DATA_OPTIONS[i]));
    return has_setting(settings, names_shapes) ? convert_shapes(feeding) : NULL;
}

OrtStatus *feeder_run(Feeder *feeder)
{
    if (feeder->has_run || !feeder->path || !feeder->outputs.count)
        return NULL;
    feeder->has_run = true;
    Feeding feeding = {feeder};
    OrtStatus *status = feed(&feeding);
    if (feeding.values)
        release_values(&feeding);
    kiln_engine_destroy(feeding.ranges);
    kiln_options_destroy(feeding.options);
    ort->ReleaseMemoryInfo(feeding.host);
    ort->ReleaseSession(feeding.session);
    ort->ReleaseSessionOptions(feeding.session_options);
    ort->ReleaseEnv(feeding.environment);
    scratch_free(&feeding.scratch);
    if (!status)
        return NULL;
    OrtStatus *explained = failure(ort->GetErrorCode(status), "while running the nodes before kiln's parts: %s",
                                   ort->GetErrorMessage(status));
    discard(status);
    return explained;
}

/* ---- A part's options ---- */

/* The option cannot spell a scalar's shape, nor a name with a comma. Those inputs take their first batch's. */
static OrtStatus *set_shapes(const Feeder *feeder, Scratch *scratch, const Names *inputs, int point,
                             kiln_options *options)
{
    const char *text = "";
    for (size_t i = 0; i < inputs->count; i++) {
        const size_t index = names_find(&feeder->outputs, inputs->items[i]);
        if (index == feeder->outputs.count || !feeder->extents[index].rank || strchr(inputs->items[i], ','))
            continue;
        const Extents *extents = &feeder->extents[index];
        OBTAIN(text, scratch_format(scratch, "%s%s%s:", text, *text ? "," : "", inputs->items[i]));
        for (int axis = 0; axis < extents->rank; axis++)
            OBTAIN(text, scratch_format(scratch, "%s%s%" PRId64, text, axis ? "x" : "", extents->dims[point][axis]));
    }
    if (*text)
        TRY_KILN(kiln_options_set, options, RANGE_OPTIONS[point], text);
    return NULL;
}

OrtStatus *feeder_set_options(const Feeder *feeder, Scratch *scratch, const Names *inputs, kiln_options *options)
{
    const Settings *settings = feeder->settings;
    if (feeder->is_direct) {
        TRY(settings_add(settings, names_data, options));
        return settings_add(settings, names_shapes, options);
    }
    for (size_t i = 0; i < sizeof DATA_OPTIONS / sizeof *DATA_OPTIONS; i++) {
        const char *path;
        OBTAIN(path, scratch_format(scratch, "%s/%s", feeder->folder, DATA_OPTIONS[i]));
        if (setting(settings, DATA_OPTIONS[i]))
            TRY_KILN(kiln_options_set, options, DATA_OPTIONS[i], path);
    }
    if (!feeder->extents)
        return NULL;
    for (int point = 0; point < RANGE_POINTS; point++)
        if (point == USUAL || setting(settings, RANGE_OPTIONS[point]))
            TRY(set_shapes(feeder, scratch, inputs, point, options));
    return NULL;
}
