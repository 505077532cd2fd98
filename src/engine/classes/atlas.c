#include "engine/classes/atlas.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "engine/classes/learn.h"

enum {
    FEWEST_MEMBERS = 8, /* fewer shapes may as well each have a plan */
    LONGEST_STRIDE = 64,
    MOST_ATTEMPTS = 64,
    MOST_WORK = 8 << 20, /* a few seconds */
};

typedef struct Candidate {
    Box box;
    double share; /* of the box that it was first cut from, where short extents count for more */
    bool assumes_large;
} Candidate;

typedef VEC(Candidate) Candidates;

static int64_t extent_at(const Direction *direction, int64_t steps)
{
    return direction->greatest - (direction->steps - steps) * direction->unit;
}

/* ---- Boxes to try ---- */

/* Extents of 0 and 1 always have plans of their own form. Boxes with one of those come first: they are the cheapest,
 * and a decoder's step is among them. */
static Candidates first_candidates(Arena *arena, const RangeSpace *space)
{
    Candidates candidates = {0};
    Candidate whole = {.share = 1};
    for (int d = 0; d < MOST_DIRECTIONS; d++)
        whole.box.stride[d] = whole.box.count[d] = 1;
    PUSH(arena, candidates, whole);
    for (int d = 0; d < space->direction_count; d++) {
        const Direction *direction = &space->directions[d];
        const Candidates earlier = candidates;
        candidates = (Candidates){0};
        for (int64_t first = 0, count; first <= direction->steps; first += count) {
            count = extent_at(direction, first) < 2 ? 1 : direction->steps + 1 - first;
            for (int i = 0; i < earlier.count; i++) {
                Candidate candidate = earlier.items[i];
                candidate.box.first[d] = first;
                candidate.box.count[d] = count;
                PUSH(arena, candidates, candidate);
            }
        }
    }
    return candidates;
}

static int count_free_directions(const Box *box)
{
    int count = 0;
    for (int d = 0; d < MOST_DIRECTIONS; d++)
        count += box->count[d] > 1;
    return count;
}

static Candidate take_best(Candidates *candidates)
{
    Candidate *best = candidates->items;
    for (Candidate *other = best + 1; other < candidates->items + candidates->count; other++)
        if (ldexp(other->share, -count_free_directions(&other->box)) >
            ldexp(best->share, -count_free_directions(&best->box)))
            best = other;
    const Candidate taken = *best;
    memmove(best, best + 1, (candidates->items + --candidates->count - best) * sizeof *best);
    return taken;
}

static double log_span(const Direction *direction, const Box *box, int d)
{
    const int64_t end = box->first[d] + box->count[d] * box->stride[d];
    return log((double)(extent_at(direction, end) + 1) / (double)(extent_at(direction, box->first[d]) + 1));
}

static void add_halves(Arena *arena, const RangeSpace *space, const Candidate *whole, const Outcome *cut,
                       Candidates *candidates)
{
    const double least_share = 1.0 / 256;
    const int d = cut->direction;
    Candidate halves[] = {*whole, *whole};
    halves[0].box.count[d] = cut->amount;
    halves[1].box.count[d] -= cut->amount;
    halves[1].box.first[d] += cut->amount * whole->box.stride[d];
    for (Candidate *half = halves; half < halves + COUNT_OF(halves); half++) {
        half->share *= log_span(&space->directions[d], &half->box, d) / log_span(&space->directions[d], &whole->box, d);
        if (half->share >= least_share)
            PUSH(arena, *candidates, *half);
    }
}

/* Round extents are the likeliest, so the part that has them keeps the whole share. */
static void add_residues(Arena *arena, const RangeSpace *space, const Candidate *whole, const Outcome *coarsening,
                         Candidates *candidates)
{
    const double least_share = 1.0 / 8;
    const int d = coarsening->direction;
    const Direction *direction = &space->directions[d];
    const int64_t factor = coarsening->amount, stride = whole->box.stride[d] * factor;
    if (stride > LONGEST_STRIDE)
        return;
    for (int64_t residue = 0; residue < min_i64(factor, whole->box.count[d]); residue++) {
        Candidate part = *whole;
        part.box.first[d] += residue * whole->box.stride[d];
        part.box.stride[d] = stride;
        part.box.count[d] = ceil_div(whole->box.count[d] - residue, factor);
        if (extent_at(direction, part.box.first[d]) % (stride * direction->unit))
            part.share /= (double)factor;
        if (part.share == whole->share || part.share >= least_share)
            PUSH(arena, *candidates, part);
    }
}

/* ---- Judging a class ---- */

static double plan_microseconds(const Plan *plan)
{
    double sum = 0;
    for (int i = 0; i < plan->kernels.count; i++)
        sum += plan->kernels.items[i].tactic->microseconds;
    return sum;
}

/* A class computes at each run what a single shape's plan would have as constants. Shapes that repeat pay for that. */
static const char *objection(Arena *scratch, Learner *learner, const ShapeClass *class)
{
    const double tolerated = 1.25, tolerated_microseconds = 30;
    const Subject *subject = learner->subject;
    const Point *point = &class->formulas.points.items[class->formulas.points.count - 1];
    Member *member = member_create(scratch, class, learner->selector);
    if (!member_move(member, point))
        return "its kernels do not suit their families";
    member_choose_tactics(member);
    Lowered lowered;
    Plan *own;
    const PlanOptions options = {*learner->selector->route, learner->selector};
    if (!lower_like(scratch, subject, &class->box, point, learner->registers, NULL, &lowered) ||
        plan_create(scratch, lowered.segment.program, &options, &own, &(Error){0}) != KILN_OK)
        return "it cannot be planned";
    if (plan_microseconds(member->plan) > tolerated * plan_microseconds(own) + tolerated_microseconds)
        return "one plan for all would be slower";
    return NULL;
}

