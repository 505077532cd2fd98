#include "measure/comparison.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "ops/op.h"
#include "ops/ops.h"

typedef struct Part {
    const char *name;
    PartSums sums;
} Part;

typedef struct Judged {
    const Value *value;
    bool is_chosen, enters_choice;
    bool is_seen, has_wrong_shape;
    ErrorSums sums;
    VEC(Part) parts;
    int64_t choices, agreeing;
} Judged;

struct Comparison {
    Arena *arena;
    VEC(Judged) tensors;
    int batches;
};

Choices find_choices(Arena *arena, const Model *model)
{
    Choices choices = {NEW_ARRAY(arena, bool, model->value_count)};
    for (const Node *node = model->graph->first; node; node = node->next) {
        bool follows = false;
        for (int i = 0; i < node->inputs.count; i++)
            follows |= node->inputs.items[i] && choices.follows[node->inputs.items[i]->id];
        const int deciding = follows ? 0 : suppresses_boxes(node) ? 2 : node_is_any(node, " ArgMax ArgMin TopK ");
        for (int i = 0; i < deciding; i++) {
            Value *input = node->inputs.items[i];
            follows |= dtype_is_float(input->type) && input->producer;
            if (dtype_is_float(input->type) && input->producer && !values_contain(&choices.entering, input))
                PUSH(arena, choices.entering, input);
        }
        for (int i = 0; i < node->outputs.count; i++)
            if (node->outputs.items[i])
                choices.follows[node->outputs.items[i]->id] = follows && !node_is_any(node, " Shape Size ");
    }
    return choices;
}

Comparison *comparison_create(Arena *arena, const Model *model, const Limits *limits)
{
    Comparison *comparison = NEW(arena, Comparison);
    comparison->arena = arena;
    const Choices choices = find_choices(arena, model);
    const Values *outputs = &model->graph->outputs;
    for (int i = 0; i < outputs->count; i++)
        PUSH(arena, comparison->tensors, (Judged){outputs->items[i], choices.follows[outputs->items[i]->id]});
    for (int i = 0; i < choices.entering.count; i++)
        if (!values_contain(outputs, choices.entering.items[i]))
            PUSH(arena, comparison->tensors, (Judged){choices.entering.items[i], .enters_choice = true});
    for (int i = 0; i < comparison->tensors.count; i++)
        comparison->tensors.items[i].sums = (ErrorSums){limits->atol, limits->rtol};
    return comparison;
}

/* ---- Parts: the pieces of an output's last concatenations ---- */

typedef struct Splitting {
    Comparison *comparison;
    Judged *judged;
    const Shape *const *shapes;
    Program *p;
} Splitting;

static bool ends_in_concat(const Splitting *splitting, const Value *value)
{
    for (const Node *node = value->producer; node; node = node->inputs.items[0]->producer) {
        const bool joins = node_is(node, "Concat");
        if (!joins && !node_is_any(node, " Cast Flatten Identity Reshape Squeeze Transpose Unsqueeze "))
            return false;
        for (int i = 0; i < (joins ? node->inputs.count : 1); i++)
            if (!splitting->shapes[node->inputs.items[i]->id])
                return false;
        if (joins)
            return true;
    }
    return false;
}

static Prim *undo(Program *p, const Node *node, Prim *result, const Shape *before)
{
    if (!node_is(node, "Transpose"))
        return prim_reshape(p, result, before);
    const Attribute *perm = node_attribute(node, "perm", ATTRIBUTE_INTS);
    int back[MAX_RANK] = {0};
    for (int axis = 0, rank = (int)before->rank; axis < rank; axis++)
        back[perm && perm->count ? normal_axis(perm->ints[axis], rank) : rank - 1 - axis] = axis;
    return prim_transpose(p, result, back);
}

static void add_parts(const Splitting *splitting, const Value *value, Prim *actual, Prim *expected)
{
    Program *p = splitting->p;
    const Node *node = value->producer;
    if (!ends_in_concat(splitting, value)) {
        Judged *judged = splitting->judged;
        int at = 0;
        while (at < judged->parts.count && judged->parts.items[at].name != value->name)
            at++;
        if (at == judged->parts.count)
            PUSH(splitting->comparison->arena, judged->parts, (Part){value->name});
        part_sums_add(splitting->comparison->arena, &judged->parts.items[at].sums, prim_value(p, actual),
                      prim_value(p, expected));
    } else if (node_is(node, "Concat")) {
        const int axis = normal_axis(node_int(node, "axis", 0), actual->shape.rank);
        for (int64_t i = 0, start = 0; i < node->inputs.count; i++) {
            const int64_t extent = splitting->shapes[node->inputs.items[i]->id]->dims[axis];
            if (extent)
                add_parts(splitting, node->inputs.items[i], prim_slice(p, actual, axis, start, extent, 1),
                          prim_slice(p, expected, axis, start, extent, 1));
            start += extent;
        }
    } else {
        const Shape *before = splitting->shapes[node->inputs.items[0]->id];
        add_parts(splitting, node->inputs.items[0], undo(p, node, actual, before), undo(p, node, expected, before));
    }
}

