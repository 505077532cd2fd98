/* Exporters spell GELU in many ways, with up to twice the arithmetic that it needs, and an epilogue pays for that at
 * each element. Any x c (1 + s(x)), where s is erf(a x) or tanh(a x + b x^3), becomes h s + h with h = c x. The factor
 * of a quantizer joins c, which fold-affine then takes into the layer's own scale. */
#include <math.h>

#include "passes/passes.h"

enum { TERMS = 4, DEEPEST = 10 };

/* A polynomial in x, plus another times the step s(x). */
typedef struct Form {
    double of[2][TERMS];
} Form;

typedef struct Reader {
    Rewriter *r;
    Prim *x, *step;
    Form argument; /* of the step */
    bool has_failed;
} Reader;

static bool has_step(const Form *form)
{
    for (int i = 0; i < TERMS; i++)
        if (form->of[1][i] != 0)
            return true;
    return false;
}

static Form form_sum(Form a, const Form *b)
{
    for (int i = 0; i < 2 * TERMS; i++)
        a.of[i / TERMS][i % TERMS] += b->of[i / TERMS][i % TERMS];
    return a;
}

static Form form_product(Reader *reader, const Form *a, const Form *b)
{
    Form product = {0};
    for (int i = 0; i < 2 * TERMS; i++) {
        for (int j = 0; j < 2 * TERMS; j++) {
            const double term = a->of[i / TERMS][i % TERMS] * b->of[j / TERMS][j % TERMS];
            const int steps = i / TERMS + j / TERMS, power = i % TERMS + j % TERMS;
            if (steps < 2 && power < TERMS)
                product.of[steps][power] += term;
            else
                reader->has_failed |= term != 0;
        }
    }
    return product;
}

static Form read_form(Reader *reader, Prim *prim, int depth);

static Form read_map(Reader *reader, Prim *map, int depth)
{
    const Form first = read_form(reader, map->in[0], depth + 1);
    if (is_loose_cast(map))
        return first;
    if (is_map(map, SCALAR_TANH) || is_map(map, SCALAR_ERF)) {
        reader->has_failed |= reader->step != NULL;
        reader->step = map;
        reader->argument = first;
        return (Form){{{0}, {1}}};
    }
    if (is_map(map, SCALAR_ADD) || is_map(map, SCALAR_MUL)) {
        const Form second = read_form(reader, map->in[1], depth + 1);
        return is_map(map, SCALAR_ADD) ? form_sum(first, &second) : form_product(reader, &first, &second);
    }
    double number = 0;
    const bool has_number = map->in_count == 2 && is_number(reader->r->p, map->in[1], &number);
    if (is_map(map, SCALAR_DIV) && has_number)
        return form_product(reader, &first, &(Form){{{1 / number}}});
    reader->has_failed |= !is_map(map, SCALAR_POW) || number != 3;
    const Form square = form_product(reader, &first, &first);
    return form_product(reader, &square, &first);
}

static Form read_form(Reader *reader, Prim *prim, int depth)
{
    double number;
    if (prim == reader->x)
        return (Form){{{0, 1}}};
    if (prim->is_constant && is_number(reader->r->p, prim, &number))
        return (Form){{{number}}};
    if ((reader->has_failed |= prim->kind != PRIM_MAP || prim->is_constant || depth == 2 * DEEPEST))
        return (Form){0};
    const Form form = read_map(reader, prim, depth);
    /* Others would have the step computed twice. */
    reader->has_failed |= depth && has_step(&form) && use_count(reader->r, prim) > 1;
    return form;
}

/* ---- Finding x ---- */

static Prim *find_step(Rewriter *r, Prim *prim, int depth)
{
    if (is_map(prim, SCALAR_TANH) || is_map(prim, SCALAR_ERF))
        return prim;
    const bool goes_on =
        prim->kind == PRIM_MAP && !prim->is_constant && depth < DEEPEST && (!depth || use_count(r, prim) == 1);
    for (int i = 0; goes_on && i < prim->in_count; i++) {
        Prim *step = find_step(r, prim->in[i], depth + 1);
        if (step)
            return step;
    }
    return NULL;
}

/* x is of 16 bits, since true FP32 keeps its order of arithmetic. It is somewhere up the step's argument. */
static bool read_gelu(Rewriter *r, Prim *prim, Reader *reader, double *factor)
{
    Prim *x = find_step(r, prim, 0);
    for (int depth = 0; x && x->kind == PRIM_MAP && depth < DEEPEST; depth++) {
        x = x->in[x->in_count == 2 && x->in[0]->is_constant];
        if (dtype_size(x->type) != 2 || !dtype_is_float(x->type))
            continue;
        *reader = (Reader){r, x};
        const Form form = read_form(reader, prim, 0), *argument = &reader->argument;
        *factor = form.of[0][1];
        bool is_gelu = !reader->has_failed && reader->step && form.of[1][1] == *factor;
        for (int power = 0; power < TERMS; power++) {
            const bool is_odd = power == 1 || (power == 3 && is_gelu && is_map(reader->step, SCALAR_TANH));
            is_gelu &= (power == 1 || (form.of[0][power] == 0 && form.of[1][power] == 0)) &&
                       (is_odd || argument->of[0][power] == 0);
        }
        if (is_gelu)
            return true;
    }
    return false;
}

Prim *regroup_gelu(Rewriter *r, Prim *prim)
{
    const double widest = 0x1p24; /* its cube must stay well inside FP32 */
    Program *p = r->p;
    Reader reader;
    double factor;
    if (r->rounds_every_step || (!is_map(prim, SCALAR_MUL) && !is_map(prim, SCALAR_DIV)) ||
        !is_computed_in_fp32(prim->type) || !read_gelu(r, prim, &reader, &factor) ||
        !(fabs(factor) > 1 / widest && fabs(factor) < widest))
        return prim;
    const double linear = reader.argument.of[0][1] / factor, cubic = reader.argument.of[0][3] / pow(factor, 3);
    Prim *h = prim_with_number(p, SCALAR_MUL, prim_cast(p, reader.x, KILN_F32), factor);
    Prim *slope = prim_number(p, KILN_F32, linear);
    if (cubic != 0)
        slope =
            prim_binary(p, SCALAR_ADD, prim_with_number(p, SCALAR_MUL, prim_binary(p, SCALAR_MUL, h, h), cubic), slope);
    Prim *step = prim_unary(p, reader.step->attr.op, prim_binary(p, SCALAR_MUL, h, slope));
    return prim_cast(p, prim_binary(p, SCALAR_ADD, prim_binary(p, SCALAR_MUL, h, step), h), prim->type);
}
