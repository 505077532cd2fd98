#include "primitives/evaluate.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "base/resources.h"
#include "primitives/blocks.h"
#include "primitives/custom.h"
#include "primitives/routines.h"

enum { BLOCK = 1024, WORTH_THREADS = 1 << 16, FOREVER = INT_MAX };

/* A primitive's value. That of a view is its operand's memory, read through `access`. */
typedef struct Slot {
    const Prim *prim;
    char *data;
    Access access;
    Arena *memory;
    int needed_until; /* the id of the last primitive that reads this memory */
    bool is_result;
} Slot;

typedef struct Evaluation {
    Arena *arena, *scratch;
    const Tensor *inputs;
    VEC(Slot *) slots;
    Table by_prim;
} Evaluation;

static Slot *slot_of(Evaluation *e, const Prim *prim)
{
    Slot *slot = table_get(&e->by_prim, &prim->id, sizeof prim->id);
    if (!slot) {
        slot = NEW(e->scratch, Slot);
        slot->prim = prim;
        PUSH(e->scratch, e->slots, slot);
        table_set(e->scratch, &e->by_prim, &prim->id, sizeof prim->id, slot);
    }
    return slot;
}

static int operands_to_compute(const Prim *prim)
{
    return prim->value ? 0 : prim->in_count;
}

static void add_ancestors(Evaluation *e)
{
    for (int next = 0; next < e->slots.count; next++) {
        const Prim *prim = e->slots.items[next]->prim;
        for (int i = 0; i < operands_to_compute(prim); i++)
            slot_of(e, prim->in[i]);
    }
}

static bool is_contiguous(const Access *access, const Shape *shape)
{
    Access from_start = *access;
    from_start.offset = 0;
    return access_is_dense(&from_start, shape);
}

/* Copies only if the elements are not side by side and aligned already. */
static Tensor dense_value(Arena *arena, const Slot *slot)
{
    const Prim *prim = slot->prim;
    const int size = dtype_size(prim->type);
    if (is_contiguous(&slot->access, &prim->shape) && (uintptr_t)slot->data % size == 0)
        return (Tensor){prim->type, prim->shape, slot->data + slot->access.offset * size};
    const Tensor copy = tensor_create(arena, prim->type, &prim->shape);
    const Access dense = access_dense(&prim->shape);
    copy_strided(copy.data, &dense, slot->data, &slot->access, &prim->shape, size);
    return copy;
}

/* ---- Maps ---- */

typedef struct MapOperand {
    const char *data;
    DType type;
    Access access;
} MapOperand;

static void map_block(const Prim *prim, const MapOperand *in, const Shape *space, int64_t first, int64_t count,
                      char *out)
{
    Scalar stored[BLOCK], held[3][BLOCK];
    const ScalarOp op = prim->attr.op;
    for (int i = 0; i < prim->in_count; i++) {
        const int size = dtype_size(in[i].type);
        block_collect(stored, in[i].data + access_offset(&in[i].access, space, first) * size,
                      in[i].access.strides[space->rank - 1], count, size);
        if (scalar_changes_type(op)) {
            dtype_convert(out, prim->type, stored, op == SCALAR_BIT_CAST ? prim->type : in[i].type, count,
                          op == SCALAR_CAST_SATURATE);
            return;
        }
        dtype_convert(held[i], held_type(in[i].type), stored, in[i].type, count, false);
    }
    block_apply(op, prim->in[prim->in_count - 1]->type, stored, (const void *[]){held[0], held[1], held[2]}, count);
    dtype_convert(out, prim->type, stored, held_type(prim->type), count, false);
}

typedef struct Mapping {
    const Prim *prim;
    const MapOperand *in;
    const Shape *space;
    char *out;
} Mapping;

static void map_numbered_block(const void *state, int64_t block)
{
    const Mapping *job = state;
    const int64_t length = from_last(job->space, 0), across = ceil_div(length, BLOCK);
    const int64_t column = block % across * BLOCK, first = block / across * length + column;
    map_block(job->prim, job->in, job->space, first, min_i64(BLOCK, length - column),
              job->out + first * dtype_size(job->prim->type));
}

static void evaluate_map(Evaluation *e, Arena *scratch, const Prim *prim, const Tensor *out)
{
    MapOperand in[3] = {0};
    for (int i = 0; i < prim->in_count; i++) {
        const Slot *slot = slot_of(e, prim->in[i]);
        in[i] = (MapOperand){slot->data, slot->prim->type, slot->access};
        /* A transposition is quicker done in patches. */
        if (prim->shape.rank && llabs(slot->access.strides[prim->shape.rank - 1]) > 1)
            in[i] = (MapOperand){dense_value(scratch, slot).data, slot->prim->type, access_dense(&prim->shape)};
    }
    Shape space = prim->shape;
    access_coalesce(&space, (Access *[]){&in[0].access, &in[1].access, &in[2].access}, 3);
    if (!space.rank)
        space = SHAPE(1);
    const int64_t count = shape_count(&space), length = space.dims[space.rank - 1];
    for_each_index(count / length * ceil_div(length, BLOCK), count > WORTH_THREADS, map_numbered_block,
                   &(Mapping){prim, in, &space, out->data});
}

