#include "cpu/crowding.h"

#include <math.h>
#include <sys/resource.h>

#include "base/report.h"
#include "base/tensor.h"

/* In seconds. Runs that are closer than a pause are measured as one stretch, so short ones cost no system call. */
static const double PAUSE = 0.0005, SHORTEST_STRETCH = 0.001, WINDOW = 0.015;
static const double LEAST_PATIENCE = 0.05, MOST_PATIENCE = 2;
/* Of the time that its threads could have had, a team that is not crowded gets at least this. */
static const double FAIR_SHARE = 0.75;

static _Thread_local struct {
    TeamLimit limit;
    Usage stretch_start, window;
    double last_run_end;
} crowding;

static double seconds_of(struct timeval time)
{
    return (double)time.tv_sec + 1e-6 * (double)time.tv_usec;
}

static Usage usage_now(void)
{
    struct rusage usage = {0};
    getrusage(RUSAGE_SELF, &usage);
    return (Usage){clock_seconds(), seconds_of(usage.ru_utime) + seconds_of(usage.ru_stime), usage.ru_nivcsw};
}

int team_size(const TeamLimit *limit, int most)
{
    return limit->threads && limit->threads < most ? limit->threads : most;
}

/* Threads that sleep for lack of work get little time too, but they are not preempted. */
void team_limit_update(TeamLimit *limit, int most, Usage window, double now)
{
    const int team = team_size(limit, most);
    const double cores = window.processor / window.wall, calm = now - limit->calm_since;
    if (cores < FAIR_SHARE * team && (double)window.preemptions >= window.wall / (2 * WINDOW)) {
        if (team > 1) /* A larger team that fails at once is tried ever more seldom. */
            limit->patience = calm < 2 * MOST_PATIENCE ? fmin(2 * limit->patience, MOST_PATIENCE) : 0;
        limit->patience = fmax(limit->patience, LEAST_PATIENCE);
        limit->threads = (int)max_i64(1, (int64_t)(cores / 2));
        limit->calm_since = now;
    } else if (team < most && calm >= limit->patience) {
        limit->threads = 2 * team < most ? 2 * team : 0;
    }
}

static void end_stretch(int most)
{
    const Usage start = crowding.stretch_start, end = usage_now();
    crowding.stretch_start = end;
    crowding.window.wall += end.wall - start.wall;
    crowding.window.processor += end.processor - start.processor;
    crowding.window.preemptions += end.preemptions - start.preemptions;
    if (crowding.window.wall < WINDOW)
        return;
    team_limit_update(&crowding.limit, most, crowding.window, end.wall);
    crowding.window = (Usage){0};
}

int crowding_begin_run(int most)
{
    if (most > 1 && clock_seconds() - crowding.last_run_end > PAUSE)
        crowding.stretch_start = usage_now();
    return team_size(&crowding.limit, most);
}

int crowding_after_kernel(int most)
{
    if (most > 1 && clock_seconds() - crowding.stretch_start.wall >= WINDOW)
        end_stretch(most);
    return team_size(&crowding.limit, most);
}

void crowding_end_run(int most)
{
    if (most == 1)
        return;
    crowding.last_run_end = clock_seconds();
    if (crowding.last_run_end - crowding.stretch_start.wall >= SHORTEST_STRETCH)
        end_stretch(most);
}
