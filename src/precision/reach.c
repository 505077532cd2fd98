#include "precision/reach.h"

#include <math.h>
#include <string.h>

#include "graph/rewrite.h"
#include "ops/traits.h"

typedef struct Quest {
    Probe *probe;
    const char *name;
    int input;
    Shape stand_in;
    bool is_image; /* its channels are on axis 1, and not last; known once the node is found */
} Quest;

static Value *filled(Probe *probe, Shape shape, float value)
{
    Value *number = probe_constant(probe, &(Tensor){KILN_F32, .data = &value});
    return probe_add(probe, "Expand", number, probe_list(probe, shape));
}

static Value *with_int(Probe *probe, Value *x, const char *attribute, int64_t value)
{
    node_set_int(probe->model, x->producer, attribute, value);
    return x;
}

static Value *stacked(Probe *probe, Value *a, Value *b)
{
    return with_int(probe, probe_add(probe, "Concat", a, b), "axis", 0);
}

static Value *transposed(Probe *probe, Value *x, Shape order)
{
    Value *result = probe_add(probe, "Transpose", x, NULL);
    const int64_t *perm = arena_copy(probe->model->arena, order.dims, sizeof order.dims);
    node_set_attribute(probe->model, result->producer,
                       (Attribute){"perm", ATTRIBUTE_INTS, (int)order.rank, .ints = perm});
    return result;
}

/* ---- Loops. Their turns may be many, and differ in shape, so a summary of one size is carried through them. ---- */

static void insert_value(Arena *arena, Values *values, int place, Value *value)
{
    while (values->count < place)
        PUSH(arena, *values, NULL);
    PUSH(arena, *values, NULL);
    memmove(values->items + place + 1, values->items + place, (values->count - 1 - place) * sizeof(Value *));
    values->items[place] = value;
}

/* A Loop or a Scan, with a probe that adds nodes before it, and one that adds them to its body. */
typedef struct Carrier {
    Node *loop;
    Probe outside, inside;
} Carrier;

static Value *new_value(const Carrier *carrier, DType type)
{
    Model *model = carrier->inside.model;
    return model_add_value(model, arena_format(model->arena, "probe%d", model->value_count), type);
}

/* Makes the loop carry one more value, which is `before` at the start of a turn. Gives what it is after the last. */
static Value *carry(const Carrier *carrier, Value *initial, Value *before, Value *after)
{
    Arena *arena = carrier->inside.model->arena;
    Node *loop = carrier->loop;
    Graph *body = carrier->inside.graph;
    const int conditions = node_is(loop, "Loop");
    const int place = body->inputs.count - (int)node_int(loop, "num_scan_inputs", 0), number = place - 2 * conditions;
    Value *last = new_value(carrier, before->type);
    insert_value(arena, &loop->inputs, place, initial);
    insert_value(arena, &body->inputs, place, before);
    insert_value(arena, &body->outputs, conditions + number, after);
    insert_value(arena, &loop->outputs, number, last);
    last->producer = loop;
    return last;
}

/* `how` is Min or Max, and `none` is where it starts. */
static Value *carry_extremes(Carrier *carrier, Value *rows, int64_t channels, const char *how, float none)
{
    Probe *inside = &carrier->inside;
    Value *before = new_value(carrier, KILN_F32), *finite = probe_finite_or(inside, rows, none);
    const char *reduction = arena_format(inside->model->arena, "Reduce%s", how);
    Value *after = probe_add(inside, how, before, probe_add(inside, reduction, finite, probe_list(inside, SHAPE(0))));
    return carry(carrier, filled(&carrier->outside, SHAPE(1, channels), none), before, after);
}

/* A number below `end` for each of `count` places, which looks random and changes with `seed`. */
static Value *draw(Probe *probe, int64_t count, Value *seed, Value *end)
{
    const int64_t prime = INT32_MAX;
    const Tensor salts = tensor_create(probe->model->arena, KILN_I64, &SHAPE(count));
    for (int64_t i = 0; i < count; i++)
        ((int64_t *)salts.data)[i] = (int64_t)(hash_number(i, 0) % prime);
    Value *salt = probe_constant(probe, &salts), *modulus = probe_list(probe, SHAPE(prime));
    Value *bits = probe_add(probe, "Mod", seed, modulus);
    for (int round = 0; round < 2; round++) {
        bits = probe_add(probe, "Add", bits, salt);
        bits = probe_add(probe, "Mod", bits, modulus);
        bits = probe_add(probe, "Mod", probe_add(probe, "Mul", bits, bits), modulus);
    }
    return probe_add(probe, "Mod", bits, probe_add(probe, "Max", end, probe_list(probe, SHAPE(1))));
}

/* Reservoir sampling: at each turn, every place draws one of all the rows so far, and takes it if it is this turn's.
 * `rows` has one of padding after its `count` own. */
