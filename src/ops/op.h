/* What an operator is made of: an entry in its family's table, and a lowering to primitives.
 * A lowering sees concrete shapes and the newest opset's form. It refuses by calling raise_error, as the builders and
 * the helpers here do; the driver adds the node's name. It may be called many times, and must do the same each time. */
#pragma once

#include <limits.h>

#include "graph/graph.h"
#include "ops/compose.h"
#include "ops/shapes.h"
#include "ops/traits.h"
#include "primitives/evaluate.h"

typedef struct Op Op;

enum { MANY = INT_MAX };

/* For plug-ins that are known by name alone, since every exporter picks a domain of its own. */
#define ANY_DOMAIN "*"

#define INPUT_BIT(index) (1U << (index))

typedef struct Operator {
    const char *name;
    int min_inputs, max_inputs; /* the first `min_inputs` are never left out */
    int max_outputs;
    void (*lower)(Op *op);
    /* An output's element type, from the types of the inputs and the attributes. Null: the first input's type.
     * It is also asked about nodes of older opsets, and about nodes that lack inputs. */
    DType (*type)(const Node *node, int output);
    int variant;        /* for a lowering that serves several operators */
    const char *note;   /* for docs/operators.md: what is refused or special */
    const char *domain; /* null for the standard one */

    /* For those that lower the precision or diagnose it; traits.h asks about these. */
    unsigned traits;
    int coordinates;            /* the input that says where it samples; zero for none */
    unsigned own_types;         /* INPUT_BIT() of each whose float type is apart from the others' */
    int first_parameter;        /* the inputs from this on are widened to FP32 by its lowering; zero for none */
    int fp16_since, bf16_since; /* the first opsets that allow those types, if later than 13 and 16 */
} Operator;

typedef struct OperatorFamily {
    const char *title;
    const Operator *operators;
    int count;
} OperatorFamily;

/* Each is defined in the file of its name, as `const OperatorFamily name_family = {"Title", table, COUNT_OF(table)}`.
 */
#define OPERATOR_FAMILY(name) extern const OperatorFamily name##_family;
#include "ops/families.h"
#undef OPERATOR_FAMILY

typedef struct Learned {
    const Value *value;
    Prim *prim;
} Learned;

/* One node, as it is being lowered. */
struct Op {
    Program *p;
    Arena *arena; /* the program's */
    const Node *node;
    int variant;
    Prim **in; /* one for each of the node's inputs, null where it is left out */
    int in_count;
    struct Lowering *lowering;
    VEC(Learned) learned; /* inputs whose values op_value has found out */
};

/* ---- Type rules ---- */

/* KILN_NO_TYPE if the input is left out. */
DType input_type(const Node *node, int index);
DType type_is_bool(const Node *node, int output);
DType type_is_int64(const Node *node, int output);
DType type_of_second_input(const Node *node, int output);
/* The first input's type for output 0, and INT64 for the rest. */
DType type_then_indices(const Node *node, int output);
/* An integer attribute that names a type. */
DType type_attribute(const Node *node, const char *name, DType fallback);

/* ---- Inputs and outputs ---- */

/* Null if it is left out or past the end. */
Prim *op_input(const Op *op, int index);
/* Raises unless the input is there, with a rank in the range. */
Prim *op_input_of_rank(const Op *op, int index, int lowest, int highest);
/* An input of one element, at rank 0. Null if it is left out. */
Prim *op_scalar(const Op *op, int index);
bool op_wants_output(const Op *op, int index);
/* Ignored if the node lacks that output. The type must be the one that the operator's rule gives. */
void op_output(Op *op, int index, Prim *result);

/* ---- Values that decide shapes ---- */

/* The value of any primitive. If it is not a constant, the plan ends before this node, and the next is made for each
 * value that turns up (see docs/shapes.md). So ask only for what decides a shape: a count, never the data. */
const Tensor *op_value(Op *op, Prim *x);
/* Returns x. Call it before op_value on something costly that is needed again after it, to compute that only once. */
Prim *op_carry(Op *op, Prim *x);

/* Whether the node's constant indices should be checked on the device, since they follow from shapes and are many. */
bool op_defers_indices(const Op *op);

/* For control flow. The first lowers a body in place, and gives its outputs. The second leaves the node to the engine.
 */
Prim **op_inline(Op *op, const Graph *body, Prim *const *inputs);
_Noreturn void op_interrupt(Op *op);

/* UINT64, of rank 0: a number that differs from run to run. */
Prim *op_random_state(Op *op);

/* An input's elements, through op_value. Empty, with null items, if it is left out. */
Ints op_ints(Op *op, int index);
/* The same for an input of one element. */
int64_t op_int(Op *op, int index, int64_t fallback);
double op_number(Op *op, int index, double fallback);
/* An input that spells a shape, checked. */
Shape op_shape(Op *op, int index);
/* INT64, rank 1: where the true elements of a bool tensor are, counted in row-major order. It calls op_value. */
Prim *true_positions(Op *op, Prim *mask);

/* ---- Attributes. All of these check. ---- */

/* Empty, with null items, if it is missing. */
Ints op_attribute_ints(const Op *op, const char *name);
int64_t op_required_int(const Op *op, const char *name);
/* Which of `choices`, a list that ends in null, a string attribute is. The first is the default. */
int op_choice(const Op *op, const char *name, const char *const *choices);