/* ---- Gathering ---- */

static int compare_integers(const void *a, const void *b)
{
    return (*(const int64_t *)a > *(const int64_t *)b) - (*(const int64_t *)a < *(const int64_t *)b);
}

/* How many of the expected integers are among the actual ones, in any order. */
static int64_t count_agreeing(Arena *scratch, const Tensor *actual, const Tensor *expected)
{
    const int64_t counts[] = {shape_count(&actual->shape), shape_count(&expected->shape)};
    int64_t *a = tensor_convert(scratch, actual, KILN_I64).data, *b = tensor_convert(scratch, expected, KILN_I64).data,
            agreeing = 0;
    qsort(a, counts[0], sizeof *a, compare_integers);
    qsort(b, counts[1], sizeof *b, compare_integers);
    for (int64_t i = 0, j = 0; i < counts[0] && j < counts[1];) {
        const int order = compare_integers(&a[i], &b[j]);
        agreeing += !order;
        i += order <= 0;
        j += order >= 0;
    }
    return agreeing;
}

Status comparison_add(Comparison *comparison, const NamedTensors *actual, const NamedTensors *expected,
                      const Shape *const *shapes, Error *err)
{
    comparison->batches++;
    for (Judged *judged = comparison->tensors.items; judged < comparison->tensors.items + comparison->tensors.count;
         judged++) {
        const Tensor *got = named_tensor_find(actual, judged->value->name),
                     *wanted = named_tensor_find(expected, judged->value->name);
        if ((!got || !wanted) && !judged->enters_choice)
            return fail(err, KILN_BAD_MODEL, "only one side has the output \"%s\"", judged->value->name);
        if (!got || !wanted)
            continue;
        Arena *scratch = arena_create(comparison->arena);
        judged->is_seen = true;
        if (judged->is_chosen && !dtype_is_float(wanted->type)) {
            judged->choices += max_i64(shape_count(&got->shape), shape_count(&wanted->shape));
            judged->agreeing += count_agreeing(scratch, got, wanted);
        }
        const bool is_alike = shape_equal(&got->shape, &wanted->shape);
        judged->has_wrong_shape |= !is_alike;
        Program *p = program_create(scratch);
        const Shape *const own = shapes[judged->value->id];
        if (is_alike && own && shape_equal(own, &got->shape))
            add_parts(&(Splitting){comparison, judged, shapes, p}, judged->value, prim_weight(p, got, 1),
                      prim_weight(p, wanted, 2));
        else if (is_alike)
            add_parts(&(Splitting){comparison, judged, shapes, p}, &(Value){judged->value->name},
                      prim_weight(p, got, 1), prim_weight(p, wanted, 2));
        if (is_alike)
            error_sums_add(&judged->sums, got, wanted);
        arena_destroy(scratch);
    }
    return KILN_OK;
}

/* ---- The verdict ---- */

typedef struct Court {
    Arena *arena;
    Verdict verdict;
    json_t *misses; /* of the tensor in hand */
} Court;

static void weigh(Court *court, double error, double limit, const char *finding)
{
    const double excess = error == 0 ? 0 : error / limit;
    if (!(error <= limit)) {
        court->verdict.passed = false;
        json_array_append_new(court->misses, json_name(finding));
    }
    if (excess > court->verdict.excess || !court->verdict.summary) {
        court->verdict.excess = excess;
        court->verdict.summary = finding;
    }
}

static void weigh_collapse(Court *court, const Judged *judged)
{
    for (int i = 0; i < judged->parts.count; i++) {
        int channel;
        const double rel = part_sums_worst_channel(&judged->parts.items[i].sums, &channel);
        if (rel > COLLAPSED_REL)
            weigh(court, rel, COLLAPSED_REL,
                  arena_format(court->arena, "channel %d of \"%s\" has collapsed: rel is %.3g, and the limit %g",
                               channel, judged->parts.items[i].name, rel, COLLAPSED_REL));
    }
}

