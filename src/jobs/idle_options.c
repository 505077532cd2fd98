/* Tells of options that were given and changed nothing, since whoever gave one believes that it did. */
#include <string.h>

#include "cpu/cpu.h"
#include "jobs/frames.h"
#include "jobs/job.h"

static bool is_among(const char *word, const char *words)
{
    char padded[64];
    snprintf(padded, sizeof padded, " %s ", word);
    return strstr(words, padded);
}

static bool writes_engine(const Job *job)
{
    return is_among(job->name, " build refit tune ");
}

/* Each of these gives the reason, or null if the option counted. */
static const char *photo_option_is_idle(const Job *job, const char *name)
{
    const Settings *settings = &job->settings;
    const Source *source = &job->source;
    const PhotoOptions *used = source->photos_read;
    const bool scales = is_among(name, " scale mean std ");
    if (!strcmp(name, "frames"))
        return source->record && !takes_bytes(source->model) ? "the engine was built without it" : NULL;
    if (settings->takes_frames && (scales || !strcmp(name, "bgr")))
        return NULL;
    if (!used && writes_engine(job))
        return settings->data ? "the data has no photos, and arrays are taken as they are. The engine remembers it"
                              : NULL;
    if (!used)
        return "the data has no photos, and arrays are taken as they are";
    if (scales && takes_bytes(source->model))
        return "the model takes pixels as they are, in UINT8";
    if (!strcmp(name, "size") && (used->height != settings->photo.height || used->width != settings->photo.width))
        return "the model fixes its size";
    if (!strcmp(name, "fit") && !used->height)
        return "photos keep their own shape unless the model or --size sets one";
    if (!strcmp(name, "bgr") && used->channels == 1)
        return "the model takes grey";
    return NULL;
}

static const char *option_is_idle(const Job *job, const kiln_option_info *option)
{
    const Settings *settings = &job->settings;
    const char *name = option->name;
    const bool quantizes = settings->mixes || is_among(job->name, " repair choose ") ||
                           (settings->lowering.precision && dtype_size(settings->lowering.precision) == 1);
    const bool is_on_cpu = job->source.options.backend == &cpu_backend && !settings->target;
    const bool tunes = !strcmp(job->name, "tune");
    if (!is_among(job->name, arena_format(job->arena, " %s ", option->jobs)))
        return arena_format(job->arena, "%s does not take it", job->name);
    if (!strcmp(option->group, "Photos"))
        return photo_option_is_idle(job, name);
    if (is_among(name, " weight-scales store-quantized ") && !quantizes)
        return "nothing is quantized";
    if (!strcmp(name, "hold-out") && !quantizes && !settings->lowering.precision && !job->source.record)
        return "nothing is fitted to the data without a --precision";
    if (is_among(name, " data-max init-max max-depth-of-reduction ") && settings->lowering.rest == KILN_F32)
        return "with --rest fp32, nothing goes to 16 bits";
    if (!strcmp(name, "save-recipe") && (!settings->mixes || settings->lowering.recipe))
        return "only the search of --precision auto makes a recipe";
    if (!strcmp(name, "time-limit") && !tunes && (!settings->mixes || settings->lowering.recipe))
        return "it bounds only a sweep, and the search of --precision auto";
    if (!strcmp(name, "percentile") && settings->lowering.quantization.fitting.calibrator != BY_PERCENTILE)
        return "--calibrator chose another way";
    if (!strcmp(name, "opset") && settings->lowering.opset < job->source.model->opset)
        return "the model's is higher already";
    if (!strcmp(name, "ignore-kernels") && !job->source.record && strcmp(job->name, "compare") != 0)
        return "only an engine holds kernels";
    if (is_among(name, " effort timing-cache no-compile ignore-kernels no-graph transfers ") && is_on_cpu)
        return "it is for the GPU, and this ran on the CPU";
    return NULL;
}

void warn_of_idle_options(const Job *job)
{
    const Settings *settings = &job->settings;
    if (!job->name || !job->source.model)
        return;
    Table seen = {0};
    for (int i = settings->given.count - 1; i >= 0; i--) { /* the last value of each counts */
        const Assignment *given = &settings->given.items[i];
        const bool is_off = !given->option->value && !strcmp(given->value, "false");
        const char *name = given->option->name;
        const char *reason = is_off || table_get_name(&seen, name) ? NULL : option_is_idle(job, given->option);
        table_set_name(job->arena, &seen, name, &seen);
        if (reason)
            report(&settings->reporter, KILN_LOG_WARNING, "--%s had no effect: %s", name, reason);
    }
}
