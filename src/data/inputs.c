#include "data/inputs.h"

#include <string.h>

/* An input of bytes takes the pixels as they are. */
static Status fit_photos(const Model *model, const PhotoOptions *options, const Shape *shapes, Folder *folder,
                         int64_t *batch, Error *err)
{
    const Values *inputs = &model->graph->inputs;
    const int index = inputs->count == 1 ? 0 : values_find(inputs, folder->name);
    const DeclaredShape *declared = index < 0 ? NULL : &inputs->items[index]->declared;
    if (!declared || (declared->has_rank && declared->shape.rank != 4))
        return fail(err, KILN_BAD_DATA,
                    "photos suit an input of rank 4; give %s a folder for each input, named after it, or .npz files",
                    model->path);
    const int64_t *dims = declared->shape.dims;
    PhotoOptions *photo = &folder->photo;
    *photo = *options;
    if (inputs->items[index]->type == KILN_U8)
        *photo = (PhotoOptions){photo->height, photo->width,     .fit = photo->fit,        .bgr = photo->bgr,
                                .scale = 1,    .std = {1, 1, 1}, .padding = photo->padding};
    photo->channels_last = dims[1] != 1 && dims[1] != 3 && (dims[3] == 1 || dims[3] == 3);
    photo->channels = dims[photo->channels_last ? 3 : 1] == 1 ? 1 : 3;
    const int64_t *size = dims + 2 - photo->channels_last;
    if (min_i64(size[0], size[1]) <= 0 && !photo->height && shapes && shapes[index].rank == 4)
        size = shapes[index].dims + 2 - photo->channels_last;
    if (min_i64(size[0], size[1]) > 0 && max_i64(size[0], size[1]) <= INT16_MAX) {
        photo->height = (int)size[0];
        photo->width = (int)size[1];
    }
    *batch = min_i64(*batch, photo->height ? dims[0] : 1);
    return KILN_OK;
}

Status inputs_open(Arena *arena, const Model *model, const char *path, const PhotoOptions *photo, const Shape *shapes,
                   BatchSource *files, Error *err)
{
    const Names inputs = value_names(arena, &model->graph->inputs);
    TRY(batches_open(arena, path, &inputs, model->bounds.unpacked_bytes, files, err));
    int64_t batch = INT64_MAX;
    for (Folder *folder = files->folders.items; folder < files->folders.items + files->folders.count; folder++) {
        if (folder->has_photos)
            TRY(fit_photos(model, photo, shapes, folder, &batch, err));
        else
            batch = 1;
    }
    if (batch > 1 && batch <= files->file_count) {
        files->photos_per_batch = (int)batch;
        files->file_count -= files->file_count % files->photos_per_batch;
    }
    return KILN_OK;
}

/* What to do about data of the wrong shape. */
static const char *remedy_for(const DeclaredShape *declared, Shape shape)
{
    const int64_t *dims = shape.dims + max_i64(shape.rank - 3, 0), batch = shape.rank == 4 ? shape.dims[0] : 1;
    const bool is_image = shape.rank == 3 || shape.rank == 4;
    if (is_image && declared_shape_accepts(declared, &SHAPE(batch, dims[2], dims[0], dims[1])))
        return "its channels seem to be last: move them before the rows, as numpy.moveaxis(x, -1, -3) does";
    if (is_image && declared_shape_accepts(declared, &SHAPE(batch, dims[1], dims[2], dims[0])))
        return "the model's channels are last: move them there, as numpy.moveaxis(x, -3, -1) does";
    return "reshape the data, or override the model with --shapes";
}

static Status find_input(Arena *arena, const Batch *batch, const Values *ports, int index, Tensor *input, Error *err)
{
    const Value *port = ports->items[index];
    const Tensor *found = named_tensor_find(&batch->tensors, port->name);
    if (!found && ports->count == 1 && batch->tensors.count == 1 &&
        (!*batch->tensors.items[0].name || !strcmp(batch->tensors.items[0].name, "arr_0")))
        found = &batch->tensors.items[0].tensor;
    if (!found) {
        Text names = text_create(arena);
        for (int i = 0; i < batch->tensors.count; i++)
            text_format(&names, "%s\"%s\"", i ? ", " : "", batch->tensors.items[i].name);
        return fail(err, KILN_BAD_DATA,
                    "it has no array for the input \"%s\" (it has %s); give an .npz file keyed by input name",
                    port->name, names.length > 2 ? names.chars : "no named arrays");
    }
    *input = *found;
    if (port->declared.has_rank && port->declared.shape.rank == input->shape.rank + 1 &&
        port->declared.shape.dims[0] <= 1) {
        memmove(input->shape.dims + 1, input->shape.dims, input->shape.rank++ * sizeof(int64_t));
        input->shape.dims[0] = 1;
    }
    if (!declared_shape_accepts(&port->declared, &input->shape))
        return fail(err, KILN_BAD_DATA, "input \"%s\" has the shape %s, but the model takes %s; %s", port->name,
                    shape_text(&found->shape).chars, declared_shape_text(&port->declared).chars,
                    remedy_for(&port->declared, found->shape));
    return add_context(err, array_adopt_type(arena, input, port->type, err), "input \"%s\"", port->name);
}

static Status adopt_raw_inputs(const Values *ports, const Shape *shapes, const NamedTensors *tensors, Error *err)
{
    for (NamedTensor *raw = tensors->items; raw < tensors->items + tensors->count; raw++) {
        const int i = raw->is_raw ? values_find(ports, raw->name) : -1;
        if (i < 0 || (shapes && !array_adopt_raw(raw, ports->items[i]->type, &shapes[i], err)))
            continue;
        TRY(add_context(err, array_adopt_raw(raw, ports->items[i]->type, &ports->items[i]->declared.shape, err),
                        "input \"%s\"", raw->name));
    }
    return KILN_OK;
}

Status inputs_match(Arena *arena, const Model *model, const BatchSource *files, const Shape *shapes, const Batch *batch,
                    Tensor *inputs, Error *err)
{
    (void)files;
    const Values *ports = &model->graph->inputs;
    TRY(adopt_raw_inputs(ports, shapes, &batch->tensors, err));
    for (int i = 0; i < ports->count; i++)
        TRY(add_context(err, find_input(arena, batch, ports, i, &inputs[i], err), "%s", batch->path));
    return KILN_OK;
}
