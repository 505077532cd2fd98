#include "precision/weights/blocks.h"

#include <math.h>

#include "graph/rewrite.h"
#include "precision/floats/fp32_rules.h"
#include "precision/reach.h"
#include "precision/weights/rounding.h"

/* ---- Which weights ---- */

static const Tensor *weight_of(const Site *site)
{
    return site_value(site, site->node)->constant;
}

static int64_t depth_of(const Site *site)
{
    return weight_of(site)->shape.dims[!site->channel_axis];
}

typedef struct Ties {
    Arena *arena;
    UseIndex uses;
    Table layers;
} Ties;

/* A language model's head often reads its table of embeddings, transposed. */
static Status note_tied_layer(void *state, Graph *graph, Node *node, Error *err)
{
    (void)graph, (void)err;
    Ties *ties = state;
    const Value *weight = node_has(node, OP_LAYER) ? node_input(node, 1) : NULL;
    if (!weight)
        return KILN_OK;
    while (node_is_any(weight->producer, " Cast Identity Transpose "))
        weight = node_input(weight->producer, 0);
    const Uses uses = value_uses(&ties->uses, weight);
    for (int i = 0; i < uses.count; i++)
        if (node_is(uses.items[i].node, "Gather"))
            table_set_name(ties->arena, &ties->layers, node->name, ties);
    return KILN_OK;
}

static bool is_all_finite(Arena *arena, const Tensor *weight)
{
    Arena *scratch = arena_create(arena);
    const float *values = tensor_convert(scratch, weight, KILN_F32).data;
    bool is_finite = true;
    for (int64_t i = 0, count = shape_count(&weight->shape); i < count; i++)
        is_finite &= isfinite(values[i]) != 0;
    arena_destroy(scratch);
    return is_finite;
}

/* Null if nothing stands in the way. */
static const char *obstacle_to(const Site *site, const WeightOptions *how, const Ties *ties)
{
    if (node_has(site->node, OP_CONVOLVES))
        return "--weights is for linear layers";
    if (table_get_name(how->pinned, site->layer))
        return PINNED;
    if (recipe_is_default(how->recipe) && table_get_name(&ties->layers, site->layer))
        return "its weights are also a table of embeddings, so codes would only add to the file";
    if (!is_all_finite(ties->arena, weight_of(site)))
        return "its weights are not finite";
    return NULL;
}

Status find_weight_sites(Arena *arena, const Model *model, const WeightOptions *how, const EngineOptions *options,
                         Sites *sites, Error *err)
{
    Ties ties = {arena, model_find_uses(arena, model)};
    TRY(graph_visit(model->graph, note_tied_layer, &ties, err));
    /* In a copy, since it folds transpositions, which would store tied weights twice. */
    TRY(find_sites(model_clone(arena, model), how->codes, options, sites, err));
    for (int i = 0; i < sites->count; i++)
        sites->items[i].drawback = NULL; /* those are about 8-bit arithmetic */
    TRY(recipe_apply(how->recipe, sites, err));
    bool has_any = false;
    for (Site *site = sites->items; site < sites->items + sites->count; site++) {
        if (!site->is_enabled)
            continue;
        if (site->channel_axis < 0)
            return fail(err, KILN_BAD_USAGE, "the recipe enables %s, and --weights quantizes weights alone",
                        site->name);
        site->drawback = obstacle_to(site, how, &ties);
        site->is_enabled = !site->drawback;
        has_any |= site->is_enabled;
        if (site->is_enabled && !site->block_size && !(site->has_axis && site->axis == site->channel_axis))
            return fail(err, KILN_BAD_USAGE, "the recipe must give %s \"block_sizes\", or the axis 0", site->name);
    }
    if (!has_any)
        return fail(err, KILN_BAD_USAGE, "--weights finds no linear layer with float weights to quantize in %s",
                    model->path);
    return KILN_OK;
}

/* ---- Their codes ---- */

/* A weight as it is stored, with its inputs along `axis`. */
typedef struct StoredWeight {
    const Site *site;
    Tensor codes, scales;
    int axis;
} StoredWeight;

/* Weights that meet the same inputs, as those of Q, K and V do. Or one weight and all the inputs that it meets. */
typedef struct Study {
    int64_t depth;
    VEC(const Site *) readers; /* whose inputs are the examples */
    VEC(StoredWeight *) weights;
    Covariance covariance;
} Study;

