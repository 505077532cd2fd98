/* The builders of build.h that compute: maps, reductions, products and the rest. */
#include <string.h>

#include "primitives/attention.h"
#include "primitives/build.h"
#include "primitives/drafts.h"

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
        repeated &= prim_broadcast_axes(in[i]);
    }
    if (repeated) {
        const Access dense = access_dense(&shape);
        Shape once = shape;
        for (int axis = 0; axis < shape.rank; axis++)
            once.dims[axis] = repeated >> axis & 1 ? 1 : shape.dims[axis];
        for (int i = 0; i < count; i++)
            in[i] = prim_view(p, in[i], &once, &dense);
    }
    Prim draft = prim_draft(PRIM_MAP, in, count);
    draft.type = type;
    draft.attr.op = op;
    return prim_broadcast(p, prim_from_draft(p, &draft), &shape);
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
    Prim draft = prim_draft(PRIM_REDUCE, &x, 1);
    draft.attr.reduce.op = op;
    draft.attr.reduce.axes = axes;
    prim_infer_draft(&draft);
    if (shape_equal(&draft.shape, &x->shape))
        return x;
    /* A kernel's space has the result's axes and then the reduced ones, so too many are taken one at a time. */
    if (x->shape.rank + __builtin_popcount(axes) > MAX_RANK && axes & (axes - 1)) {
        Prim *wide = dtype_is_float(x->type) && x->type != KILN_F64 ? prim_cast(p, x, KILN_F32) : x;
        return prim_cast(p, prim_reduce(p, op, prim_reduce(p, op, wide, axes & (axes - 1)), axes & -axes), x->type);
    }
    if (!prim_is_empty(x))
        return prim_finish_draft(p, &draft);
    const Scalar identity = scalar_identity(op, x->type);
    return prim_broadcast(p, prim_converted_number(p, x->type, &identity, scalar_type(x->type)), &draft.shape);
}

Prim *prim_scan(Program *p, ScalarOp op, Prim *x)
{
    Prim draft = prim_draft(PRIM_SCAN, &x, 1);
    draft.attr.op = op;
    return prim_from_draft(p, &draft);
}

Prim *prim_gather(Program *p, Prim *data, Prim *offsets, const Shape *shape, const Access *access)
{
    Prim *in[] = {data, prim_broadcast(p, offsets, shape)};
    Prim draft = prim_draft(PRIM_GATHER, in, 2);
    prim_infer_draft(&draft);
    prim_set_access(&draft, access);
    return prim_finish_draft(p, &draft);
}

Prim *prim_sample(Program *p, Prim *data, Prim *y, Prim *x, const Shape *shape, const Access *access, Plane plane)
{
    Prim *in[] = {data, NULL, NULL};
    in[1] = prim_broadcast(p, y, shape);
    in[2] = prim_broadcast(p, x, shape);
    Prim draft = prim_draft(PRIM_SAMPLE, in, 3);
    prim_set_shape(&draft, shape);
    prim_set_access(&draft, access);
    draft.attr.sample.plane = plane;
    return prim_from_draft(p, &draft);
}

Prim *prim_scatter(Program *p, ScalarOp op, Prim *data, Prim *offsets, Prim *updates)
{
    Prim *in[] = {data, offsets, updates};
    Prim draft = prim_draft(PRIM_SCATTER, in, 3);
    draft.attr.op = op;
    prim_infer_draft(&draft);
    if (prim_is_empty(updates))
        return data;
    const bool accumulates = op == SCALAR_ADD || op == SCALAR_MUL;
    if (!accumulates || !dtype_is_float(data->type) || dtype_size(data->type) > 2)
        return prim_finish_draft(p, &draft);
    Prim *wide_data = prim_cast(p, data, KILN_F32), *wide_updates = prim_cast(p, updates, KILN_F32);
    return prim_cast(p, prim_scatter(p, op, wide_data, offsets, wide_updates), data->type);
}

Prim *prim_scatter_in_place(Program *p, Prim *target, Prim *offsets, Prim *updates)
{
    Prim *in[] = {target, offsets, updates};
    Prim draft = prim_draft(PRIM_SCATTER, in, 3);
    draft.attr.scatter.op = SCALAR_CAST;
    draft.attr.scatter.is_in_place = true;
    return prim_from_draft(p, &draft);
}

