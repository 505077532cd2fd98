/* Which precision to ship. Each row of the table is a build that writes nothing, so its command gives the same engine.
 */
#include <math.h>
#include <string.h>

#include "cpu/cpu.h"
#include "jobs/build.h"
#include "jobs/command_line.h"
#include "jobs/page.h"
#include "ops/traits.h"

/* Times this close count as a tie, which the smaller error wins. */
static const double TIE = 1.1;

typedef struct Precision {
    const char *name;
    const char *precision, *weights; /* build's options; the second may be null */
} Precision;

static const Precision PRECISIONS[] = {
    {"fp32", "fp32"},
    {"tf32", "tf32"},
    {"fp16", "fp16"},
    {"bf16", "bf16"},
    {"int8", "int8"},
    {"fp8", "fp8"},
    {"int8-weights", "fp16", "int8"},
    {"int4-weights", "fp16", "int4"},
    {"auto", "auto"},
};

typedef struct Row {
    const Precision *precision;
    const Reporter *reporter; /* the user's */
    json_t *report;
    Job job; /* its arena is null once the build has been let go */
    Build build;
    bool passes;
    double milliseconds, error;
} Row;

typedef struct Choosing {
    Job *job;
    Build opened; /* the data, the reference and the limits, as any build has them */
    Hardware hardware;
    Samples judged; /* the same for every row, and none that a row was fitted to if the data allows */
    Judge *judge;
    Row rows[COUNT_OF(PRECISIONS)];
    int count;
} Choosing;

/* ---- Which rows ---- */

static int64_t weight_count(const Node *layer)
{
    const Value *weight = node_input(layer, 1);
    while (weight && node_is_any(weight->producer, " Cast Identity Transpose "))
        weight = node_input(weight->producer, 0);
    return weight && weight->constant ? shape_count(&weight->constant->shape) : 0;
}

static bool is_mostly_convolutions(const Model *model)
{
    int64_t linear = 0, convolutional = 0;
    for (const Node *node = model->graph->first; node; node = node->next)
        if (node_has(node, OP_LAYER))
            *(node_has(node, OP_CONVOLVES) ? &convolutional : &linear) += weight_count(node);
    return convolutional > linear;
}

static bool is_named(const Names *names, const char *name)
{
    for (int i = 0; i < names->count; i++)
        if (!strcmp(names->items[i], name))
            return true;
    return false;
}

/* Null if it is worth trying. Whoever names a precision gets it, unless its error cannot be measured. */
static const char *reason_to_skip(const Choosing *choosing, const Precision *precision)
{
    const Job *job = choosing->job;
    const bool is_on_cpu = job->source.options.backend == &cpu_backend;
    const bool is_tf32 = !strcmp(precision->name, "tf32");
    if (is_tf32 && is_on_cpu)
        return job->settings.target ? "only a GPU can measure its error" : "only a GPU has it";
    if (job->settings.precisions.count)
        return NULL;
    const bool is_for_gpu = !is_on_cpu || job->settings.target;
    const bool needs_ampere = is_tf32 || !strcmp(precision->name, "bf16");
    if (is_for_gpu && needs_ampere && !choosing->hardware.has_bf16)
        return "this GPU has no tensor cores for it";
    if (is_for_gpu && !strcmp(precision->name, "fp8") && !choosing->hardware.has_fp8)
        return "this GPU has no tensor cores for it";
    if (precision->weights && is_mostly_convolutions(job->source.model))
        return "it is for linear layers, and most of the weights are in convolutions";
    return NULL;
}

/* ---- One row ---- */

/* What a build says of its own progress would bury the table. */
static void log_for_row(void *user, kiln_log_level level, const char *message)
{
    const Row *row = user;
    report(row->reporter, level == KILN_LOG_INFO ? KILN_LOG_DEBUG : level, "%s: %s", row->precision->name, message);
}

static bool show_progress_of_row(void *user, const char *task, int64_t done, int64_t total)
{
    const Reporter *reporter = ((const Row *)user)->reporter;
    return !reporter->progress || reporter->progress(reporter->user, task, done, total);
}

