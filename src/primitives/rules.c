#include "primitives/rules.h"
#include "primitives/attention.h"

#include <inttypes.h>
#include <string.h>

#define REQUIRE(condition, ...)                            \
    do {                                                   \
        if (!(condition))                                  \
            return fail(err, KILN_BAD_MODEL, __VA_ARGS__); \
    } while (0)

#define SHAPE_OF(prim) shape_text(&(prim)->shape).chars

static Status require_one_type(const char *what, const Prim *a, const Prim *b, Error *err)
{
    REQUIRE(a->type == b->type, "%s needs operands of one type, not %s and %s", what, dtype_name(a->type),
            dtype_name(b->type));
    return KILN_OK;
}

static bool start_alike(const Prim *a, const Prim *b, int64_t axes)
{
    return !memcmp(a->shape.dims, b->shape.dims, axes * sizeof(int64_t));
}

static bool is_reduction(ScalarOp op)
{
    return op == SCALAR_ADD || op == SCALAR_MUL || op == SCALAR_MIN || op == SCALAR_MAX;
}

static bool is_narrow_float(DType type)
{
    return dtype_is_float(type) && type != KILN_F64;
}

static Status infer_view(Prim *prim, Error *err)
{
    const Prim *x = prim->in[0];
    prim->type = x->type;
    REQUIRE(shape_is_valid(&prim->shape), "the shape %s is negative or too large", SHAPE_OF(prim));
    REQUIRE(!shape_count(&prim->shape) || access_stays_inside(&prim->attr.view, &prim->shape, shape_count(&x->shape)),
            "a view of shape %s reaches outside a tensor of shape %s", SHAPE_OF(prim), SHAPE_OF(x));
    return KILN_OK;
}

static Status infer_map(Prim *prim, Error *err)
{
    const ScalarOp op = prim->attr.op;
    const char *name = scalar_name(op);
    REQUIRE(prim->in_count == scalar_operand_count(op), "%s takes %d operands", name, scalar_operand_count(op));
    const Prim *last = prim->in[prim->in_count - 1];
    for (int i = 0; i < prim->in_count; i++) {
        const Prim *x = prim->in[i];
        REQUIRE(shape_equal(&x->shape, &last->shape), "%s has shapes %s and %s", name, SHAPE_OF(x), SHAPE_OF(last));
        if (op == SCALAR_SELECT && i == 0)
            REQUIRE(x->type == KILN_BOOL, "a condition must be bool, not %s", dtype_name(x->type));
        else
            TRY(require_one_type(name, x, last, err));
    }
    const bool needs_float = op >= SCALAR_FLOOR && op <= SCALAR_ATANH;
    const bool needs_bits = op == SCALAR_NOT || (op >= SCALAR_AND && op <= SCALAR_SHIFT_RIGHT);
    REQUIRE(dtype_is_float(last->type) ? !needs_bits : !needs_float, "%s does not take %s", name,
            dtype_name(last->type));
    prim->shape = last->shape;
    if (op == SCALAR_IS_NAN || op == SCALAR_EQUAL || op == SCALAR_LESS || op == SCALAR_LESS_EQUAL)
        prim->type = KILN_BOOL;
    else if (!scalar_changes_type(op))
        prim->type = last->type;
    REQUIRE(op != SCALAR_BIT_CAST || dtype_size(prim->type) == dtype_size(last->type), "%s and %s differ in size",
            dtype_name(last->type), dtype_name(prim->type));
    return KILN_OK;
}

static Status infer_reduce(Prim *prim, Error *err)
{
    const Prim *x = prim->in[0];
    REQUIRE(is_reduction(prim->attr.reduce.op), "cannot reduce by %s", scalar_name(prim->attr.reduce.op));
    REQUIRE(!(prim->attr.reduce.axes >> x->shape.rank), "a reduced axis does not fit the shape %s", SHAPE_OF(x));
    prim->type = x->type;
    prim->shape = x->shape;
    for (int axis = 0; axis < x->shape.rank; axis++)
        if (prim->attr.reduce.axes >> axis & 1)
            prim->shape.dims[axis] = 1;
    return KILN_OK;
}

