#include "primitives/build.h"

#include <inttypes.h>
#include <string.h>

#include "primitives/evaluate.h"
#include "primitives/rules.h"

/* Enough for a shape, or for the pads of every axis. */
enum { FEW_ELEMENTS = 2 * MAX_IMAGE_RANK };

/* ---- From a draft on the stack to a primitive of the program ---- */

static void infer(Prim *draft)
{
    Error err;
    if (prim_infer(draft, &err) != KILN_OK)
        raise_error(KILN_BAD_MODEL, "%s", err.message);
}

static bool is_empty(const Prim *prim)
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
        prim->is_constant = prim->kind != PRIM_INPUT;
        for (int i = 0; i < prim->in_count; i++)
            prim->is_constant &= prim->in[i]->is_constant;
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

static bool is_few_numbers(const Prim *prim)
{
    if (prim->kind == PRIM_VIEW && shape_count(&prim->shape) <= FEW_ELEMENTS)
        prim = prim->in[0];
    return (prim->kind == PRIM_CONSTANT || prim->kind == PRIM_IOTA) && shape_count(&prim->shape) <= FEW_ELEMENTS;
}

/* The axes along which a primitive is known to repeat itself. */
static uint32_t broadcast_axes(const Prim *prim)
{
    if (prim->kind != PRIM_VIEW)
        return 0;
    uint32_t axes = 0;
    for (int axis = 0; axis < prim->shape.rank; axis++)
        axes |= (uint32_t)(prim->shape.dims[axis] > 1 && !prim->attr.view.strides[axis]) << axis;
    return axes;
}

