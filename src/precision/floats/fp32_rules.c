#include "precision/floats/fp32_rules.h"

#include <math.h>
#include <string.h>

#include "graph/rewrite.h"
#include "measure/postprocessing.h"
#include "precision/floats/floats.h"
#include "precision/quantize/weights.h"

const char PINNED[] = "it is pinned", COORDINATES[] = "it computes sampling coordinates";
static const char ANGLES[] = "it computes angles", INDICES[] = "it computes lengths or indices",
                  NORMALISATION[] = "it is inside a normalisation", RUNNING_SUM[] = "it is a running sum",
                  HUGE_CONSTANT[] = "a constant is too large", TINY_CONSTANT[] = "a constant is too small",
                  LARGE_DATA[] = "its values are too large", SMALL_DATA[] = "its values are too small",
                  SMALL_STEPS[] = "it adds small steps to a large sum", DEEP[] = "it sums too many terms",
                  POSTPROCESSING[] = "it is post-processing, in a branch or a loop",
                  ISLAND[] = "all its neighbours are in FP32";
static const char MARK[] = "kiln.fp32";

/* What a value is. */
typedef struct Nature {
    bool is_activation; /* it comes from a float input or a weight, rather than from shapes, indices and constants */
    const char *needs;  /* why whatever computes it must be precise */
    const char *is;     /* why whatever reads it must be */
    int small_steps;    /* how many have been added to it in a row */
    double largest;     /* of a constant, once it is known */
} Nature;

typedef struct Judging {
    Arena *arena;
    DType type;
    const Evidence *evidence;
    UseIndex uses;
    Nature *natures;
    VEC(Use) nodes; /* in order, nested ones before their owner; `index` is the parent in a forest of neighbours */
    Table wide;
} Judging;

static Nature *nature_of(const Judging *judging, const Value *value)
{
    return &judging->natures[value ? value->id : -1]; /* the one before the first stands for what is left out */
}

static const char *reason_of(const Judging *judging, const Node *node)
{
    return node ? table_get_name(&judging->wide, node->name) : NULL;
}

static void keep_wide(Judging *judging, const Node *node, const char *reason)
{
    const char *known = reason_of(judging, node);
    if (node && reason && (!known || known == KEEPS_ITS_TYPE) &&
        !table_get_name(&judging->evidence->pins->included, node->name))
        table_set_name(judging->arena, &judging->wide, node->name, (void *)reason);
}

static bool is_float(const Value *value)
{
    return value && is_convertible(value->type);
}

/* Whether it computes nothing new. */
static bool only_moves(const Node *node)
{
    return node_has(node, OP_REARRANGES | OP_PICKS) || node_is(node, "Cast");
}

/* These can be precise while the node itself is narrow. */
static bool are_coordinates_apart(const Node *node, int index)
{
    return input_is_coordinates(node, index) && input_has_own_type(node, index);
}

/* ---- Activations ---- */

static int count_activations(const Judging *judging, const Node *node)
{
    int count = 0;
    for (int i = 0; i < node->inputs.count; i++)
        count += nature_of(judging, node->inputs.items[i])->is_activation;
    return count;
}

static void note_inputs(Judging *judging, const Graph *graph)
{
    for (int i = 0; i < graph->inputs.count; i++)
        nature_of(judging, graph->inputs.items[i])->is_activation = is_float(graph->inputs.items[i]);
}

static Status note_postprocessing(void *judging, Graph *graph, Node *node, Error *err)
{
    (void)graph, (void)err;
    if (is_float(node_input(node, 0)) || is_float(node_output(node, 0)))
        keep_wide(judging, node, POSTPROCESSING);
    return KILN_OK;
}

static Status note_node(void *state, Graph *graph, Node *node, Error *err)
{
    enum { SMALLEST_WEIGHT = 1024 };
    Judging *judging = state;
    if (node == graph->first)
        note_inputs(judging, graph);
    PUSH(judging->arena, judging->nodes, (Use){graph, node, judging->nodes.count});
    const Tensor *table = only_moves(node) ? node_constant(node, 0) : NULL;
    const bool is_activation = count_activations(judging, node) ||
                               node_has(node, OP_PRODUCT | OP_DEQUANTIZES | OP_BRANCHES | OP_LOOPS) ||
                               (table && table->shape.rank > 1 && shape_count(&table->shape) >= SMALLEST_WEIGHT);
    for (int i = 0; i < node->outputs.count; i++)
        if (is_float(node->outputs.items[i]))
            nature_of(judging, node->outputs.items[i])->is_activation = is_activation;
    for (int i = 0; i < node->metadata.count; i++)
        if (!strcmp(node->metadata.items[i].key, MARK))
            keep_wide(judging, node, node->metadata.items[i].value);
    keep_wide(judging, node, table_get_name(&judging->evidence->pins->excluded, node->name));
    keep_wide(judging, node, is_activation ? NULL : KEEPS_ITS_TYPE);
    if (!is_postprocessing(node))
        return KILN_OK;
    for (int i = 0; i < node->attributes.count; i++)
        if (node->attributes.items[i].graph)
            TRY(graph_visit(node->attributes.items[i].graph, note_postprocessing, judging, err));
    return KILN_OK;
}

