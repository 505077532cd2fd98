/* LayerNorm(x) W = (x W') / deviation + bias W, where W' is W times the gains, less the mean of each column. FP8 is a
 * float type, so x needs no scale for each row. But the rows must all fit its range, and their means must be small. */
#include "precision/quantize/folded_norms.h"

#include <math.h>

#include "graph/rewrite.h"
#include "ops/op.h"
#include "precision/probe.h"
#include "precision/quantize/scaling.h"
#include "precision/quantize/weights.h"

/* ---- Which norms ---- */

static bool is_as_usual(const Site *site)
{
    if (site->input < 0 || node_is(site->node, "LayerNormalization"))
        return !site->is_enabled;
    return site->is_enabled && (site->input ? site->has_axis && site->axis == site->channel_axis : !site->has_axis);
}

/* The layers and norms whose quantizers are those of the default recipe, which a user may have edited. */
static Table usual_layers(Arena *arena, const Sites *sites)
{
    Table layers = {0};
    for (const Site *site = sites->items; site < sites->items + sites->count; site++)
        table_set_name(arena, &layers, site->layer, arena);
    for (const Site *site = sites->items; site < sites->items + sites->count; site++)
        if (!is_as_usual(site))
            table_set_name(arena, &layers, site->layer, NULL);
    return layers;
}

static bool is_row_vector(const Tensor *tensor, int64_t width)
{
    return tensor && shape_equal(&tensor->shape, &SHAPE(width));
}

/* Nothing but those layers may need the result. */
static bool serves_only(const Model *model, const UseIndex *index, const Node *norm, const Table *layers)
{
    if (!node_is(norm, "LayerNormalization") || node_int(norm, "axis", -1) != -1 || norm->outputs.count > 1)
        return false;
    const Uses uses = value_uses(index, node_output(norm, 0));
    int count = 0;
    for (const Use *use = uses.items; use < uses.items + uses.count; use++) {
        if (!use->node || use->graph != model->graph)
            return false;
        if (node_has(use->node, OP_READS_SHAPE))
            continue;
        const Tensor *weight = node_is(use->node, "MatMul") ? node_constant(use->node, 1) : NULL;
        if (!weight || !table_get_name(layers, use->node->name))
            return false;
        const int64_t width = weight->shape.dims[0];
        if (!is_row_vector(node_constant(norm, 1), width) ||
            (node_input(norm, 2) && !is_row_vector(node_constant(norm, 2), width)))
            return false;
        count++;
    }
    return count;
}

/* Only such a value is computed in an epilogue, which can store it twice. */
static bool ends_a_product(const Value *x, int depth)
{
    enum { DEEPEST = 3 }; /* a bias, a gain and a residual */
    const Node *node = x->producer;
    if (depth < DEEPEST && node && node_is_any(node, " Add Mul "))
        return ends_a_product(node_input(node, 0), depth + 1) || ends_a_product(node_input(node, 1), depth + 1);
    return node_is(node, "MatMul");
}

/* ---- What the data says ---- */

/* The most of each, over all rows. */
enum { MAGNITUDE, FAINTNESS, NOISE, SHORTNESS, MEASURES };

static Value *row_means(Probe *probe, Value *x)
{
    return probe_add(probe, "ReduceMean", x, probe_list(probe, SHAPE(-1)));
}

static Value *mean_squares(Probe *probe, Value *x)
{
    return row_means(probe, probe_add(probe, "Mul", x, x));
}

/* Rows of zeros stay exact. Their quotients are not finite, so they do not count. */
static void add_measures(Probe *probe, const Node *norm)
{
    Value *x = probe_cast(probe, node_input(norm, 0), KILN_F32);
    Value *variances = mean_squares(probe, probe_add(probe, "Sub", x, row_means(probe, x)));
    Value *gained = mean_squares(probe, probe_add(probe, "Mul", x, probe_cast(probe, node_input(norm, 1), KILN_F32)));
    Value *usual = mean_squares(probe, probe_cast(probe, node_output(norm, 0), KILN_F32));
    Value *rows = probe_add(probe, "Shape", x, NULL);
    node_set_int(probe->model, rows->producer, "start", -2);
    node_set_int(probe->model, rows->producer, "end", -1);
    Value *measures[] = {
        [MAGNITUDE] = x,
        [FAINTNESS] = probe_add(probe, "Reciprocal", probe_add(probe, "Sqrt", variances, NULL), NULL),
        /* Rounding errors are in proportion to the values, so this is their power over what it would have been. */
        [NOISE] = probe_add(probe, "Div", gained, probe_add(probe, "Mul", variances, usual)),
        [SHORTNESS] = probe_add(probe, "Reciprocal", probe_cast(probe, rows, KILN_F32), NULL),
    };
    for (int i = 0; i < MEASURES; i++)
        probe_output(probe, probe_largest(probe, measures[i]));
}

