/* The entry points of kiln/jobs.h. */
#include "kiln/jobs.h"

#include <stdlib.h>

#include "api/call.h"
#include "base/read_files.h"
#include "jobs/job.h"

typedef struct JobCall {
    JobWork *work;
    Job job;
} JobCall;

static const char *command_of(JobWork *work)
{
    static const struct {
        JobWork *work;
        const char *name;
    } commands[] = {{build_job, "build"},   {autocast_job, "autocast"}, {quantize_job, "quantize"},
                    {repair_job, "repair"}, {tune_job, "tune"},         {run_job, "run"},
                    {bench_job, "bench"},   {compare_job, "compare"},   {inspect_job, "inspect"},
                    {refit_job, "refit"},   {choose_job, "choose"}};
    for (int i = 0; i < COUNT_OF(commands); i++)
        if (commands[i].work == work)
            return commands[i].name;
    return NULL;
}

static Status start_job(void *state, Error *err)
{
    Job *job = &((JobCall *)state)->job;
    job->arena = arena_create(NULL);
    job->report = json_owned(job->arena, json_object());
    job->name = command_of(((JobCall *)state)->work);
    read_files_begin(job->arena);
    note_named_inputs(job);
    if (!job->settings.limits.score != !was_given(&job->settings, "max-drop"))
        return fail(err, KILN_BAD_USAGE, "--score and --max-drop go together");
    if (((JobCall *)state)->work == run_job)
        TRY(source_load(job->arena, job->model, &job->settings, &job->source, err));
    else if (job->model && ((JobCall *)state)->work != tune_job) /* which may first have to find its settings */
        TRY(source_open(job->arena, job->model, &job->settings, &job->source, err));
    const Status status = ((JobCall *)state)->work(job, err);
    if (status == KILN_OK || status == KILN_CHECK_MISSED)
        warn_of_idle_options(job);
    return status;
}

static Status perform(JobWork *work, Job job, const kiln_options *options, char **report, Error *err)
{
    job.settings = settings_or_defaults(options);
    JobCall call = {work, job};
    const Status status = public_call(start_job, &call, err);
    if (report)
        *report = status == KILN_OK || status == KILN_CHECK_MISSED ? json_dumps(call.job.report, JSON_COMPACT) : NULL;
    json_take_starvation();
    public_destroy(call.job.arena);
    return status;
}

kiln_status kiln_build(const char *model, const char *output, const kiln_options *options, char **report,
                       kiln_error *err)
{
    return perform(build_job, (Job){.model = model, .output = output}, options, report, err);
}

kiln_status kiln_choose(const char *model, const kiln_options *options, char **report, kiln_error *err)
{
    return perform(choose_job, (Job){.model = model}, options, report, err);
}

kiln_status kiln_autocast(const char *model, const char *output, const kiln_options *options, char **report,
                          kiln_error *err)
{
    return perform(autocast_job, (Job){.model = model, .output = output}, options, report, err);
}

kiln_status kiln_tune(const char *model, const char *output, const kiln_options *options, char **report,
                      kiln_error *err)
{
    return perform(tune_job, (Job){.model = model, .output = output}, options, report, err);
}

kiln_status kiln_quantize(const char *model, const char *output, const kiln_options *options, char **report,
                          kiln_error *err)
{
    return perform(quantize_job, (Job){.model = model, .output = output}, options, report, err);
}

kiln_status kiln_repair(const char *model, const char *output, const kiln_options *options, char **report,
                        kiln_error *err)
{
    return perform(repair_job, (Job){.model = model, .output = output}, options, report, err);
}

kiln_status kiln_refit(const char *engine, const char *output, const kiln_options *options, char **report,
                       kiln_error *err)
{
    return perform(refit_job, (Job){.model = engine, .output = output}, options, report, err);
}

kiln_status kiln_run(const char *model, const char *folder, const kiln_options *options, char **report, kiln_error *err)
{
    return perform(run_job, (Job){.model = model, .output = folder}, options, report, err);
}

kiln_status kiln_compare(const char *model, const char *reference, const kiln_options *options, char **report,
                         kiln_error *err)
{
    return perform(compare_job, (Job){.model = model, .reference = reference}, options, report, err);
}

kiln_status kiln_bench(const char *model, const kiln_options *options, char **report, kiln_error *err)
{
    return perform(bench_job, (Job){.model = model}, options, report, err);
}

kiln_status kiln_inspect(const char *model, const kiln_options *options, char **report, kiln_error *err)
{
    return perform(inspect_job, (Job){.model = model}, options, report, err);
}

kiln_status kiln_doctor(char **report, kiln_error *err)
{
    return perform(doctor_job, (Job){0}, NULL, report, err);
}

kiln_status kiln_knobs(char **report, kiln_error *err)
{
    return perform(knobs_job, (Job){0}, NULL, report, err);
}

kiln_status kiln_recipe(const kiln_options *options, char **report, kiln_error *err)
{
    return perform(recipe_job, (Job){0}, options, report, err);
}

kiln_status kiln_save_text(const char *model, const char *output, const char *text, const kiln_options *options,
                           kiln_error *err)
{
    JobCall call = {save_job,
                    {.settings = settings_or_defaults(options), .model = model, .output = output, .text = text}};
    const Status status = public_call(start_job, &call, err);
    public_destroy(call.job.arena);
    return status;
}

void kiln_report_free(char *report)
{
    free(report);
}
