#include "base/resources.h"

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
    static _Thread_local int team = 1; /* OpenMP keeps each caller's last team */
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
