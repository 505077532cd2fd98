#include "cuda/device/executable.h"

#include <string.h>

#include "cuda/emit/operands.h"
#include "plan/twins.h"
#include "primitives/evaluate.h"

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

static void draft_task(Arena *arena, Executable *executable, int number)
{
    const Kernel *kernel = &executable->plan->kernels.items[number];
    Task *task = &executable->tasks[number];
    const Task *twin = task - kernel->twin_distance;
    /* A family may write a changed copy of the kernel, and weights would have to be packed for that. */
    if (repeats_twin(kernel) && (!twin->draft.packing || twin->draft.kernel == first_twin(kernel))) {
        copy_task(arena, twin, kernel, task);
    } else {
        task->draft = sketch_chosen(arena, executable->device, executable->plan, kernel);
        task->binary = compiler_find(&executable->device->compiler, task->draft.text_key);
        const bool is_loaded = task->binary && task->binary->function;
        task->text = is_loaded ? NULL : chosen_text(arena, executable->device, executable->plan, kernel);
    }
    task->arguments = memcpy(arena_alloc(arena, max_i64(256, (int64_t)task->draft.arguments.length + 64), 1),
                             task->draft.arguments.chars, task->draft.arguments.length);
    task->is_stale = true;
    task->is_bound = task->is_in_graph = false;
}

static Status load_code(void *state, Error *err)
{
    const Executable *executable = state;
    Device *device = executable->device;
    const int count = executable->plan->kernels.count;
    for (int i = 0; i < count; i++)
        if (executable->tasks[i].text)
            executable->tasks[i].binary = compiler_request(&device->compiler, executable->tasks[i].text);
    TRY(compiler_run(&device->compiler, err));
    if (!device->has_loaded_code)
        TRY(load_kept_code(device, err));
    device->has_loaded_code = true;
    for (int i = 0; i < count; i++) {
        const Draft *draft = &executable->tasks[i].draft;
        const int most_bytes =
            draft->varies_shared_bytes ? device->selector.hardware.shared_bytes : draft->shared_bytes;
        TRY(load_function(device, executable->tasks[i].binary, most_bytes, err));
    }
    return KILN_OK;
}

/* Says whether they all have their code. */
static bool draft_stale_tasks(Executable *executable, int first, int end)
{
    const Changes *changes = &executable->changes;
    bool has_all_code = true;
    for (int i = first; i < end; i++) {
        const Task *task = &executable->tasks[i];
        if (!task->is_stale)
            continue;
        if (changes->choose)
            changes->choose(changes->state, i);
        draft_task(executable->redrafts ? executable->redrafts : executable->arena, executable, i);
        has_all_code &= task->binary && task->binary->function;
    }
    return has_all_code;
}

/* ---- Constants ---- */

typedef struct Upload {
    Arena *scratch;
    Device *device;
    const Prim *constant;
    const Draft *packer; /* null for the constant as it is */
    Shared *shared;
} Upload;

static Status fill_constant(void *state, Error *err)
{
    const Upload *job = state;
    if (!begin_filling(job->scratch, job->shared))
        return KILN_OK;
    const Tensor value =
        job->packer ? pack_weights(job->scratch, job->packer) : constant_evaluate(job->scratch, job->constant);
    void *room;
    TRY(constant_store_upload(job->shared->arena, &job->device->constants, value.data, tensor_bytes(&value), &room,
                              err));
    job->shared->contents = room;
    tensor_drop_pages(&value);
    return KILN_OK;
}

/* However it ends, no other thread is left waiting for that constant. */
static Status upload_constant(Arena *holder, Device *device, const Prim *constant, const Draft *packer, uint64_t key,
                              char **address, Error *err)
{
    Shared *shared = share(holder, &device->sharing, key);
    if (!shared->contents) {
        Upload job = {arena_create(holder), device, constant, packer, shared};
        const Status status = guarded(fill_constant, &job, err);
        arena_destroy(job.scratch);
        TRY(status);
    }
    *address = shared->contents;
    return KILN_OK;
}

static Status take_constant(Executable *executable, int buffer, const Draft *packer, bool is_lasting, char **address,
                            Error *err)
{
    const Prim *constant = executable->plan->buffers.items[buffer].constant;
    const uint64_t key = packer ? packed_key(packer) : constant->fingerprint;
    if (!is_lasting) {
        Passing *passing = &executable->passing;
        if (!passing->arena)
            passing->arena = arena_create(executable->arena);
        passing->count++;
        passing->bytes += shape_count(&constant->shape) * dtype_size(constant->type);
        return upload_constant(passing->arena, executable->device, constant, packer, key, address, err);
    }
    *address = table_get(&executable->lasting, &key, sizeof key);
    if (*address)
        return KILN_OK;
    TRY(upload_constant(executable->arena, executable->device, constant, packer, key, address, err));
    table_set(executable->arena, &executable->lasting, &key, sizeof key, *address);
    return KILN_OK;
}

