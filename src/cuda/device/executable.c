/* A plan on the GPU: its kernels compiled, its constants uploaded, and its launches captured in one CUDA graph. */
#include <math.h>
#include <string.h>

#include "cuda/device/device.h"
#include "cuda/emit/operands.h"
#include "cuda/emit/text.h"
#include "plan/twins.h"
#include "primitives/evaluate.h"

enum { MOST_RUNS_AHEAD = 8 };
static const double QUEUING_MILLISECONDS = 0.02; /* of one kernel and its mark, at most */

typedef struct Task {
    Draft draft;
    const char *text;
    Binary *binary;
    char *arguments, *packed_weights;
    Handle node; /* in the graph, if that can be changed */
} Task;

struct Executable {
    Arena *arena;
    Device *device;
    const Plan *plan;
    Task *tasks;
    char **addresses; /* by buffer, as the arguments have them */
    bool *has_moved;  /* by buffer */
    bool is_bound;
    Arena *graph_arena;
    Handle graph;
    double *marks;
};

/* ---- Code ---- */

static void copy_task(Arena *arena, const Task *twin, const Kernel *kernel, Task *task)
{
    *task = *twin;
    Draft *draft = &task->draft;
    draft->kernel = kernel;
    draft->references.items = arena_copy(arena, draft->references.items, draft->references.count * sizeof(Reference));
    for (int i = 0; i < draft->references.count; i++) {
        Reference *reference = &draft->references.items[i];
        if (reference->buffer != PACKED_WEIGHTS)
            reference->buffer = twin_buffer(kernel, reference->buffer);
    }
}

static void draft_task(Executable *executable, int number)
{
    Arena *arena = executable->arena;
    const Kernel *kernel = &executable->plan->kernels.items[number];
    Task *task = &executable->tasks[number];
    const Task *twin = task - kernel->twin_distance;
    /* A family may write a changed copy of the kernel, and weights would have to be packed for that. */
    if (repeats_twin(kernel) && (!twin->draft.packing || twin->draft.kernel == first_twin(kernel))) {
        copy_task(arena, twin, kernel, task);
    } else {
        task->draft = draft_chosen(arena, executable->device, executable->plan, kernel);
        task->text = draft_text(&task->draft);
        task->binary = compiler_find(&executable->device->compiler, task->text);
    }
    task->arguments = memcpy(arena_alloc(arena, max_i64(256, (int64_t)task->draft.arguments.length + 64), 1),
                             task->draft.arguments.chars, task->draft.arguments.length);
}

static Status load_code(void *state, Error *err)
{
    const Executable *executable = state;
    Device *device = executable->device;
    const int count = executable->plan->kernels.count;
    for (int i = 0; i < count; i++)
        executable->tasks[i].binary = compiler_request(&device->compiler, executable->tasks[i].text);
    TRY(compiler_run(&device->compiler, err));
    if (!device->has_loaded_code)
        TRY(load_kept_code(device, err));
    device->has_loaded_code = true;
    for (int i = 0; i < count; i++)
        TRY(load_function(device, executable->tasks[i].binary, executable->tasks[i].draft.shared_bytes, err));
    return KILN_OK;
}

static bool has_all_code(const Executable *executable)
{
    for (const Task *task = executable->tasks; task < executable->tasks + executable->plan->kernels.count; task++)
        if (!task->binary || !task->binary->function)
            return false;
    return true;
}

/* ---- Constants ---- */

/* With a draft it is that kernel's packed weights, and otherwise the buffer as it is. */
static Status upload_constant(Arena *holder, Device *device, const Plan *plan, int buffer, const Draft *packer,
                              char **address, Error *err)
{
    const Prim *constant = plan->buffers.items[buffer].constant;
    Shared *shared = share(holder, &device->sharing, packer ? packed_key(packer) : constant->fingerprint);
    Arena *scratch = begin_filling(holder, shared);
    if (scratch) {
        const Tensor value = packer ? pack_weights(scratch, packer) : constant_evaluate(scratch, constant);
        void *room;
        TRY(constant_store_upload(shared->arena, &device->constants, value.data, tensor_bytes(&value), &room, err));
        shared->contents = room;
        tensor_drop_pages(&value);
        arena_destroy(scratch);
    }
    *address = shared->contents;
    return KILN_OK;
}

