/* The accuracy check, which docs/accuracy.md specifies: a candidate's outputs beside a reference's, on the same data.
 */
#pragma once

#include "measure/comparison.h"
#include "measure/samples.h"

/* A reference and the data to judge on. It remembers the reference's outputs, as far as a fixed budget of memory
 * goes, so that judging many candidates costs little more than running them. */
typedef struct Judge Judge;

/* The reference is `model`, run as `options` say. If `saved` is set, it is instead those saved outputs, and the
 * model only describes them. Every argument but `options` must outlive the judge. */
Status judge_create(Arena *arena, const Model *model, const EngineOptions *options, const char *saved,
                    const Samples *samples, const Limits *limits, Judge **created, Error *err);

const Samples *judge_samples(const Judge *judge);

/* A missed limit is a verdict, not a failure. The candidate has the reference's inputs and outputs, by name. */
Status judge_engine(Arena *arena, Judge *judge, Engine *candidate, Verdict *verdict, Error *err);

/* Adds to a verdict how far the reference moves under FP32's own rounding: of its inputs, and in another order of
 * its sums. The reference must be a model in FP32. */
Status judge_conditioning(Arena *arena, Judge *judge, Verdict *verdict, Error *err);
