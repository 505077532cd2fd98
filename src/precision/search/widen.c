/* The safety net: measuring what each stretch of a model costs in error, and taking back the worst. */
#include <stdlib.h>

#include "precision/search/screen.h"

enum { MOST_STRETCHES = 16, MOST_REFINEMENTS = 24 };

/* Either the float nodes or the quantized layers of a mix. */
typedef struct Widening {
    Lowerer *lowerer;
    Mix *mix;
    const DType *wanted; /* by layer; null for the nodes */
    Screen *screen;
    VEC(int) members; /* those that are narrow to begin with */
} Widening;

/* Neighbouring members, which are measured and taken back together. */
typedef struct Stretch {
    int first, end;
    double error;
} Stretch;

static void set_wide(const Widening *widening, Stretch stretch, bool is_wide)
{
    for (const int *at = widening->members.items + stretch.first; at < widening->members.items + stretch.end; at++) {
        if (widening->wanted)
            widening->mix->layers[*at] = is_wide ? KILN_NO_TYPE : widening->wanted[*at];
        else
            widening->mix->is_widened[*at] = is_wide;
    }
}

static int compare_stretches(const void *a, const void *b)
{
    const Stretch *left = a, *right = b;
    return left->error == right->error ? left->first - right->first
                                       : (left->error < right->error) - (left->error > right->error);
}

/* Gives back halves of the wide stretches, the largest first, wherever the limit still holds. */
static Status refine(const Widening *widening, Stretch *queue, int count, Error *err)
{
    int trials = 0;
    for (int next = 0; next < count; next++) {
        if (trials >= MOST_REFINEMENTS || is_out_of_time(widening->lowerer))
            break;
        if (queue[next].end - queue[next].first < 2)
            continue;
        const int middle = (queue[next].first + queue[next].end) / 2;
        const Stretch halves[] = {{queue[next].first, middle}, {middle, queue[next].end}};
        for (int i = 0; i < 2; i++) {
            trials++;
            set_wide(widening, halves[i], false);
            bool passes;
            TRY(screen_try(widening->screen, widening->mix, &passes, err));
            if (passes)
                continue;
            set_wide(widening, halves[i], true);
            queue[count++] = halves[i];
        }
    }
    return KILN_OK;
}

/* The last stretch is never taken back: a model with nothing lowered is not what was asked for. */
static Status widen_worst(const Widening *widening, bool *passes, Error *err)
{
    Lowerer *lowerer = widening->lowerer;
    const Verdict *verdict = &lowerer->result->verdict;
    const Stretch all = {0, widening->members.count};
    const int count = (int)min_i64(all.end, MOST_STRETCHES);
    Stretch stretches[MOST_STRETCHES + MOST_REFINEMENTS + 2];
    for (int i = 0; i < count; i++) {
        stretches[i] = (Stretch){i * all.end / count, (i + 1) * all.end / count};
        set_wide(widening, all, true);
        set_wide(widening, stretches[i], false);
        TRY(screen_glance(widening->screen, widening->mix, err));
        stretches[i].error = verdict->excess > 1 ? verdict->excess * 1e6 : ranking_error(verdict);
    }
    qsort(stretches, count, sizeof *stretches, compare_stretches);
    set_wide(widening, all, false);
    bool has_margin;
    TRY(screen_try(widening->screen, widening->mix, &has_margin, err));
    int taken = 0;
    while (taken < count - 1 && !has_margin) {
        set_wide(widening, stretches[taken++], true);
        TRY(screen_try(widening->screen, widening->mix, &has_margin, err));
        if (!has_margin && screen_is_blind(widening->screen)) { /* so its ranking is wrong */
            widening->screen->few = NULL;
            return widen_worst(widening, passes, err);
        }
    }
    if (lowerer->result->judge == widening->screen->few) /* which must not have the last word */
        TRY(screen_check(widening->screen, widening->mix, err));
    *passes = verdict->passed;
    return passed_with_margin(lowerer) ? refine(widening, stretches, taken, err) : KILN_OK;
}

Status widen_mix(Lowerer *lowerer, Mix *mix, bool *has_helped, Error *err)
{
    Mix widened = copy_mix(lowerer, mix);
    Screen for_nodes = {lowerer}, for_layers = {lowerer};
    if (mix_is_quantized(lowerer, mix))
        TRY(screen_open(lowerer, &for_layers, err));
    Widening nodes = {lowerer, &widened, NULL, &for_nodes}, layers = {lowerer, &widened, mix->layers, &for_layers};
    const Table wide = wide_nodes(lowerer->arena, lowerer, mix);
    for (int i = 0; i < lowerer->nodes.count; i++)
        if (mix->floats != KILN_F32 && !table_get_name(&wide, lowerer->nodes.items[i]))
            PUSH(lowerer->arena, nodes.members, i);
    for (int i = 0; i < lowerer->layers.count; i++)
        if (mix->layers[i])
            PUSH(lowerer->arena, layers.members, i);
    report(&lowerer->options->engine->device.reporter, KILN_LOG_INFO, "%s; looking for the layers that cost the most",
           lowerer->result->verdict.summary);

    *has_helped = false;
    if (layers.members.count) {
        set_wide(&layers, (Stretch){0, layers.members.count}, true);
        /* If no floats are narrow either, this only asks whether a search has any hope. */
        TRY(screen_glance(nodes.members.count ? &for_nodes : &for_layers, &widened, err));
        *has_helped = lowerer->result->verdict.passed;
    }
    if (!*has_helped && nodes.members.count)
        TRY(widen_worst(&nodes, has_helped, err));
    if (*has_helped && layers.members.count)
        TRY(widen_worst(&layers, has_helped, err));
    if (*has_helped)
        *mix = widened;
    return KILN_OK;
}