/* ---- One primitive ---- */

static void evaluate_concat(Evaluation *e, const Prim *prim, const Tensor *out)
{
    Access place = access_dense(&prim->shape);
    for (int i = 0; i < prim->in_count; i++) {
        const Slot *piece = slot_of(e, prim->in[i]);
        copy_strided(out->data, &place, piece->data, &piece->access, &piece->prim->shape, dtype_size(prim->type));
        place.offset += piece->prim->shape.dims[prim->attr.axis] * place.strides[prim->attr.axis];
    }
}

static void evaluate_dense(Evaluation *e, Arena *scratch, const Prim *prim, const Tensor *out)
{
    static Routine *const routines[] = {
        [PRIM_REDUCE] = routine_reduce,     [PRIM_SCAN] = routine_scan,           [PRIM_GATHER] = routine_gather,
        [PRIM_MATMUL] = routine_matmul,     [PRIM_CONV] = routine_conv,           [PRIM_ARGSORT] = routine_argsort,
        [PRIM_SUPPRESS] = routine_suppress, [PRIM_ATTENTION] = routine_attention, [PRIM_SURVEY] = routine_survey,
        [PRIM_RECUR] = routine_recur,       [PRIM_SAMPLE] = routine_sample,
    };
    Tensor in[MAX_OPERANDS] = {0};
    for (int i = 0; i < prim->in_count; i++)
        in[i] = dense_value(scratch, slot_of(e, prim->in[i]));
    if (prim->kind == PRIM_SCATTER) {
        memcpy(out->data, in[0].data, tensor_bytes(out));
        routine_scatter(scratch, &prim->attr, in + 1, out);
    } else {
        routines[prim->kind](scratch, &prim->attr, in, out);
    }
}

static void evaluate_custom(Evaluation *e, Arena *scratch, const Prim *prim, const Tensor *out)
{
    void *operands[MAX_OPERANDS] = {0};
    for (int i = 0; i < prim->in_count; i++) {
        const Tensor value = dense_value(scratch, slot_of(e, prim->in[i]));
        operands[i] = arena_copy(scratch, value.data, tensor_bytes(&value)); /* which aligns it */
    }
    Error err;
    const Status status = custom_run(prim->attr.custom.call, operands, out->data, &err);
    if (status != KILN_OK)
        raise_error(status, "%s", err.message);
}

static Tensor compute(Evaluation *e, Arena *arena, const Prim *prim)
{
    const Tensor out = tensor_create(arena, prim->type, &prim->shape);
    Arena *scratch = arena_create(e->scratch);
    if (prim->kind == PRIM_IOTA)
        for (int64_t i = 0; i < prim->shape.dims[0]; i++)
            ((int64_t *)out.data)[i] = i;
    else if (prim->kind == PRIM_MAP)
        evaluate_map(e, scratch, prim, &out);
    else if (prim->kind == PRIM_CONCAT)
        evaluate_concat(e, prim, &out);
    else if (prim->kind == PRIM_PACK)
        pack_codes(prim->attr.encoding.format, (Tensor[]){dense_value(scratch, slot_of(e, prim->in[0]))}, &out);
    else if (prim->kind == PRIM_CUSTOM)
        evaluate_custom(e, scratch, prim, &out);
    else
        evaluate_dense(e, scratch, prim, &out);
    arena_destroy(scratch);
    return out;
}

static bool shares_operand_memory(const Slot *slot)
{
    const Prim *prim = slot->prim;
    return prim->kind == PRIM_VIEW && !prim->value &&
           (!slot->is_result || is_contiguous(&prim->attr.view, &prim->shape));
}

static void evaluate_slot(Evaluation *e, Slot *slot)
{
    const Prim *prim = slot->prim;
    slot->access = access_dense(&prim->shape);
    if (prim->value || prim->kind == PRIM_INPUT) {
        slot->data = prim->value ? prim->value->data : e->inputs[prim->attr.input].data;
        return;
    }
    Arena *memory = e->arena;
    if (slot->needed_until != FOREVER)
        memory = slot->memory = arena_create(e->scratch);
    if (prim->kind != PRIM_VIEW) {
        slot->data = compute(e, memory, prim).data;
        return;
    }
    const Slot *operand = slot_of(e, prim->in[0]);
    const Slot view = {prim, operand->prim->value ? operand->data : dense_value(memory, operand).data, prim->attr.view};
    if (shares_operand_memory(slot)) {
        slot->data = view.data;
        slot->access = view.access;
    } else {
        slot->data = dense_value(memory, &view).data;
    }
}

/* ---- Many, each freed after its last reader ---- */

static int compare_slots(const void *a, const void *b)
{
    return (*(Slot *const *)a)->prim->id - (*(Slot *const *)b)->prim->id;
}

