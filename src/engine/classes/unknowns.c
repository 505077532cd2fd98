#include "engine/classes/unknowns.h"

#include "passes/patterns.h"
#include "primitives/build.h"
#include "primitives/drafts.h"
#include "primitives/evaluate.h"

/* ---- Choosing ---- */

typedef struct Choosing {
    Arena *arena;
    const Lowerings *lowerings;
    ShapeGuard *guard;
    Formulas *formulas;
    /* By id: */
    bool *varies;
    bool *is_in_index; /* where a uniform value would save little */
} Choosing;

static Prim *image_at(const Choosing *choosing, int sample, const Prim *prim)
{
    return choosing->lowerings->items[sample].images.of[prim->id];
}

/* Whether a view reads the same elements at every shape, only more or less often, as a bias is read. */
static bool only_repeats(const Choosing *choosing, const Prim *view)
{
    if (view->kind != PRIM_VIEW || choosing->varies[view->in[0]->id])
        return false;
    bool is_same = true;
    for (int i = 0; i < choosing->lowerings->count; i++) {
        const Prim *image = image_at(choosing, i, view);
        is_same &= access_equal(&image->attr.view, &view->attr.view);
        for (int axis = 0; axis < view->shape.rank; axis++)
            is_same &= !view->attr.view.strides[axis] || image->shape.dims[axis] == view->shape.dims[axis];
    }
    return is_same;
}

/* The guard will have to compute it for each new shape, so it must be small. */
static bool is_always_uniform(const Choosing *choosing, const Prim *prim, Scalar *value)
{
    enum { MOST_ELEMENTS = 1 << 17 };
    const Lowerings *lowerings = choosing->lowerings;
    if (prim->kind == PRIM_VIEW) /* its operand has its turn */
        return false;
    for (int i = 0; i < lowerings->count; i++)
        if (shape_count(&image_at(choosing, i, prim)->shape) > MOST_ELEMENTS)
            return false;
    for (int i = 0; i < lowerings->count; i++) {
        Scalar found;
        if (!prim_is_uniform(lowerings->items[i].segment.program, image_at(choosing, i, prim), &found) ||
            (i && found.integer != value->integer))
            return false;
        *value = found;
    }
    return true;
}

/* -1 unless a rewrite has made it. That is kiln's own arithmetic on extents, and not the model's. */
static int formula_of_integer(const Choosing *choosing, const Prim *constant)
{
    const Lowerings *lowerings = choosing->lowerings;
    if (constant->type != KILN_I64 || constant->shape.rank ||
        table_get(&lowerings->pattern->as_lowered->by_fingerprint, &constant->fingerprint, sizeof(uint64_t)))
        return -1;
    int64_t *values = NEW_ARRAY(choosing->arena, int64_t, lowerings->count);
    for (int i = 0; i < lowerings->count; i++)
        values[i] = tensor_get_integer(image_at(choosing, i, constant)->value, 0);
    return formula_through(choosing->formulas, values);
}

static Treatment treatment_of(const Choosing *choosing, const Prim *prim)
{
    if (!choosing->varies[prim->id] || only_repeats(choosing, prim))
        return (Treatment){ROLE_COPIED};
    const int id = choosing->guard ? guarded_constant(choosing->guard, choosing->lowerings, prim) : -1;
    Scalar value = {0};
    if (id >= 0 && !choosing->is_in_index[prim->id] && is_always_uniform(choosing, prim, &value)) {
        PUSH(choosing->arena, choosing->guard->uniforms, (Uniform){id, value});
        return (Treatment){ROLE_UNIFORM, id, value};
    }
    if (prim->kind == PRIM_CONSTANT)
        return id >= 0 ? (Treatment){ROLE_GIVEN, id} : (Treatment){ROLE_COUNTED, formula_of_integer(choosing, prim)};
    if (prim->kind != PRIM_IOTA)
        return (Treatment){ROLE_COMPUTED};
    int64_t longest = 0;
    for (int i = 0; i < choosing->lowerings->count; i++)
        longest = max_i64(longest, image_at(choosing, i, prim)->shape.dims[0]);
    return (Treatment){ROLE_RANGE, .value.integer = longest + 1}; /* so that it is sliced at every shape */
}

