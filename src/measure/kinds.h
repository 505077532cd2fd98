/* What a tensor stands for, as far as the nodes that make it tell. That decides how its error is measured. */
#pragma once

#include "graph/graph.h"

typedef enum Kind {
    KIND_VALUES,
    KIND_LINEAR,        /* the result of a linear layer: logits, or a regression */
    KIND_LOGITS,        /* for sure */
    KIND_PROBABILITIES, /* that add up to one along an axis */
    KIND_EMBEDDING,
    KIND_LABELS, /* integers that name things, and so are right or wrong */
} Kind;

typedef struct Meaning {
    Kind kind;
    int axis; /* of the classes, or of an embedding's features; negative from the end */
} Meaning;

/* `is_ranked` says that an ArgMax reads it. */
Meaning find_meaning(const Value *value, int opset, bool is_ranked);

/* Whether it holds probabilities of any sort. Those have a scale of their own, so a map of tiny ones is blank. */
bool holds_probabilities(const Value *value);

/* Whether it holds only the elements of another tensor that were picked one by one, such as the best scores. */
bool is_picked(const Value *value);

/* A map of probabilities whose spread is under this is judged as if it had this spread. */
#define BLANK_SPREAD 0.03
