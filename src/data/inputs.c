#include "data/inputs.h"

#include <string.h>

#include "data/stacks.h"
#include "graph/defaults.h"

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
    if (inputs->items[index]->type == KILN_U8) {
        photo->scaling = SCALING_OF_STORED;
        photo->scale = 1;
        for (int channel = 0; channel < 3; channel++) {
            photo->mean[channel] = 0;
            photo->std[channel] = 1;
        }
    }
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

static Preference preference_of(const Values *inputs, const PhotoOptions *photo)
{
    for (int i = 0; i < inputs->count; i++) {
        const Value *input = inputs->items[i];
        if (!input->declared.has_rank || input->declared.shape.rank == 4)
            return photo->scaling || input->type == KILN_U8 ? PHOTOS_IF_AS_MANY : ARRAYS_IF_AS_MANY;
    }
    return ARRAYS_IF_ANY;
}

Status inputs_list(Arena *arena, const Model *model, const char *path, const PhotoOptions *photo, BatchSource *files,
                   Error *err)
{
    const Values *inputs = &model->graph->inputs;
    Names names = value_names(arena, inputs);
    for (int i = 0; i < model->graph->optional_inputs.count; i++)
        PUSH(arena, names, model->graph->optional_inputs.items[i]->name);
    for (int i = 0; i < model->frozen_inputs.count; i++) /* to be refused, not ignored */
        PUSH(arena, names, model->frozen_inputs.items[i]);
    return batches_open_preferring(arena, path, &names, model->bounds.unpacked_bytes, preference_of(inputs, photo),
                                   files, err);
}

Status inputs_open(Arena *arena, const Model *model, const char *path, const PhotoOptions *photo, const Shape *shapes,
                   BatchSource *files, Error *err)
{
    TRY(inputs_list(arena, model, path, photo, files, err));
    return inputs_form_batches(arena, model, photo, shapes, files, err);
}