static Status upload_constants(Arena *arena, Device *device, Executable *executable, Task *task, Error *err)
{
    const Plan *plan = executable->plan;
    const Kernel *kernel = task->draft.kernel;
    for (int i = 0; i < task->draft.references.count; i++) {
        const int buffer = task->draft.references.items[i].buffer;
        if (buffer == PACKED_WEIGHTS)
            TRY(upload_constant(arena, device, plan, kernel->operands[1].buffer, &task->draft, &task->packed_weights,
                                err));
        else if (plan->buffers.items[buffer].constant && !executable->addresses[buffer])
            TRY(upload_constant(arena, device, plan, buffer, NULL, &executable->addresses[buffer], err));
    }
    return KILN_OK;
}

Status cuda_prepare(Arena *arena, Device *device, const Plan *plan, Executable **prepared, Error *err)
{
    Executable *executable = *prepared = NEW(arena, Executable);
    *executable = (Executable){arena,
                               device,
                               plan,
                               NEW_ARRAY(arena, Task, plan->kernels.count),
                               NEW_ARRAY(arena, char *, plan->buffers.count),
                               NEW_ARRAY(arena, bool, plan->buffers.count),
                               .marks = NEW_ARRAY(arena, double, plan->kernels.count + 1)};
    for (int i = 0; i < plan->kernels.count; i++)
        draft_task(executable, i);
    if (!device->driver.context)
        return fail(err, KILN_BAD_USAGE, "kernels for a --target can be compiled, but not run");
    driver_enter(&device->driver);
    if (!has_all_code(executable))
        TRY(guarded_under(&device->code_lock, load_code, executable, err));
    for (Task *task = executable->tasks; task < executable->tasks + plan->kernels.count; task++)
        TRY(upload_constants(arena, device, executable, task, err));
    return KILN_OK;
}

/* ---- Binding ---- */

static Status encode_tiles(const Driver *driver, const TileSource *tiles, char *address, TensorMap *map, Error *err)
{
    enum { BYTES = 0, PAIRS = 1, TF32 = 11, PROMOTE_128 = 2, LAST_FAULTY_DRIVER = 13010 };
    const int size = dtype_size(tiles->type), type = size == 1 ? BYTES : size == 2 ? PAIRS : TF32;
    const int swizzle = tiles->is_unswizzled ? 0 : __builtin_ctz(tiles->box_bytes / 16);
    const Window *x = &tiles->windows[0], *y = &tiles->windows[1];
    const uint32_t box[] = {tiles->box_bytes / size, tiles->box_rows, max_i64(tiles->box_layers, 1), 1};
    const uint32_t steps[] = {1, max_i64(x->stride, 1), max_i64(y->stride, 1), 1};
    const int lower[] = {x->lower, y->lower}, upper[] = {x->upper, y->upper};
    const int result = x->taps
                           ? driver->encode_windows(map, type, COUNT_OF(box), address, tiles->extents, tiles->pitches,
                                                    lower, upper, box[0], box[1], steps, 0, swizzle, PROMOTE_128, 0)
                           : driver->encode_map(map, type, COUNT_OF(box), address, tiles->extents, tiles->pitches, box,
                                                steps, 0, swizzle, PROMOTE_128, 0);
    TRY(driver_check(driver, result, "describe a tensor", err));
    /* These drivers set a bit that makes the copy engine fault near a tensor under 128 KiB. */
    uint64_t span = tiles->extents[0] * size;
    for (int i = 0; i < COUNT_OF(tiles->pitches); i++)
        span += (tiles->extents[i + 1] - 1) * tiles->pitches[i];
    int version = 0;
    if (span < 128 << 10 && !driver->version(&version) && version <= LAST_FAULTY_DRIVER)
        map->opaque[1] &= ~(UINT64_C(1) << 21);
    return KILN_OK;
}