static Status infer_scan(Prim *prim, Error *err)
{
    const Prim *x = prim->in[0];
    REQUIRE(x->shape.rank > 0, "cannot scan a tensor of rank 0");
    REQUIRE(prim->attr.op == SCALAR_ADD || prim->attr.op == SCALAR_MUL, "cannot scan by %s",
            scalar_name(prim->attr.op));
    prim->type = x->type;
    prim->shape = x->shape;
    return KILN_OK;
}

static Status infer_argsort(Prim *prim, Error *err)
{
    const Prim *x = prim->in[0];
    const Sorting *sort = &prim->attr.sort;
    REQUIRE(x->shape.rank > 0, "cannot sort a tensor of rank 0");
    const bool fits = !sort->run || (sort->piece % sort->run == 0 && sort->piece / sort->run <= MOST_SORTED_RUNS);
    REQUIRE(fits && sort->count > 0 && sort->count <= sort->piece, "cannot sort %" PRId64 " of %" PRId64 " at once",
            sort->count, sort->piece);
    const int64_t length = from_last(&x->shape, 0);
    prim->type = KILN_I64;
    prim->shape = x->shape;
    prim->shape.dims[x->shape.rank - 1] =
        length / sort->piece * sort->count + min_i64(length % sort->piece, sort->count);
    return KILN_OK;
}

static Status infer_indexed(Prim *prim, Error *err)
{
    const Prim *data = prim->in[0], *offsets = prim->in[1];
    REQUIRE(offsets->type == KILN_I64, "offsets must be int64, not %s", dtype_name(offsets->type));
    prim->type = data->type;
    prim->shape = prim->kind == PRIM_GATHER ? offsets->shape : data->shape;
    if (prim->kind == PRIM_GATHER)
        return KILN_OK;
    const Prim *updates = prim->in[2];
    REQUIRE(is_reduction(prim->attr.op) || prim->attr.op == SCALAR_CAST, "cannot scatter by %s",
            scalar_name(prim->attr.op));
    REQUIRE(shape_equal(&offsets->shape, &updates->shape), "indices of shape %s do not fit updates of shape %s",
            SHAPE_OF(offsets), SHAPE_OF(updates));
    return require_one_type("a scatter", data, updates, err);
}

static Status infer_sample(Prim *prim, Error *err)
{
    const Prim *data = prim->in[0], *y = prim->in[1], *x = prim->in[2];
    REQUIRE(is_narrow_float(data->type) && y->type == KILN_F32 && x->type == KILN_F32 &&
                shape_equal(&y->shape, &x->shape) && y->shape.rank + 2 <= MAX_RANK,
            "cannot sample %s at %s %s", dtype_name(data->type), dtype_name(y->type), SHAPE_OF(y));
    prim->type = data->type;
    prim->shape = y->shape;
    const Planes planes = planes_of(prim);
    REQUIRE(!shape_count(&prim->shape) || !shape_count(&data->shape) ||
                access_stays_inside(&planes.access, &planes.shape, shape_count(&data->shape)),
            "a sampled plane reaches outside a tensor of shape %s", SHAPE_OF(data));
    return KILN_OK;
}

static Status infer_concat(Prim *prim, Error *err)
{
    const Prim *first = prim->in[0];
    const int axis = prim->attr.axis;
    REQUIRE(axis >= 0 && axis < first->shape.rank, "axis %d does not fit the shape %s", axis, SHAPE_OF(first));
    prim->type = first->type;
    prim->shape = first->shape;
    for (int i = 1; i < prim->in_count; i++) {
        const Prim *piece = prim->in[i];
        Shape rest = piece->shape;
        rest.dims[axis] = first->shape.dims[axis];
        REQUIRE(shape_equal(&rest, &first->shape), "cannot join the shapes %s and %s along axis %d", SHAPE_OF(first),
                SHAPE_OF(piece), axis);
        TRY(require_one_type("a concatenation", first, piece, err));
        prim->shape.dims[axis] += piece->shape.dims[axis];
        REQUIRE(shape_is_valid(&prim->shape), "the shape %s is too large", SHAPE_OF(prim));
    }
    return KILN_OK;
}

static Status check_product_types(const Prim *prim, Error *err)
{
    const DType type = prim->in[0]->type;
    TRY(require_one_type("a product", prim->in[0], prim->in[1], err));
    REQUIRE(dtype_is_float(type) == dtype_is_float(prim->type) && (type == KILN_F64) == (prim->type == KILN_F64),
            "a product of %s cannot give %s", dtype_name(type), dtype_name(prim->type));
    return KILN_OK;
}

