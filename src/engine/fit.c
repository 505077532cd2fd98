/* Freeing the fixed extents of a static export. The model is lowered at its own shapes and at the new ones; where the
 * two part ways, a node has the old extent written into it. */
#include "engine/internal.h"
#include "graph/rewrite.h"
#include "ops/ops.h"

typedef struct ExtentFitting {
    Model *model;
    const Shape **before, **after; /* by Value.id; null where lowering did not reach */
    int before_count;
    int64_t old_extent;
    Table mended; /* by node name */
} ExtentFitting;

/* The shapes are there even if it fails, as far as it came. */
static Status find_shapes(Arena *arena, const Model *model, const Shape *inputs, const Shape ***shapes, Error *err)
{
    Model *ready = model_clone(arena, model);
    TRY(model_prepare(ready, err));
    *shapes = NEW_ARRAY(arena, const Shape *, ready->value_count);
    Tensor *registers = NEW_ARRAY(arena, Tensor, ready->value_count + EXTRA_REGISTERS);
    for (int i = 0; i < ready->graph->inputs.count; i++)
        registers[ready->graph->inputs.items[i]->id] = (Tensor){ready->graph->inputs.items[i]->type, inputs[i]};
    Segment segment;
    const SegmentStart start = {schedule_create(arena, ready, NULL), ready->graph, ready->graph->first, registers,
                                .shapes = *shapes};
    TRY(lower_segment(arena, &start, &segment, err));
    if (segment.stop)
        return add_node_context(err, fail(err, KILN_UNSUPPORTED, "data decides its shapes"), segment.stop);
    return KILN_OK;
}

static const Shape *shape_before(const ExtentFitting *fitting, const Value *value)
{
    return value && value->id < fitting->before_count ? fitting->before[value->id] : NULL;
}

/* Bit i is set if axis i has another extent now. */
static uint32_t changed_axes(const ExtentFitting *fitting, const Value *value)
{
    const Shape *before = shape_before(fitting, value), *after = before ? fitting->after[value->id] : NULL;
    if (!after)
        return 0;
    uint32_t axes = 0;
    for (int axis = 0; axis < before->rank; axis++)
        axes |= (uint32_t)(before->dims[axis] != after->dims[axis]) << axis;
    return axes;
}

static Value *add_ints(const ExtentFitting *fitting, const Node *node, Shape items)
{
    const Tensor list =
        tensor_convert(fitting->model->arena, &(Tensor){KILN_I64, SHAPE(items.rank), items.dims}, KILN_I64);
    return graph_add_initializer(fitting->model, fitting->model->graph,
                                 arena_format(fitting->model->arena, "%s/extents", node->name), &list);
}

static Value *add_before(const ExtentFitting *fitting, Node *node, const char *op_type, Value *a, Value *b)
{
    Model *model = fitting->model;
    return graph_add_operation(model, model->graph, node, op_type,
                               arena_format(model->arena, "%s/%s", node->name, op_type), (Value *[]){a, b}, 2);
}

/* `fixed`, but with one extent taken from the shape of `like`. */
static Value *extents_following(const ExtentFitting *fitting, Node *node, Shape fixed, Value *like, int axis)
{
    Shape chooser = {fixed.rank};
    chooser.dims[axis] = 1;
    fixed.dims[axis] = 0;
    Value *chosen = add_before(fitting, node, "Mul", add_before(fitting, node, "Shape", like, NULL),
                               add_ints(fitting, node, chooser));
    return add_before(fitting, node, "Add", chosen, add_ints(fitting, node, fixed));
}

/* The freed extent goes to the axis of the result that begins where it does, or else that holds it. */
static bool mend_reshape(const ExtentFitting *fitting, Node *node, int axis)
{
    Shape result = *shape_before(fitting, node_output(node, 0));
    const int64_t outside = shape_span(shape_before(fitting, node_input(node, 0)), 0, axis);
    int holder = (int)result.rank - 1;
    for (int at = holder; at >= 0; at--)
        if (shape_span(&result, 0, at + 1) > outside ||
            (shape_span(&result, 0, at) == outside && result.dims[at] == fitting->old_extent))
            holder = at;
    if (holder < 0 || result.dims[holder] % fitting->old_extent)
        return false;
    result.dims[holder] = -1;
    node->inputs.items[1] = add_ints(fitting, node, result);
    return true;
}

/* A piece such as a class token was expanded to the batch of 1, and folded. */
static void mend_concat(const ExtentFitting *fitting, Node *node, Value *changed, int axis)
{
    for (int i = 0; i < node->inputs.count; i++) {
        const Shape *piece = shape_before(fitting, node->inputs.items[i]);
        if (piece && piece->dims[axis] == 1 && !changed_axes(fitting, node->inputs.items[i]))
            node->inputs.items[i] = add_before(fitting, node, "Expand", node->inputs.items[i],
                                               extents_following(fitting, node, *piece, changed, axis));
    }
}

static bool follows_shapes(const Value *value, int depth)
{
    const Node *producer = value ? value->producer : NULL;
    if (node_is_any(producer, " Shape Size "))
        return true;
    if (!producer || !depth)
        return false;
    for (int i = 0; i < producer->inputs.count; i++)
        if (follows_shapes(producer->inputs.items[i], depth - 1))
            return true;
    return false;
}

