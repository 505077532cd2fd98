/* Finds softmax(scores) * V however it is spelled, and makes it one primitive. */
#include "primitives/attention.h"
#include <math.h>

#include "passes/bands.h"
#include "passes/passes.h"
#include "passes/score_terms.h"
#include "passes/shared_heads.h"

enum { LONGEST_CHAIN = 16 };

typedef struct AttentionMatch {
    Rewriter *r;
    const Prim *softmax; /* its division */
    double output_scale;
    uint8_t zero_rows;
    bool is_shared;

    /* A score is (keep ? capped(scale * product) + terms : 0) + mask. The last two may be null, and have the shape
     * `scores`. */
    const Prim *product;
    double scale, cap;
    Terms terms;
    Prim *mask, *keep;
    Shape scores;
} AttentionMatch;

static int64_t last_extent(const Prim *prim, int from_end)
{
    return prim->shape.rank > from_end ? prim->shape.dims[prim->shape.rank - 1 - from_end] : 1;
}

static bool changes_only_form(const Prim *prim)
{
    if (prim->kind == PRIM_MAP)
        return scalar_changes_type(prim->attr.op) && prim->attr.op != SCALAR_BIT_CAST && dtype_is_float(prim->type) &&
               dtype_is_float(prim->in[0]->type);
    return is_reshape(prim) && last_extent(prim, 0) == last_extent(prim->in[0], 0);
}

/* If `prim` is something times or over a number, returns that something. */
static Prim *without_factor(Program *p, const Prim *prim, double *factor)
{
    double number;
    if (is_map(prim, SCALAR_MUL)) {
        if (is_number(p, prim->in[0], factor))
            return prim->in[1];
        return is_number(p, prim->in[1], factor) ? prim->in[0] : NULL;
    }
    if (!is_map(prim, SCALAR_DIV) || !is_number(p, prim->in[1], &number))
        return NULL;
    *factor = 1 / number;
    return prim->in[0];
}

static const Prim *earlier_form(const Prim *prim)
{
    return changes_only_form(prim) ? prim->in[0] : NULL;
}

/* If `prim` is "0 where x is NaN, and else x", with x in any types and shapes, returns the x that both sides read. */
static const Prim *guarded_against_nan(Program *p, const Prim *prim)
{
    double number;
    if (!is_map(prim, SCALAR_SELECT) || !is_map(prim->in[0], SCALAR_IS_NAN) || !is_number(p, prim->in[1], &number) ||
        number != 0)
        return NULL;
    for (const Prim *kept = prim->in[2]; kept; kept = earlier_form(kept))
        for (const Prim *tested = prim->in[0]->in[0]; tested; tested = earlier_form(tested))
            if (tested == kept)
                return kept;
    return NULL;
}

/* Whether `prim` is "0 where the largest score is minus infinity, and else their softmax", as in the Attention
 * operator.
 */
static bool zeroes_hidden_rows(Program *p, const Prim *prim)
{
    double number;
    if (!is_map(prim, SCALAR_SELECT) || !is_softmax(prim->in[2]) || !is_number(p, prim->in[1], &number) || number != 0)
        return false;
    const Prim *largest = prim->in[2]->in[0]->in[0]->in[1], *test = prim->in[0];
    if (test->kind != PRIM_VIEW || !access_equal(&test->attr.view, &largest->attr.view))
        return false;
    test = test->in[0];
    return is_map(test, SCALAR_EQUAL) && test->in[0] == largest->in[0] && is_number(p, test->in[1], &number) &&
           number == -INFINITY;
}

/* A Q and DQ on the probabilities are looked through, since the fused kernel keeps those wider. */
static bool find_softmax(AttentionMatch *match, const Prim *prim)
{
    Program *p = match->r->p;
    const Prim *read_twice = NULL;
    for (int length = 0; length < LONGEST_CHAIN; length++) {
        match->is_shared |= use_count(match->r, prim) > 1 + (prim == read_twice);
        if (is_softmax(prim)) {
            match->softmax = prim;
            return true;
        }
        const Prim *guards = guarded_against_nan(p, prim);
        double factor = 1;
        const bool hides = zeroes_hidden_rows(p, prim);
        if (guards || hides || changes_only_form(prim))
            prim = prim->in[guards || hides ? 2 : 0];
        else if (!(prim = without_factor(p, prim, &factor)))
            return false;
        match->zero_rows = (uint8_t)max_i64(match->zero_rows, guards  ? ZERO_NAN_ROWS
                                                              : hides ? ZERO_HIDDEN_ROWS
                                                                      : ZERO_NO_ROWS);
        match->output_scale *= factor;
        read_twice = guards ? guards : read_twice;
    }
    return false;
}

/* The first mask says how the batch is divided into axes. */
static void note_shape(AttentionMatch *match, const Prim *mask)
{
    if (!match->terms.count && !match->keep && last_extent(mask, 1) == last_extent(match->product, 1) &&
        mask->shape.rank >= 2)
        match->scores = mask->shape;
}

