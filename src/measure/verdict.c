/* What the limits make of a comparison. */
#include <math.h>

#include "base/json.h"
#include "measure/gathered.h"
#include "ops/ops.h"

enum {
    MANY_CLASSES = 100,
    WORST_SAMPLES = 3,
};

/* The logits of trained models spread over a few units. With far more, softmax is not what reads them. */
static const double LEAST_LOGIT_SPREAD = 1, MOST_LOGIT_SPREAD = 10;

/* Corners spread over the whole image, and a box is much smaller. */
static const double MOST_FOR_BOXES = 0.09;

typedef struct Court {
    Arena *arena;
    const Comparison *comparison;
    const Limits *limits;
    bool is_invented;
    double input_variety;
    Verdict verdict;
    json_t *misses; /* of the tensor or the choice in hand */
} Court;

/* ---- Reading the metrics ---- */

typedef struct Reading {
    double metrics[METRIC_COUNT];    /* NaN for those that do not suit the tensor */
    const Part *parts[METRIC_COUNT]; /* the worst, for those that are taken by part */
    Nrmse nrmse;                     /* of its worst part */
    bool are_scores;                 /* for sure */
    /* Most of many classes are so unlikely that their scores hardly matter. KL weighs them as a user would. */
    bool has_many_classes;
} Reading;

static double least_spread(const Judged *judged, const Measures *measures, const Part *part)
{
    if (!holds_probabilities(part->value))
        return 0;
    const bool is_shared_out = judged->meaning.kind == KIND_PROBABILITIES && measures->scores.length;
    return is_shared_out ? BLANK_SPREAD / sqrt((double)measures->scores.length) : BLANK_SPREAD;
}

static bool keep_worst(Reading *reading, Metric metric, double error, const Part *part)
{
    if (isnan(error) || (reading->parts[metric] && error <= reading->metrics[metric]))
        return false;
    reading->metrics[metric] = error;
    reading->parts[metric] = part;
    return true;
}

static double mean_over_rows(double sum, const RowSums *sums)
{
    return sums->rows ? sum / (double)sums->rows : NAN;
}

static Reading take_reading(const Court *court, const Judged *judged, const Measures *measures)
{
    const Kind kind = judged->meaning.kind;
    const RowSums *scores = &measures->scores;
    const double logit_spread = mean_over_rows(scores->spread, scores);
    const bool may_be_scores =
        (kind == KIND_LINEAR || kind == KIND_LOGITS || kind == KIND_PROBABILITIES) && logit_spread <= MOST_LOGIT_SPREAD;
    Reading reading = {.has_many_classes = may_be_scores && scores->length >= MANY_CLASSES &&
                                           (kind == KIND_PROBABILITIES || logit_spread >= LEAST_LOGIT_SPREAD)};
    reading.are_scores = may_be_scores && (kind != KIND_LINEAR || reading.has_many_classes);
    for (Metric metric = 0; metric < METRIC_NRMSE; metric++)
        reading.metrics[metric] = measures->has_wrong_shape ? INFINITY : error_sums_metric(&measures->sums, metric);
    reading.metrics[METRIC_NRMSE] = measures->has_wrong_shape ? INFINITY : 0;
    reading.metrics[METRIC_KL] = mean_over_rows(scores->kl, scores);
    reading.metrics[METRIC_MISMATCH] = mean_over_rows((double)scores->changed, scores);
    if (kind == KIND_LABELS)
        reading.metrics[METRIC_MISMATCH] = measures->has_wrong_shape
                                               ? INFINITY
                                               : (double)measures->sums.unequal / fmax(1, (double)measures->sums.count);
    reading.metrics[METRIC_ROWCOS] = mean_over_rows(measures->directions.cosine_distance, &measures->directions);
    reading.metrics[METRIC_RIPPLE] = NAN;
    if (measures->has_wrong_shape)
        return reading;
    for (const Part *part = measures->parts.items; part < measures->parts.items + measures->parts.count; part++) {
        const double least = least_spread(judged, measures, part);
        const Yardstick yardstick = {least, court->input_variety,
                                     .ignores_shifts = reading.has_many_classes && kind != KIND_PROBABILITIES,
                                     .is_magnitude = least > 0 && is_picked(part->value)};
        const Nrmse nrmse = sample_errors_nrmse(court->arena, &part->errors, yardstick);
        if (keep_worst(&reading, METRIC_NRMSE, nrmse.value, part))
            reading.nrmse = nrmse;
        keep_worst(&reading, METRIC_REL, part_sums_rel(&part->sums), part);
        if (kind == KIND_VALUES && least == 0)
            keep_worst(&reading, METRIC_RIPPLE, sample_errors_ripple(&part->errors), part);
    }
    return reading;
}