static Status observe(void *state, const NamedTensors *outputs, Error *err)
{
    (void)err;
    double *most = state;
    for (int i = 0; i < outputs->count; i++)
        most[i] = fmax(most[i], largest_finite(&outputs->items[i].tensor));
    return KILN_OK;
}

static double spread_of(const double *most)
{
    return most[MAGNITUDE] * most[FAINTNESS];
}

/* With few rows, a norm is its layer's prologue anyway. */
static bool suits_fp8(const double *most)
{
    const double widest_spread = 1792, most_noise = 1.5 * 1.5, fewest_rows = 32;
    return spread_of(most) > 0 && spread_of(most) <= widest_spread && most[NOISE] <= most_noise &&
           most[SHORTNESS] > 0 && most[SHORTNESS] <= 1 / fewest_rows;
}

/* Other data gets as much room above the largest value as below the faintest row: four times or more. */
static float scale_for(const double *most)
{
    const double highest = dtype_highest(KILN_E4M3), least_normal = 0x1p-6;
    const double room = sqrt(highest / least_normal / spread_of(most));
    return spread_of(most) > 0 ? (float)(most[MAGNITUDE] * fmax(room, 1) / highest) : 1;
}

Status find_norms_to_fold(Model *model, const Sites *sites, const Samples *samples, const EngineOptions *options,
                          const json_t *earlier, FoldedNorms *norms, Error *err)
{
    Arena *scratch = arena_create(model->arena);
    const Table layers = usual_layers(scratch, sites);
    const UseIndex uses = model_find_uses(scratch, model);
    Probe probe;
    TRY(probe_create(scratch, model, &probe, err));
    Names names = {0};
    for (const Node *node = model->graph->first; node; node = node->next) {
        if (!table_get_name(&layers, node->name) || !serves_only(model, &uses, node, &layers) ||
            !ends_a_product(node_input(node, 0), 0) || (earlier && !json_object_get(earlier, node->name)))
            continue;
        add_measures(&probe, table_get_name(&probe.nodes, node->name));
        PUSH(scratch, names, node->name);
    }
    double *most = NEW_ARRAY(scratch, double, (int64_t)names.count *MEASURES);
    if (names.count)
        TRY(probe_run(&probe, samples, options, "Measuring norms", observe, most, err));
    for (int i = 0; i < names.count; i++, most += MEASURES) {
        if (earlier || suits_fp8(most))
            PUSH(model->arena, *norms, (FoldedNorm){names.items[i], scale_for(most)});
    }
    arena_destroy(scratch);
    return KILN_OK;
}

/* ---- The new form ---- */

/* The layers read the codes at this scale, and the rows' factors have the rest. So the sums fit FP16 for any input. */
static const double CODE_UNIT = 1.0 / 16;

/* New nodes are named after `node`, and go before `next`. */
typedef struct Place {
    Model *model;
    const Node *node;
    Node *next;
} Place;

static const char *name_at(const Place *place, const char *role)
{
    return arena_format(place->model->arena, "%s/%s", place->node->name, role);
}

static Value *add(const Place *place, const char *op_type, Value *a, Value *b)
{
    return graph_add_operation(place->model, place->model->graph, place->next, op_type, name_at(place, op_type),
                               (Value *[]){a, b}, 2);
}

static Value *add_tensor(const Place *place, const char *role, Tensor tensor)
{
    return graph_add_initializer(place->model, place->model->graph, name_at(place, role), &tensor);
}

static Value *add_number(const Place *place, const char *role, DType type, Shape shape, double number)
{
    Tensor tensor = tensor_create(place->model->arena, type, &shape);
    tensor_set(&tensor, 0, number);
    return add_tensor(place, role, tensor);
}

static Value *add_cast(const Place *place, Value *x, DType type)
{
    Value *cast = add(place, "Cast", x, NULL);
    node_set_int(place->model, cast->producer, "to", type);
    return cast;
}

static Value *add_scaling(const Place *place, const char *op_type, Value *x, Value *scale)
{
    Value *result = add(place, op_type, x, scale);
    node_add_input(place->model, result->producer, add_number(place, "zero_point", KILN_E4M3, (Shape){0}, 0));
    return result;
}

