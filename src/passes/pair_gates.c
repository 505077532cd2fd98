/* Makes one product of the two layers of a gate, f(x W) * (x V), with their columns in turn. The gate then reads pairs
 * of neighbours, and can be the product's epilogue. The two may also be the halves of one layer. */
#include "passes/passes.h"
#include "passes/quantized_weights.h"

enum { MOST_MAPS = 32 };

/* product * scale + bias, or some of its columns. */
typedef struct Layer {
    const Prim *end, *whole; /* the second is what `end` is a half of, or itself */
    Prim *product;
    Prim *scale, *bias; /* vectors, or null */
} Layer;

typedef struct Gate {
    Rewriter *r;
    Layer layers[2];
    int layer_count;
    /* The layers' ends, and the maps from there on, each after its operands. */
    const Prim *members[MOST_MAPS];
    int reads[MOST_MAPS], member_count;
} Gate;

/* ---- Matching ---- */

static bool is_unshared(const Rewriter *r, const Prim *prim)
{
    return use_count(r, prim) == 1;
}

static Prim *take_constant_step(Rewriter *r, Prim **prim, ScalarOp op)
{
    if (!is_map(*prim, op) || (*prim)->type != KILN_F32 || !is_unshared(r, (*prim)->in[0]))
        return NULL;
    Prim *columns = column_constant(r->p, (*prim)->in[1]);
    if (columns)
        *prim = (*prim)->in[0];
    return columns;
}

static bool read_whole_layer(Rewriter *r, Prim *prim, Layer *layer)
{
    layer->whole = prim;
    if (is_loose_cast(prim) && !is_exact_cast(prim) && is_unshared(r, prim->in[0]))
        prim = prim->in[0];
    layer->bias = take_constant_step(r, &prim, SCALAR_ADD);
    layer->scale = take_constant_step(r, &prim, SCALAR_MUL);
    if (is_map(prim, SCALAR_CAST) && prim->type == KILN_F32 && prim->in[0]->type == KILN_I32 &&
        is_unshared(r, prim->in[0]))
        prim = prim->in[0];
    layer->product = prim;
    return prim->kind == PRIM_MATMUL && (dtype_is_float(prim->type) || prim->type == KILN_I32) &&
           prim->in[1]->is_constant && prim->in[1]->shape.rank == 2 && dtype_size(prim->in[0]->type) <= 2;
}

static bool is_half_of_columns(Program *p, Prim *view)
{
    Prim *whole = view->in[0];
    const int last = (int)whole->shape.rank - 1;
    if (last < 0 || whole->shape.dims[last] % 2)
        return false;
    const int64_t half = whole->shape.dims[last] / 2;
    return view == prim_slice(p, whole, last, view->attr.view.offset ? half : 0, half, 1);
}

static bool read_layer(Rewriter *r, Prim *prim, Layer *layer)
{
    layer->end = prim;
    if (prim->kind != PRIM_VIEW)
        return read_whole_layer(r, prim, layer);
    return use_count(r, prim->in[0]) == 2 && read_whole_layer(r, prim->in[0], layer) && is_half_of_columns(r->p, prim);
}

/* One that a kernel has as an argument, and need not load. */
static bool is_plain_number(const Prim *prim)
{
    return prim->is_constant && shape_count(&(prim->kind == PRIM_VIEW ? prim->in[0] : prim)->shape) == 1;
}

static int member_number(const Gate *gate, const Prim *prim)
{
    for (int i = 0; i < gate->member_count; i++)
        if (gate->members[i] == prim)
            return i;
    return -1;
}

/* False unless `prim` is made of layers and numbers by maps. */
static bool gather_members(Gate *gate, Prim *prim, int depth)
{
    const int known = member_number(gate, prim);
    if (known >= 0)
        gate->reads[known]++;
    if (known >= 0 || prim->is_constant)
        return known >= 0 || is_plain_number(prim);
    Layer layer;
    if (read_layer(gate->r, prim, &layer)) {
        if (gate->layer_count == COUNT_OF(gate->layers))
            return false;
        gate->layers[gate->layer_count++] = layer;
    } else {
        if (prim->kind != PRIM_MAP || depth == MOST_MAPS)
            return false;
        for (int i = 0; i < prim->in_count; i++)
            if (!gather_members(gate, prim->in[i], depth + 1))
                return false;
    }
    if (gate->member_count == MOST_MAPS)
        return false;
    gate->reads[gate->member_count] = 1;
    gate->members[gate->member_count++] = prim;
    return true;
}

