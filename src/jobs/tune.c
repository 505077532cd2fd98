/* The job that sweeps routes: it lowers the precision once, has workers try each route, and builds the winner. */
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "graph/hash.h"
#include "jobs/build.h"
#include "options/option_table.h"
#include "tune/cache.h"
#include "tune/sweep.h"
#include "tune/tactics.h"

static const char *const SEARCH_NAMES[] = {"fast", "full", "mixed", "sites"};

/* ---- Resuming ---- */

/* The header's options come first, so that those given now can replace them. */
static Status resume(Job *job, json_t **old_header, json_t **rows, Error *err)
{
    const Settings given = job->settings;
    if (!given.tuning.cache)
        return fail(err, KILN_BAD_USAGE, "--continue needs --cache");
    TRY(tuning_cache_read(job->arena, given.tuning.cache, old_header, rows, err));
    const json_t *files = json_object_get(*old_header, "files"), *options = json_object_get(*old_header, "options");
    job->model = job->model ? job->model : json_string_value(json_object_get(files, "onnx"));
    job->output = job->output ? job->output : json_string_value(json_object_get(files, "save_engine"));
    job->settings = settings_or_defaults(NULL);
    job->settings.arena = job->arena;
    job->settings.reporter = given.reporter;
    job->settings.configs = given.configs;
    for (size_t i = 0; i < json_array_size(options); i++) {
        const char *name, *value;
        if (!json_unpack(json_array_get(options, i), "[ss]", &name, &value) && !was_given(&given, name) &&
            strcmp(name, "plugin") != 0) /* a stored file loads no library */
            TRY(add_context(err, settings_assign(&job->settings, name, value, err), "%s", given.tuning.cache));
    }
    for (int i = 0; i < given.given.count; i++)
        TRY(settings_assign(&job->settings, given.given.items[i].option->name, given.given.items[i].value, err));
    return job->model
               ? KILN_OK
               : fail(err, KILN_BAD_DATA, "%s has no header; give the sweep's arguments again", given.tuning.cache);
}

/* ---- The expression ---- */

static Status read_expression(Job *job, Expression *expression, Error *err)
{
    const TuningSettings *tuning = &job->settings.tuning;
    Bytes file;
    if (!tuning->routes_file)
        return tuning->routes
                   ? add_context(err, expression_parse(job->arena, tuning->routes, expression, err), "--routes")
                   : KILN_OK;
    if (tuning->routes)
        return fail(err, KILN_BAD_USAGE, "give --routes or --routes-file, and not both");
    TRY(text_file_map(job->arena, tuning->routes_file, &file, err));
    const char *text = arena_format(job->arena, "%.*s", (int)file.size, file.size ? (const char *)file.data : "");
    return add_context(err, expression_parse(job->arena, text, expression, err), "%s", tuning->routes_file);
}

/* Unless the user chooses: that of the sweep which is resumed, or else sites, where no knobs were named. */
static SearchKind search_kind(const Settings *settings, const Expression *expression, const json_t *old_header)
{
    if (was_given(settings, "search"))
        return settings->tuning.search;
    const char *recorded = json_string_value(json_object_get(old_header, "searching_algorithm"));
    for (int kind = 0; kind < COUNT_OF(SEARCH_NAMES); kind++)
        if (recorded && !strcmp(recorded, SEARCH_NAMES[kind]))
            return kind;
    return expression->count ? FAST_SEARCH : SITE_SEARCH;
}

static Status outline_with(Arena *arena, const Build *build, Route route, Engine **engine, Outline *outline, Error *err)
{
    EngineOptions options = build->job->source.options;
    options.device.route = route;
    options.device.debug_dir = NULL;
    TRY(engine_create(arena, build->lowered.model, &options, engine, err));
    return engine_outline(arena, *engine, options.shapes.opt, outline, err);
}

