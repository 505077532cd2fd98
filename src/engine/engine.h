/* An engine is a model on a device; a context runs it. Any number of threads may share an engine, each with a context
 * of its own, made in an arena of its own. Contexts must go before their engine. Like any allocation, these may raise.
 */
#pragma once

#include "graph/graph.h"
#include "plan/backend.h"

typedef struct Engine Engine;
typedef struct Context Context;

/* Each has one shape for each of the model's inputs. All three are null if no range is declared. */
typedef struct ShapeRange {
    const Shape *min, *opt, *max;
} ShapeRange;

typedef struct EngineOptions {
    const Backend *backend;
    DeviceOptions device; /* with a `target`, the engine can be compiled and outlined, but not run */
    ShapeRange shapes;    /* copied; they must fit the model's declared shapes (see model_fit_shapes) */
    /* Tensors of the main graph, by name, that follow the model's outputs as further ones. */
    const char *const *taps;
    int tap_count;
    bool warns_outside_range;
    int64_t seed; /* of the random numbers */
} EngineOptions;

/* Where the range departs from a fixed extent of an input, frees that extent, and mends the constants in which the
 * export repeated it, or fails naming the node that prevents it. Call it on a model just read, before anything else
 * is made from it. It changes nothing if the range fits already. */
Status model_fit_shapes(Model *model, const ShapeRange *range, Error *err);

/* Checks that kiln has every operator and that each has its inputs, and infers the types. Do this first. */
Status model_check(Model *model, Error *err);

/* Opens the device, and plans nothing yet. It works on a clone, so `model`, of any opset, is not
 * changed, but it must outlive the engine. */
Status engine_create(Arena *arena, const Model *model, const EngineOptions *options, Engine **created, Error *err);

/* The clone: at the newest opset, typed, with the taps as its last outputs. Values keep their ids and names. */
const Model *engine_model(const Engine *engine);
const EngineOptions *engine_options(const Engine *engine);
Device *engine_device(const Engine *engine);
Selector *engine_selector(const Engine *engine);

/* Compiles the best kernels for the optimal shapes, the ends of the range, and some between. Any others are compiled
 * when they are first run. No context may be running meanwhile. */
Status engine_compile(Engine *engine, Error *err);
/* Finds the classes of the range: sets of shapes that share a plan. It takes as long as planning a few dozen shapes,
 * and makes each new one cheap. No context may be running meanwhile. */
Status engine_learn_range(Engine *engine, Error *err);
/* After that: loads the imported kernels, and packs the weights for them, so that no shape of the range waits for
 * either. They last as long as the arena, which must go before the engine. What fails is left for a run to report. */
void engine_preload(Arena *arena, Engine *engine);
/* After engine_compile: compiles what the other shapes of the range lack, so that they run with no compiler. */
Status engine_cover_range(Engine *engine, Error *err);
/* The compiled kernels; empty if the back end has none. Import them before anything is compiled or run. */
Bytes engine_export_cache(Arena *arena, Engine *engine);
void engine_import_cache(Engine *engine, Bytes cache);

/* ---- What would happen for given input shapes, found without running anything ---- */

typedef struct Outline {
    VEC(const Plan *) plans; /* in order; one for most models, and none if nothing needs computing */
    const Shape **shapes;    /* by Value.id; null for a value that was not reached, or that follows a guess */
    /* Data decides some shape or branch. From there on the plans are for a guess, and may stop short. */
    bool depends_on_data;
} Outline;

Status engine_outline(Arena *arena, Engine *engine, const Shape *input_shapes, Outline *outline, Error *err);
/* Whether the model takes those shapes. It plans nothing. */
bool engine_accepts(Arena *arena, Engine *engine, const Shape *input_shapes);
/* At the optimal shapes, as engine_compile plans them. */
Status engine_typical_outline(Arena *arena, Engine *engine, Outline *outline, Error *err);

/* In bytes. The weights are counted before they are padded for a kernel. */
typedef struct Memory {
    int64_t weights, ports, workspace;
} Memory;

Memory outline_memory(const Outline *outline);

/* Equal for two outlines only if the same work would run in the same way. */
uint64_t outline_id(Arena *arena, const Engine *engine, const Outline *outline);

/* ---- Running. Tensors are in the order of engine_model's inputs and outputs. ---- */

Status context_create(Arena *arena, Engine *engine, Context **created, Error *err);

/* Goes with the next inputs only, and must last as they do. It has a tensor for each of the model's optional inputs,
 * which has no type where the default is to stay. Null keeps them all. */
void context_give_optional_inputs(Context *context, const Tensor *inputs);

/* Host tensors in, and host tensors out, which are made in `arena`. */
Status context_run(Arena *arena, Context *context, const Tensor *inputs, Tensor *outputs, Error *err);
/* An engine numbers the runs of all its contexts, and each number draws other random numbers. This sets the number of
 * the context's next run, so that two engines can draw the same. */
void context_replay(Context *context, int run);

/* Waits for all that is queued. Like anything that waits, it fails if that work met an index out of range. */
Status context_wait(Context *context, Error *err);
/* For inputs that kiln invented, and for timing: an index out of range is clamped, and is no error. */
void context_ignore_bad_indices(Context *context, bool ignores);

/* The same as context_run in steps, for timing. Inputs are checked and queued for upload; their memory must stay as it
 * is until the last launch that uses them has finished. They may be launched any number of times. */
Status context_set_inputs(Context *context, const Tensor *inputs, Error *err);
/* Plans if it must, and queues the work. It waits only where data decides a shape or a branch. */
Status context_launch(Context *context, Launch launch, Error *err);
/* After a launch, and until the next: an output whose `data` is a device address, for the back end's `download`. */
Tensor context_output(const Context *context, int index);
/* For the back end's `download`, `mark`, `take_marks` and `finish`. */
Queue *context_queue(const Context *context);

/* A launch that times each kernel, and calls `visit` after each plan that it runs; in a loop, on every turn.
 * A plan keeps its address from launch to launch on the same inputs. */
typedef void ProfileVisitor(void *state, const Plan *plan, const double *milliseconds);
Status context_profile(Context *context, ProfileVisitor *visit, void *state, Error *err);

/* A run in the caller's memory, as kiln_call describes it. */
typedef struct Call {
    const Tensor *inputs;
    void *(*place_output)(void *state, int index, const Tensor *output);
    ProfileVisitor *profile; /* may be null */
    void *state;
    void *stream; /* null for the context's own */
    Launch launch;
    bool is_in_host_memory;
} Call;

Status context_enqueue(Context *context, const Call *call, Error *err);
/* Staging memory that goes with the context. */
Status context_pin(Context *context, size_t bytes, void **address, Error *err);

/* ---- State, numbered as engine_model's pairs. It keeps its places among a run's inputs and outputs. Such an input has
 * no type, or else is a host tensor that replaces the state first, and is not held to its capacity. Such an output is
 * not given. context_run and context_enqueue move the state on, and context_launch does not. These wait first. ---- */

Status context_set_state(Context *context, int index, const Tensor *value, Error *err);
/* One that is not set reads as a run on `inputs`, which may be null, would start it. */
Status context_read_state(Arena *arena, Context *context, int index, const Tensor *inputs, Tensor *value, Error *err);
/* As context_run, but it gives no outputs, and leaves the state as it was. */
Status context_rehearse(Arena *arena, Context *context, const Tensor *inputs, Error *err);
Status context_reset_state(Context *context, Error *err);
/* Cuts back every state that grows, or none. */
Status context_truncate_state(Context *context, int64_t length, Error *err);
