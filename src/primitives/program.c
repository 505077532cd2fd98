#include "primitives/program.h"

#include <inttypes.h>

#include "primitives/attention.h"
#include "primitives/rules.h"

Program *program_create(Arena *arena)
{
    Program *program = NEW(arena, Program);
    program->arena = arena;
    return program;
}

bool prim_can_be_constant(const Prim *prim)
{
    for (int i = 0; i < prim->in_count; i++)
        if (!prim->in[i]->is_constant)
            return false;
    return prim_kind_folds(prim->kind) && (prim->kind != PRIM_MAP || prim->attr.op != SCALAR_CHECK_INDEX);
}

void prim_add_origin(Program *program, Prim *prim, const char *origin)
{
    if (prim->is_constant && prim->origins.count) /* every node of a model may share a zero */
        return;
    for (int i = prim->origins.count - 1; i >= 0; i--)
        if (prim->origins.items[i] == origin)
            return;
    PUSH(program->arena, prim->origins, origin);
}

void prim_add_origins(Program *program, Prim *prim, const Names *origins)
{
    const bool is_first = !prim->origins.count;
    for (int i = 0; i < origins->count; i++) {
        if (is_first)
            PUSH(program->arena, prim->origins, origins->items[i]);
        else
            prim_add_origin(program, prim, origins->items[i]);
    }
}

static void print_numbers(Text *text, const char *label, const int64_t *numbers, int64_t count)
{
    text_format(text, " %s=[", label);
    for (int i = 0; i < count; i++)
        text_format(text, "%s%" PRId64, i ? ", " : "", numbers[i]);
    text_format(text, "]");
}

static void print_constant(Text *text, const Prim *prim)
{
    enum { MOST_SHOWN = 8 };
    const int64_t count = shape_count(&prim->shape);
    if (count > MOST_SHOWN) {
        text_format(text, " #%016" PRIx64, prim->fingerprint);
        return;
    }
    for (int i = 0; i < count; i++)
        text_format(text, " %g", tensor_get(prim->value, i));
}

Shape places_of(const Convolution *conv, const Shape *result)
{
    Shape places = *result;
    const Pool *pool = &conv->pool;
    for (int i = 0; i < (pool->taps ? 2 : 0); i++)
        places.dims[i + 1] = 2 * (result->dims[i + 1] - 1) + pool->taps - pool->before[i] - pool->after[i];
    if (!conv->phases[0])
        return places;
    for (int i = 0; i < result->rank - 2; i++) {
        places.dims[i + 1] = (conv->cut_before[i] + result->dims[i + 1] + conv->cut_after[i]) / conv->phases[i];
        places.dims[result->rank - 1] *= conv->phases[i];
    }
    return places;
}

static void print_convolution(Text *text, const Convolution *conv, int64_t spatial_rank)
{
    text_format(text, " groups=%" PRId64, conv->groups);
    print_numbers(text, "strides", conv->strides, spatial_rank);
    print_numbers(text, "dilations", conv->dilations, spatial_rank);
    print_numbers(text, "before", conv->pads_before, spatial_rank);
    print_numbers(text, "after", conv->pads_after, spatial_rank);
    if (conv->phases[0]) {
        print_numbers(text, "phases", conv->phases, spatial_rank);
        print_numbers(text, "cut_before", conv->cut_before, spatial_rank);
        print_numbers(text, "cut_after", conv->cut_after, spatial_rank);
    }
    if (conv->pool.taps) {
        text_format(text, " pool=%" PRId64, conv->pool.taps);
        print_numbers(text, "pool_before", conv->pool.before, 2);
        print_numbers(text, "pool_after", conv->pool.after, 2);
    }
}

static void print_attention_parts(const AttentionForm *form, Text *text)
{
    static const char *const names[PART_COUNT] = {"mask", "keep", "band", "bias", "bias", "survey"};
    if (form->cap != 0)
        text_format(text, " cap=%g", form->cap);
    for (int part = 0; part < PART_COUNT; part++)
        if (form->parts >> part & 1)
            text_format(text, " %s", names[part]);
    if (form->parts >> PART_BAND & 1)
        text_format(text, " outside=%g%s%s", form->outside, form->drops_product ? " drops-product" : "",
                    form->drops_mask ? " drops-mask" : "");
}

