/* What the rest of kiln may need to know of an operator, short of lowering it. Each row of the table says its own. */
#pragma once

#include "graph/graph.h"

typedef enum Trait {
    /* What it does with its elements. */
    OP_REARRANGES = 1 << 0,  /* its result is all of its first input's elements, and no others */
    OP_PICKS = 1 << 1,       /* its result is made of its first input's elements, padding apart */
    OP_READS_SHAPE = 1 << 2, /* and no element */
    OP_ADDS = 1 << 3,        /* or subtracts, its two inputs */
    OP_SUMS = 1 << 4,        /* along axes, into a result that may be far larger than any term */
    OP_AVERAGES = 1 << 5,    /* along axes, into a result of the terms' size */
    OP_ACCUMULATES = 1 << 6, /* a running total, or a transform, which needs all of FP32 */
    OP_PRODUCT = 1 << 7,     /* of matrices, or a convolution: work for the tensor cores */
    OP_LAYER = 1 << 8,       /* a product whose second input may be a weight */
    OP_CONVOLVES = 1 << 9,   /* a layer on images, which have their channels on axis 1 */
    OP_RECURS = 1 << 10,     /* products along a sequence */
    OP_BRANCHES = 1 << 11,
    OP_LOOPS = 1 << 12,

    /* What rounding does to it. */
    OP_PERIODIC = 1 << 13,             /* it takes an angle, whose absolute error counts */
    OP_STEPS = 1 << 14,                /* the least change of an input can move its result by a whole number */
    OP_EXPLODES = 1 << 15,             /* a power or an exponential */
    OP_BOUNDED = 1 << 16,              /* its result is tame, however delicate its inputs */
    OP_PASSES_EXTREMES = 1 << 17,      /* a huge element, such as a mask's, comes out as huge */
    OP_TAKES_TINY_CONSTANTS = 1 << 18, /* they are parameters, which it applies in FP32 */
    OP_FIXED_TYPES = 1 << 19,          /* its float types cannot be changed from outside */
    OP_ONLY_FP32 = 1 << 20,            /* ONNX's definition of it mixes in an FP32 constant */

    /* How it goes with 8-bit codes. */
    OP_QUANTIZES = 1 << 21,
    OP_DEQUANTIZES = 1 << 22,
    OP_FINDS_SCALE = 1 << 23,        /* it quantizes by a scale that it computes at run time */
    OP_SUMS_CODES = 1 << 24,         /* a product of codes, into INT32 */
    OP_REQUANTIZES = 1 << 25,        /* a product of codes, into codes */
    OP_KEEPS_CODES = 1 << 26,        /* other tools apply it to codes as they are, as they do what rearranges */
    OP_READS_CODES_FREELY = 1 << 27, /* it is bound by memory, so it gains by reading an image in 8 bits */
    OP_ABSORBS_RELU = 1 << 28, /* other tools drop a ReLU after it, as after a layer or an addition, and let an unsigned
                                  range do its work */

    OP_ON_CODES = OP_SUMS_CODES | OP_REQUANTIZES,
} Trait;

/* For Operator.bf16_since: later than other runtimes read, if ever. */
enum { NOT_YET = -1 };

/* Whether its operator has any of the traits. A null node has none. */
bool node_has(const Node *node, unsigned traits);
/* Whether an input is the places at which the node samples an image. */
bool input_is_coordinates(const Node *node, int index);
/* Whether an input's type is its own, and need not be that of the node's other floats. */
bool input_has_own_type(const Node *node, int index);
/* Whether an input is a bias or the like, which kiln applies in FP32 and takes in any float type, though ONNX may not.
 */
bool input_is_applied_in_fp32(const Node *node, int index);
/* The first opset at which the operator takes FP16 or BF16. Zero if it always has, or NOT_YET. */
int first_opset_with(const Node *node, DType type);
