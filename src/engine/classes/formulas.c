#include "engine/classes/formulas.h"

int grid_size(const Grid *grid)
{
    int size = 1;
    for (int d = 0; d < MOST_DIRECTIONS; d++)
        size *= grid->degrees[d] + 1;
    return size;
}

/* The first direction changes fastest, here and among the coefficients. */
Formulas formulas_create(Arena *arena, const Grid *grid)
{
    Formulas formulas = {arena, *grid, grid_size(grid)};
    for (int number = 0; number < formulas.grid_size; number++) {
        Point point;
        for (int d = 0, rest = number; d < MOST_DIRECTIONS; rest /= grid->degrees[d++] + 1)
            point.at[d] = grid->nodes[d][rest % (grid->degrees[d] + 1)];
        PUSH(arena, formulas.points, point);
    }
    return formulas;
}

/* Horner's rule, a direction at a time. It wraps, so a value that fits is right even if a partial one did not. */
static uint64_t evaluate(const Grid *grid, const int64_t *coefficients, int size, int direction, const Point *point)
{
    if (size == 1)
        return coefficients[0];
    const int inner = size / (grid->degrees[direction] + 1);
    uint64_t value = 0;
    for (int64_t power = grid->degrees[direction]; power >= 0; power--)
        value = value * (uint64_t)(point->at[direction] - grid->nodes[direction][power]) +
                evaluate(grid, coefficients + power * inner, inner, direction - 1, point);
    return value;
}

static int64_t value_at(const Formulas *formulas, const int64_t *coefficients, const Point *point)
{
    return (int64_t)evaluate(&formulas->grid, coefficients, formulas->grid_size, MOST_DIRECTIONS - 1, point);
}

/* In place. Those of a polynomial with whole coefficients are whole. */
static bool divide_differences(const Grid *grid, int64_t *values, int size)
{
    for (int d = 0, stride = 1; d < MOST_DIRECTIONS; stride *= grid->degrees[d++] + 1) {
        for (int order = 1; order <= grid->degrees[d]; order++) {
            for (int i = size - 1; i >= 0; i--) {
                const int node = i / stride % (grid->degrees[d] + 1);
                if (node < order)
                    continue;
                const int64_t run = grid->nodes[d][node] - grid->nodes[d][node - order];
                int64_t rise;
                if (__builtin_sub_overflow(values[i], values[i - stride], &rise) || rise % run)
                    return false;
                values[i] = rise / run;
            }
        }
    }
    return true;
}

int formula_through(Formulas *formulas, const int64_t *values)
{
    Arena *arena = formulas->arena;
    const size_t bytes = formulas->points.count * sizeof *values;
    const int *known = table_get(&formulas->by_values, values, bytes);
    if (known)
        return *known;
    int64_t *coefficients = arena_copy(arena, values, bytes);
    if (!divide_differences(&formulas->grid, coefficients, formulas->grid_size))
        return -1;
    for (int i = formulas->grid_size; i < formulas->points.count; i++)
        if (value_at(formulas, coefficients, &formulas->points.items[i]) != values[i])
            return -1;
    const int number = formulas->coefficients.count;
    PUSH(arena, formulas->coefficients, coefficients);
    table_set(arena, &formulas->by_values, values, bytes, arena_copy(arena, &number, sizeof number));
    return number;
}

int formulas_degree(const Formulas *formulas)
{
    int degree = 0;
    for (int i = 0; i < formulas->coefficients.count; i++)
        for (int power = degree + 1; power < formulas->grid_size; power++)
            if (formulas->coefficients.items[i][power])
                degree = power;
    return degree;
}

const int64_t *formulas_evaluate(Arena *arena, const Formulas *formulas, const Point *point)
{
    int64_t *values = NEW_ARRAY(arena, int64_t, formulas->coefficients.count);
    for (int i = 0; i < formulas->coefficients.count; i++)
        values[i] = value_at(formulas, formulas->coefficients.items[i], point);
    return values;
}

/* ---- Lists ---- */

bool fit_lists(Formulas *formulas, const Numbers *lists, int kept, Fit *fit)
{
    const int count = formulas->points.count;
    *fit = (Fit){lists[kept]};
    for (int i = 0; i < count; i++)
        if (lists[i].count != fit->usual.count)
            return false;
    int64_t *values = NEW_ARRAY(formulas->arena, int64_t, count);
    for (int at = 0; at < fit->usual.count; at++) {
        bool varies = false;
        for (int i = 0; i < count; i++) {
            values[i] = lists[i].items[at];
            varies |= values[i] != values[0];
        }
        if (!varies)
            continue;
        const Term term = {at, formula_through(formulas, values)};
        if (term.formula < 0)
            return false;
        PUSH(formulas->arena, fit->terms, term);
    }
    return true;
}

bool fit_predicts(const Fit *fit, const int64_t *values, const Numbers *list)
{
    if (list->count != fit->usual.count)
        return false;
    int next = 0;
    for (int at = 0; at < list->count; at++) {
        int64_t expected = fit->usual.items[at];
        if (next < fit->terms.count && fit->terms.items[next].at == at)
            expected = values[fit->terms.items[next++].formula];
        if (list->items[at] != expected)
            return false;
    }
    return true;
}