/* ---- Backwards: what must be computed precisely, from the nearest product on ---- */

static const char *need_of_input(const Node *node, int index)
{
    if (input_is_coordinates(node, index))
        return COORDINATES;
    if (node_has(node, OP_PERIODIC))
        return ANGLES;
    const DType result = node_output(node, 0) ? node_output(node, 0)->type : KILN_F32;
    const bool truncates = node_is(node, "Cast") && !dtype_is_float(result) && result != KILN_BOOL;
    return truncates || node_has(node, OP_STEPS) ? INDICES : NULL;
}

static bool is_square(const Node *node)
{
    return node_has(node, OP_EXPLODES) || (node_is(node, "Mul") && node->inputs.items[0] == node->inputs.items[1]);
}

/* A square or an exponential can overflow on its way into a sum. */
static void widen_terms(Judging *judging, const Node *sum)
{
    const Node *term = node_input(sum, 0)->producer;
    while (only_moves(term))
        term = node_input(term, 0)->producer;
    if (!is_square(term))
        return;
    for (const Node *at = sum; at != term;)
        keep_wide(judging, at = node_input(at, 0)->producer, NORMALISATION);
}

static void look_backwards(Judging *judging, const Node *node)
{
    const char *need = NULL;
    for (int i = 0; i < node->outputs.count; i++)
        if (!need)
            need = nature_of(judging, node->outputs.items[i])->needs;
    /* A product of positions and frequencies is no layer. */
    if ((node_has(node, OP_PRODUCT) && count_activations(judging, node)) || node_has(node, OP_DEQUANTIZES))
        need = NULL;
    keep_wide(judging, node, need);
    for (int i = 0; i < node->inputs.count; i++) {
        const char *own = need_of_input(node, i);
        if (is_float(node->inputs.items[i]) && (own || need))
            nature_of(judging, node->inputs.items[i])->needs = own ? own : need;
        if (own && !are_coordinates_apart(node, i))
            keep_wide(judging, node, own);
    }
    if (node_has(node, OP_SUMS))
        widen_terms(judging, node);
}

/* ---- Forwards: what must not be rounded before it is used ---- */

/* Infinities are left out, since every float type has them. */
static double largest_of(const Judging *judging, const Node *node, const Value *value)
{
    const Attribute *fill = node_is(node, "ConstantOfShape") ? node_attribute(node, "value", ATTRIBUTE_TENSOR) : NULL;
    const Tensor *tensor = fill ? fill->tensor : is_float(value) ? value->constant : NULL;
    Nature *nature = nature_of(judging, value);
    if (tensor && !nature->largest)
        nature->largest = largest_finite(tensor);
    return nature->largest;
}

static const char *constant_fault(const Judging *judging, const Node *node)
{
    const double given = judging->evidence->controls->init_max, smallest_normal = 0x1p-14;
    const double most = given > 0 ? given : dtype_highest(judging->type);
    const char *fault = NULL;
    for (int i = 0; i < node->inputs.count; i++) {
        const double largest = largest_of(judging, node, node->inputs.items[i]);
        if (largest > most)
            return HUGE_CONSTANT;
        if (largest > 0 && largest < smallest_normal && judging->type == KILN_F16 &&
            (i < 2 || !node_has(node, OP_PRODUCT)) && !node_has(node, OP_TAKES_TINY_CONSTANTS))
            fault = TINY_CONSTANT;
    }
    return fault;
}

/* Whether the node's result is as delicate as the inputs that gave it `reason`. */
static bool passes_on(const Judging *judging, const Node *node, const char *reason, int delicate_activations)
{
    if (node_has(node, OP_PRODUCT | OP_BOUNDED))
        return false;
    if (reason == HUGE_CONSTANT)
        return only_moves(node) || node_has(node, OP_PASSES_EXTREMES);
    if (reason == COORDINATES)
        return delicate_activations == count_activations(judging, node) || !node_is(node, "Concat");
    return delicate_activations == count_activations(judging, node);
}