static Status plan_id_with(const Build *build, Route route, uint64_t *id, Error *err)
{
    Arena *scratch = arena_create(build->job->arena);
    Engine *engine;
    Outline outline;
    TRY(outline_with(scratch, build, route, &engine, &outline, err));
    *id = outline_id(scratch, engine, &outline);
    arena_destroy(scratch);
    return KILN_OK;
}

/* The values that are worth trying, that the user has not pinned, and that change this model's plan. */
static Status choose_expression(const Build *build, SearchKind kind, Expression *expression, Error *err)
{
    const Route base = build->job->source.options.device.route;
    uint64_t usual, id;
    TRY(plan_id_with(build, base, &usual, err));
    for (Knob knob = 0; knob < KNOB_COUNT; knob++) {
        Term term = {knob, true, 1};
        const bool is_pinned =
            strstr(build->job->settings.route, arena_format(build->job->arena, "%s=", knob_info(knob)->name));
        if (is_pinned || base.choice[knob] || (knob == KNOB_EFFORT && kind == SITE_SEARCH))
            continue;
        for (int value = 1; knob_info(knob)->values[value]; value++) {
            Route route = base;
            route.choice[knob] = (uint8_t)value;
            if (!(knob_info(knob)->worth_trying >> value & 1))
                continue;
            TRY(plan_id_with(build, route, &id, err));
            if (id != usual)
                term.values[term.count++] = (uint8_t)value;
        }
        if (term.count > 1)
            PUSH(build->job->arena, *expression, term);
    }
    return KILN_OK;
}

/* Plans as the estimates would have them, whatever has been timed, so that a resumed search has the same order. */
static Status choose_moves(const Build *build, Sweep *sweep, Error *err)
{
    Job *job = build->job;
    Arena *scratch = arena_create(job->arena);
    Engine *engine;
    Outline outline;
    TRY(outline_with(scratch, build, sweep->base, &engine, &outline, err));
    sweep->moves = list_moves(job->arena, engine, &outline, &sweep->expression);
    json_object_set_new(job->report, "sites", describe_sites(job->arena, &sweep->moves));
    arena_destroy(scratch);
    return KILN_OK;
}

/* As they would be if none helped. */
static Routes each_move_alone(Arena *arena, const Sweep *sweep)
{
    Routes routes = {0};
    PUSH(arena, routes, default_route(&sweep->expression, sweep->base));
    for (int i = 0; i < sweep->moves.count; i++) {
        Route route = routes.items[0];
        if (route_pin(&route, sweep->moves.items[i].pin))
            PUSH(arena, routes, route);
    }
    return routes;
}

static Status list_routes(Job *job, const Sweep *sweep, Error *err)
{
    Routes routes = sweep->kind == SITE_SEARCH ? each_move_alone(job->arena, sweep)
                                               : one_at_a_time(job->arena, &sweep->expression, sweep->base);
    if (sweep->kind == FULL_SEARCH)
        TRY(all_combinations(job->arena, &sweep->expression, NULL, sweep->base, &routes, err));
    if (sweep->kind == MIXED_SEARCH)
        report(sweep->reporter, KILN_LOG_INFO, "These are the first phase; the second depends on their times");
    json_t *list = json_array();
    for (int i = 0; i < routes.count; i++)
        json_array_append_new(list,
                              json_string(expression_route_text(job->arena, &sweep->expression, &routes.items[i])));
    json_object_set_new(job->report, "routes", list);
    return KILN_OK;
}

/* ---- Setting out ---- */

/* Links are not followed, since a model's external data lies beside the link. */
static json_t *absolute(Arena *arena, const char *path)
{
    const char *folder = *path == '/' ? NULL : real_path(arena, ".");
    return json_name(folder ? arena_format(arena, "%s/%s", folder, path) : path);
}

/* Random inputs can drift where real ones would not, so there the default route's own error sets the limit. */
static Limit main_limit(const Build *build)
{
    const Limits *limits = &build->limits;
    if (limits->chosen.count)
        return limits->chosen.items[0];
    const double usual = build->samples.invented ? 1.5 * build->lowered.verdict.worst_nrmse : 0;
    return (Limit){NULL, METRIC_NRMSE,
                   fmax(default_limit(limits_type(limits), METRIC_NRMSE), isfinite(usual) ? usual : 0)};
}

