/* What the CUDA back end shares: the device that cuda.c opens, and the parts of its interface. */
#pragma once

#include "cuda/device/compiler.h"
#include "cuda/device/constants.h"
#include "cuda/device/driver.h"
#include "cuda/emit/draft.h"
#include "plan/backend.h"

struct Device {
    Arena *arena;
    DeviceOptions options;
    const char *description;
    Driver driver; /* without a context, if the device only compiles */
    Selector selector;
    Compiler compiler;
    Sharing sharing;
    ConstantStore constants;
    pthread_mutex_t code_lock; /* around compiling and loading, which also use `arena` */
    bool has_loaded_code;
    _Atomic bool has_warned_of_fp8;
};

struct Queue {
    Arena *arena;
    const Driver *driver;
    Handle stream, own_stream; /* the first may be the caller's */
    Handle handover;           /* an event, to order one after the other */
    bool is_behind;            /* `stream` has yet to be told to wait for it */
    VEC(Handle) events;
    int marks;
};

/* ---- queue.c ---- */

Status cuda_create_queue(Arena *arena, Device *device, Queue **created, Error *err);
/* Before anything is put on the queue's stream. */
Status enter_queue(Queue *queue, Error *err);
Status cuda_borrow_stream(Queue *queue, void *stream, Error *err);
Status cuda_return_stream(Queue *queue, Error *err);
Transfer cuda_copy, cuda_upload, cuda_download;
Status cuda_finish(Queue *queue, Error *err);
Status cuda_mark(Queue *queue, Error *err);
Status cuda_take_marks(Queue *queue, double *milliseconds, Error *err);

/* ---- code.c ---- */

const Tactic *cuda_settle(void *device, const Problem *problem, const Tactics *ranked);
uint64_t cuda_identify(Arena *arena, const Device *device, const Plan *plan);
json_t *cuda_describe_launch(Arena *arena, const Device *device, const Plan *plan, const Kernel *kernel);
bool cuda_survey(Device *device, const Plan *plan, Keeping keeping);
bool cuda_has_kept_code(Arena *scratch, Device *device, const Plan *plan);
/* Both with its tactic. The sketch has its key. */
Draft sketch_chosen(Arena *arena, Device *device, const Plan *plan, const Kernel *kernel);
const char *chosen_text(Arena *arena, Device *device, const Plan *plan, const Kernel *kernel);
/* Whether its code is that of an earlier kernel, and its arguments are too, but for addresses. */
bool repeats_twin(const Kernel *kernel);
bool uses_dependent_launch(const Device *device);

/* ---- modules.c. Both need the code lock. ---- */

Status load_kept_code(Device *device, Error *err);
/* Sets the binary's `function`. */
Status load_function(Device *device, Binary *binary, int shared_bytes, Error *err);

/* ---- executable.c ---- */

void cuda_adopt(Executable *executable, const Executable *from, int kernel);
Status cuda_prepare(Arena *arena, Device *device, const Plan *plan, Executable **prepared, Error *err);
Status cuda_reshape(Queue *queue, Executable *executable, const Changes *changes, Error *err);

/* ---- launching.c ---- */

Status cuda_anticipate(Queue *queue, Executable *executable, Error *err);
Status cuda_run(Queue *queue, Executable *executable, const Bindings *bindings, Launch launch, Error *err);
Status cuda_profile(Queue *queue, Executable *executable, const Bindings *bindings, double *milliseconds, Error *err);
