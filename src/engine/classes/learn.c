#include "engine/classes/learn.h"

#include <math.h>

#include "engine/classes/assemble.h"

enum { MOST_POINTS = 64, PLANNING_WORK = 6 /* for each primitive, where lowering it is 1 */ };

typedef struct Attempt {
    Arena *arena, *scratch;
    Learner *learner;
    const Box *box;
    bool assumes_large;
    Lowered pattern;
    /* These are filled in as it goes on. The passes may make constants that vary too, so those are treated in turn. */
    const Treatment *treatments, *later_treatments;
    const Program *rewritten; /* the pattern, after the passes */
    uint64_t form;            /* of the pattern's plan */
    /* Of the numbers along one direction, while that is probed: */
    const Formulas *line;
    const Fit *line_fit;
} Attempt;

static Outcome nothing(const char *reason)
{
    return (Outcome){LESSON_NOTHING, reason};
}

static bool lower_point(Arena *arena, Attempt *attempt, const Point *point, const Lowered *pattern, Lowered *lowered)
{
    Learner *learner = attempt->learner;
    const bool is_alike =
        lower_like(arena, learner->subject, attempt->box, point, learner->registers, pattern, lowered);
    learner->work += lowered->segment.program ? lowered->segment.program->prims.count : 0;
    return is_alike;
}

static PlanOptions plan_options(const Attempt *attempt)
{
    return (PlanOptions){*attempt->learner->selector->route, attempt->learner->selector,
                         .assumes_large = attempt->assumes_large};
}

/* False unless it is like the pattern after the passes too. The first to come is the pattern. */
static bool rewrite_point(Arena *arena, Attempt *attempt, const Lowered *lowered, Lowered *rewritten,
                          SampledPlan *planned)
{
    *planned = (SampledPlan){0};
    const Program *before =
        with_unknowns(arena, attempt->pattern.segment.program, attempt->treatments, lowered, &planned->unknowns);
    attempt->learner->work += (int64_t)PLANNING_WORK * before->prims.count;
    const PlanOptions options = plan_options(attempt);
    const Program *after = before;
    if (plan_rewrite(arena, &after, &options, &planned->plan, &(Error){0}) != KILN_OK)
        return false;
    *rewritten = (Lowered){lowered->point, lowered->shapes, before, {(Program *)after}};
    if (!attempt->rewritten)
        attempt->rewritten = after;
    return find_port_images(arena, attempt->rewritten, after, &rewritten->images);
}

/* False unless its plan has the pattern's form. The first to come is the pattern. */
static bool fuse_point(Attempt *attempt, const Lowered *rewritten, SampledPlan *planned)
{
    const PlanOptions options = plan_options(attempt);
    plan_fuse(planned->plan,
              with_unknowns(planned->plan->arena, attempt->rewritten, attempt->later_treatments, rewritten,
                            &planned->unknowns),
              &options);
    if (!attempt->form)
        attempt->form = plan_form(planned->plan);
    return plan_form(planned->plan) == attempt->form;
}

/* ---- Where the form changes ---- */

/* With the pattern, as far as the attempt has come. */
static bool agrees(Attempt *attempt, const Point *point)
{
    Arena *scratch = arena_create(attempt->scratch);
    Lowered lowered, rewritten;
    SampledPlan planned;
    bool is_same = lower_point(scratch, attempt, point, &attempt->pattern, &lowered);
    if (is_same && attempt->line) {
        const Numbers numbers = list_numbers(scratch, &lowered.images, NULL);
        is_same = fit_predicts(attempt->line_fit, formulas_evaluate(scratch, attempt->line, point), &numbers);
    }
    if (is_same && attempt->treatments) {
        is_same = rewrite_point(scratch, attempt, &lowered, &rewritten, &planned);
        if (is_same && attempt->later_treatments)
            is_same = fuse_point(attempt, &rewritten, &planned);
    }
    arena_destroy(scratch);
    return is_same;
}

/* `point` agrees, and does not once it is moved to `bad`. Often only the very end is special, so that is tried first.
 */
