/* One trial. A worker is the command itself: "inspect" tells which plan a route gives, and "build" checks and times it.
 */
#include <dlfcn.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/process.h"
#include "base/read_files.h"
#include "tune/sweep.h"

enum { CHECK_MISSED = 3 }; /* the command's exit status */

Status find_worker(Arena *arena, const char **program, Error *err)
{
    static const char *const places[] = {"kiln", "../bin/kiln", "../../bin/kiln"};
    Dl_info library;
    if ((*program = getenv("KILN_WORKER")))
        return KILN_OK;
    const char *path = dladdr(places, &library) ? library.dli_fname : "", *name = basename(path);
    for (int i = 0; i < COUNT_OF(places); i++)
        if (file_exists(*program = arena_format(arena, "%.*s%s", (int)(name - path), path, places[i])))
            return KILN_OK;
    return fail(err, KILN_IO_FAILED, "trials need the kiln command, which is not beside %s; set KILN_WORKER to it",
                path);
}

typedef struct Answer {
    json_t *report;
    const char *fault; /* null if the worker gave a result */
    bool has_missed;
} Answer;

static const char *describe_fault(Arena *arena, const Finished *finished, double time_limit)
{
    if (finished->timed_out)
        return arena_format(arena, "it had not ended after %g s", time_limit);
    if (finished->signal)
        return arena_format(arena, "it was ended by signal %d (%s)", finished->signal, strsignal(finished->signal));
    const char *message = strstr(finished->output, "kiln: error: ");
    return message ? arena_format(arena, "%.*s", (int)strcspn(message, "\n"), message)
                   : arena_format(arena, "it exited with %d, and gave no result", finished->status);
}

static Status ask(const Sweep *sweep, const Trial *trial, const char *job, Names more, Answer *answer, Error *err)
{
    Arena *arena = sweep->arena;
    const char *const first[] = {
        sweep->workers.program,          job, sweep->workers.engine, "--json", "--quiet", "--route",
        route_text(arena, &trial->route)};
    const char **arguments = NEW_ARRAY(arena, const char *, COUNT_OF(first) + more.count + 1);
    for (int i = 0; i < COUNT_OF(first) + more.count; i++)
        arguments[i] = i < COUNT_OF(first) ? first[i] : more.items[i - COUNT_OF(first)];
    Finished finished;
    TRY(process_run(arena,
                    &(Spawn){arguments, true, sweep->workers.time_limit, sweep->reporter, "Tuning", sweep->trials.count,
                             sweep->planned},
                    &finished, err));
    const char *start = strchr(finished.output, '{');
    const bool has_ended = !finished.signal && (!finished.status || finished.status == CHECK_MISSED);
    answer->report = has_ended && start ? json_owned(arena, json_loads(start, JSON_DISABLE_EOF_CHECK, NULL)) : NULL;
    answer->has_missed = finished.status == CHECK_MISSED;
    answer->fault = answer->report ? NULL : describe_fault(arena, &finished, sweep->workers.time_limit);
    return KILN_OK;
}

Status identify_plan(const Sweep *sweep, Trial *trial, Error *err)
{
    Answer answer;
    TRY(ask(sweep, trial, "inspect", sweep->workers.inspecting, &answer, err));
    trial->plan_id = json_string_value(json_object_get(answer.report, "plan_id"));
    return KILN_OK;
}

static Status build(const Sweep *sweep, const Trial *trial, int number, bool is_timed, Answer *answer, Error *err)
{
    const Workers *workers = &sweep->workers;
    Arena *arena = sweep->arena;
    Names more = {0};
    for (int i = 0; i < workers->building.count; i++)
        PUSH(arena, more, workers->building.items[i]);
    const char *output = workers->kept ? arena_format(arena, "%s.iter%d", workers->kept, number) : workers->scratch;
    TRY(read_files_protect(output, err));
    PUSH(arena, more, arena_format(arena, "--output=%s", output));
    if (is_timed)
        PUSH(arena, more, arena_format(arena, "--time=%g", fmax(workers->seconds, 1e-6))); /* zero would not time it */
    return ask(sweep, trial, "build", more, answer, err);
}

/* An output that is not finite fails even where no limit is set. */
static json_t *row_of(const Answer *answer, const char *metric)
{
    json_t *check = json_object_get(answer->report, "check"), *losses = check ? json_object() : json_null(), *output;
    const char *fault = answer->fault ? answer->fault : check ? NULL : "it gave no check";
    const bool has_crashed = fault;
    size_t i;
    json_array_foreach(json_object_get(check, "outputs"), i, output)
    {
        json_object_set(losses, json_string_value(json_object_get(output, "name")), json_object_get(output, metric));
        if (json_is_true(json_object_get(output, "is_not_finite")))
            fault = "an output is not finite";
    }
    if (check && answer->has_missed)
        fault = json_string_value(json_object_get(check, "summary"));
    json_t *time = fault ? NULL : json_object_get(json_object_get(answer->report, "latency_ms"), "median");
    return json_pack("{sb so so sO?}", "crash", has_crashed, "error_message", json_name(fault ? fault : ""),
                     "accuracy_loss", losses, "gpu_time", time);
}

Status run_trial(const Sweep *sweep, Trial *trial, int number, Error *err)
{
    TRY(identify_plan(sweep, trial, err));
    const Trial *twin = NULL;
    for (const Trial *other = sweep->trials.items; other < sweep->trials.items + sweep->trials.count; other++)
        if (trial->plan_id && other->plan_id && !strcmp(other->plan_id, trial->plan_id) &&
            !json_is_true(json_object_get(other->row, "crash")))
            twin = other;
    Answer answer = {0};
    if (!twin || sweep->workers.kept)
        TRY(build(sweep, trial, number, !twin, &answer, err));
    trial->row = json_owned(sweep->arena, json_pack("{si ss}", "iter", number, "build_route", trial->text));
    json_object_update_missing_new(trial->row, twin ? json_incref(twin->row) : row_of(&answer, sweep->workers.metric));
    return KILN_OK;
}