static Status infer_matmul(Prim *prim, Error *err)
{
    const Prim *a = prim->in[0], *b = prim->in[1];
    const int64_t batch_rank = b->shape.rank - 2, last = a->shape.rank - 1;
    REQUIRE(batch_rank >= 0 && last > batch_rank && start_alike(a, b, batch_rank) &&
                a->shape.dims[last] == b->shape.dims[batch_rank],
            "cannot multiply matrices of shapes %s and %s", SHAPE_OF(a), SHAPE_OF(b));
    prim->shape = a->shape;
    prim->shape.dims[last] = b->shape.dims[batch_rank + 1];
    return check_product_types(prim, err);
}

static Status infer_conv_extent(Prim *prim, int axis, Error *err)
{
    const Convolution *conv = &prim->attr.conv;
    const int64_t stride = conv->strides[axis], dilation = conv->dilations[axis];
    const int64_t before = conv->pads_before[axis], after = conv->pads_after[axis];
    const int64_t taps = prim->in[1]->shape.dims[axis + 1];
    REQUIRE(min_i64(stride, dilation) > 0 && max_i64(stride, dilation) <= INT32_MAX,
            "stride %" PRId64 " or dilation %" PRId64 " is out of range", stride, dilation);
    REQUIRE(min_i64(before, after) >= 0 && max_i64(before, after) <= INT32_MAX,
            "padding of %" PRId64 " and %" PRId64 " is out of range", before, after);
    REQUIRE(taps > 0 && taps <= INT32_MAX, "a kernel cannot have %" PRId64 " taps", taps);
    const int64_t padded = prim->in[0]->shape.dims[axis + 1] + before + after, window = (taps - 1) * dilation + 1;
    REQUIRE(window <= padded, "a window of %" PRId64 " does not fit a padded extent of %" PRId64, window, padded);
    prim->shape.dims[axis + 1] = (padded - window) / stride + 1;
    return KILN_OK;
}

static Status infer_phases(Prim *prim, Error *err)
{
    const Convolution *conv = &prim->attr.conv;
    int64_t *dims = prim->shape.dims, *filters = &dims[prim->shape.rank - 1];
    REQUIRE(conv->groups == 1 && prim->shape.rank - 2 <= MAX_PHASED_RANK, "this convolution cannot have phases");
    for (int i = 0; i < prim->shape.rank - 2; i++) {
        const int64_t phases = conv->phases[i], before = conv->cut_before[i], after = conv->cut_after[i];
        REQUIRE(phases > 0 && *filters % phases == 0 && min_i64(before, after) >= 0 &&
                    before + after < dims[i + 1] * phases,
                "%" PRId64 " phases and their cuts do not fit axis %d", phases, i + 1);
        dims[i + 1] = dims[i + 1] * phases - before - after;
        *filters /= phases;
    }
    return KILN_OK;
}

static Status infer_pool(Prim *prim, Error *err)
{
    const Pool *pool = &prim->attr.conv.pool;
    REQUIRE(prim->shape.rank == 4 && prim->type == KILN_F32 && !prim->attr.conv.phases[0],
            "this convolution cannot have a pool");
    for (int i = 0; i < 2; i++) {
        const int64_t beyond_first = pool->before[i] + prim->shape.dims[i + 1] + pool->after[i] - pool->taps;
        REQUIRE(beyond_first >= 0 && beyond_first % 2 == 0, "the pool does not fit axis %d", i + 1);
        prim->shape.dims[i + 1] = beyond_first / 2 + 1;
    }
    return KILN_OK;
}