static Value *first_changed_input(const ExtentFitting *fitting, const Node *node)
{
    for (int i = 0; i < node->inputs.count; i++)
        if (changed_axes(fitting, node->inputs.items[i]))
            return node->inputs.items[i];
    return NULL;
}

/* Mends one node, if it needs that. A changed input makes all later shapes stale. */
static Status mend(ExtentFitting *fitting, Node *node, bool *has_changed, Error *err)
{
    Value *x = node_is(node, "Concat") ? first_changed_input(fitting, node) : node_input(node, 0);
    const uint32_t axes = changed_axes(fitting, x);
    const Value *result = node_output(node, 0);
    if (!axes || !shape_before(fitting, result) || table_get_name(&fitting->mended, node->name))
        return KILN_OK;
    table_set_name(fitting->model->arena, &fitting->mended, node->name, node);
    const int axis = __builtin_ctz(axes), count = fitting->model->value_count;
    const bool is_one_axis = axes == 1U << axis, was_lowered = fitting->after[result->id];
    bool is_stuck = false;
    if (node_is(node, "Reshape") && !follows_shapes(node_input(node, 1), 6))
        is_stuck = is_one_axis ? !mend_reshape(fitting, node, axis) : !was_lowered || !changed_axes(fitting, result);
    else if (node_is(node, "Concat") && !was_lowered && is_one_axis)
        mend_concat(fitting, node, x, axis);
    else if (node_is(node, "Resize") && axes == 1 && was_lowered && !changed_axes(fitting, result) &&
             node_input(node, 3))
        node->inputs.items[3] = extents_following(fitting, node, *shape_before(fitting, result), x, 0);
    else if (node_is_any(node, " Resize Slice ") && was_lowered)
        is_stuck = !changed_axes(fitting, result);
    *has_changed = fitting->model->value_count > count;
    if (is_stuck)
        return add_node_context(err, fail(err, KILN_UNSUPPORTED, "it has the old extent written into it"), node);
    return KILN_OK;
}

static Status mend_next(ExtentFitting *fitting, bool *has_changed, Error *err)
{
    for (Node *node = fitting->model->graph->first; node; node = node->next) {
        TRY(mend(fitting, node, has_changed, err));
        if (*has_changed)
            break;
    }
    return KILN_OK;
}

static Status mend_all(Arena *scratch, ExtentFitting *fitting, const Shape *probe, Error *err)
{
    bool has_changed = true;
    while (has_changed) {
        Arena *attempt = arena_create(scratch);
        Error cause;
        const Status status = find_shapes(attempt, fitting->model, probe, &fitting->after, &cause);
        has_changed = false;
        if (fitting->after)
            TRY(mend_next(fitting, &has_changed, err));
        if (!has_changed && status != KILN_OK)
            return fail(err, status, "%s", cause.message);
        if (has_changed)
            arena_destroy(attempt);
    }
    return KILN_OK;
}

static void free_declared_extents(const ExtentFitting *fitting, const Values *values)
{
    for (int i = 0; i < values->count; i++) {
        Value *value = values->items[i];
        if (!value)
            continue;
        for (int axis = 0; axis < value->declared.shape.rank; axis++)
            if (changed_axes(fitting, value) >> axis & 1)
                value->declared.shape.dims[axis] = -1;
    }
}

static Status fit(Arena *scratch, Model *model, const ShapeRange *range, Error *err)
{
    const Values *inputs = &model->graph->inputs;
    Shape *own = arena_copy(scratch, range->opt, inputs->count * sizeof *own),
          *probe = arena_copy(scratch, own, inputs->count * sizeof *own);
    ExtentFitting fitting = {model, .before_count = model->value_count};
    for (int i = 0; i < inputs->count; i++) {
        DeclaredShape *declared = &inputs->items[i]->declared;
        for (int axis = 0; axis < declared->shape.rank; axis++) {
            const int64_t fixed = declared->shape.dims[axis], min = range->min[i].dims[axis],
                          max = range->max[i].dims[axis];
            if (fixed <= 0 || (min == fixed && max == fixed))
                continue;
            own[i].dims[axis] = fitting.old_extent = fixed;
            probe[i].dims[axis] = max == fixed ? min : max;
            declared->shape.dims[axis] = -1;
        }
    }
    if (!fitting.old_extent)
        return KILN_OK;
    TRY(find_shapes(scratch, model, own, &fitting.before, err));
    TRY(mend_all(scratch, &fitting, probe, err));
    for (const Node *node = model->graph->first; node; node = node->next)
        free_declared_extents(&fitting, &node->outputs);
    model_remove_dead(model);
    return ops_infer_types(model, err);
}

Status model_fit_shapes(Model *model, const ShapeRange *range, Error *err)
{
    Arena *scratch = arena_create(model->arena);
    const Status status = fit(scratch, model, range, err);
    arena_destroy(scratch);
    return add_context(err, status, "%s has fixed shapes that cannot be changed; export it with dynamic axes",
                       model->path);
}
