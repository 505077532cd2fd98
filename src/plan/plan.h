/* A plan: the kernels that compute a program, in order, and the buffers that they read and write. */
#pragma once

#include <jansson.h>

#include "passes/notes.h"
#include "plan/knobs.h"
#include "primitives/program.h"

/* A fault buffer has no elements: it is where a step that checks an index writes its IndexFault. */
typedef enum BufferKind { BUFFER_INPUT, BUFFER_OUTPUT, BUFFER_CONSTANT, BUFFER_WORKSPACE, BUFFER_FAULT } BufferKind;

enum { BUFFER_ALIGNMENT = 256, SHORTEST_MOMENT_SPAN = 32 };

typedef struct Buffer {
    BufferKind kind;
    DType type;
    int64_t count;        /* of elements */
    int port;             /* of an input or output: which one */
    int64_t offset;       /* in the workspace, in bytes */
    const Prim *constant; /* for constant_evaluate. Its fingerprint lets plans share one packed copy. */
} Buffer;

/* A strided tensor inside a buffer. */
typedef struct Operand {
    int buffer;
    DType type;
    Shape shape;
    Access access;
} Operand;

typedef enum StepKind {
    STEP_LOAD, /* buffer[access] */
    /* buffer[access + in[0]], or zero outside the buffer. in[0] is a multiple of `number`. With two inputs it samples
       instead: they are a place in the `plane` that starts at buffer[access]. */
    STEP_GATHER,
    STEP_NUMBER, /* `number` */
    STEP_RESULT, /* this point's result of the kernel's product, convolution or attention, not yet rounded */
    STEP_SCALAR, /* `op` on in[0], in[1], in[2] */
    STEP_REDUCE, /* in[0] combined by `op` over the kernel's reduced axes */
    STEP_STORE,  /* buffer[access] = in[0], rounded to `type`. The last step is one, and others may come anywhere. */
    /* In a product's epilogue: in[0] at column 2c + `number`, rounded to `type`. From the first of these on, the steps
       are at each pair c of columns, and load nothing. */
    STEP_PAIR,
    /* In a product's epilogue: stores the sum of in[0], and of its squares, over each of `count` equal spans of
       columns. The buffer is FP32 [spans, rows, 2], and the access gives the row. */
    STEP_MOMENTS,
    /* In a later one: moment `number` of such a buffer, added up over the spans. */
    STEP_TOTAL,
} StepKind;

/* One instruction of the scalar code that a kernel runs at each point of its space. `in` holds earlier steps.
 * A float narrower than FP32 is held in FP32, and is rounded to `type` only if `rounds` says so. */
typedef struct Step {
    StepKind kind;
    DType type;
    ScalarOp op;
    int in[3];
    int in_count;
    bool rounds;
    bool per_row; /* in a kernel with reduced axes: it does not vary along them. Such a store is done once a row. */
    int buffer;
    Access access; /* over the kernel's space */
    Scalar number;
    int64_t count; /* of the elements that a gather chooses from, or of spans */
    Plane plane;
} Step;

