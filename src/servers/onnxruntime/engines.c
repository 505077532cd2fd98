/* From a part to its engine: through the cache of engines, or through the job "build" and its accuracy check. */
#include <errno.h>
#include <ftw.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "servers/onnxruntime/export.h"
#include "servers/onnxruntime/provider.h"

/* ---- Folders ---- */

OrtStatus *folder_open(Provider *provider)
{
    if (provider->folder)
        return NULL;
    const char *parent = getenv("TMPDIR");
    char *path;
    OBTAIN(path, scratch_format(&provider->scratch, "%s/kiln-XXXXXX", parent && *parent ? parent : "/tmp"));
    if (!mkdtemp(path))
        return failure(ORT_FAIL, "cannot create %s: %s", path, strerror(errno));
    provider->folder = path;
    provider->folder_users = 1;
    return NULL;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place)
{
    (void)status, (void)kind, (void)place;
    remove(path);
    return 0;
}

void folder_remove(Provider *provider)
{
    enum { MOST_OPEN_FOLDERS = 4 };
    if (provider->folder)
        nftw(provider->folder, remove_entry, MOST_OPEN_FOLDERS, FTW_DEPTH | FTW_PHYS);
    provider->folder = NULL;
}

void folder_leave(Provider *provider)
{
    if (--provider->folder_users == 0)
        folder_remove(provider);
}

/* `path` ends in a file's name. */
static OrtStatus *create_parents(char *path)
{
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        if (access(path, F_OK) && mkdir(path, S_IRWXU | S_IRWXG | S_IRWXO) && errno != EEXIST)
            return failure(ORT_FAIL, "cannot create %s: %s", path, strerror(errno));
        *slash = '/';
    }
    return NULL;
}

/* ---- The name of an engine in the cache: a hash of all that decides what is built ---- */

static void hash_bytes(uint64_t *hash, const void *bytes, size_t size)
{
    *hash = XXH3_64bits_withSeed(bytes, size, *hash);
}

static void hash_text(uint64_t *hash, const char *text)
{
    hash_bytes(hash, text, strlen(text) + 1);
}

static OrtStatus *hash_file(uint64_t *hash, const char *path)
{
    char piece[1 << 16];
    FILE *file = fopen(path, "rbe");
    if (!file)
        return failure(ORT_FAIL, "cannot read %s: %s", path, strerror(errno));
    while (!feof(file) && !ferror(file))
        hash_bytes(hash, piece, fread(piece, 1, sizeof piece, file));
    const bool is_whole = !ferror(file);
    fclose(file);
    return is_whole ? NULL : failure(ORT_FAIL, "cannot read all of %s", path);
}

static OrtStatus *hash_model(Scratch *scratch, uint64_t *hash, const char *path)
{
    const char *weights;
    OBTAIN(weights, scratch_format(scratch, "%s" WEIGHTS_SUFFIX, path));
    TRY(hash_file(hash, path));
    return hash_file(hash, weights);
}

static bool hash_batch(void *hash, const kiln_tensor *inputs, int input_count)
{
    for (const kiln_tensor *input = inputs; input < inputs + input_count; input++) {
        hash_bytes(hash, input->dims, input->rank * sizeof *input->dims);
        hash_bytes(hash, input->data, kiln_tensor_bytes(input));
    }
    return true;
}

OrtStatus *hash_data(Provider *provider)
{
    const Settings *settings = &provider->settings;
    uint64_t *hash = &provider->data_hash;
    hash_text(hash, kiln_version());
    hash_text(hash, provider->gpu ? kiln_gpu_name(provider->gpu) : "cpu");
    for (const Setting *item = settings->items; item < settings->items + settings->count; item++) {
        struct stat file;
        const bool names_input = !strcmp(item->name, "recipe") || !strcmp(item->name, "reference");
        hash_text(hash, item->name);
        if (names_data(item->name))
            TRY(feeder_read(&provider->feeder, item->name, hash_batch, hash));
        else if (names_input && !stat(item->value, &file) && S_ISREG(file.st_mode))
            TRY(hash_file(hash, item->value));
        else if (strcmp(item->name, "device") != 0) /* GPUs of one kind share their engines */
            hash_text(hash, item->value);
    }
    return provider->feeder.path ? hash_model(&provider->scratch, hash, provider->feeder.path) : NULL;
}

static OrtStatus *name_engine(Part *part)
{
    const Provider *provider = part->provider;
    if (!provider->settings.engine_cache) {
        OBTAIN(part->engine_path, scratch_format(&part->scratch, "%s.kiln", part->model_path));
        return NULL;
    }
    uint64_t hash = provider->data_hash;
    char *path;
    TRY(hash_model(&part->scratch, &hash, part->model_path));
    OBTAIN(path, scratch_format(&part->scratch, "%s/%016" PRIx64 ".kiln", provider->settings.engine_cache, hash));
    part->engine_path = path;
    return create_parents(path);
}

/* ---- Building ---- */

/* Several go with commas between. One that names an output holds only for the part that gives it. */
static OrtStatus *set_limits(Part *part, kiln_options *options)
{
    const char *given = setting(&part->provider->settings, "max-error");
    if (!given)
        return NULL;
    char *rest;
    OBTAIN(rest, scratch_format(&part->scratch, "%s", given));
    for (const char *limit = strsep(&rest, ","); limit; limit = strsep(&rest, ",")) {
        const char *colon = strrchr(limit, ':'), *output = NULL;
        if (colon)
            OBTAIN(output, scratch_format(&part->scratch, "%.*s", (int)(colon - limit), limit));
        if (output && !names_contain(&part->provider->taken_outputs, output))
            return failure(ORT_INVALID_ARGUMENT, "max_error names \"%s\", which no part of kiln's gives", output);
        if (!output || names_contain(&part->outputs, output))
            TRY_KILN(kiln_options_set, options, "max-error", limit);
    }
    return NULL;
}

