/* Sequences and optionals, as plain tensors. They may pass through If and Loop, but never enter or leave the model. */
#pragma once

#include "ops/expand/expansion.h"

/* What a value stands for if it is not a plain tensor. */
typedef struct Container {
    bool is_sequence;
    DType type;        /* of the elements */
    Value *is_present; /* bool; null unless it is an optional */
    /* An optional's tensor. Or a sequence's elements, stacked along a new first axis and padded to the largest. */
    Value *tensor;
    Value *shapes; /* of a sequence: INT64 [elements, rank] */
    Values items;  /* of a sequence that has no `tensor`, because each element is a known value */
} Container;

/* From a Value.id to its Container. */
typedef Table Containers;

/* Null for a plain tensor, and for null. */
const Container *container_of(const Containers *containers, const Value *value);
void container_bind(Expansion *e, Containers *containers, const Value *value, Container container);

/* The same sequence with a `tensor` and its `shapes`. */
Container sequence_stacked(Expansion *e, Container sequence);
/* INT64, of rank 0. */
Value *sequence_length(Expansion *e, const Container *sequence);
Value *sequence_at(Expansion *e, const Container *sequence, Value *position);
/* A null position is the end. */
Container sequence_insert(Expansion *e, Container sequence, Value *item, Value *position);

/* Whether the node makes or reads containers by itself, with no graph inside it. */
bool is_container_operator(const Node *node);
void expand_container_operator(Expansion *e, Containers *containers);