static Status infer_conv(Prim *prim, Error *err)
{
    const Prim *x = prim->in[0], *w = prim->in[1];
    const int64_t last = x->shape.rank - 1, groups = prim->attr.conv.groups;
    REQUIRE(x->shape.rank == w->shape.rank && last >= 2 && last - 1 <= MAX_SPATIAL_RANK,
            "cannot convolve a tensor of rank %d with weights of rank %d", (int)x->shape.rank, (int)w->shape.rank);
    const int64_t channels = x->shape.dims[last], filters = w->shape.dims[0];
    REQUIRE(groups > 0 && channels % groups == 0 && filters % groups == 0 && channels / groups == w->shape.dims[last],
            "%" PRId64 " channels in %" PRId64 " groups do not fit %" PRId64 " filters of %" PRId64 " channels",
            channels, groups, filters, w->shape.dims[last]);
    prim->shape = x->shape;
    prim->shape.dims[last] = filters;
    for (int axis = 0; axis < last - 1; axis++)
        TRY(infer_conv_extent(prim, axis, err));
    if (prim->attr.conv.phases[0])
        TRY(infer_phases(prim, err));
    if (prim->attr.conv.pool.taps)
        TRY(infer_pool(prim, err));
    return check_product_types(prim, err);
}

static Status infer_suppress(Prim *prim, Error *err)
{
    const Prim *boxes = prim->in[0], *candidates = prim->in[1];
    REQUIRE(boxes->type == KILN_F32 && candidates->type == KILN_BOOL, "suppression takes fp32 and bool, not %s and %s",
            dtype_name(boxes->type), dtype_name(candidates->type));
    REQUIRE(boxes->shape.rank == 3 && boxes->shape.dims[2] == 4 && candidates->shape.rank == 2 &&
                start_alike(boxes, candidates, 2),
            "boxes of shape %s do not fit candidates of shape %s", SHAPE_OF(boxes), SHAPE_OF(candidates));
    prim->type = KILN_BOOL;
    prim->shape = candidates->shape;
    return KILN_OK;
}

static bool fits_scores(const Prim *operand, AttentionPart part, const Shape *scores)
{
    Shape rows = *scores;
    rows.dims[rows.rank - 1] = part == PART_BAND ? 2 : SIGHT_WORDS;
    switch (part) {
    case PART_MASK:
        return is_narrow_float(operand->type) && shape_equal(&operand->shape, scores);
    case PART_KEEP:
        return operand->type == KILN_BOOL && shape_equal(&operand->shape, scores);
    case PART_BAND:
    case PART_SURVEY:
        return operand->type == KILN_I32 && shape_equal(&operand->shape, &rows);
    default:
        return is_narrow_float(operand->type) && divides_like_scores(&operand->shape, scores);
    }
}

static Status infer_attention(Prim *prim, Error *err)
{
    const AttentionForm *form = &prim->attr.attention;
    const Prim *q = prim->in[0], *k = prim->in[1], *v = prim->in[2];
    const int64_t last = q->shape.rank - 1;
    REQUIRE(last >= 1 && k->shape.rank == q->shape.rank && v->shape.rank == q->shape.rank &&
                start_alike(q, k, last - 1) && start_alike(k, v, last) && q->shape.dims[last] == k->shape.dims[last] &&
                q->shape.dims[last] > 0,
            "attention cannot take the shapes %s, %s and %s", SHAPE_OF(q), SHAPE_OF(k), SHAPE_OF(v));
    REQUIRE(dtype_is_float(q->type), "attention does not take %s", dtype_name(q->type));
    REQUIRE(prim->in_count == 3 + __builtin_popcount(form->parts), "attention has other operands than its form says");
    TRY(require_one_type("attention", q, k, err));
    TRY(require_one_type("attention", q, v, err));
    Shape scores = q->shape;
    scores.dims[last] = k->shape.dims[last - 1];
    for (int part = 0; part < PART_COUNT; part++) {
        const int which = attention_operand(form, part);
        REQUIRE(which < 0 || fits_scores(prim->in[which], part, &scores),
                "a mask of %s %s does not fit scores of shape %s", dtype_name(prim->in[which]->type),
                SHAPE_OF(prim->in[which]), shape_text(&scores).chars);
    }
    prim->type = KILN_F32;
    prim->shape = q->shape;
    prim->shape.dims[last] = v->shape.dims[last];
    return KILN_OK;
}

