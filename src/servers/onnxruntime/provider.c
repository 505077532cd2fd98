/* What a session asks of its provider: which nodes it takes, to compile them, and to run them. */
#include "servers/onnxruntime/provider.h"

#include "servers/onnxruntime/memory.h"

static const char *get_name(const OrtEp *interface)
{
    return ((const Provider *)interface)->name;
}

/* ---- Taking nodes ---- */

static OrtStatus *claim(OrtEpGraphSupportInfo *support, const Nodes *nodes)
{
    const OrtNodeFusionOptions fusion = {INTERFACE_VERSION, .drop_constant_initializers = true};
    return ort_ep->EpGraphSupportInfo_AddNodesToFuse(support, nodes->items, nodes->count, &fusion);
}

static OrtStatus *divide_graph(Provider *provider, Scratch *scratch, const OrtGraph *graph, Partition *partition)
{
    const Settings *settings = &provider->settings;
    const char *probe_path;
    TRY(folder_open(provider));
    OBTAIN(probe_path, scratch_format(scratch, "%s/node.onnx", provider->folder));
    TRY(partition_graph(scratch, graph, settings, probe_path, provider->logger, partition));
    say(provider->logger, partition->part_count ? ORT_LOGGING_LEVEL_INFO : ORT_LOGGING_LEVEL_WARNING,
        "kiln takes %zu of %zu nodes, in %zu part(s)", partition->taken_count, partition->nodes.count,
        partition->part_count);
    if (!partition->part_count) {
        folder_remove(provider);
        return NULL;
    }
    provider->feeder = (Feeder){&provider->scratch, settings, provider->session_options, provider->folder};
    TRY(feeder_describe(&provider->feeder, partition));
    if (!provider->feeder.is_whole && (setting(settings, "reference") || setting(settings, "score")))
        return failure(ORT_INVALID_ARGUMENT, "reference and score judge a whole model, and kiln takes parts of this");
    return NULL;
}

/* A failure here would only be logged, so the provider takes a node in order to be asked to compile it. */
static OrtStatus *claim_any_node(Scratch *scratch, const OrtGraph *graph, OrtEpGraphSupportInfo *support)
{
    Nodes nodes;
    READ_LIST(scratch, nodes, graph, Graph_GetNumNodes, Graph_GetNodes);
    return nodes.count ? claim(support, &(Nodes){nodes.items, 1}) : NULL;
}

static OrtStatus *claim_parts(Provider *provider, Scratch *scratch, const OrtGraph *graph,
                              OrtEpGraphSupportInfo *support)
{
    Partition partition = {0};
    if (!provider->problem)
        provider->problem = divide_graph(provider, scratch, graph, &partition);
    if (provider->problem)
        return claim_any_node(scratch, graph, support);
    for (size_t i = 0; i < partition.part_count; i++)
        TRY(claim(support, &partition.parts[i]));
    return NULL;
}

/* A nested graph goes with its node, or not at all. ONNX Runtime asks again after compiling if it has expanded some
 * function that nobody took, and those nodes stay with it too. */
static OrtStatus *get_capability(OrtEp *interface, const OrtGraph *graph, OrtEpGraphSupportInfo *support)
{
    Provider *provider = (Provider *)interface;
    const OrtNode *parent = NULL;
    TRY(ort->Graph_GetParentNode(graph, &parent));
    if (parent || provider->settings.is_idle || provider->has_compiled)
        return NULL;
    Scratch scratch = {0};
    OrtStatus *status = claim_parts(provider, &scratch, graph, support);
    scratch_free(&scratch);
    return status;
}

/* ---- Compiling ---- */

static OrtStatus *create_state(OrtNodeComputeInfo *part, OrtNodeComputeContext *context, void **state)
{
    (void)context;
    *state = part;
    return NULL;
}

static OrtStatus *compute(OrtNodeComputeInfo *part, void *state, OrtKernelContext *kernel)
{
    (void)state;
    return part_run((Part *)part, kernel);
}

static void release_state(OrtNodeComputeInfo *part, void *state)
{
    (void)part, (void)state;
}