/* From C and Python a job may be given options that it does not take, and those must not reach the builds. */
static Status settle_settings(const Job *parent, Row *row, Error *err)
{
    Settings *settings = &row->job.settings;
    *settings = settings_or_defaults(NULL);
    settings->arena = row->job.arena;
    settings->reporter = (Reporter){log_for_row, show_progress_of_row, row};
    for (int i = 0; i < parent->settings.given.count; i++) {
        const Assignment *given = &parent->settings.given.items[i];
        if (is_for_build(given->option))
            TRY(settings_assign(settings, given->option->name, given->value, err));
    }
    TRY(settings_assign(settings, "precision", row->precision->precision, err));
    if (row->precision->weights)
        TRY(settings_assign(settings, "weights", row->precision->weights, err));
    return KILN_OK;
}

static Status start_row(const Job *parent, Row *row, Error *err)
{
    Job *job = &row->job;
    Arena *arena = arena_create(parent->arena);
    *job = (Job){arena, .model = parent->model, .source = parent->source, .report = json_owned(arena, json_object())};
    TRY(settle_settings(parent, row, err));
    job->source.arena = arena;
    job->source.settings = &job->settings;
    job->source.options.device.reporter = job->settings.reporter;
    if (job->settings.wants_tf32)
        TRY(route_parse(&job->source.options.device.route, "-tf32=on", err));
    row->build = (Build){job, .is_for_engine = true};
    return KILN_OK;
}

static void let_go(Row *row)
{
    arena_destroy(row->job.arena);
    row->job.arena = NULL;
}

static void skip(Row *row, const char *reason)
{
    json_object_set_new(row->report, "outcome", json_string("skipped"));
    json_object_set_new(row->report, "summary", json_name(reason));
    let_go(row);
}

static Status measure_cost(const Choosing *choosing, Row *row, Error *err)
{
    const double usual_seconds = 0.5;
    const Settings *settings = &choosing->job->settings;
    const double seconds = was_given(settings, "duration") ? settings->timing.duration : usual_seconds;
    Arena *scratch = arena_create(row->job.arena);
    json_t *timed = json_owned(scratch, json_object());
    Engine *engine = row->build.lowered.engine;
    const Shape *shapes = row->job.source.options.shapes.opt;
    if (settings->target) {
        const Destination destination = build_destination(&row->build);
        TRY(engine_for_target(scratch, &destination, row->build.lowered.model, engine, &engine, err));
        TRY(estimate_engine(scratch, engine, timed, err));
    } else {
        const Samples random = samples_invent(scratch, engine_model(engine), shapes);
        const TimingOptions timing = {seconds / 2, seconds, .is_brief = true};
        TRY(time_engine(scratch, engine, random.invented, &timing, timed, err));
    }
    row->milliseconds = json_number_value(json_object_get(json_object_get(timed, "latency_ms"), "median"));
    Outline outline;
    TRY(engine_outline(scratch, engine, shapes, &outline, err));
    json_object_set_new(row->report, "milliseconds", json_measure(row->milliseconds));
    json_object_set_new(row->report, "memory", describe_memory(&outline));
    arena_destroy(scratch);
    return KILN_OK;
}

/* Of the worst output. After a choice, such as a TopK, that is with the reference's selections. */
static void note_worst(const json_t *check, const char *metric, json_t *errors)
{
    const json_t *outputs = json_object_get(check, "outputs");
    double worst = -1;
    for (size_t i = 0; i < json_array_size(outputs); i++) {
        const json_t *output = json_array_get(outputs, i), *replayed = json_object_get(output, "replayed");
        const json_t *value = json_object_get(replayed ? replayed : output, metric);
        if (value)
            worst = fmax(worst, json_is_number(value) ? json_number_value(value) : INFINITY);
    }
    if (worst >= 0)
        json_object_set_new(errors, metric, json_measure(worst));
}

/* A build's own check takes all of the data for floats, and a share for 8 bits, so rows are measured again alike.
 * A score is always for the same samples, and may be slow. */
static Status measure_errors(const Choosing *choosing, Row *row, Error *err)
{
    static const Metric metrics[] = {METRIC_NRMSE,    METRIC_REL,    METRIC_KL,
                                     METRIC_MISMATCH, METRIC_ROWCOS, METRIC_RIPPLE};
    Verdict verdict = row->build.lowered.verdict;
    if (!json_object_get(verdict.report, "score"))
        TRY(judge_engine(row->job.arena, choosing->judge, row->build.lowered.engine, &verdict, err));
    row->error = verdict.worst_nrmse;
    json_t *errors = json_owned(row->job.arena, json_object());
    json_object_set(row->report, "errors", errors);
    for (int i = 0; i < COUNT_OF(metrics); i++)
        note_worst(verdict.report, metric_name(metrics[i]), errors);
    const json_t *score = json_object_get(verdict.report, "score");
    if (score) {
        json_object_set(row->report, "score", json_object_get(score, "candidate"));
        json_object_set(choosing->job->report, "reference_score", json_object_get(score, "reference"));
    }
    return KILN_OK;
}

