/* How a primitive enters a program, and the builders that compute nothing: leaves and views. */
#include "primitives/build.h"

#include <inttypes.h>
#include <string.h>

#include "primitives/drafts.h"
#include "primitives/evaluate.h"
#include "primitives/rules.h"

/* Enough for a shape, or for the pads of every axis. */
enum { FEW_ELEMENTS = 2 * MAX_IMAGE_RANK };

/* ---- From a draft on the stack to a primitive of the program ---- */

void prim_infer_draft(Prim *draft)
{
    Error err;
    if (prim_infer(draft, &err) != KILN_OK)
        raise_error(KILN_BAD_MODEL, "%s", err.message);
}

bool prim_is_empty(const Prim *prim)
{
    return !shape_count(&prim->shape);
}

static uint64_t fingerprint_of(const Prim *draft, uint64_t contents)
{
    uint64_t hash = hash_bytes(draft->shape.dims, draft->shape.rank * sizeof(int64_t), draft->kind << 8 | draft->type);
    const size_t size = draft->kind == PRIM_CUSTOM ? sizeof draft->attr.custom.identity : sizeof draft->attr;
    hash = hash_number(hash_bytes(&draft->attr, size, 0) ^ contents, hash);
    for (int i = 0; i < draft->in_count; i++)
        hash = hash_number(draft->in[i]->fingerprint, hash);
    return hash;
}

static void check_size(const Program *p, DType type, const Shape *shape)
{
    if (shape_count(shape) > p->bounds->tensor_bytes / dtype_size(type))
        raise_error(KILN_UNSUPPORTED, "%s%s is larger than %" PRId64 " bytes; --max-tensor-bytes allows more",
                    dtype_name(type), shape_text(shape).chars, p->bounds->tensor_bytes);
}

static void keep_within_bounds(Program *p, const Prim *draft)
{
    enum { REQUESTS_A_NODE = 16 };
    if (++p->requests > (int64_t)p->bounds->nodes * REQUESTS_A_NODE)
        raise_error(KILN_UNSUPPORTED, "unrolled, the model is larger than %d nodes; --max-nodes allows more",
                    p->bounds->nodes);
    check_size(p, draft->type, &draft->shape);
}

Tensor program_table(Program *p, DType type, const Shape *shape)
{
    if (p->bounds)
        check_size(p, type, shape);
    return tensor_create(p->arena, type, shape);
}

static Prim *intern(Program *p, const Prim *draft, uint64_t fingerprint)
{
    if (p->bounds)
        keep_within_bounds(p, draft);
    Prim *prim = table_get(&p->by_fingerprint, &fingerprint, sizeof fingerprint);
    if (!prim) {
        prim = arena_copy(p->arena, draft, sizeof *draft);
        prim->in = arena_copy(p->arena, draft->in, draft->in_count * sizeof(Prim *));
        prim->value = draft->value ? arena_copy(p->arena, draft->value, sizeof(Tensor)) : NULL;
        prim->id = p->prims.count;
        prim->fingerprint = fingerprint;
        prim->is_constant = prim_can_be_constant(prim);
        PUSH(p->arena, p->prims, prim);
        table_set(p->arena, &p->by_fingerprint, &fingerprint, sizeof fingerprint, prim);
    }
    if (p->origin)
        prim_add_origin(p, prim, p->origin);
    return prim;
}

static Prim *empty_like(Program *p, const Prim *draft)
{
    return prim_constant(p, &(Tensor){draft->type, draft->shape});
}

static bool is_few_numbers(const Program *p, const Prim *prim)
{
    if (prim->kind == PRIM_VIEW && shape_count(&prim->shape) <= FEW_ELEMENTS)
        prim = prim->in[0];
    const bool is_foldable = prim->kind == PRIM_CONSTANT || (prim->kind == PRIM_IOTA && !p->keeps_iotas);
    return is_foldable && shape_count(&prim->shape) <= FEW_ELEMENTS;
}

uint32_t prim_broadcast_axes(const Prim *prim)
{
    if (prim->kind != PRIM_VIEW)
        return 0;
    uint32_t axes = 0;
    for (int axis = 0; axis < prim->shape.rank; axis++)
        axes |= (uint32_t)(prim->shape.dims[axis] > 1 && !prim->attr.view.strides[axis]) << axis;
    return axes;
}

static bool folds_at_once(const Program *p, const Prim *draft)
{
    for (int i = 0; i < draft->in_count; i++)
        if (!is_few_numbers(p, draft->in[i]))
            return false;
    return draft->in_count && shape_count(&draft->shape) <= FEW_ELEMENTS && !prim_broadcast_axes(draft) &&
           prim_can_be_constant(draft);
}

static Prim *fold(Program *p, Prim *draft)
{
    Arena *scratch = arena_create(p->arena);
    draft->id = p->prims.count;
    const Tensor value = constant_evaluate(scratch, draft);
    Prim *constant = prim_constant(p, &value);
    arena_destroy(scratch);
    return constant;
}