Prim *prim_write(Program *p, Prim *target, Prim *piece, int axis, int64_t start)
{
    Prim *in[] = {target, piece};
    Prim draft = prim_draft(PRIM_WRITE, in, 2);
    draft.attr.write.axis = axis;
    draft.attr.write.start = start;
    return prim_from_draft(p, &draft);
}

Prim *prim_concat(Program *p, Prim *const *pieces, int count, int axis)
{
    Prim draft = prim_draft(PRIM_CONCAT, pieces, count);
    draft.attr.axis = axis;
    prim_infer_draft(&draft);
    draft.in = NEW_ARRAY(p->arena, Prim *, count);
    draft.in_count = 0;
    for (int i = 0; i < count; i++)
        if (!prim_is_empty(pieces[i]))
            draft.in[draft.in_count++] = pieces[i];
    return draft.in_count == 1 ? draft.in[0] : prim_finish_draft(p, &draft);
}

/* The same matrices, without the last batch axes along which they repeat. */
static Prim *without_repeats(Program *p, Prim *b)
{
    const int64_t full_rank = b->shape.rank - 2;
    int64_t rank = full_rank;
    while (rank > 0 && (b->shape.dims[rank - 1] == 1 || prim_broadcast_axes(b) >> (rank - 1) & 1))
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
    Prim draft = prim_draft(PRIM_MATMUL, in, 2);
    draft.type = type;
    prim_infer_draft(&draft);
    in[1] = without_repeats(p, b);
    return prim_finish_draft(p, &draft);
}

Prim *prim_conv(Program *p, Prim *x, Prim *w, const Convolution *conv, DType type)
{
    Prim *in[] = {x, w};
    Prim draft = prim_draft(PRIM_CONV, in, 2);
    draft.type = type;
    draft.attr.conv.groups = conv->groups;
    draft.attr.conv.pool = conv->pool;
    for (int axis = 0; axis < min_i64(x->shape.rank - 2, MAX_SPATIAL_RANK); axis++) {
        draft.attr.conv.strides[axis] = conv->strides[axis];
        draft.attr.conv.dilations[axis] = conv->dilations[axis];
        draft.attr.conv.pads_before[axis] = conv->pads_before[axis];
        draft.attr.conv.pads_after[axis] = conv->pads_after[axis];
    }
    for (int axis = 0; axis < min_i64(x->shape.rank - 2, MAX_PHASED_RANK); axis++) {
        draft.attr.conv.phases[axis] = conv->phases[axis];
        draft.attr.conv.cut_before[axis] = conv->cut_before[axis];
        draft.attr.conv.cut_after[axis] = conv->cut_after[axis];
    }
    return prim_from_draft(p, &draft);
}

Prim *prim_argsort(Program *p, Prim *x, Sorting sort)
{
    Prim draft = prim_draft(PRIM_ARGSORT, &x, 1);
    draft.attr.sort = sort;
    return prim_from_draft(p, &draft);
}

Prim *prim_suppress(Program *p, Prim *boxes, Prim *candidates, float overlap, int64_t limit)
{
    Prim *in[] = {boxes, candidates};
    Prim draft = prim_draft(PRIM_SUPPRESS, in, 2);
    draft.attr.suppress.overlap = overlap;
    draft.attr.suppress.limit = limit;
    return prim_from_draft(p, &draft);
}

Prim *prim_attention(Program *p, Prim *q, Prim *k, Prim *v, Prim *const *parts, AttentionForm form)
{
    Prim *in[3 + PART_COUNT] = {q, k, v};
    Prim draft = prim_draft(PRIM_ATTENTION, in, 3);
    form.parts = 0;
    for (int part = 0; part < PART_COUNT; part++) {
        if (parts[part]) {
            in[draft.in_count++] = parts[part];
            form.parts |= 1 << part;
        }
    }
    draft.attr.attention = form;
    return prim_from_draft(p, &draft);
}

Prim *prim_without_repeats(Program *p, Prim *x)
{
    const uint32_t repeats = prim_broadcast_axes(x);
    const Access dense = access_dense(&x->shape);
    Shape shape = x->shape;
    for (int axis = 0; axis < shape.rank; axis++)
        shape.dims[axis] = repeats >> axis & 1 ? 1 : shape.dims[axis];
    return prim_view(p, x, &shape, &dense);
}

