#include "engine/classes/findings.h"

#include <string.h>

#include "primitives/build.h"

static Findings findings_create(Arena *arena, const ShapeClass *class)
{
    return (Findings){NEW_ARRAY(arena, const Prim *, class->parameters.count),
                      NEW_ARRAY(arena, Tensor, class->segment.results.count)};
}

static bool ask_guard(Arena *arena, const ShapeClass *class, const Point *point, const int64_t *values,
                      Tensor *registers, Findings *findings)
{
    const Shape *shapes = shapes_at(arena, class->subject, &class->box, point);
    Abridged abridged;
    if (!shapes || !guard_admits(arena, class->subject, &class->guard, shapes, registers, values, &abridged))
        return false;
    *findings = findings_create(arena, class);
    for (int i = 0; i < class->parameters.count; i++) {
        const Treatment *treatment = &class->parameters.items[i].treatment;
        findings->parameters[i] = treatment->role == ROLE_GIVEN
                                      ? abridged.images.of[treatment->number]
                                      : prim_integer(abridged.segment.program, KILN_I64, values[treatment->number]);
    }
    for (int i = 0; i < class->segment.results.count; i++) {
        findings->results[i] = abridged.segment.results.items[i].tensor;
        if (class->segment.results.items[i].kind != RESULT_FIXED) /* a state that is filled with a constant */
            findings->results[i].data = NULL;
    }
    return true;
}

/* ---- Ahead of time. A point's row has whether it is admitted, each parameter's one element, and each result's
 * extents. ---- */

static const Prim *parameter_in_plan(const ShapeClass *class, int number)
{
    return class->plan->buffers.items[class->parameters.items[number].buffer].constant;
}

/* Zero if the findings are more than a row can hold. */
static int64_t row_length(const ShapeClass *class)
{
    int64_t length = 1 + class->parameters.count;
    for (int i = 0; i < class->parameters.count; i++)
        if (shape_count(&parameter_in_plan(class, i)->shape) != 1)
            return 0;
    for (int i = 0; i < class->segment.results.count; i++) {
        if (class->segment.results.items[i].kind == RESULT_FIXED)
            return 0;
        length += class->segment.results.items[i].tensor.shape.rank;
    }
    return length;
}

static void write_row(const ShapeClass *class, const Findings *findings, int64_t *row)
{
    *row++ = true;
    for (int i = 0; i < class->parameters.count; i++)
        memcpy(row++, findings->parameters[i]->value->data, dtype_size(findings->parameters[i]->type));
    for (const Tensor *result = findings->results; result < findings->results + class->segment.results.count; result++)
        row = mempcpy(row, result->shape.dims, result->shape.rank * sizeof *row);
}

static bool read_row(Arena *arena, const ShapeClass *class, const int64_t *row, Findings *findings)
{
    if (!*row++)
        return false;
    *findings = findings_create(arena, class);
    Program *program = program_create(arena);
    for (int i = 0; i < class->parameters.count; i++) {
        const Prim *like = parameter_in_plan(class, i);
        findings->parameters[i] = prim_constant(program, &(Tensor){like->type, like->shape, (void *)row++});
    }
    for (int i = 0; i < class->segment.results.count; i++) {
        Tensor *result = &findings->results[i];
        *result = class->segment.results.items[i].tensor;
        memcpy(result->shape.dims, row, result->shape.rank * sizeof *row);
        row += result->shape.rank;
    }
    return true;
}

bool find_out_ahead(Arena *arena, ShapeClass *class)
{
    enum { MOST_WORDS = 1 << 20 };
    const int64_t length = row_length(class), count = (int64_t)box_size(&class->box);
    if (!length || count * length > MOST_WORDS)
        return false;
    int64_t *rows = NEW_ARRAY(arena, int64_t, count * length);
    Arena *scratch = arena_create(arena), *of_point = arena_create(scratch);
    Tensor *registers = registers_create(scratch, class->subject);
    for (int64_t number = 0; number < count; number++) {
        const Point point = box_point(&class->box, number);
        Findings findings;
        if (ask_guard(of_point, class, &point, formulas_evaluate(of_point, &class->formulas, &point), registers,
                      &findings))
            write_row(class, &findings, rows + number * length);
        arena_empty(of_point);
    }
    arena_destroy(scratch);
    class->rows = rows;
    return true;
}

bool find_out(Arena *arena, const ShapeClass *class, const Point *point, const int64_t *values, Tensor *registers,
              Findings *findings)
{
    if (!class->rows)
        return ask_guard(arena, class, point, values, registers, findings);
    return read_row(arena, class, class->rows + box_number(&class->box, point) * row_length(class), findings);
}