static json_t *make_header(const Build *build, const Sweep *sweep)
{
    static const char *const algorithms[METRIC_COUNT] = {"Rel",  "L0",    "L1", "L2",       "LInf",      "Cosine",
                                                         "Top1", "NRMSE", "KL", "Mismatch", "RowCosine", "Ripple"};
    const Job *job = build->job;
    const Settings *settings = &job->settings;
    json_t *options = json_array(), *limits = json_array();
    for (const Assignment *given = settings->given.items; given < settings->given.items + settings->given.count;
         given++) {
        const char *name = given->option->name;
        const bool is_path = option_names_a_file(given->option) &&
                             (file_exists(given->value) || !strstr("data validate reference recipe", name));
        if (!strstr(" cache continue time-limit config ", arena_format(job->arena, " %s ", name)))
            json_array_append_new(
                options,
                json_pack("[s o]", name, is_path ? absolute(job->arena, given->value) : json_name(given->value)));
    }
    for (const Limit *limit = settings->limits.chosen.items;
         limit < settings->limits.chosen.items + settings->limits.chosen.count; limit++)
        json_array_append_new(limits, json_sprintf("%s:%s=%g", limit->output ? limit->output : "",
                                                   metric_name(limit->metric), limit->most));
    const Limit limit = main_limit(build);
    const Route usual = default_route(&sweep->expression, sweep->base);
    return json_owned(
        job->arena,
        json_pack("{ss ss s{sf sf sf} ss ss ss si ss so sO? so so s{so so} so}", "tuner_version", KILN_VERSION,
                  "accuracy_algorithm", algorithms[limit.metric], "accuracy_parameter", "atol", settings->limits.atol,
                  "rtol", settings->limits.rtol, "epsilon", limit.most, "searching_algorithm",
                  SEARCH_NAMES[sweep->kind], "tuning_expr", expression_text(job->arena, &sweep->expression),
                  "default_build_route", expression_route_text(job->arena, &sweep->expression, &usual),
                  TUNING_CACHE_KEY, TUNING_CACHE_VERSION, "model_hash",
                  arena_format(job->arena, "%016" PRIx64, model_hash(job->arena, job->source.model, "")), "device",
                  json_name(build->device), "precision", json_object_get(build->lowered.report, "precision"), "shapes",
                  describe_shapes(job->source.model, job->source.options.shapes.opt), "limits", limits, "files", "onnx",
                  absolute(job->arena, job->model), "save_engine", absolute(job->arena, job->output), "options",
                  options));
}

static Status prepare_workers(Build *build, const char *folder, Workers *workers, Error *err)
{
    Job *job = build->job;
    Arena *arena = job->arena;
    const Settings *settings = &job->settings;
    const Limit limit = main_limit(build);
    *workers = (Workers){.engine = arena_format(arena, "%s/lowered.kiln", folder),
                         .metric = metric_name(limit.metric),
                         .kept = settings->tuning.keeps_engines ? job->output : NULL,
                         .scratch = arena_format(arena, "%s/trial.kiln", folder),
                         .seconds = settings->tuning.trial_seconds,
                         .time_limit = settings->tuning.trial_limit};
    TRY(find_worker(arena, &workers->program, err));
    for (const Assignment *given = settings->given.items; given < settings->given.items + settings->given.count;
         given++) {
        const kiln_option_info *option = given->option;
        const char *argument = option->value ? arena_format(arena, "--%s=%s", option->name, given->value)
                                             : arena_format(arena, "--%s", option->name);
        const Forwarding forwarding = option_find(option->name)->forwarding;
        if (forwarding == NOT_FORWARDED || !strcmp(given->value, "false"))
            continue;
        if (!build->limits_on_data.score && (!strcmp(option->name, "score") || !strcmp(option->name, "max-drop")))
            continue;
        PUSH(arena, workers->building, argument);
        if (forwarding == TO_ALL_WORKERS)
            PUSH(arena, workers->inspecting, argument);
    }
    if (!settings->reference)
        PUSH(arena, workers->building, arena_format(arena, "--reference=%s", job->model));
    if (!settings->limits.chosen.count && !settings->limits.none && !settings->limits.score)
        PUSH(arena, workers->building,
             build->samples.invented ? arena_format(arena, "--max-error=nrmse=%g", limit.most)
                                     : arena_format(arena, "--max-error=%s", dtype_name(limits_type(&build->limits))));
    if (!settings->limits.chosen.count && settings->limits.score && !build->limits_on_data.score)
        PUSH(arena, workers->building, "--max-error=none"); /* the winner's score on the validation data decides */
    if (job->source.options.device.timing_cache)
        PUSH(arena, workers->building,
             arena_format(arena, "--timing-cache=%s", job->source.options.device.timing_cache));
    return build_write_engine(build, workers->engine, err);
}

