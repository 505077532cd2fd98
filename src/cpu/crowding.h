/* How many threads a run should use now. Threads meet after every kernel, so when other programs take the cores, each
 * meeting waits for a time slice and a team is far slower than one thread. The team therefore shrinks while it gets too
 * little of the processor, and grows again later. The state is the calling thread's, as its OpenMP team is. */
#pragma once

/* Around each run on a device of `most` threads. The first two give the number for the next kernel. */
int crowding_begin_run(int most);
int crowding_after_kernel(int most);
void crowding_end_run(int most);

/* ---- The policy behind them ---- */

/* What the process had over some time. */
typedef struct Usage {
    double wall, processor; /* in seconds */
    long preemptions;
} Usage;

typedef struct TeamLimit {
    int threads;                 /* 0 for no limit */
    double calm_since, patience; /* the team grows once it has not been crowded for that long */
} TeamLimit;

int team_size(const TeamLimit *limit, int most);
void team_limit_update(TeamLimit *limit, int most, Usage window, double now);
