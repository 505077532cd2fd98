#include "precision/search/screen.h"

#include <math.h>

#include "cpu/cpu.h"

enum { MOST_BATCHES = 4, LEAST_SAVING = 4 }; /* the few are at most a quarter of all */

/* The few are among the worst, so all of the data should not fare much worse than they do. */
static const double MOST_RATIO = 1.5;

static Selection selection_at(const Samples *samples, int index)
{
    return samples->selected.count ? samples->selected.items[index] : (Selection){index};
}

/* Gives whether it was new. */
static bool mark_batch(const Samples *samples, int batch, bool *is_taken)
{
    for (int i = 0; i < samples_count(samples); i++)
        if (selection_at(samples, i).batch == batch && !is_taken[i])
            return is_taken[i] = true;
    return false;
}

/* Gives how many it marked. A few samples may hold all of the error. */
static int mark_worst_batches(const Samples *samples, const Verdict *verdict, int most, bool *is_taken)
{
    const json_t *outputs = json_object_get(verdict->report, "outputs");
    int count = 0;
    for (size_t i = 0; i < json_array_size(outputs); i++) {
        const json_t *output = json_array_get(outputs, i), *replayed = json_object_get(output, "replayed");
        if (!json_array_size(json_object_get(output, "misses")))
            continue;
        const json_t *worst = json_object_get(replayed ? replayed : output, "worst_samples");
        for (size_t j = 0; j < json_array_size(worst); j++) {
            const int batch = (int)json_integer_value(json_object_get(json_array_get(worst, j), "batch"));
            count += mark_batch(samples, batch, is_taken);
            if (count == most)
                return count;
        }
    }
    return count;
}

static Samples few_of(Arena *arena, const Samples *samples, const Verdict *verdict)
{
    const int count = samples_count(samples);
    bool *is_taken = NEW_ARRAY(arena, bool, count);
    const int wanted = (int)min_i64(MOST_BATCHES, count / LEAST_SAVING);
    const int others = wanted - mark_worst_batches(samples, verdict, (wanted + 1) / 2, is_taken);
    for (int64_t i = 0; i < others; i++)
        is_taken[(2 * i + 1) * count / others / 2] = true;
    Samples few = *samples;
    few.selected = (Samples){0}.selected;
    for (int i = 0; i < count; i++)
        if (is_taken[i])
            PUSH(arena, few.selected, selection_at(samples, i));
    return few;
}

static double ratio_of(double on_all, double on_few)
{
    return isnan(on_all / on_few) ? 1 : on_all / on_few;
}

/* On a GPU, compiling a mix takes longer than running it. A score, and saved outputs, go with the whole of the data. */
Status screen_open(Lowerer *lowerer, Screen *screen, Error *err)
{
    const PrecisionOptions *options = lowerer->options;
    *screen = (Screen){lowerer, .all = lowerer->result->judge, .ratio = 1};
    const Samples *samples = judge_samples(screen->all);
    if (options->destination.options.backend != &cpu_backend || samples_count(samples) < LEAST_SAVING ||
        options->limits->score || options->reference.saved_outputs)
        return KILN_OK;
    const Samples few = few_of(lowerer->arena, samples, &lowerer->result->verdict);
    TRY(create_judge_on(lowerer, &few, options->limits, &screen->few, err));
    Verdict on_few;
    TRY(judge_engine(lowerer->candidate_arena, screen->few, lowerer->result->engine, &on_few, err));
    screen->ratio = ratio_of(lowerer->result->verdict.excess, on_few.excess);
    if (screen_is_blind(screen))
        screen->few = NULL;
    return KILN_OK;
}

Status screen_glance(const Screen *screen, const Mix *mix, Error *err)
{
    Lowerer *lowerer = screen->lowerer;
    LoweredModel *result = lowerer->result;
    if (!screen->few)
        return try_mix(lowerer, mix, NULL, err);
    TRY(make_candidate(lowerer, mix, false, err));
    TRY(candidate_engine(lowerer->candidate_arena, &lowerer->options->destination,
                         &(Candidate){result->model, mix->has_tf32}, &result->engine, err));
    result->judge = screen->few;
    return judge_engine(lowerer->candidate_arena, screen->few, result->engine, &result->verdict, err);
}

/* After a glance. */
static Status judge_on_all(Screen *screen, Error *err)
{
    LoweredModel *result = screen->lowerer->result;
    if (!screen->few)
        return KILN_OK;
    const double on_few = result->verdict.excess;
    result->judge = screen->all;
    TRY(judge_engine(screen->lowerer->candidate_arena, screen->all, result->engine, &result->verdict, err));
    screen->ratio = ratio_of(result->verdict.excess, on_few);
    return KILN_OK;
}

bool screen_is_blind(const Screen *screen)
{
    return screen->few && screen->ratio > MOST_RATIO;
}

Status screen_check(Screen *screen, const Mix *mix, Error *err)
{
    TRY(screen_glance(screen, mix, err));
    return judge_on_all(screen, err);
}

Status screen_try(Screen *screen, const Mix *mix, bool *passes, Error *err)
{
    const Lowerer *lowerer = screen->lowerer;
    TRY(screen_glance(screen, mix, err));
    *passes = false;
    const double ratio = screen_is_blind(screen) ? 1 : screen->ratio;
    if (screen->few && lowerer->result->verdict.excess * ratio > MOST_SHARE_OF_LIMIT)
        return KILN_OK;
    TRY(judge_on_all(screen, err));
    *passes = passed_with_margin(lowerer);
    return KILN_OK;
}