static OrtStatus *list_outputs(Provider *provider, const OrtNode **fused, size_t count)
{
    Values all = {0};
    size_t most = 0, own;
    for (size_t i = 0; i < count; i++) {
        TRY(ort->Node_GetNumOutputs(fused[i], &own));
        most += own;
    }
    ALLOCATE(&provider->scratch, all.items, most);
    for (size_t i = 0; i < count; i++) {
        TRY(ort->Node_GetNumOutputs(fused[i], &own));
        TRY(ort->Node_GetOutputs(fused[i], all.items + all.count, own));
        all.count += own;
    }
    return copy_names(&provider->scratch, &all, &provider->taken_outputs);
}

static OrtStatus *compile(OrtEp *interface, const OrtGraph **graphs, const OrtNode **fused, size_t count,
                          OrtNodeComputeInfo **compiled, OrtNode **context_nodes)
{
    (void)context_nodes;
    Provider *provider = (Provider *)interface;
    const Settings *settings = &provider->settings;
    if (provider->problem)
        return ort->CreateStatus(ort->GetErrorCode(provider->problem), ort->GetErrorMessage(provider->problem));
    provider->has_compiled = true;
    const char *precision = setting(settings, "precision");
    if (precision && strcmp(precision, "fp32") != 0 && !setting(settings, "data"))
        say(provider->logger, ORT_LOGGING_LEVEL_WARNING, "There is no data, so only the first run's inputs judge %s",
            precision);
    TRY(list_outputs(provider, fused, count));
    if (settings->engine_cache)
        TRY(hash_data(provider));
    for (size_t i = 0; i < count; i++) {
        Part *part;
        ALLOCATE(&provider->scratch, part, 1);
        *part = (Part){
            {INTERFACE_VERSION, create_state, compute, release_state}, provider, .lock = PTHREAD_MUTEX_INITIALIZER};
        compiled[i] = &part->interface;
        TRY(part_prepare(part, i, graphs[i], fused[i]));
    }
    folder_leave(provider);
    return NULL;
}

static void release_parts(OrtEp *interface, OrtNodeComputeInfo **compiled, size_t count)
{
    (void)interface;
    for (size_t i = 0; i < count; i++) {
        Part *part = (Part *)compiled[i];
        part_release_runners(part);
        kiln_engine_destroy(part->engine);
        scratch_free(&part->scratch);
    }
}

/* ---- Runs ---- */

static OrtStatus *start_run(OrtEp *interface, const OrtRunOptions *options)
{
    const char *entry = ort->GetRunConfigEntry(options, "disable_synchronize_execution_providers");
    allow_early_return(entry && !strcmp(entry, "1"));
    memory_copy_on(((Provider *)interface)->settings.stream);
    return NULL;
}

static OrtStatus *end_run(OrtEp *interface, const OrtRunOptions *options, bool waits)
{
    (void)interface, (void)options, (void)waits;
    allow_early_return(false);
    memory_copy_on(NULL);
    return NULL;
}

/* ---- The provider ---- */

static OrtStatus *configure(Provider *provider, const OrtSessionOptions *options)
{
    const char *device = "cpu";
    if (provider->ordinal != ON_CPU) {
        OBTAIN(device, scratch_format(&provider->scratch, "cuda:%d", provider->ordinal));
        TRY(memory_gpu(provider->ordinal, &provider->gpu));
    }
    provider->settings.reporter = reporter_for(provider->logger);
    TRY(settings_read(&provider->scratch, options, provider->name, device, &provider->settings));
    return ort->CloneSessionOptions(options, &provider->session_options);
}

OrtStatus *provider_create(const char *name, int ordinal, const OrtSessionOptions *options, const OrtLogger *logger,
                           Provider **created)
{
    Provider *provider;
    OBTAIN(provider, calloc(1, sizeof *provider));
    provider->interface = (OrtEp){INTERFACE_VERSION,       get_name,           get_capability, compile, release_parts,
                                  .OnRunStart = start_run, .OnRunEnd = end_run};
    provider->name = name;
    provider->logger = logger;
    provider->ordinal = ordinal;
    provider->problem = configure(provider, options);
    *created = provider;
    return NULL;
}

void provider_destroy(Provider *provider)
{
    folder_remove(provider);
    if (provider->gpu)
        memory_trim(provider->ordinal);
    discard(provider->problem);
    ort->ReleaseSessionOptions(provider->session_options);
    scratch_free(&provider->scratch);
    free(provider);
}