static void copy_keys(json_t *to, const json_t *from, const char *const *keys)
{
    for (; *keys; keys++)
        if (json_object_get(from, *keys))
            json_object_set(to, *keys, json_object_get(from, *keys));
}

static bool has_quantized_nothing(const Row *row)
{
    const DType type = row->job.settings.lowering.precision;
    const json_t *lowering = row->build.lowered.report;
    return (type == KILN_I8 || type == KILN_E4M3) && !row->precision->weights &&
           !json_integer_value(json_object_get(lowering, "quantized_products"));
}

static Status try_row(const Choosing *choosing, Row *row, Error *err)
{
    report(row->reporter, KILN_LOG_INFO, "Trying %s", row->precision->name);
    TRY(start_row(choosing->job, row, err));
    const Status lowering = build_lower(&row->build, err);
    if (lowering == KILN_BAD_USAGE || lowering == KILN_UNSUPPORTED) {
        skip(row, err->message);
        return KILN_OK;
    }
    TRY(lowering);
    if (has_quantized_nothing(row)) {
        skip(row, "no layer gains from it");
        return KILN_OK;
    }
    const Status checking = build_conclude(&row->build, err);
    if (checking != KILN_CHECK_MISSED)
        TRY(checking);
    row->passes = checking == KILN_OK;
    copy_keys(row->report, json_object_get(row->job.report, "check"),
              (const char *[]){"outcome", "summary", "independent", "why_not_independent", NULL});
    copy_keys(row->report, row->job.report, (const char *[]){"products", "quantized_products", "widened", NULL});
    TRY(measure_cost(choosing, row, err));
    return measure_errors(choosing, row, err);
}

/* ---- The table ---- */

static double fastest_time(const Choosing *choosing)
{
    double fastest = INFINITY;
    for (const Row *row = choosing->rows; row < choosing->rows + choosing->count; row++)
        if (row->passes)
            fastest = fmin(fastest, row->milliseconds);
    return fastest;
}

static bool is_in_the_running(const Choosing *choosing, const Row *row)
{
    return row->passes && row->milliseconds <= TIE * fastest_time(choosing);
}

/* Null if none passes. */
static Row *best_row(Choosing *choosing)
{
    Row *best = NULL;
    for (Row *row = choosing->rows; row < choosing->rows + choosing->count; row++)
        if (is_in_the_running(choosing, row) && (!best || row->error < best->error))
            best = row;
    return best;
}

static Status add_row(Choosing *choosing, const Precision *precision, Error *err)
{
    Job *job = choosing->job;
    Row *row = &choosing->rows[choosing->count++];
    json_t *options =
        json_owned(job->arena, json_pack("{ss ss*}", "precision", precision->precision, "weights", precision->weights));
    *row = (Row){precision, &job->settings.reporter,
                 json_owned(job->arena, json_pack("{ss sO so}", "name", precision->name, "options", options, "command",
                                                  json_name(build_command_line(job, options))))};
    json_array_append(json_object_get(job->report, "precisions"), row->report);
    const char *reason = reason_to_skip(choosing, precision);
    if (reason)
        skip(row, reason);
    else
        TRY(add_context(err, try_row(choosing, row, err), "in %s", precision->name));
    /* Only the page needs an engine later, and only the winner's. */
    for (Row *other = choosing->rows; other <= row; other++)
        if (!job->settings.page || !is_in_the_running(choosing, other))
            let_go(other);
    return KILN_OK;
}

