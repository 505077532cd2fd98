#include "engine/walk.h"

#include <inttypes.h>
#include <string.h>

#include "ops/ops.h"

int walk_register_count(const ModelWalk *walk)
{
    return walk->model->value_count + EXTRA_REGISTERS;
}

ModelWalk walk_create(Arena *arena, const Machine *machine, const Model *model, const Schedule *schedule)
{
    ModelWalk walk = {machine, model, schedule, arena};
    walk.registers = NEW_ARRAY(arena, Tensor, walk_register_count(&walk));
    walk.fixed_values = NEW_ARRAY(arena, Arena *, walk_register_count(&walk));
    walk.registers[walk.model->value_count + RANDOM_REGISTER].type = KILN_U64;
    return walk;
}

/* ---- Registers ---- */

static void set_register(ModelWalk *walk, int number, Tensor tensor)
{
    Arena *old = walk->fixed_values[number];
    walk->fixed_values[number] = tensor.data ? arena_create(walk->arena) : NULL;
    if (tensor.data)
        tensor.data = arena_copy(walk->fixed_values[number], tensor.data, tensor_bytes(&tensor));
    walk->registers[number] = tensor;
    arena_destroy(old);
}

static Status write_register(ModelWalk *walk, int number, Tensor value, Error *err)
{
    TRY(walk->machine->write(walk, number, &value, err));
    set_register(walk, number, (Tensor){value.type, value.shape});
    return KILN_OK;
}

Status walk_unfix(ModelWalk *walk, int number, Error *err)
{
    return walk->registers[number].data ? write_register(walk, number, walk->registers[number], err) : KILN_OK;
}

static Status read_register(Arena *arena, ModelWalk *walk, int number, Tensor *value, Error *err)
{
    const Tensor *known = &walk->registers[number];
    if (!known->data)
        return walk->machine->read(arena, walk, number, value, err);
    *value = tensor_convert(arena, known, known->type);
    return KILN_OK;
}

/* Leaves `number` as it is if there is no value. */
static Status read_number(ModelWalk *walk, const Value *value, int64_t *number, Error *err)
{
    if (!value)
        return KILN_OK;
    if (shape_count(&walk->registers[value->id].shape) != 1)
        return fail(err, KILN_BAD_MODEL, "\"%s\" must have one element", value->name);
    Arena *scratch = arena_create(walk->arena);
    Tensor tensor;
    const Status status = read_register(scratch, walk, value->id, &tensor, err);
    *number = status == KILN_OK ? tensor_get_integer(&tensor, 0) : 0;
    arena_destroy(scratch);
    return status;
}

/* What goes round a loop is never fixed, so that one plan serves every turn. */
static Status move_values(ModelWalk *walk, Value *const *to, Value *const *from, int count, Error *err)
{
    Arena *scratch = arena_create(walk->arena);
    int *targets = NEW_ARRAY(scratch, int, count), *sources = NEW_ARRAY(scratch, int, count), moved = 0;
    Tensor *tensors = NEW_ARRAY(scratch, Tensor, count);
    for (int i = 0; i < count; i++) {
        if (!to[i])
            continue;
        TRY(walk_unfix(walk, from[i]->id, err));
        targets[moved] = to[i]->id;
        sources[moved] = from[i]->id;
        tensors[moved++] = walk->registers[from[i]->id];
        if (tensors[moved - 1].type != to[i]->type)
            return fail(err, KILN_BAD_MODEL, "\"%s\" and \"%s\" must have one type", from[i]->name, to[i]->name);
    }
    walk->machine->move(walk, targets, sources, moved);
    for (int i = 0; i < moved; i++)
        set_register(walk, targets[i], tensors[i]);
    arena_destroy(scratch);
    return KILN_OK;
}

/* ---- Control flow ---- */

static Status walk_graph(ModelWalk *walk, const Graph *graph, Error *err);

static Status walk_if(ModelWalk *walk, const Node *node, Error *err)
{
    int64_t condition = 0;
    TRY(read_number(walk, node->inputs.items[0], &condition, err));
    if (walk->machine->guesses)
        (void)walk_graph(walk, node_body(node, condition ? "else_branch" : "then_branch"), err);
    const Graph *branch = node_body(node, condition ? "then_branch" : "else_branch");
    TRY(walk_graph(walk, branch, err));
    return move_values(walk, node->outputs.items, branch->outputs.items, node->outputs.count, err);
}

/* One of a loop's outputs that gains a slice each turn. It is gathered on the host. */
typedef struct Stack {
    Shape shape;
    Text bytes;
} Stack;

static Status push_slice(ModelWalk *walk, Stack *stack, const Value *value, Error *err)
{
    Arena *scratch = arena_create(stack->bytes.arena);
    Tensor slice;
    TRY(read_register(scratch, walk, value->id, &slice, err));
    Shape shape = shape_insert(slice.shape, 0, stack->shape.dims[0]);
    if (shape.dims[0] && !shape_equal(&shape, &stack->shape))
        return fail(err, KILN_BAD_MODEL, "\"%s\" is stacked, but its shape changes from turn to turn", value->name);
    shape.dims[0]++;
    stack->shape = shape;
    text_append(&stack->bytes, slice.data, tensor_bytes(&slice));
    arena_destroy(scratch);
    return KILN_OK;
}