/* ---- Reporting them ---- */

static json_t *describe_sample(const Comparison *comparison, const SampleError *sample, double nrmse)
{
    const SeenBatch *batch = &comparison->batches.items[sample->batch];
    json_t *report =
        json_pack("{so si so}", "file", json_name(batch->path), "batch", batch->step, "nrmse", json_measure(nrmse));
    if (sample->row >= 0 && (batch->rows || batch->row_count > 1))
        json_object_set_new(report, "row", json_integer(batch->rows ? batch->rows[sample->row] : sample->row));
    return report;
}

static json_t *describe_worst_samples(const Court *court, const Reading *reading)
{
    json_t *worst = json_array();
    const Part *part = reading->parts[METRIC_NRMSE];
    if (!part || !part->errors.samples.count)
        return worst;
    const int count = part->errors.samples.count;
    double *left = arena_copy(court->arena, reading->nrmse.samples, count * sizeof *left);
    for (int place = 0; place < WORST_SAMPLES; place++) {
        int at = 0;
        for (int i = 1; i < count; i++)
            at = left[i] > left[at] ? i : at;
        if (left[at] == 0)
            break;
        json_array_append_new(worst, describe_sample(court->comparison, &part->errors.samples.items[at], left[at]));
        left[at] = 0;
    }
    return worst;
}

static void describe_reading(const Court *court, const Measures *measures, const Reading *reading, json_t *report)
{
    for (Metric metric = 0; metric < METRIC_COUNT; metric++)
        if (metric <= METRIC_NRMSE || !isnan(reading->metrics[metric]))
            json_object_set_new(report, metric_name(metric), json_measure(reading->metrics[metric]));
    if (reading->parts[METRIC_REL] && measures->parts.count > 1)
        json_object_set_new(report, "worst_part", json_name(reading->parts[METRIC_REL]->value->name));
    if (measures->sums.non_finite)
        json_object_set_new(report, "is_not_finite", json_true());
    json_object_set_new(report, "worst_samples", describe_worst_samples(court, reading));
}

static const char *kind_name(Kind kind, const Reading *reading)
{
    if (reading->are_scores)
        return "scores";
    if (kind == KIND_EMBEDDING)
        return "embedding";
    return kind == KIND_LABELS ? "labels" : "values";
}

/* ---- Weighing them ---- */

static void weigh(Court *court, double error, double limit, const char *finding)
{
    const double excess = error == 0 ? 0 : error / limit;
    if (!(error <= limit)) {
        court->verdict.passed = false;
        json_array_append_new(court->misses, json_name(finding));
    }
    if (excess > court->verdict.excess || !court->verdict.summary) {
        court->verdict.excess = excess;
        court->verdict.summary = finding;
    }
}

static void weigh_metric(Court *court, const Judged *judged, const Reading *reading, Metric metric, double most,
                         const char *circumstance)
{
    const double error = reading->metrics[metric];
    const bool is_count = metric == METRIC_L0 || metric == METRIC_TOP1 || metric == METRIC_MISMATCH;
    const bool is_squared =
        metric == METRIC_L2 || metric == METRIC_COS || metric == METRIC_KL || metric == METRIC_ROWCOS;
    if (!is_count && most > 0)
        court->verdict.smooth_excess =
            fmax(court->verdict.smooth_excess, is_squared ? sqrt(error / most) : error / most);
    const Part *part = reading->parts[metric];
    const char *where = part && part->value != judged->value
                            ? arena_format(court->arena, " in its part \"%s\"", part->value->name)
                            : "";
    weigh(court, error, most,
          arena_format(court->arena, "%s of \"%s\" is %.3g%s%s, and the limit %.3g", metric_name(metric),
                       judged->value->name, error, where, circumstance, most));
}

/* Zero if there is none. */
static double default_for(const Court *court, const Judged *judged, const Measures *measures, const Reading *reading,
                          Metric metric)
{
    const double limit = default_limit(limits_type(court->limits), metric);
    const double one_answer = 1.5; /* and room to spare, since among few samples one may change in a sound build */
    if (judged->meaning.kind == KIND_LABELS) {
        enum { FEWEST_TO_FORGIVE = 8 };
        const bool may_tie =
            judged->role == FOLLOWS_CHOICE && measures == &judged->shipped && measures->sums.count >= FEWEST_TO_FORGIVE;
        if (metric != METRIC_MISMATCH)
            return 0;
        return may_tie ? limit + one_answer / (double)measures->sums.count : limit;
    }
    switch (metric) {
    case METRIC_NRMSE:
        if (judged->are_boxes)
            return fmin(limit, MOST_FOR_BOXES);
        return reading->has_many_classes ? 2 * limit : limit;
    case METRIC_KL:
        return reading->are_scores ? limit : 0;
    case METRIC_MISMATCH:
        return reading->are_scores ? limit + one_answer / (double)measures->scores.rows : 0;
    default:
        return limit;
    }
}