static Outcome bisect(Attempt *attempt, Point point, int direction, int64_t bad)
{
    int64_t good = point.at[direction];
    const int64_t toward_good = good > bad ? 1 : -1;
    for (int64_t trial = bad + toward_good; bad + toward_good != good; trial = (good + bad) / 2) {
        point.at[direction] = trial;
        if (agrees(attempt, &point))
            good = trial;
        else
            bad = trial;
    }
    return (Outcome){LESSON_CUT, "the plan changes its form", direction, max_i64(good, bad)};
}

/* Goes from the pattern to a point that does not agree, a direction at a time. */
static Outcome cut_before(Attempt *attempt, const Point *other)
{
    Point reached = attempt->pattern.point;
    for (int d = 0; d < MOST_DIRECTIONS; d++) {
        Point next = reached;
        next.at[d] = other->at[d];
        if (next.at[d] != reached.at[d] && !agrees(attempt, &next))
            return bisect(attempt, reached, d, next.at[d]);
        reached = next;
    }
    return nothing("its plans cannot be compared");
}

/* ---- The grid ---- */

/* Away from round numbers and from each other, so that few extents are equal by chance. */
static Point choose_pattern(const Box *box, int trial)
{
    Point point = {0};
    for (int d = 0; d < MOST_DIRECTIONS; d++) {
        const double fraction = 0.25 + 0.5 * fmod(0.1 + 0.618 * d + 0.271 * trial * (trial + 1) / 2, 1);
        point.at[d] = box->count[d] == 2 ? (trial + 1) % 2 : (int64_t)(fraction * (double)box->count[d]);
        if (box->count[d] > 2)
            point.at[d] = max_i64(point.at[d], 1);
    }
    return point;
}

/* Fits the numbers of the program at four neighbouring points, and sees whether they hold at the ends. */
static Outcome probe_line(Arena *scratch, Attempt *attempt, int direction, int *degree)
{
    enum { POINTS = MOST_DEGREE + 2 };
    const Point *centre = &attempt->pattern.point;
    const int64_t count = attempt->box->count[direction], start = min_i64(centre->at[direction], count - POINTS);
    Grid grid = {0};
    for (int d = 0; d < MOST_DIRECTIONS; d++)
        grid.nodes[d][0] = centre->at[d];
    grid.degrees[direction] = MOST_DEGREE;
    for (int i = 0; i <= MOST_DEGREE; i++)
        grid.nodes[direction][i] = start + i;
    Formulas line = formulas_create(scratch, &grid);
    Point point = *centre;
    point.at[direction] = start + POINTS - 1;
    PUSH(scratch, line.points, point);
    const Outcome uneven = {LESSON_COARSEN, "its sizes do not grow evenly", direction, 2};
    Numbers lists[POINTS];
    for (int i = 0; i < POINTS; i++) {
        Lowered lowered = attempt->pattern;
        if (start + i != centre->at[direction] &&
            !lower_point(scratch, attempt, &line.points.items[i], &attempt->pattern, &lowered))
            return uneven;
        lists[i] = list_numbers(scratch, &lowered.images, NULL);
    }
    Fit fit;
    if (!fit_lists(&line, lists, 0, &fit))
        return uneven;
    *degree = (int)max_i64(1, formulas_degree(&line));
    attempt->line = &line;
    attempt->line_fit = &fit;
    Outcome outcome = {LESSON_CLASS};
    for (int end = 0; end < 2; end++) {
        point.at[direction] = end * (count - 1);
        if (outcome.lesson == LESSON_CLASS && !agrees(attempt, &point))
            outcome = bisect(attempt, *centre, direction, point.at[direction]);
    }
    attempt->line = NULL;
    attempt->line_fit = NULL;
    return outcome;
}

