/* Writing one node as several standard ones. New nodes go before it, in the form of EXPANSION_OPSET and later.
 * Every value has its type, but no shape is known, and often no rank. Refusals are raised. */
#pragma once

#include "graph/rewrite.h"

enum { EXPANSION_OPSET = 18 };

typedef struct Expansion {
    Model *model;
    Graph *graph; /* that gets the new nodes */
    Node *node;
    Node *before;    /* null for the end of the graph */
    int first_id;    /* of the values that are new */
    Value **results; /* for each of the node's outputs */
} Expansion;

/* An operator of another tool. */
typedef struct Vendor {
    const char *name;
    int min_inputs, max_inputs; /* any further input is refused */
    const char *attributes;     /* each between spaces; any other is refused */
    void (*expand)(Expansion *e);
    int opset;          /* that its expansion needs, if later than EXPANSION_OPSET */
    const char *note;   /* for docs/operators.md */
    bool is_any_domain; /* otherwise it is in com.microsoft */
} Vendor;

typedef struct VendorFamily {
    const char *title;
    const Vendor *operators;
    int count;
} VendorFamily;

extern const VendorFamily vendor_layers, vendor_norms, vendor_attention, vendor_decoders, vendor_detectors,
    vendor_block_floats;

Expansion expansion_begin(Model *model, Graph *graph, Node *node);
/* Ignored if the node lacks that output. */
void give(Expansion *e, int index, Value *result);
/* Removes the node. Its outputs keep their names, and now come from the results that were given. */
void expansion_end(Expansion *e);

/* Null if it is left out. */
Value *operand(const Expansion *e, int index);
Value *required_operand(const Expansion *e, int index, const char *name);
void refuse_operand(const Expansion *e, int index, const char *name);
/* An integer attribute that must be at least 1. */
int64_t count_attribute(const Expansion *e, const char *name);
/* Unless the integer attribute is missing or zero. */
void refuse_attribute(const Expansion *e, const char *name);
/* -1 if the model does not say. */
int known_rank(const Value *value);

/* ---- New nodes. Each gives its first output. ---- */

Value *emit_node(Expansion *e, const char *op_type, Value *const *inputs, int count);
#define LIST_OF(Type, ...) (Type[]){__VA_ARGS__}, (int)(sizeof((Type[]){__VA_ARGS__}) / sizeof(Type))
#define EMIT(e, op_type, ...) emit_node(e, op_type, LIST_OF(Value *, __VA_ARGS__))
/* Adds an output to the node that made `first`. */
Value *further_output(Expansion *e, const Value *first);
/* These set attributes of the node that made `result`, and return it. */
Value *with_int(Expansion *e, Value *result, const char *name, int64_t value);
Value *with_ints(Expansion *e, Value *result, const char *name, const int64_t *items, int count);
Value *with_float(Expansion *e, Value *result, const char *name, float value);
Value *with_string(Expansion *e, Value *result, const char *name, const char *text);
/* Those that the expanded node has, of `names`, which are each between spaces. */
Value *with_attributes(Expansion *e, Value *result, const char *names);

Value *emit_tensor(Expansion *e, const Tensor *tensor);
/* Of rank 0. A float stays finite, unless it is given as an infinity. */
Value *emit_number(Expansion *e, DType type, double number);
Value *emit_ints(Expansion *e, const int64_t *items, int count);
#define INTS(e, ...) emit_ints(e, LIST_OF(int64_t, __VA_ARGS__))

/* ---- Common compositions ---- */

Value *emit_cast(Expansion *e, Value *x, DType type);
/* `x op number`, with the number in x's type. */
Value *emit_with_number(Expansion *e, const char *op_type, Value *x, double number);
/* These return x for a null term, and for a factor of 1. */
Value *emit_add(Expansion *e, Value *x, Value *term);
Value *emit_scaled(Expansion *e, Value *x, double factor);
Value *emit_transpose(Expansion *e, Value *x, const int64_t *order, int rank);
#define TRANSPOSE(e, x, ...) emit_transpose(e, x, LIST_OF(int64_t, __VA_ARGS__))
#define CONCAT(e, axis, ...) with_int(e, EMIT(e, "Concat", __VA_ARGS__), "axis", axis)
/* An extent of 0 is 0, and not a copy of x's. */
Value *emit_reshape(Expansion *e, Value *x, Value *shape);
/* `start` and `end` have one element. */
Value *emit_slice(Expansion *e, Value *x, int64_t axis, Value *start, Value *end);
/* One index of an axis, which is dropped. */
Value *emit_pick(Expansion *e, Value *x, int64_t axis, int64_t index);
/* Equal parts of an axis. */
void emit_split(Expansion *e, Value *x, int64_t axis, int count, Value **parts);
/* These two are INT64 lists of one element. */
Value *emit_extent(Expansion *e, Value *x, int64_t axis);
Value *emit_rank(Expansion *e, Value *x);
/* INT64: from 0 up to `count`, which has one element. */
Value *emit_range(Expansion *e, Value *count);