static Prim *as_mask(AttentionMatch *match, Prim *mask)
{
    Program *p = match->r->p;
    note_shape(match, mask);
    return prim_reshape(p, dtype_is_float(mask->type) ? prim_cast(p, mask, KILN_F32) : mask, &match->scores);
}

static void add_choice(AttentionMatch *match, Prim *condition, bool is_kept_if_true, Prim *otherwise)
{
    Program *p = match->r->p;
    Prim *kept = as_mask(match, is_kept_if_true ? condition : prim_unary(p, SCALAR_NOT, condition));
    match->keep = match->keep ? prim_binary(p, SCALAR_AND, match->keep, kept) : kept;
    match->mask =
        prim_select(p, kept, match->mask ? match->mask : prim_number(p, KILN_F32, 0), as_mask(match, otherwise));
}

static void add_addend(AttentionMatch *match, Prim *addend, bool subtracts)
{
    Program *p = match->r->p;
    note_shape(match, addend);
    if (match->keep)
        match->mask = prim_binary(p, subtracts ? SCALAR_SUB : SCALAR_ADD, match->mask, as_mask(match, addend));
    else
        PUSH(p->arena, match->terms, (Term){addend, subtracts ? -1 : 1});
}

static void add_factor(AttentionMatch *match, double factor)
{
    *(match->cap != 0 ? &match->cap : &match->scale) *= factor;
    for (int i = 0; i < match->terms.count; i++)
        match->terms.items[i].factor *= factor;
    if (match->mask)
        match->mask = prim_with_number(match->r->p, SCALAR_MUL, match->mask, factor);
}

/* Only a product itself can be capped. */
static bool add_cap(AttentionMatch *match)
{
    if (match->terms.count || match->keep || match->cap != 0) {
        *match = (AttentionMatch){match->r,         match->softmax,   match->output_scale,
                                  match->zero_rows, match->is_shared, .scale = 1};
        return false;
    }
    match->cap = 1;
    return true;
}

/* On failure it leaves the match without a product. */
static bool find_scores(AttentionMatch *match, const Prim *prim, int depth)
{
    Program *p = match->r->p;
    if (prim->kind == PRIM_MATMUL && !prim->is_constant) {
        match->product = prim;
        match->scores = prim->shape;
        return true;
    }
    double factor;
    if (depth == LONGEST_CHAIN || prim->is_constant || dtype_size(prim->type) == 1)
        return false;
    if (changes_only_form(prim))
        return find_scores(match, prim->in[0], depth + 1);
    if (is_map(prim, SCALAR_TANH))
        return find_scores(match, prim->in[0], depth + 1) && add_cap(match);
    const Prim *scaled = without_factor(p, prim, &factor);
    if (scaled && factor != 0 && find_scores(match, scaled, depth + 1)) {
        add_factor(match, factor);
        return true;
    }
    const bool selects = is_map(prim, SCALAR_SELECT), subtracts = is_map(prim, SCALAR_SUB);
    if (!selects && !subtracts && !is_map(prim, SCALAR_ADD))
        return false;
    const int candidates = subtracts ? 1 : 2; /* the operands that may be the scores */
    for (int i = 0; i < candidates; i++) {
        if (!find_scores(match, prim->in[selects + i], depth + 1))
            continue;
        Prim *other = prim->in[selects + 1 - i];
        if (selects)
            add_choice(match, prim->in[0], i == 0, other);
        else
            add_addend(match, other, subtracts);
        return true;
    }
    return false;
}

/* A product's second operand, with a matrix for each of the first's. */
static Prim *second_operand(Program *p, const Prim *product)
{
    const Prim *b = product->in[1];
    const Access dense = access_dense(&b->shape);
    Shape shape = product->shape;
    Access access = {0};
    for (int axis = 0; axis < b->shape.rank; axis++) {
        const int64_t at = axis < b->shape.rank - 2 ? axis : axis + shape.rank - b->shape.rank;
        shape.dims[at] = b->shape.dims[axis];
        access.strides[at] = dense.strides[axis];
    }
    return prim_view(p, product->in[1], &shape, &access);
}

static Prim *matrices(Program *p, Prim *x, const Shape *scores, double *scale)
{
    Shape shape = *scores;
    shape.dims[shape.rank - 2] = last_extent(x, 1);
    shape.dims[shape.rank - 1] = last_extent(x, 0);
    const Scaled scaled = unscaled(p, x, true);
    double number;
    if ((scaled.values->type == x->type || scaled.values->type == KILN_E4M3) && is_number(p, scaled.scale, &number)) {
        x = scaled.values;
        *scale *= number;
    }
    return prim_reshape(p, x, &shape);
}

/* A tile of queries of the largest heads must fit a GPU's shared memory, beside two of keys and values. */
static const char *head_obstacle(const AttentionMatch *match, const Prim *output)
{
    const int64_t head = max_i64(last_extent(match->product->in[0], 0), last_extent(output, 0));
    const bool is_narrow = dtype_size(match->product->in[0]->type) <= 2 && dtype_size(output->in[1]->type) <= 2;
    if (head > 512)
        return "its heads are larger than 512";
    if (head > 256 && !(is_narrow && (!match->r->shared_bytes || match->r->shared_bytes >= 160 << 10)))
        return "heads larger than 256 need 16 bits, and a GPU with 160 KB of shared memory";
    return NULL;
}

