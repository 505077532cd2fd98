#include "servers/triton/config.h"

#include <string.h>

#include "servers/triton/trial.h"

/* The inputs or the outputs. */
typedef struct Side {
    const char *key;
    const kiln_port *(*port)(const kiln_engine *engine, int index);
} Side;

static const Side INPUTS = {"input", kiln_engine_input}, OUTPUTS = {"output", kiln_engine_output};

static const char *text_at(const json_t *object, const char *key)
{
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

static int64_t max_batch_size(const json_t *config)
{
    return json_integer_value(json_object_get(config, "max_batch_size"));
}

static json_t *find_entry(const json_t *entries, const char *name)
{
    for (size_t i = 0; i < json_array_size(entries); i++)
        if (!strcmp(text_at(json_array_get(entries, i), "name"), name))
            return json_array_get(entries, i);
    return NULL;
}

static const kiln_port *find_port(const kiln_engine *engine, const Side *side, const char *name)
{
    for (int i = 0; side->port(engine, i); i++)
        if (!strcmp(side->port(engine, i)->name, name))
            return side->port(engine, i);
    return NULL;
}

/* ---- Completing ---- */

static bool gives_dims(const json_t *entries)
{
    for (size_t i = 0; i < json_array_size(entries); i++)
        if (json_array_size(json_object_get(json_array_get(entries, i), "dims")))
            return true;
    return false;
}

/* Batching puts different clients' rows side by side, so it is turned on only after a trial shows that to be safe. */
static void complete_batching(json_t *config, kiln_engine *engine)
{
    /* Dims that are given with no max_batch_size include the first axis. */
    const bool is_open = !max_batch_size(config) && !gives_dims(json_object_get(config, "input")) &&
                         !gives_dims(json_object_get(config, "output"));
    const int64_t rows = is_open ? most_rows(engine) : max_batch_size(config);
    const bool has_scheduler = json_object_get(config, "dynamic_batching") != NULL;
    if (rows < 2 || !most_rows(engine) || (has_scheduler && !is_open))
        return;
    Failure *objection = check_rows_are_independent(engine);
    if (objection) {
        say(LOG_WARNING, "Requests for %s will not be batched together: %s", text_at(config, "name"),
            TRITONSERVER_ErrorMessage(objection));
        TRITONSERVER_ErrorDelete(objection);
        return;
    }
    json_object_set_new(config, "max_batch_size", json_integer(rows));
    if (!has_scheduler)
        json_object_set_new(config, "dynamic_batching", json_object());
}

/* Triton has no scalars: a client sends and gets one as a list of one. */
static void complete_dims(json_t *entry, const kiln_port *port, int rank, bool is_batched)
{
    json_t *dims = json_array();
    for (int axis = is_batched; axis < rank; axis++)
        json_array_append_new(dims, json_integer(port->rank < 0 ? -1 : port->dims[axis]));
    if (!json_array_size(dims)) {
        json_array_append_new(dims, json_integer(1));
        if (is_batched)
            json_object_set_new(entry, "reshape", json_pack("{s[]}", "shape"));
    }
    json_object_set_new(entry, "dims", dims);
}

/* A configuration that lists some outputs serves only those. */
static Failure *complete_side(json_t *config, kiln_engine *engine, const Side *side)
{
    if (!json_object_get(config, side->key))
        json_object_set_new(config, side->key, json_array());
    json_t *entries = json_object_get(config, side->key);
    const bool adds_entries = side == &INPUTS || !json_array_size(entries);
    for (int i = 0; side->port(engine, i); i++) {
        const kiln_port *port = side->port(engine, i);
        if (adds_entries && !find_entry(entries, port->name))
            json_array_append_new(entries, json_pack("{ss}", "name", port->name));
        json_t *entry = find_entry(entries, port->name);
        if (!entry)
            continue;
        const char *type = text_at(entry, "data_type");
        if (triton_type(port->type) && (!*type || !strcmp(type, "TYPE_INVALID")))
            json_object_set_new(entry, "data_type",
                                json_sprintf("TYPE_%s", TRITONSERVER_DataTypeString(triton_type(port->type))));
        if (json_array_size(json_object_get(entry, "dims")))
            continue;
        int rank = port->rank;
        if (rank < 0 && side == &INPUTS)
            return failure(ERROR_INVALID_ARGUMENT, "the model gives \"%s\" no rank; give its dims in config.pbtxt",
                           port->name);
        if (rank < 0)
            TRY(find_output_rank(engine, i, &rank));
        complete_dims(entry, port, rank, max_batch_size(config) > 0);
    }
    return NULL;
}

Failure *config_complete(json_t *config, kiln_engine *engine)
{
    complete_batching(config, engine);
    TRY(complete_side(config, engine, &INPUTS));
    return complete_side(config, engine, &OUTPUTS);
}

/* ---- Checking ---- */

static Failure *check_dims(const json_t *entry, const kiln_port *port, bool is_batched)
{
    const json_t *reshape = json_object_get(entry, "reshape");
    const json_t *dims = reshape ? json_object_get(reshape, "shape") : json_object_get(entry, "dims");
    const int rank = (int)json_array_size(dims) + is_batched;
    const bool is_scalar = port->rank == 0 && !is_batched && rank == 1;
    if (port->rank < 0 || is_scalar)
        return NULL;
    if (rank != port->rank)
        return failure(ERROR_INVALID_ARGUMENT, "\"%s\" has %d axes in the engine, and %d in the configuration%s",
                       port->name, port->rank, rank, is_batched ? ", with the batch" : "");
    for (int axis = is_batched; axis < rank; axis++) {
        const long long given = json_integer_value(json_array_get(dims, axis - is_batched));
        if (port->dims[axis] != -1 && given != -1 && given != port->dims[axis])
            return failure(ERROR_INVALID_ARGUMENT,
                           "axis %d of \"%s\" is %lld in the engine, and %lld in the configuration", axis, port->name,
                           (long long)port->dims[axis], given);
    }
    return NULL;
}

static Failure *check_side(const json_t *config, const kiln_engine *engine, const Side *side)
{
    const json_t *entries = json_object_get(config, side->key);
    const int64_t rows = max_batch_size(config);
    for (size_t i = 0; i < json_array_size(entries); i++) {
        const json_t *entry = json_array_get(entries, i);
        const char *name = text_at(entry, "name"), *type = text_at(entry, "data_type");
        const kiln_port *port = find_port(engine, side, name);
        if (!port)
            return failure(ERROR_INVALID_ARGUMENT, "the engine has no %s \"%s\"", side->key, name);
        if (!triton_type(port->type))
            return failure(ERROR_UNSUPPORTED, "\"%s\" is %s, which Triton lacks", name, kiln_dtype_name(port->type));
        const char *own = TRITONSERVER_DataTypeString(triton_type(port->type));
        if (strncmp(type, "TYPE_", strlen("TYPE_")) != 0 || strcmp(type + strlen("TYPE_"), own) != 0)
            return failure(ERROR_INVALID_ARGUMENT, "\"%s\" is TYPE_%s in the engine, and %s in the configuration", name,
                           own, type);
        if (json_is_true(json_object_get(entry, "allow_ragged_batch")) ||
            json_is_true(json_object_get(entry, "is_shape_tensor")))
            return failure(ERROR_UNSUPPORTED, "\"%s\" is ragged or a shape tensor, and kiln takes neither", name);
        TRY(check_dims(entry, port, rows > 0));
        if (rows > 1 && port->rank > 0 && port->dims[0] != -1)
            return failure(ERROR_INVALID_ARGUMENT,
                           "max_batch_size needs a free first axis, and \"%s\" has none; build with --max-shapes",
                           name);
    }
    return NULL;
}

Failure *config_check(const json_t *config, const kiln_engine *engine)
{
    if (json_object_get(config, "sequence_batching"))
        return failure(ERROR_UNSUPPORTED, "kiln's back end does not take sequence_batching");
    for (int i = 0; i < kiln_engine_input_count(engine); i++) {
        const char *name = kiln_engine_input(engine, i)->name;
        if (!find_entry(json_object_get(config, "input"), name))
            return failure(ERROR_INVALID_ARGUMENT, "the configuration lacks the engine's input \"%s\"", name);
    }
    TRY(check_side(config, engine, &INPUTS));
    return check_side(config, engine, &OUTPUTS);
}
