#include "measure/choices.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "graph/rewrite.h"
#include "measure/kinds.h"
#include "measure/postprocessing.h"
#include "ops/ops.h"

#define THRESHOLDS " Greater GreaterOrEqual Less LessOrEqual "

enum { KEPT_SCORES = 2 }; /* among the outputs of each plug-in */

/* ---- Finding them ---- */

/* By Value.id: whether it is given out, or selects elements, with no arithmetic on the way. Other masks are only
 * part of an activation. */
static bool *find_decisive(Arena *arena, const Model *model)
{
    bool *is_decisive = NEW_ARRAY(arena, bool, model->value_count);
    for (int i = 0; i < model->graph->outputs.count; i++)
        is_decisive[model->graph->outputs.items[i]->id] = true;
    for (const Node *node = model->graph->last; node; node = node->previous) {
        const bool passes_on =
            node_is_any(node, " And Cast Concat Flatten Gather Identity Not Or Reshape Slice Squeeze Transpose "
                              "Unsqueeze ") &&
            node_output(node, 0) && is_decisive[node_output(node, 0)->id];
        for (int i = 0; i < node->inputs.count; i++)
            if (node_input(node, i) && (passes_on || node_is(node, "NonZero") || (i == 1 && node_is(node, "Compress"))))
                is_decisive[node_input(node, i)->id] = true;
    }
    return is_decisive;
}

static bool is_single_constant(const Node *node, int index)
{
    return node_constant(node, index) && shape_count(&node_constant(node, index)->shape) == 1;
}

static Choice read_nested_choice(Arena *arena, const Node *owner)
{
    const Values inputs = postprocessing_inputs(arena, owner);
    if (!inputs.count)
        return (Choice){owner};
    return (Choice){
        owner,  inputs,           inputs.items[0], postprocessing_boxes(owner, &inputs), node_output(owner, 0),
        inputs, .is_nested = true};
}

/* Its `picks` are null if the node is of no choice's operator. */
static Choice read_choice(Arena *arena, const Node *node)
{
    if (is_postprocessing(node))
        return read_nested_choice(arena, node);
    Choice choice = {node};
    const bool suppresses = suppresses_boxes(node);
    if (!suppresses && !node_is_any(node, THRESHOLDS "ArgMax ArgMin TopK "))
        return choice;
    Value *scores = node_input(node, suppresses || (node_is_any(node, THRESHOLDS) && is_single_constant(node, 0)));
    if (suppresses)
        PUSH(arena, choice.entering, node_input(node, 0));
    PUSH(arena, choice.entering, scores);
    choice.scores = scores;
    choice.boxes = node_is(node, "NonMaxSuppression") ? node_input(node, 0) : NULL;
    choice.picks = node_output(node, is_plug_in(node) ? KEPT_SCORES : node_is(node, "TopK"));
    for (int i = 0; i < node->outputs.count; i++)
        if (node_output(node, i) && (is_plug_in(node) || node_output(node, i) == choice.picks))
            PUSH(arena, choice.replaced, node_output(node, i));
    return choice;
}

/* Whether rounding can make it jump. The values of a TopK do not, if nothing reads its indices. */
static bool is_fragile(const Choice *choice, const UseIndex *uses, const bool *is_decisive)
{
    const Node *node = choice->node;
    if (!choice->picks || !dtype_is_float(choice->scores->type) || !choice->scores->producer)
        return false;
    if (node_is(node, "TopK") && !value_uses(uses, choice->picks).count)
        return false;
    return !node_is_any(node, THRESHOLDS) ||
           (is_decisive[choice->picks->id] && (is_single_constant(node, 0) || is_single_constant(node, 1)));
}

