#include "jobs/state.h"

#include "graph/state.h"

static Status recall_pair(Model *model, const json_t *recorded, Error *err)
{
    const char *input, *output;
    int axis = -1;
    json_int_t capacity = 0;
    if (json_unpack((json_t *)recorded, "{ss ss s?i s?I}", "input", &input, "output", &output, "axis", &axis,
                    "capacity", &capacity))
        return fail(err, KILN_BAD_MODEL, "it is damaged");
    TRY(model_add_state(model, input, output, err));
    const Values *inputs = &model->graph->inputs;
    const DeclaredShape *declared = &inputs->items[values_find(inputs, input)]->declared;
    const int64_t rank = declared->has_rank ? declared->shape.rank : MAX_MODEL_RANK;
    if (axis < -1 || axis >= rank || capacity < 0 || (capacity && axis < 0) || !shape_is_valid(&SHAPE(capacity)))
        return fail(err, KILN_BAD_MODEL, "it is damaged");
    StatePair *pair = &model->states.items[model->states.count - 1];
    pair->axis = axis;
    pair->capacity = capacity;
    return KILN_OK;
}

Status choose_state(Model *model, const Names *patterns, const json_t *record, Error *err)
{
    for (int i = 0; i < patterns->count; i++)
        TRY(add_context(err, model_add_states(model, patterns->items[i], err), "--state %s", patterns->items[i]));
    const json_t *recorded = patterns->count ? NULL : json_object_get(record, "state");
    for (size_t i = 0; i < json_array_size(recorded); i++)
        TRY(add_context(err, recall_pair(model, json_array_get(recorded, i), err), "the state of %s", model->path));
    return KILN_OK;
}

void bound_state(StatePair *pair, const Shape *smallest, const Shape *largest)
{
    for (int axis = 0; axis < smallest->rank; axis++)
        if (pair->axis < 0 && !smallest->dims[axis])
            pair->axis = axis;
    if (pair->axis >= 0 && pair->axis < largest->rank)
        pair->capacity = largest->dims[pair->axis];
}

json_t *describe_state(const Model *model)
{
    json_t *list = model->states.count ? json_array() : NULL;
    for (const StatePair *pair = model->states.items; pair < model->states.items + model->states.count; pair++)
        json_array_append_new(list, json_pack("{so so so* so*}", "input", json_name(pair->input), "output",
                                              json_name(pair->output), "axis",
                                              pair->axis < 0 ? NULL : json_integer(pair->axis), "capacity",
                                              pair->capacity ? json_integer(pair->capacity) : NULL));
    return list;
}