static void log_outcome(Arena *scratch, const Subject *subject, const Box *box, const Outcome *outcome,
                        const Reporter *reporter)
{
    Text text = text_create(scratch);
    for (int d = 0; d < subject->space.direction_count; d++) {
        const Direction *direction = &subject->space.directions[d];
        const int64_t least = extent_at(direction, box->first[d]), step = box->stride[d] * direction->unit;
        text_format(&text, "%s%" PRId64, d ? " x " : "", least);
        if (box->count[d] > 1)
            text_format(&text, "..%" PRId64, least + (box->count[d] - 1) * step);
        if (box->count[d] > 1 && step > 1)
            text_format(&text, " by %" PRId64, step);
    }
    if (outcome->learned)
        report(reporter, KILN_LOG_DEBUG, "the extents %s share a plan of %d kernels; each new shape lowers %d nodes",
               text.chars, outcome->learned->plan->kernels.count, outcome->learned->guard.abridgement.nodes.count);
    else
        report(reporter, KILN_LOG_DEBUG, "the extents %s are not one class: %s", text.chars, outcome->reason);
}

typedef struct Trial {
    Arena *arena, *scratch;
    Learner *learner;
    const Candidate *candidate;
    Outcome outcome;
} Trial;

static Status learn_and_judge(void *state, Error *err)
{
    (void)err;
    Trial *trial = state;
    trial->outcome = learn_class(trial->arena, trial->learner, &trial->candidate->box, trial->candidate->assumes_large);
    const char *reason =
        trial->outcome.learned ? objection(trial->scratch, trial->learner, trial->outcome.learned) : NULL;
    if (reason)
        trial->outcome = (Outcome){LESSON_NOTHING, reason};
    return KILN_OK;
}

/* A shape that cannot be planned is no fault until it is run. */
static Outcome try_box(Arena *arena, Arena *scratch, Learner *learner, const Candidate *candidate)
{
    Trial trial = {arena_create(arena), arena_create(scratch), learner, candidate};
    Error err;
    const Status status = guarded(learn_and_judge, &trial, &err);
    if (status == KILN_NO_MEMORY)
        raise_error(status, "%s", err.message);
    if (status != KILN_OK)
        trial.outcome = (Outcome){LESSON_NOTHING, arena_string(scratch, err.message)};
    arena_destroy(trial.scratch);
    if (!trial.outcome.learned)
        arena_destroy(trial.arena);
    return trial.outcome;
}

const Atlas *atlas_create(Arena *arena, const Subject *subject, const Selector *selector, const DeviceOptions *options)
{
    Atlas *atlas = NEW(arena, Atlas);
    atlas->subject = *subject;
    Arena *scratch = arena_create(arena);
    Selector by_estimates = *selector; /* what has been compiled or timed must not matter */
    by_estimates.settle = NULL;
    by_estimates.winners.count = 0;
    Learner learner = {&atlas->subject, &by_estimates, options->most_workspace, registers_create(scratch, subject)};
    Candidates candidates = first_candidates(scratch, &subject->space);
    int attempts = 0;
    while (candidates.count && attempts < MOST_ATTEMPTS && learner.work < MOST_WORK) {
        const Candidate candidate = take_best(&candidates);
        if (box_size(&candidate.box) < FEWEST_MEMBERS)
            continue;
        attempts++;
        const Outcome outcome = try_box(arena, scratch, &learner, &candidate);
        log_outcome(scratch, subject, &candidate.box, &outcome, &options->reporter);
        if (outcome.lesson == LESSON_CLASS)
            PUSH(arena, atlas->classes, outcome.learned);
        else if (outcome.lesson == LESSON_CUT)
            add_halves(scratch, &subject->space, &candidate, &outcome, &candidates);
        else if (outcome.lesson == LESSON_ASSUME_LARGE)
            PUSH(scratch, candidates, (Candidate){candidate.box, candidate.share, true});
        else if (outcome.lesson == LESSON_COARSEN)
            add_residues(scratch, &subject->space, &candidate, &outcome, &candidates);
    }
    arena_destroy(scratch);
    return atlas;
}

/* ---- Looking up ---- */

static bool find_point(const Box *box, const int64_t *steps, Point *point)
{
    for (int d = 0; d < MOST_DIRECTIONS; d++) {
        const int64_t beyond = steps[d] - box->first[d];
        point->at[d] = beyond / box->stride[d];
        if (beyond < 0 || beyond % box->stride[d] || point->at[d] >= box->count[d])
            return false;
    }
    return true;
}

Membership atlas_find(const Atlas *atlas, const Shape *shapes)
{
    if (!atlas)
        return (Membership){0};
    const RangeSpace *space = &atlas->subject.space;
    int64_t steps[MOST_DIRECTIONS] = {0};
    bool is_optimal = true;
    for (int i = 0; i < space->input_count; i++)
        is_optimal &= shape_equal(&shapes[i], &space->range->opt[i]);
    if (is_optimal || !range_steps_to(space, shapes, steps))
        return (Membership){0};
    for (int i = 0; i < atlas->classes.count; i++) {
        Membership found = {atlas->classes.items[i]};
        if (find_point(&found.of->box, steps, &found.point))
            return found;
    }
    return (Membership){0};
}
