#include "ops/lower.h"

#include <string.h>

#include "ops/op.h"

enum { MOST_KNOWN_BY_CONTENTS = 64, MOST_FIXED_ELEMENTS = 1024 };

/* ---- Values ---- */

typedef struct Lowering {
    Program *p;
    const Schedule *schedule;
    const SegmentStart *start;
    Segment *segment;
    Prim **bound; /* by register */
    Table ports;  /* of the program's outputs, by their ids */
    int depth;    /* of bodies that are being inlined */
    Prim *random_state;

    /* Of the node of the segment's own graph that is being lowered: */
    bool is_resumed;
    int asked;
    Prims carried;
    Prim *question;
} Lowering;

static void lower_node(Lowering *lowering, const Node *node);

static const ScheduledNode *scheduled(const Lowering *lowering, const Node *node)
{
    return table_get(&lowering->schedule->nodes, &node, sizeof(Node *));
}

static Prim *read_register(Lowering *lowering, int number)
{
    Program *p = lowering->p;
    const Tensor *known = &lowering->start->registers[number];
    PUSH(p->arena, lowering->segment->consulted, number);
    if (known->data)
        return prim_constant(p, known);
    PUSH(p->arena, lowering->segment->inputs, number);
    return prim_input(p, known->type, &known->shape);
}

static void bind(Lowering *lowering, const Value *value, Prim *prim)
{
    lowering->bound[value->id] = prim;
    if (lowering->start->shapes)
        lowering->start->shapes[value->id] = &prim->shape;
}

static Prim *prim_of(Lowering *lowering, const Value *value)
{
    const Abridgement *abridgement = lowering->start->abridgement;
    if (value && abridgement && abridgement->stand_ins[value->id])
        value = abridgement->stand_ins[value->id];
    if (!value || lowering->bound[value->id])
        return value ? lowering->bound[value->id] : NULL;
    Program *p = lowering->p;
    const char *origin = p->origin;
    p->origin = NULL;
    const Tensor *stored = value->default_value ? value->default_value : value->constant;
    if (!lowering->schedule->is_static[value->id])
        bind(lowering, value, read_register(lowering, value->id));
    else if (!stored)
        lower_node(lowering, value->producer);
    else if (shape_count(&stored->shape) <= MOST_KNOWN_BY_CONTENTS)
        bind(lowering, value, prim_constant(p, stored));
    else
        bind(lowering, value, prim_weight(p, stored, hash_number(value->id, 0)));
    p->origin = origin;
    return lowering->bound[value->id];
}

/* ---- What lowerings call ---- */

void op_output(Op *op, int index, Prim *result)
{
    const Value *output = node_output(op->node, index);
    if (!output)
        return;
    if (result->type != output->type)
        raise_error(KILN_BAD_MODEL, "its inputs' types give %s, where %s was expected", dtype_name(result->type),
                    dtype_name(output->type));
    if (result->shape.rank > op->p->bounds->rank)
        raise_error(KILN_UNSUPPORTED, "its result has rank %d, and --max-rank is %d", (int)result->shape.rank,
                    op->p->bounds->rank);
    bind(op->lowering, output, result);
}

void op_interrupt(Op *op)
{
    Lowering *lowering = op->lowering;
    lowering->segment->ending = lowering->question ? ENDS_IN_QUESTION : ENDS_AT_CONTROL;
    raise_error(KILN_CANCELLED, "data decides what comes next");
}

const Tensor *op_value(Op *op, Prim *x)
{
    Lowering *lowering = op->lowering;
    for (int i = 0; i < op->in_count; i++)
        if (op->in[i])
            lowering->segment->is_examined[node_input(op->node, i)->id] = true;
    if (x->is_constant)
        return prim_value(op->p, x);
    if (lowering->depth || !lowering->is_resumed || lowering->asked == lowering->start->answer_count) {
        lowering->question = lowering->depth ? NULL : x;
        op_interrupt(op);
    }
    Prim *answer = prim_constant(op->p, &lowering->start->answers[lowering->asked++]);
    /* Later nodes that want the same value need not ask again. */
    for (int i = 0; i < op->in_count; i++)
        if (op->in[i] == x && lowering->asked == lowering->start->answer_count)
            PUSH(op->arena, op->learned, (Learned){node_input(op->node, i), answer});
    return answer->value;
}

