/* Einsum, as matrix products from left to right. */
#include <ctype.h>
#include <string.h>

#include "ops/algebra.h"

/* Letters label axes. Those under an ellipsis are labelled by their distance from its end, which no letter is near. */
typedef struct EinsumTerm {
    Prim *x;
    char labels[MAX_RANK + 1];
} EinsumTerm;

static void add_label(char *labels, char label)
{
    const size_t count = strlen(labels);
    if (count == MAX_RANK)
        raise_error(KILN_UNSUPPORTED, "a term of the equation has more than %d axes", MAX_RANK);
    labels[count] = label;
}

/* Reads one term, whose ellipsis stands for `hidden` axes, and returns what follows it. */
static const char *read_labels(const char *text, int64_t hidden, char *labels)
{
    for (const char *end = text + strcspn(text, ",-"); text < end; text++) {
        if (!strncmp(text, "...", 3)) {
            for (text += 2; hidden > 0; hidden--)
                add_label(labels, (char)hidden);
        } else if (isalpha((unsigned char)*text)) {
            add_label(labels, *text);
        } else if (*text != ' ') {
            raise_error(KILN_BAD_MODEL, "the equation cannot have '%c'", *text);
        }
    }
    return text;
}

static int axis_of(const EinsumTerm *term, char label)
{
    const char *at = strchr(term->labels, label);
    return at ? (int)(at - term->labels) : -1;
}

static int64_t extent_of(const EinsumTerm *term, char label)
{
    return axis_of(term, label) < 0 ? 1 : term->x->shape.dims[axis_of(term, label)];
}

/* A view with these labels. One that the term repeats takes the diagonal; `other` may widen an extent of 1. */
static EinsumTerm arranged(Program *p, const EinsumTerm *term, const char *labels, const EinsumTerm *other)
{
    const Access dense = access_dense(&term->x->shape);
    EinsumTerm result = {0};
    Shape shape = {(int64_t)strlen(labels)};
    Access access = {0};
    for (int i = 0; i < shape.rank; i++) {
        const int64_t own = extent_of(term, labels[i]), others = other ? extent_of(other, labels[i]) : own;
        add_label(result.labels, labels[i]);
        shape.dims[i] = own == 1 ? others : own;
        for (int axis = 0; term->labels[axis]; axis++) {
            if (term->labels[axis] == labels[i] &&
                (term->x->shape.dims[axis] != own || (others != 1 && others != shape.dims[i])))
                raise_error(KILN_BAD_MODEL, "axes with one label differ in extent");
            access.strides[i] += term->labels[axis] == labels[i] ? dense.strides[axis] : 0;
        }
    }
    result.x = prim_view(p, term->x, &shape, &access);
    return result;
}

static EinsumTerm keep_only(Program *p, const EinsumTerm *term, const bool *is_needed, const char *also_needed)
{
    char distinct[MAX_RANK + 1] = "", kept[MAX_RANK + 1] = "";
    uint32_t summed = 0;
    for (const char *label = term->labels; *label; label++) {
        if (strchr(distinct, *label))
            continue;
        if (is_needed[(int)*label] || strchr(also_needed, *label))
            add_label(kept, *label);
        else
            summed |= 1U << strlen(distinct);
        add_label(distinct, *label);
    }
    EinsumTerm result = arranged(p, term, distinct, NULL);
    result.x = sum_over(p, result.x, summed);
    return arranged(p, &result, kept, NULL);
}

static Prim *as_matrices(Program *p, const EinsumTerm *term, const EinsumTerm *other, const char *batch,
                         const char *rows, const char *columns)
{
    Prim *x = arranged(p, term, arena_format(p->arena, "%s%s%s", batch, rows, columns), other).x;
    const int64_t first_row = (int64_t)strlen(batch), first_column = first_row + (int64_t)strlen(rows);
    Shape shape = {0};
    for (int axis = 0; axis < first_row; axis++)
        shape = shape_insert(shape, axis, x->shape.dims[axis]);
    shape = shape_insert(shape, (int)first_row, shape_span(&x->shape, first_row, first_column));
    return reshape_to(p, x,
                      shape_insert(shape, (int)first_row + 1, shape_span(&x->shape, first_column, x->shape.rank)));
}