static void print_attributes(Text *text, const Prim *prim)
{
    const PrimAttributes *attr = &prim->attr;
    switch (prim->kind) {
    case PRIM_INPUT:
        text_format(text, " %d", attr->input);
        break;
    case PRIM_CONSTANT:
        print_constant(text, prim);
        break;
    case PRIM_VIEW:
    case PRIM_GATHER:
    case PRIM_SAMPLE:
        text_format(text, " offset=%" PRId64, attr->view.offset);
        print_numbers(text, "strides", attr->view.strides, prim->shape.rank);
        break;
    case PRIM_SCAN:
    case PRIM_SCATTER:
        text_format(text, " by=%s", scalar_name(attr->op));
        break;
    case PRIM_REDUCE:
        text_format(text, " by=%s axes=%#x", scalar_name(attr->reduce.op), attr->reduce.axes);
        break;
    case PRIM_CONCAT:
        text_format(text, " axis=%d", attr->axis);
        break;
    case PRIM_WRITE:
        text_format(text, " axis=%" PRId64 " start=%" PRId64, attr->write.axis, attr->write.start);
        break;
    case PRIM_CONV:
        print_convolution(text, &attr->conv, prim->shape.rank - 2);
        break;
    case PRIM_PACKED_MATMUL:
    case PRIM_UNPACK:
        text_format(text, " bits=%d block=%" PRId64, code_bits(attr->encoding.format), attr->encoding.block);
        break;
    case PRIM_ARGSORT:
        text_format(text, " %s piece=%" PRId64 " count=%" PRId64 " run=%" PRId64,
                    attr->sort.descends ? "descending" : "ascending", attr->sort.piece, attr->sort.count,
                    attr->sort.run);
        break;
    case PRIM_SUPPRESS:
        text_format(text, " overlap=%g limit=%" PRId64, attr->suppress.overlap, attr->suppress.limit);
        break;
    case PRIM_RECUR:
        text_format(text, " gates=%d", (int)attr->recur.cell);
        break;
    case PRIM_ATTENTION:
        text_format(text, " scale=%g%s", attr->attention.scale,
                    (const char *[]){"", " hidden=0", " nan=0"}[attr->attention.zero_rows]);
        print_attention_parts(&attr->attention, text);
        break;
    case PRIM_SURVEY:
        print_attention_parts(&attr->attention, text);
        break;
    default:
        break;
    }
}

static void print_prim(Text *text, const Prim *prim)
{
    text_format(text, "%%%d: %s%s = %s", prim->id, dtype_name(prim->type), shape_text(&prim->shape).chars,
                prim->kind == PRIM_MAP ? scalar_name(prim->attr.op) : prim_kind_name(prim->kind));
    for (int i = 0; i < prim->in_count; i++)
        text_format(text, "%s %%%d", i ? "," : "", prim->in[i]->id);
    print_attributes(text, prim);
    if (prim->origins.count)
        text_format(text, "  ; %s", prim->origins.items[0]);
    if (prim->origins.count > 1)
        text_format(text, " and %d more", prim->origins.count - 1);
    text_format(text, "\n");
}

void program_print(const Program *program, Text *text)
{
    bool *needed = NEW_ARRAY(text->arena, bool, program->prims.count);
    for (int i = 0; i < program->outputs.count; i++)
        needed[program->outputs.items[i]->id] = true;
    for (int id = program->prims.count - 1; id >= 0; id--)
        if (needed[id])
            for (int i = 0; i < program->prims.items[id]->in_count; i++)
                needed[program->prims.items[id]->in[i]->id] = true;
    for (int id = 0; id < program->prims.count; id++)
        if (needed[id])
            print_prim(text, program->prims.items[id]);
    text_format(text, "outputs:");
    for (int i = 0; i < program->outputs.count; i++)
        text_format(text, " %%%d", program->outputs.items[i]->id);
    text_format(text, "\n");
}

static bool is_among_first(const Program *program, const Prim *prim, int count)
{
    return prim && prim->id >= 0 && prim->id < count && program->prims.items[prim->id] == prim;
}

static Status verify_prim(const Program *program, int id, Error *err)
{
    const Prim *prim = program->prims.items[id];
    if (prim->id != id)
        return fail(err, KILN_INTERNAL, "it is numbered %d", prim->id);
    for (int i = 0; i < prim->in_count; i++) {
        if (!is_among_first(program, prim->in[i], id))
            return fail(err, KILN_INTERNAL, "operand %d does not come before it in this program", i);
        if (!shape_count(&prim->in[i]->shape))
            return fail(err, KILN_INTERNAL, "operand %d is empty", i);
    }
    if (prim_can_be_constant(prim) != prim->is_constant || (prim->kind == PRIM_CONSTANT && !prim->value))
        return fail(err, KILN_INTERNAL, "it is wrongly marked as constant or not");
    Prim expected = *prim;
    if (prim_infer(&expected, err) != KILN_OK)
        return KILN_INTERNAL;
    if (expected.type != prim->type || !shape_equal(&expected.shape, &prim->shape))
        return fail(err, KILN_INTERNAL, "it should be %s%s", dtype_name(expected.type),
                    shape_text(&expected.shape).chars);
    return KILN_OK;
}

Status program_verify(const Program *program, Error *err)
{
    for (int id = 0; id < program->prims.count; id++) {
        const Status status = verify_prim(program, id, err);
        if (status != KILN_OK)
            return add_context(err, status, "primitive %d (%s)", id, prim_kind_name(program->prims.items[id]->kind));
    }
    for (int i = 0; i < program->inputs.count; i++) {
        const Prim *input = program->inputs.items[i];
        if (!is_among_first(program, input, program->prims.count) || input->kind != PRIM_INPUT ||
            input->attr.input != i)
            return fail(err, KILN_INTERNAL, "input %d is missing from the program", i);
    }
    for (int i = 0; i < program->outputs.count; i++)
        if (!is_among_first(program, program->outputs.items[i], program->prims.count))
            return fail(err, KILN_INTERNAL, "output %d is missing from the program", i);
    return KILN_OK;
}
