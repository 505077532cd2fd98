#include "jobs/frames.h"

#include "graph/rewrite.h"
#include "onnx/onnx.h"
#include "ops/ops.h"

static const int64_t TO_PLANES[] = {0, 3, 1, 2}, TO_PIXELS[] = {0, 2, 3, 1};

static Value *add_step(Model *model, Node *before, const char *op_type, Value *x, const Tensor *constant)
{
    const char *name = arena_format(model->arena, "frames/%s", op_type);
    Value *operand = constant ? graph_add_initializer(model, model->graph, name, constant) : NULL;
    return graph_add_operation(model, model->graph, before, op_type, name, (Value *[]){x, operand}, 2);
}

static Value *add_arithmetic(Model *model, Value *frames, const PhotoOptions *photo, int64_t channels)
{
    static const int64_t reversed[] = {2, 1, 0};
    Node *first = model->graph->first;
    Tensor factors = tensor_create(model->arena, KILN_F32, &SHAPE(channels)),
           terms = tensor_create(model->arena, KILN_F32, &SHAPE(channels));
    for (int i = 0; i < channels; i++) {
        tensor_set(&factors, i, (double)photo->scale / photo->std[i]);
        tensor_set(&terms, i, (double)photo->mean[i] / photo->std[i]);
    }
    Value *x = frames;
    if (photo->bgr && channels == 3) {
        x = add_step(model, first, "Gather", x, &(Tensor){KILN_I64, SHAPE(3), (void *)reversed});
        node_set_int(model, x->producer, "axis", 3);
    }
    x = add_step(model, first, "Cast", x, NULL);
    node_set_int(model, x->producer, "to", KILN_F32);
    return add_step(model, first, "Sub", add_step(model, first, "Mul", x, &factors), &terms);
}

static Shape as_pixels(Shape planes)
{
    return SHAPE(planes.dims[0], planes.dims[2], planes.dims[3], planes.dims[1]);
}

static void convert_input(Model *model, const UseIndex *uses, Value *input, const PhotoOptions *photo, bool has_planes)
{
    const DeclaredShape declared = input->declared;
    Node *first = model->graph->first;
    Value *x = add_arithmetic(model, input, photo, declared.shape.dims[has_planes ? 1 : 3]);
    if (has_planes) {
        x = add_step(model, first, "Transpose", x, NULL);
        node_set_attribute(model, x->producer, (Attribute){"perm", ATTRIBUTE_INTS, 4, .ints = TO_PLANES});
        input->declared.shape = as_pixels(declared.shape);
        for (int axis = 0; axis < 4; axis++)
            input->declared.symbols[axis] = declared.symbols[TO_PIXELS[axis]];
    }
    if (input->type != KILN_F32) {
        x = add_step(model, first, "Cast", x, NULL);
        node_set_int(model, x->producer, "to", input->type);
    }
    value_replace_uses(uses, input, x);
    input->type = KILN_U8;
}

Status take_frames(Model *model, const PhotoOptions *photo, ShapeRange *range, Error *err)
{
    enum { BROADCASTING_OPSET = 7 };
    TRY(onnx_upgrade(model, BROADCASTING_OPSET, err));
    const Values *inputs = &model->graph->inputs;
    const UseIndex uses = model_find_uses(model->arena, model);
    Shape *shapes[] = {(Shape *)range->min, (Shape *)range->opt, (Shape *)range->max};
    int images = 0;
    for (int i = 0; i < inputs->count; i++) {
        Value *input = inputs->items[i];
        const Shape *shape = &input->declared.shape;
        const bool has_planes = shape->dims[1] == 1 || shape->dims[1] == 3;
        if (!dtype_is_float(input->type) || shape->rank != 4 || values_contain(&model->graph->outputs, input) ||
            (!has_planes && shape->dims[3] != 1 && shape->dims[3] != 3))
            continue;
        convert_input(model, &uses, input, photo, has_planes);
        if (has_planes)
            for (int which = 0; which < COUNT_OF(shapes); which++)
                shapes[which][i] = as_pixels(shapes[which][i]);
        images++;
    }
    if (!images)
        return fail(err, KILN_BAD_USAGE, "--frames needs a float input of rank 4 with 1 or 3 channels, which %s lacks",
                    model->path);
    return ops_infer_types(model, err);
}

bool takes_bytes(const Model *model)
{
    const Values *inputs = &model->graph->inputs;
    for (int i = 0; i < inputs->count; i++)
        if (inputs->items[i]->declared.shape.rank == 4 && inputs->items[i]->type != KILN_U8)
            return false;
    return true;
}