static bool is_more_than_a_vector(const Shape *shape)
{
    int long_axes = 0;
    for (int axis = 0; axis < shape->rank; axis++)
        long_axes += shape->dims[axis] > 1;
    return long_axes > 1;
}

bool op_defers_indices(const Op *op)
{
    const Lowering *lowering = op->lowering;
    if (!lowering->start->is_general)
        return false;
    for (int i = 1; i < op->in_count; i++)
        if (op->in[i] && op->in[i]->is_constant && is_more_than_a_vector(&op->in[i]->shape) &&
            !lowering->schedule->is_static[node_input(op->node, i)->id])
            return true;
    return false;
}

Prim *op_carry(Op *op, Prim *x)
{
    Lowering *lowering = op->lowering;
    if (x->is_constant || lowering->depth || FIRST_CARRY_REGISTER + lowering->carried.count == EXTRA_REGISTERS)
        return x;
    if (lowering->is_resumed && lowering->carried.count < lowering->start->carry_count)
        x = read_register(lowering, lowering->schedule->value_count + FIRST_CARRY_REGISTER + lowering->carried.count);
    PUSH(op->arena, lowering->carried, x);
    return x;
}

Prim *op_random_state(Op *op)
{
    Lowering *lowering = op->lowering;
    if (!lowering->random_state)
        lowering->random_state = read_register(lowering, lowering->schedule->value_count + RANDOM_REGISTER);
    return lowering->random_state;
}

Prim **op_inline(Op *op, const Graph *body, Prim *const *inputs)
{
    Lowering *lowering = op->lowering;
    for (int i = 0; i < body->inputs.count; i++)
        bind(lowering, body->inputs.items[i], inputs[i]);
    lowering->depth++;
    for (const Node *node = body->first; node; node = node->next)
        lower_node(lowering, node);
    lowering->depth--;
    Prim **outputs = NEW_ARRAY(op->arena, Prim *, body->outputs.count);
    for (int i = 0; i < body->outputs.count; i++)
        outputs[i] = prim_of(lowering, body->outputs.items[i]);
    return outputs;
}

/* ---- Nodes ---- */

static Status call_lowering(void *state, Error *err)
{
    Op *op = state;
    const Operator *entry = scheduled(op->lowering, op->node)->entry;
    op->variant = entry->variant;
    entry->lower(op);
    for (int i = 0; i < op->node->outputs.count; i++)
        if (node_output(op->node, i) && !op->lowering->bound[node_output(op->node, i)->id])
            return fail(err, KILN_UNSUPPORTED, "its output %d is not supported in this form", i);
    for (int i = 0; i < op->learned.count; i++)
        op->lowering->bound[op->learned.items[i].value->id] = op->learned.items[i].prim;
    return KILN_OK;
}

static void lower_node(Lowering *lowering, const Node *node)
{
    Program *p = lowering->p;
    Op op = {p,
             p->arena,
             node,
             .in = NEW_ARRAY(p->arena, Prim *, node->inputs.count),
             .in_count = node->inputs.count,
             .lowering = lowering};
    for (int i = 0; i < op.in_count; i++)
        op.in[i] = prim_of(lowering, node->inputs.items[i]);
    const char *origin = p->origin;
    p->origin = node->name;
    Error err;
    const Status status = add_node_context(&err, guarded(call_lowering, &op, &err), node);
    p->origin = origin;
    if (status != KILN_OK)
        raise_error(status, "%s", err.message);
}