/* Rounding lets a little of each row's mean through. The floor keeps that small in a row that is nearly constant. */
static Value *add_row_factors(const Place *place, Value *x, float scale, DType type)
{
    const double floor_share = 1.0 / 64;
    Value *last = add_number(place, "axes", KILN_I64, SHAPE(1), -1), *mean = add(place, "ReduceMean", x, last);
    Value *squared = add(place, "Mul", mean, mean);
    Value *variance = add(place, "Sub", add(place, "ReduceMean", add(place, "Mul", x, x), last), squared);
    Value *floor = add(place, "Mul", squared, add_number(place, "floor", KILN_F32, (Shape){0}, floor_share));
    Value *epsilon = add_number(place, "epsilon", KILN_F32, (Shape){0}, node_float(place->node, "epsilon", 1e-5F));
    Value *guarded = add(place, "Add", add(place, "Max", variance, floor), epsilon);
    Value *rest = add_number(place, "rest", KILN_F32, (Shape){0}, scale / CODE_UNIT);
    Value *factors = add(place, "Div", rest, add(place, "Sqrt", guarded, NULL));
    Value *highest =
        add_number(place, "highest", KILN_F32, (Shape){0}, dtype_highest(KILN_F16)); /* for rows of zeros */
    return add_cast(place, add(place, "Min", factors, highest), type);
}

static Prim *as_column(Program *p, const Tensor *vector)
{
    return along_axis(p, widen(p, prim_constant(p, vector)), 0, 2);
}

/* Gives the layer its new weights, and returns what the norm's bias adds to each of its columns. They have one scale,
 * which can join the rows' factors. */
static Value *fold_weights(const Place *place, const Node *norm, Node *layer)
{
    Arena *arena = place->model->arena, *scratch = arena_create(arena);
    Program *p = program_create(scratch);
    Prim *given = widen(p, prim_weight(p, node_constant(layer, 1), 0));
    Prim *gained = prim_binary(p, SCALAR_MUL, given, as_column(p, node_constant(norm, 1)));
    Prim *means = prim_with_number(p, SCALAR_DIV, prim_reduce(p, SCALAR_ADD, gained, 1), (double)given->shape.dims[0]);
    const Tensor *weights = prim_value(p, prim_binary(p, SCALAR_SUB, gained, means));
    const DType type = node_input(layer, 1)->type;
    Tensor scale = tensor_create(arena, type, &(Shape){0});
    fit_scale(&scale, 0, (float)largest_finite(weights), (float)dtype_highest(KILN_E4M3));
    Value *codes = add_tensor(place, "codes", weight_codes(arena, &(Site){0}, weights, &scale, KILN_E4M3));
    node_set_input(place->model, layer, 1,
                   add_scaling(place, "DequantizeLinear", codes, add_tensor(place, "scale", scale)));

    Value *shift = NULL;
    if (node_input(norm, 2)) {
        Prim *terms = prim_binary(p, SCALAR_MUL, given, as_column(p, node_constant(norm, 2)));
        Prim *sums = prim_reshape(p, prim_reduce(p, SCALAR_ADD, terms, 1), &SHAPE(given->shape.dims[1]));
        shift = add_tensor(place, "shift", tensor_convert(arena, prim_value(p, sums), type));
    }
    arena_destroy(scratch);
    return shift;
}

/* The layer's result keeps its name and its readers. */
static void fold_layer(Model *model, const Node *norm, Node *layer, Value *operand, Value *factors)
{
    node_set_input(model, layer, 0, operand);
    Value *shift = fold_weights(&(Place){model, layer, layer}, norm, layer), *output = node_output(layer, 0);
    const Place after = {model, layer, layer->next};
    Value *y = add(&after, "Mul", value_detach(model, output, name_at(&after, "sums"), output->type), factors);
    output->producer = (shift ? add(&after, "Add", y, shift) : y)->producer;
    output->producer->outputs.items[0] = output;
}

void fold_norms_into_layers(Model *model, const FoldedNorms *norms, Table *chosen)
{
    if (!norms->count)
        return;
    const Table nodes = graph_nodes_by_name(model->arena, model->graph);
    const UseIndex index = model_find_uses(model->arena, model);
    for (const FoldedNorm *folded = norms->items; folded < norms->items + norms->count; folded++) {
        Node *norm = table_get_name(&nodes, folded->name);
        if (!serves_only(model, &index, norm, chosen))
            continue;
        const Place place = {model, norm, norm};
        const DType type = node_output(norm, 0)->type;
        Value *x = add_cast(&place, node_input(norm, 0), KILN_F32);
        Value *factors = add_row_factors(&place, x, folded->scale, type);
        Value *scale = add_number(&place, "scale", KILN_F32, (Shape){0}, folded->scale);
        Value *operand = add_scaling(&place, "DequantizeLinear", add_scaling(&place, "QuantizeLinear", x, scale),
                                     add_number(&place, "unit", type, (Shape){0}, CODE_UNIT));
        const Uses uses = value_uses(&index, node_output(norm, 0));
        for (const Use *use = uses.items; use < uses.items + uses.count; use++) {
            Node *reader = use->node;
            if (node_has(reader, OP_READS_SHAPE)) {
                node_set_input(model, reader, use->index, node_input(norm, 0));
                continue;
            }
            fold_layer(model, norm, reader, operand, factors);
            table_set_name(model->arena, chosen, reader->name, NULL);
        }
    }
}