static bool folds_at_once(const Prim *draft)
{
    for (int i = 0; i < draft->in_count; i++)
        if (!is_few_numbers(draft->in[i]))
            return false;
    return draft->in_count && shape_count(&draft->shape) <= FEW_ELEMENTS && !broadcast_axes(draft);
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

/* Takes a draft that has been inferred. A result with elements that is made from none is zero. */
static Prim *finish(Program *p, Prim *draft)
{
    if (is_empty(draft))
        return empty_like(p, draft);
    for (int i = 0; i < draft->in_count; i++)
        if (is_empty(draft->in[i]))
            return prim_fill(p, draft->type, &draft->shape, 0);
    return folds_at_once(draft) ? fold(p, draft) : intern(p, draft, fingerprint_of(draft, 0));
}

static Prim *build(Program *p, Prim *draft)
{
    infer(draft);
    return finish(p, draft);
}

static Prim draft_of(PrimKind kind, Prim *const *in, int count)
{
    Prim draft;
    memset(&draft, 0, sizeof draft);
    draft.kind = kind;
    draft.in = (Prim **)in;
    draft.in_count = count;
    return draft;
}

static void set_shape(Prim *draft, const Shape *shape)
{
    if (shape->rank < 0 || shape->rank > MAX_RANK)
        raise_error(KILN_BAD_MODEL, "a tensor would have rank %" PRId64 ", and the limit is %d", shape->rank, MAX_RANK);
    draft->shape.rank = shape->rank;
    memcpy(draft->shape.dims, shape->dims, shape->rank * sizeof *shape->dims);
}

static void set_access(Prim *draft, const Access *access)
{
    draft->attr.view.offset = access->offset;
    for (int axis = 0; axis < draft->shape.rank; axis++)
        draft->attr.view.strides[axis] = draft->shape.dims[axis] == 1 ? 0 : access->strides[axis];
}

/* ---- Leaves ---- */

static Prim leaf_of(PrimKind kind, DType type, const Shape *shape)
{
    Prim draft = draft_of(kind, NULL, 0);
    draft.type = type;
    set_shape(&draft, shape);
    infer(&draft);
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
    return is_empty(input) ? empty_like(p, input) : input;
}

Prim *prim_input(Program *p, DType type, const Shape *shape)
{
    return numbered_input(p, type, shape, p->inputs.count);
}

Prim *prim_weight(Program *p, const Tensor *tensor, uint64_t identity)
{
    Prim draft = leaf_of(PRIM_CONSTANT, tensor->type, &tensor->shape);
    draft.value = &(Tensor){draft.type, draft.shape, tensor->data, tensor->is_mapped};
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

static Prim *converted_number(Program *p, DType type, const void *value, DType value_type)
{
    Scalar element = {0};
    if (dtype_is_supported(type))
        dtype_convert(&element, type, value, value_type, 1, false);
    return prim_constant(p, &(Tensor){.type = type, .data = &element});
}

Prim *prim_number(Program *p, DType type, double value)
{
    return converted_number(p, type, &value, KILN_F64);
}

Prim *prim_integer(Program *p, DType type, int64_t value)
{
    return converted_number(p, type, &value, KILN_I64);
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
    return prim_view(p, finish(p, &draft), shape, &along);
}

/* ---- Views ---- */

static bool changes_nothing(const Prim *view)
{
    return shape_equal(&view->shape, &view->in[0]->shape) && access_is_dense(&view->attr.view, &view->shape);
}

Prim *prim_view(Program *p, Prim *x, const Shape *shape, const Access *access)
{
    Prim draft = draft_of(PRIM_VIEW, &x, 1);
    set_shape(&draft, shape);
    set_access(&draft, access);
    infer(&draft);
    if (changes_nothing(&draft))
        return x;
    const Prim *outermost = x;
    while (x->kind == PRIM_VIEW &&
           access_compose(&draft.shape, &draft.attr.view, &x->shape, &x->attr.view, &draft.attr.view))
        x = x->in[0];
    if (changes_nothing(&draft))
        return x;
    Prim *view = finish(p, &draft);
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

/* ---- Maps ---- */

static Prim *map(Program *p, ScalarOp op, DType type, Prim *const *operands, int count)
{
    Shape shape = operands[0]->shape;
    for (int i = 1; i < count; i++)
        shape = broadcast_shapes(&shape, &operands[i]->shape);
    Prim *in[3];
    uint32_t repeated = ~0U;
    for (int i = 0; i < count; i++) {
        in[i] = prim_broadcast(p, operands[i], &shape);
        repeated &= broadcast_axes(in[i]);
    }
    if (repeated) {
        const Access dense = access_dense(&shape);
        Shape once = shape;
        for (int axis = 0; axis < shape.rank; axis++)
            once.dims[axis] = repeated >> axis & 1 ? 1 : shape.dims[axis];
        for (int i = 0; i < count; i++)
            in[i] = prim_view(p, in[i], &once, &dense);
    }
    Prim draft = draft_of(PRIM_MAP, in, count);
    draft.type = type;
    draft.attr.op = op;
    return prim_broadcast(p, build(p, &draft), &shape);
}

Prim *prim_unary(Program *p, ScalarOp op, Prim *x)
{
    return map(p, op, x->type, &x, 1);
}

Prim *prim_binary(Program *p, ScalarOp op, Prim *a, Prim *b)
{
    return map(p, op, a->type, (Prim *[]){a, b}, 2);
}

Prim *prim_with_number(Program *p, ScalarOp op, Prim *x, double number)
{
    return prim_binary(p, op, x, prim_number(p, x->type, number));
}

Prim *prim_select(Program *p, Prim *condition, Prim *if_true, Prim *if_false)
{
    return map(p, SCALAR_SELECT, if_true->type, (Prim *[]){condition, if_true, if_false}, 3);
}

Prim *prim_check_index(Program *p, Prim *indices, int64_t extent, uint32_t site)
{
    Prim *in[] = {indices, NULL, NULL};
    in[1] = prim_integer(p, KILN_I64, extent);
    in[2] = prim_integer(p, KILN_I64, site);
    return map(p, SCALAR_CHECK_INDEX, KILN_I64, in, 3);
}

Prim *prim_cast(Program *p, Prim *x, DType type)
{
    return prim_cast_by(p, SCALAR_CAST, x, type);
}

Prim *prim_cast_by(Program *p, ScalarOp op, Prim *x, DType type)
{
    return x->type == type ? x : map(p, op, type, &x, 1);
}

/* ---- The rest ---- */

Prim *prim_reduce(Program *p, ScalarOp op, Prim *x, uint32_t axes)
{
    Prim draft = draft_of(PRIM_REDUCE, &x, 1);
    draft.attr.reduce.op = op;
    draft.attr.reduce.axes = axes;
    infer(&draft);
    if (shape_equal(&draft.shape, &x->shape))
        return x;
    /* A kernel's space has the result's axes and then the reduced ones, so too many are taken one at a time. */
    if (x->shape.rank + __builtin_popcount(axes) > MAX_RANK && axes & (axes - 1)) {
        Prim *wide = dtype_is_float(x->type) && x->type != KILN_F64 ? prim_cast(p, x, KILN_F32) : x;
        return prim_cast(p, prim_reduce(p, op, prim_reduce(p, op, wide, axes & (axes - 1)), axes & -axes), x->type);
    }
    if (!is_empty(x))
        return finish(p, &draft);
    const Scalar identity = scalar_identity(op, x->type);
    return prim_broadcast(p, converted_number(p, x->type, &identity, scalar_type(x->type)), &draft.shape);
}

Prim *prim_scan(Program *p, ScalarOp op, Prim *x)
{
    Prim draft = draft_of(PRIM_SCAN, &x, 1);
    draft.attr.op = op;
    return build(p, &draft);
}

Prim *prim_gather(Program *p, Prim *data, Prim *offsets, const Shape *shape, const Access *access)
{
    Prim *in[] = {data, prim_broadcast(p, offsets, shape)};
    Prim draft = draft_of(PRIM_GATHER, in, 2);
    infer(&draft);
    set_access(&draft, access);
    return finish(p, &draft);
}

Prim *prim_scatter(Program *p, ScalarOp op, Prim *data, Prim *offsets, Prim *updates)
{
    Prim *in[] = {data, offsets, updates};
    Prim draft = draft_of(PRIM_SCATTER, in, 3);
    draft.attr.op = op;
    infer(&draft);
    if (is_empty(updates))
        return data;
    const bool accumulates = op == SCALAR_ADD || op == SCALAR_MUL;
    if (!accumulates || !dtype_is_float(data->type) || dtype_size(data->type) > 2)
        return finish(p, &draft);
    Prim *wide_data = prim_cast(p, data, KILN_F32), *wide_updates = prim_cast(p, updates, KILN_F32);
    return prim_cast(p, prim_scatter(p, op, wide_data, offsets, wide_updates), data->type);
}

Prim *prim_scatter_in_place(Program *p, Prim *target, Prim *offsets, Prim *updates)
{
    Prim *in[] = {target, offsets, updates};
    Prim draft = draft_of(PRIM_SCATTER, in, 3);
    draft.attr.scatter.op = SCALAR_CAST;
    draft.attr.scatter.is_in_place = true;
    return build(p, &draft);
}

Prim *prim_write(Program *p, Prim *target, Prim *piece, int axis, int64_t start)
{
    Prim *in[] = {target, piece};
    Prim draft = draft_of(PRIM_WRITE, in, 2);
    draft.attr.write.axis = axis;
    draft.attr.write.start = start;
    return build(p, &draft);
}

Prim *prim_concat(Program *p, Prim *const *pieces, int count, int axis)
{
    Prim draft = draft_of(PRIM_CONCAT, pieces, count);
    draft.attr.axis = axis;
    infer(&draft);
    draft.in = NEW_ARRAY(p->arena, Prim *, count);
    draft.in_count = 0;
    for (int i = 0; i < count; i++)
        if (!is_empty(pieces[i]))
            draft.in[draft.in_count++] = pieces[i];
    return draft.in_count == 1 ? draft.in[0] : finish(p, &draft);
}

/* The same matrices, without the last batch axes along which they repeat. */
static Prim *without_repeats(Program *p, Prim *b)
{
    const int64_t full_rank = b->shape.rank - 2;
    int64_t rank = full_rank;
    while (rank > 0 && (b->shape.dims[rank - 1] == 1 || broadcast_axes(b) >> (rank - 1) & 1))
        rank--;
    Shape shape = b->shape;
    Access access = access_dense(&shape);
    shape.rank = rank + 2;
    for (int i = 0; i < 2; i++) {
        shape.dims[rank + i] = shape.dims[full_rank + i];
        access.strides[rank + i] = access.strides[full_rank + i];
    }
    return prim_view(p, b, &shape, &access);
}

Prim *prim_matmul(Program *p, Prim *a, Prim *b, DType type)
{
    Prim *in[] = {a, b};
    Prim draft = draft_of(PRIM_MATMUL, in, 2);
    draft.type = type;
    infer(&draft);
    in[1] = without_repeats(p, b);
    return finish(p, &draft);
}

Prim *prim_conv(Program *p, Prim *x, Prim *w, const Convolution *conv, DType type)
{
    Prim *in[] = {x, w};
    Prim draft = draft_of(PRIM_CONV, in, 2);
    draft.type = type;
    draft.attr.conv.groups = conv->groups;
    for (int axis = 0; axis < min_i64(x->shape.rank - 2, MAX_SPATIAL_RANK); axis++) {
        draft.attr.conv.strides[axis] = conv->strides[axis];
        draft.attr.conv.dilations[axis] = conv->dilations[axis];
        draft.attr.conv.pads_before[axis] = conv->pads_before[axis];
        draft.attr.conv.pads_after[axis] = conv->pads_after[axis];
    }
    return build(p, &draft);
}

Prim *prim_argsort(Program *p, Prim *x, bool descending)
{
    Prim draft = draft_of(PRIM_ARGSORT, &x, 1);
    draft.attr.descending = descending;
    return build(p, &draft);
}

Prim *prim_suppress(Program *p, Prim *boxes, Prim *candidates, float overlap, int64_t limit)
{
    Prim *in[] = {boxes, candidates};
    Prim draft = draft_of(PRIM_SUPPRESS, in, 2);
    draft.attr.suppress.overlap = overlap;
    draft.attr.suppress.limit = limit;
    return build(p, &draft);
}

Prim *prim_attention(Program *p, Prim *const *in, int count, float scale, bool nan_rows_are_zero)
{
    Prim draft = draft_of(PRIM_ATTENTION, in, count);
    draft.attr.attention.scale = scale;
    draft.attr.attention.nan_rows_are_zero = nan_rows_are_zero;
    return build(p, &draft);
}

Prim *prim_custom(Program *p, const CustomCall *call, uint64_t identity, Prim *const *in, int count, DType type,
                  const Shape *shape)
{
    Prim draft = draft_of(PRIM_CUSTOM, in, count);
    draft.type = type;
    set_shape(&draft, shape);
    draft.attr.custom.identity = identity;
    draft.attr.custom.call = call;
    return build(p, &draft);
}

static Prim *build_like(Program *p, const Prim *model, Prim *const *in)
{
    const PrimAttributes *attr = &model->attr;
    Prim draft = draft_of(model->kind, in, model->in_count);
    draft.type = model->type;
    draft.shape = model->shape;
    memcpy(&draft.attr, attr, sizeof *attr);
    switch (model->kind) {
    case PRIM_INPUT:
        return numbered_input(p, model->type, &model->shape, attr->input);
    case PRIM_CONSTANT:
        if (shape_count(&model->shape) <= FEW_ELEMENTS)
            return prim_constant(p, model->value);
        draft.value = model->value;
        return intern(p, &draft, model->fingerprint);
    case PRIM_VIEW:
        return prim_view(p, in[0], &model->shape, &attr->view);
    case PRIM_MAP:
        if (scalar_changes_type(attr->op) && in[0]->type == model->type)
            return in[0];
        return map(p, attr->op, model->type, in, model->in_count);
    case PRIM_MATMUL:
        return prim_matmul(p, in[0], in[1], model->type);
    default:
        return build(p, &draft);
    }
}

Prim *prim_rebuild(Program *p, const Prim *model, Prim *const *in)
{
    Prim *prim = build_like(p, model, in);
    for (int i = 0; i < model->in_count; i++)
        if (prim == in[i])
            return prim;
    prim_add_origins(p, prim, &model->origins);
    if (model->kind == PRIM_MAP && prim->kind == PRIM_VIEW)
        prim_add_origins(p, prim->in[0], &model->origins);
    return prim;
}