typedef VEC(Study *) Studies;

static Studies plan_studies(Arena *arena, const Sites *sites, Table *by_layer)
{
    Table by_weight = {0}, by_input = {0};
    Studies own = {0}, merged = {0};
    for (const Site *site = sites->items; site < sites->items + sites->count; site++) {
        if (!site->is_enabled)
            continue;
        const int64_t key[] = {site_value(site, site->node)->id, site->channel_axis, site->block_size};
        Study *study = table_get(&by_weight, key, sizeof key);
        if (!study) {
            study = arena_copy(arena, &(Study){depth_of(site)}, sizeof(Study));
            StoredWeight *weight =
                arena_copy(arena, &(StoredWeight){site, .axis = !site->channel_axis}, sizeof *weight);
            PUSH(arena, study->weights, weight);
            table_set(arena, &by_weight, key, sizeof key, study);
            PUSH(arena, own, study);
        }
        if (!node_int(site->node, "transA", 0))
            PUSH(arena, study->readers, site);
        table_set_name(arena, by_layer, site->layer, study->weights.items[0]);
    }
    for (int i = 0; i < own.count; i++) {
        Study *study = own.items[i];
        if (study->readers.count == 1) {
            const Site *reader = study->readers.items[0];
            const int64_t key[] = {node_input(reader->node, 0)->id, reader->block_size, (intptr_t)reader->branch};
            Study *earlier = table_get(&by_input, key, sizeof key);
            if (earlier) {
                PUSH(arena, earlier->weights, study->weights.items[0]);
                continue;
            }
            table_set(arena, &by_input, key, sizeof key, study);
        }
        PUSH(arena, merged, study);
    }
    return merged;
}

typedef struct StudyPass {
    Arena *arena;
    Study **studies;
    int count;
} StudyPass;

static Status observe_inputs(void *state, const NamedTensors *inputs, Error *err)
{
    (void)err;
    const StudyPass *pass = state;
    const NamedTensor *input = inputs->items;
    for (int i = 0; i < pass->count; i++) {
        Study *study = pass->studies[i];
        for (int reader = 0; reader < study->readers.count; reader++, input++)
            covariance_add(pass->arena, &study->covariance, input->tensor.data,
                           shape_count(&input->tensor.shape) / study->depth);
    }
    return KILN_OK;
}

static Status gather_covariances(StudyPass *pass, const Model *model, const Samples *samples,
                                 const EngineOptions *options, Error *err)
{
    Probe probe;
    TRY(probe_create(pass->arena, model, &probe, err));
    for (int i = 0; i < pass->count; i++) {
        Study *study = pass->studies[i];
        study->covariance = covariance_create(pass->arena, study->depth);
        for (int reader = 0; reader < study->readers.count; reader++) {
            Value *input = probe_reach(&probe, study->readers.items[reader]->layer, 0, SHAPE(1, study->depth));
            probe_output(&probe, probe_cast(&probe, input, KILN_F32));
        }
    }
    return probe_run(&probe, samples, options, "Calibrating", observe_inputs, pass, err);
}

/* A copy, which is transposed if `axis` is 1. */
static Tensor with_axis_first(Arena *arena, const Tensor *matrix, int axis)
{
    const int64_t *dims = matrix->shape.dims;
    const Tensor result = tensor_create(arena, matrix->type, &SHAPE(dims[axis], dims[!axis]));
    const Access to = axis ? (Access){0, {1, dims[0]}} : (Access){0, {dims[1], 1}};
    copy_strided(result.data, &to, matrix->data, &(Access){0, {dims[1], 1}}, &matrix->shape, dtype_size(matrix->type));
    return result;
}