static Status bind_task(const Executable *executable, const Task *task, Error *err)
{
    for (const Reference *reference = task->draft.references.items;
         reference < task->draft.references.items + task->draft.references.count; reference++) {
        char *address =
            (reference->buffer == PACKED_WEIGHTS ? task->packed_weights : executable->addresses[reference->buffer]) +
            reference->byte_offset;
        if (reference->tiles)
            TRY(encode_tiles(&executable->device->driver, reference->tiles, address,
                             (TensorMap *)(task->arguments + reference->at), err));
        else
            memcpy(task->arguments + reference->at, &address, sizeof address);
    }
    return KILN_OK;
}

static void drop_graph(Executable *executable)
{
    arena_destroy(executable->graph_arena);
    executable->graph_arena = NULL;
}

void cuda_adopt(Executable *executable, const Executable *from, int kernel)
{
    executable->tasks[kernel] = from->tasks[kernel];
    drop_graph(executable);
}

static bool reads_what_moved(const Executable *executable, const Task *task)
{
    for (int i = 0; i < task->draft.references.count; i++) {
        const int buffer = task->draft.references.items[i].buffer;
        if (buffer != PACKED_WEIGHTS && executable->has_moved[buffer])
            return true;
    }
    return false;
}

/* Few kernels touch a model's inputs and outputs, so changing those in the graph costs far less than a new graph. */
static Status follow_ports(Executable *executable, Error *err)
{
    for (const Task *task = executable->tasks; task < executable->tasks + executable->plan->kernels.count; task++) {
        if (!reads_what_moved(executable, task))
            continue;
        TRY(bind_task(executable, task, err));
        const Draft *draft = &task->draft;
        const KernelNode node = {task->binary->function,
                                 {draft->blocks, 1, 1},
                                 {draft->threads, 1, 1},
                                 draft->shared_bytes,
                                 (void *[]){task->arguments}};
        if (executable->graph_arena &&
            (!task->node || executable->device->driver.graph_change_kernel(executable->graph, task->node, &node)))
            drop_graph(executable);
    }
    return KILN_OK;
}

/* Says whether a graph would serve: the addresses are those of last time, or only ports that may move have moved. */
static Status bind(Executable *executable, const Bindings *bindings, bool *is_same, Error *err)
{
    const Plan *plan = executable->plan;
    bool has_any_moved = false;
    *is_same = executable->is_bound;
    executable->is_bound = false;
    for (int i = 0; i < plan->buffers.count; i++) {
        const Buffer *buffer = &plan->buffers.items[i];
        char *address = buffer->constant ? executable->addresses[i] : bound_address(bindings, buffer);
        has_any_moved |= executable->has_moved[i] = executable->addresses[i] != address;
        *is_same &= !executable->has_moved[i] || (bindings->have_moving_ports && buffer->kind != BUFFER_WORKSPACE);
        executable->addresses[i] = address;
    }
    if (!*is_same) {
        drop_graph(executable);
        for (int i = 0; i < plan->kernels.count; i++)
            TRY(bind_task(executable, &executable->tasks[i], err));
    } else if (has_any_moved) {
        TRY(follow_ports(executable, err));
    }
    executable->is_bound = true;
    return KILN_OK;
}

/* ---- Launching ---- */

static Status launch_task(const Queue *queue, const Task *task, bool overlaps, Error *err)
{
    const Draft *draft = &task->draft;
    if (draft->blocks > INT32_MAX)
        return fail(err, KILN_UNSUPPORTED, "a kernel over %s is too large for one launch",
                    shape_text(&draft->kernel->space).chars);
    const LaunchConfig config = {{draft->blocks, 1, 1},
                                 {draft->threads, 1, 1},
                                 draft->shared_bytes,
                                 queue->stream,
                                 &(LaunchAttribute){CUDA_DEPENDENT_LAUNCH, {1}},
                                 overlaps};
    return driver_check(queue->driver,
                        queue->driver->launch(&config, task->binary->function, (void *[]){task->arguments}, NULL),
                        "launch a kernel", err);
}

