/* Facts about kernels, for people and for back ends. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "plan/family.h"

bool step_touches_memory(const Step *step)
{
    return step->kind == STEP_LOAD || step->kind == STEP_GATHER || step->kind == STEP_STORE ||
           step->kind == STEP_MOMENTS || step->kind == STEP_TOTAL;
}

bool step_samples(const Step *step)
{
    return step->kind == STEP_GATHER && step->in_count == 2;
}

bool kernel_samples(const Kernel *kernel)
{
    for (int i = 0; i < kernel->steps.count; i++)
        if (step_samples(&kernel->steps.items[i]))
            return true;
    return false;
}

bool step_is_column_vector(const Kernel *kernel, const Step *step)
{
    bool is_one = step->kind == STEP_LOAD &&
                  (dtype_is_float(step->type) ? step->type != KILN_F64 : step->type == KILN_I32) &&
                  step->access.strides[kernel->space.rank - 1];
    for (int axis = 0; axis < kernel->space.rank - 1; axis++)
        is_one &= !step->access.strides[axis];
    return is_one;
}

const Step *kernel_result(const Kernel *kernel)
{
    const Step *result = kernel->steps.items;
    while (result->kind != STEP_RESULT)
        result++;
    return result;
}

const Step *kernel_store(const Kernel *kernel)
{
    return &kernel->steps.items[kernel->steps.count - 1];
}

int kernel_count_steps(const Kernel *kernel, StepKind kind)
{
    int count = 0;
    for (const Step *step = kernel->steps.items; step < kernel->steps.items + kernel->steps.count; step++)
        count += step->kind == kind;
    return count;
}

int kernel_count_reads(const Kernel *kernel, int step)
{
    int reads = 0;
    for (const Step *reader = kernel->steps.items; reader < kernel->steps.items + kernel->steps.count; reader++)
        for (int i = 0; i < reader->in_count; i++)
            reads += reader->in[i] == step;
    return reads;
}

int kernel_stored_bytes(const Kernel *kernel)
{
    int bytes = 0;
    for (const Step *step = kernel->steps.items; step < kernel->steps.items + kernel->steps.count; step++)
        bytes += step->kind == STEP_STORE ? dtype_size(step->type) : 0;
    return bytes;
}

static bool stores_along_rows(const Step *step)
{
    return step->kind == STEP_STORE && !step->per_row;
}

const bool *sweep_at(Arena *arena, const Kernel *kernel, int step)
{
    const Step *steps = kernel->steps.items;
    const bool stores = stores_along_rows(&steps[step]);
    if (!kernel->reduced_rank || (!stores && steps[step].kind != STEP_REDUCE))
        return NULL;
    for (int i = step + 1; i < kernel->steps.count; i++)
        if (stores && stores_along_rows(&steps[i]))
            return NULL;
    bool *takes_part = NEW_ARRAY(arena, bool, kernel->steps.count);
    takes_part[step] = true;
    for (int j = 0; j < steps[step].in_count; j++)
        takes_part[steps[step].in[j]] = true;
    for (int i = step - 1; i >= 0; i--) {
        takes_part[i] |= stores && stores_along_rows(&steps[i]);
        if (!takes_part[i] || steps[i].per_row)
            continue;
        for (int j = 0; j < steps[i].in_count; j++)
            takes_part[steps[i].in[j]] = true;
    }
    return takes_part;
}

bool kernel_transposes(const Kernel *kernel)
{
    enum { LEAST_SIDE = 8 };
    const int last = (int)kernel->space.rank - 1;
    for (const Step *step = kernel->steps.items; step < kernel->steps.items + kernel->steps.count; step++) {
        if (step->kind != STEP_LOAD || llabs(step->access.strides[last]) <= 1)
            continue;
        for (int axis = 0; axis < last; axis++)
            if (step->access.strides[axis] == 1 &&
                min_i64(kernel->space.dims[axis], kernel->space.dims[last]) >= LEAST_SIDE)
                return true;
    }
    return false;
}

bool kernel_reduces_across(const Kernel *kernel)
{
    for (const Step *step = kernel->steps.items; step < kernel->steps.items + kernel->steps.count; step++)
        if (step_samples(step) && !step->per_row)
            return step->access.strides[kernel->space.rank - kernel->reduced_rank - 1] == 1;
    for (const Step *step = kernel->steps.items; step < kernel->steps.items + kernel->steps.count; step++)
        if (step->kind == STEP_LOAD && !step->per_row)
            return step->access.strides[kernel->space.rank - kernel->reduced_rank - 1] == 1;
    return false;
}

BufferNumbers kernel_targets(Arena *arena, const Kernel *kernel)
{
    BufferNumbers targets = {0};
    for (const Step *step = kernel->steps.items; step < kernel->steps.items + kernel->steps.count; step++)
        if (step->kind == STEP_STORE || step->kind == STEP_MOMENTS)
            PUSH(arena, targets, step->buffer);
    if (!targets.count)
        PUSH(arena, targets, kernel->result.buffer);
    return targets;
}

static bool is_chain(const Kernel *kernel)
{
    return kernel->kind == KERNEL_CHAIN || kernel->kind == KERNEL_DEPTHWISE_CHAIN;
}

bool kernel_has_prologue(const Kernel *kernel)
{
    return kernel->parts.count && kernel->operand_count && !is_chain(kernel);
}

int64_t kernel_moment_span(const Kernel *kernel)
{
    for (const Step *step = kernel->steps.items; step < kernel->steps.items + kernel->steps.count; step++)
        if (step->kind == STEP_MOMENTS)
            return from_last(&kernel->space, 0) / step->count;
    return 0;
}

bool kernel_has_moments(const Kernel *kernel)
{
    return kernel_count_steps(kernel, STEP_MOMENTS) || kernel_count_steps(kernel, STEP_TOTAL);
}

bool kernel_has_early_part(const Kernel *kernel)
{
    for (int i = 0; i < kernel->parts.count; i++)
        if (kernel->parts.items[i].is_early)
            return true;
    return false;
}

bool kernel_has_pairs(const Kernel *kernel)
{
    return kernel_count_steps(kernel, STEP_PAIR) > 0;
}

int kernel_part_count(const Kernel *kernel)
{
    return kernel->parts.count ? kernel->parts.count : 1;
}

static KernelPart part_of(const Kernel *kernel, int number)
{
    return kernel->parts.count ? kernel->parts.items[number] : (KernelPart){kernel->space, 0, kernel->steps.count};
}

Kernel chain_layer(const Kernel *chain, int number)
{
    const KernelPart *part = &chain->parts.items[number];
    Kernel layer = {
        KERNEL_MATMUL,      part->space,           .operands = {chain->operands[0], chain->operands[1 + number]},
        .operand_count = 2, .nodes = chain->nodes, .goes_backward = chain->goes_backward};
    if (number) {
        const Step *handed = &chain->steps.items[part->first_step - 1];
        layer.operands[0] = (Operand){handed->buffer, handed->type, part[-1].space, handed->access};
    }
    if (layer.operands[1].shape.rank > 2) {
        layer.kind = KERNEL_CONV;
        layer.attr = chain->attr;
    }
    return layer;
}

const Kernel *kernel_part(Arena *arena, const Kernel *kernel, int number)
{
    if (!kernel->parts.count)
        return kernel;
    const KernelPart *part = &kernel->parts.items[number];
    Kernel alone = {part->reduced_rank ? KERNEL_REDUCE : KERNEL_MAP, part->space, part->reduced_rank,
                    .nodes = kernel->nodes, .goes_backward = kernel->goes_backward};
    if (is_chain(kernel))
        alone = chain_layer(kernel, number);
    if (kernel_has_prologue(kernel) && number > 0) {
        alone.kind = kernel->kind;
        alone.attr = kernel->attr;
        alone.operand_count = kernel->operand_count;
        memcpy(alone.operands, kernel->operands, sizeof alone.operands);
    }
    for (int i = 0; i < part->step_count; i++) {
        Step step = kernel->steps.items[part->first_step + i];
        for (int j = 0; j < step.in_count; j++)
            step.in[j] -= part->first_step;
        PUSH(arena, alone.steps, step);
    }
    return arena_copy(arena, &alone, sizeof alone);
}

const char *kernel_kind_name(KernelKind kind)
{
    static const char *const names[] = {"map",     "reduce", "matmul",   "conv",   "attention", "scan",
                                        "scatter", "sort",   "suppress", "survey", "custom",    "recur",
                                        "matmul",  "unpack", "matmul",   "conv"};
    return names[kind];
}

const char *kernel_precision(const Kernel *kernel)
{
    return dtype_name(kernel->operand_count ? kernel->operands[kernel->kind == KERNEL_SCATTER].type
                                            : kernel_store(kernel)->type);
}

bool kernel_has_phases(const Kernel *kernel)
{
    return kernel->kind == KERNEL_CONV && kernel->attr.conv.phases[0];
}

bool kernel_pools(const Kernel *kernel)
{
    return kernel->kind == KERNEL_CONV && kernel->attr.conv.pool.taps;
}

bool is_depthwise(const Kernel *kernel)
{
    const int64_t groups = kernel->kind == KERNEL_CONV ? kernel->attr.conv.groups : 1;
    return groups > 1 && groups == from_last(&kernel->space, 0) && groups == from_last(&kernel->operands[0].shape, 0);
}

Shape kernel_sums(const Kernel *kernel)
{
    return kernel->kind == KERNEL_CONV ? places_of(&kernel->attr.conv, &kernel->space) : kernel->space;
}

static double layer_flops(const Kernel *kernel)
{
    const Shape sums = kernel_pools(kernel) ? kernel_sums(kernel) : kernel->space;
    const double points = (double)shape_count(&sums);
    const Shape *a = &kernel->operands[0].shape, *b = &kernel->operands[1].shape;
    switch (kernel->kind) {
    case KERNEL_MATMUL:
    case KERNEL_PACKED_MATMUL:
        return 2 * points * (double)from_last(a, 0);
    case KERNEL_CONV:
        return 2 * points * (double)shape_span(b, 1, b->rank);
    case KERNEL_ATTENTION:
        return 2 * (points + (double)shape_count(a)) * (double)from_last(b, 1);
    case KERNEL_RECUR:
        return 2 * (double)shape_count(a) * (double)from_last(b, 0);
    default:
        return 0;
    }
}

double kernel_flops(const Kernel *kernel)
{
    if (!is_chain(kernel))
        return layer_flops(kernel);
    double flops = 0;
    for (int i = 0; i < kernel->parts.count; i++) {
        const Kernel layer = chain_layer(kernel, i);
        flops += layer_flops(&layer);
    }
    return flops;
}

/* Windows may overlap, so never more than lies between the first element and the last. */
static double bytes_touched(const Shape *space, const Access *access, DType type)
{
    double count = 1, span = 1;
    for (int axis = 0; axis < space->rank; axis++) {
        count *= access->strides[axis] ? (double)space->dims[axis] : 1;
        span += fabs((double)access->strides[axis]) * (double)(space->dims[axis] - 1);
    }
    return fmin(count, span) * dtype_size(type);
}