typedef enum KernelKind {
    /* Steps alone. The axes are coalesced, and ordered so that the last is the densest in the last store. It may have
       `parts`. */
    KERNEL_MAP,
    /* Steps with reductions, all over the last `reduced_rank` axes, which are never all of them: a norm, a softmax, a
       pooling. */
    KERNEL_REDUCE,
    /* These three have the operands of their primitive. The space is its result's shape; the steps are the epilogue. A
       matrix product's rows may be split into more axes. */
    KERNEL_MATMUL,
    KERNEL_CONV,
    KERNEL_ATTENTION,
    /* These have no steps. Their operands are their primitive's, dense, and they write `result`, also dense.
     * A scatter's operands are (offsets, updates): an earlier kernel has copied the data to `result`. */
    KERNEL_SCAN,
    KERNEL_SCATTER,
    KERNEL_ARGSORT,
    KERNEL_SUPPRESS,
    KERNEL_SURVEY,
    KERNEL_CUSTOM,
    KERNEL_RECUR,
    /* As KERNEL_MATMUL, with the operands of a PRIM_PACKED_MATMUL. */
    KERNEL_PACKED_MATMUL,
    /* It has no steps, like a scan. */
    KERNEL_UNPACK,
    /* Two matrix products by weights, which are its two parts. The operands are (x, the first weights, the second). The
       second product multiplies what the first stores, to a buffer of no elements if nothing else reads that. */
    KERNEL_CHAIN,
    /* A 2-D depthwise convolution with a product by weights before it, after it, or both. Each is a part. The operands
       are x, as images, and each part's weights; `attr` is the convolution's. The buffers between have no elements. */
    KERNEL_DEPTHWISE_CHAIN,
} KernelKind;

typedef struct Tactic Tactic;     /* in family.h */
typedef struct Selector Selector; /* in selector.h */

/* Why a faster family does not run a kernel. */
typedef struct Refusal {
    const char *family, *reason; /* null if none refused */
} Refusal;

/* One of several independent maps or reductions that share a launch, such as the pieces of a concatenation. A product
 * may have two parts as well: a prologue, which computes its left operand into a buffer of no elements, and its
 * epilogue. A part's steps are a range of the kernel's, and their accesses are over its own space. */
typedef struct KernelPart {
    Shape space;
    int first_step, step_count;
    int reduced_rank;
    /* It reads nothing that the plan writes, so it need not wait for the kernels before it. It may run as early as the
     * last kernel with such a part, which holds later ones back until it has started itself. Some other part does wait.
     */
    int is_early;
} KernelPart;

/* No kernel has an empty space, and none but a scatter reads an element that it writes. */
typedef struct Kernel {
    KernelKind kind;
    Shape space; /* rank 1 or more */
    int reduced_rank;
    Operand operands[MAX_OPERANDS];
    int operand_count;
    Operand result;
    PrimAttributes attr;
    VEC(Step) steps;
    Names nodes;        /* the ONNX nodes that it covers */
    bool goes_backward; /* is best begun at the end of its space */
    const Tactic *tactic;
    Refusal refusal;
    VEC(KernelPart) parts; /* none, or several; but for a product, the space is then one axis with the points of all */
    int twin_distance;     /* back to the first kernel of the plan that is its twin (twins.h), or 0 */
} Kernel;

typedef VEC(Kernel) Kernels;

/* That a knob acted at a node, and at which site (sites.h). */
typedef struct SiteNote {
    Knob knob;
    uint32_t site;
    const char *node;
} SiteNote;

typedef struct Plan {
    Kernels kernels;
    VEC(Buffer) buffers;
    int input_count, output_count; /* as in the program. Each is dense, in a buffer of its own. */
    int64_t workspace_bytes;
    bool has_narrow_products; /* of 16 bits or fewer */
    AttentionNotes attention;
    VEC(SiteNote) sites;
    bool assumes_large; /* as in its options */
    Arena *arena;       /* that it belongs to */
} Plan;

typedef struct PlanOptions {
    Route route;
    const Selector *selector;
    const char *debug_dir; /* if set, an existing folder that gets the program after each pass, and plan.json */
    /* Where a count of rows or points chooses between two ways that are both right, take the one for many. Such a count
     * is a product of extents, so no box of shapes would have one plan otherwise. */
    bool assumes_large;
} PlanOptions;

/* The plan, in `arena`, borrows constants from the program. Like any allocation, it may raise. */
Status plan_create(Arena *arena, const Program *program, const PlanOptions *options, Plan **plan, Error *err);

/* Its first two steps. One runs the passes, and starts a plan. The other gives that its kernels and buffers, which have
 * no places, directions, twins or tactics yet. */
