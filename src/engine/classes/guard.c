#include "engine/classes/guard.h"

#include <string.h>

#include "primitives/evaluate.h"

/* ---- Nodes that lower alike ---- */

typedef struct Abridging {
    const Schedule *schedule;
    const Lowerings *lowerings;
    Abridgement *abridgement;
    Text key; /* all that a node's lowering can see */
} Abridging;

static void add_number(Abridging *abridging, uint64_t number)
{
    text_append(&abridging->key, &number, sizeof number);
}

static void add_string(Abridging *abridging, const char *string)
{
    text_append(&abridging->key, string, strlen(string) + 1);
}

/* False for a body. */
static bool add_attribute(Abridging *abridging, const Attribute *attribute)
{
    add_string(abridging, attribute->name);
    add_number(abridging, attribute->kind);
    add_number(abridging, attribute->count);
    if (attribute->floats)
        text_append(&abridging->key, attribute->floats, attribute->count * sizeof(float));
    if (attribute->ints)
        text_append(&abridging->key, attribute->ints, attribute->count * sizeof(int64_t));
    if (attribute->strings)
        for (int i = 0; i < attribute->count; i++)
            add_string(abridging, attribute->strings[i]);
    const Tensor *tensor = attribute->tensor;
    if (tensor)
        add_number(abridging, hash_bytes(tensor->data, tensor_bytes(tensor), shape_hash(&tensor->shape, tensor->type)));
    return !attribute->graph;
}

/* Extents that are equal at every point have one formula. */
static void add_form(Abridging *abridging, const Value *value)
{
    uint64_t hash = 0;
    for (int i = 0; i < abridging->lowerings->count; i++) {
        const Prim *prim = abridging->lowerings->items[i].segment.values[value->id];
        hash = shape_hash(&prim->shape, hash_number(2 * prim->type + prim->is_constant, hash));
    }
    add_number(abridging, hash);
}

static const Prim *in_pattern(const Abridging *abridging, const Value *value)
{
    return abridging->lowerings->pattern->segment.values[value->id];
}

/* Whether its constants can only be operands of what it computes. Otherwise their values could end up in a shape. */
static bool is_plain_layer(const Abridging *abridging, const Node *node)
{
    bool is_plain = true;
    for (int i = 0; i < node->outputs.count; i++)
        is_plain &= !node->outputs.items[i] || !in_pattern(abridging, node->outputs.items[i])->is_constant;
    for (int i = 0; i < node->inputs.count; i++) {
        const Value *input = node->inputs.items[i];
        is_plain &= !input || !in_pattern(abridging, input)->is_constant || abridging->schedule->is_static[input->id];
    }
    return is_plain;
}

/* Data and weights count by their shapes, other constants by their contents, and what follows from shapes by how it
 * was computed. */
static void add_input(Abridging *abridging, const Value *input, bool may_be_weights)
{
    enum { DATA = 1, WEIGHTS, STATIC, FROM_SHAPES };
    const Prim *prim = in_pattern(abridging, input);
    const Value *stand_in = abridging->abridgement->stand_ins[input->id];
    add_form(abridging, input);
    if (!prim->is_constant) {
        add_number(abridging, DATA);
    } else if (!abridging->schedule->is_static[input->id]) {
        add_number(abridging, FROM_SHAPES);
        add_number(abridging, stand_in ? stand_in->id : input->id);
    } else if (may_be_weights && (dtype_is_float(prim->type) || dtype_size(prim->type) == 1) &&
               !abridging->lowerings->pattern->segment.is_examined[input->id]) {
        add_number(abridging, WEIGHTS);
    } else {
        add_number(abridging, STATIC);
        add_number(abridging, prim->fingerprint);
    }
}

/* False if it is like no other. */
static bool describe_node(Abridging *abridging, const Node *node)
{
    abridging->key.length = 0;
    add_string(abridging, node->domain);
    add_string(abridging, node->op_type);
    add_number(abridging, node->attributes.count);
    for (int i = 0; i < node->attributes.count; i++)
        if (!add_attribute(abridging, &node->attributes.items[i]))
            return false;
    add_number(abridging, node->inputs.count);
    const bool is_plain = is_plain_layer(abridging, node);
    for (int i = 0; i < node->inputs.count; i++) {
        if (node->inputs.items[i])
            add_input(abridging, node->inputs.items[i], is_plain);
        else
            add_number(abridging, 0);
    }
    for (int i = 0; i < node->outputs.count; i++) {
        if (node->outputs.items[i])
            add_form(abridging, node->outputs.items[i]);
        else
            add_number(abridging, 0);
    }
    return !node->custom;
}

/* Such a node is lowered when something needs it. */
static bool is_static(const Schedule *schedule, const Node *node)
{
    for (int i = 0; i < node->outputs.count; i++)
        if (node->outputs.items[i] && !schedule->is_static[node->outputs.items[i]->id])
            return false;
    return true;
}