static uint64_t weights_key(const Plan *plan, const Kernel *kernel)
{
    const Operand *weights = &kernel->operands[1];
    return kernel->operand_count > 1 && operand_is_constant(plan, weights) ? operand_key(plan, weights) : 0;
}

static Status take_constants(Executable *executable, int number, Error *err)
{
    const Plan *plan = executable->plan;
    Task *task = &executable->tasks[number];
    for (int i = 0; i < task->draft.references.count; i++) {
        const int buffer = task->draft.references.items[i].buffer;
        if (buffer == PACKED_WEIGHTS) {
            const bool is_lasting =
                weights_key(plan, &plan->kernels.items[number]) == executable->first_weights[number];
            TRY(take_constant(executable, task->draft.kernel->operands[1].buffer, &task->draft, is_lasting,
                              &task->packed_weights, err));
        } else if (plan->buffers.items[buffer].constant) {
            const bool is_lasting =
                plan->buffers.items[buffer].constant->fingerprint == executable->first_constants[buffer];
            TRY(take_constant(executable, buffer, NULL, is_lasting, &executable->addresses[buffer], err));
        }
    }
    return KILN_OK;
}

/* ---- Preparing ---- */

Status refresh_tasks(Executable *executable, int first, int end, Error *err)
{
    Device *device = executable->device;
    if (!draft_stale_tasks(executable, first, end)) { /* then all that is missing is compiled side by side */
        draft_stale_tasks(executable, end, executable->plan->kernels.count);
        end = executable->plan->kernels.count;
        TRY(guarded_under(&device->code_lock, load_code, executable, err));
    }
    for (int i = first; i < end; i++) {
        if (executable->tasks[i].is_stale)
            TRY(take_constants(executable, i, err));
        executable->tasks[i].is_stale = false;
    }
    return KILN_OK;
}

Status cuda_prepare(Arena *arena, Device *device, const Plan *plan, Executable **prepared, Error *err)
{
    const int kernels = plan->kernels.count, buffers = plan->buffers.count;
    Executable *executable = *prepared = NEW(arena, Executable);
    *executable = (Executable){arena,
                               device,
                               plan,
                               NEW_ARRAY(arena, Task, kernels),
                               NEW_ARRAY(arena, char *, buffers),
                               NEW_ARRAY(arena, uint64_t, buffers),
                               NEW_ARRAY(arena, uint64_t, kernels),
                               .has_moved = NEW_ARRAY(arena, bool, buffers),
                               .nodes = NEW_ARRAY(arena, GraphNode, kernels),
                               .marks = NEW_ARRAY(arena, double, kernels + 1)};
    for (int i = 0; i < buffers; i++)
        if (plan->buffers.items[i].constant)
            executable->first_constants[i] = plan->buffers.items[i].constant->fingerprint;
    for (int i = 0; i < kernels; i++) {
        executable->first_weights[i] = weights_key(plan, &plan->kernels.items[i]);
        executable->tasks[i].is_stale = true;
    }
    if (!device->driver.context)
        return fail(err, KILN_BAD_USAGE, "kernels for a --target can be compiled, but not run");
    driver_enter(&device->driver);
    return refresh_tasks(executable, 0, kernels, err);
}

Status cuda_reshape(Queue *queue, Executable *executable, const Changes *changes, Error *err)
{
    enum { MOST_PASSING = 256, MOST_PASSING_BYTES = 64 << 20 };
    if (executable->passing.count > MOST_PASSING || executable->passing.bytes > MOST_PASSING_BYTES) {
        if (queue)
            TRY(cuda_finish(queue, err));
        arena_destroy(executable->passing.arena);
        executable->passing = (Passing){0};
    }
    if (!executable->redrafts)
        executable->redrafts = arena_create(executable->arena);
    arena_empty(executable->redrafts);
    executable->changes = *changes;
    executable->reshaped = 0;
    for (int i = 0; i < executable->plan->kernels.count; i++) {
        Task *task = &executable->tasks[i];
        if (!changes->has_changed[i])
            continue;
        task->is_stale = true;
        task->is_bound = task->is_in_graph = false;
        executable->reshaped++;
    }
    return KILN_OK;
}

void cuda_adopt(Executable *executable, const Executable *from, int kernel)
{
    executable->tasks[kernel] = from->tasks[kernel];
    executable->tasks[kernel].is_in_graph = false;
}
