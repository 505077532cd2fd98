/* The entry points that Triton calls, and its models: a file, a configuration, and an engine for each device. */
#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "servers/triton/config.h"
#include "servers/triton/instance.h"

KILN_API Failure *TRITONBACKEND_Initialize(Backend *backend);
KILN_API Failure *TRITONBACKEND_GetBackendAttribute(Backend *backend, BackendAttributes *attributes);
KILN_API Failure *TRITONBACKEND_ModelInitialize(ServerModel *server);
KILN_API Failure *TRITONBACKEND_ModelFinalize(ServerModel *server);
KILN_API Failure *TRITONBACKEND_ModelInstanceInitialize(ServerInstance *server);
KILN_API Failure *TRITONBACKEND_ModelInstanceFinalize(ServerInstance *server);
KILN_API Failure *TRITONBACKEND_ModelInstanceExecute(ServerInstance *server, Request **requests, uint32_t count);

typedef struct Loaded {
    struct Loaded *next;
    int ordinal; /* of its GPU, or ON_CPU */
    kiln_engine *engine;
} Loaded;

typedef struct Model {
    Scratch scratch;
    json_t *config;
    const char *path;
    kiln_options *options;
    pthread_mutex_t lock; /* around loading */
    Loaded *loaded;
} Model;

/* ---- The back end ---- */

Failure *TRITONBACKEND_Initialize(Backend *backend)
{
    (void)backend;
    uint32_t major, minor;
    TRY(TRITONBACKEND_ApiVersion(&major, &minor));
    if (major != INTERFACE_MAJOR)
        return failure(ERROR_UNSUPPORTED, "kiln knows version %d of the interface for back ends, and this is %u.%u",
                       INTERFACE_MAJOR, major, minor);
    return NULL;
}

/* With two instances on a GPU, one gathers its batch while the other computes. They share the weights. */
Failure *TRITONBACKEND_GetBackendAttribute(Backend *backend, BackendAttributes *attributes)
{
    (void)backend;
    if (!kiln_gpu_count())
        return NULL;
    return TRITONBACKEND_BackendAttributeAddPreferredInstanceGroup(attributes, KIND_GPU, 2, NULL, 0);
}

/* ---- Models ---- */

static Failure *find_or_load(Model *model, int ordinal, kiln_engine **engine)
{
    Loaded *loaded = model->loaded;
    while (loaded && loaded->ordinal != ordinal)
        loaded = loaded->next;
    if (!loaded) {
        const char *device = "cpu";
        if (ordinal != ON_CPU)
            OBTAIN(device, scratch_format(&model->scratch, "cuda:%d", ordinal));
        ALLOCATE(&model->scratch, loaded, 1);
        *loaded = (Loaded){model->loaded, ordinal};
        TRY_KILN(kiln_options_set, model->options, "device", device);
        TRY_KILN(kiln_engine_load, model->path, model->options, &loaded->engine);
        model->loaded = loaded;
    }
    if (kiln_engine_state_count(loaded->engine))
        return failure(
            ERROR_UNSUPPORTED,
            "%s has state, which would pass from one client's request to another's; build it without --state",
            model->path);
    *engine = loaded->engine;
    return NULL;
}

/* The instances on a device share one engine. */
static Failure *engine_on(Model *model, int ordinal, kiln_engine **engine)
{
    pthread_mutex_lock(&model->lock);
    Failure *failed = find_or_load(model, ordinal, engine);
    pthread_mutex_unlock(&model->lock);
    return failed;
}

static Failure *read_config(ServerModel *server, Model *model)
{
    Message *message;
    const char *text;
    size_t size;
    TRY(TRITONBACKEND_ModelConfig(server, CONFIG_VERSION, &message));
    Failure *failed = TRITONSERVER_MessageSerializeToJson(message, &text, &size);
    if (!failed)
        model->config = json_loadb(text, size, 0, NULL);
    log_failure(TRITONSERVER_MessageDelete(message));
    TRY(failed);
    return model->config ? NULL : failure(ERROR_INTERNAL, "the model's configuration cannot be read as JSON");
}

static Failure *write_config(ServerModel *server, const Model *model)
{
    char *text;
    Message *message;
    OBTAIN(text, json_dumps(model->config, JSON_COMPACT));
    Failure *failed = TRITONSERVER_MessageNewFromSerializedJson(&message, text, strlen(text));
    free(text);
    TRY(failed);
    failed = TRITONBACKEND_ModelSetConfig(server, CONFIG_VERSION, message);
    log_failure(TRITONSERVER_MessageDelete(message));
    return failed;
}

static Failure *find_file(ServerModel *server, Model *model)
{
    const char *folder, *name = json_string_value(json_object_get(model->config, "default_model_filename"));
    uint64_t version;
    TRY(TRITONBACKEND_ModelRepository(server, &(int){0}, &folder));
    TRY(TRITONBACKEND_ModelVersion(server, &version));
    OBTAIN(model->path,
           scratch_format(&model->scratch, "%s/%" PRIu64 "/%s", folder, version, name && *name ? name : "model.kiln"));
    return NULL;
}