static void weigh_non_finite(Court *court, const Judged *judged, const Measures *measures)
{
    if (measures->sums.non_finite)
        weigh(court, INFINITY, 1,
              arena_format(court->arena, "\"%s\" has %lld values that are not finite", judged->value->name,
                           (long long)measures->sums.non_finite));
}

/* What fails under any limit. */
static void weigh_ruin(Court *court, const Judged *judged, const Measures *measures)
{
    if (measures->has_wrong_shape)
        weigh(court, INFINITY, 1, arena_format(court->arena, "\"%s\" differs in shape", judged->value->name));
    weigh_non_finite(court, judged, measures);
    for (const Part *part = measures->parts.items; part < measures->parts.items + measures->parts.count; part++) {
        int channel;
        const double rel = part_sums_worst_channel(&part->sums, least_spread(judged, measures, part), &channel);
        if (rel > COLLAPSED_REL)
            weigh(court, rel, COLLAPSED_REL,
                  arena_format(court->arena, "channel %d of \"%s\" has collapsed: rel is %.3g, and the limit %g",
                               channel, part->value->name, rel, COLLAPSED_REL));
    }
}

/* Outputs need not differ where inputs hardly do. A few columns may be unused, and so nearly constant. */
static void weigh_columns(Court *court, const Judged *judged, const Measures *measures)
{
    const double least_variety = 0.25, most_lost = 1.0 / 6, lost = columns_lost(&measures->columns);
    if (court->input_variety >= least_variety && lost > most_lost)
        weigh(court, lost, most_lost,
              arena_format(court->arena,
                           "in %.0f%% of the columns of \"%s\", the error is as large as what they vary by", 100 * lost,
                           judged->value->name));
}

/* Null if the user set none, or the metric does not suit the tensor. */
static const Limit *own_limit(const Court *court, const Judged *judged, const Reading *reading, Metric metric)
{
    if (metric > METRIC_NRMSE && isnan(reading->metrics[metric]))
        return NULL;
    return limits_find(court->limits, judged->value->name, metric);
}

static void note_worst(Court *court, const Judged *judged, const Reading *reading, bool has_own_limit)
{
    Verdict *verdict = &court->verdict;
    const bool goes_by_rel = has_own_limit && !own_limit(court, judged, reading, METRIC_NRMSE);
    if (reading->metrics[METRIC_REL] > verdict->worst_rel) {
        verdict->worst_rel = reading->metrics[METRIC_REL];
        if (goes_by_rel && reading->parts[METRIC_REL])
            verdict->spread = part_sums_spread(&reading->parts[METRIC_REL]->sums);
    }
    if (reading->metrics[METRIC_NRMSE] > verdict->worst_nrmse) {
        verdict->worst_nrmse = reading->metrics[METRIC_NRMSE];
        if (!goes_by_rel)
            verdict->spread = reading->nrmse.spread;
    }
}

/* Gives whether any limit counts. */
static bool weigh_reading(Court *court, const Judged *judged, const Measures *measures, const Reading *reading)
{
    bool has_own_limit = false;
    for (Metric metric = 0; metric < METRIC_COUNT; metric++)
        has_own_limit |= own_limit(court, judged, reading, metric) != NULL;
    note_worst(court, judged, reading, has_own_limit);
    if (court->limits->none || (court->is_invented && !has_own_limit))
        return false;
    const bool is_replay = judged->role == FOLLOWS_CHOICE && measures == &judged->replayed;
    const char *circumstance = is_replay ? " with the reference's choices" : "";
    for (Metric metric = 0; metric < METRIC_COUNT; metric++) {
        const Limit *own = own_limit(court, judged, reading, metric);
        if (own) {
            weigh_metric(court, judged, reading, metric, own->most, circumstance);
        } else if (!has_own_limit && !court->limits->score && !isnan(reading->metrics[metric])) {
            const double most = default_for(court, judged, measures, reading, metric);
            if (most > 0)
                weigh_metric(court, judged, reading, metric, most, circumstance);
        }
    }
    if (!has_own_limit && !court->limits->score)
        weigh_columns(court, judged, measures);
    weigh_ruin(court, judged, measures);
    return true;
}

