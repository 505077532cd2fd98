#include "base/resources.h"

#include <dlfcn.h>
#include <omp.h>
#include <pthread.h>
#include <sys/mman.h>

#include "base/error.h"

void require_spare_memory(void)
{
    enum { SPARE_MEGABYTES = 32 };
    const size_t bytes = (size_t)SPARE_MEGABYTES << 20;
    void *spare = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (spare == MAP_FAILED)
        raise_error(KILN_NO_MEMORY, "out of memory: less than %d MB is left", SPARE_MEGABYTES);
    munmap(spare, bytes);
}

/* ---- Threads ---- */

static _Thread_local int team = 1; /* OpenMP keeps each caller's last team */

/* Each thread starts the next and waits for it, so all are alive at once. */
static void *start_in_chain(void *missing)
{
    pthread_t next;
    if (--*(int *)missing > 0 && !pthread_create(&next, NULL, start_in_chain, missing))
        pthread_join(next, NULL);
    return NULL;
}

bool with_threads(bool is_worth_it)
{
    is_worth_it = is_worth_it && !has_lost_threads();
    const int wanted = is_worth_it && !omp_in_parallel() ? omp_get_max_threads() : 1;
    if (wanted > team) {
        int missing = wanted - team + 1;
        require_spare_memory();
        start_in_chain(&missing);
        if (missing)
            raise_error(KILN_NO_MEMORY,
                        "out of memory or of processes: could not start %d threads; --threads and "
                        "OMP_NUM_THREADS ask for fewer",
                        wanted);
    }
    if (wanted > 1 && wanted != team) {
#pragma omp parallel
#pragma omp master
        team = wanted;
    }
    return is_worth_it;
}

void for_each_index(int64_t count, bool is_worth_threads, void (*work)(const void *state, int64_t index),
                    const void *state)
{
    if (!with_threads(is_worth_threads)) {
        for (int64_t i = 0; i < count; i++)
            work(state, i);
        return;
    }
#pragma omp parallel for
    for (int64_t i = 0; i < count; i++)
        work(state, i);
}

/* ---- Forks ---- */

static int forks;
static int (*pause_openmp)(int kind);

/* A child has only the thread that forked, yet GNU OpenMP would wait for the rest of that thread's team. So the team
 * ends before the fork, and each process starts another when it next wants one. */
static void before_fork(void)
{
    enum { SOFT_PAUSE = 1 };
    if (pause_openmp && !pause_openmp(SOFT_PAUSE))
        team = 1;
}

static void in_child(void)
{
    forks++;
}

/* The function is looked up, since a program may have loaded an OpenMP older than 5.0 first. */
__attribute__((constructor)) static void watch_for_forks(void)
{
    *(void **)&pause_openmp = dlsym(RTLD_DEFAULT, "omp_pause_resource_all");
    pthread_atfork(before_fork, NULL, in_child);
}

int fork_depth(void)
{
    return forks;
}

bool has_lost_threads(void)
{
    return forks && !pause_openmp;
}