static EinsumTerm contract(Program *p, const EinsumTerm *left, const EinsumTerm *right, const bool *is_needed)
{
    const EinsumTerm a = keep_only(p, left, is_needed, right->labels), b = keep_only(p, right, is_needed, left->labels);
    char batch[MAX_RANK + 1] = "", rows[MAX_RANK + 1] = "", columns[MAX_RANK + 1] = "", summed[MAX_RANK + 1] = "";
    for (const char *label = a.labels; *label; label++) {
        char *shared = is_needed[(int)*label] ? batch : summed;
        add_label(axis_of(&b, *label) < 0 ? rows : shared, *label);
    }
    for (const char *label = b.labels; *label; label++)
        if (axis_of(&a, *label) < 0)
            add_label(columns, *label);
    EinsumTerm result = {0};
    Shape shape = {0};
    for (const char *label = arena_format(p->arena, "%s%s%s", batch, rows, columns); *label; label++) {
        add_label(result.labels, *label);
        shape.dims[shape.rank++] = extent_of(extent_of(&a, *label) == 1 ? &b : &a, *label);
    }
    Prim *first = as_matrices(p, &a, &b, batch, rows, summed), *second = as_matrices(p, &b, &a, batch, summed, columns);
    result.x = reshape_to(p, prim_matmul(p, first, second, first->type), shape);
    return result;
}

static void lower_einsum(Op *op)
{
    enum { LABELS = 128 };
    const char *text = node_string(op->node, "equation", "");
    EinsumTerm *terms = NEW_ARRAY(op->arena, EinsumTerm, op->in_count);
    int uses[LABELS] = {0}, most_hidden = 0;
    for (int i = 0; i < op->in_count; i++) {
        char letters[MAX_RANK + 1] = "";
        terms[i].x = op_input_of_rank(op, i, 0, MAX_MODEL_RANK);
        read_labels(text, 0, letters);
        const int64_t hidden = terms[i].x->shape.rank - (int64_t)strlen(letters);
        text = read_labels(text, hidden, terms[i].labels);
        if ((int64_t)strlen(terms[i].labels) != terms[i].x->shape.rank || (*text == ',') != (i + 1 < op->in_count))
            raise_error(KILN_BAD_MODEL, "the equation does not fit input %d, of shape %s", i,
                        shape_text(&terms[i].x->shape).chars);
        text += *text == ',';
        most_hidden = (int)max_i64(most_hidden, hidden);
        for (const char *label = terms[i].labels; *label; label++)
            uses[(int)*label]++;
    }
    char wanted[MAX_RANK + 1] = "";
    const bool is_explicit = !strncmp(text, "->", 2);
    read_labels(is_explicit ? text + 2 : "...", most_hidden, wanted);
    if (!is_explicit)
        for (int label = 'A'; label <= 'z'; label++)
            if (uses[label] == 1)
                add_label(wanted, (char)label);

    EinsumTerm result = terms[0];
    for (int i = 1; i <= op->in_count; i++) {
        bool is_needed[LABELS] = {0};
        for (int label = 1; label < LABELS; label++) {
            is_needed[label] = strchr(wanted, label);
            for (int later = i + 1; later < op->in_count; later++)
                is_needed[label] |= axis_of(&terms[later], (char)label) >= 0;
        }
        result = i < op->in_count ? contract(op->p, &result, &terms[i], is_needed)
                                  : keep_only(op->p, &result, is_needed, "");
    }
    if (strlen(wanted) != strlen(result.labels))
        raise_error(KILN_BAD_MODEL, "the equation's result repeats a label, or has one that no input has");
    op_output(op, 0, arranged(op->p, &result, wanted, NULL).x);
}

static const Operator operators[] = {{"Einsum", 1, MANY, 1, lower_einsum, .traits = OP_PRODUCT, .bf16_since = NOT_YET}};

const OperatorFamily einsum_family = {"Einsum", operators, COUNT_OF(operators)};