/* Its nested graphs' nodes count too. */
static bool reads_any(const Node *node, const bool *marked)
{
    for (int i = 0; i < node->inputs.count; i++)
        if (node_input(node, i) && marked[node_input(node, i)->id])
            return true;
    for (int i = 0; i < node->attributes.count; i++) {
        const Graph *graph = node->attributes.items[i].graph;
        for (const Node *inner = graph ? graph->first : NULL; inner; inner = inner->next)
            if (reads_any(inner, marked))
                return true;
    }
    return false;
}

Choices find_choices(Arena *arena, const Model *model)
{
    Choices choices = {.follows = NEW_ARRAY(arena, bool, model->value_count)};
    const bool *is_decisive = find_decisive(arena, model);
    const UseIndex uses = model_find_uses(arena, model);
    for (const Node *node = model->graph->first; node; node = node->next) {
        const Choice choice = read_choice(arena, node);
        const bool chooses = is_fragile(&choice, &uses, is_decisive),
                   follows = chooses || reads_any(node, choices.follows);
        if (chooses)
            PUSH(arena, choices.all, choice);
        for (int i = 0; i < node->outputs.count; i++)
            if (node_output(node, i))
                choices.follows[node_output(node, i)->id] = follows;
    }
    return choices;
}

/* ---- Replaying them ---- */

/* By the name of its picks, or else by its place: another tool may have renamed everything. */
static Choice find_counterpart(Arena *arena, const Model *model, const Choices *own, const Choices *reference,
                               int index)
{
    for (const Node *node = model->graph->first; node; node = node->next) {
        const Choice choice = read_choice(arena, node);
        if (choice.picks && !strcmp(choice.picks->name, reference->all.items[index].picks->name))
            return choice;
    }
    return own->all.count == reference->all.count ? own->all.items[index] : (Choice){0};
}

/* Whether the picks of one can stand in for the other's. */
static bool are_alike(const Choice *a, const Choice *b)
{
    return a->entering.count == b->entering.count && a->replaced.count == b->replaced.count &&
           a->is_nested == b->is_nested && node_is(a->node, "TopK") == node_is(b->node, "TopK") &&
           node_is_any(a->node, THRESHOLDS) == node_is_any(b->node, THRESHOLDS);
}

static Node *produce(Model *model, Node *before, const char *op_type, Value *result, Value *input)
{
    Node *node = graph_add_node(model, model->graph, before, op_type, "replay");
    node_add_input(model, node, input);
    node_add_output(model, node, result);
    return node;
}

/* Gives the node's own picks, which nothing reads any more. */
static Value *replace_picks(Model *model, const Choice *choice)
{
    const Node *node = choice->node;
    Node *next = node->next;
    Value *own = NULL, *given = NULL;
    for (int i = 0; i < choice->replaced.count; i++) {
        Value *replaced = choice->replaced.items[i], *detached = value_detach(model, replaced, "own", replaced->type);
        given = model_add_value(model, "replayed", replaced->type);
        PUSH(model->arena, model->graph->inputs, given);
        produce(model, next, "Identity", replaced, given);
        if (replaced == choice->picks)
            own = detached;
    }
    Value *values = node_is(node, "TopK") ? node_output(node, 0) : NULL;
    if (values) {
        value_detach(model, values, "own_values", values->type);
        Node *gather = produce(model, next, "GatherElements", values, node_input(node, 0));
        node_add_input(model, gather, given);
        node_set_int(model, gather, "axis", node_int(node, "axis", -1));
    }
    return own;
}

/* Gives the node's first result, which stands for its picks. */
static Value *replace_entering(Model *model, const Choice *choice, const Choice *reference)
{
    for (int i = 0; i < choice->entering.count; i++) {
        Value *given = model_add_value(model, "replayed", reference->entering.items[i]->type);
        PUSH(model->arena, model->graph->inputs, given);
        postprocessing_feed(model, choice->picks->producer, choice->entering.items[i], given);
    }
    return node_output(choice->node, 0);
}