/* ---- The final ---- */

enum { MOST_FINALISTS = 4 };

static bool has_plan_of(Trial *const *finalists, int count, const Trial *trial)
{
    for (int i = 0; i < count; i++)
        if (finalists[i] == trial ||
            (trial->plan_id && finalists[i]->plan_id && !strcmp(trial->plan_id, finalists[i]->plan_id)))
            return true;
    return false;
}

/* The default route, if it was tried and passed, and then the fastest others that seemed to beat it. */
static int choose_finalists(const Sweep *sweep, Trial **finalists, bool *has_default)
{
    const Route usual = default_route(&sweep->expression, sweep->base);
    Trial *const end = sweep->trials.items + sweep->trials.count;
    int count = 0;
    for (Trial *trial = sweep->trials.items; trial < end; trial++)
        if (isfinite(trial->milliseconds) && route_equal(&trial->route, &usual))
            finalists[count++] = trial;
    const double slowest = (*has_default = count) ? finalists[0]->milliseconds : INFINITY;
    for (; count < MOST_FINALISTS; count++) {
        Trial *best = NULL;
        for (Trial *trial = sweep->trials.items; trial < end; trial++)
            if (trial->milliseconds < (best ? best->milliseconds : slowest) && !has_plan_of(finalists, count, trial))
                best = trial;
        if (!(finalists[count] = best))
            break;
    }
    return count;
}

static Status hold_final(const Build *build, const Sweep *sweep, const Trial **winner, Error *err)
{
    Job *job = build->job;
    Trial *finalists[MOST_FINALISTS];
    bool has_default;
    const int count = choose_finalists(sweep, finalists, &has_default);
    *winner = count ? finalists[0] : NULL;
    if (count < 2)
        return KILN_OK;
    Arena *scratch = arena_create(job->arena);
    Engine *engines[MOST_FINALISTS];
    double times[MOST_FINALISTS];
    EngineOptions options = job->source.options;
    for (int i = 0; i < count; i++) {
        options.device.route = finalists[i]->route;
        TRY(engine_create(scratch, build->lowered.model, &options, &engines[i], err));
        TRY(tune_and_compile(scratch, engines[i], err));
    }
    const Samples random = samples_invent(scratch, build->lowered.model, options.shapes.opt);
    TRY(time_in_turn(scratch, engines, count, random.invented, job->settings.timing.duration, times, err));
    arena_destroy(scratch);
    double least = has_default ? NOISE_MARGIN * times[0] : INFINITY;
    for (int i = 0; i < count; i++) {
        finalists[i]->final_milliseconds = times[i];
        *winner = times[i] < least ? finalists[i] : *winner;
        least = fmin(least, times[i]);
    }
    return KILN_OK;
}