Status inputs_form_batches(Arena *arena, const Model *model, const PhotoOptions *photo, const Shape *shapes,
                           BatchSource *files, Error *err)
{
    int64_t batch = INT64_MAX;
    for (Folder *folder = files->folders.items; folder < files->folders.items + files->folders.count; folder++) {
        if (folder->has_photos)
            TRY(fit_photos(model, photo, shapes, folder, &batch, err));
        else
            batch = 1;
    }
    if (batch > 1)
        files->photos_per_batch = (int)min_i64(batch, files->file_count);
    else
        split_stacks(arena, &model->graph->inputs, files);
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

static Status lacks_input(Arena *arena, const Batch *batch, const Value *port, Error *err)
{
    Text names = text_create(arena);
    for (int i = 0; i < batch->tensors.count; i++)
        text_format(&names, "%s\"%s\"", i ? ", " : "", batch->tensors.items[i].name);
    return fail(err, KILN_BAD_DATA,
                "it has no array for the input \"%s\" (it has %s); give an .npz file of numbers, keyed by input name",
                port->name, names.length > 2 ? names.chars : "no named arrays");
}

/* Leaves `input` as it is unless rows are all that it lacks, and it has as many as the inputs before it. */
static void fill_up(Arena *arena, const DeclaredShape *declared, Tensor *input, Filling *filling)
{
    const int64_t own = input->shape.dims[0], all = declared->shape.dims[0];
    if (!input->shape.rank || own < 1 || own >= all)
        return;
    Shape full = input->shape;
    full.dims[0] = all;
    const bool agrees = !filling->all_rows || (filling->own_rows == own && filling->all_rows == all);
    if (!agrees || !declared_shape_accepts(declared, &full) || !shape_is_valid(&full))
        return;
    *input = array_repeat_rows(arena, input, all);
    *filling = (Filling){own, all};
}

/* One array that is too small is no short last batch, but the wrong array. */
static bool may_be_short(const BatchSource *files, const Batch *batch)
{
    const Folder *first = files->folders.items;
    return first->has_photos || first->paths.count > 1 || batch->piece.count > 1;
}

static Status find_input(Arena *arena, const BatchSource *files, Batch *batch, const Values *ports, int index,
                         Tensor *input, Error *err)
{
    const Value *port = ports->items[index];
    const Tensor *found = array_for_input(&batch->tensors, ports, index);
    if (!found && files->stand_ins)
        found = &files->stand_ins[index];
    if (!found)
        return lacks_input(arena, batch, port, err);
    *input = *found;
    if (batch->piece.rows)
        TRY(add_context(err, cut_piece(arena, &port->declared, &batch->piece, input, err), "input \"%s\"", port->name));
    input->shape = with_batch_axis(&port->declared, input->shape);
    if (may_be_short(files, batch))
        fill_up(arena, &port->declared, input, &batch->filling);
    if (!declared_shape_accepts(&port->declared, &input->shape))
        return fail(err, KILN_BAD_DATA, "input \"%s\" has the shape %s, but the model takes %s; %s", port->name,
                    shape_text(&found->shape).chars, declared_shape_text(&port->declared).chars,
                    remedy_for(&port->declared, found->shape));
    return add_context(err, array_adopt_type(arena, input, port->type, err), "input \"%s\"", port->name);
}

static bool is_between(const Shape *shape, const Shape *smallest, const Shape *largest)
{
    for (int axis = 0; axis < shape->rank; axis++)
        if (shape->dims[axis] < smallest->dims[axis] || shape->dims[axis] > largest->dims[axis])
            return false;
    return true;
}

/* Where the usual shape does not fit, the file's size may settle one open extent, within the bounds. */
static Status adopt_raw_input(const BatchSource *files, const Value *port, int index, const Shape *shapes,
                              NamedTensor *raw, Error *err)
{
    if (!files->smallest || files->smallest[index].rank < 0)
        return array_adopt_raw(raw, port->type, &port->declared.shape, err);
    const Shape *smallest = &files->smallest[index], *largest = &files->largest[index];
    const Shape *usual = shapes && is_between(&shapes[index], smallest, largest) ? &shapes[index] : smallest;
    if (array_adopt_raw(raw, port->type, usual, err) == KILN_OK)
        return KILN_OK;
    const bool fits = array_adopt_raw(raw, port->type, &port->declared.shape, &(Error){0}) == KILN_OK &&
                      is_between(&raw->tensor.shape, smallest, largest);
    return fits ? KILN_OK : KILN_BAD_DATA;
}

Status inputs_match(Arena *arena, const Model *model, const BatchSource *files, const Shape *shapes, Batch *batch,
                    Tensor *inputs, Error *err)
{
    const Values *ports = &model->graph->inputs;
    for (NamedTensor *raw = batch->tensors.items; raw < batch->tensors.items + batch->tensors.count; raw++) {
        const int i = raw->is_raw ? values_find(ports, raw->name) : -1;
        if (i >= 0)
            TRY(add_context(err, adopt_raw_input(files, ports->items[i], i, shapes, raw, err), "input \"%s\"",
                            raw->name));
    }
    for (int i = 0; i < ports->count; i++)
        TRY(add_context(err, find_input(arena, files, batch, ports, i, &inputs[i], err), "%s", batch->path));
    return KILN_OK;
}

Status inputs_match_optional(Arena *arena, const Model *model, const BatchSource *files, Batch *batch,
                             NamedTensors *given, Error *err)
{
    const Values *ports = &model->graph->optional_inputs;
    for (NamedTensor *array = batch->tensors.items; array < batch->tensors.items + batch->tensors.count; array++) {
        const int i = values_find(ports, array->name);
        if (i < 0) {
            TRY(add_context(err, refuse_frozen_input(model, array->name, err), "%s", batch->path));
            continue;
        }
        const Value *port = ports->items[i];
        if (array->is_raw)
            TRY(add_context(err, array_adopt_raw(array, port->type, &port->declared.shape, err), "input \"%s\"",
                            port->name));
        Tensor input;
        TRY(add_context(err, find_input(arena, files, batch, ports, i, &input, err), "%s", batch->path));
        PUSH(arena, *given, (NamedTensor){port->name, input});
    }
    return KILN_OK;
}