Model *replaying_model(Arena *arena, const Model *model, const Choices *reference)
{
    Model *copy = model_clone(arena, model);
    const Choices own = find_choices(arena, copy);
    Choice *matched = NEW_ARRAY(arena, Choice, reference->all.count);
    for (int i = 0; i < reference->all.count; i++) {
        matched[i] = find_counterpart(arena, copy, &own, reference, i);
        if (!matched[i].picks || !are_alike(&matched[i], &reference->all.items[i]))
            return NULL;
        for (int j = 0; j < i; j++)
            if (matched[j].node == matched[i].node)
                return NULL;
    }
    for (int i = 0; i < reference->all.count; i++) {
        Value *own_picks = matched[i].is_nested ? replace_entering(copy, &matched[i], &reference->all.items[i])
                                                : replace_picks(copy, &matched[i]);
        for (int j = 0; j < matched[i].entering.count; j++)
            PUSH(copy->arena, copy->graph->outputs, matched[i].entering.items[j]);
        PUSH(copy->arena, copy->graph->outputs, own_picks);
    }
    return copy;
}

/* ---- Judging them ---- */

static double mean_of(const Tensor *scores, int64_t first, int64_t length, int64_t stride)
{
    double sum = 0, count = 0;
    for (int64_t i = 0; i < length; i++) {
        const double score = tensor_get(scores, first + i * stride);
        sum += isfinite(score) ? score : 0;
        count += isfinite(score) != 0;
    }
    return sum / fmax(count, 1);
}

/* What is at stake is how far the reference's pick stands out from the mean. */
static void add_pick(Regret *regret, double lost, double wanted, double mean, double least_stake)
{
    if (!isfinite(wanted))
        return;
    const double stake = fmax(fabs(wanted - mean), least_stake);
    regret->lost += isfinite(lost) ? lost * lost : stake * stake;
    regret->stake += stake * stake;
}

static double least_stake_of(const Choice *choice)
{
    return holds_probabilities(choice->scores) ? BLANK_SPREAD : 0;
}

static void add_ranking(Regret *regret, const Choice *choice, const Tensor *scores, const Tensor *actual,
                        const Tensor *reference)
{
    const Shape *shape = &scores->shape;
    const int64_t given = node_int(choice->node, "axis", node_is(choice->node, "TopK") ? -1 : 0);
    const int64_t axis = given < 0 ? given + shape->rank : given, length = shape->dims[axis];
    const int64_t stride = shape_span(shape, axis + 1, shape->rank), rows = shape_count(shape) / length;
    const int64_t kept = shape_count(&reference->shape) / rows;
    const double least_stake = least_stake_of(choice);
    for (int64_t row = 0; row < rows; row++) {
        const int64_t outer = row / stride, inner = row % stride, first = outer * length * stride + inner;
        const double mean = mean_of(scores, first, length, stride);
        for (int64_t place = 0; place < kept; place++) {
            const int64_t at = (outer * kept + place) * stride + inner, got = tensor_get_integer(actual, at);
            const double wanted = tensor_get(scores, first + tensor_get_integer(reference, at) * stride);
            const double lost = got >= 0 && got < length ? wanted - tensor_get(scores, first + got * stride) : NAN;
            add_pick(regret, lost, wanted, mean, least_stake);
        }
    }
}

static void add_threshold(Regret *regret, const Choice *choice, const Tensor *scores, const Tensor *actual,
                          const Tensor *reference)
{
    const int64_t count = shape_count(&scores->shape);
    const double threshold = tensor_get(node_constant(choice->node, !is_single_constant(choice->node, 0)), 0);
    const double least_stake = least_stake_of(choice);
    for (int64_t i = 0; i < count; i++) {
        const bool got = tensor_get_integer(actual, i), wanted = tensor_get_integer(reference, i);
        const double score = tensor_get(scores, i);
        if (got || wanted)
            add_pick(regret, got == wanted ? 0 : score - threshold, score, threshold,
                     fmax(least_stake, fabs(threshold)));
    }
}