Status plan_rewrite(Arena *arena, const Program **program, const PlanOptions *options, Plan **plan, Error *err);
void plan_fuse(Plan *plan, const Program *program, const PlanOptions *options);
/* Sets each kernel's `goes_backward`. Twins go the same way. */
void alternate_directions(Plan *plan);

/* "matmul", "conv", "attention", "map", "reduce" and so on. */
const char *kernel_kind_name(KernelKind kind);
/* The operands' real type, as dtype_name spells it. For a kernel of steps alone, the type that it stores. */
const char *kernel_precision(const Kernel *kernel);
/* Of its products, counting a multiply and an add as two. */
double kernel_flops(const Kernel *kernel);
/* Read and written, counting each element once. */
double kernel_bytes(const Kernel *kernel);
/* Whether it is a convolution with phases, or with a pool. Its sums then have another shape than its space. */
bool kernel_has_phases(const Kernel *kernel);
bool kernel_pools(const Kernel *kernel);
Shape kernel_sums(const Kernel *kernel);
/* Whether it is a convolution in which each channel has a filter of its own. */
bool is_depthwise(const Kernel *kernel);
/* The last step. */
const Step *kernel_store(const Kernel *kernel);
int kernel_count_steps(const Kernel *kernel, StepKind kind);
/* How often its other steps read that one. */
int kernel_count_reads(const Kernel *kernel, int step);
/* For each point, in all of its stores. */
int kernel_stored_bytes(const Kernel *kernel);
/* The buffers that a kernel of any kind writes: one for each store, or that of its `result`. */
typedef VEC(int) BufferNumbers;
BufferNumbers kernel_targets(Arena *arena, const Kernel *kernel);
/* A part as a kernel by itself. A kernel without parts is its own only one. */
int kernel_part_count(const Kernel *kernel);
const Kernel *kernel_part(Arena *arena, const Kernel *kernel, int number);
/* The same for a chain of either kind, but without the steps. */
Kernel chain_layer(const Kernel *chain, int number);
bool kernel_has_prologue(const Kernel *kernel);
bool kernel_has_early_part(const Kernel *kernel);
bool kernel_has_pairs(const Kernel *kernel);
/* A STEP_MOMENTS or a STEP_TOTAL. */
bool kernel_has_moments(const Kernel *kernel);
/* The columns in each span of its STEP_MOMENTS, or 0 if it has none. */
int64_t kernel_moment_span(const Kernel *kernel);
bool step_touches_memory(const Step *step);
bool step_samples(const Step *step);
/* Whether any step does. Such a map has a launch of its own kind, which it shares only with other maps. */
bool kernel_samples(const Kernel *kernel);
/* For a contraction: its STEP_RESULT, and whether a step loads INT32, or floats up to FP32, that vary only with the
 * last axis. */
const Step *kernel_result(const Kernel *kernel);
bool step_is_column_vector(const Kernel *kernel, const Step *step);
/* A kernel with reduced axes sweeps each row once for each reduction, and once for all the stores that vary along it.
 * If a sweep is due at this step, gives by step whether it takes part; otherwise null. A per-row step that does is only
 * read, since it has been computed before. */
const bool *sweep_at(Arena *arena, const Kernel *kernel, int step);
/* Whether a map reads some tensor in another order than it writes, along axes long enough for that to matter. */
bool kernel_transposes(const Kernel *kernel);
/* Whether neighbouring rows lie closer together than the elements of one. */
bool kernel_reduces_across(const Kernel *kernel);

uint64_t plan_hash(const Plan *plan, uint64_t seed);

/* The arena owns it: {"kernels": [{"kind", "precision", "nodes", "shape", "flops", "bytes", "family", "tactic",
 * "estimate_ms", "refusal": {"family", "reason"}}], "workspace_bytes", "attention": [{"node", "fused", "precision",
 * "reason"}]}. */
json_t *plan_describe(Arena *arena, const Plan *plan, bool with_steps);