/* Whether one load is the other moved by a few steps, as the taps of a pooling are, and so reads the same elements. */
static bool is_shifted(const Shape *space, const Step *load, const Step *other)
{
    if (load->kind == STEP_STORE || other->kind != load->kind || other->buffer != load->buffer)
        return false;
    if (load->kind == STEP_GATHER)
        return true;
    int64_t apart = load->access.offset - other->access.offset;
    for (int axis = 0; axis < space->rank; axis++) {
        const int64_t stride = load->access.strides[axis];
        const int64_t steps = stride ? llround((double)apart / (double)stride) : 0;
        apart -= llabs(steps) < space->dims[axis] ? steps * stride : 0;
    }
    return apart == 0;
}

static double part_bytes(const Kernel *kernel, KernelPart part)
{
    const Step *first = kernel->steps.items + part.first_step;
    double bytes = 0;
    for (const Step *step = first; step < first + part.step_count; step++) {
        if (!step_touches_memory(step))
            continue;
        bool is_read_already = false;
        for (const Step *other = first; other < step; other++)
            is_read_already |= is_shifted(&part.space, step, other);
        if (is_read_already)
            continue;
        if (step->kind == STEP_GATHER)
            bytes += (double)min_i64(shape_count(&part.space), step->count) * dtype_size(step->type);
        else
            bytes += bytes_touched(&part.space, &step->access, step->type);
    }
    return bytes;
}