Prim *prim_finish_draft(Program *p, Prim *draft)
{
    if (prim_is_empty(draft))
        return empty_like(p, draft);
    for (int i = 0; i < draft->in_count; i++)
        if (prim_is_empty(draft->in[i]))
            return prim_fill(p, draft->type, &draft->shape, 0);
    return folds_at_once(p, draft) ? fold(p, draft) : intern(p, draft, fingerprint_of(draft, 0));
}

Prim *prim_from_draft(Program *p, Prim *draft)
{
    prim_infer_draft(draft);
    return prim_finish_draft(p, draft);
}

Prim prim_draft(PrimKind kind, Prim *const *in, int count)
{
    Prim draft;
    memset(&draft, 0, sizeof draft);
    draft.kind = kind;
    draft.in = (Prim **)in;
    draft.in_count = count;
    return draft;
}

void prim_set_shape(Prim *draft, const Shape *shape)
{
    if (shape->rank < 0 || shape->rank > MAX_RANK)
        raise_error(KILN_BAD_MODEL, "a tensor would have rank %" PRId64 ", and the limit is %d", shape->rank, MAX_RANK);
    draft->shape.rank = shape->rank;
    memcpy(draft->shape.dims, shape->dims, shape->rank * sizeof *shape->dims);
}

void prim_set_access(Prim *draft, const Access *access)
{
    draft->attr.view.offset = access->offset;
    for (int axis = 0; axis < draft->shape.rank; axis++)
        draft->attr.view.strides[axis] = draft->shape.dims[axis] == 1 ? 0 : access->strides[axis];
}

/* ---- Leaves ---- */

static Prim leaf_of(PrimKind kind, DType type, const Shape *shape)
{
    Prim draft = prim_draft(kind, NULL, 0);
    draft.type = type;
    prim_set_shape(&draft, shape);
    prim_infer_draft(&draft);
    return draft;
}

static Prim *numbered_input(Program *p, DType type, const Shape *shape, int number)
{
    Prim draft = leaf_of(PRIM_INPUT, type, shape);
    draft.attr.input = number;
    Prim *input = intern(p, &draft, fingerprint_of(&draft, 0));
    while (p->inputs.count <= number)
        PUSH(p->arena, p->inputs, NULL);
    p->inputs.items[number] = input;
    return prim_is_empty(input) ? empty_like(p, input) : input;
}

Prim *prim_input(Program *p, DType type, const Shape *shape)
{
    return numbered_input(p, type, shape, p->inputs.count);
}

Prim *prim_weight(Program *p, const Tensor *tensor, uint64_t identity)
{
    Prim draft = leaf_of(PRIM_CONSTANT, tensor->type, &tensor->shape);
    draft.value = &(Tensor){draft.type, draft.shape, tensor->data, tensor->is_mapped, tensor->holds_fp4};
    return intern(p, &draft, fingerprint_of(&draft, identity));
}

Prim *prim_constant(Program *p, const Tensor *tensor)
{
    Prim draft = leaf_of(PRIM_CONSTANT, tensor->type, &tensor->shape);
    const size_t bytes = tensor_bytes(tensor);
    const uint64_t fingerprint = fingerprint_of(&draft, hash_bytes(tensor->data, bytes, 0));
    Tensor copy = {draft.type, draft.shape};
    if (!table_get(&p->by_fingerprint, &fingerprint, sizeof fingerprint))
        copy.data = arena_copy(p->arena, tensor->data, bytes);
    draft.value = &copy;
    return intern(p, &draft, fingerprint);
}

Prim *prim_converted_number(Program *p, DType type, const void *value, DType value_type)
{
    Scalar element = {0};
    if (dtype_is_supported(type))
        dtype_convert(&element, type, value, value_type, 1, false);
    return prim_constant(p, &(Tensor){.type = type, .data = &element});
}

Prim *prim_number(Program *p, DType type, double value)
{
    return prim_converted_number(p, type, &value, KILN_F64);
}

Prim *prim_integer(Program *p, DType type, int64_t value)
{
    return prim_converted_number(p, type, &value, KILN_I64);
}

Prim *prim_fill(Program *p, DType type, const Shape *shape, double value)
{
    return prim_view(p, prim_number(p, type, value), shape, &(Access){0});
}

static void check_axis(const Shape *shape, int axis)
{
    if (axis < 0 || axis >= shape->rank)
        raise_error(KILN_BAD_MODEL, "axis %d does not fit the shape %s", axis, shape_text(shape).chars);
}

Prim *prim_iota(Program *p, const Shape *shape, int axis)
{
    check_axis(shape, axis);
    Prim draft = leaf_of(PRIM_IOTA, KILN_I64, &SHAPE(shape->dims[axis]));
    Access along = {0};
    along.strides[axis] = 1;
    return prim_view(p, prim_finish_draft(p, &draft), shape, &along);
}

Prim *prim_rebuild_leaf(Program *p, const Prim *model, Prim *draft)
{
    if (model->kind == PRIM_INPUT)
        return numbered_input(p, model->type, &model->shape, model->attr.input);
    if (shape_count(&model->shape) <= FEW_ELEMENTS)
        return prim_constant(p, model->value);
    draft->value = model->value;
    return intern(p, draft, model->fingerprint);
}

/* ---- Views ---- */