static void find_lifetimes(Evaluation *e)
{
    for (int at = e->slots.count - 1; at >= 0; at--) {
        const Slot *reader = e->slots.items[at];
        const int until = shares_operand_memory(reader) ? reader->needed_until : reader->prim->id;
        for (int i = 0; i < operands_to_compute(reader->prim); i++) {
            Slot *operand = slot_of(e, reader->prim->in[i]);
            operand->needed_until = (int)max_i64(operand->needed_until, until);
        }
    }
}

static void release_operands(Evaluation *e, const Prim *reader)
{
    for (int i = 0; i < operands_to_compute(reader); i++) {
        Slot *slot = slot_of(e, reader->in[i]);
        while (slot->memory && slot->needed_until == reader->id) {
            arena_destroy(slot->memory);
            slot->memory = NULL;
            if (shares_operand_memory(slot))
                slot = slot_of(e, slot->prim->in[0]);
        }
    }
}

static void evaluate(Arena *arena, const Prim *const *results, int count, const Tensor *inputs, Tensor *values)
{
    Evaluation e = {.arena = arena, .scratch = arena_create(arena), .inputs = inputs};
    for (int i = 0; i < count; i++) {
        Slot *slot = slot_of(&e, results[i]);
        slot->is_result = true;
        slot->needed_until = FOREVER;
    }
    add_ancestors(&e);
    if (count)
        qsort(e.slots.items, e.slots.count, sizeof(Slot *), compare_slots);
    find_lifetimes(&e);
    for (int i = 0; i < e.slots.count; i++) {
        evaluate_slot(&e, e.slots.items[i]);
        release_operands(&e, e.slots.items[i]->prim);
    }
    for (int i = 0; i < count; i++)
        values[i] = dense_value(arena, slot_of(&e, results[i]));
    for (int i = 0; i < e.slots.count; i++)
        if (e.slots.items[i]->prim->value)
            tensor_drop_pages(e.slots.items[i]->prim->value);
    arena_destroy(e.scratch);
}

void program_evaluate(Arena *arena, const Program *program, const Tensor *inputs, Tensor *outputs)
{
    evaluate(arena, (const Prim *const *)program->outputs.items, program->outputs.count, inputs, outputs);
}

Tensor constant_evaluate(Arena *arena, const Prim *constant)
{
    if (constant->value && (uintptr_t)constant->value->data % dtype_size(constant->type) == 0)
        return *constant->value;
    Tensor value;
    evaluate(arena, &constant, 1, NULL, &value);
    return value;
}

const Tensor *prim_value(Program *program, Prim *constant)
{
    if (!constant->is_constant)
        raise_error(KILN_INTERNAL, "the value of %s %d depends on an input", prim_kind_name(constant->kind),
                    constant->id);
    if (!constant->value) {
        const Tensor value = constant_evaluate(program->arena, constant);
        constant->value = arena_copy(program->arena, &value, sizeof value);
    }
    return constant->value;
}

/* ---- Uniform constants ---- */

/* Masks made from ranges and fills can be far larger than any stored tensor that is worth reading. */
static bool is_cheap_to_compute(Program *program, const Prim *constant)
{
    enum { MOST_STORED = 1 << 16, MOST_COMPUTED = 1 << 21 };
    Evaluation e = {.scratch = arena_create(program->arena)};
    slot_of(&e, constant);
    add_ancestors(&e);
    bool is_cheap = true;
    for (int i = 0; i < e.slots.count; i++) {
        const Prim *prim = e.slots.items[i]->prim;
        is_cheap &= shape_count(&prim->shape) <= (prim->kind == PRIM_CONSTANT ? MOST_STORED : MOST_COMPUTED);
    }
    arena_destroy(e.scratch);
    return is_cheap;
}

/* Whether a view reads one value throughout from a tensor that has several. */
static bool view_is_uniform(const Prim *view, const Tensor *tensor, Scalar *value)
{
    const Access *access = &view->attr.view;
    const int size = dtype_size(tensor->type);
    const char *data = tensor->data, *first = data + access->offset * size;
    Shape distinct = view->shape;
    for (int axis = 0; axis < distinct.rank; axis++)
        distinct.dims[axis] = access->strides[axis] ? distinct.dims[axis] : 1;
    for (int64_t i = 1, count = shape_count(&distinct); i < count; i++)
        if (memcmp(first, data + access_offset(access, &distinct, i) * size, size) != 0)
            return false;
    *value = scalar_read(first, tensor->type);
    return true;
}

bool prim_is_uniform(Program *program, Prim *prim, Scalar *value)
{
    if (!prim->is_constant || !shape_count(&prim->shape))
        return false;
    const Prim *view = NULL;
    for (; prim->kind == PRIM_VIEW; prim = prim->in[0])
        view = prim;
    if (!prim->value && !is_cheap_to_compute(program, prim))
        return false;
    const Tensor *tensor = prim_value(program, prim);
    const int size = dtype_size(prim->type);
    if (memcmp(tensor->data, (const char *)tensor->data + size, tensor_bytes(tensor) - size) != 0)
        return view && view_is_uniform(view, tensor, value);
    *value = scalar_read(tensor->data, prim->type);
    return true;
}
