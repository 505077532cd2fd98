/* TensorRT's plug-ins that end a detector, as their open sources define them. Unlike NonMaxSuppression they give a
 * fixed number of detections, so no shape waits for data. */
#include <math.h>

#include "ops/algebra.h"

enum { COUNT, BOXES, SCORES, CLASSES };

/* What EfficientNMS keeps of an image's scores before it suppresses, on all but the smallest GPUs. */
enum { MOST_CANDIDATES = 5000 };

/* ---- Boxes. Their four numbers are the last axis. ---- */

static Prim *pair_of(Program *p, Prim *boxes, int which)
{
    return prim_slice(p, boxes, (int)boxes->shape.rank - 1, 2 * (int64_t)which, 2, 1);
}

static Prim *boxes_of(Program *p, Prim *first, Prim *second)
{
    return prim_concat(p, (Prim *[]){first, second}, 2, (int)first->shape.rank - 1);
}

static Prim *low_then_high(Program *p, Prim *boxes)
{
    Prim *a = pair_of(p, boxes, 0), *b = pair_of(p, boxes, 1);
    return boxes_of(p, prim_binary(p, SCALAR_MIN, a, b), prim_binary(p, SCALAR_MAX, a, b));
}

/* From [batch, n, 4] and [batch, m] to [batch, m, 4]. */
static Prim *boxes_at(Program *p, Prim *boxes, Prim *places)
{
    const Shape shape = shape_insert(places->shape, 2, 4);
    return take_along(p, boxes, prim_broadcast(p, unsqueeze(p, places, 2), &shape), 1);
}

typedef struct Detections {
    int64_t batch, anchors, classes;
    Prim *boxes;  /* FP32 [batch, anchors, 4], or [batch, anchors * classes, 4] if each class has its own */
    Prim *scores; /* FP32 [batch, anchors, classes] */
    bool shares_boxes;
} Detections;

static Detections read_detections(Op *op)
{
    Program *p = op->p;
    Prim *boxes = expect_float(op_input_of_rank(op, 0, 3, 4), "boxes");
    Prim *scores = expect_float(op_input_of_rank(op, 1, 3, 4), "scores");
    Detections all = {scores->shape.dims[0], scores->shape.dims[1], scores->shape.dims[2]};
    all.shares_boxes = boxes->shape.rank == 3 || boxes->shape.dims[2] == 1;
    const int64_t each = all.shares_boxes ? 1 : all.classes;
    expect_shape(boxes, "boxes",
                 boxes->shape.rank == 3 ? SHAPE(all.batch, all.anchors, 4) : SHAPE(all.batch, all.anchors, each, 4));
    all.boxes = reshape_to(p, prim_cast(p, boxes, KILN_F32), SHAPE(all.batch, all.anchors * each, 4));
    all.scores = reshape_to(p, prim_cast(p, scores, KILN_F32), SHAPE(all.batch, all.anchors, all.classes));
    return all;
}

/* Scores that are not allowed, NaN among them, become the lowest of all. */
static Prim *allowed_scores(Program *p, const Detections *all, ScalarOp comparison, double threshold,
                            int64_t background)
{
    Prim *passes = prim_binary(p, comparison, prim_number(p, KILN_F32, threshold), all->scores);
    Prim *is_background = with_integer(p, SCALAR_EQUAL, index_along(p, all->classes, 2, 3), background);
    return keep_where(p, prim_binary(p, SCALAR_AND, passes, prim_unary(p, SCALAR_NOT, is_background)), all->scores,
                      -INFINITY);
}

static Prim *is_allowed(Program *p, Prim *scores)
{
    return prim_binary(p, SCALAR_LESS, prim_number(p, KILN_F32, -INFINITY), scores);
}

/* The places of the highest scores of the last axis, `count` at most. */
static Prim *best_places(Program *p, Prim *scores, int64_t count)
{
    return first_in_order(p, scores, count, true);
}

/* An image's candidates, of which those that were suppressed have the lowest score. */
typedef struct Survivors {
    Prim *boxes, *classes; /* [batch, n, 4] and [batch, n] */
    Prim *ranks, *scores;  /* [batch, n]: what orders them, and what is given out */
} Survivors;