Prim *prim_survey(Program *p, Prim *const *parts, AttentionForm form, const Shape *scores)
{
    Prim *in[PART_COUNT] = {0};
    Prim draft = prim_draft(PRIM_SURVEY, in, 0);
    /* It leaves out what concerns the products, so that all layers share one survey. */
    draft.attr.attention = (AttentionForm){.outside = form.outside,
                                           .drops_product = form.drops_product,
                                           .drops_mask = form.drops_mask,
                                           .keys = from_last(scores, 0)};
    for (int part = 0; part < PART_BIAS; part++) {
        if (parts[part]) {
            in[draft.in_count++] = prim_without_repeats(p, parts[part]);
            draft.attr.attention.parts |= 1 << part;
        }
    }
    Shape sights = *scores;
    sights.dims[sights.rank - 1] = SIGHT_WORDS;
    return prim_broadcast(p, prim_from_draft(p, &draft), &sights);
}

Prim *prim_recur(Program *p, const Recurrence *recurrence, Prim *const *in)
{
    Prim *operands[RECUR_OPERAND_COUNT];
    for (int i = 0; i < RECUR_OPERAND_COUNT; i++)
        operands[i] = in[i] ? in[i] : prim_number(p, in[RECUR_INPUTS]->type, 0);
    Prim draft = prim_draft(PRIM_RECUR, operands, RECUR_OPERAND_COUNT);
    draft.attr.recur = *recurrence;
    return prim_from_draft(p, &draft);
}

Prim *prim_pack(Program *p, Prim *codes, CodeFormat format)
{
    Prim draft = prim_draft(PRIM_PACK, &codes, 1);
    draft.attr.encoding.format = format;
    return prim_from_draft(p, &draft);
}

Prim *prim_resident(Program *p, Prim *constant)
{
    Prim draft = prim_draft(PRIM_RESIDENT, &constant, 1);
    return prim_from_draft(p, &draft);
}

Prim *prim_packed_matmul(Program *p, Prim *const *in, const Encoding *encoding, int64_t columns, DType type)
{
    Prim draft = prim_draft(PRIM_PACKED_MATMUL, in, 3);
    draft.type = type;
    draft.shape = in[0]->shape;
    draft.shape.dims[draft.shape.rank - 1] = columns;
    draft.attr.encoding = *encoding;
    return prim_from_draft(p, &draft);
}

Prim *prim_unpack(Program *p, Prim *codes, Prim *parameters, const Encoding *encoding)
{
    Prim *in[] = {codes, parameters};
    Prim draft = prim_draft(PRIM_UNPACK, in, 2);
    draft.attr.encoding = *encoding;
    return prim_from_draft(p, &draft);
}

Prim *prim_custom(Program *p, const CustomCall *call, uint64_t identity, Prim *const *in, int count, DType type,
                  const Shape *shape)
{
    Prim draft = prim_draft(PRIM_CUSTOM, in, count);
    draft.type = type;
    prim_set_shape(&draft, shape);
    draft.attr.custom.identity = identity;
    draft.attr.custom.call = call;
    return prim_from_draft(p, &draft);
}

static Prim *build_like(Program *p, const Prim *model, Prim *const *in)
{
    const PrimAttributes *attr = &model->attr;
    Prim draft = prim_draft(model->kind, in, model->in_count);
    draft.type = model->type;
    draft.shape = model->shape;
    memcpy(&draft.attr, attr, sizeof *attr);
    switch (model->kind) {
    case PRIM_INPUT:
    case PRIM_CONSTANT:
        return prim_rebuild_leaf(p, model, &draft);
    case PRIM_VIEW:
        return prim_view(p, in[0], &model->shape, &attr->view);
    case PRIM_MAP:
        if (scalar_changes_type(attr->op) && in[0]->type == model->type)
            return in[0];
        return map(p, attr->op, model->type, in, model->in_count);
    case PRIM_MATMUL:
        return prim_matmul(p, in[0], in[1], model->type);
    default:
        return prim_from_draft(p, &draft);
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