/* While a stream is captured, what comes next depends on the last launch alone. */
static Handle last_node(const Queue *queue)
{
    const Handle *nodes = NULL;
    size_t count = 0;
    return !queue->driver->capture_state(queue->stream, &(int){0}, NULL, NULL, &nodes, &count) && count == 1 ? *nodes
                                                                                                             : NULL;
}

static Status launch_each(const Queue *queue, const Executable *executable, bool notes_nodes, Error *err)
{
    const bool overlaps = uses_dependent_launch(executable->device);
    for (int i = 0; i < executable->plan->kernels.count; i++) {
        Task *task = &executable->tasks[i];
        TRY(launch_task(queue, task, overlaps && i > 0 && !task->draft.starts_late, err));
        if (notes_nodes)
            task->node = last_node(queue);
    }
    return KILN_OK;
}

/* On the queue's own stream, since CUDA's default one cannot be captured. */
static Status capture(Queue queue, Executable *executable, bool will_change, Error *err)
{
    const Driver *driver = queue.driver;
    Handle graph = NULL;
    queue.stream = queue.own_stream;
    for (int i = 0; i < executable->plan->kernels.count; i++)
        executable->tasks[i].node = NULL;
    Arena *arena = arena_create(executable->arena);
    TRY(driver_check(driver, driver->capture_begin(queue.stream, CUDA_CAPTURE_RELAXED), "capture a graph", err));
    Status status = launch_each(&queue, executable, will_change, err);
    int result = driver->capture_end(queue.stream, &graph);
    if (graph)
        driver_own(arena, driver, driver->graph_destroy, graph);
    if (!result && status == KILN_OK)
        result = driver->graph_instantiate(&executable->graph, graph, 0);
    status = status == KILN_OK ? driver_check(driver, result, "capture a graph", err) : status;
    if (status != KILN_OK) {
        arena_destroy(arena);
        return status;
    }
    driver_own(arena, driver, driver->instance_destroy, executable->graph);
    executable->graph_arena = arena;
    return KILN_OK;
}

/* A graph pays only if it is used again, so it is captured when the same addresses come a second time. */
Status cuda_run(Queue *queue, Executable *executable, const Bindings *bindings, Launch launch, Error *err)
{
    bool is_same;
    TRY(enter_queue(queue, err));
    TRY(bind(executable, bindings, &is_same, err));
    if (launch == LAUNCH_EACH_KERNEL || !is_same)
        return launch_each(queue, executable, false, err);
    if (!executable->graph_arena)
        TRY(capture(*queue, executable, bindings->have_moving_ports, err));
    return driver_check(queue->driver, queue->driver->graph_launch(executable->graph, queue->stream), "launch a graph",
                        err);
}

Status cuda_profile(Queue *queue, Executable *executable, const Bindings *bindings, double *milliseconds, Error *err)
{
    /* Whole runs first keep the GPU busy, and at its usual clock, while the timed one is queued. */
    const double busy = executable->marks[executable->plan->kernels.count];
    const double queuing = executable->plan->kernels.count * QUEUING_MILLISECONDS;
    const int runs_ahead = busy * MOST_RUNS_AHEAD > queuing ? (int)ceil(queuing / busy) : MOST_RUNS_AHEAD;
    for (int i = 0; i < runs_ahead; i++)
        TRY(cuda_run(queue, executable, bindings, LAUNCH_GRAPH, err));
    TRY(cuda_mark(queue, err));
    for (int i = 0; i < executable->plan->kernels.count; i++) {
        TRY(launch_task(queue, &executable->tasks[i], false, err));
        TRY(cuda_mark(queue, err));
    }
    TRY(cuda_take_marks(queue, executable->marks, err));
    for (int i = 0; i < executable->plan->kernels.count; i++)
        milliseconds[i] = executable->marks[i + 1] - executable->marks[i];
    return KILN_OK;
}