static OrtStatus *build_with(Part *part, const char *sample, kiln_options **options)
{
    const Provider *provider = part->provider;
    TRY(settings_apply(&provider->settings, options));
    TRY(set_limits(part, *options));
    if (part->inputs.count)
        TRY(feeder_set_options(&provider->feeder, &part->scratch, &part->inputs, *options));
    if (sample)
        TRY_KILN(kiln_options_set, *options, "data", sample);
    TRY_KILN(kiln_build, part->model_path, part->engine_path, *options, NULL);
    return NULL;
}

static OrtStatus *load_with(Part *part, kiln_options **options)
{
    TRY(settings_apply(&part->provider->settings, options));
    TRY_KILN(kiln_engine_load, part->engine_path, *options, &part->engine);
    folder_leave(part->provider);
    return NULL;
}

static OrtStatus *load(Part *part)
{
    kiln_options *options = NULL;
    OrtStatus *status = load_with(part, &options);
    kiln_options_destroy(options);
    return status;
}

/* `sample`, if set, is the data. */
static OrtStatus *build(Part *part, const char *sample)
{
    kiln_options *options = NULL;
    say(part->provider->logger, ORT_LOGGING_LEVEL_INFO, "Building %s", part->engine_path);
    OrtStatus *status = build_with(part, sample, &options);
    kiln_options_destroy(options);
    TRY(status);
    return load(part);
}

static OrtStatus *save_sample(Part *part, Scratch *scratch, const kiln_tensor *inputs, const char *path)
{
    const Provider *provider = part->provider;
    kiln_tensor *copies;
    ALLOCATE(scratch, copies, part->inputs.count);
    for (size_t i = 0; i < part->inputs.count; i++) {
        copies[i] = inputs[i];
        if (!provider->gpu)
            continue;
        void *stream = provider->settings.stream ? provider->settings.stream : kiln_gpu_stream(provider->gpu), *data;
        const size_t bytes = kiln_tensor_bytes(&inputs[i]);
        OBTAIN(data, scratch_allocate(scratch, bytes, 1));
        TRY_KILN(kiln_gpu_copy, provider->gpu, KILN_DEVICE_TO_HOST, data, inputs[i].data, bytes, stream);
        TRY_KILN(kiln_gpu_wait, provider->gpu, stream);
        copies[i].data = data;
    }
    TRY_KILN(kiln_data_write, path, part->inputs.items, copies, (int)part->inputs.count);
    return NULL;
}

OrtStatus *part_build_on(Part *part, const kiln_tensor *inputs)
{
    const char *path;
    OBTAIN(path, scratch_format(&part->scratch, "%s.first-run.npz", part->model_path));
    Scratch scratch = {0};
    OrtStatus *status = save_sample(part, &scratch, inputs, path);
    scratch_free(&scratch);
    TRY(status);
    return build(part, path);
}

/* ---- Parts ---- */

static OrtStatus *export_part(Part *part, const OrtGraph *graph, const OrtNode *fused)
{
    Scratch *scratch = &part->scratch;
    Excerpt excerpt = {graph};
    Values inputs;
    bool *declares_shape;
    READ_LIST(scratch, excerpt.nodes, graph, Graph_GetNumNodes, Graph_GetNodes);
    READ_LIST(scratch, inputs, fused, Node_GetNumInputs, Node_GetInputs);
    READ_LIST(scratch, excerpt.outputs, fused, Node_GetNumOutputs, Node_GetOutputs);
    ALLOCATE(scratch, declares_shape, inputs.count);
    ALLOCATE(scratch, part->input_places, inputs.count);
    excerpt.inputs = (Values){inputs.items};
    excerpt.declares_shape = declares_shape;
    for (size_t i = 0; i < inputs.count; i++) {
        const char *name = value_name(inputs.items[i]);
        if (!names_contain(&part->provider->feeder.outputs, name))
            continue;
        declares_shape[excerpt.inputs.count] = names_contain(&part->provider->feeder.inputs, name);
        part->input_places[excerpt.inputs.count] = i;
        excerpt.inputs.items[excerpt.inputs.count++] = inputs.items[i];
    }
    TRY(copy_names(scratch, &excerpt.inputs, &part->inputs));
    TRY(copy_names(scratch, &excerpt.outputs, &part->outputs));
    return export_model(&excerpt, part->model_path);
}

OrtStatus *part_prepare(Part *part, size_t number, const OrtGraph *graph, const OrtNode *fused)
{
    Provider *provider = part->provider;
    provider->folder_users++;
    OBTAIN(part->model_path, scratch_format(&part->scratch, "%s/part-%zu.onnx", provider->folder, number));
    TRY(export_part(part, graph, fused));
    TRY(name_engine(part));
    if (!access(part->engine_path, F_OK)) {
        OrtStatus *status = load(part);
        if (!status)
            return NULL;
        say(provider->logger, ORT_LOGGING_LEVEL_WARNING, "An engine is built again. %s", ort->GetErrorMessage(status));
        discard(status);
    }
    TRY(feeder_run(&provider->feeder));
    const bool waits_for_inputs = part->inputs.count && !setting(&provider->settings, "data");
    return waits_for_inputs ? NULL : build(part, NULL);
}