static Status lower_nodes(void *state, Error *err)
{
    (void)err;
    Lowering *lowering = state;
    for (Segment *segment = lowering->segment; segment->stop; segment->stop = segment->stop->next) {
        lowering->is_resumed = segment->stop == lowering->start->first;
        lowering->carried = (Prims){0};
        lower_node(lowering, segment->stop);
    }
    return KILN_OK;
}

static Status lower_abridged(void *state, Error *err)
{
    (void)err;
    Lowering *lowering = state;
    const Abridgement *abridgement = lowering->start->abridgement;
    for (int i = 0; i < abridgement->nodes.count; i++)
        lower_node(lowering, abridgement->nodes.items[i]);
    return KILN_OK;
}

/* ---- Results ---- */

static void add_result(Lowering *lowering, int target, Prim *prim)
{
    Program *p = lowering->p;
    SegmentResult result = {target, RESULT_COMPUTED, .tensor = {prim->type, prim->shape}};
    if (prim->is_constant && shape_count(&prim->shape) <= MOST_FIXED_ELEMENTS) {
        result.kind = RESULT_FIXED;
        result.tensor = tensor_convert(p->arena, prim_value(p, prim), prim->type);
    } else if (prim->kind == PRIM_INPUT) {
        result.kind = RESULT_PASSED;
        result.port = prim->attr.input;
    } else {
        const int *port = table_get(&lowering->ports, &prim->id, sizeof prim->id);
        result.port = port ? *port : p->outputs.count;
        if (!port) {
            table_set(p->arena, &lowering->ports, &prim->id, sizeof prim->id,
                      arena_copy(p->arena, &result.port, sizeof *port));
            PUSH(p->arena, p->outputs, prim);
        }
    }
    PUSH(p->arena, lowering->segment->results, result);
}

static void add_results(Lowering *lowering, const Values *values)
{
    for (int i = 0; i < values->count; i++)
        if (values->items[i])
            add_result(lowering, values->items[i]->id, prim_of(lowering, values->items[i]));
}

static Status gather_results(void *state, Error *err)
{
    (void)err;
    Lowering *lowering = state;
    const Schedule *schedule = lowering->schedule;
    Segment *segment = lowering->segment;
    if (segment->ending == ENDS_GRAPH) {
        add_results(lowering, &lowering->start->graph->outputs);
        return KILN_OK;
    }
    const int stop = scheduled(lowering, segment->stop)->place;
    for (const Node *node = lowering->start->first; node != segment->stop; node = node->next) {
        for (int i = 0; i < node->outputs.count; i++) {
            const Value *value = node->outputs.items[i];
            if (value && schedule->last_use[value->id] >= stop && !schedule->is_static[value->id])
                add_result(lowering, value->id, lowering->bound[value->id]);
        }
    }
    if (segment->ending == ENDS_AT_CONTROL) {
        add_results(lowering, &segment->stop->inputs);
        return KILN_OK;
    }
    add_result(lowering, schedule->value_count + QUESTION_REGISTER, lowering->question);
    for (; segment->carry_count < lowering->carried.count; segment->carry_count++)
        add_result(lowering, schedule->value_count + FIRST_CARRY_REGISTER + segment->carry_count,
                   lowering->carried.items[segment->carry_count]);
    return KILN_OK;
}

Status lower_segment(Arena *arena, const SegmentStart *start, Segment *segment, Error *err)
{
    const Schedule *schedule = start->schedule;
    *segment = (Segment){program_create(arena), .stop = start->first};
    segment->program->bounds = &schedule->bounds;
    segment->program->keeps_iotas = start->is_general;
    segment->values = NEW_ARRAY(arena, Prim *, schedule->value_count);
    segment->is_examined = NEW_ARRAY(arena, bool, schedule->value_count);
    Lowering lowering = {segment->program, schedule, start, segment, segment->values};
    const Status status = guarded(start->abridgement ? lower_abridged : lower_nodes, &lowering, err);
    if (segment->ending == ENDS_GRAPH || start->abridgement)
        TRY(status);
    segment->program->origin = NULL;
    return guarded(gather_results, &lowering, err);
}