static int compare_descending(const void *a, const void *b)
{
    return (*(const double *)a < *(const double *)b) - (*(const double *)a > *(const double *)b);
}

/* `kept` has a row of indices for each box, or else is the boxes' own scores. */
static int64_t count_boxes(const Tensor *kept)
{
    return shape_count(&kept->shape) / (dtype_is_float(kept->type) ? 1 : 3);
}

static double score_of_box(const Tensor *scores, const Tensor *kept, int64_t box)
{
    if (dtype_is_float(kept->type))
        return tensor_get(kept, box);
    int64_t at = 0;
    for (int axis = 0; axis < 3; axis++) {
        const int64_t index = tensor_get_integer(kept, 3 * box + axis);
        if (index < 0 || index >= scores->shape.dims[axis])
            return 0;
        at = at * scores->shape.dims[axis] + index;
    }
    return tensor_get(scores, at);
}

/* By how much each kept box passes `threshold`, the best first, and then zeros up to `count`. */
static double *margins_of_boxes(Arena *scratch, const Tensor *scores, const Tensor *kept, double threshold,
                                int64_t count)
{
    double *margins = NEW_ARRAY(scratch, double, count + 1);
    for (int64_t box = 0; box < count_boxes(kept); box++) {
        const double score = score_of_box(scores, kept, box);
        margins[box] = isfinite(score) && score != 0 ? fabs(score - threshold) : 0; /* zero is padding */
    }
    qsort(margins, count, sizeof *margins, compare_descending);
    return margins;
}

static double score_threshold(const Node *node)
{
    enum { AS_INPUT = 4 };
    if (is_single_constant(node, AS_INPUT))
        return fmax(0, tensor_get(node_constant(node, AS_INPUT), 0));
    return fmax(0, node_float(node, "score_threshold", node_float(node, "scoreThreshold", 0)));
}

/* Of two boxes that overlap and nearly tie, either may survive, so the kept scores are compared, and not the boxes. */
static void add_suppression(Arena *scratch, Regret *regret, const Choice *choice, const Tensor *scores,
                            const Tensor *actual, const Tensor *reference)
{
    const double threshold = score_threshold(choice->node), least_stake = fmax(threshold, least_stake_of(choice));
    const int64_t count = max_i64(count_boxes(actual), count_boxes(reference));
    const double *got = margins_of_boxes(scratch, scores, actual, threshold, count),
                 *wanted = margins_of_boxes(scratch, scores, reference, threshold, count);
    for (int64_t i = 0; i < count; i++) {
        const double larger = fmax(got[i], wanted[i]);
        regret->lost += fabs(got[i] - wanted[i]);
        regret->stake += larger > 0 ? fmax(larger, least_stake) : 0;
    }
    regret->largest = fmax(regret->largest, fmax(got[0], wanted[0]));
}

void regret_add(Arena *scratch, Regret *regret, const Choice *choice, const Tensor *scores, const Tensor *actual,
                const Tensor *reference)
{
    if (!shape_count(&scores->shape))
        return;
    if (suppresses_boxes(choice->node))
        add_suppression(scratch, regret, choice, scores, actual, reference);
    else if (!shape_equal(&actual->shape, &reference->shape))
        regret->has_wrong_shape = true;
    else if (node_is_any(choice->node, THRESHOLDS))
        add_threshold(regret, choice, scores, actual, reference);
    else
        add_ranking(regret, choice, scores, actual, reference);
}

/* One box is forgiven: its overlap with another may nearly tie with the limit on overlaps. */
double regret_value(const Regret *regret, const Choice *choice)
{
    if (regret->has_wrong_shape)
        return INFINITY;
    if (regret->lost <= regret->largest)
        return 0;
    const double share = (regret->lost - regret->largest) / regret->stake;
    return suppresses_boxes(choice->node) ? share : sqrt(share);
}
