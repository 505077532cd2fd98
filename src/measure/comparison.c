#include "measure/comparison.h"

#include <stdlib.h>
#include <string.h>

#include "measure/gathered.h"
#include "ops/op.h"

static bool is_ranked(const Choices *choices, const Value *value)
{
    for (int i = 0; i < choices->all.count; i++) {
        const Node *node = choices->all.items[i].node;
        const int64_t axis = node_int(node, "axis", 0);
        const bool is_last = axis == -1 || (axis == 1 && node_output(node, 0)->declared.has_rank &&
                                            node_output(node, 0)->declared.shape.rank == 1);
        if (choices->all.items[i].scores == value && node_is(node, "ArgMax") && is_last)
            return true;
    }
    return false;
}

/* Decoded ones. Before any choice, an output named for boxes often holds only offsets from anchors. */
static bool are_boxes(const Choices *choices, const Value *value, Role role)
{
    for (int i = 0; i < choices->all.count; i++)
        if (choices->all.items[i].boxes == value)
            return true;
    return role == FOLLOWS_CHOICE && strcasestr(value->name, "box") && !holds_probabilities(value);
}

/* The user knows best what an output is. A limit for all outputs says that only if there is one. */
static bool is_asked_for(const Limits *limits, const Model *model, const Value *value, Metric metric)
{
    const Limit *limit = limits_find(limits, value->name, metric);
    return limit && (limit->output || (model->graph->outputs.count == 1 && model->graph->outputs.items[0] == value));
}

static void add_judged(Comparison *comparison, const Model *model, const Limits *limits, const Value *value, Role role)
{
    if (role == ENTERS_CHOICE)
        for (int i = 0; i < comparison->tensors.count; i++)
            if (comparison->tensors.items[i].value == value)
                return;
    const Meaning meaning = find_meaning(value, model->opset, is_ranked(comparison->choices, value));
    const Measures empty = {.sums = {limits->atol, limits->rtol}};
    Judged judged = {value, role, meaning, .shipped = empty, .replayed = empty};
    if (meaning.kind != KIND_LABELS) {
        judged.are_boxes = are_boxes(comparison->choices, value, role);
        judged.has_scores = meaning.kind == KIND_LINEAR || meaning.kind == KIND_LOGITS ||
                            meaning.kind == KIND_PROBABILITIES || is_asked_for(limits, model, value, METRIC_KL) ||
                            is_asked_for(limits, model, value, METRIC_MISMATCH);
        judged.has_directions = meaning.kind == KIND_EMBEDDING || is_asked_for(limits, model, value, METRIC_ROWCOS);
    }
    PUSH(comparison->arena, comparison->tensors, judged);
}

Comparison *comparison_create(Arena *arena, const Model *model, const Choices *choices, const Limits *limits)
{
    Comparison *comparison = NEW(arena, Comparison);
    *comparison = (Comparison){arena, choices, .regrets = NEW_ARRAY(arena, Regret, choices->all.count)};
    const Values *outputs = &model->graph->outputs;
    for (int i = 0; i < outputs->count; i++)
        add_judged(comparison, model, limits, outputs->items[i],
                   choices->follows[outputs->items[i]->id] ? FOLLOWS_CHOICE : PLAIN_OUTPUT);
    for (int i = 0; i < choices->all.count; i++) {
        const Values *entering = &choices->all.items[i].entering;
        for (int j = 0; j < entering->count; j++)
            if (entering->items[j]->producer)
                add_judged(comparison, model, limits, entering->items[j], ENTERS_CHOICE);
    }
    return comparison;
}

/* ---- Parts: the pieces of an output's last concatenations ---- */

typedef struct Splitting {
    Comparison *comparison;
    const Judged *judged;
    Measures *measures;
    BatchRows rows;
    const Observation *observation;
    Program *p;
} Splitting;

/* Null if it is not known. */
static const Shape *shape_of(const Splitting *splitting, const Value *value)
{
    if (splitting->observation->shapes[value->id])
        return splitting->observation->shapes[value->id];
    const Tensor *known =
        value->constant ? value->constant : named_tensor_find(&splitting->observation->expected, value->name);
    return known ? &known->shape : NULL;
}