static json_t *judge_tensor(Court *court, const Judged *judged, const Limits *limits, bool is_invented, bool is_excused)
{
    const char *name = judged->value->name;
    const Part *worst = judged->parts.items;
    for (int i = 1; i < judged->parts.count; i++)
        worst =
            part_sums_rel(&judged->parts.items[i].sums) > part_sums_rel(&worst->sums) ? &judged->parts.items[i] : worst;
    json_t *report = json_pack("{so so}", "name", json_name(name), "misses", court->misses = json_array());
    bool has_own_limit = false;
    for (Metric metric = 0; metric < METRIC_COUNT; metric++)
        has_own_limit |= limits_find(limits, name, metric) != NULL;
    const bool counts = !limits->none && (!is_invented || has_own_limit);
    for (Metric metric = 0; metric < METRIC_COUNT; metric++) {
        const bool is_by_part = metric == METRIC_REL && worst;
        const double error = judged->has_wrong_shape ? INFINITY
                             : is_by_part            ? part_sums_rel(&worst->sums)
                                                     : error_sums_metric(&judged->sums, metric);
        json_object_set_new(report, metric_name(metric), json_measure(error));
        if (metric == METRIC_REL && !is_excused && error > court->verdict.worst_rel) {
            court->verdict.worst_rel = error;
            court->verdict.spread = worst ? part_sums_spread(&worst->sums) : 0;
        }
        const Limit *chosen = limits_find(limits, name, metric);
        const bool has_default = metric == METRIC_REL && !has_own_limit && limits->default_rel > 0 && !limits->score;
        if (!counts || (chosen ? is_excused && !chosen->output : is_excused || !has_default))
            continue;
        const double most = chosen ? chosen->most : limits->default_rel;
        if (metric != METRIC_L0 && metric != METRIC_TOP1 && most > 0)
            court->verdict.smooth_excess =
                fmax(court->verdict.smooth_excess,
                     metric == METRIC_L2 || metric == METRIC_COS ? sqrt(error / most) : error / most);
        const char *part =
            is_by_part && worst->name != name ? arena_format(court->arena, " in its part \"%s\"", worst->name) : "";
        weigh(court, error, most,
              arena_format(court->arena, "%s of \"%s\" is %.3g%s, and the limit %g", metric_name(metric), name, error,
                           part, most));
    }
    if (counts && judged->has_wrong_shape && !is_excused)
        weigh(court, INFINITY, 1, arena_format(court->arena, "\"%s\" differs in shape", name));
    if (counts && judged->sums.non_finite)
        weigh(court, INFINITY, 1,
              arena_format(court->arena, "\"%s\" has %lld values that are not finite", name,
                           (long long)judged->sums.non_finite));
    if (counts && !is_excused)
        weigh_collapse(court, judged);
    if (worst && judged->parts.count > 1)
        json_object_set_new(report, "worst_part", json_name(worst->name));
    if (judged->is_chosen || judged->enters_choice)
        json_object_set_new(report, "choice", json_string(judged->is_chosen ? "follows" : "enters"));
    if (judged->sums.non_finite)
        json_object_set_new(report, "is_not_finite", json_true());
    if (judged->choices)
        json_object_set_new(report, "agreement", json_real((double)judged->agreeing / (double)judged->choices));
    return report;
}

Verdict comparison_verdict(Arena *arena, const Comparison *comparison, const Limits *limits, bool is_invented)
{
    Court court = {arena, {.passed = true}};
    bool saw_choices = true;
    for (int i = 0; i < comparison->tensors.count; i++)
        saw_choices &= comparison->tensors.items[i].is_seen;
    json_t *outputs = json_array();
    for (const Judged *judged = comparison->tensors.items;
         judged < comparison->tensors.items + comparison->tensors.count; judged++)
        if (judged->is_seen)
            json_array_append_new(outputs,
                                  judge_tensor(&court, judged, limits, is_invented, judged->is_chosen && saw_choices));
    Verdict verdict = court.verdict;
    if (!verdict.summary)
        verdict.summary = arena_format(arena, "rel is at most %.3g, and no limit applies", verdict.worst_rel);
    verdict.report =
        json_owned(arena, json_pack("{sb sb si so so}", "passed", verdict.passed, "verified", !is_invented, "batches",
                                    comparison->batches, "summary", json_name(verdict.summary), "outputs", outputs));
    return verdict;
}
