/* A kernel's steps as CUDA C. A thread computes them for a run of neighbouring points along the last axis, and step N's
 * values are `vN[e]`. */
#pragma once

#include "cuda/emit/draft.h"

typedef struct StepWriter {
    Draft *draft;
    Axes axes;        /* the last counts runs, unless this is an epilogue */
    Access *accesses; /* by step, over those axes */
    int run;
    const char *count;     /* how much of a run exists */
    bool is_ragged;        /* so that may be less than all of it */
    bool runs_across_rows; /* a run is a point of each of several rows, so per-row steps have runs too */
    int64_t last_step;     /* how many points the last index counts as one */
    const char **addresses, **offsets, **strides, **numbers; /* by step: its arguments, once it has them */
    bool *is_packed;                                         /* by step: its values are bytes, four to a register */
} StepWriter;

StepWriter step_writer(Draft *draft, int run);
/* For one of a kernel's parts, each of which defines RUN for itself. */
StepWriter part_writer(Draft *draft, int run);

/* For a store that rounds FP32 and saturates it to INT8: the step that gives the FP32. Otherwise -1. */
int quantized_by(const Kernel *kernel, const Step *store);
/* Whether the last three steps round FP32, saturate it to INT8, and store that. */
bool ends_by_quantizing(const Kernel *kernel);
/* The longest run that divides an extent and moves no more than 16 bytes of the narrowest tensor. */
int longest_run_within(const Kernel *kernel, int64_t extent);
/* The same for the last axis. */
int longest_aligned_run(const Kernel *kernel);
/* The same kernel with one more axis at the end, which takes `run` neighbours from the given one. */
const Kernel *with_runs_along(Arena *arena, const Kernel *kernel, int axis, int run);

/* An expression for what a load step reads. */
const char *load_text(StepWriter *writer, int step);
/* Whether a step gathers aligned runs of neighbours, and an expression for what such a step reads. */
bool gathers_runs(const StepWriter *writer, int step);
const char *gather_text(StepWriter *writer, int step);
/* Declares a step's values, or stores them. Not for a reduction or a result. */
void emit_step(StepWriter *writer, int step);
/* For a store: does it if the variable `stores` is true and its buffer has elements, and returns the run. */
void emit_handing_on(StepWriter *writer, int step);
/* How to spell a step's value at `e`. */
const char *value_text(StepWriter *writer, int step);
const char *scalar_function(Draft *draft, ScalarOp op);