static Status infer_survey(Prim *prim, Error *err)
{
    const AttentionForm *form = &prim->attr.attention;
    const int64_t last = prim->in[0]->shape.rank - 1;
    REQUIRE(last >= 1 && prim->in_count == __builtin_popcount(form->parts) && form->parts < 1 << PART_BIAS,
            "a survey has other operands than its form says");
    Shape scores = prim->in[0]->shape;
    for (int i = 1; i < prim->in_count; i++)
        for (int axis = 0; axis < last; axis++)
            scores.dims[axis] = max_i64(scores.dims[axis], prim->in[i]->shape.dims[axis]);
    scores.dims[last] = form->keys;
    for (int part = 0; part < PART_BIAS; part++) {
        if (survey_operand(form, part) < 0)
            continue;
        Prim whole = *prim->in[survey_operand(form, part)];
        for (int axis = 0; axis <= last; axis++)
            whole.shape.dims[axis] = whole.shape.dims[axis] == 1 ? scores.dims[axis] : whole.shape.dims[axis];
        REQUIRE(fits_scores(&whole, part, &scores), "a survey cannot take %s %s", dtype_name(whole.type),
                SHAPE_OF(&whole));
    }
    prim->type = KILN_I32;
    prim->shape = scores;
    prim->shape.dims[last] = SIGHT_WORDS;
    return KILN_OK;
}

static Status infer_recur(Prim *prim, Error *err)
{
    const Prim *inputs = prim->in[RECUR_INPUTS];
    const CellKind cell = prim->attr.recur.cell;
    REQUIRE(dtype_is_float(inputs->type) && inputs->shape.rank == 4 && inputs->shape.dims[2] <= 2 &&
                inputs->shape.dims[3] % cell == 0,
            "a recurrence cannot take %s %s", dtype_name(inputs->type), SHAPE_OF(inputs));
    const RecurrenceSizes n = recurrence_sizes(&prim->attr.recur, &inputs->shape);
    const Shape shapes[] = {[RECUR_WEIGHTS] = SHAPE(n.directions, cell * n.size, n.size),
                            [RECUR_HIDDEN] = SHAPE(n.directions, n.batch, n.size),
                            [RECUR_MEMORY] = SHAPE(n.directions, n.batch, n.size),
                            [RECUR_TERMS] = SHAPE(n.directions, cell_term_count(cell) * n.size),
                            [RECUR_LENGTHS] = SHAPE(n.batch)};
    for (int i = RECUR_WEIGHTS; i < RECUR_OPERAND_COUNT; i++) {
        const Prim *x = prim->in[i];
        const bool is_absent = i != RECUR_WEIGHTS && !x->shape.rank;
        REQUIRE(is_absent ||
                    (shape_equal(&x->shape, &shapes[i]) && x->type == (i == RECUR_LENGTHS ? KILN_I64 : inputs->type)),
                "%s %s does not fit a recurrence of %s %s", dtype_name(x->type), SHAPE_OF(x), dtype_name(inputs->type),
                SHAPE_OF(inputs));
    }
    prim->type = inputs->type;
    prim->shape = SHAPE(n.steps + cell_state_count(cell), n.batch, n.directions, n.size);
    return KILN_OK;
}

static Status infer_write(Prim *prim, Error *err)
{
    const Prim *target = prim->in[0], *piece = prim->in[1];
    const int64_t axis = prim->attr.write.axis, start = prim->attr.write.start;
    REQUIRE(axis >= 0 && axis < piece->shape.rank, "axis %" PRId64 " does not fit the shape %s", axis, SHAPE_OF(piece));
    Shape whole = piece->shape;
    whole.dims[axis] = target->shape.dims[axis];
    REQUIRE(shape_equal(&whole, &target->shape) && start >= 0 && start + piece->shape.dims[axis] <= whole.dims[axis],
            "a piece of shape %s does not fit in %s from %" PRId64, SHAPE_OF(piece), SHAPE_OF(target), start);
    prim->type = target->type;
    prim->shape = target->shape;
    return require_one_type("a write", target, piece, err);
}

static Status infer_pack(Prim *prim, Error *err)
{
    const Prim *codes = prim->in[0];
    REQUIRE(codes->is_constant && codes->shape.rank == 2 && dtype_size(codes->type) == 1, "cannot pack %s%s",
            dtype_name(codes->type), SHAPE_OF(codes));
    prim->type = KILN_U32;
    prim->shape = packed_shape(prim->attr.encoding.format, &codes->shape);
    return KILN_OK;
}

static Status infer_resident(Prim *prim, Error *err)
{
    REQUIRE(prim->in[0]->is_constant, "only a constant can be resident");
    prim->type = prim->in[0]->type;
    prim->shape = prim->in[0]->shape;
    return KILN_OK;
}

