/* Running an executable: kernel by kernel, or as one CUDA graph whose nodes follow its tasks. */
#include <math.h>
#include <string.h>

#include "cuda/device/executable.h"

enum { MOST_RUNS_AHEAD = 8 };
static const double QUEUING_MILLISECONDS = 0.02; /* of one kernel and its mark, at most */

/* ---- Binding ---- */

static Status encode_tiles(const Driver *driver, const TileSource *tiles, char *address, TensorMap *map, Error *err)
{
    enum { UINT8 = 0, UINT16 = 1, UINT64 = 4, TF32 = 11, PROMOTE_128 = 2, LAST_FAULTY_DRIVER = 13010 };
    const int size = dtype_size(tiles->type), type = (const int[]){[1] = UINT8, UINT16, [4] = TF32, [8] = UINT64}[size];
    const int swizzle = tiles->is_unswizzled ? 0 : __builtin_ctz(tiles->box_bytes / 16);
    const int rank = tiles->extents[4] ? 5 : 4;
    const Window *x = &tiles->windows[0], *y = &tiles->windows[1], *z = &tiles->windows[2];
    const uint32_t box[] = {tiles->box_bytes / size, tiles->box_rows, max_i64(tiles->box_layers, 1),
                            max_i64(tiles->box_images, 1), 1};
    const uint32_t steps[] = {1, max_i64(x->stride, 1), max_i64(y->stride, 1), max_i64(z->stride, 1), 1};
    const int lower[] = {x->lower, y->lower, z->lower}, upper[] = {x->upper, y->upper, z->upper};
    const int result = x->taps ? driver->encode_windows(map, type, rank, address, tiles->extents, tiles->pitches, lower,
                                                        upper, box[0], box[1], steps, 0, swizzle, PROMOTE_128, 0)
                               : driver->encode_map(map, type, rank, address, tiles->extents, tiles->pitches, box,
                                                    steps, 0, swizzle, PROMOTE_128, 0);
    TRY(driver_check(driver, result, "describe a tensor", err));
    /* These drivers set a bit that makes the copy engine fault near a tensor under 128 KiB. */
    uint64_t span = tiles->extents[0] * size;
    for (int i = 0; i < rank - 1; i++)
        span += (tiles->extents[i + 1] - 1) * tiles->pitches[i];
    int version = 0;
    if (span < 128 << 10 && !driver->version(&version) && version <= LAST_FAULTY_DRIVER)
        map->opaque[1] &= ~(UINT64_C(1) << 21);
    return KILN_OK;
}