static void give_rows(Op *op, int index, Prim *is_real, Prim *rows, int64_t count, double filler)
{
    Program *p = op->p;
    const Value *output = node_output(op->node, index);
    if (!output)
        return;
    rows = prim_cast(p, keep_where(p, is_real, rows, filler), output->type);
    op_output(op, index, pad_axis(p, rows, 1, 0, count - rows->shape.dims[1], prim_number(p, output->type, filler)));
}

/* Gives the best `count` of each image, and returns how many are real, as [batch, 1]. */
static Prim *give_best(Op *op, const Survivors *survivors, int64_t count, double no_class)
{
    Program *p = op->p;
    Prim *places = best_places(p, survivors->ranks, count);
    Prim *is_real = is_allowed(p, take_along(p, survivors->ranks, places, 1));
    give_rows(op, BOXES, unsqueeze(p, is_real, 2), boxes_at(p, survivors->boxes, places), count, 0);
    give_rows(op, SCORES, is_real, take_along(p, survivors->scores, places, 1), count, 0);
    give_rows(op, CLASSES, is_real, take_along(p, survivors->classes, places, 1), count, no_class);
    return sum_over(p, prim_cast(p, is_real, KILN_I32), 1U << 1);
}

/* ---- EfficientNMS ---- */

/* `anchors` may be null. */
static Prim *decoded_corners(Program *p, Prim *boxes, Prim *anchors, bool has_centres)
{
    if (!has_centres)
        return anchors ? add(p, low_then_high(p, boxes), low_then_high(p, anchors)) : boxes;
    Prim *centre = pair_of(p, boxes, 0), *size = pair_of(p, boxes, 1);
    if (anchors) {
        centre = add(p, multiply(p, centre, pair_of(p, anchors, 1)), pair_of(p, anchors, 0));
        size = multiply(p, prim_unary(p, SCALAR_EXP, size), pair_of(p, anchors, 1));
    }
    return boxes_of(p, subtract(p, centre, scale_by(p, size, 0.5)), add(p, centre, scale_by(p, size, 0.5)));
}

/* Every class goes through all the candidates, but sees only its own. */
static Prim *kept_by_class(Program *p, Prim *boxes, Prim *is_candidate, Prim *classes, int64_t class_count,
                           float overlap, int64_t limit)
{
    const int64_t batch = boxes->shape.dims[0], n = boxes->shape.dims[1];
    const Shape apart = checked_shape(SHAPE(batch, class_count, n, 4));
    Prim *is_own = prim_binary(p, SCALAR_EQUAL, unsqueeze(p, classes, 1), index_along(p, class_count, 1, 3));
    is_own = prim_binary(p, SCALAR_AND, is_own, unsqueeze(p, is_candidate, 1));
    boxes = reshape_to(p, prim_broadcast(p, unsqueeze(p, boxes, 1), &apart), SHAPE(batch * class_count, n, 4));
    Prim *kept = prim_suppress(p, boxes, reshape_to(p, is_own, SHAPE(batch * class_count, n)), overlap, limit);
    return squeeze(p, take_along(p, reshape_to(p, kept, is_own->shape), unsqueeze(p, classes, 1), 1), 1);
}

static void lower_efficient_nms(Op *op)
{
    Program *p = op->p;
    const Node *node = op->node;
    const Detections all = read_detections(op);
    const int64_t limit = op_count(op, "max_output_boxes", 100);
    const bool has_logits = node_int(node, "score_activation", 0);
    float threshold = node_float(node, "score_threshold", 0.5F);
    if (has_logits)
        threshold = threshold > 0 ? logf(threshold / (1 - threshold)) : -INFINITY;
    Prim *scores = allowed_scores(p, &all, SCALAR_LESS_EQUAL, threshold, node_int(node, "background_class", -1));
    scores = reshape_to(p, scores, SHAPE(all.batch, all.anchors * all.classes));
    Prim *places = best_places(p, scores, MOST_CANDIDATES);
    scores = take_along(p, scores, places, 1);
    Prim *classes = with_integer(p, SCALAR_REM, places, all.classes);
    Prim *anchor_places = with_integer(p, SCALAR_DIV, places, all.classes), *anchors = NULL;
    if (op_input(op, 2)) {
        anchors = prim_cast(p, op_input_of_rank(op, 2, 3, 3), KILN_F32);
        anchors = boxes_at(p, prim_broadcast(p, anchors, &SHAPE(all.batch, all.anchors, 4)), anchor_places);
    }
    Prim *boxes = decoded_corners(p, boxes_at(p, all.boxes, all.shares_boxes ? anchor_places : places), anchors,
                                  node_int(node, "box_coding", 0));

    /* Here an overlap of exactly the threshold suppresses. */
    const float overlap = nextafterf(node_float(node, "iou_threshold", 0.5F), -INFINITY);
    Prim *ordered = low_then_high(p, boxes), *is_candidate = is_allowed(p, scores);
    Prim *kept = node_int(node, "class_agnostic", 0)
                     ? prim_suppress(p, ordered, is_candidate, overlap, limit)
                     : kept_by_class(p, ordered, is_candidate, classes, all.classes, overlap, limit);
    const Survivors survivors = {boxes, classes, keep_where(p, kept, scores, -INFINITY),
                                 has_logits ? prim_unary(p, SCALAR_SIGMOID, scores) : scores};
    op_output(op, COUNT, give_best(op, &survivors, limit, 0));
}