static bool changes_nothing(const Prim *view)
{
    return shape_equal(&view->shape, &view->in[0]->shape) && access_is_dense(&view->attr.view, &view->shape);
}

Prim *prim_view(Program *p, Prim *x, const Shape *shape, const Access *access)
{
    Prim draft = prim_draft(PRIM_VIEW, &x, 1);
    prim_set_shape(&draft, shape);
    prim_set_access(&draft, access);
    prim_infer_draft(&draft);
    if (changes_nothing(&draft))
        return x;
    const Prim *outermost = x;
    while (x->kind == PRIM_VIEW &&
           access_compose(&draft.shape, &draft.attr.view, &x->shape, &x->attr.view, &draft.attr.view))
        x = x->in[0];
    if (changes_nothing(&draft))
        return x;
    Prim *view = prim_finish_draft(p, &draft);
    if (outermost != x && !view->is_constant)
        prim_add_origins(p, view, &outermost->origins);
    return view;
}

Prim *prim_reshape(Program *p, Prim *x, const Shape *shape)
{
    const Prim wanted = leaf_of(PRIM_INPUT, x->type, shape);
    if (shape_count(&wanted.shape) != shape_count(&x->shape))
        raise_error(KILN_BAD_MODEL, "cannot reshape %s to %s", shape_text(&x->shape).chars, shape_text(shape).chars);
    const Access dense = access_dense(shape);
    return prim_view(p, x, shape, &dense);
}

Prim *prim_transpose(Program *p, Prim *x, const int *order)
{
    const Access dense = access_dense(&x->shape);
    Shape shape = {x->shape.rank};
    Access access = {0};
    uint32_t seen = 0;
    for (int axis = 0; axis < shape.rank; axis++) {
        check_axis(&x->shape, order[axis]);
        if (seen >> order[axis] & 1)
            raise_error(KILN_BAD_MODEL, "a permutation names axis %d twice", order[axis]);
        seen |= 1U << order[axis];
        shape.dims[axis] = x->shape.dims[order[axis]];
        access.strides[axis] = dense.strides[order[axis]];
    }
    return prim_view(p, x, &shape, &access);
}

Prim *prim_move_axis(Program *p, Prim *x, int from, int to)
{
    check_axis(&x->shape, from);
    check_axis(&x->shape, to);
    int order[MAX_RANK] = {0};
    for (int axis = 0, next = 0; axis < x->shape.rank; axis++) {
        next += next == from;
        order[axis] = axis == to ? from : next++;
    }
    return prim_transpose(p, x, order);
}

Prim *prim_slice(Program *p, Prim *x, int axis, int64_t start, int64_t count, int64_t step)
{
    check_axis(&x->shape, axis);
    const int64_t extent = x->shape.dims[axis];
    int64_t reach = 0;
    if (count < 0 || (count && (__builtin_mul_overflow(count - 1, step, &reach) || start < 0 || start >= extent ||
                                reach < -start || reach >= extent - start)))
        raise_error(KILN_BAD_MODEL,
                    "%" PRId64 " elements from %" PRId64 " in steps of %" PRId64 " do not fit axis %d of the shape %s",
                    count, start, step, axis, shape_text(&x->shape).chars);
    Shape shape = x->shape;
    Access access = access_dense(&shape);
    shape.dims[axis] = count;
    access.offset = count ? start * access.strides[axis] : 0;
    access.strides[axis] *= count > 1 ? step : 0;
    return prim_view(p, x, &shape, &access);
}

static bool broadcasts_to(const Shape *from, const Shape *to)
{
    if (to->rank < from->rank || to->rank > MAX_RANK)
        return false;
    for (int axis = 0; axis < from->rank; axis++)
        if (from->dims[axis] != 1 && from->dims[axis] != to->dims[axis + to->rank - from->rank])
            return false;
    return true;
}

Prim *prim_broadcast(Program *p, Prim *x, const Shape *shape)
{
    if (shape_equal(&x->shape, shape))
        return x;
    if (!broadcasts_to(&x->shape, shape))
        raise_error(KILN_BAD_MODEL, "cannot broadcast %s to %s", shape_text(&x->shape).chars, shape_text(shape).chars);
    const Access dense = access_dense(&x->shape);
    const int64_t added = shape->rank - x->shape.rank;
    Access access = {0};
    for (int axis = 0; axis < x->shape.rank; axis++)
        access.strides[axis + added] = dense.strides[axis];
    return prim_view(p, x, shape, &access);
}

Shape broadcast_shapes(const Shape *a, const Shape *b)
{
    const Shape *shorter = a->rank < b->rank ? a : b;
    Shape both = a->rank < b->rank ? *b : *a;
    for (int axis = 0; axis < shorter->rank; axis++) {
        int64_t *extent = &both.dims[axis + both.rank - shorter->rank];
        if (*extent == 1)
            *extent = shorter->dims[axis];
        else if (shorter->dims[axis] != 1 && shorter->dims[axis] != *extent)
            raise_error(KILN_BAD_MODEL, "the shapes %s and %s do not broadcast", shape_text(a).chars,
                        shape_text(b).chars);
    }
    return both;
}