/* Its nodes include both ends of each direction. A short direction has all its points as nodes. */
static Outcome choose_grid(Attempt *attempt, Grid *grid)
{
    *grid = (Grid){0};
    for (int d = 0; d < MOST_DIRECTIONS; d++) {
        const int64_t last = attempt->box->count[d] - 1;
        grid->degrees[d] = (int)min_i64(last, MOST_DEGREE);
        if (last > MOST_DEGREE) {
            Arena *scratch = arena_create(attempt->scratch);
            const Outcome outcome = probe_line(scratch, attempt, d, &grid->degrees[d]);
            arena_destroy(scratch);
            if (outcome.lesson != LESSON_CLASS)
                return outcome;
        }
        grid->nodes[d][1] = last < 8 ? last / 2 : last / 7 * 5 + 1;
        grid->nodes[d][grid->degrees[d]] = last;
    }
    return grid_size(grid) <= MOST_POINTS ? (Outcome){LESSON_CLASS} : nothing("too many of its axes vary");
}

/* A pattern can be unlucky, as when an extent equals a number in the model, so a few are tried. */
static Outcome choose_pattern_and_grid(Attempt *attempt, Grid *grid)
{
    enum { TRIALS = 4 };
    Outcome outcome = nothing("the model refuses those shapes, or data decides its course");
    for (int trial = 0; trial < TRIALS; trial++) {
        Arena *own = arena_create(attempt->arena);
        const Point point = choose_pattern(attempt->box, trial);
        if (lower_point(own, attempt, &point, NULL, &attempt->pattern))
            outcome = choose_grid(attempt, grid);
        if (outcome.lesson == LESSON_CLASS || outcome.lesson == LESSON_CUT)
            break;
        arena_destroy(own);
    }
    return outcome;
}

/* The corners of a unit cube, the last of which is the pattern. A product of extents that is a multiple of some number
 * at all of those is one throughout the box. */
static void add_tests(const Attempt *attempt, Formulas *formulas)
{
    const Box *box = attempt->box;
    uint32_t sampled = 0; /* the directions that have points between the grid's nodes */
    for (int d = 0; d < MOST_DIRECTIONS; d++)
        sampled |= (uint32_t)(box->count[d] > formulas->grid.degrees[d] + 1) << d;
    for (int64_t corner = sampled; corner >= 0; corner--) {
        if (corner & ~sampled)
            continue;
        Point point = attempt->pattern.point;
        for (int d = 0; d < MOST_DIRECTIONS; d++)
            if (corner >> d & 1)
                point.at[d] += point.at[d] + 1 < box->count[d] ? 1 : -1;
        PUSH(attempt->arena, formulas->points, point);
    }
}

/* ---- Plans ---- */

/* Families and passes that care about alignment want multiples of 8. */
static Outcome try_aligned(const Box *box, int direction, const char *reason)
{
    enum { ALIGNMENT = 8 };
    if (box->stride[direction] >= ALIGNMENT)
        return nothing(reason);
    return (Outcome){LESSON_COARSEN, reason, direction, ALIGNMENT / box->stride[direction]};
}

static int widest_direction(const Box *box)
{
    int widest = 0;
    for (int d = 1; d < MOST_DIRECTIONS; d++)
        if (box->count[d] > box->count[widest])
            widest = d;
    return widest;
}

/* Whether the two sides of a cut look different from the least and the greatest extents in the other directions. */
static bool is_slanting(Attempt *attempt, const Outcome *cut)
{
    const int d = cut->direction;
    if (box_size(attempt->box) == (double)attempt->box->count[d])
        return false;
    Point before = box_point(attempt->box, (int64_t)box_size(attempt->box) - 1), after = {0};
    before.at[d] = cut->amount - 1;
    after.at[d] = cut->amount;
    const bool is_pattern_before = attempt->pattern.point.at[d] < cut->amount;
    return agrees(attempt, &before) != is_pattern_before || agrees(attempt, &after) == is_pattern_before;
}

/* For a point of the formulas that does not agree. */
static Outcome avoid(Attempt *attempt, const Formulas *formulas, int number)
{
    const Outcome cut = cut_before(attempt, &formulas->points.items[number]);
    if (number >= formulas->grid_size && cut.lesson == LESSON_CUT && attempt->box->count[cut.direction] > 32)
        return try_aligned(attempt->box, cut.direction, "neighbouring shapes have plans of two forms");
    if (cut.lesson == LESSON_CUT && !attempt->assumes_large && is_slanting(attempt, &cut))
        return (Outcome){LESSON_ASSUME_LARGE, "small and large shapes have plans of two forms"};
    return cut;
}