double kernel_bytes(const Kernel *kernel)
{
    double bytes = 0;
    for (const Operand *operand = kernel->operands; operand < kernel->operands + kernel->operand_count; operand++)
        bytes += bytes_touched(&operand->shape, &operand->access, operand->type);
    if (!kernel->steps.count)
        return bytes + bytes_touched(&kernel->space, &kernel->result.access, kernel->result.type);
    for (int i = 0; i < kernel_part_count(kernel); i++) {
        KernelPart part = part_of(kernel, i);
        if (kernel->kind == KERNEL_DEPTHWISE_CHAIN && i + 1 < kernel->parts.count)
            part.step_count--; /* its store never reaches memory */
        bytes += part_bytes(kernel, part);
    }
    return bytes;
}

static uint64_t place_hash(const Plan *plan, int number, const Access *access, uint64_t seed)
{
    const Buffer *buffer = &plan->buffers.items[number];
    const uint64_t facts[] = {buffer->kind, buffer->port, buffer->offset,
                              buffer->constant ? buffer->constant->fingerprint : 0};
    return hash_bytes(access, sizeof *access, hash_bytes(facts, sizeof facts, seed));
}

uint64_t plan_hash(const Plan *plan, uint64_t seed)
{
    for (const Kernel *kernel = plan->kernels.items; kernel < plan->kernels.items + plan->kernels.count; kernel++) {
        const size_t size = kernel->kind == KERNEL_CUSTOM ? sizeof kernel->attr.custom.identity : sizeof kernel->attr;
        seed = shape_hash(&kernel->space, hash_bytes(&kernel->attr, size, seed + kernel->kind));
        for (const Operand *operand = kernel->operands; operand < kernel->operands + kernel->operand_count; operand++)
            seed = place_hash(plan, operand->buffer, &operand->access, seed + operand->type);
        for (int i = 0; i < kernel->parts.count; i++)
            seed = shape_hash(&kernel->parts.items[i].space, seed);
        for (const Step *step = kernel->steps.items; step < kernel->steps.items + kernel->steps.count; step++) {
            const int64_t facts[] = {step->kind,  step->type,  step->op,     step->in[0],
                                     step->in[1], step->in[2], step->rounds, step->number.integer};
            seed = hash_bytes(facts, sizeof facts,
                              step_touches_memory(step) ? place_hash(plan, step->buffer, &step->access, seed) : seed);
        }
    }
    return seed;
}

