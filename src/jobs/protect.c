/* Keeps a job from writing over what it reads. Every write checks for itself (base/read_files.h); this lists the inputs
 * that are read late, and refuses the named outputs before any work is done. */
#include <string.h>

#include "base/read_files.h"
#include "jobs/job.h"

static void add_data(const Job *job, const char *path)
{
    if (!path)
        return;
    Arena *scratch = arena_create(job->arena);
    source_list_data(scratch, &job->source, path);
    arena_destroy(scratch);
}

/* A model with its external data, or saved outputs. What is wrong with it is reported when it is opened. */
static void add_reference(const Job *job, const char *path)
{
    if (!path)
        return;
    Arena *scratch = arena_create(job->arena);
    Error ignored;
    if (is_saved_outputs(path)) {
        const Names outputs = value_names(scratch, &job->source.model->graph->outputs);
        (void)batches_open(scratch, path, &outputs, job->settings.bounds.unpacked_bytes, &(BatchSource){0}, &ignored);
    } else {
        read_files_add(path); /* its external data follows when it is opened, which is before anything is written */
    }
    arena_destroy(scratch);
}

void note_named_inputs(const Job *job)
{
    const Settings *settings = &job->settings;
    read_files_add(settings->lowering.recipe);
    read_files_add(settings->tuning.routes_file);
    read_files_add(settings->new_weights);
    for (int i = 0; i < settings->plugins.count; i++)
        read_files_add(settings->plugins.items[i]);
    for (int i = 0; i < settings->configs.count; i++)
        read_files_add(settings->configs.items[i]);
}

Status protect_inputs(const Job *job, Error *err)
{
    const Settings *settings = &job->settings;
    note_named_inputs(job);
    add_data(job, settings->data);
    add_data(job, settings->validate);
    add_reference(job, job->reference ? job->reference : settings->reference);

    const char *const outputs[] = {job->output, settings->page, settings->saved_recipe, settings->tuning.cache,
                                   settings->timing_cache};
    for (int i = 0; i < COUNT_OF(outputs); i++) {
        if (!outputs[i] || is_stream(job->arena, outputs[i]))
            continue;
        TRY(read_files_protect(outputs[i], err));
        for (int j = 0; j < i; j++)
            if (outputs[j] &&
                (is_same_place(job->arena, outputs[i], outputs[j]) || is_same_file(outputs[i], outputs[j])))
                return fail(err, KILN_BAD_USAGE, "%s is named for two outputs; choose another name", outputs[i]);
    }
    return KILN_OK;
}

Status save_job(Job *job, Error *err)
{
    TRY(protect_inputs(job, err));
    if (!job->text)
        return new_file_open(job->arena, job->output, &(NewFile *){NULL}, err);
    return file_write(job->arena, job->output, job->text, strlen(job->text), err);
}
