/* What the jobs of kiln/jobs.h share. */
#pragma once

#include "base/json.h"
#include "diagnose/layers.h"
#include "jobs/source.h"
#include "measure/check.h"
#include "precision/narrowest.h"

typedef struct Job {
    Arena *arena;
    Settings settings;
    const char *model, *output;
    const char *reference; /* that compare was given */
    Source source;         /* of the model */
    json_t *report;
    const char *name;         /* of its command; null if it has none */
    const char *text;         /* what save_job writes */
    const struct Job *parent; /* the one that the user asked for, if this is a step of it */
} Job;

typedef Status JobWork(Job *job, Error *err);

JobWork build_job, autocast_job, quantize_job, repair_job, refit_job, tune_job, choose_job;
JobWork run_job, bench_job, compare_job, inspect_job;
JobWork doctor_job, knobs_job, recipe_job, save_job;

/* Puts the files of options on the list of those that the job reads. */
void note_named_inputs(const Job *job);
/* Refuses to write over anything that the job reads. */
Status protect_inputs(const Job *job, Error *err);

/* For when the job is done. */
void warn_of_idle_options(const Job *job);

/* A model, or saved outputs. */
Status open_reference(Job *job, const char *path, Source *reference, Error *err);
/* Of the job's model. It says which device that is on. */
Status open_engine(Job *job, Engine **engine, Error *err);

/* A model in true FP32 and unfused, or an engine as it is. */
Status as_reference(Job *job, const Source *source, Version *version, Error *err);
/* A judge whose reference is that. */
Status create_judge(Job *job, const Source *reference, const Samples *samples, const Limits *limits, Judge **judge,
                    Error *err);

/* The model, to be run as that engine is. */
Version version_of(const Model *model, const Engine *engine);
/* Puts where the error starts in the report. */
Status add_layers(Job *job, const Version *lowered, const Version *reference, const Samples *samples, json_t *report,
                  Error *err);

/* If the verdict is a miss, adds whether the reference is so ill-conditioned that even FP32 moves. */
Status explain_miss(Job *job, const Source *reference, Judge *judge, Verdict *verdict, Error *err);

/* For runs that only serve the job, and may keep any tensor: moves them to the CPU if on the GPU they could pass
 * the option "max-workspace". */
Status spare_device_memory(const Job *job, const Model *model, EngineOptions *options, Error *err);

/* A new object, in bytes. */
json_t *describe_memory(const Outline *outline);

/* Warns if there is no data. */
Status open_samples(Job *job, Samples *samples, Error *err);

/* Puts the verdict in the report, and fails with KILN_CHECK_MISSED if it is a miss. Random inputs pass nothing,
 * though they fail the job only by the user's own limits. */
Status conclude(Job *job, const Verdict *verdict, Error *err);

/* Puts the scales of the job's model that do not suit the samples in the report. */
Status note_bad_scales(Job *job, const Samples *samples, Error *err);
/* Puts what TensorRT would refuse in the report, and fails with KILN_CHECK_MISSED if there is any. */
Status conclude_on_tensorrt(Job *job, const Model *model, const char *remedy, Error *err);
