/* Measuring inside a model: nodes are added to a clone, so that only a few numbers leave the device. */
#pragma once

#include "measure/samples.h"

typedef struct Probe {
    Model *model;
    Table nodes;    /* by name */
    Node *last_own; /* those after it were added */
    Graph *graph;   /* where nodes are added: the main graph at first */
    Node *before;   /* and before which; null for the end */
} Probe;

/* The clone has no outputs yet, and an opset at which reductions take their axes as an input. */
Status probe_create(Arena *arena, const Model *model, Probe *probe, Error *err);
/* `b` may be null. */
Value *probe_add(Probe *probe, const char *op_type, Value *a, Value *b);
Value *probe_cast(Probe *probe, Value *x, DType type);
Value *probe_constant(Probe *probe, const Tensor *tensor);
/* INT64, from the extents of `items`. */
Value *probe_list(Probe *probe, Shape items);
void probe_output(Probe *probe, Value *x);

/* At most about `most` of x's elements, evenly spread, as an FP32 vector. */
Value *probe_thinned(Probe *probe, Value *x, int64_t most);
enum { ENOUGH_FOR_A_HISTOGRAM = 1 << 20 };
/* Gives a branch or a body one more output, in FP32. The second then gives its node the output that goes with it. */
void probe_graph_output(Probe *probe, Graph *branch, Value *x);
Value *probe_owner_output(Probe *probe, Node *owner, const Graph *inner);
/* Of an FP32 tensor. */
Value *probe_is_finite(Probe *probe, Value *x);
Value *probe_finite_or(Probe *probe, Value *x, float otherwise);
/* The largest finite magnitude, in FP32. */
Value *probe_largest(Probe *probe, Value *x);
/* The same for each float in the branches or the body of `owner`, at any depth and over all turns, as one vector
 * beside `owner`. Those values are added to `measured`, in its order. It has zeros for what did not run, and is null
 * if there are none. */
Value *probe_largest_within(Probe *probe, Node *owner, Values *measured);
/* The main graph's inputs and results of FP32, FP16 or BF16, in order. */
Values probe_floats(const Probe *probe);
Table probe_floats_by_name(const Probe *probe);

Status probe_start(Arena *arena, const Probe *probe, const Samples *samples, const EngineOptions *options,
                   Runner *runner, Error *err);
/* Calls `observe` with the outputs for each sample. */
typedef Status Observer(void *state, const NamedTensors *outputs, Error *err);
Status probe_run(Probe *probe, const Samples *samples, const EngineOptions *options, const char *task,
                 Observer *observe, void *state, Error *err);
