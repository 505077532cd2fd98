#include "measure/score.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "base/process.h"

/* The last number that starts a word, so that "mAP50: 0.34" gives 0.34. */
static double last_number(const char *text)
{
    double last = NAN;
    for (const char *at = text; *at; at++) {
        char *end = NULL;
        const bool starts = at == text || (!isalnum((unsigned char)at[-1]) && at[-1] != '_');
        const double number = starts && strchr("+-.0123456789", *at) ? strtod(at, &end) : NAN;
        if (isfinite(number) && end > at) {
            last = number;
            at = end - 1;
        }
    }
    return last;
}

Status run_score(Arena *arena, const char *command, const char *folder, const Reporter *reporter, double *score,
                 Error *err)
{
    const char *gap = strstr(command, "{}");
    const char *script = gap ? arena_format(arena, "%.*s\"$1\"%s", (int)(gap - command), command, gap + 2)
                             : arena_format(arena, "%s \"$1\"", command);
    Finished finished;
    TRY(process_run(
        arena, &(Spawn){(const char *[]){"/bin/sh", "-c", script, "sh", folder, NULL}, .reporter = reporter, "Scoring"},
        &finished, err));
    if (finished.signal || finished.status)
        return fail(err, KILN_BAD_DATA, "the score command \"%s\" ended with %s %d", command,
                    finished.signal ? "signal" : "status", finished.signal ? finished.signal : finished.status);
    if (isnan(*score = last_number(finished.output)))
        return fail(err, KILN_BAD_DATA, "the score command \"%s\" printed no number", command);
    return KILN_OK;
}

void weigh_scores(Arena *arena, double reference, double candidate, const Limits *limits, Verdict *verdict)
{
    const double drop = reference - candidate, excess = drop > 0 ? drop / limits->most_drop : 0;
    if (excess > verdict->excess || verdict->excess == 0) {
        verdict->excess = excess;
        verdict->summary = arena_format(arena, "the score goes from %.5g to %.5g, and may drop by %g", reference,
                                        candidate, limits->most_drop);
    }
    verdict->passed &= drop <= limits->most_drop;
    json_object_update_new(verdict->report, json_pack("{sb so s{sf sf sf}}", "passed", verdict->passed, "summary",
                                                      json_name(verdict->summary), "score", "reference", reference,
                                                      "candidate", candidate, "max_drop", limits->most_drop));
}
