/* The layers of a KERNEL_DEPTHWISE_CHAIN: their sizes, and their weights as depthwise_chain.cu reads them. */
#pragma once

#include "cuda/emit/draft.h"

enum { SLICE = 16, LANES = 4 /* that share a row of a product */, MOST_TABLES = 4 };

/* All zero if the chain has no such layer. */
typedef struct Layer {
    const Operand *weights;
    int part, tables;
    double instructions;   /* of its steps, for each value */
    bool depends_on_place; /* its steps read more than the tables of its columns */
} Layer;

typedef struct Chain {
    Layer expansion, depthwise, projection;
    bool expands, projects;
    Window across, down;
    int64_t images, width, inputs, hidden, outputs;
    int64_t slices, steps;  /* of 16 hidden channels, and of 16 inputs */
    int output_run;         /* of the projection's epilogue */
    int64_t padded_outputs; /* to whole runs of four lanes; zero with no projection */
} Chain;

Chain read_chain(const Kernel *kernel);
/* Has them packed, and adds args.expansion_weights, args.taps and args.projection_weights. */
void add_chain_weights(Draft *draft, const Chain *chain);