static Abridgement abridge(Arena *arena, Arena *scratch, const Subject *subject, const Lowerings *lowerings)
{
    Abridgement abridgement = {.stand_ins = NEW_ARRAY(arena, const Value *, subject->model->value_count)};
    Abridging abridging = {subject->schedule, lowerings, &abridgement, text_create(scratch)};
    Table firsts = {0};
    for (const Node *node = subject->model->graph->first; node; node = node->next) {
        if (is_static(subject->schedule, node))
            continue;
        const bool may_repeat = describe_node(&abridging, node);
        const Node *first = may_repeat ? table_get(&firsts, abridging.key.chars, abridging.key.length) : NULL;
        if (first) {
            for (int i = 0; i < node->outputs.count; i++)
                if (node->outputs.items[i])
                    abridgement.stand_ins[node->outputs.items[i]->id] = first->outputs.items[i];
            continue;
        }
        PUSH(arena, abridgement.nodes, node);
        if (may_repeat)
            table_set(scratch, &firsts, abridging.key.chars, abridging.key.length, (void *)node);
    }
    return abridgement;
}

/* ---- The abridged program ---- */

static Prims roots_of(Arena *arena, const ShapeGuard *guard, const Segment *segment)
{
    Prims roots = {0};
    for (int i = 0; i < guard->root_values.count; i++)
        PUSH(arena, roots, segment->values[guard->root_values.items[i]]);
    for (int i = 0; i < segment->results.count; i++)
        if (segment->results.items[i].kind == RESULT_COMPUTED)
            PUSH(arena, roots, segment->program->outputs.items[segment->results.items[i].port]);
    return roots;
}

static bool lower_abridged(Arena *arena, const Subject *subject, const ShapeGuard *guard, const Shape *shapes,
                           Tensor *registers, Abridged *abridged)
{
    Segment *segment = &abridged->segment;
    if (!lower_at(arena, subject, shapes, registers, &guard->abridgement, segment))
        return false;
    for (int i = 0; i < segment->results.count; i++)
        if (segment->results.items[i].kind != guard->pattern.results.items[i].kind)
            return false;
    const Prims roots = roots_of(arena, guard, segment);
    return find_images(arena, guard->pattern.program, &guard->roots, &roots, &abridged->images);
}

static void choose_roots(Arena *arena, ShapeGuard *guard)
{
    for (int i = 0; i < guard->abridgement.nodes.count; i++) {
        const Values *outputs = &guard->abridgement.nodes.items[i]->outputs;
        for (int j = 0; j < outputs->count; j++)
            if (outputs->items[j] && !guard->pattern.values[outputs->items[j]->id]->is_constant)
                PUSH(arena, guard->root_values, outputs->items[j]->id);
    }
    guard->roots = roots_of(arena, guard, &guard->pattern);
}

bool guard_create(Arena *arena, Arena *scratch, const Subject *subject, const Lowerings *lowerings, Tensor *registers,
                  Formulas *formulas, ShapeGuard *guard)
{
    *guard = (ShapeGuard){abridge(arena, scratch, subject, lowerings)};
    if (!lower_at(arena, subject, lowerings->pattern->shapes, registers, &guard->abridgement, &guard->pattern))
        return false;
    choose_roots(arena, guard);
    guard->varies = NEW_ARRAY(arena, bool, guard->pattern.program->prims.count);
    Images *images = NEW_ARRAY(scratch, Images, lowerings->count);
    guard->samples = images;
    for (int i = 0; i < lowerings->count; i++) {
        Abridged abridged;
        if (!lower_abridged(scratch, subject, guard, lowerings->items[i].shapes, registers, &abridged))
            return false;
        images[i] = abridged.images;
        note_varying(guard->pattern.program, &images[i], guard->varies);
    }
    Numbers *lists = NEW_ARRAY(scratch, Numbers, lowerings->count);
    for (int i = 0; i < lowerings->count; i++)
        lists[i] = list_numbers(i ? scratch : arena, &images[i], guard->varies);
    return fit_lists(formulas, lists, 0, &guard->fit);
}

int guarded_constant(const ShapeGuard *guard, const Lowerings *lowerings, const Prim *constant)
{
    const Prim *same = table_get(&guard->pattern.program->by_fingerprint, &constant->fingerprint, sizeof(uint64_t));
    if (!same)
        return -1;
    for (int i = 0; i < lowerings->count; i++) {
        const Prim *image = guard->samples[i].of[same->id];
        if (!image || image->fingerprint != lowerings->items[i].images.of[constant->id]->fingerprint)
            return -1;
    }
    return same->id;
}

bool guard_admits(Arena *arena, const Subject *subject, const ShapeGuard *guard, const Shape *shapes, Tensor *registers,
                  const int64_t *values, Abridged *abridged)
{
    if (!lower_abridged(arena, subject, guard, shapes, registers, abridged))
        return false;
    const Numbers numbers = list_numbers(arena, &abridged->images, guard->varies);
    if (!fit_predicts(&guard->fit, values, &numbers))
        return false;
    for (int i = 0; i < guard->uniforms.count; i++) {
        const Uniform *uniform = &guard->uniforms.items[i];
        Scalar value;
        if (!prim_is_uniform(abridged->segment.program, abridged->images.of[uniform->id], &value) ||
            value.integer != uniform->value.integer)
            return false;
    }
    return true;
}
