/* A choice turns floats into indices or a mask: TopK, ArgMax, ArgMin, NonMaxSuppression, or a threshold. Any rounding
 * reorders what follows one, so the candidate is also run with the reference's picks in place of its own. */
#pragma once

#include "graph/graph.h"

typedef struct Choice {
    const Node *node;
    Values entering;
    const Value *scores; /* one of those, by which it chooses */
    const Value *boxes;  /* one of those too, or null */
    const Value *picks;  /* of a plug-in that suppresses and gathers in one, the scores that it keeps */
    Values replaced;     /* in a replay: the picks, or all of such a plug-in's outputs */
    bool is_nested;      /* in post-processing, which is the node. What enters is replaced, and it has no regret. */
} Choice;

typedef struct Choices {
    VEC(Choice) all; /* of the main graph */
    bool *follows;   /* by Value.id */
} Choices;

Choices find_choices(Arena *arena, const Model *model);

/* A copy of `model` with a further input for each value that the reference's choices replace, and further outputs: for
 * each choice, what enters it and then its own picks. Null if some choice has no counterpart in `model`. */
Model *replaying_model(Arena *arena, const Model *model, const Choices *reference);

/* How much worse the candidate's picks are than the reference's, by the reference's scores. Near ties cost little. */
typedef struct Regret {
    double lost, stake;
    double largest; /* of a box */
    bool has_wrong_shape;
} Regret;

void regret_add(Arena *scratch, Regret *regret, const Choice *choice, const Tensor *scores, const Tensor *actual,
                const Tensor *reference);
double regret_value(const Regret *regret, const Choice *choice);
