#include "jobs/page.h"

#include <inttypes.h>
#include <string.h>
#include <time.h>

#include "cpu/cpu.h"
#include "cuda/cuda.h"
#include "data/preparation.h"
#include "diagnose/page.h"
#include "diagnose/pictures.h"
#include "jobs/command_line.h"
#include "precision/holdout.h"
#include "tune/tactics.h"

/* ---- The data and the versions ---- */

static Status add_file(Arena *arena, json_t *files, const char *role, const char *path, Error *err)
{
    json_t *file = json_owned(arena, json_pack("{ss so}", "role", role, "path", json_name(path)));
    json_array_append(files, file);
    if (!file_exists(path) || is_folder(path) || is_stream(arena, path))
        return KILN_OK;
    Arena *scratch = arena_create(arena);
    Bytes contents;
    TRY(file_map(scratch, path, &contents, err));
    json_object_set_new(file, "bytes", json_integer((json_int_t)contents.size));
    json_object_set_new(file, "xxh3", json_sprintf("%016" PRIx64, hash_bytes(contents.data, contents.size, 0)));
    arena_destroy(scratch);
    return KILN_OK;
}

static Status add_files(const Job *job, json_t *origin, Error *err)
{
    json_t *files = json_owned(job->arena, json_array());
    json_object_set(origin, "files", files);
    TRY(add_file(job->arena, files, "Model", job->model, err));
    const Names *external = &job->source.model->data_files;
    for (int i = 0; i < external->count; i++)
        TRY(add_file(job->arena, files, "Its weights", external->items[i], err));
    const char *reference = job->reference ? job->reference : job->settings.reference;
    if (reference)
        TRY(add_file(job->arena, files, "Reference", reference, err));
    return KILN_OK;
}

/* The fingerprint is of the tensors that the model was given, so it changes with the photos' preparation too. */
static Status add_data(Job *job, json_t *origin, const char *key, const char *path, const Samples *samples, Error *err)
{
    Arena *scratch = arena_create(job->arena);
    Inventory inventory;
    TRY(take_inventory(scratch, samples, &job->settings.reporter, &inventory, err));
    const int batches = samples_count(samples);
    const uint64_t fingerprint = hash_bytes(inventory.hashes, batches * sizeof *inventory.hashes, 0);
    json_object_set_new(origin, key,
                        json_pack("{so sI si so}", "path", json_name(path), "samples",
                                  (json_int_t)inventory.sample_count, "batches", batches, "fingerprint",
                                  json_sprintf("%016" PRIx64, fingerprint)));
    arena_destroy(scratch);
    return KILN_OK;
}

static void add_versions(const Job *job, json_t *origin)
{
    char date[32];
    const time_t now = time(NULL);
    strftime(date, sizeof date, "%Y-%m-%d %H:%M UTC", gmtime_r(&now, &(struct tm){0}));
    json_object_update_new(
        origin, json_pack("{ss ss si}", "kiln", KILN_VERSION, "date", date, "opset", job->source.model->opset));
    if (job->source.options.backend == &cpu_backend)
        return;
    const json_t *machine = json_owned(job->arena, cuda_examine());
    json_object_set(origin, "driver", json_object_get(json_object_get(machine, "driver"), "version"));
    const json_t *compiler = json_owned(job->arena, cuda_try_compiler(job->arena, "sm_80"));
    json_object_set(origin, "nvrtc", json_object_get(compiler, "version"));
}

static Status add_origin(Job *job, const Samples *samples, json_t *page, Error *err)
{
    const Settings *settings = &job->settings;
    json_t *origin = json_owned(job->arena, json_object());
    json_object_set(page, "made_from", origin);
    json_object_set_new(page, "model", json_name(basename(job->model)));
    json_object_set_new(origin, "command", json_name(job_command_line(job->parent ? job->parent : job)));
    json_object_set_new(origin, "limits", json_string(limits_origin(&settings->limits)));
    json_object_set_new(origin, "is_comparison", json_boolean(job->reference || settings->reference));
    json_object_set_new(origin, "shapes", describe_shapes(job->source.model, job->source.options.shapes.opt));
    add_versions(job, origin);
    TRY(add_files(job, origin, err));
    if (settings->data)
        TRY(add_data(job, origin, "data", settings->data, samples, err));
    if (settings->validate) {
        Samples validation;
        TRY(source_samples(&job->source, settings->validate, &validation, err));
        TRY(add_data(job, origin, "validate", settings->validate, &validation, err));
    }
    if (job->source.photos_read)
        json_object_set_new(origin, "photos", preparation_to_json(job->source.photos_read));
    return KILN_OK;
}

/* ---- The model ---- */

static Status add_errors(Job *job, const PageSubject *subject, json_t *page, Error *err)
{
    enum { MOST_BATCHES = 8 };
    const Samples few = samples_first(subject->samples, MOST_BATCHES);
    const Version lowered = version_of(subject->model, subject->engine);
    const bool has_reference_model = !subject->reference->saved_outputs;
    Version exact;
    TRY(as_reference(job, subject->reference, &exact, err));
    if (has_reference_model && !json_object_get(page, "layers"))
        TRY(add_layers(job, &lowered, &exact, &few, page, err));
    if (!subject->judge || subject->samples->invented)
        return KILN_OK;
    const Sitting sitting = {&lowered, has_reference_model ? &exact : NULL, judge_samples(subject->judge),
                             &job->source.photo};
    json_t *pictures;
    TRY(picture_worst_samples(job->arena, &sitting, json_object_get(page, "check"), &pictures, err));
    json_object_set(page, "pictures", pictures);
    return KILN_OK;
}

static Status add_profile(Job *job, const PageSubject *subject, json_t *page, Error *err)
{
    /* An ONNX file was judged unfused, which is not how it would run. */
    EngineOptions options = job->source.options;
    if (route_is(&engine_options(subject->engine)->device.route, KNOB_TF32, "on"))
        TRY(route_parse(&options.device.route, "-tf32=on", err));
    if (job->settings.target) {
        options.backend = &cuda_backend;
        options.device.target = job->settings.target;
    }
    Engine *engine;
    TRY(engine_create(job->arena, subject->model, &options, &engine, err));
    if (job->settings.target) {
        json_object_set_new(page, "estimated_for", json_name(engine_selector(engine)->hardware.name));
        return estimate_engine(job->arena, engine, page, err);
    }
    TRY(tune_and_compile(job->arena, engine, err));
    const Samples random = samples_invent(job->arena, subject->model, options.shapes.opt);
    return time_engine(job->arena, engine, random.invented, &(TimingOptions){0.2, 0.5, true, true}, page, err);
}

Status write_page(Job *job, json_t *findings, const PageSubject *subject, Error *err)
{
    json_t *page = json_owned(job->arena, json_copy(findings));
    TRY(add_origin(job, subject->samples, page, err));
    if (subject->model) {
        TRY(add_errors(job, subject, page, err));
        TRY(add_profile(job, subject, page, err));
    }
    const char *text = report_page(job->arena, page);
    return file_write(job->arena, job->settings.page, text, strlen(text), err);
}