static void print_place(Text *text, int buffer, const Access *access, int64_t rank)
{
    text_format(text, " buffer %d at %" PRId64 " by", buffer, access->offset);
    for (int axis = 0; axis < rank; axis++)
        text_format(text, " %" PRId64, access->strides[axis]);
}

static void describe_part(Arena *scratch, const Kernel *kernel, json_t *lines)
{
    static const char *const kinds[] = {"load",    "gather", "number", "result",  "",
                                        "reduce ", "store",  "pair",   "moments", "total"};
    for (const Operand *operand = kernel->operands; operand < kernel->operands + kernel->operand_count; operand++) {
        Text text = text_create(scratch);
        text_format(&text, "operand %s%s", dtype_name(operand->type), shape_text(&operand->shape).chars);
        print_place(&text, operand->buffer, &operand->access, operand->shape.rank);
        json_array_append_new(lines, json_string(text.chars));
    }
    for (int i = 0; i < kernel->steps.count; i++) {
        const Step *step = &kernel->steps.items[i];
        Text text = text_create(scratch);
        text_format(&text, "%%%d: %s = %s%s", i, dtype_name(step->type), kinds[step->kind],
                    step->kind == STEP_SCALAR || step->kind == STEP_REDUCE ? scalar_name(step->op) : "");
        for (int j = 0; j < step->in_count; j++)
            text_format(&text, " %%%d", step->in[j]);
        if (step_touches_memory(step))
            print_place(&text, step->buffer, &step->access, kernel->space.rank);
        if (step->kind == STEP_NUMBER)
            text_format(&text, " %g", dtype_is_float(step->type) ? step->number.real : (double)step->number.integer);
        text_format(&text, "%s", step->rounds ? ", rounded" : "");
        json_array_append_new(lines, json_string(text.chars));
    }
}

static json_t *describe_steps(Arena *scratch, const Kernel *kernel)
{
    json_t *lines = json_array();
    for (int i = 0; i < kernel_part_count(kernel); i++) {
        const Kernel *part = kernel_part(scratch, kernel, i);
        if (kernel->parts.count)
            json_array_append_new(lines, json_sprintf("part %s", shape_text(&part->space).chars));
        describe_part(scratch, part, lines);
    }
    return lines;
}

static json_t *kernel_describe(const Kernel *kernel)
{
    const Tactic *tactic = kernel->tactic;
    const Refusal *refusal = &kernel->refusal;
    json_t *facts = json_pack("{ss ss so so sf sf}", "kind", kernel_kind_name(kernel->kind), "precision",
                              kernel_precision(kernel), "nodes", json_names(&kernel->nodes), "shape",
                              json_shape(&kernel->space), "flops", kernel_flops(kernel), "bytes", kernel_bytes(kernel));
    json_object_update_new(facts, json_pack("{ss ss sf}", "family", tactic->family->name, "tactic", tactic->name,
                                            "estimate_ms", tactic->microseconds / 1e3));
    json_object_set_new(facts, "refusal",
                        refusal->family ? json_pack("{ss ss}", "family", refusal->family, "reason", refusal->reason)
                                        : json_null());
    return facts;
}

json_t *plan_describe(Arena *arena, const Plan *plan, bool with_steps)
{
    json_t *kernels = json_array(), *blocks = json_array();
    for (int i = 0; i < plan->kernels.count; i++) {
        json_t *kernel = kernel_describe(&plan->kernels.items[i]);
        if (with_steps)
            json_object_set_new(kernel, "steps", describe_steps(arena, &plan->kernels.items[i]));
        json_array_append_new(kernels, kernel);
    }
    for (int i = 0; i < plan->attention.count; i++) {
        const AttentionNote *note = &plan->attention.items[i];
        json_array_append_new(blocks,
                              json_pack("{so sb ss ss?}", "node", json_name(note->node), "fused", !note->why_not_fused,
                                        "precision", dtype_name(note->type), "reason", note->why_not_fused));
    }
    return json_owned(arena, json_pack("{so so sI}", "kernels", kernels, "attention", blocks, "workspace_bytes",
                                       (json_int_t)plan->workspace_bytes));
}