static bool is_closed_gate(const Gate *gate)
{
    for (int i = 0; i < gate->member_count - 1; i++)
        if (gate->reads[i] != use_count(gate->r, gate->members[i]))
            return false;
    const Layer *a = &gate->layers[0], *b = &gate->layers[1];
    const bool are_halves = a->end != a->whole || b->end != b->whole;
    return gate->layer_count == 2 && a->product->in[0] == b->product->in[0] &&
           dtype_is_float(a->end->type) == dtype_is_float(b->end->type) && (a->whole == b->whole) == are_halves;
}

/* Whether only arithmetic with numbers, such as a quantizer's, lies between this and the next product. Anything more
 * would keep the gate out of the epilogue. */
static bool leads_to_product(const Rewriter *r, const Prim *original)
{
    const Prims readers = original_readers(r, original);
    const Prim *reader = readers.items[0];
    if (readers.count > 1 || !reader)
        return false;
    if (reader->kind != PRIM_MAP)
        return is_contraction(reader) || (is_reshape(reader) && leads_to_product(r, reader));
    for (int i = 0; i < reader->in_count; i++)
        if (reader->in[i] != original && !is_plain_number(reader->in[i]))
            return false;
    return leads_to_product(r, reader);
}

/* ---- Rewriting ---- */

/* A layer's share of a tensor whose first axis is the product's columns, with an axis of 1 after that. */
static Prim *share_of(Program *p, const Layer *layer, Prim *all)
{
    const int64_t first = layer->end == layer->whole ? 0 : layer->end->attr.view.offset;
    const int64_t count = from_last(&layer->end->shape, 0);
    return prim_reshape(p, prim_slice(p, all, 0, first, count, 1),
                        &SHAPE(count, 1, shape_span(&all->shape, 1, all->shape.rank)));
}

static Prim *in_turn(const Gate *gate, Prim *of_first, Prim *of_second)
{
    Program *p = gate->r->p;
    Prim *shares[] = {share_of(p, &gate->layers[0], of_first), share_of(p, &gate->layers[1], of_second)};
    Shape shape = of_first->shape;
    shape.dims[0] = 2 * shares[0]->shape.dims[0];
    return prim_reshape(p, prim_concat(p, shares, COUNT_OF(shares), 1), &shape);
}

static Prim *vectors_in_turn(const Gate *gate, Prim *first, Prim *second, double neutral)
{
    if (!first && !second)
        return NULL;
    Prim *filler = prim_fill(gate->r->p, KILN_F32, &(first ? first : second)->shape, neutral);
    return in_turn(gate, first ? first : filler, second ? second : filler);
}

static Prim *paired_layer(const Gate *gate)
{
    Program *p = gate->r->p;
    const Layer *a = &gate->layers[0], *b = &gate->layers[1];
    Prim *rows = in_turn(gate, prim_move_axis(p, a->product->in[1], 1, 0), prim_move_axis(p, b->product->in[1], 1, 0));
    Prim *scale = vectors_in_turn(gate, a->scale, b->scale, 1), *bias = vectors_in_turn(gate, a->bias, b->bias, 0);
    const DType type = a->product->type == b->product->type ? a->product->type : KILN_F32;
    Prim *sums = prim_matmul(p, a->product->in[0], prim_move_axis(p, rows, 0, 1), type);
    if (scale || bias)
        sums = scale_and_shift(p, prim_cast(p, sums, KILN_F32), scale, bias);
    return prim_cast(p, sums, a->end->type == b->end->type ? a->end->type : KILN_F32);
}

Prim *pair_gates(Rewriter *r, Prim *prim)
{
    Gate gate = {r};
    if (!r->pairs_columns || !is_map(prim, SCALAR_MUL) || !gather_members(&gate, prim, 0) || !is_closed_gate(&gate) ||
        !leads_to_product(r, r->original))
        return prim;
    if (r->packs_weights && !are_encoded_alike(r->p, gate.layers[0].product->in[1], gate.layers[1].product->in[1]))
        return prim;
    Prim *both = paired_layer(&gate), *images[MOST_MAPS];
    const int last = (int)prim->shape.rank - 1;
    for (int i = 0; i < gate.member_count; i++) {
        const Prim *member = gate.members[i];
        const bool is_second = member == gate.layers[1].end;
        if (is_second || member == gate.layers[0].end) {
            images[i] =
                prim_cast(r->p, prim_slice(r->p, both, last, is_second, prim->shape.dims[last], 2), member->type);
            continue;
        }
        Prim *in[3];
        for (int j = 0; j < member->in_count; j++)
            in[j] = member->in[j]->is_constant ? member->in[j] : images[member_number(&gate, member->in[j])];
        images[i] = prim_rebuild(r->p, member, in);
    }
    return images[gate.member_count - 1];
}
