#include "engine/classes/lowered.h"

#include "engine/in_place.h"

double box_size(const Box *box)
{
    double count = 1;
    for (int d = 0; d < MOST_DIRECTIONS; d++)
        count *= (double)box->count[d];
    return count;
}

Point box_point(const Box *box, int64_t number)
{
    Point point;
    for (int d = 0; d < MOST_DIRECTIONS; number /= box->count[d++])
        point.at[d] = number % box->count[d];
    return point;
}

int64_t box_number(const Box *box, const Point *point)
{
    int64_t number = 0;
    for (int d = MOST_DIRECTIONS - 1; d >= 0; d--)
        number = number * box->count[d] + point->at[d];
    return number;
}

const Shape *shapes_at(Arena *arena, const Subject *subject, const Box *box, const Point *point)
{
    const Values *inputs = &subject->model->graph->inputs;
    int64_t steps[MOST_DIRECTIONS];
    for (int d = 0; d < MOST_DIRECTIONS; d++)
        steps[d] = box->first[d] + point->at[d] * box->stride[d];
    Shape *shapes = NEW_ARRAY(arena, Shape, inputs->count);
    range_shapes_at(&subject->space, steps, shapes); /* a corner may lie outside the range */
    for (int i = 0; i < inputs->count; i++)
        if (!shape_is_valid(&shapes[i]) || !declared_shape_accepts(&inputs->items[i]->declared, &shapes[i]))
            return NULL;
    return shapes;
}

Tensor *registers_create(Arena *arena, const Subject *subject)
{
    Tensor *registers = NEW_ARRAY(arena, Tensor, subject->model->value_count + EXTRA_REGISTERS);
    registers[subject->model->value_count + RANDOM_REGISTER].type = KILN_U64;
    return registers;
}

bool lower_at(Arena *arena, const Subject *subject, const Shape *shapes, Tensor *registers,
              const Abridgement *abridgement, Segment *segment)
{
    const Graph *graph = subject->model->graph;
    for (int i = 0; i < graph->inputs.count; i++)
        registers[graph->inputs.items[i]->id] = (Tensor){graph->inputs.items[i]->type, shapes[i]};
    const SegmentStart start = {subject->schedule,         graph, graph->first, registers, .is_general = true,
                                .abridgement = abridgement};
    Error err;
    const Status status = lower_segment(arena, &start, segment, &err);
    if (status == KILN_NO_MEMORY)
        raise_error(status, "%s", err.message);
    return status == KILN_OK && segment->ending == ENDS_GRAPH;
}

static bool have_same_ports(const Segment *a, const Segment *b)
{
    if (a->inputs.count != b->inputs.count)
        return false;
    bool are_same = true;
    for (int i = 0; i < a->inputs.count; i++)
        are_same &= a->inputs.items[i] == b->inputs.items[i];
    for (int i = 0; i < a->results.count; i++)
        are_same &= a->results.items[i].kind == b->results.items[i].kind &&
                    a->results.items[i].port == b->results.items[i].port;
    return are_same;
}

bool lower_like(Arena *arena, const Subject *subject, const Box *box, const Point *point, Tensor *registers,
                const Lowered *pattern, Lowered *lowered)
{
    *lowered = (Lowered){*point, shapes_at(arena, subject, box, point)};
    Segment *segment = &lowered->segment;
    if (!lowered->shapes || !lower_at(arena, subject, lowered->shapes, registers, NULL, segment))
        return false;
    lowered->as_lowered = segment->program;
    if (subject->states->count)
        update_state_in_place(arena, subject->states, &(SegmentStart){subject->schedule}, segment);
    const Segment *other = pattern ? &pattern->segment : segment;
    return have_same_ports(other, segment) &&
           find_port_images(arena, other->program, segment->program, &lowered->images);
}
