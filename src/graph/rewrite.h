/* What passes over a model share: walking it, finding who reads a value, and applying rules until none fits. */
#pragma once

#include "graph/graph.h"

/* Calls `visit` on every node, a node's nested graphs before the node itself, and stops at a failure, to which it adds
 * the node's name. `visit` may remove its node and add others; those it adds are not visited. */
typedef Status NodeVisitor(void *state, Graph *graph, Node *node, Error *err);
Status graph_visit(Graph *graph, NodeVisitor *visit, void *state, Error *err);

/* Input `index` of `node`, which is in `graph`; or, if `node` is null, output `index` of `graph`. */
typedef struct Use {
    Graph *graph;
    Node *node;
    int index;
} Use;

typedef VEC(Use) Uses;

/* A snapshot, by Value.id, of the uses in all of a model's graphs. Edits do not update it. */
typedef struct UseIndex {
    Uses *by_value;
    int value_count;
} UseIndex;

UseIndex model_find_uses(Arena *arena, const Model *model);
/* Empty for a value that is newer than the snapshot. */
Uses value_uses(const UseIndex *index, const Value *value);

/* Makes every node that reads `old` read `replacement`, except the node that produces `replacement`. Graph outputs
 * keep `old`, since their names must not change. */
void value_replace_uses(const UseIndex *index, const Value *old, Value *replacement);

/* Gives the producer of `value` a new output in its place, and returns that. `value` keeps its name and its uses, and
 * the caller must give it a producer: this is how a node is put after another. */
Value *value_detach(Model *model, Value *value, const char *new_name, DType new_type);

/* Adds a standard node with one new output, named after the node, and returns that. Null inputs are left out. */
Value *graph_add_operation(Model *model, Graph *graph, Node *before, const char *op_type, const char *name,
                           Value *const *inputs, int input_count);

/* Returns whether it changed anything. `uses` is right for every value that no rule has touched in this sweep. */
typedef bool RewriteRule(void *state, Model *model, Graph *graph, Node *node, const UseIndex *uses);

/* Sweeps over the nodes, removing dead ones in between, until the rule changes nothing. Once it has changed a node,
 * that node's neighbours wait for the next sweep, so a rule may trust the uses of its node's inputs and outputs. */
void model_rewrite(Model *model, RewriteRule *rule, void *state);
