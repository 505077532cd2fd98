/* However a band is spelled, it comes down to a few edges: tests of `key < bound`, where the bound follows the query.
 * So the mask is folded once for each way that those tests can come out. If all ways but one give the same, and hide
 * the key, then that one is the inside of the band. */
#include "passes/bands.h"

#include <string.h>

enum { MOST_EDGES = 4, MOST_VISITS = 400, MOST_TABLES = 4 };

/* A constant of two values, one of which fills an unbroken run of each row. */
typedef struct RunTable {
    const Prim *source;
    Prim *first, *end, *within, *beyond; /* null if it is no such table */
} RunTable;

/* What it folds has the scores' rank, and an extent of 1 wherever it does not vary. Numbers have rank 0. */
typedef struct Folder {
    Program *p;
    Arena *lasting;
    Shape scores;
    Prim *bounds[MOST_EDGES]; /* whole numbers in FP64, which does not wrap */
    int edge_count;
    uint32_t below; /* bit i supposes that the key is below bound i */
    RunTable tables[MOST_TABLES];
    int table_count, visits;
    bool has_failed;
} Folder;

/* A primitive as the scores read it. */
typedef struct Reading {
    Prim *prim;
    Access access;
} Reading;

static bool varies_with(const Folder *f, const Reading *x, int from_end)
{
    return x->access.strides[f->scores.rank - 1 - from_end] != 0;
}

static Reading through_views(const Folder *f, Reading x)
{
    while (x.prim->kind == PRIM_VIEW &&
           access_compose(&f->scores, &x.access, &x.prim->shape, &x.prim->attr.view, &x.access))
        x.prim = x.prim->in[0];
    return x;
}

static Reading operand_of(const Folder *f, const Reading *map, int which)
{
    return through_views(f, (Reading){map->prim->in[which], map->access});
}

static bool is_per_score(const Prim *x)
{
    return x && x->shape.rank && from_last(&x->shape, 0) > 1 && from_last(&x->shape, 1) > 1;
}

static Prim *element_of(Program *p, const Tensor *tensor, const char *element)
{
    return prim_constant(p, &(Tensor){tensor->type, {0}, (void *)element});
}

/* Takes a primitive as it is, or as a number if it is a constant vector of one value. */
static Prim *leaf(Folder *f, const Reading *x)
{
    Shape shape = f->scores;
    for (int axis = 0; axis < shape.rank; axis++)
        shape.dims[axis] = x->access.strides[axis] ? shape.dims[axis] : 1;
    Prim *compact = prim_view(f->p, x->prim, &shape, &x->access);
    if (!compact->is_constant || is_per_score(compact))
        return compact;
    const Tensor *value = prim_value(f->p, compact);
    const size_t size = dtype_size(value->type);
    if (memcmp(value->data, (const char *)value->data + size, tensor_bytes(value) - size) != 0)
        return compact;
    return element_of(f->p, value, value->data);
}

static bool equals(const Prim *x, double number)
{
    return !x->shape.rank && x->value && tensor_get(x->value, 0) == number;
}

/* ---- Edges ---- */

static bool is_below(Folder *f, Prim *bound)
{
    int edge = 0;
    while (edge < f->edge_count && f->bounds[edge] != bound)
        edge++;
    if (edge == MOST_EDGES) {
        f->has_failed = true;
        return false;
    }
    f->bounds[edge] = bound;
    f->edge_count = (int)max_i64(f->edge_count, edge + 1);
    return f->below >> edge & 1;
}

/* slope * key + rest. The rest is null for what has no such form. */
typedef struct Line {
    double slope;
    Prim *rest;
} Line;

static Line line_sum(Program *p, Line a, double sign, Line b)
{
    if (!a.rest || !b.rest)
        return (Line){0};
    return (Line){a.slope + sign * b.slope, prim_binary(p, sign > 0 ? SCALAR_ADD : SCALAR_SUB, a.rest, b.rest)};
}

static Line level(Program *p, double number)
{
    return (Line){0, prim_number(p, KILN_F64, number)};
}

/* A range that an exporter has folded. */
static Line line_of_constant(Folder *f, const Reading *x)
{
    const int64_t keys = from_last(&f->scores, 0);
    Prim *vector = leaf(f, x);
    if (!vector->shape.rank)
        return (Line){0, prim_cast(f->p, vector, KILN_F64)};
    if (shape_count(&vector->shape) != keys)
        return (Line){0};
    const Tensor *values = prim_value(f->p, vector);
    const double first = tensor_get(values, 0), slope = tensor_get(values, 1) - first;
    for (int64_t key = 2; key < keys; key++)
        if (tensor_get(values, key) != first + slope * (double)key)
            return (Line){0};
    return (Line){slope, level(f->p, first).rest};
}