static void report_trials(Job *job, const Sweep *sweep, const Trial *winner)
{
    json_t *rows = json_array();
    for (const Trial *trial = sweep->trials.items; trial < sweep->trials.items + sweep->trials.count; trial++) {
        json_t *row = json_copy(trial->row);
        if (trial->final_milliseconds > 0)
            json_object_set_new(row, "final_time", json_real(trial->final_milliseconds));
        json_array_append_new(rows, row);
    }
    json_object_update_new(job->report,
                           json_pack("{so ss? sO sO sb}", "trials", rows, "route", winner ? winner->text : NULL,
                                     "tuning_expr", json_object_get(sweep->header, "tuning_expr"),
                                     "default_build_route", json_object_get(sweep->header, "default_build_route"),
                                     "is_complete", !sweep->was_cut_short));
}

static Status sweep_and_build(Build *build, Sweep *sweep, const json_t *old_header, const char *folder, Error *err)
{
    Job *job = build->job;
    sweep->header = make_header(build, sweep);
    if (old_header)
        TRY(tuning_cache_match(sweep->cache, old_header, sweep->header, err));
    if (sweep->cache)
        TRY(tuning_cache_begin(job->arena, sweep->cache, sweep->header, sweep->finished, err));
    TRY(prepare_workers(build, folder, &sweep->workers, err));
    TRY(sweep_run(sweep, err));
    if (sweep->was_cut_short)
        report(sweep->reporter, KILN_LOG_WARNING, "the time limit ended the sweep after %d of %d routes",
               sweep->trials.count, sweep->planned);
    const Trial *winner;
    TRY(hold_final(build, sweep, &winner, err));
    report_trials(job, sweep, winner);
    if (!winner)
        return fail(err, KILN_CHECK_MISSED, "no route passed; the first gave: %s",
                    json_string_value(json_object_get(sweep->trials.items[0].row, "error_message")));
    job->source.options.device.route = winner->route;
    TRY(build_check(build, err));
    TRY(build_conclude(build, err));
    return build_write(build, err);
}

Status tune_job(Job *job, Error *err)
{
    const Settings *settings = &job->settings;
    json_t *old_header = NULL;
    Sweep sweep = {job->arena, &settings->reporter};
    if (settings->tuning.continues)
        TRY(resume(job, &old_header, &sweep.finished, err));
    if (!job->model || (!job->output && !settings->tuning.is_dry))
        return fail(err, KILN_BAD_USAGE, "tune needs a model and an output, unless it continues from a cache");
    TRY(read_expression(job, &sweep.expression, err));
    TRY(source_open(job->arena, job->model, settings, &job->source, err));
    sweep.kind = search_kind(settings, &sweep.expression, old_header);
    sweep.cache = settings->tuning.cache;
    sweep.deadline = settings->time_limit > 0 ? clock_seconds() + settings->time_limit : 0;
    if (settings->tuning.is_dry && sweep.expression.count && sweep.kind != SITE_SEARCH)
        return list_routes(job, &sweep, err);

    const char *folder;
    TRY(temporary_folder(job->arena, &folder, err));
    DeviceOptions *device = &job->source.options.device;
    if (!device->timing_cache && !cache_folder(job->arena)) /* the workers and the winner must agree on tactics */
        device->timing_cache = arena_format(job->arena, "%s/timings.jsonl", folder);
    const Route given = device->route;
    device->route = default_route(&sweep.expression, given);
    Build build = {job, .is_for_engine = true};
    TRY(build_lower(&build, err));
    sweep.base = device->route;
    const char *recorded = json_string_value(json_object_get(old_header, "tuning_expr"));
    if (!sweep.expression.count && recorded && *recorded) /* another release might choose other knobs */
        TRY(add_context(err, expression_parse(job->arena, recorded, &sweep.expression, err), "%s", sweep.cache));
    if (!sweep.expression.count && !recorded)
        TRY(choose_expression(&build, sweep.kind, &sweep.expression, err));
    if (sweep.kind == SITE_SEARCH)
        TRY(choose_moves(&build, &sweep, err));
    return settings->tuning.is_dry ? list_routes(job, &sweep, err)
                                   : sweep_and_build(&build, &sweep, old_header, folder, err);
}
