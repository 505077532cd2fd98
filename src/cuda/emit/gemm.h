/* A product or a convolution as a GEMM: what the families that run those on tensor cores share. */
#pragma once

#include "cuda/emit/epilogue.h"

typedef struct Gemm {
    Problem problem;
    int64_t batches, rows, columns;
    int64_t taps, tap_bytes; /* the depth, within a merged group; a matrix product has one tap */
    EpilogueNeeds epilogue;
    int stored_bytes; /* for each element */
    double memory_microseconds;
} Gemm;

typedef struct Tile {
    const char *name;  /* a value of the knob */
    int rows, columns; /* of a block */
    double speed;      /* of its products, as a share of the tensor cores' rate */
    bool takes_turns;  /* with wgmma: the warpgroups have tiles of their own (ping-pong) */
    int warp_rows, warp_columns;
    int splits;           /* of the depth (split-K), with wgmma; zero for a persistent block */
    bool is_for_deep;     /* it is offered only to deep convolutions */
    bool is_for_one_wave; /* it is offered only where no multiprocessor gets more than one such tile */
    int sharers;          /* with wgmma, the warpgroups that share the tile, if not two */
    bool skips_padding;   /* of a 2-D convolution, above and below its images */
    int residents;        /* with wgmma, the warpgroups that share weights which stay in shared memory */
} Tile;

/* A product or a convolution, unless the depthwise family has it. */
bool is_gemm(const Problem *problem);
/* Why no tensor cores can take it; null if some can. */
const char *gemm_refusal(const Problem *problem);
/* The same, whatever its type. */
const char *gemm_shape_refusal(const Problem *problem);

Gemm gemm_of(const Problem *problem, int most_tables);
int64_t tile_count(const Gemm *gemm, const Tile *tile);

/* ---- The parts of an estimate ---- */

/* A multiprocessor's clocks to multiply a tile of that many elements through that many bytes of depth, at full rate. */
double product_clocks(const Gemm *gemm, double elements, double depth_bytes);
double epilogue_clocks(const Gemm *gemm, double elements);
/* Of the whole kernel, from the clocks of its busiest multiprocessor and the microseconds of its traffic. */
double gemm_microseconds(const Gemm *gemm, double clocks, double traffic);

/* The constants and arguments that both templates have. */
void add_gemm(Draft *draft, const Gemm *gemm, const Tile *tile, int64_t steps);
