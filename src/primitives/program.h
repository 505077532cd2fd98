/* Primitives: the few operations that every operator lowers to, and that every back end implements.
 * A program is a graph of them for one set of concrete shapes. Each value is logically dense and row-major. */
#pragma once

#include "base/bounds.h"
#include "base/containers.h"
#include "base/tensor.h"
#include "primitives/encoding.h"
#include "primitives/planes.h"
#include "primitives/recurrence.h"
#include "primitives/scalar.h"

typedef enum PrimKind {
    /* The program's input number `attr.input`. */
    PRIM_INPUT,
    /* The tensor `value`. */
    PRIM_CONSTANT,
    /* INT64, rank 1: each element is its own index. */
    PRIM_IOTA,
    /* (x) read through `attr.view`: any reshape, transposition, slice, broadcast or sliding window. */
    PRIM_VIEW,
    /* `attr.op` on operands that all have the result's shape. */
    PRIM_MAP,
    /* (x) combined by ADD, MUL, MIN or MAX over the axes in `attr.reduce.axes`, which stay with extent 1.
     * Floats narrower than FP32 accumulate in FP32. */
    PRIM_REDUCE,
    /* (x): the running ADD or MUL (`attr.op`) along the last axis, each element included. */
    PRIM_SCAN,
    /* (data, offsets): offsets is INT64 with the result's shape. The result at index i is data's element number
     * attr.view(i) + offsets[i], or zero if data has no such element. */
    PRIM_GATHER,
    /* (data, y, x): data has floats up to FP32, and the coordinates are FP32 with the result's shape. The result at
     * index i is the bilinear interpolation at (y[i], x[i]) of the plane that starts at element number attr.view(i). */
    PRIM_SAMPLE,
    /* (data, offsets, updates): a copy of data whose element number offsets[i] is combined with updates[i] by
     * `attr.op`: ADD, MUL, MIN, MAX, or CAST to replace it; of several replacements any may win. Offsets outside data
     * are skipped. With `attr.scatter.is_in_place` it is no copy: data is changed where it lies, as by PRIM_WRITE.
     */
    PRIM_SCATTER,
    /* (pieces...) joined along `attr.axis`. */
    PRIM_CONCAT,
    /* (a, b) of one type. a is [batch..., rows..., K] and b is [batch..., K, N], with equal batch axes and one row axis
     * or more; the result is [batch..., rows..., N]. Floats up to FP32 are summed in FP32, and may give any such type.
     * Integers are summed exactly, wrapping to the result's integer type. */
    PRIM_MATMUL,
    /* (x, w), channels last: x is [N, spatial..., C], w is [F, taps..., C / groups], the result [N, spatial..., F].
     * Padding reads as zero. Types as for PRIM_MATMUL. A pass may give it phases or a pool, as Convolution describes.
     */
    PRIM_CONV,
    /* (x): INT64 indices along the last axis, which is cut into pieces of `attr.sort.piece`; the last may be shorter.
     * Each piece gives those of its first `count` elements in rising order, or in falling order. Equal elements keep
     * their order, and NaN counts as the largest. A lowering makes one piece of the whole row. */
    PRIM_ARGSORT,
    /* (boxes, candidates): FP32 [groups, n, 4] as (low y, low x, high y, high x), best first, and bool [groups, n].
     * Gives bool [groups, n]: the first `limit` candidates whose intersection over union with every box kept before
     * them is at most `overlap`. A box of no area overlaps nothing. */
    PRIM_SUPPRESS,
    /* (q, k, v, others...): softmax(scores) v, as attention.h describes. A pass makes it, and never a lowering. */
    PRIM_ATTENTION,
    /* (masks...): which keys each query of a PRIM_ATTENTION may skip, as attention.h describes. */
    PRIM_SURVEY,
    /* The loop of a recurrent layer, as ONNX defines it, on the operands that RecurrenceOperand lists. The result is
     * [steps + states, batch, directions, size]: each step's hidden state, then the last one, then an LSTM's last cell
     * state. States and sums are FP32 or wider; only what is multiplied by the weights is rounded to the type. Past
     * the length of its sequence, a step gives zero and leaves the states alone. */
    PRIM_RECUR,
    /* (operands...): what a plug-in computes from them, as `attr.custom.call` describes. It has any type, and rank 1.
     */
    PRIM_CUSTOM,
    /* (target, piece): the target, changed where it lies to hold the piece from `attr.write.start` along an axis. The
     * target is an input, or another such change of one, and nothing may read the elements that it loses. As an output
     * it has no memory but the input's. No lowering makes it. */
    PRIM_WRITE,
    /* These four are made by the pass keep-packed. encoding.h has the layouts.
     * (codes): a matrix of constant codes, packed in `attr.encoding.format`. */
    PRIM_PACK,
    /* (x): the constant x, but not counted as one. So what is made from it is computed at each run, and not kept. */
    PRIM_RESIDENT,
    /* (a, packed codes, parameters): a is [rows..., K] in FP16 or BF16, as are the parameters. It is multiplied by the
     * weights that `attr.encoding` makes of them, rounded to that type. The result is [rows..., N], as for PRIM_MATMUL.
     */
    PRIM_PACKED_MATMUL,
    /* (packed codes, parameters): those weights themselves, as [rows, depth] with their padding. */
    PRIM_UNPACK,
} PrimKind;

enum { MAX_SPATIAL_RANK = 6, MAX_IMAGE_RANK = MAX_SPATIAL_RANK + 2, MAX_PHASED_RANK = 3 };