const Treatment *choose_treatments(Arena *arena, const Lowerings *lowerings, ShapeGuard *guard, Formulas *formulas)
{
    enum { LONGEST_RANGE = 1 << 24 };
    const Program *pattern = lowerings->pattern->segment.program;
    const int count = lowerings->pattern->images.count;
    const Choosing choosing = {
        arena, lowerings, guard, formulas, NEW_ARRAY(arena, bool, count), NEW_ARRAY(arena, bool, count)};
    for (int i = 0; i < lowerings->count; i++)
        note_varying(pattern, &lowerings->items[i].images, choosing.varies);
    Treatment *treatments = NEW_ARRAY(arena, Treatment, count);
    for (int i = 0; i < pattern->outputs.count; i++)
        treatments[pattern->outputs.items[i]->id].role = ROLE_COPIED;
    for (int id = count - 1; id >= 0; id--) {
        const Prim *prim = pattern->prims.items[id];
        if (!treatments[id].role)
            continue;
        const Treatment treatment = treatments[id] = treatment_of(&choosing, prim);
        if (treatment.number < 0 || (treatment.role == ROLE_RANGE && treatment.value.integer > LONGEST_RANGE))
            return NULL;
        if (treatment.role == ROLE_UNIFORM)
            continue;
        for (int i = 0; i < prim->in_count; i++) {
            treatments[prim->in[i]->id].role = ROLE_COPIED;
            choosing.is_in_index[prim->in[i]->id] |= choosing.is_in_index[id] || is_map(prim, SCALAR_CHECK_INDEX);
        }
    }
    return treatments;
}

/* ---- Copying ---- */

typedef struct Copy {
    Program *p;
    Unknowns *unknowns;
} Copy;

static Prim *add_unknown(const Copy *copy, Treatment treatment, const Prim *constant)
{
    PUSH(copy->p->arena, *copy->unknowns, (Unknown){treatment, constant});
    return prim_input(copy->p, constant->type, &constant->shape);
}

/* A constant that is left after copying is the same at every shape, under its views. */
static Prim *as_unknown(const Copy *copy, Prim *x)
{
    if (!x->is_constant)
        return x;
    if (x->kind == PRIM_VIEW)
        return prim_view(copy->p, as_unknown(copy, x->in[0]), &x->shape, &x->attr.view);
    return add_unknown(copy, (Treatment){ROLE_COPIED}, x);
}

static Prim *compute_on_device(const Copy *copy, const Prim *image, Prim **in)
{
    Program *p = copy->p;
    bool are_all_constant = true;
    for (int i = 0; i < image->in_count; i++)
        are_all_constant &= in[i]->is_constant;
    if (are_all_constant)
        in[0] = as_unknown(copy, in[0]);
    /* A rotary table begins with an outer product. As a map it joins what follows, and a position is a mere number. */
    if (image->kind == PRIM_MATMUL && from_last(&in[0]->shape, 0) == 1 && in[0]->type == image->type &&
        shape_span(&in[1]->shape, 0, in[1]->shape.rank - 1) == 1)
        return prim_binary(p, SCALAR_MUL, in[0], in[1]);
    return prim_rebuild(p, image, in);
}

/* Such an operand is stored whole, which must not happen to a constant that is only repeated. */
static bool is_read_whole(const Prim *reader, int operand)
{
    const bool gathers = reader->kind == PRIM_GATHER || reader->kind == PRIM_SAMPLE;
    return gathers ? operand == 0 : reader->kind == PRIM_SCATTER && operand > 0;
}

static Prim *copy_prim(const Copy *copy, Treatment treatment, const Prim *image, Prim **in)
{
    Program *p = copy->p;
    switch (treatment.role) {
    case ROLE_UNIFORM:
        return prim_broadcast(p, prim_converted_number(p, image->type, &treatment.value, scalar_type(image->type)),
                              &image->shape);
    case ROLE_RANGE: {
        Prim *longest = add_unknown(copy, treatment, prim_iota(p, &SHAPE(treatment.value.integer), 0));
        return prim_slice(p, longest, 0, 0, image->shape.dims[0], 1);
    }
    case ROLE_GIVEN:
    case ROLE_COUNTED:
        return add_unknown(copy, treatment, image);
    case ROLE_COMPUTED:
        return compute_on_device(copy, image, in);
    default:
        for (int i = 0; i < image->in_count; i++)
            if (!image->is_constant && is_read_whole(image, i) && prim_broadcast_axes(in[i]))
                in[i] = as_unknown(copy, in[i]);
        return prim_rebuild(p, image, in);
    }
}

Program *with_unknowns(Arena *arena, const Program *pattern, const Treatment *treatments, const Lowered *lowered,
                       Unknowns *unknowns)
{
    const Images *images = &lowered->images;
    const Copy copy = {program_create(arena), unknowns};
    copy.p->keeps_iotas = true;
    Prim **copies = NEW_ARRAY(arena, Prim *, images->count);
    for (int i = 0; i < pattern->inputs.count; i++) {
        const int id = pattern->inputs.items[i]->id;
        copies[id] = prim_rebuild(copy.p, images->of[id], NULL);
    }
    for (int id = 0; id < images->count; id++) {
        const Prim *prim = pattern->prims.items[id];
        if (!treatments[id].role || copies[id])
            continue;
        Prim **in = NEW_ARRAY(arena, Prim *, prim->in_count);
        for (int i = 0; i < prim->in_count; i++)
            in[i] = copies[prim->in[i]->id];
        copies[id] = copy_prim(&copy, treatments[id], images->of[id], in);
    }
    for (int i = 0; i < pattern->outputs.count; i++)
        PUSH(arena, copy.p->outputs, copies[pattern->outputs.items[i]->id]);
    return copy.p;
}