static void look_forwards(Judging *judging, const Node *node)
{
    const char *own = node_has(node, OP_SUMS) ? NORMALISATION : constant_fault(judging, node), *reason = own;
    int delicate = 0;
    for (int i = 0; i < node->inputs.count; i++) {
        const Nature *input = nature_of(judging, node->inputs.items[i]);
        const bool counts = input->is && !are_coordinates_apart(node, i);
        reason = counts && (!reason || input->is == HUGE_CONSTANT) ? input->is : reason;
        delicate += counts && input->is_activation;
    }
    if (!reason && reason_of(judging, node) == COORDINATES && node_has(node, OP_ADDS))
        reason = own = COORDINATES;
    if (!node_has(node, OP_PRODUCT) || own || reason == HUGE_CONSTANT)
        keep_wide(judging, node, node_is(node, "Attention") ? NULL : reason);
    if (!reason || !passes_on(judging, node, reason, own ? count_activations(judging, node) : delicate))
        return;
    for (int i = 0; i < node->outputs.count; i++)
        if (is_float(node->outputs.items[i]))
            nature_of(judging, node->outputs.items[i])->is = reason;
}

/* What a loop carries may gain a small step on each of many turns. */
static bool carries_a_sum(const Graph *graph, const Node *node)
{
    if (!node_has(node, OP_ADDS) || !node_output(node, 0))
        return false;
    bool reads = false, writes = false;
    for (int i = 0; i < node->inputs.count; i++)
        reads |= values_contain(&graph->inputs, node->inputs.items[i]);
    for (int i = 0; i < graph->outputs.count; i++) {
        const Node *last = graph->outputs.items[i]->producer;
        writes |= (node_is(last, "Identity") ? node_input(last, 0)->producer : last) == node;
    }
    return reads && writes;
}

/* ---- What the data shows ---- */

static const char *data_fault(const Judging *judging, const Value *value)
{
    const Evidence *evidence = judging->evidence;
    const double headroom = 4, faintest = 0x1p-10; /* below which most elements would be subnormal */
    const double largest = is_float(value) ? evidence->magnitudes[value->id].largest : 0;
    if (evidence->controls->data_max > 0 && largest > evidence->controls->data_max)
        return LARGE_DATA;
    if (judging->type != KILN_F16 || !nature_of(judging, value)->is_activation ||
        nature_of(judging, value)->is == HUGE_CONSTANT)
        return NULL;
    if (evidence->controls->data_max == 0 && largest > dtype_highest(KILN_F16) / headroom)
        return LARGE_DATA;
    return !evidence->is_invented && largest > 0 && largest < faintest ? SMALL_DATA : NULL;
}

static void look_for_small_steps(Judging *judging, const Node *node)
{
    enum { FEWEST = 3 };
    const Magnitude *seen = judging->evidence->magnitudes;
    const double ratio = judging->type == KILN_F16 ? 64 : 32;
    if (!node_has(node, OP_ADDS) || !is_float(node_output(node, 0)))
        return;
    for (int i = 0; i < 2; i++) {
        const Value *sum = node->inputs.items[i], *step = node->inputs.items[!i];
        const double size = step->constant ? nature_of(judging, step)->largest : seen[step->id].mean;
        if (!(size > 0 && size * ratio < seen[sum->id].mean) || nature_of(judging, sum)->is == HUGE_CONSTANT)
            continue;
        const int count = nature_of(judging, node_output(node, 0))->small_steps =
            nature_of(judging, sum)->small_steps + 1;
        if (count >= FEWEST)
            keep_wide(judging, node, SMALL_STEPS);
        if (count != FEWEST)
            continue;
        for (int back = 1; back < FEWEST; back++) {
            keep_wide(judging, sum->producer, SMALL_STEPS);
            sum = node_input(sum->producer, !nature_of(judging, node_input(sum->producer, 0))->small_steps);
        }
    }
}

static int64_t depth_of(const Magnitude *seen, const Node *node)
{
    const Value *second = node_input(node, 1);
    const Shape *x = node_input(node, 0) ? seen[node_input(node, 0)->id].shape : NULL,
                *y = node_output(node, 0) ? seen[node_output(node, 0)->id].shape : NULL,
                *w = !second            ? NULL
                     : second->constant ? &second->constant->shape
                                        : seen[second->id].shape;
    if (!x || !y || !x->rank || !shape_count(y))
        return 0;
    if (node_is(node, "Conv") && w)
        return shape_span(w, 1, w->rank);
    if (node_is(node, "CumSum") && node_constant(node, 1))
        return x->dims[(tensor_get_integer(node_constant(node, 1), 0) + x->rank) % x->rank];
    if (node_has(node, OP_PRODUCT) && !node_has(node, OP_CONVOLVES) && !node_is(node, "Einsum"))
        return x->dims[node_int(node, "transA", 0) ? 0 : x->rank - 1];
    return node_has(node, OP_SUMS | OP_AVERAGES) ? shape_count(x) / shape_count(y) : 0;
}

