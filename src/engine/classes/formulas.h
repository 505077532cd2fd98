/* Numbers that are polynomials of a point's coordinates, found from their values on a grid. All arithmetic is exact. */
#pragma once

#include "engine/range.h"

enum { MOST_DEGREE = 2 };

typedef struct Point {
    int64_t at[MOST_DIRECTIONS];
} Point;

/* Each direction has one node more than its degree, so the values at all mixes of nodes decide a polynomial. */
typedef struct Grid {
    int degrees[MOST_DIRECTIONS];
    int64_t nodes[MOST_DIRECTIONS][MOST_DEGREE + 1];
} Grid;

typedef struct Formulas {
    Arena *arena;
    Grid grid;
    int grid_size;
    VEC(Point) points;                 /* those of the grid, and then any others, at which a formula is tested */
    VEC(const int64_t *) coefficients; /* by formula, in Newton's form */
    Table by_values;
} Formulas;

int grid_size(const Grid *grid);
Formulas formulas_create(Arena *arena, const Grid *grid);

/* The number of the formula that has these values at the points, or -1 if there is none. */
int formula_through(Formulas *formulas, const int64_t *values);
/* The highest power in any formula, for a grid with one direction. */
int formulas_degree(const Formulas *formulas);
/* By formula. */
const int64_t *formulas_evaluate(Arena *arena, const Formulas *formulas, const Point *point);

typedef VEC(int64_t) Numbers;

typedef struct Term {
    int at, formula;
} Term;

/* A list of numbers, most of which are the same at every point. */
typedef struct Fit {
    Numbers usual;
    VEC(Term) terms; /* the others, in order */
} Fit;

/* `lists` has one for each point. The fit borrows the list `kept`. */
bool fit_lists(Formulas *formulas, const Numbers *lists, int kept, Fit *fit);
/* `values` are those of the formulas at some point. */
bool fit_predicts(const Fit *fit, const int64_t *values, const Numbers *list);