static Line line_of(Folder *f, Reading x)
{
    Program *p = f->p;
    const Prim *prim = x.prim;
    if ((prim->type != KILN_I64 && prim->type != KILN_I32) || ++f->visits > MOST_VISITS)
        return (Line){0};
    if (!varies_with(f, &x, 0))
        return (Line){0, prim_cast(p, leaf(f, &x), KILN_F64)};
    if (prim->kind == PRIM_IOTA) {
        const double slope = (double)x.access.strides[f->scores.rank - 1];
        x.access.strides[f->scores.rank - 1] = 0;
        return (Line){slope, prim_cast(p, leaf(f, &x), KILN_F64)};
    }
    if (prim->is_constant && !varies_with(f, &x, 1))
        return line_of_constant(f, &x);
    if (is_map(prim, SCALAR_CAST) || is_map(prim, SCALAR_CAST_STRICT))
        return line_of(f, operand_of(f, &x, 0));
    if (is_map(prim, SCALAR_NEGATE))
        return line_sum(p, level(p, 0), -1, line_of(f, operand_of(f, &x, 0)));
    if (!is_map(prim, SCALAR_ADD) && !is_map(prim, SCALAR_SUB))
        return (Line){0};
    const Line left = line_of(f, operand_of(f, &x, 0));
    return line_sum(p, left, is_map(prim, SCALAR_ADD) ? 1 : -1, line_of(f, operand_of(f, &x, 1)));
}

static bool is_edge(Line line)
{
    return line.rest && (line.slope == 1 || line.slope == -1);
}

static bool is_negative(Folder *f, Line edge)
{
    if (edge.slope > 0)
        return is_below(f, prim_unary(f->p, SCALAR_NEGATE, edge.rest));
    return !is_below(f, prim_with_number(f->p, SCALAR_ADD, edge.rest, 1));
}

/* Of `a < b + margin`, where either side may be an absolute value. Null unless it is made of edges. */
static Prim *fold_less(Folder *f, Reading a, Reading b, double margin)
{
    Program *p = f->p;
    if (is_map(b.prim, SCALAR_ABS) && !is_map(a.prim, SCALAR_ABS)) {
        Prim *opposite = fold_less(f, b, a, 1 - margin);
        return opposite ? prim_unary(p, SCALAR_NOT, opposite) : NULL;
    }
    const bool is_absolute = is_map(a.prim, SCALAR_ABS);
    const Line left = line_of(f, is_absolute ? operand_of(f, &a, 0) : a);
    const Line lowered = line_sum(p, level(p, -margin), -1, line_of(f, b));
    const Line above = line_sum(p, lowered, 1, left), under = is_absolute ? line_sum(p, lowered, -1, left) : above;
    if (!is_edge(above) || !is_edge(under))
        return NULL;
    const bool holds_above = is_negative(f, above), holds_under = is_negative(f, under);
    return prim_integer(p, KILN_BOOL, holds_above && holds_under);
}

/* ---- Constant masks ---- */

/* Fills in the run of each row that holds `within`. False if a row has two runs, or the table a third value. */
static bool find_runs(const Tensor *table, const char *within, const char *beyond, double *firsts, double *ends)
{
    const int64_t keys = from_last(&table->shape, 0), size = dtype_size(table->type);
    for (int64_t row = 0; row < shape_count(&table->shape) / keys; row++) {
        const char *values = (const char *)table->data + row * keys * size;
        int64_t key = 0;
        while (key < keys && !memcmp(values + key * size, beyond, size))
            key++;
        firsts[row] = (double)key;
        while (key < keys && !memcmp(values + key * size, within, size))
            key++;
        ends[row] = (double)key;
        while (key < keys && !memcmp(values + key * size, beyond, size))
            key++;
        if (key < keys)
            return false;
    }
    return true;
}

/* Later passes borrow a constant's tensor, so it must outlast this program. */
static Prim *lasting_constant(const Folder *f, Tensor tensor)
{
    tensor.data = arena_copy(f->lasting, tensor.data, tensor_bytes(&tensor));
    return prim_weight(f->p, &tensor, hash_bytes(tensor.data, tensor_bytes(&tensor), 0));
}