static void round_weights(Arena *arena, const Study *study, const WeightOptions *how)
{
    const int64_t block_size = study->weights.items[0]->site->block_size;
    Arena *scratch = arena_create(arena);
    Feedback feedback;
    BlockFormat format = {how->codes, how->scale_type, block_size ? block_size : study->depth};
    const bool has_feedback =
        study->covariance.count && feedback_create(scratch, &study->covariance, format.block_size, &feedback);
    for (int i = 0; i < study->weights.count; i++) {
        StoredWeight *stored = study->weights.items[i];
        const Tensor *weight = weight_of(stored->site);
        const Tensor turned = with_axis_first(scratch, weight, stored->axis);
        const Tensor floats = tensor_convert(scratch, &turned, KILN_F32);
        const RoundedWeights rounded = has_feedback ? round_with_feedback(scratch, &floats, &format, &feedback)
                                                    : round_plainly(scratch, &floats, &format);
        stored->codes = with_axis_first(arena, &rounded.codes, stored->axis);
        stored->scales = with_axis_first(arena, &rounded.scales, stored->axis);
        if (!block_size)
            stored->scales.shape = SHAPE(shape_count(&stored->scales.shape));
        tensor_drop_pages(weight);
    }
    arena_destroy(scratch);
}

/* The covariances of a large model would not fit in memory together, so the data goes through it several times. */
static int studies_that_fit(Study *const *studies, int count)
{
    const int64_t most_floats = (int64_t)1 << 28;
    int64_t floats = 0;
    for (int i = 0; i < count; i++) {
        floats += studies[i]->depth * studies[i]->depth;
        if (i > 0 && floats > most_floats)
            return i;
    }
    return count;
}

Status choose_codes(Arena *arena, const Model *model, const Sites *sites, const WeightOptions *how,
                    const Samples *samples, const EngineOptions *options, Table *by_layer, Error *err)
{
    const Studies studies = plan_studies(arena, sites, by_layer);
    int done = 0;
    while (done < studies.count) {
        Study **rest = studies.items + done;
        StudyPass pass = {arena_create(arena), rest, studies_that_fit(rest, studies.count - done)};
        if (samples)
            TRY(gather_covariances(&pass, model, samples, options, err));
        for (int i = 0; i < pass.count; i++) {
            TRY(report_progress(&options->device.reporter, "Rounding weights", done++, studies.count, err));
            round_weights(arena, pass.studies[i], how);
        }
        arena_destroy(pass.arena);
    }
    return KILN_OK;
}

/* ---- Writing them into a model ---- */

typedef struct CodeInsertion {
    Model *model;
    const Table *by_layer, *chosen;
    Table parts; /* the initializers so far, by StoredWeight and type */
} CodeInsertion;

static Value *stored_part(Model *model, Table *known, const StoredWeight *stored, const Tensor *part, DType type)
{
    const intptr_t key[] = {(intptr_t)stored, type};
    Value *value = table_get(known, key, sizeof key);
    if (value)
        return value;
    const Tensor tensor = part->type == type ? *part : tensor_convert(model->arena, part, type);
    const char *name = arena_format(model->arena, "%s/%s", site_value(stored->site, stored->site->node)->name,
                                    dtype_is_float(type) ? "scale" : dtype_name(type));
    value = graph_add_initializer(model, model->graph, name, &tensor);
    table_set(model->arena, known, key, sizeof key, value);
    return value;
}

static Status dequantize_weight(void *state, Graph *graph, Node *node, Error *err)
{
    (void)err;
    CodeInsertion *insertion = state;
    Model *model = insertion->model;
    if (!table_get_name(insertion->chosen, node->name))
        return KILN_OK;
    const StoredWeight *stored = table_get_name(insertion->by_layer, node->name);
    const DType type = node_input(node, 1)->type;
    Value *inputs[] = {stored_part(model, &insertion->parts, stored, &stored->codes, stored->codes.type),
                       stored_part(model, &insertion->parts, stored, &stored->scales, type)};
    const char *name = arena_format(model->arena, "%s/DequantizeLinear", inputs[0]->name);
    Value *weight = graph_add_operation(model, graph, node, "DequantizeLinear", name, inputs, 2);
    weight->type = type;
    const int64_t block_size = stored->site->block_size;
    node_set_int(model, weight->producer, "axis", block_size ? stored->axis : !stored->axis);
    if (block_size)
        node_set_int(model, weight->producer, "block_size", block_size);
    node->inputs.items[1] = weight;
    return KILN_OK;
}

void insert_codes(Model *model, const Table *by_layer, const Table *chosen)
{
    graph_visit(model->graph, dequantize_weight, &(CodeInsertion){model, by_layer, chosen}, &(Error){0});
    model_remove_dead(model);
}