/* ---- BatchedNMS ---- */

enum { STATIC_BATCH, DYNAMIC_BATCH };

static void lower_batched_nms(Op *op)
{
    Program *p = op->p;
    const Node *node = op->node;
    const Detections all = read_detections(op);
    const int64_t limit = op_count(op, "keepTopK", 0);
    const bool counts_pixels = !node_int(node, "isNormalized", 1);
    if (counts_pixels && !node_int(node, "caffeSemantics", 1))
        raise_error(KILN_UNSUPPORTED, "caffeSemantics=0 is supported only with isNormalized=1");
    Prim *scores = allowed_scores(p, &all, SCALAR_LESS, node_float(node, "scoreThreshold", 0),
                                  node_int(node, "backgroundLabelId", -1));
    scores = swap_last_axes(p, scores);
    Prim *places = best_places(p, scores, op_count(op, "topK", 0));
    scores = take_along(p, scores, places, 2);
    const int64_t groups = all.batch * all.classes, n = places->shape.dims[2];
    const Shape by_image = SHAPE(all.batch, all.classes * n);
    Prim *classes = prim_iota(p, &places->shape, 1);
    if (!all.shares_boxes)
        places = add(p, with_integer(p, SCALAR_MUL, places, all.classes), classes);
    Prim *boxes = boxes_at(p, all.boxes, reshape_to(p, places, by_image)), *ordered = low_then_high(p, boxes);
    if (counts_pixels) /* the high corner is then inside the box */
        ordered = boxes_of(p, pair_of(p, ordered, 0), shift_by(p, pair_of(p, ordered, 1), 1));
    Prim *kept = prim_suppress(p, reshape_to(p, ordered, SHAPE(groups, n, 4)),
                               reshape_to(p, is_allowed(p, scores), SHAPE(groups, n)),
                               node_float(node, "iouThreshold", 0.5F), limit);
    scores = keep_where(p, reshape_to(p, kept, by_image), reshape_to(p, scores, by_image), -INFINITY);
    const Survivors survivors = {node_int(node, "clipBoxes", 1) ? clamp(p, boxes, 0, 1) : boxes,
                                 reshape_to(p, classes, by_image), scores, scores};
    Prim *count = give_best(op, &survivors, limit, -1);
    op_output(op, COUNT, op->variant == DYNAMIC_BATCH ? count : squeeze(p, count, 1));
}

static DType efficient_type(const Node *node, int output)
{
    return output == COUNT || output == CLASSES ? KILN_I32 : input_type(node, 0);
}

static DType batched_type(const Node *node, int output)
{
    return output == COUNT ? KILN_I32 : input_type(node, 0);
}

static const Operator operators[] = {
    {"BatchedNMS_TRT", 2, 2, 4, lower_batched_nms, batched_type, STATIC_BATCH, .domain = ANY_DOMAIN,
     .note = "With isNormalized=0, boxes that are apart do not overlap; the plug-in gives them one pixel in common. "
             "caffeSemantics=0 is then refused."},
    {"BatchedNMSDynamic_TRT", 2, 2, 4, lower_batched_nms, batched_type, DYNAMIC_BATCH, .domain = ANY_DOMAIN},
    {"EfficientNMS_TRT", 2, 3, 4, lower_efficient_nms, efficient_type, .domain = ANY_DOMAIN,
     .note = "As in the plug-in, the best 5,000 scores of an image are the candidates."},
};

const OperatorFamily detection_family = {"TensorRT's suppression plug-ins", operators, COUNT_OF(operators)};
