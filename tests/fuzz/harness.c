#include "harness.h"

#include <stdlib.h>

static Arena *lasting;
static const char *folder;

static void remove_folder(void)
{
    arena_destroy(lasting);
}

const char *scratch_path(Arena *arena, const char *name)
{
    if (!folder && (temporary_folder(lasting = arena_create(NULL), &folder, &(Error){0}) || atexit(remove_folder)))
        abort();
    return arena_format(arena, "%s/%s", folder, name);
}

const char *saved_as(Arena *arena, const char *name, Bytes input)
{
    const char *path = scratch_path(arena, name);
    FILE *file = fopen(path, "wb");
    if (!file || fwrite(input.data, 1, input.size, file) != input.size || fclose(file))
        abort();
    return path;
}

static void release_options(void *options)
{
    kiln_options_destroy(options);
}

kiln_options *small_options(Arena *arena)
{
    static const char *const settings[][2] = {
        {"device", "cpu"},  {"threads", "1"},     {"max-nodes", "1000"},        {"max-tensor-bytes", "64K"},
        {"max-turns", "8"}, {"max-nesting", "3"}, {"max-unpacked-bytes", "1M"}, {"allow-placeholder-scales", "true"}};
    kiln_options *options;
    if (kiln_options_create(&options, NULL))
        abort();
    arena_own(arena, release_options, options);
    for (int i = 0; i < COUNT_OF(settings); i++)
        if (kiln_options_set(options, settings[i][0], settings[i][1], NULL))
            abort();
    return options;
}

Status tolerate(Status status, const Error *err)
{
    if (status == KILN_INTERNAL) {
        fprintf(stderr, "internal error: %s\n", err->message);
        abort();
    }
    return status;
}

static void run_once(Arena *arena, kiln_engine *engine, Error *err)
{
    const int count = kiln_engine_input_count(engine);
    kiln_tensor *inputs = NEW_ARRAY(arena, kiln_tensor, count);
    for (int i = 0; i < count; i++) {
        const kiln_port *port = kiln_engine_input(engine, i);
        inputs[i] = (kiln_tensor){port->type, port->opt_dims ? port->rank : 0, port->opt_dims};
    }
    kiln_context *context;
    if (!tolerate(kiln_context_create(engine, &context, err), err))
        tolerate(kiln_context_warm_up(context, inputs, count, err), err);
    kiln_context_destroy(context);
}

Status plan_and_run(Arena *arena, Bytes model, Error *err)
{
    kiln_options *options = small_options(arena);
    kiln_engine *engine;
    TRY(kiln_engine_load_bytes(model.data, model.size, options, &engine, err));
    run_once(arena, engine, err);
    kiln_engine_destroy(engine);
    TRY(kiln_options_set(options, "target", model.size % 2 ? "sm_90a" : "sm_86", err));
    return kiln_inspect(saved_as(arena, "model", model), options, NULL, err);
}

typedef struct Attempt {
    Arena *arena;
    Bytes input;
} Attempt;

static Status attempt(void *state, Error *err)
{
    return fuzz(((Attempt *)state)->arena, ((Attempt *)state)->input, err);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    Error err;
    Arena *arena = arena_create(NULL);
    setenv("KILN_CACHE_DIR", "", true);
    tolerate(guarded(attempt, &(Attempt){arena, {data, size}}, &err), &err);
    arena_destroy(arena);
    return 0;
}
