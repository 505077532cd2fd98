/* The job that runs a model on each file of the data, and saves its outputs. */
#include "jobs/job.h"

typedef struct Saving {
    Job *job;
    const Samples *samples;
    bool has_warned;
    Runner runner;
    Table stems;
    Names written;
    VEC(NewFile *) pending;
} Saving;

static Status run_and_hold(void *state, Arena *arena, const Sample *sample, Error *err)
{
    Saving *saving = state;
    Job *job = saving->job;
    const char *path = arena_format(job->arena, "%s/%s.npz", job->other, sample->stem);
    if (table_get_name(&saving->stems, sample->stem))
        return fail(err, KILN_BAD_DATA, "its outputs would overwrite %s; rename it, or choose another folder", path);
    table_set_name(job->arena, &saving->stems, sample->stem, saving);
    const char *faulty = saving->has_warned ? NULL : input_with_nan(arena, saving->samples, sample);
    if (faulty)
        report(&job->settings.reporter, KILN_LOG_WARNING,
               "%s: input \"%s\" holds NaN, and so may the outputs; replace it unless it is meant", sample->path,
               faulty);
    saving->has_warned |= faulty != NULL;
    NamedTensors outputs = {0};
    TRY(runner_run(arena, &saving->runner, sample, &outputs, err));
    TRY(folder_create(arena, job->other, err));
    PUSH(job->arena, saving->written, path);
    NewFile *file = NULL;
    TRY(new_file_reserve(job->arena, path, &file, err));
    PUSH(job->arena, saving->pending, file);
    return npz_write(arena, file->temporary_path, outputs.items, outputs.count, err);
}

/* No file takes its name until every batch has run. */
Status run_job(Job *job, Error *err)
{
    if (!job->settings.data && job->source.model->graph->inputs.count)
        return fail(err, KILN_BAD_USAGE, "run needs --data");
    Samples samples;
    Engine *engine;
    Saving saving = {job, &samples};
    TRY(source_samples(&job->source, job->settings.data, &samples, err));
    TRY(open_engine(job, &engine, err));
    TRY(runner_create(job->arena, engine, &samples, &saving.runner, err));
    TRY(samples_visit(job->arena, &samples, &job->settings.reporter, "Running", run_and_hold, &saving, err));
    for (int i = 0; i < saving.written.count; i++)
        TRY(new_file_commit(saving.pending.items[i], err));
    json_object_set_new(job->report, "files", json_names(&saving.written));
    return KILN_OK;
}