static Status find_hardware(Choosing *choosing, Error *err)
{
    Job *job = choosing->job;
    Arena *scratch = arena_create(job->arena);
    const Destination destination = build_destination(&choosing->opened);
    Engine *engine;
    TRY(engine_create(scratch, job->source.model, &job->source.options, &engine, err));
    if (destination.target)
        TRY(engine_for_target(scratch, &destination, job->source.model, engine, &engine, err));
    choosing->hardware = engine_selector(engine)->hardware;
    if (destination.target)
        json_object_update_new(job->report, json_pack("{ss so}", "target", destination.target, "estimated_for",
                                                      json_name(choosing->hardware.name)));
    arena_destroy(scratch);
    return KILN_OK;
}

static Status find_judged_samples(Choosing *choosing, Error *err)
{
    Job *job = choosing->job;
    const Settings *settings = &job->settings;
    Samples *samples = &choosing->judged;
    *samples = choosing->opened.samples;
    if (settings->validate)
        TRY(source_samples(&job->source, settings->validate, samples, err));
    Inventory inventory;
    TRY(take_inventory(job->arena, samples, &settings->reporter, &inventory, err));
    const char *saved = choosing->opened.reference.saved_outputs;
    const Shares shares = shares_with(held_out_share(settings), saved, job->source.model, &job->source.options);
    const bool may_split = !settings->validate && !settings->limits.score && (!saved || is_folder(saved));
    DataSplit split = {0};
    if (may_split && shares.held_out > 0) {
        EngineOptions splitting = job->source.options;
        splitting.warns_outside_range = false;
        TRY(split_data(job->arena, &inventory, &shares, &splitting, &split, err));
    }
    const char *origin = settings->validate ? "validate" : "data";
    if (split.held_out_count) {
        *samples = split.held_out;
        origin = "held out";
    }
    const json_int_t count = split.held_out_count ? split.held_out_count : inventory.sample_count;
    json_object_set_new(job->report, "samples", json_pack("{sI ss}", "count", count, "from", origin));
    return create_judge(job, &choosing->opened.reference, samples, &choosing->opened.limits, &choosing->judge, err);
}

static Status open_choosing(Choosing *choosing, Error *err)
{
    Job *job = choosing->job;
    const Settings *settings = &job->settings;
    if (job->source.record)
        return fail(err, KILN_BAD_USAGE, "choose takes an ONNX file, and %s is an engine", job->model);
    if (!settings->data)
        return fail(err, KILN_BAD_USAGE, "choose needs --data, to measure the errors on");
    TRY(build_open(&choosing->opened, err));
    json_object_update_new(job->report,
                           json_pack("{so sb ss so s[]}", "device", json_name(choosing->opened.device), "is_estimate",
                                     settings->target != NULL, "limits", limits_origin(&settings->limits), "shapes",
                                     describe_shapes(job->source.model, job->source.options.shapes.opt), "precisions"));
    TRY(find_hardware(choosing, err));
    return find_judged_samples(choosing, err);
}

/* The page is that of the winner's build, with the table before the rest. */
static Status write_choice(Choosing *choosing, const Row *best, Error *err)
{
    Job *job = choosing->job;
    PageSubject subject = {.samples = &choosing->opened.samples};
    json_t *findings = json_owned(job->arena, json_object());
    if (best) {
        subject = build_page_subject(&best->build);
        json_object_update(findings, best->job.report);
    }
    json_object_update(findings, job->report);
    return write_page(job, findings, &subject, err);
}

Status choose_job(Job *job, Error *err)
{
    /* In the arena, since the rows' engines report through it for as long as they last. */
    Choosing *choosing = NEW(job->arena, Choosing);
    choosing->job = job;
    choosing->opened = (Build){job, .is_for_engine = true};
    TRY(open_choosing(choosing, err));
    const Names *named = &job->settings.precisions;
    for (const Precision *precision = PRECISIONS; precision < PRECISIONS + COUNT_OF(PRECISIONS); precision++) {
        const bool is_wanted = named->count ? is_named(named, precision->name) : strcmp(precision->name, "auto") != 0;
        if (is_wanted)
            TRY(add_row(choosing, precision, err));
    }
    const Row *best = best_row(choosing);
    json_object_set_new(job->report, "choice", best ? json_string(best->precision->name) : json_null());
    if (best) {
        json_object_set_new(best->report, "chosen", json_true());
        copy_keys(job->report, best->report, (const char *[]){"command", "options", NULL});
    }
    if (job->settings.page)
        TRY(write_choice(choosing, best, err));
    return best ? KILN_OK : fail(err, KILN_CHECK_MISSED, "no precision that was tried passes the accuracy check");
}
