/* Inputs for a model, a batch at a time: the user's data matched to the model, or seeded random tensors. */
#pragma once

#include "data/batches.h"
#include "engine/engine.h"

/* A batch of the files, or some of its rows. */
typedef struct Selection {
    int batch;
    const int64_t *rows; /* null for all */
    int64_t row_count;
} Selection;

typedef struct Runner Runner;

/* It can be read any number of times, in any order. If the model has state, the files are the steps of a stream. */
typedef struct Samples {
    const Model *model;
    BatchSource files;
    const Tensor *invented;  /* if set, the only batch, and there are no files */
    const Shape *shapes;     /* of raw files; may be null */
    VEC(Selection) selected; /* if there are any, these are the batches */
    Runner *guide;           /* if set, it goes through the stream, to give each sample the state that it meets */
} Samples;

typedef struct Sample {
    const char *path;     /* for messages */
    const char *stem;     /* of its file */
    const Tensor *inputs; /* in the order and the types of the model's inputs */
    int index;
    Filling filling;       /* rows that only fill the batch up are no samples */
    const int64_t *rows;   /* which of its file's rows it has; null for all */
    NamedTensors optional; /* the optional inputs that it gives */
    int step;              /* which batch of the files it is */
    NamedTensors state;    /* that its file gives */
} Sample;

/* Photos take their channels and layout from the model's inputs. Their size is the model's, or else `photo`'s, or else
 * that of `shapes`, which may be null. */
Status samples_open(Arena *arena, const Model *model, const char *path, const PhotoOptions *photo, const Shape *shapes,
                    Samples *samples, Error *err);
/* Gives a stream its guide, once its files are settled. It does nothing for a model without state. */
Status samples_follow_state(Arena *arena, Samples *samples, const EngineOptions *options, Error *err);
/* One batch, with a shape for each input. Integers that index a table stay inside it. */
Samples samples_invent(Arena *arena, const Model *model, const Shape *shapes);

Samples samples_first(const Samples *samples, int batches);
int samples_count(const Samples *samples);
/* Give each sample an arena of its own, and destroy it when the sample is done. */
Status samples_read(Arena *arena, const Samples *samples, int index, Sample *sample, Error *err);
bool holds_nan(Arena *arena, const Tensor *tensor);
/* The name of the first; null if there is none. */
const char *input_with_nan(Arena *arena, const Samples *samples, const Sample *sample);
Shape *sample_shapes(Arena *arena, const Samples *samples, const Sample *sample);

/* Whether the first axis is dynamic, and so may be a batch of any size. */
bool input_has_rows(const Value *port);
/* How many samples a batch holds: the first extent of its largest input. */
int64_t sample_rows(const Samples *samples, const Sample *sample);
bool sample_can_be_cut(const Samples *samples, const Sample *sample);
/* Some rows of a batch that can be cut. Inputs that have no such rows stay whole. */
Sample sample_cut(Arena *arena, const Samples *samples, const Sample *sample, const int64_t *rows, int64_t count);

/* Reads each sample into an arena of its own for `visit`, and reports progress. */
typedef Status SampleVisitor(void *state, Arena *arena, const Sample *sample, Error *err);
Status samples_visit(Arena *parent, const Samples *samples, const Reporter *reporter, const char *task,
                     SampleVisitor *visit, void *state, Error *err);

/* Runs an engine on samples that may have been read for another model with the same inputs. On a stream an
 * engine with state carries its own, so it first runs any steps before a sample that it has not met. */
struct Runner {
    const Model *model;
    Context *context;
    int *sources;   /* for each of the engine's inputs, which of a sample's it is */
    Samples stream; /* all of it; with no model unless the runner carries state */
    int *next_step;
};

Status runner_create(Arena *arena, Engine *engine, const Samples *samples, Runner *runner, Error *err);
/* Appends to `outputs`. */
Status runner_run(Arena *arena, const Runner *runner, const Sample *sample, NamedTensors *outputs, Error *err);
