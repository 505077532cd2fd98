/* The job that runs a model on each file of the data, and saves its outputs. */
#include <math.h>
#include <string.h>

#include "base/read_files.h"
#include "data/results.h"
#include "jobs/job.h"
#include "jobs/preparation.h"

typedef struct Saving {
    Job *job;
    const Samples *samples;
    bool has_warned, has_warned_of_range, has_tried_filling;
    bool is_lowered;
    const char *overflow; /* names the first output that was not finite, if it is lowered */
    Runner runner;
    Table stems;
    Names written;
    VEC(NewFile *) pending;
} Saving;

/* Of the rows that are kept. */
static bool is_alike(const Tensor *a, const Tensor *b, Filling filling)
{
    if (!shape_equal(&a->shape, &b->shape))
        return false;
    const int64_t count = shape_count(&a->shape);
    const int64_t kept = a->shape.dims[0] == filling.all_rows ? count / filling.all_rows * filling.own_rows : count;
    double error = 0, size = 0;
    for (int64_t i = 0; i < kept; i++) {
        const double x = tensor_get(a, i), y = tensor_get(b, i);
        error += isfinite(x) ? (x - y) * (x - y) : 0;
        size += isfinite(x) ? x * x : 0;
    }
    return error <= 1e-6 * size;
}

/* Filling a batch up is sound only if the first axis is one of samples. Other rows in the filling's place tell. */
static Status try_other_filling(Arena *arena, Saving *saving, const Sample *sample, const NamedTensors *outputs,
                                Error *err)
{
    const Filling filling = sample->filling;
    const int count = saving->samples->model->graph->inputs.count;
    Tensor *inputs = arena_copy(arena, sample->inputs, count * sizeof *inputs);
    for (Tensor *input = inputs; input < inputs + count; input++) {
        if (!input->shape.rank || input->shape.dims[0] != filling.all_rows)
            continue;
        const Tensor zeros = tensor_create(arena, input->type, &input->shape);
        memcpy(zeros.data, input->data, tensor_bytes(input) / filling.all_rows * filling.own_rows);
        *input = zeros;
    }
    Sample other = *sample;
    NamedTensors others = {0};
    other.inputs = inputs;
    TRY(runner_run(arena, &saving->runner, &other, &others, err));
    for (int i = 0; i < outputs->count; i++) {
        if (is_alike(&outputs->items[i].tensor, &others.items[i].tensor, filling))
            continue;
        error_set(err,
                  "the model takes %ld rows at a time, the last batch has %ld, and \"%s\" depends on what fills it up",
                  filling.all_rows, filling.own_rows, outputs->items[i].name);
        if (!saving->job->source.photos_read)
            return KILN_BAD_DATA;
        report(&saving->job->settings.reporter, KILN_LOG_WARNING, "%s: %s, which is its own photos again", sample->path,
               err->message);
        break;
    }
    return KILN_OK;
}

static void note_overflow(Arena *arena, Saving *saving, const Sample *sample, const NamedTensor *output)
{
    if (saving->overflow || !dtype_is_float(output->tensor.type))
        return;
    const double *values = tensor_convert(arena, &output->tensor, KILN_F64).data;
    int64_t faults = 0;
    for (int64_t i = 0, count = shape_count(&output->tensor.shape); i < count; i++)
        faults += !isfinite(values[i]);
    if (faults)
        saving->overflow = arena_format(saving->job->arena, "%s: output \"%s\"", sample->path, output->name);
}

static Status run_and_hold(void *state, Arena *arena, const Sample *sample, Error *err)
{
    Saving *saving = state;
    Job *job = saving->job;
    if (table_get_name(&saving->stems, sample->stem))
        return fail(err, KILN_BAD_DATA, "its outputs and those of another file would both be %s.npz; rename it",
                    sample->stem);
    table_set_name(job->arena, &saving->stems, sample->stem, saving);
    const char *faulty = saving->has_warned ? NULL : input_with_nan(arena, saving->samples, sample);
    if (faulty)
        report(&job->settings.reporter, KILN_LOG_WARNING,
               "%s: input \"%s\" holds NaN, and so may the outputs; replace it unless it is meant", sample->path,
               faulty);
    saving->has_warned |= faulty != NULL;
    if (!saving->has_warned_of_range)
        saving->has_warned_of_range = warn_of_strange_input(arena, &job->source, sample);
    NamedTensors outputs = {0};
    TRY(runner_run(arena, &saving->runner, sample, &outputs, err));
    if (saving->is_lowered)
        for (int i = 0; i < outputs.count; i++)
            note_overflow(arena, saving, sample, &outputs.items[i]);
    if (sample->filling.all_rows && !saving->has_tried_filling) {
        saving->has_tried_filling = true;
        TRY(try_other_filling(arena, saving, sample, &outputs, err));
    }
    const char *path;
    TRY(result_path(job->arena, job->output, sample->stem, &path, err));
    if (read_files_protect(path, err) != KILN_OK)
        return KILN_BAD_DATA;
    PUSH(job->arena, saving->written, path);
    NewFile *file = NULL;
    TRY(new_file_reserve(job->arena, path, &file, err));
    PUSH(job->arena, saving->pending, file);
    return results_write(arena, file->temporary_path, outputs.items, outputs.count, sample->filling, err);
}

/* No file takes its name until every batch has run. */
Status run_job(Job *job, Error *err)
{
    if (!job->settings.data && job->source.model->graph->inputs.count)
        return fail(err, KILN_BAD_USAGE, "run needs --data");
    TRY(refuse_placeholder_scales(&job->source, err));
    Samples samples;
    Engine *engine;
    Saving saving = {job, &samples};
    saving.is_lowered = job->source.record && narrowest_type(job->source.model, &(Route){0}) != KILN_F32;
    TRY(source_samples(&job->source, job->settings.data, &samples, err));
    samples.guide = NULL; /* the engine carries its own state, and nothing else needs it */
    TRY(open_engine(job, &engine, err));
    TRY(runner_create(job->arena, engine, &samples, &saving.runner, err));
    TRY(samples_visit(job->arena, &samples, &job->settings.reporter, "Running", run_and_hold, &saving, err));
    for (int i = 0; i < saving.written.count; i++)
        TRY(new_file_commit(saving.pending.items[i], err));
    json_object_set_new(job->report, "files", json_names(&saving.written));
    if (saving.overflow)
        return fail(err, KILN_CHECK_MISSED,
                    "%s holds infinity or NaN, and the engine's precision is lowered; unless the FP32 model gives them "
                    "too, build it again with such data",
                    saving.overflow);
    return KILN_OK;
}
