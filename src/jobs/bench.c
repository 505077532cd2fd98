/* The job that times a model. */
#include "jobs/job.h"

static Status show_outputs(Job *job, Engine *engine, const Samples *samples, const Sample *sample, Error *err)
{
    Arena *scratch = arena_create(job->arena);
    Runner runner;
    NamedTensors outputs = {0};
    TRY(runner_create(scratch, engine, samples, &runner, err));
    TRY(runner_run(scratch, &runner, sample, &outputs, err));
    json_t *list = json_array();
    for (const NamedTensor *output = outputs.items; output < outputs.items + outputs.count; output++) {
        const Tensor *tensor = &output->tensor;
        json_t *values = json_array();
        for (int64_t i = 0; i < shape_count(&tensor->shape); i++)
            json_array_append_new(values, dtype_is_float(tensor->type) ? json_measure(tensor_get(tensor, i))
                                                                       : json_integer(tensor_get_integer(tensor, i)));
        json_array_append_new(list, json_pack("{so so so}", "name", json_name(output->name), "shape",
                                              json_shape(&tensor->shape), "values", values));
    }
    json_object_set_new(job->report, "outputs", list);
    arena_destroy(scratch);
    return KILN_OK;
}

Status bench_job(Job *job, Error *err)
{
    Samples samples;
    Engine *engine;
    Sample first;
    job->source.invents_missing = true;
    TRY(source_samples(&job->source, job->settings.data, &samples, err));
    TRY(samples_read(job->arena, &samples, 0, &first, err));
    TRY(open_engine(job, &engine, err));
    json_object_set_new(job->report, "shapes",
                        describe_shapes(job->source.model, sample_shapes(job->arena, &samples, &first)));
    if (job->settings.shows_outputs)
        TRY(show_outputs(job, engine, &samples, &first, err));
    return advise_on_shapes(
        &job->source, time_engine(job->arena, engine, first.inputs, &job->settings.timing, job->report, err), err);
}