static void look_at_data(Judging *judging, const Node *node)
{
    const Evidence *evidence = judging->evidence;
    if (!node_is(node, "Attention")) /* whose mask may be as large as it likes */
        for (int i = 0; i < node->inputs.count; i++)
            keep_wide(judging, node, data_fault(judging, node->inputs.items[i]));
    for (int i = 0; i < node->outputs.count; i++)
        keep_wide(judging, node, data_fault(judging, node->outputs.items[i]));
    if (evidence->controls->most_depth && depth_of(evidence->magnitudes, node) > evidence->controls->most_depth)
        keep_wide(judging, node, DEEP);
    if (!evidence->is_invented)
        look_for_small_steps(judging, node);
}

/* ---- Islands: narrow nodes with no product among them would cost two Casts, and gain nothing ---- */

static int root_of(const Judging *judging, int at)
{
    Use *nodes = judging->nodes.items;
    while (nodes[at].index != at)
        at = nodes[at].index = nodes[nodes[at].index].index;
    return at;
}

static void sink_islands(Judging *judging)
{
    Use *nodes = judging->nodes.items;
    Table places = {0};
    for (int i = 0; i < judging->nodes.count; i++) {
        const Node *node = nodes[i].node;
        if (reason_of(judging, node))
            continue;
        table_set_name(judging->arena, &places, node->name, &nodes[i]);
        for (int j = 0; j < node->inputs.count; j++) {
            const Value *input = node->inputs.items[j];
            const Use *before =
                is_float(input) && input->producer ? table_get_name(&places, input->producer->name) : NULL;
            if (before)
                nodes[root_of(judging, (int)(before - nodes))].index = root_of(judging, i);
        }
    }
    bool *is_needed = NEW_ARRAY(judging->arena, bool, judging->nodes.count), has_products = false;
    for (int i = 0; i < judging->nodes.count; i++) {
        const Node *node = nodes[i].node;
        has_products |= node_has(node, OP_PRODUCT);
        if (node_has(node, OP_PRODUCT | OP_RECURS) || are_coordinates_apart(node, 1) ||
            table_get_name(&judging->evidence->pins->included, node->name))
            is_needed[root_of(judging, i)] = true;
    }
    if (!has_products)
        return;
    for (int i = 0; i < judging->nodes.count; i++)
        if (!is_needed[root_of(judging, i)] && !reason_of(judging, nodes[i].node))
            keep_wide(judging, nodes[i].node, is_float(node_output(nodes[i].node, 0)) ? ISLAND : KEEPS_ITS_TYPE);
}

/* A Cast is wide only to take a wide value to a wide reader. */
static void settle_cast(Judging *judging, const Node *cast)
{
    const Uses uses = value_uses(&judging->uses, node_output(cast, 0));
    bool is_read_wide = false;
    for (int i = 0; i < uses.count; i++) {
        const char *reason = reason_of(judging, uses.items[i].node);
        is_read_wide |=
            (reason && reason != KEEPS_ITS_TYPE) || are_coordinates_apart(uses.items[i].node, uses.items[i].index);
    }
    if (!is_read_wide || node_output(cast, 0)->type == KILN_F32)
        table_set_name(judging->arena, &judging->wide, cast->name, (void *)KEEPS_ITS_TYPE);
}

Table find_wide_nodes(Arena *arena, const Model *model, DType type, const Evidence *evidence)
{
    Judging judging = {arena, type, evidence, model_find_uses(arena, model),
                       NEW_ARRAY(arena, Nature, model->value_count + 1) + 1};
    note_inputs(&judging, model->graph);
    graph_visit(model->graph, note_node, &judging, &(Error){0});
    const Use *first = judging.nodes.items, *end = first + judging.nodes.count;
    for (int i = judging.nodes.count - 1; i >= 0; i--)
        look_backwards(&judging, first[i].node);
    for (const Use *at = first; at < end; at++) {
        look_forwards(&judging, at->node);
        if (node_has(at->node, OP_ACCUMULATES) || (at->graph != model->graph && carries_a_sum(at->graph, at->node)))
            keep_wide(&judging, at->node, RUNNING_SUM);
        if (evidence->magnitudes)
            look_at_data(&judging, at->node);
    }
    sink_islands(&judging);
    for (const Use *at = first; at < end; at++)
        if (node_is(at->node, "Cast") && node_output(at->node, 0))
            settle_cast(&judging, at->node);
    return judging.wide;
}

void mark_wide_node(Model *model, Node *node, const char *reason)
{
    const char *const structural[] = {KEEPS_ITS_TYPE, COORDINATES,    ANGLES, INDICES,
                                      NORMALISATION,  POSTPROCESSING, ISLAND};
    bool is_known = !reason;
    for (int i = 0; i < COUNT_OF(structural); i++)
        is_known |= reason == structural[i];
    for (int i = 0; i < node->metadata.count; i++)
        is_known |= !strcmp(node->metadata.items[i].key, MARK);
    if (!is_known)
        PUSH(model->arena, node->metadata, (Property){MARK, reason});
}