/* From the last, so the pattern and its neighbours come first. */
static Outcome plan_points(Attempt *attempt, Formulas *formulas, const Lowerings *lowerings, SampledPlan *plans)
{
    const int last = lowerings->count - 1;
    Lowerings rewritten = {NEW_ARRAY(attempt->scratch, Lowered, lowerings->count), lowerings->count};
    rewritten.pattern = &rewritten.items[last];
    if (!rewrite_point(attempt->arena, attempt, lowerings->pattern, &rewritten.items[last], &plans[last]))
        return nothing("it cannot be planned");
    for (int i = last - 1; i >= 0; i--)
        if (!rewrite_point(attempt->scratch, attempt, &lowerings->items[i], &rewritten.items[i], &plans[i]))
            return avoid(attempt, formulas, i);
    attempt->later_treatments = choose_treatments(attempt->arena, &rewritten, NULL, formulas);
    if (!attempt->later_treatments)
        return nothing("a pass makes a constant that follows no rule");
    for (int i = last; i >= 0; i--)
        if (!fuse_point(attempt, &rewritten.items[i], &plans[i]))
            return avoid(attempt, formulas, i);
    return (Outcome){LESSON_CLASS};
}

static Outcome learn(Attempt *attempt)
{
    Arena *arena = attempt->arena, *scratch = attempt->scratch;
    Learner *learner = attempt->learner;
    Grid grid;
    Outcome outcome = choose_pattern_and_grid(attempt, &grid);
    if (outcome.lesson != LESSON_CLASS)
        return outcome;
    if (!attempt->pattern.segment.program->outputs.count)
        return nothing("there is nothing to compute");
    ShapeClass *class = NEW(arena, ShapeClass);
    *class = (ShapeClass){learner->subject, *attempt->box, formulas_create(arena, &grid),
                          .segment = attempt->pattern.segment};
    Formulas *formulas = &class->formulas;
    add_tests(attempt, formulas);

    const int count = formulas->points.count;
    Lowerings lowerings = {NEW_ARRAY(scratch, Lowered, count), count};
    lowerings.items[count - 1] = attempt->pattern;
    lowerings.pattern = &lowerings.items[count - 1];
    for (int i = 0; i < count - 1; i++)
        if (!lower_point(scratch, attempt, &formulas->points.items[i], &attempt->pattern, &lowerings.items[i]))
            return cut_before(attempt, &formulas->points.items[i]);
    if (!guard_create(arena, scratch, learner->subject, &lowerings, learner->registers, formulas, &class->guard))
        return nothing("its sizes follow no formula");
    attempt->treatments = choose_treatments(arena, &lowerings, &class->guard, formulas);
    class->guard.samples = NULL;
    if (!attempt->treatments)
        return nothing("some constant follows no rule");

    SampledPlan *plans = NEW_ARRAY(scratch, SampledPlan, count);
    outcome = plan_points(attempt, formulas, &lowerings, plans);
    if (outcome.lesson != LESSON_CLASS)
        return outcome;
    if (!assemble_class(arena, scratch, learner->selector, plans, class))
        return try_aligned(attempt->box, widest_direction(attempt->box), "its plan's sizes follow no formula");
    const int64_t ample = 1 << 30, most = learner->most_workspace ? min_i64(learner->most_workspace, ample) : ample;
    class->is_placed = class->plan->workspace_bytes <= most;
    return (Outcome){LESSON_CLASS, .learned = class};
}

Outcome learn_class(Arena *arena, Learner *learner, const Box *box, bool assumes_large)
{
    Attempt attempt = {arena, arena_create(arena), learner, box, assumes_large};
    const Outcome outcome = learn(&attempt);
    arena_destroy(attempt.scratch);
    return outcome;
}
