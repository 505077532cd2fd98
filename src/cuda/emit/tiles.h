/* What the writers of products and convolutions on tensor cores share: the problem, and the choice of a tile. */
#pragma once

#include "cuda/emit/epilogue.h"

typedef struct Problem {
    int64_t batches, rows, columns;
    int64_t taps, tap_bytes; /* the depth; a matrix product has one tap */
    EpilogueNeeds epilogue;
} Problem;

typedef struct Tile {
    const char *name;  /* a value of the knob */
    int rows, columns; /* of a block */
    double speed;      /* of its products, relative to the template's best */
    bool takes_turns;  /* on Hopper */
    int warp_rows, warp_columns;
    int splits;    /* of the depth, on Hopper; zero for a block that stays */
    int residents; /* on Hopper, the warpgroups that share weights which stay in shared memory */
    double cost;
} Tile;

Problem contraction_problem(const Kernel *kernel, int most_tables);
int64_t tile_count(const Problem *problem, const Tile *tile);

/* Only the order of costs matters. A tile that cannot be used costs INFINITY. */
typedef double Estimate(const Draft *draft, const Problem *problem, const Tile *tile);
/* The cheapest but `variant`. False past the last; a tile that the route pins is the only one. */
bool choose_tile(const Draft *draft, const Problem *problem, const Tile *tiles, int count, Estimate *estimate,
                 int variant, Tile *chosen);

/* The constants and arguments that both templates have. */
void add_problem(Draft *draft, const Problem *problem, const Tile *tile, int64_t steps);
