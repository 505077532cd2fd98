#include "data/streams.h"

#include <stdlib.h>
#include <string.h>

#include "graph/state.h"

static bool is_state(const Model *model, int input)
{
    return state_with_input(model, model->graph->inputs.items[input]->name) >= 0;
}

/* The model as its data sees it: the state is among the optional inputs. */
static const Model *as_fed(Arena *arena, const Model *model)
{
    Model *view = arena_copy(arena, model, sizeof *model);
    Graph *graph = view->graph = arena_copy(arena, model->graph, sizeof *graph);
    graph->inputs = graph->optional_inputs = (Values){0};
    for (int i = 0; i < model->graph->inputs.count; i++) {
        Values *ports = is_state(model, i) ? &graph->optional_inputs : &graph->inputs;
        PUSH(arena, *ports, model->graph->inputs.items[i]);
    }
    for (int i = 0; i < model->graph->optional_inputs.count; i++)
        PUSH(arena, graph->optional_inputs, model->graph->optional_inputs.items[i]);
    return view;
}

/* Of an array with an item for each input, those that are not state. Null gives null. */
static const void *without_state(Arena *arena, const Model *model, const void *items, size_t size)
{
    if (!items)
        return NULL;
    char *kept = arena_alloc(arena, model->graph->inputs.count, size), *next = kept;
    for (int i = 0; i < model->graph->inputs.count; i++)
        if (!is_state(model, i))
            next = mempcpy(next, (const char *)items + i * size, size);
    return kept;
}

typedef struct Entry {
    const char *path, *stem;
} Entry;

static int compare_as_numbered(const void *a, const void *b)
{
    return strverscmp(((const Entry *)a)->stem, ((const Entry *)b)->stem);
}

/* Step 2 comes before step 10. A list that the user has put in another order stays in it. */
static void sort_steps(Arena *arena, Folder *folder)
{
    const int count = folder->paths.count;
    Entry *entries = NEW_ARRAY(arena, Entry, count);
    bool is_alphabetical = true, are_paths_alphabetical = true;
    for (int i = 0; i < count; i++) {
        entries[i] = (Entry){folder->paths.items[i], folder->stems.items[i]};
        is_alphabetical &= !i || strcmp(entries[i - 1].stem, entries[i].stem) < 0;
        are_paths_alphabetical &= !i || strcmp(entries[i - 1].path, entries[i].path) < 0;
    }
    if (!is_alphabetical && !are_paths_alphabetical)
        return;
    qsort(entries, count, sizeof *entries, compare_as_numbered);
    for (int i = 0; i < count; i++) {
        folder->paths.items[i] = entries[i].path;
        folder->stems.items[i] = entries[i].stem;
    }
}

Status stream_open(Arena *arena, const Model *model, const char *path, const PhotoOptions *photo, const Shape *shapes,
                   BatchSource *files, Error *err)
{
    const Model *view = as_fed(arena, model);
    TRY(inputs_list(arena, view, path, photo, files, err));
    if (!files->saved)
        for (int i = 0; i < files->folders.count; i++)
            sort_steps(arena, &files->folders.items[i]);
    return inputs_form_batches(arena, view, photo, without_state(arena, model, shapes, sizeof *shapes), files, err);
}

/* A file that stacks steps may have one state for them all, which is the first one's. */
static bool is_for_earlier_step(const Batch *batch, const NamedTensor *given)
{
    const Tensor *whole = named_tensor_find(&batch->tensors, given->name);
    return batch->piece.index > 0 && shape_count(&whole->shape) == shape_count(&given->tensor.shape);
}

Status stream_match(Arena *arena, const Model *model, const BatchSource *files, const Shape *shapes, Batch *batch,
                    Tensor *inputs, NamedTensors *optional, Error *err)
{
    const Model *view = as_fed(arena, model);
    BatchSource fed = *files;
    fed.stand_ins = without_state(arena, model, files->stand_ins, sizeof(Tensor));
    fed.smallest = without_state(arena, model, files->smallest, sizeof(Shape));
    fed.largest = without_state(arena, model, files->largest, sizeof(Shape));
    Tensor *next = NEW_ARRAY(arena, Tensor, view->graph->inputs.count);
    TRY(inputs_match(arena, view, &fed, without_state(arena, model, shapes, sizeof *shapes), batch, next, err));
    for (int i = 0; i < model->graph->inputs.count; i++)
        inputs[i] = is_state(model, i) ? (Tensor){0} : *next++;
    NamedTensors others = {0};
    TRY(inputs_match_optional(arena, view, &fed, batch, &others, err));
    for (const NamedTensor *given = others.items; given < others.items + others.count; given++) {
        const int input = values_find(&model->graph->inputs, given->name);
        if (input < 0)
            PUSH(arena, *optional, *given);
        else if (!is_for_earlier_step(batch, given))
            inputs[input] = given->tensor;
    }
    return KILN_OK;
}