/* The padding hides the number of columns, so the shape is given. */
static Status infer_packed_matmul(Prim *prim, Error *err)
{
    const Prim *a = prim->in[0], *codes = prim->in[1];
    const Shape weights = SHAPE(from_last(&prim->shape, 0), from_last(&a->shape, 0));
    const Shape packed = packed_shape(prim->attr.encoding.format, &weights);
    REQUIRE(shape_equal(&packed, &codes->shape) && prim->shape.rank == a->shape.rank &&
                start_alike(prim, a, a->shape.rank - 1),
            "cannot multiply %s by packed weights of shape %s", SHAPE_OF(a), SHAPE_OF(codes));
    return require_one_type("a packed product", a, prim->in[2], err);
}

static Status infer_unpack(Prim *prim, Error *err)
{
    const Prim *codes = prim->in[0];
    REQUIRE(codes->type == KILN_U32 && codes->shape.rank == 4, "cannot unpack %s%s", dtype_name(codes->type),
            SHAPE_OF(codes));
    prim->type = prim->in[1]->type;
    prim->shape = SHAPE(codes->shape.dims[0] * CODE_TILE_ROWS,
                        codes->shape.dims[1] * code_tile_depth(prim->attr.encoding.format));
    return KILN_OK;
}

static const struct {
    const char *name;
    int fewest_operands, most_operands;
    Status (*infer)(Prim *prim, Error *err);
} kinds[] = {
    [PRIM_INPUT] = {"input"},
    [PRIM_CONSTANT] = {"constant"},
    [PRIM_IOTA] = {"iota"},
    [PRIM_VIEW] = {"view", 1, 1, infer_view},
    [PRIM_MAP] = {"map", 1, 3, infer_map},
    [PRIM_REDUCE] = {"reduce", 1, 1, infer_reduce},
    [PRIM_SCAN] = {"scan", 1, 1, infer_scan},
    [PRIM_GATHER] = {"gather", 2, 2, infer_indexed},
    [PRIM_SAMPLE] = {"sample", 3, 3, infer_sample},
    [PRIM_SCATTER] = {"scatter", 3, 3, infer_indexed},
    [PRIM_CONCAT] = {"concat", 1, INT32_MAX, infer_concat},
    [PRIM_MATMUL] = {"matmul", 2, 2, infer_matmul},
    [PRIM_CONV] = {"conv", 2, 2, infer_conv},
    [PRIM_ARGSORT] = {"argsort", 1, 1, infer_argsort},
    [PRIM_SUPPRESS] = {"suppress", 2, 2, infer_suppress},
    [PRIM_ATTENTION] = {"attention", 3, MAX_OPERANDS, infer_attention},
    [PRIM_SURVEY] = {"survey", 1, 3, infer_survey},
    [PRIM_RECUR] = {"recur", RECUR_OPERAND_COUNT, RECUR_OPERAND_COUNT, infer_recur},
    [PRIM_CUSTOM] = {"custom", 1, MAX_OPERANDS},
    [PRIM_WRITE] = {"write", 2, 2, infer_write},
    [PRIM_PACK] = {"pack", 1, 1, infer_pack},
    [PRIM_RESIDENT] = {"resident", 1, 1, infer_resident},
    [PRIM_PACKED_MATMUL] = {"packed_matmul", 3, 3, infer_packed_matmul},
    [PRIM_UNPACK] = {"unpack", 2, 2, infer_unpack},
};

const char *prim_kind_name(PrimKind kind)
{
    return kinds[kind].name;
}

bool prim_kind_folds(PrimKind kind)
{
    return kind != PRIM_INPUT && kind != PRIM_RESIDENT;
}

Status prim_infer(Prim *prim, Error *err)
{
    REQUIRE(prim->in_count >= kinds[prim->kind].fewest_operands && prim->in_count <= kinds[prim->kind].most_operands,
            "%s cannot take %d operands", kinds[prim->kind].name, prim->in_count);
    if (kinds[prim->kind].infer)
        TRY(kinds[prim->kind].infer(prim, err));
    REQUIRE(dtype_is_supported(prim->type), "the type %s is not supported", dtype_name(prim->type));
    REQUIRE(shape_is_valid(&prim->shape), "the shape %s is negative or too large", SHAPE_OF(prim));
    return KILN_OK;
}