static Value *carry_sample(Carrier *carrier, Value *rows, Value *count, int64_t channels)
{
    enum { ELEMENTS = 1 << 17, FEWEST_ROWS = 256 };
    const int64_t size = max_i64(FEWEST_ROWS, ELEMENTS / channels);
    Probe *inside = &carrier->inside;
    Value *seen = new_value(carrier, KILN_I64), *all = probe_add(inside, "Add", seen, count);
    Value *zero = probe_list(inside, SHAPE(0));
    carry(carrier, zero, seen, all);
    Value *row = probe_add(inside, "Sub", draw(inside, size, seen, all), seen);
    Value *is_old = probe_add(inside, "Unsqueeze", probe_add(inside, "Less", row, zero), probe_list(inside, SHAPE(1)));
    Value *drawn = probe_add(inside, "Gather", rows, probe_add(inside, "Max", row, zero));
    Value *before = new_value(carrier, KILN_F32), *after = probe_add(inside, "Where", is_old, before);
    node_set_input(inside->model, after->producer, 2, drawn);
    return carry(carrier, filled(&carrier->outside, SHAPE(size, channels), NAN), before, after);
}

static Value *summarize_turns(const Quest *quest, Graph *graph, Node *loop, Graph *body, Value *x)
{
    const int64_t channels = shape_count(&quest->stand_in);
    Carrier carrier = {loop, *quest->probe, *quest->probe};
    Probe *inside = &carrier.inside, *outside = &carrier.outside;
    outside->graph = graph, outside->before = loop;
    inside->graph = body, inside->before = NULL;
    x = probe_cast(inside, x, KILN_F32);
    if (quest->is_image)
        x = transposed(inside, probe_add(inside, "Reshape", x, probe_list(inside, SHAPE(0, channels, -1))),
                       SHAPE(0, 2, 1));
    x = probe_add(inside, "Reshape", x, probe_list(inside, SHAPE(-1, channels)));
    Value *count = with_int(inside, probe_add(inside, "Shape", x, NULL), "end", 1);
    Value *rows = stacked(inside, x, filled(inside, SHAPE(1, channels), NAN)); /* a turn may have no rows */
    Value *least = carry_extremes(&carrier, rows, channels, "Min", INFINITY);
    Value *most = carry_extremes(&carrier, rows, channels, "Max", -INFINITY);
    Value *sample = carry_sample(&carrier, rows, count, channels);

    outside->before = graph == quest->probe->model->graph ? NULL : loop->next;
    Value *summary = stacked(outside, stacked(outside, least, most), sample);
    if (!quest->is_image)
        return summary;
    return probe_add(outside, "Unsqueeze", transposed(outside, summary, SHAPE(1, 0)), probe_list(outside, SHAPE(0)));
}

/* ---- The way out ---- */

static Value *bring_out(Quest *quest, Graph *graph);

static Value *out_of_branches(Quest *quest, Node *node)
{
    Probe *probe = quest->probe;
    Graph *branches[] = {node_attribute(node, "then_branch", ATTRIBUTE_GRAPH)->graph,
                         node_attribute(node, "else_branch", ATTRIBUTE_GRAPH)->graph};
    for (int i = 0; i < 2; i++) {
        Value *inner = bring_out(quest, branches[i]);
        if (!inner)
            continue;
        Probe other = *probe;
        other.graph = branches[!i], other.before = NULL;
        probe_graph_output(probe, branches[i], inner);
        probe_graph_output(probe, branches[!i], filled(&other, quest->stand_in, NAN));
        return probe_owner_output(probe, node, branches[i]);
    }
    return NULL;
}

/* Each If and loop on the way out gets more outputs. Null if the node is not in the graph, at any depth. */
static Value *bring_out(Quest *quest, Graph *graph)
{
    for (Node *node = graph->first; node; node = node->next) {
        Value *found = NULL;
        if (!strcmp(node->name, quest->name)) {
            quest->is_image = node_has(node, OP_CONVOLVES) && shape_count(&quest->stand_in) > 1;
            found = quest->input < 0 ? node_output(node, 0) : node_input(node, quest->input);
        } else if (node_has(node, OP_BRANCHES)) {
            found = out_of_branches(quest, node);
        } else if (node_has(node, OP_LOOPS)) {
            Graph *body = node_attribute(node, "body", ATTRIBUTE_GRAPH)->graph;
            Value *inner = bring_out(quest, body);
            found = inner ? summarize_turns(quest, graph, node, body, inner) : NULL;
        }
        if (found)
            return found;
    }
    return NULL;
}

Value *probe_reach(Probe *probe, const char *node, int input, Shape stand_in)
{
    const Node *in_main_graph = table_get_name(&probe->nodes, node);
    if (in_main_graph)
        return input < 0 ? node_output(in_main_graph, 0) : node_input(in_main_graph, input);
    return bring_out(&(Quest){probe, node, input, stand_in}, probe->model->graph);
}