static RunTable read_table(const Folder *f, const Prim *source)
{
    Program *p = f->p;
    Arena *scratch = arena_create(p->arena);
    const Tensor table = constant_evaluate(scratch, source);
    const size_t size = dtype_size(table.type);
    const char *one = table.data, *other = one, *last = one + tensor_bytes(&table) - size;
    while (other < last && !memcmp(one, other, size))
        other += size;
    Shape rows = table.shape;
    rows.dims[rows.rank - 1] = 1;
    const Tensor firsts = tensor_create(scratch, KILN_F64, &rows), ends = tensor_create(scratch, KILN_F64, &rows);
    RunTable runs = {source};
    const char *values[] = {one, other};
    for (int i = 0; i < 2; i++) {
        if (find_runs(&table, values[i], values[1 - i], firsts.data, ends.data)) {
            runs = (RunTable){source, lasting_constant(f, firsts), lasting_constant(f, ends),
                              element_of(p, &table, values[i]), element_of(p, &table, values[1 - i])};
            break;
        }
    }
    arena_destroy(scratch);
    return runs;
}

/* A bound that no key crosses is no edge. */
static bool is_below_constant(Folder *f, Prim *bound)
{
    double number;
    if (is_number(f->p, bound, &number) && (number == 0 || number == (double)from_last(&f->scores, 0)))
        return number > 0;
    return is_below(f, bound);
}

static Prim *fold_table(Folder *f, Prim *source)
{
    int at = 0;
    while (at < f->table_count && f->tables[at].source != source)
        at++;
    if (at == MOST_TABLES)
        return source;
    if (at == f->table_count)
        f->tables[f->table_count++] = read_table(f, source);
    const RunTable *table = &f->tables[at];
    if (!table->first)
        return source;
    if (table->within == table->beyond)
        return table->within;
    const bool is_before = is_below_constant(f, table->first), is_before_end = is_below_constant(f, table->end);
    return !is_before && is_before_end ? table->within : table->beyond;
}

/* ---- Folding ---- */

static bool is_finite_throughout(const Prim *x)
{
    while (dtype_is_float(x->type) && (x->kind == PRIM_VIEW || is_map(x, SCALAR_CAST) || is_map(x, SCALAR_CAST_STRICT)))
        x = x->in[0];
    return !dtype_is_float(x->type);
}

/* Of a map with operands that commute, where `a` may be a number that decides it. Otherwise null. */
static Prim *decided_by(ScalarOp op, Prim *a, Prim *b)
{
    const bool is_logic = a->type == KILN_BOOL;
    if (op == SCALAR_MUL || (op == SCALAR_AND && is_logic))
        return equals(a, 1) ? b : equals(a, 0) && is_finite_throughout(b) ? a : NULL;
    if (op == SCALAR_OR && equals(a, 1) && is_logic)
        return a;
    return (op == SCALAR_ADD || op == SCALAR_OR) && equals(a, 0) ? b : NULL;
}

static Prim *fold_map(Program *p, const Prim *map, Prim *const *in)
{
    const ScalarOp op = map->attr.op;
    if (scalar_changes_type(op))
        return prim_cast_by(p, op, in[0], map->type);
    if (map->in_count == 1)
        return prim_unary(p, op, in[0]);
    if (op == SCALAR_SELECT && (equals(in[0], 1) || in[1] == in[2]))
        return in[1];
    if (op == SCALAR_SELECT)
        return equals(in[0], 0) ? in[2] : prim_select(p, in[0], in[1], in[2]);
    for (int i = 0; i < 2; i++)
        if (decided_by(op, in[i], in[1 - i]))
            return decided_by(op, in[i], in[1 - i]);
    return prim_binary(p, op, in[0], in[1]);
}

static Prim *fold(Folder *f, Reading x)
{
    const Prim *prim = x.prim;
    f->has_failed |= ++f->visits > MOST_VISITS;
    if (f->has_failed || !varies_with(f, &x, 0) || !varies_with(f, &x, 1))
        return leaf(f, &x);
    if (prim->kind != PRIM_MAP || is_map(prim, SCALAR_CHECK_INDEX))
        return prim->is_constant ? fold_table(f, leaf(f, &x)) : leaf(f, &x);
    if (is_map(prim, SCALAR_LESS) || is_map(prim, SCALAR_LESS_EQUAL)) {
        Prim *outcome = fold_less(f, operand_of(f, &x, 0), operand_of(f, &x, 1), is_map(prim, SCALAR_LESS_EQUAL));
        if (outcome)
            return outcome;
    }
    Prim *in[3] = {0};
    bool has_table = false;
    for (int i = 0; i < prim->in_count; i++) {
        in[i] = fold(f, operand_of(f, &x, i));
        has_table |= is_per_score(in[i]);
    }
    Prim *folded = fold_map(f->p, prim, in);
    /* Such as a comparison of ranges of floats, which only its values can show to be a band. */
    if (folded->is_constant && folded->type == KILN_BOOL && is_per_score(folded) && !has_table)
        return fold_table(f, folded);
    return folded;
}