/* What a choice has reordered answers only to the limits that ask for it. */
static void weigh_reordered(Court *court, const Judged *judged, const Reading *reading)
{
    for (Metric metric = 0; metric < METRIC_COUNT; metric++) {
        const Limit *own = own_limit(court, judged, reading, metric);
        if (own && (own->output || (metric == METRIC_MISMATCH && judged->meaning.kind == KIND_LABELS)))
            weigh_metric(court, judged, reading, metric, own->most, "");
    }
    weigh_non_finite(court, judged, &judged->shipped);
}

static json_t *judge_tensor(Court *court, const Judged *judged)
{
    const Measures *decisive = judged->replayed.is_seen ? &judged->replayed : &judged->shipped;
    const Reading reading = take_reading(court, judged, decisive);
    json_t *report = json_pack("{so ss so}", "name", json_name(judged->value->name), "kind",
                               kind_name(judged->meaning.kind, &reading), "misses", court->misses = json_array());
    const bool counts = weigh_reading(court, judged, decisive, &reading);
    if (judged->shipped.is_seen && judged->replayed.is_seen) {
        const Reading shipped = take_reading(court, judged, &judged->shipped);
        if (counts)
            weigh_reordered(court, judged, &shipped);
        describe_reading(court, &judged->shipped, &shipped, report);
        json_t *replayed = json_object();
        describe_reading(court, decisive, &reading, replayed);
        json_object_set_new(report, "replayed", replayed);
    } else {
        describe_reading(court, decisive, &reading, report);
    }
    if (judged->role != PLAIN_OUTPUT)
        json_object_set_new(report, "choice", json_string(judged->role == FOLLOWS_CHOICE ? "follows" : "enters"));
    if (judged->integers)
        json_object_set_new(report, "agreement", json_real((double)judged->agreeing / (double)judged->integers));
    return report;
}

/* Two scores err for one to overtake the other, so the limit is twice theirs. Under the user's own limits it only
 * guards against picks that have little to do with the scores. */
static json_t *judge_choice(Court *court, const Choice *choice, const Regret *regret)
{
    const double least_for_boxes = 0.05; /* since overlaps nearly tie too */
    const Limits *limits = court->limits;
    const double value = regret_value(regret, choice);
    double most = 2 * default_limit(limits->chosen.count ? KILN_I8 : limits_type(limits), METRIC_NRMSE);
    if (suppresses_boxes(choice->node))
        most = fmax(most, least_for_boxes);
    json_t *report =
        json_pack("{so so so so}", "node", json_name(choice->node->name), "operator", json_name(choice->node->op_type),
                  "regret", json_measure(value), "misses", court->misses = json_array());
    if (!limits->none && !limits->score && !court->is_invented && value > most)
        weigh(court, value, most,
              arena_format(court->arena,
                           "\"%s\" (%s) picks worse than the reference: its regret is %.3g, and the limit %g",
                           choice->node->name, choice->node->op_type, value, most));
    return report;
}

Verdict comparison_verdict(Arena *arena, const Comparison *comparison, const Limits *limits, bool is_invented)
{
    Court court = {arena, comparison, limits, is_invented, .verdict = {.passed = true}};
    Arena *scratch = arena_create(arena);
    for (int i = 0; i < comparison->inputs.count; i++)
        court.input_variety = fmax(court.input_variety, probes_variety(scratch, &comparison->inputs.items[i]));
    arena_destroy(scratch);
    json_t *outputs = json_owned(arena, json_array()), *choices = json_owned(arena, json_array());
    for (int i = 0; i < comparison->tensors.count; i++) {
        const Judged *judged = &comparison->tensors.items[i];
        if (judged->shipped.is_seen || judged->replayed.is_seen)
            json_array_append_new(outputs, judge_tensor(&court, judged));
    }
    for (int i = 0; i < comparison->choices->all.count; i++) {
        const Choice *choice = &comparison->choices->all.items[i];
        if (comparison->has_replayed && !choice->is_nested)
            json_array_append_new(choices, judge_choice(&court, choice, &comparison->regrets[i]));
    }
    Verdict verdict = court.verdict;
    if (!verdict.summary)
        verdict.summary = arena_format(arena, "rel is at most %.3g, and no limit applies", verdict.worst_rel);
    verdict.report = json_owned(arena, json_pack("{sb sb si so sO sO}", "passed", verdict.passed, "verified",
                                                 !is_invented, "batches", comparison->batches.count, "summary",
                                                 json_name(verdict.summary), "outputs", outputs, "choices", choices));
    json_int_t samples = 0;
    for (int i = 0; i < comparison->batches.count; i++)
        samples += comparison->batches.items[i].row_count;
    json_object_set_new(verdict.report, "samples", json_integer(samples));
    return verdict;
}