/* Of any primitive but a concatenation. */
enum { MAX_OPERANDS = 8 };

/* The maximum of a 2-D convolution's sums over windows of `taps` by `taps` places, two apart. Padding never wins, and
 * an `after` of -1 leaves the last place out. */
typedef struct Pool {
    int64_t taps; /* 2 or 3, or 0 for no pool */
    int64_t before[2], after[2];
} Pool;

/* A GPU keeps such a convolution's filters in registers, and the rows under them in shared memory. The depth counts
 * each row of taps as a multiple of 16. */
enum { MOST_POOLED_FILTERS = 64, DEEPEST_POOLED = 256, LONGEST_POOLED_STRIDE = 4 };

typedef struct Convolution {
    int64_t groups;
    int64_t strides[MAX_SPATIAL_RANK], dilations[MAX_SPATIAL_RANK];
    int64_t pads_before[MAX_SPATIAL_RANK], pads_after[MAX_SPATIAL_RANK]; /* never negative */
    /* With phases along its axes, which are otherwise all 0, w has F filters for each combination of them in turn.
     * Along an axis, what phase r gives at place q is the result's element q * phases + r - cut_before. */
    int64_t phases[MAX_PHASED_RANK], cut_before[MAX_PHASED_RANK], cut_after[MAX_PHASED_RANK];
    Pool pool;
} Convolution;

/* What a convolution's windows and filters give, before any pool or interleaving: [N, places..., phases * F]. */
Shape places_of(const Convolution *conv, const Shape *result);

/* Which rows give zeros where the softmax would give NaN: those whose scores are all minus infinity, or any. */
enum { ZERO_NO_ROWS, ZERO_HIDDEN_ROWS, ZERO_NAN_ROWS };

/* Of PRIM_ATTENTION and PRIM_SURVEY. It has no padding. */
typedef struct AttentionForm {
    float scale;
    float cap;                      /* 0 for none */
    float outside;                  /* is added to the scores outside the band, */
    bool drops_product, drops_mask; /* and there takes the place of these */
    uint8_t zero_rows;
    uint8_t parts; /* bit i says that it has AttentionPart i */
    int64_t keys;  /* of a survey */
} AttentionForm;

/* What one block of a GPU can sort, the longest piece from which it can select that many, and the runs of a piece. */
enum { MOST_SORTED = 2048, MOST_SELECTED_FROM = 32768, MOST_SORTED_RUNS = 8 };

typedef struct Sorting {
    int64_t piece, count;
    int64_t run; /* unless zero, each stretch of this length is in order already, and it divides the piece */
    int64_t descends;
} Sorting;

typedef struct CustomCall CustomCall; /* in custom.h */

/* Hashed as bytes, so unused ones are zero. */
typedef union PrimAttributes {
    Convolution conv;
    Recurrence recur;
    Encoding encoding;
    int input;
    Access view;
    struct {
        Access view; /* the same as `view` above */
        Plane plane;
    } sample;
    ScalarOp op;
    struct {
        ScalarOp op;
        uint32_t axes; /* bit i is axis i */
    } reduce;
    int axis;
    struct {
        ScalarOp op; /* the same as `op` above */
        bool is_in_place;
    } scatter;
    struct {
        int64_t axis, start;
    } write;
    Sorting sort;
    struct {
        int64_t limit;
        float overlap;
    } suppress;
    AttentionForm attention;
    struct {
        uint64_t identity; /* hashed in place of the call's address */
        const CustomCall *call;
    } custom;
} PrimAttributes;

typedef struct Prim Prim;
struct Prim {
    PrimKind kind;
    DType type;
    Shape shape;
    PrimAttributes attr;
    Prim **in;
    int in_count;
    int id;               /* its place in the program, always after its operands */
    bool is_constant;     /* depends on no input, and checks no index */
    uint64_t fingerprint; /* of the whole computation: equal constants have equal ones, in any program of a model */
    const Tensor *value;  /* of a PRIM_CONSTANT, and of any constant that prim_value has been asked for */
    Names origins;        /* the ONNX nodes that it came from */
};

typedef VEC(Prim *) Prims;

typedef struct Program {
    Arena *arena;
    Prims prims;
    Prims inputs;  /* by input number */
    Prims outputs; /* set by whoever builds the program; any primitive may be one, and may be several */
    Table by_fingerprint;
    const char *origin;   /* if set, recorded on each primitive that is built or found already built */
    const Bounds *bounds; /* may be null */
    int64_t requests;     /* for a primitive, new or not */
    bool keeps_iotas;     /* however short they are, nothing that is made from one is folded */
} Program;

Program *program_create(Arena *arena);

/* What `is_constant` must be, given its operands'. */
bool prim_can_be_constant(const Prim *prim);

const char *prim_kind_name(PrimKind kind);
/* Whether a primitive of that kind is constant where its operands are. */
bool prim_kind_folds(PrimKind kind);

/* All that a PRIM_SAMPLE may read of its data: its own axes, and then the plane's two. */
typedef struct Planes {
    Shape shape;
    Access access;
} Planes;

Planes planes_of(const Prim *sample);

/* These skip any name that the primitive has already. Names are compared by pointer. */
void prim_add_origin(Program *program, Prim *prim, const char *origin);
void prim_add_origins(Program *program, Prim *prim, const Names *origins);

/* One line for each primitive that an output needs. */
void program_print(const Program *program, Text *text);

/* Checks every rule stated above. A failure is KILN_INTERNAL. */
Status program_verify(const Program *program, Error *err);