static Status bind_task(const Executable *executable, Task *task, Error *err)
{
    if (task->is_bound)
        return KILN_OK;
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
    task->is_bound = true;
    return KILN_OK;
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

/* Says whether a graph would serve: the addresses are those of last time, or only ports that may move have moved. */
static bool take_addresses(Executable *executable, const Bindings *bindings)
{
    const Plan *plan = executable->plan;
    bool has_any_moved = false, is_same = executable->has_run;
    for (int i = 0; i < plan->buffers.count; i++) {
        const Buffer *buffer = &plan->buffers.items[i];
        char *address = buffer->constant ? executable->addresses[i] : bound_address(bindings, buffer);
        has_any_moved |= executable->has_moved[i] = executable->addresses[i] != address;
        is_same &= !executable->has_moved[i] || (bindings->have_moving_ports && buffer->kind != BUFFER_WORKSPACE);
        executable->addresses[i] = address;
    }
    executable->has_run = true;
    if (!has_any_moved)
        return is_same;
    for (Task *task = executable->tasks; task < executable->tasks + plan->kernels.count; task++)
        if ((task->is_bound || task->is_in_graph) && reads_what_moved(executable, task))
            task->is_bound = task->is_in_graph = false;
    return is_same;
}

/* ---- Launching ---- */

static Status check_grid(const Draft *draft, Error *err)
{
    if (draft->blocks <= INT32_MAX)
        return KILN_OK;
    return fail(err, KILN_UNSUPPORTED, "a kernel over %s is too large for one launch",
                shape_text(&draft->kernel->space).chars);
}

static Status launch_task(const Queue *queue, const Task *task, bool overlaps, Error *err)
{
    const Draft *draft = &task->draft;
    TRY(check_grid(draft, err));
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

/* Each is written and bound only now, while the GPU runs those before it. */
static Status launch_each(const Queue *queue, Executable *executable, bool notes_nodes, Error *err)
{
    const bool overlaps = uses_dependent_launch(executable->device);
    for (int i = 0; i < executable->plan->kernels.count; i++) {
        Task *task = &executable->tasks[i];
        if (task->is_stale)
            TRY(refresh_tasks(executable, i, i + 1, err));
        TRY(bind_task(executable, task, err));
        TRY(launch_task(queue, task, overlaps && i > 0 && !task->draft.starts_late, err));
        if (notes_nodes) {
            executable->nodes[i] = (GraphNode){last_node(queue), task->binary, task->draft.starts_late};
            task->is_in_graph = true;
        }
    }
    return KILN_OK;
}

/* ---- Graphs ---- */

/* On the queue's own stream, since CUDA's default one cannot be captured. */
static Status capture(Queue queue, Executable *executable, Error *err)
{
    const Driver *driver = queue.driver;
    Handle graph = NULL;
    queue.stream = queue.own_stream;
    arena_destroy(executable->graph_arena);
    executable->graph_arena = NULL;
    Arena *arena = arena_create(executable->arena);
    TRY(driver_check(driver, driver->capture_begin(queue.stream, CUDA_CAPTURE_RELAXED), "capture a graph", err));
    Status status = launch_each(&queue, executable, true, err);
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

static bool nodes_can_follow(const Executable *executable)
{
    for (int i = 0; i < executable->plan->kernels.count; i++) {
        const Task *task = &executable->tasks[i];
        const GraphNode *node = &executable->nodes[i];
        if (!task->is_in_graph &&
            (!node->handle || node->binary != task->binary || node->starts_late != task->draft.starts_late))
            return false;
    }
    return true;
}

/* Changing a node costs far less than a new graph, and leaves launches that are queued as they were. */
static Status update_graph(const Queue *queue, Executable *executable, Error *err)
{
    TRY(refresh_tasks(executable, 0, executable->plan->kernels.count, err));
    if (!executable->graph_arena || !nodes_can_follow(executable))
        return capture(*queue, executable, err);
    for (int i = 0; i < executable->plan->kernels.count; i++) {
        Task *task = &executable->tasks[i];
        if (task->is_in_graph)
            continue;
        const Draft *draft = &task->draft;
        TRY(check_grid(draft, err));
        TRY(bind_task(executable, task, err));
        const KernelNode node = {task->binary->function,
                                 {draft->blocks, 1, 1},
                                 {draft->threads, 1, 1},
                                 draft->shared_bytes,
                                 (void *[]){task->arguments}};
        if (queue->driver->graph_change_kernel(executable->graph, executable->nodes[i].handle, &node))
            return capture(*queue, executable, err);
        task->is_in_graph = true;
    }
    return KILN_OK;
}

/* On an H200, changing a node cost about as much as three launches. Launches also let the GPU start at once. */
static bool is_too_new_for_its_graph(const Executable *executable)
{
    return 4 * executable->reshaped > executable->plan->kernels.count;
}

Status cuda_anticipate(Queue *queue, Executable *executable, Error *err)
{
    driver_enter(&executable->device->driver);
    if (!executable->has_run || executable->last_launch != LAUNCH_GRAPH || is_too_new_for_its_graph(executable))
        return refresh_tasks(executable, 0, executable->plan->kernels.count, err);
    return update_graph(queue, executable, err);
}

/* A graph pays only if it is used again, so it is captured when the same addresses come a second time. */
Status cuda_run(Queue *queue, Executable *executable, const Bindings *bindings, Launch launch, Error *err)
{
    TRY(enter_queue(queue, err));
    const bool is_same = take_addresses(executable, bindings);
    const bool is_too_new = is_too_new_for_its_graph(executable);
    executable->reshaped = 0;
    executable->last_launch = launch;
    if (launch == LAUNCH_EACH_KERNEL || !is_same || is_too_new)
        return launch_each(queue, executable, false, err);
    TRY(update_graph(queue, executable, err));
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