static bool is_for_running(const char *name)
{
    for (int i = 0; kiln_option_at(i); i++)
        if (!strcmp(kiln_option_at(i)->name, name))
            return strstr(kiln_option_at(i)->jobs, "run") != NULL;
    return false;
}

/* The configuration's parameters are options of `kiln run`, but for Triton's own. */
static Failure *read_options(Model *model)
{
    TRY_KILN(kiln_options_create, &model->options);
    kiln_options_set_reporter(model->options, &REPORTER);
    const char *key;
    json_t *parameter;
    json_object_foreach(json_object_get(model->config, "parameters"), key, parameter) {
        if (!strncmp(key, "TRITON_", strlen("TRITON_")))
            continue;
        const char *value = json_string_value(json_object_get(parameter, "string_value"));
        char *name;
        OBTAIN(name, scratch_format(&model->scratch, "%s", key));
        for (char *underscore = strchr(name, '_'); underscore; underscore = strchr(name, '_'))
            *underscore = '-';
        if (!is_for_running(name) || !strcmp(name, "device"))
            return failure(ERROR_INVALID_ARGUMENT,
                           "the parameter %s is not taken: those of kiln run are, and instance_group gives the device",
                           key);
        TRY_KILN(kiln_options_set, model->options, name, value ? value : "");
    }
    return NULL;
}

/* Triton has filled in the instance groups by now. */
static int first_device(const json_t *config)
{
    const json_t *group = json_array_get(json_object_get(config, "instance_group"), 0);
    const json_t *gpu = json_array_get(json_object_get(group, "gpus"), 0);
    return gpu ? (int)json_integer_value(gpu) : ON_CPU;
}

static Failure *open_model(ServerModel *server, Model *model)
{
    kiln_engine *engine = NULL;
    bool completes;
    TRY(read_config(server, model));
    TRY(find_file(server, model));
    TRY(read_options(model));
    TRY(engine_on(model, first_device(model->config), &engine));
    TRY(TRITONBACKEND_ModelAutoCompleteConfig(server, &completes));
    if (completes)
        TRY(config_complete(model->config, engine));
    TRY(config_check(model->config, engine));
    return completes ? write_config(server, model) : NULL;
}

/* Triton finalizes a model or an instance even if it failed to start. */
Failure *TRITONBACKEND_ModelInitialize(ServerModel *server)
{
    Model *model;
    OBTAIN(model, malloc(sizeof *model));
    *model = (Model){.lock = PTHREAD_MUTEX_INITIALIZER};
    Failure *failed = TRITONBACKEND_ModelSetState(server, model);
    if (failed) {
        free(model);
        return failed;
    }
    return open_model(server, model);
}

Failure *TRITONBACKEND_ModelFinalize(ServerModel *server)
{
    Model *model;
    TRY(TRITONBACKEND_ModelState(server, (void **)&model));
    if (!model)
        return NULL;
    for (const Loaded *loaded = model->loaded; loaded; loaded = loaded->next)
        kiln_engine_destroy(loaded->engine);
    kiln_options_destroy(model->options);
    json_decref(model->config);
    scratch_free(&model->scratch);
    free(model);
    return NULL;
}

/* ---- Instances ---- */

Failure *TRITONBACKEND_ModelInstanceInitialize(ServerInstance *server)
{
    ServerModel *owner;
    Model *model;
    InstanceKind kind;
    int32_t ordinal;
    TRY(TRITONBACKEND_ModelInstanceModel(server, &owner));
    TRY(TRITONBACKEND_ModelState(owner, (void **)&model));
    TRY(TRITONBACKEND_ModelInstanceKind(server, &kind));
    TRY(TRITONBACKEND_ModelInstanceDeviceId(server, &ordinal));
    if (kind != KIND_CPU && kind != KIND_GPU)
        return failure(ERROR_UNSUPPORTED, "an instance of kiln's is of KIND_GPU or KIND_CPU");
    kiln_engine *engine = NULL;
    Instance *instance = NULL;
    TRY(engine_on(model, kind == KIND_GPU ? ordinal : ON_CPU, &engine));
    const bool is_batched = json_integer_value(json_object_get(model->config, "max_batch_size")) > 0;
    Failure *failed = instance_create(server, engine, is_batched, &instance);
    log_failure(TRITONBACKEND_ModelInstanceSetState(server, instance));
    return failed;
}

Failure *TRITONBACKEND_ModelInstanceFinalize(ServerInstance *server)
{
    Instance *instance;
    TRY(TRITONBACKEND_ModelInstanceState(server, (void **)&instance));
    instance_destroy(instance);
    return NULL;
}

Failure *TRITONBACKEND_ModelInstanceExecute(ServerInstance *server, Request **requests, uint32_t count)
{
    Instance *instance;
    TRY(TRITONBACKEND_ModelInstanceState(server, (void **)&instance));
    return instance_execute(instance, requests, count);
}