static Status turn_loop(ModelWalk *walk, const Node *node, const Graph *body, Stack *stacks, Error *err)
{
    Value *const *inputs = body->inputs.items, *const *outputs = body->outputs.items;
    const int carried = body->inputs.count - 2;
    int64_t most_turns = INT64_MAX, goes_on = true;
    TRY(read_number(walk, node_input(node, 0), &most_turns, err));
    TRY(read_number(walk, node_input(node, 1), &goes_on, err));
    TRY(move_values(walk, inputs + 2, node->inputs.items + 2, carried, err));
    const Shape condition = node_input(node, 1) ? walk->registers[node_input(node, 1)->id].shape : (Shape){0};
    const bool guesses = walk->machine->guesses;
    const int64_t turns = guesses ? 2 : most_turns;
    for (int64_t turn = 0; turn < turns; turn++) {
        if (!goes_on && !guesses)
            break;
        if (turn == walk->model->bounds.turns)
            return fail(err, KILN_BAD_DATA, "it has not ended after %" PRId64 " turns; --max-turns allows more", turn);
        TRY(write_register(walk, inputs[0]->id, (Tensor){KILN_I64, .data = &turn}, err));
        set_register(walk, inputs[1]->id, (Tensor){KILN_BOOL, condition, &(bool){true}});
        TRY(walk_graph(walk, body, err));
        TRY(read_number(walk, outputs[0], &goes_on, err));
        for (int i = carried; i < node->outputs.count; i++)
            TRY(push_slice(walk, &stacks[i], outputs[1 + i], err));
        TRY(move_values(walk, inputs + 2, outputs + 1, carried, err));
    }
    return move_values(walk, node->outputs.items, inputs + 2, (int)min_i64(carried, node->outputs.count), err);
}

static Status write_stacks(ModelWalk *walk, const Node *node, int carried, const Stack *stacks, Error *err)
{
    for (int i = carried; i < node->outputs.count; i++) {
        const Value *output = node->outputs.items[i];
        if (output)
            TRY(write_register(walk, output->id, (Tensor){output->type, stacks[i].shape, stacks[i].bytes.chars}, err));
    }
    return KILN_OK;
}

static Status walk_loop(ModelWalk *walk, const Node *node, Error *err)
{
    const Graph *body = node_body(node, "body");
    Arena *scratch = arena_create(walk->arena);
    Stack *stacks = NEW_ARRAY(scratch, Stack, node->outputs.count);
    for (int i = 0; i < node->outputs.count; i++)
        stacks[i] = (Stack){empty_stack_shape(body->outputs.items[1 + i]), text_create(scratch)};
    Status status = turn_loop(walk, node, body, stacks, err);
    if (status == KILN_OK)
        status = write_stacks(walk, node, body->inputs.count - 2, stacks, err);
    arena_destroy(scratch);
    return status;
}

/* ---- Segments ---- */

static Status walk_segments(Arena *scratch, ModelWalk *walk, const Graph *graph, Error *err)
{
    SegmentStart start = {walk->schedule, graph, graph->first, walk->registers};
    VEC(Tensor) answers = {0};
    while (true) {
        start.answers = answers.items;
        start.answer_count = answers.count;
        const Segment *segment;
        TRY(walk->machine->run_segment(walk, &start, &segment, err));
        for (int i = 0; i < segment->results.count; i++)
            set_register(walk, segment->results.items[i].target, segment->results.items[i].tensor);
        const Node *stop = segment->stop;
        if (segment->ending == ENDS_GRAPH)
            return KILN_OK;
        if (stop != start.first || segment->ending == ENDS_AT_CONTROL)
            answers.count = 0;
        start.carry_count = segment->carry_count;
        start.first = segment->ending == ENDS_AT_CONTROL ? stop->next : stop;
        if (segment->ending == ENDS_AT_CONTROL) {
            TRY(add_node_context(err, (node_is(stop, "If") ? walk_if : walk_loop)(walk, stop, err), stop));
        } else {
            Tensor answer;
            TRY(read_register(scratch, walk, walk->model->value_count + QUESTION_REGISTER, &answer, err));
            PUSH(scratch, answers, answer);
        }
    }
}

static Status walk_graph(ModelWalk *walk, const Graph *graph, Error *err)
{
    Arena *scratch = arena_create(walk->arena);
    const Status status = walk_segments(scratch, walk, graph, err);
    arena_destroy(scratch);
    return status;
}

Status walk_model(ModelWalk *walk, Error *err)
{
    return add_context(err, walk_graph(walk, walk->model->graph, err), "%s", walk->model->path);
}

Status walk_set_input(ModelWalk *walk, const Value *input, const Shape *shape, Error *err)
{
    if (!shape_is_valid(shape) || !declared_shape_accepts(&input->declared, shape))
        return fail(err, KILN_BAD_DATA, "input \"%s\" has the shape %s, but %s takes %s", input->name,
                    shape_text(shape).chars, walk->model->path, declared_shape_text(&input->declared).chars);
    set_register(walk, input->id, (Tensor){input->type, *shape});
    return KILN_OK;
}