static Masks fold_masks(Folder *f, const Masks *whole, uint32_t below)
{
    const Access dense = access_dense(&f->scores);
    f->below = below;
    f->visits = 0;
    Prim *mask = fold(f, through_views(f, (Reading){whole->mask, dense}));
    while (is_exact_cast(mask) && dtype_is_float(mask->in[0]->type))
        mask = mask->in[0];
    Prim *keep = whole->keep ? fold(f, through_views(f, (Reading){whole->keep, dense})) : NULL;
    return (Masks){mask, keep && equals(keep, 1) ? NULL : keep};
}

/* ---- The band ---- */

/* Whether `outer` is `inner` and a negative number, or only a number below it. If so, notes how in `inner`. */
static bool describe_outside(Program *p, Masks *inner, const Masks *outer)
{
    double outside = 0, inside = 0;
    inner->drops_product = outer->keep && equals(outer->keep, 0);
    if (!inner->drops_product && outer->keep != inner->keep)
        return false;
    inner->drops_mask = is_number(p, outer->mask, &outside);
    if (inner->drops_mask)
        is_number(p, inner->mask, &inside);
    else if (is_map(outer->mask, SCALAR_ADD))
        for (int i = 0; i < 2; i++)
            if (outer->mask->in[i] == inner->mask ||
                (is_exact_cast(outer->mask->in[i]) && outer->mask->in[i]->in[0] == inner->mask))
                is_number(p, outer->mask->in[1 - i], &outside);
    inner->outside = (float)outside;
    return outside < 0 && outside < inside;
}

static Prim *band_where(const Folder *f, uint32_t below)
{
    Program *p = f->p;
    const double keys = (double)from_last(&f->scores, 0);
    Prim *limits[] = {prim_number(p, KILN_F64, 0), prim_number(p, KILN_F64, keys)};
    for (int edge = 0; edge < f->edge_count; edge++) {
        const int is_end = (int)(below >> edge & 1);
        limits[is_end] = prim_binary(p, is_end ? SCALAR_MIN : SCALAR_MAX, limits[is_end], f->bounds[edge]);
    }
    limits[0] = prim_with_number(p, SCALAR_MIN, limits[0], keys);
    limits[1] = prim_with_number(p, SCALAR_MAX, limits[1], 0);
    Shape rows = f->scores, all = f->scores;
    for (int axis = 0; axis < rows.rank; axis++)
        rows.dims[axis] = 1;
    for (int i = 0; i < 2; i++)
        rows = broadcast_shapes(&rows, &limits[i]->shape);
    for (int i = 0; i < 2; i++)
        limits[i] = prim_broadcast(p, prim_cast(p, limits[i], KILN_I32), &rows);
    all.dims[all.rank - 1] = 2;
    return prim_broadcast(p, prim_concat(p, limits, 2, (int)rows.rank - 1), &all);
}

static Masks spread(const Folder *f, Masks masks)
{
    masks.mask = equals(masks.mask, 0) ? NULL : prim_broadcast(f->p, masks.mask, &f->scores);
    masks.keep = masks.keep ? prim_broadcast(f->p, masks.keep, &f->scores) : NULL;
    return masks;
}

/* Whether every way but `inside` gives the same. */
static bool stands_alone(const Masks *ways, uint32_t count, uint32_t inside)
{
    const Masks *other = &ways[inside ^ 1];
    for (uint32_t way = 0; way < count; way++)
        if (way != inside && (ways[way].mask != other->mask || ways[way].keep != other->keep))
            return false;
    return true;
}

static Masks search(Program *p, Arena *lasting, const Masks *whole)
{
    Folder f = {p, lasting, whole->mask->shape};
    Masks ways[1 << MOST_EDGES];
    for (uint32_t way = 0; way < 1U << f.edge_count; way++) /* the count grows as edges are met */
        ways[way] = fold_masks(&f, whole, way);
    if (f.has_failed)
        return *whole;
    if (!f.edge_count)
        return spread(&f, ways[0]);
    for (uint32_t way = 0; way < 1U << f.edge_count; way++) {
        Masks inner = ways[way];
        if (is_per_score(inner.mask) || is_per_score(inner.keep) || !stands_alone(ways, 1U << f.edge_count, way) ||
            !describe_outside(p, &inner, &ways[way ^ 1]))
            continue;
        inner.band = band_where(&f, way);
        return spread(&f, inner);
    }
    return *whole;
}

Masks find_band(Rewriter *r, Prim *mask, Prim *keep)
{
    void **memo = rule_memo(r, hash_number(mask->fingerprint, keep ? keep->fingerprint : 0));
    if (!*memo) {
        const Masks found = search(r->p, r->notes_arena, &(Masks){mask, keep});
        *memo = arena_copy(r->p->arena, &found, sizeof found);
    }
    return *(const Masks *)*memo;
}