/* The concatenation that a value is a rearrangement of; may be null. */
static const Node *concat_behind(const Value *value)
{
    const Node *node = value->producer;
    while (node_is_any(node, " Cast Flatten Identity Reshape Squeeze Transpose Unsqueeze "))
        node = node_input(node, 0)->producer;
    return node_is(node, "Concat") ? node : NULL;
}

static int count_pieces(const Node *node)
{
    return node_is(node, "Concat") ? node->inputs.count : 1;
}

static bool can_split(const Splitting *splitting, const Value *value)
{
    if (!concat_behind(value))
        return false;
    const Node *node = value->producer;
    for (int i = 0; i < count_pieces(node); i++)
        if (!shape_of(splitting, node_input(node, i)))
            return false;
    return node_is(node, "Concat") || can_split(splitting, node_input(node, 0));
}

static void add_piece_names(Arena *arena, const Value *value, Names *names)
{
    if (!concat_behind(value))
        return;
    for (int i = 0; i < count_pieces(value->producer); i++) {
        const Value *piece = node_input(value->producer, i);
        if (piece->producer)
            PUSH(arena, *names, piece->name);
        add_piece_names(arena, piece, names);
    }
}

/* Behind a choice the data decides the shapes, so the pieces of outputs are tapped for theirs. */
Names comparison_taps(Arena *arena, const Model *model, const Choices *choices)
{
    Names taps = {0};
    if (!choices->all.count)
        return taps;
    for (const Choice *choice = choices->all.items; choice < choices->all.items + choices->all.count; choice++) {
        for (int i = 0; i < choice->entering.count; i++)
            if (choice->entering.items[i]->producer)
                PUSH(arena, taps, choice->entering.items[i]->name);
        for (int i = 0; i < choice->replaced.count; i++)
            PUSH(arena, taps, choice->replaced.items[i]->name);
    }
    for (int i = 0; i < model->graph->outputs.count; i++)
        if (choices->follows[model->graph->outputs.items[i]->id])
            add_piece_names(arena, model->graph->outputs.items[i], &taps);
    return taps;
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

static void add_part(const Splitting *splitting, const Value *value, const Tensor *actual, const Tensor *expected)
{
    Arena *arena = splitting->comparison->arena;
    const Judged *judged = splitting->judged;
    Measures *measures = splitting->measures;
    int at = 0;
    while (at < measures->parts.count && measures->parts.items[at].value != value)
        at++;
    if (at == measures->parts.count)
        PUSH(arena, measures->parts, (Part){value});
    Part *part = &measures->parts.items[at];
    const Kind kind = judged->meaning.kind;
    part_sums_add(arena, &part->sums, actual, expected);
    sample_errors_add(arena, &part->errors, actual, expected, splitting->rows,
                      (kind == KIND_LINEAR || kind == KIND_LOGITS) && judged->meaning.axis == -1);
}

static void add_parts(const Splitting *splitting, const Value *value, Prim *actual, Prim *expected)
{
    Program *p = splitting->p;
    const Node *node = value->producer;
    if (!can_split(splitting, value)) {
        add_part(splitting, value, prim_value(p, actual), prim_value(p, expected));
    } else if (node_is(node, "Concat")) {
        const int axis = normal_axis(node_int(node, "axis", 0), actual->shape.rank);
        for (int64_t i = 0, start = 0; i < node->inputs.count; i++) {
            const int64_t extent = shape_of(splitting, node_input(node, i))->dims[axis];
            if (extent)
                add_parts(splitting, node->inputs.items[i], prim_slice(p, actual, axis, start, extent, 1),
                          prim_slice(p, expected, axis, start, extent, 1));
            start += extent;
        }
    } else {
        const Shape *before = shape_of(splitting, node_input(node, 0));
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
    int64_t i = 0, j = 0;
    while (i < counts[0] && j < counts[1]) {
        const int order = compare_integers(&a[i], &b[j]);
        agreeing += !order;
        i += order <= 0;
        j += order >= 0;
    }
    return agreeing;
}

/* Without the rows that only fill the batch up. */
static Tensor own_rows(const Tensor *tensor, BatchRows rows)
{
    Tensor own = *tensor;
    if (own.shape.rank && own.shape.dims[0] == rows.all)
        own.shape.dims[0] = rows.own;
    return own;
}

static void measure(Splitting *splitting, const Tensor *got, const Tensor *wanted)
{
    const Judged *judged = splitting->judged;
    Measures *measures = splitting->measures;
    measures->is_seen = true;
    if (!shape_equal(&got->shape, &wanted->shape)) {
        measures->has_wrong_shape = true;
        return;
    }
    Arena *scratch = arena_create(splitting->comparison->arena);
    Program *p = splitting->p = program_create(scratch);
    const Shape *outlined = splitting->observation->shapes[judged->value->id];
    if (!outlined || shape_equal(outlined, &got->shape))
        add_parts(splitting, judged->value, prim_weight(p, got, 1), prim_weight(p, wanted, 2));
    else
        add_part(splitting, judged->value, got, wanted);
    const Tensor own_got = own_rows(got, splitting->rows), own_wanted = own_rows(wanted, splitting->rows);
    error_sums_add(&measures->sums, &own_got, &own_wanted);
    if (judged->has_scores)
        row_sums_add_scores(scratch, &measures->scores, &own_got, &own_wanted, judged->meaning);
    if (judged->meaning.kind == KIND_LINEAR || judged->meaning.kind == KIND_LOGITS)
        columns_add(splitting->comparison->arena, &measures->columns, &own_got, &own_wanted);
    if (judged->has_directions)
        row_sums_add_cosines(scratch, &measures->directions, &own_got, &own_wanted);
    arena_destroy(scratch);
}

static BatchRows note_batch(Comparison *comparison, const Samples *samples, const Sample *sample)
{
    Arena *arena = comparison->arena;
    const int64_t own = sample_rows(samples, sample);
    const BatchRows rows = {comparison->batches.count, own, max_i64(own, sample->filling.all_rows)};
    const int64_t *numbers = sample->rows ? arena_copy(arena, sample->rows, own * sizeof(int64_t)) : NULL;
    PUSH(arena, comparison->batches, (SeenBatch){arena_string(arena, sample->path), sample->step, own, numbers});
    for (int i = 0; i < samples->model->graph->inputs.count; i++) {
        if (i == comparison->inputs.count)
            PUSH(arena, comparison->inputs, (ProbeList){0});
        probes_add(arena, &comparison->inputs.items[i], &sample->inputs[i], rows);
    }
    return rows;
}

static void add_choices(Comparison *comparison, const Observation *observation)
{
    Arena *scratch = arena_create(comparison->arena);
    comparison->has_replayed = true;
    for (int i = 0; i < comparison->choices->all.count; i++) {
        const Choice *choice = &comparison->choices->all.items[i];
        if (choice->is_nested)
            continue;
        regret_add(scratch, &comparison->regrets[i], choice,
                   named_tensor_find(&observation->expected, choice->scores->name), &observation->own_picks[i],
                   named_tensor_find(&observation->expected, choice->picks->name));
    }
    arena_destroy(scratch);
}

Status comparison_add(Comparison *comparison, const Observation *observation, Error *err)
{
    Splitting splitting = {comparison, .rows = note_batch(comparison, observation->samples, observation->sample),
                           .observation = observation};
    for (int i = 0; i < comparison->tensors.count; i++) {
        Judged *judged = &comparison->tensors.items[i];
        const char *name = judged->value->name;
        const Tensor *wanted = named_tensor_find(&observation->expected, name);
        splitting.judged = judged;
        if (judged->role != ENTERS_CHOICE) {
            const Tensor *got = named_tensor_find(&observation->shipped, name);
            if (!got || !wanted)
                return fail(err, KILN_BAD_MODEL, "only one side has the output \"%s\"", name);
            splitting.measures = &judged->shipped;
            measure(&splitting, got, wanted);
            if (judged->role == FOLLOWS_CHOICE && !dtype_is_float(wanted->type)) {
                Arena *scratch = arena_create(comparison->arena);
                judged->integers += max_i64(shape_count(&got->shape), shape_count(&wanted->shape));
                judged->agreeing += count_agreeing(scratch, got, wanted);
                arena_destroy(scratch);
            }
        }
        if (judged->role != PLAIN_OUTPUT && observation->own_picks) {
            splitting.measures = &judged->replayed;
            measure(&splitting, named_tensor_find(&observation->replayed, name), wanted);
        }
    }
    if (observation->own_picks)
        add_choices(comparison, observation);
    return KILN_OK;
}