static const char *obstacle(const AttentionMatch *match, const Prim *output)
{
    if (!match->product)
        return "its scores are not a product under scales, masks and biases alone";
    if (match->r->decomposes_attention)
        return "the route has -attention=decomposed";
    if (match->is_shared)
        return "something else reads its probabilities";
    if (output->type == KILN_F64 || match->product->type == KILN_F64)
        return "it is in FP64";
    if (last_extent(output, 1) != last_extent(match->product, 1))
        return "its two products group the queries differently";
    return head_obstacle(match, output);
}

/* Fills in every part but the survey. */
static void find_parts(AttentionMatch *match, Prim **parts, AttentionForm *form)
{
    Program *p = match->r->p;
    SortedTerms sorted = sort_terms(match->r, &match->terms, &match->scores);
    Masks masks = {sorted.mask, match->keep};
    if (match->keep && sorted.mask)
        masks.mask = prim_binary(p, SCALAR_ADD, prim_select(p, match->keep, sorted.mask, prim_number(p, KILN_F32, 0)),
                                 match->mask);
    else if (match->keep)
        masks.mask = match->mask;
    if (masks.mask && !is_decoding_step(&match->scores))
        masks = find_band(match->r, masks.mask, masks.keep);
    if (masks.mask && masks.keep && masks.band && sorted.biases[1]) /* one operand too many */
        sorted = (SortedTerms){{sum_of_biases(p, sorted.biases[0], sorted.biases[1], &match->scores)}};
    parts[PART_MASK] = masks.mask;
    parts[PART_KEEP] = masks.keep;
    parts[PART_BAND] = masks.band;
    parts[PART_BIAS] = sorted.biases[0];
    parts[PART_SECOND_BIAS] = sorted.biases[1];
    form->outside = masks.outside;
    form->drops_product = masks.drops_product;
    form->drops_mask = masks.drops_mask;
}

/* A long cache of a fixed size, which a scatter fills, so that a step may see little of it. */
static bool is_roomy_cache(const Prim *keys)
{
    enum { LONG_CACHE = 1024 };
    return under_views(keys)->kind == PRIM_SCATTER && from_last(&keys->shape, 1) >= LONG_CACHE;
}

static Prim *fused(AttentionMatch *match, const Prim *output, DType *type)
{
    Program *p = match->r->p;
    Prim *keys = second_operand(p, match->product);
    keys = prim_move_axis(p, keys, (int)keys->shape.rank - 1, (int)keys->shape.rank - 2);
    Prim *in[] = {matrices(p, match->product->in[0], &match->scores, &match->scale),
                  matrices(p, keys, &match->scores, &match->scale),
                  matrices(p, second_operand(p, output), &match->scores, &match->output_scale)};
    *type = in[0]->type;
    for (int i = 1; i < 3; i++)
        if (in[i]->type != *type && dtype_size(in[i]->type) >= dtype_size(*type))
            *type = dtype_size(in[i]->type) == dtype_size(*type) ? KILN_F32 : in[i]->type;
    for (int i = 0; i < 3; i++)
        in[i] = prim_cast(p, in[i], *type);
    AttentionOperands operands = {in[0], in[1], in[2]};
    AttentionForm form = {(float)match->scale, (float)match->cap, .zero_rows = match->zero_rows};
    Prim **parts = operands.parts;
    find_parts(match, parts, &form);
    /* A GPU's kernel for few queries stacks the heads itself, which spares copies of the masks and of the result. */
    const bool splits_keys = match->r->shared_bytes && dtype_size(*type) == 2;
    share_key_heads(p, &operands, !splits_keys);
    const Shape scores = scores_shape(&operands);
    const bool may_skip_keys = !is_decoding_step(&match->scores) || (splits_keys && is_roomy_cache(operands.k));
    if ((parts[PART_MASK] || parts[PART_KEEP] || parts[PART_BAND]) && may_skip_keys)
        parts[PART_SURVEY] = prim_survey(p, parts, form, &scores);
    Prim *y = prim_attention(p, operands.q, operands.k, operands.v, parts, form);
    if (match->output_scale != 1)
        y = prim_with_number(p, SCALAR_MUL, y, match->output_scale);
    return prim_reshape(p, prim_cast(p, y, output->type), &output->shape);
}

Prim *fuse_attention(Rewriter *r, Prim *prim)
{
    AttentionMatch match = {r, .output_scale = 1, .scale = 1};
    if (prim->kind != PRIM_MATMUL || !find_softmax(&match, prim->in[0]))
        return prim;
    find_scores(&match, match.softmax->in[0]->in[0]->in[0], 0);
    const Names *origins = &match.softmax->origins;
    AttentionNote note = {origins->count ? origins->items[0] : "", unscaled(r->p, prim->in[1], true).values->type,
                          obstacle(&match, prim)};
    if (!note.why_not_fused)
        prim = fused(&match, prim, &note.type);
    PUSH(r->notes_arena, *r->notes, note);
    return prim;
}
